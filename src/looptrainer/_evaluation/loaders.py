"""Have the getters build evaluation dataloaders that give every row once, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import has_length

from looptrainer import compat

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class CountedStream(IterableDataset[Any]):
    """A stream that knows afterwards how many rows it had, which tells the last round's real rows from its filler.

    It also hides a stream of `datasets` from accelerate, which would give each process other files of it.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._rows = torch.zeros((), dtype=torch.int64).share_memory_()  # A worker may be the one to count.

    @property
    def rows(self) -> int:
        return int(self._rows)

    def __iter__(self) -> Iterator[Any]:
        rows = 0
        for row in self._stream:
            rows += 1
            yield row
        self._rows.fill_(rows)


def _in_order(trainer: LoopTrainer, build: Callable[[], Any], keeps_workers: bool) -> Any:
    """Call `build`, which is a dataloader's getter, without the options that are meant for training."""

    def adapt(loader: DataLoader[Any]) -> None:
        if not isinstance(loader.dataset, IterableDataset):
            return
        # Several workers would take turns at a stream, or else each read all of it.
        compat.change_loader(loader, num_workers=min(loader.num_workers, 1))
        is_wrapped = isinstance(loader.dataset, CountedStream)
        if trainer.accelerator.num_processes > 1 and not is_wrapped and not has_length(loader.dataset):
            compat.change_loader(loader, dataset=CountedStream(loader.dataset))

    with compat.evaluation_arguments(trainer.args, keeps_workers), compat.before_loaders_prepared(trainer, adapt):
        return build()


def evaluation_loader(trainer: LoopTrainer, getter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`getter` is a `get_eval_dataloader`, and the other arguments are its own."""
    given = args[0] if args else kwargs.get("eval_dataset")
    return _in_order(trainer, lambda: getter(*args, **kwargs), _may_keep_workers(trainer, given))


def prediction_loader(trainer: LoopTrainer, getter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`getter` is a `get_test_dataloader`. Its dataloader is used once, so its workers must not outlive that."""
    return _in_order(trainer, lambda: getter(*args, **kwargs), keeps_workers=False)


def _may_keep_workers(trainer: LoopTrainer, given: Any) -> bool:
    """Trainer keeps one dataloader for each name, and hands it out again whichever set it is asked for."""
    sets: Any = trainer.eval_dataset
    name = given if isinstance(given, str) else None
    if name is None and given is not None and given is not sets:
        return False
    dataset = sets if name is None else sets[name]
    size = (len(dataset) if has_length(dataset) else None, trainer.args.eval_batch_size)
    first = trainer._loop_state.kept_for_workers.setdefault(name, (dataset, trainer.data_collator, size))
    return first[0] is dataset and first[1] is trainer.data_collator and first[2] == size
