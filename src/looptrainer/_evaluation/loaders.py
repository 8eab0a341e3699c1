"""Have the getters build evaluation dataloaders that give every row once, in order."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import has_length

from looptrainer import compat

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class CountedStream(IterableDataset[Any]):
    """A stream that keeps its last `tail` rows, which tells the last round's real rows from its filler.

    It also hides a stream of `datasets` from accelerate, which would give each process other files of it.
    """

    def __init__(self, stream: Any, tail: int) -> None:
        self._stream, self._rows = stream, 0
        self._tail: deque[Any] = deque(maxlen=tail)

    def __iter__(self) -> Iterator[Any]:
        self._rows = 0
        for row in self._stream:
            self._rows += 1
            self._tail.append(copy.copy(row))  # A collator may pop its labels.
            yield row

    def last_round(self, rows_per_round: int) -> list[Any]:
        return list(self._tail)[-(self._rows % rows_per_round or rows_per_round) :]


def _in_order(trainer: LoopTrainer, build: Callable[[], Any], keeps_workers: bool) -> Any:
    """Call `build`, which is a dataloader's getter, without the options that are meant for training."""
    accelerator = trainer.accelerator

    def adapt(loader: DataLoader[Any]) -> None:
        if not isinstance(loader.dataset, IterableDataset):
            return
        # Several workers would take turns at a stream, or else each read all of it.
        compat.change_loader(loader, num_workers=min(loader.num_workers, 1))
        each_reads_all = accelerator.num_processes > 1 and accelerator.dispatch_batches is False
        if each_reads_all and loader.batch_size and not isinstance(loader.dataset, CountedStream):
            stream = CountedStream(loader.dataset, tail=loader.batch_size * accelerator.num_processes)
            # In a worker, the stream's last rows would be out of reach.
            no_workers = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None, "timeout": 0}
            compat.change_loader(loader, dataset=stream, **no_workers, multiprocessing_context=None)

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
    if not getattr(trainer.args, "dataloader_persistent_workers", False):
        return False
    sets: Any = trainer.eval_dataset
    name = given if isinstance(given, str) else None
    if name is None and given is not None and given is not sets:
        return False
    dataset = sets if name is None else sets[name]
    size = (len(dataset) if has_length(dataset) else None, trainer.args.eval_batch_size)
    first = trainer._loop_state.kept_for_workers.setdefault(name, (dataset, trainer.data_collator, size))
    return first[0] is dataset and first[1] is trainer.data_collator and first[2] == size
