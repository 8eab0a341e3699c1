"""Begin a pass over a dataloader at another row than the first, by standing in for its sampler or stream."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from tqdm.auto import tqdm

from looptrainer import compat
from looptrainer._data.loader_parts import LoaderParts, position_keeper, workers_hold_position
from looptrainer._data.pass_record import PassRecord


class _Rows(IterableDataset[Any]):
    """The source less `skip` rows or, given a `position`, its first `head` rows and then those from there on."""

    def __init__(self, source: Any, skip: int, head: int, position: Any, quiet: bool) -> None:
        self._source, self._skip, self._head, self._position, self._quiet = source, skip, head, position, quiet

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_source" not in vars(self):  # as while a worker unpickles it
            raise AttributeError(name)
        return getattr(self._source, name)

    def __iter__(self) -> Iterator[Any]:
        skip, self._skip = self._skip, 0  # a persistent worker keeps this object for later passes
        position = self._position
        if (worker := get_worker_info()) is not None:
            skip = len(range(worker.id, skip, worker.num_workers))
            position = position and position["states"][worker.id]
        if position is None or self._head:
            rows = iter(self._source)
            for _ in tqdm(islice(rows, skip), "Skipping trained rows", skip, disable=self._quiet or not skip):
                pass
            yield from rows if position is None else islice(rows, self._head)
            del rows  # closed before the source is moved
        if position is not None:
            self._source.load_state_dict(position)
            yield from self._source


def head_batches(parts: LoaderParts, position: Any) -> int:
    """How many batches from the pass's start come before `position`, for its last to be filled up from."""
    if workers_hold_position(parts):
        return parts.padded * sum(map(bool, position["batches"]))
    return int(parts.padded and not parts.workers)


def moved(parts: LoaderParts, trail: PassRecord, position: Any, quiet: bool) -> AbstractContextManager[None]:
    """Around a pass's first batch, which is when the dataloader takes hold of its source."""
    if position is not None and not (head_batches(parts, position) or workers_hold_position(parts)):
        position_keeper(parts).load_state_dict(position)
    elif parts.owner is not None and (trail.skipped_rows or position is not None):
        source = compat.in_saved_order(parts.source, trail.order)
        rows = _Rows(source, trail.skipped_rows, parts.rows * parts.padded, position, quiet or not parts.is_stream)
        return compat.source_replaced(parts.owner, parts.slot, rows)
    return nullcontext()
