"""Some batches of the training data, with the rows that they were collated from."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import has_length

from looptrainer import compat
from looptrainer._data.loader_parts import loader_parts
from looptrainer._diagnosis.reachable import reachable
from looptrainer._diagnosis.report import NotChecked
from looptrainer._utils.batches import count_rows
from looptrainer._utils.modules import leaves

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_MOST_ROWS, _MOST_VALUES = 256, 2**24


class Drawn(NamedTuple):
    """A collated batch. `rows` is `None` for data that comes in batches, and `indices` for a stream too."""

    batch: Any
    rows: Sequence[Any] | None = None
    indices: Sequence[Any] | None = None


def size_of(batch: Any) -> int:
    return sum(each.numel() for each in leaves(batch) if torch.is_tensor(each))


def require_rereadable(trainer: LoopTrainer) -> None:
    data = trainer.train_dataset
    if data is not None and (isinstance(data, IterableDataset) or not has_length(data)):
        for path, thing in reachable(trainer, with_data=True):
            if path.startswith("train_dataset") and isinstance(thing, Iterator):
                raise NotChecked(f"{path} is an iterator, so the rows that are read here would be lost to train().")


def held_iterator(trainer: LoopTrainer) -> str | None:
    """The path of an iterator that a step may read from, such as a second stream of data. It can't be put back."""
    libraries = {f"self.{name}" for name in compat.library_attributes(trainer)}
    found = (path for path, thing in reachable(trainer) if isinstance(thing, Iterator) and not hasattr(thing, "write"))
    return next((path for path in found if path.startswith("self.") and path not in libraries), None)


class Sample:
    """Construction reads the data, so it belongs inside a trial.

    Attributes:
        batches_per_epoch: `None` for data without a length.
    """

    def __init__(self, trainer: LoopTrainer) -> None:
        loader = trainer.get_train_dataloader()
        self.batches_per_epoch = len(loader) if has_length(loader) else None
        self._collate: Callable[[list[Any]], Any] | None = None
        self.drawn: list[Drawn] = []
        rows = values = 0
        for drawn in self._batches(trainer, loader):
            self.drawn.append(drawn)
            rows, values = rows + count_rows(drawn.batch), values + size_of(drawn.batch)
            if rows >= _MOST_ROWS or values >= _MOST_VALUES:
                break

    def _batches(self, trainer: LoopTrainer, loader: Any) -> Iterator[Drawn]:
        parts = loader_parts(trainer, loader)
        core = parts.core
        if not isinstance(core, DataLoader) or core.batch_sampler is None:
            yield from map(Drawn, loader)
            return
        self._collate = core.collate_fn
        if parts.is_stream:
            stream = iter(parts.source)
            while rows := list(itertools.islice(stream, trainer._train_batch_size)):
                yield Drawn(self.collated(rows), rows)
        else:
            for indices in core.batch_sampler:
                fetch = getattr(core.dataset, "__getitems__", None)
                rows = fetch(indices) if fetch else [core.dataset[index] for index in indices]
                yield Drawn(self.collated(rows), rows, list(indices))

    def collated(self, rows: Sequence[Any]) -> Any:
        """A collator may change its rows."""
        assert self._collate is not None, "there are only rows if there is a collator"
        return self._collate(copy.deepcopy(list(rows)))
