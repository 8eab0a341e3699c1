"""Label smoothing, with the labels shifted for any causal LM."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._loss.trace import declare_reduction, untraced
from looptrainer._utils.batches import IGNORED

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def smoothing_corrected(trainer: LoopTrainer) -> AbstractContextManager[None]:
    """Around Trainer's `compute_loss`, which goes by the name of the model's class and so misses a subclass."""
    smoother: Any = trainer.label_smoother
    if smoother is None:
        return nullcontext()

    def smoothed(outputs: Any, labels: torch.Tensor, shift_labels: bool = False, **count: Any) -> Any:
        shift = shift_labels or (labels.ndim > 1 and compat.predicts_next_token(trainer))
        if count.get("num_items_in_batch") is not None:
            return smoother(outputs, labels, shift_labels=shift, **count)
        with untraced():  # It counts the labels from the size of this batch, which would not hold for the next.
            loss = smoother(outputs, labels, shift_labels=shift, **count)
        return declare_reduction(loss, (labels[..., 1:] if shift else labels).ne(IGNORED).sum())

    return compat.label_smoother_replaced(trainer, smoothed)
