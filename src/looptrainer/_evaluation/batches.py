"""Iterate over an evaluation's batches, and tell real rows from the filler that accelerate adds to the last ones.

A *round* is one batch on each process. In the last round a process has a full batch, a short one or none, and
accelerate fills them all up with rows from the start of the set.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from transformers.trainer_utils import has_length

from looptrainer import compat
from looptrainer._data.loader_parts import loader_parts
from looptrainer._evaluation.loaders import CountedStream
from looptrainer._utils.batches import count_rows, has_rows
from looptrainer._utils.distributed import Collectives

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


@dataclass(frozen=True)
class LastRound:
    """What this process has in the last round.

    Attributes:
        filled: Its batch as accelerate has loaded it.
        rows: How many of those rows are real.
        short_batch: If one process has a short batch, every process has a batch of that size here.
        owns_short_batch: That process is this one, so `short_batch` has its real rows.
    """

    filled: Any
    rows: int
    short_batch: Any = None
    owns_short_batch: bool = False


class _RecordedBatchSampler:
    """Keeps the indices of a batch sampler's last round, from before accelerate fills it up."""

    def __init__(self, batch_sampler: Any, batches_per_round: int, fills_round: bool) -> None:
        self._batch_sampler, self._size, self._fills_round = batch_sampler, batches_per_round, fills_round
        self.last_round: list[list[Any]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch_sampler, name)

    def __len__(self) -> int:
        length = len(self._batch_sampler)
        return length + -length % self._size if self._fills_round else length

    def __iter__(self) -> Iterator[Any]:
        for number, indices in enumerate(self._batch_sampler):
            if number % self._size == 0:
                self.last_round.clear()
            self.last_round.append(list(indices))
            yield indices
        if self._fills_round and self.last_round:
            yield from [self.last_round[0]] * (self._size - len(self.last_round))


class EvaluationBatches:
    """Stands for a dataloader in Trainer's loop. It stops after `limit` batches, and yields a short batch unfilled.

    Attributes:
        last_round: It is set while the last round is run on several processes.
        rows_in_batch: Those of the batch that was last yielded.
    """

    def __init__(self, trainer: LoopTrainer, dataloader: Any, limit: int | None) -> None:
        self._trainer, self._dataloader, self._ranks = trainer, dataloader, Collectives(trainer.accelerator)
        self._parts = parts = loader_parts(trainer, dataloader)
        candidates = (getattr(parts.core, name, None) for name in ("batch_sampler", "sampler", "dataset"))
        self._shard: Any = next(
            (x for x in candidates if isinstance(x, (BatchSamplerShard, IterableDatasetShard))), None
        )
        with self._recording():
            self._length = len(dataloader) if bool(has_length(dataloader)) else None
        self._limit = limit if limit is not None and (self._length is None or limit < self._length) else None
        self._rows = self.rows_in_batch = 0
        self.last_round: LastRound | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataloader, name)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This dataloader has no length.")
        return self._limit or self._length

    @contextmanager
    def _recording(self) -> Iterator[_RecordedBatchSampler | None]:
        shard = self._shard
        if not isinstance(shard, BatchSamplerShard):
            yield None
            return
        per_round = 1 if shard.split_batches else shard.num_processes
        # Early releases of accelerate can't fill a round whose batches have no fixed size.
        recorded = _RecordedBatchSampler(shard.batch_sampler, per_round, fills_round=shard.batch_size is None)
        with compat.shard_filled_from(shard, recorded):
            yield recorded

    def __iter__(self) -> Iterator[Any]:
        dataloader, self._rows = self._dataloader, 0
        with self._recording() as recorded:
            for number, batch in enumerate(dataloader, 1):
                has_ended = getattr(dataloader, "end_of_dataloader", False)
                last = self._find_last_round(batch, recorded) if has_ended and self._ranks.count > 1 else None
                self.last_round = last
                batch = last.short_batch if last is not None and last.owns_short_batch else batch
                self.rows_in_batch = count_rows(batch)
                self._rows += self.rows_in_batch if last is None else last.rows
                is_cut_off = number == self._limit and not has_ended
                if is_cut_off and hasattr(dataloader, "end_of_dataloader"):
                    # `batch_eval_metrics` waits for a batch flagged as the last. None of this one's rows is filler.
                    dataloader.end_of_dataloader, dataloader.remainder = True, -1
                yield batch
                self.last_round = None
                if is_cut_off:
                    return

    def close(self) -> None:
        """accelerate goes on reporting the end of a dataloader that was not read to its end."""
        state = self._trainer.accelerator.gradient_state
        if state.active_dataloader is self._dataloader:
            state._remove_dataloader(self._dataloader)

    def rows_seen(self, counted: int | None) -> int | None:
        """Trainer takes the set's length, or else counts one process's rows. Every process must call this."""
        is_right = self._limit is None and has_length(getattr(self._dataloader, "dataset", None))
        return counted if is_right else sum(self._ranks.gather(self._rows))

    def _find_last_round(self, batch: Any, recorded: _RecordedBatchSampler | None) -> LastRound | None:
        if self._parts.drop_last:  # A getter of the user's has asked for that, so nothing was filled up.
            return None
        stream = getattr(self._shard, "dataset", None)
        if recorded is not None:
            last = self._from_parts(batch, recorded.last_round, self._fetch)
        elif isinstance(stream, CountedStream):
            size = self._shard.batch_size
            rows = stream.last_round(size if self._shard.split_batches else size * self._shard.num_processes)
            last = self._from_parts(batch, [rows] if self._shard.split_batches else _chunks(rows, size), list)
        else:
            last = self._from_remainder(batch)
        return LastRound(batch, last.rows) if last and compat.needs_whole_groups(self._trainer) else last

    def _from_parts(self, batch: Any, parts: list[list[Any]], fetch: Callable[[list[Any]], Any]) -> LastRound | None:
        """`parts` has the real items of each batch. The short one is collated anew, as not every batch can be cut."""
        shard, size = self._shard, self._shard.batch_size
        if shard.split_batches:
            size //= shard.num_processes
            parts = _chunks(parts[0], size)
        rows = len(parts[shard.process_index]) if shard.process_index < len(parts) else 0
        if size is None or len(parts[-1]) == size:
            return LastRound(batch, rows)
        return LastRound(batch, rows, self._parts.core.collate_fn(fetch(parts[-1])), owns_short_batch=0 < rows < size)

    def _fetch(self, indices: list[Any]) -> Any:
        core = self._parts.core
        if core.batch_sampler is None:  # Its sampler gives whole batches.
            return core.dataset[indices]
        at_once = getattr(core.dataset, "__getitems__", None)
        return at_once(indices) if at_once else [core.dataset[index] for index in indices]

    def _from_remainder(self, batch: Any) -> LastRound | None:
        """For batches that the main process hands out, which accelerate has cut by rows already."""
        size, remainder = count_rows(batch), getattr(self._dataloader, "remainder", -1)
        if remainder <= 0:
            return None
        rows = min(max(remainder - self._trainer.accelerator.process_index * size, 0), size)
        short = _first_rows(batch, remainder % size, size) if remainder % size else None
        return LastRound(batch, rows, short, owns_short_batch=0 < rows < size)


def _chunks(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _first_rows(value: Any, rows: int, size: int) -> Any:
    if isinstance(value, Mapping):
        columns: Any = copy.copy(value)
        columns.update({key: _first_rows(item, rows, size) for key, item in value.items()})
        return columns
    return value[:rows] if has_rows(value) and len(value) == size else value
