"""Limits an evaluation to its first batches, and tells real rows from those that accelerate adds as filler."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from transformers.trainer_utils import has_length

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def real_rows(trainer: LoopTrainer, rows: int) -> int:
    """How many of this batch's rows count. accelerate fills up the last batches with rows from the start."""
    accelerator = trainer.accelerator
    state = accelerator.gradient_state
    if accelerator.num_processes == 1 or not state.end_of_dataloader or state.remainder <= 0:
        return rows
    return int(min(max(state.remainder - accelerator.process_index * rows, 0), rows))


class _FirstBatches:
    """Wraps a dataloader, and stops after `count` batches."""

    def __init__(self, dataloader: Any, count: int) -> None:
        self._dataloader, self._count = dataloader, count
        self.dataset: range | None = None  # Trainer takes the number of rows from this, or else counts them.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataloader, name)

    def __iter__(self) -> Iterator[Any]:
        dataloader = self._dataloader
        for number, batch in enumerate(dataloader, 1):
            stops_here = number == self._count and not getattr(dataloader, "end_of_dataloader", False)
            prepared = stops_here and hasattr(dataloader, "end_of_dataloader")
            # `batch_eval_metrics` waits for a batch flagged as the last. None of this one's rows is filler.
            if prepared:
                dataloader.end_of_dataloader, dataloader.remainder = True, -1
            yield batch
            if prepared:
                dataloader.gradient_state._remove_dataloader(dataloader)
            if stops_here:
                return


class _SizedFirstBatches(_FirstBatches):
    def __len__(self) -> int:
        return self._count


def first_batches(trainer: LoopTrainer, dataloader: Any, count: int | None) -> Any:
    """The dataloader, cut off after `count` batches."""
    length = len(dataloader) if bool(has_length(dataloader)) else None
    if count is None or (length is not None and length <= count):
        return dataloader
    if length is None:
        return _FirstBatches(dataloader, count)
    limited = _SizedFirstBatches(dataloader, count)
    size = getattr(dataloader, "total_batch_size", None) or dataloader.batch_size or trainer.args.eval_batch_size
    limited.dataset = range(count * size)
    return limited
