"""Begin a pass over a dataloader at another row than the first, by standing in for its sampler or stream."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from tqdm.auto import tqdm
from transformers.trainer_pt_utils import LengthGroupedSampler

from looptrainer import compat
from looptrainer._data.trail import Trail
from looptrainer._shadow import shadow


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
        if (worker := get_worker_info()) is not None:
            skip = len(range(worker.id, skip, worker.num_workers))
        if self._position is None or self._head:
            rows = iter(self._source)
            for _ in tqdm(islice(rows, skip), "Skipping trained rows", skip, disable=self._quiet or not skip):
                pass
            yield from rows if self._position is None else islice(rows, self._head)
            del rows  # closed before the source is moved
        if self._position is not None:
            self._source.load_state_dict(self._position)
            yield from self._source


def group_size(parts: compat.Anatomy) -> int | None:
    """The batch size that the order of the rows depends on."""
    return int(parts.source.batch_size) if isinstance(parts.source, LengthGroupedSampler) else None


@contextmanager
def moved(parts: compat.Anatomy, trail: Trail, position: Any, quiet: bool) -> Iterator[None]:
    """Around a pass's first batch, which is when the dataloader takes hold of its source."""
    with ExitStack() as stack:
        if trail.group_size is not None and group_size(parts) is not None:
            stack.enter_context(shadow(parts.source, "batch_size", trail.group_size))
        if position is not None and not (parts.padded and parts.workers == 0):
            compat.position_keeper(parts).load_state_dict(position)
        elif parts.owner is not None and (trail.skipped_rows or position is not None):
            rows = _Rows(parts.source, trail.skipped_rows, parts.rows, position, quiet or not parts.is_stream)
            stack.enter_context(shadow(parts.owner, parts.slot, rows))
        yield
