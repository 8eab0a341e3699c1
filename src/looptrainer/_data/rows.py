"""Starts a pass at a later row than the first, by temporarily replacing the dataloader's sampler or stream."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from tqdm.auto import tqdm

from looptrainer import compat
from looptrainer._data.loader_parts import LoaderParts, stateful_source, workers_hold_position
from looptrainer._data.pass_record import PassRecord


class _Rows(IterableDataset[Any]):
    """Yields `source` without its first `skip` rows.

    Given a stream's `position`, it yields the first `head` rows instead, and then the rows from that position on.
    accelerate fills up the last batch with rows from the first, so it has to see the first again.
    """

    def __init__(self, source: Any, skip: int, head: int, position: Any, quiet: bool) -> None:
        self._source = source
        self._skip = skip
        self._head = head
        self._position = position
        self._quiet = quiet

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_source" not in vars(self):  # It is unset while a worker unpickles this.
            raise AttributeError(name)
        return getattr(self._source, name)

    def __iter__(self) -> Iterator[Any]:
        skip, self._skip = self._skip, 0  # A persistent worker keeps this object for later passes.
        position = self._position
        if (worker := get_worker_info()) is not None:
            skip = len(range(worker.id, skip, worker.num_workers))
            position = position and position["states"][worker.id]
        if position is None or self._head:
            rows = iter(self._source)
            for _ in tqdm(islice(rows, skip), "Skipping trained rows", skip, disable=self._quiet or not skip):
                pass
            yield from rows if position is None else islice(rows, self._head)
            del rows  # The iterator must be closed before the source's position changes.
        if position is not None:
            self._source.load_state_dict(position)
            yield from self._source


def head_batches(parts: LoaderParts, position: Any) -> int:
    """How many of the pass's first batches are read before `position`, for accelerate to fill up the last with."""
    if workers_hold_position(parts):
        return sum(map(bool, position["batches"])) if parts.padded else 0
    return int(parts.padded and not parts.workers)


def starting_at(parts: LoaderParts, record: PassRecord, position: Any, quiet: bool) -> AbstractContextManager[None]:
    """Start at `position`, or after the record's skipped rows. It must be active while the first batch is fetched."""
    if position is not None and not (head_batches(parts, position) or workers_hold_position(parts)):
        stateful_source(parts).load_state_dict(position)
    elif parts.owner is not None and (record.skipped_rows or position is not None):
        source = compat.in_saved_order(parts.source, record.order)
        head = parts.rows if parts.padded else 0
        rows = _Rows(source, record.skipped_rows, head, position, quiet or not parts.is_stream)
        return compat.source_replaced(parts.owner, parts.slot, rows)
    return nullcontext()
