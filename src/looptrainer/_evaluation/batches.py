"""Iterate over an evaluation's batches, and tell real rows from the filler that accelerate adds to the last ones.

A *round* is one batch on each process. In the last round a process has a full batch, a short one or none, and
accelerate fills them all up with rows from the start of the set.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from transformers.trainer_utils import has_length

from looptrainer import compat
from looptrainer._data.loader_parts import loader_parts
from looptrainer._evaluation.loaders import CountedStream
from looptrainer._utils.batches import count_rows
from looptrainer._utils.distributed import Collectives

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


@dataclass(frozen=True)
class LastRound:
    """This process's part in it.

    Attributes:
        filled: Its batch as accelerate has loaded it.
        rows: How many of those rows are real.
        short: If one process has a short batch, every process has a batch of that size here.
        is_short: That process is this one, so `short` has its real rows.
    """

    filled: Any
    rows: int
    short: Any = None
    is_short: bool = False


class _RecordedBatchSampler:
    """Keeps the indices of a batch sampler's last round, from before accelerate fills it up."""

    def __init__(self, batch_sampler: Any, batches_per_round: int) -> None:
        self._batch_sampler, self._size = batch_sampler, batches_per_round
        self.last_round: list[list[Any]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch_sampler, name)

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        for number, indices in enumerate(self._batch_sampler):
            if number % self._size == 0:
                self.last_round.clear()
            self.last_round.append(list(indices))
            yield indices


class EvaluationBatches:
    """Stands for a dataloader in Trainer's loop. It stops after `limit` batches, and yields a short batch unfilled.

    Attributes:
        last_round: It is set while the last round is run on several processes.
        rows_in_batch: Those of the batch that was last yielded.
        is_uneven: Processes may have batches of different sizes in any round.
    """

    def __init__(self, trainer: LoopTrainer, dataloader: Any, limit: int | None) -> None:
        self._trainer, self._dataloader, self._ranks = trainer, dataloader, Collectives(trainer.accelerator)
        self._parts = parts = loader_parts(trainer, dataloader)
        candidates = (getattr(parts.core, name, None) for name in ("batch_sampler", "sampler", "dataset"))
        self._shard: Any = next(
            (x for x in candidates if isinstance(x, (BatchSamplerShard, IterableDatasetShard))), None
        )
        self._length = len(dataloader) if bool(has_length(dataloader)) else None
        self._limit = limit if limit is not None and (self._length is None or limit < self._length) else None
        self._rows = self.rows_in_batch = 0
        self.last_round: LastRound | None = None
        self.is_uneven = self._shard is not None and self._shard.batch_size is None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataloader, name)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This dataloader has no length.")
        return self._limit or self._length

    def __iter__(self) -> Iterator[Any]:
        dataloader, recorded, self._rows = self._dataloader, None, 0
        with ExitStack() as stack:
            if isinstance(self._shard, BatchSamplerShard):
                per_round = 1 if self._shard.split_batches else self._shard.num_processes
                recorded = _RecordedBatchSampler(self._shard.batch_sampler, per_round)
                stack.enter_context(compat.shard_filled_from(self._shard, recorded))
            for number, batch in enumerate(dataloader, 1):
                has_ended = getattr(dataloader, "end_of_dataloader", False)
                last = self._find_last_round(batch, recorded) if has_ended and self._ranks.count > 1 else None
                self.last_round = last
                batch = last.short if last is not None and last.is_short else batch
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

    def rows_seen(self, trainers_count: int | None) -> int | None:
        """Trainer takes the set's length, or else counts one process's rows. Every process must call this."""
        is_right = self._limit is None and has_length(getattr(self._dataloader, "dataset", None))
        return trainers_count if is_right else sum(self._ranks.gather(self._rows))

    def _find_last_round(self, batch: Any, recorded: _RecordedBatchSampler | None) -> LastRound | None:
        if self._parts.drop_last:  # A getter of the user's has asked for that, so nothing was filled up.
            return None
        last = self._from_indices(batch, recorded.last_round) if recorded else self._from_remainder(batch)
        return LastRound(batch, last.rows) if last and compat.needs_whole_groups(self._trainer) else last

    def _from_indices(self, batch: Any, parts: list[list[Any]]) -> LastRound:
        """The short batch is collated anew, since a collated one can't always be cut into its rows."""
        shard, core, size = self._shard, self._parts.core, self._shard.batch_size
        if shard.split_batches:
            size //= shard.num_processes
            parts = [parts[0][start : start + size] for start in range(0, len(parts[0]), size)]
        rows = len(parts[shard.process_index]) if shard.process_index < len(parts) else 0
        if size is None or len(parts[-1]) == size:
            return LastRound(batch, rows)
        indices, dataset = parts[-1], core.dataset
        items = dataset[indices] if core.batch_sampler is None else [dataset[index] for index in indices]
        return LastRound(batch, rows, core.collate_fn(items), is_short=0 < rows < size)

    def _from_remainder(self, batch: Any) -> LastRound | None:
        """For a stream, and for batches that the main process hands out. Their rows can't be read again."""
        shard, size, remainder = self._shard, count_rows(batch), getattr(self._dataloader, "remainder", -1)
        if shard is not None and isinstance(shard.dataset, CountedStream):
            remainder = shard.dataset.rows % (size * shard.num_processes)
        if remainder <= 0:
            return None
        process = self._trainer.accelerator.process_index if shard is None else shard.process_index
        rows = min(max(remainder - process * size, 0), size)
        short = _first_rows(batch, remainder % size, size) if remainder % size else None
        return LastRound(batch, rows, short, is_short=0 < rows < size)


def _first_rows(value: Any, rows: int, size: int) -> Any:
    if isinstance(value, Mapping):
        columns: Any = copy.copy(value)
        columns.update({key: _first_rows(item, rows, size) for key, item in value.items()})
        return columns
    has_rows = isinstance(value, (list, tuple)) or (torch.is_tensor(value) and value.ndim > 0)
    return value[:rows] if has_rows and len(value) == size else value
