"""The evaluation dataloader, as accelerate shards it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from looptrainer._compat.patching import patch_attr

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def counted_as(trainer: LoopTrainer, batch: Any) -> AbstractContextManager[None]:
    """Have `prediction_step` divide by the label count of `batch`, whichever inputs it is given. From 4.57."""
    count = getattr(trainer, "_get_num_items_in_batch", None)
    if count is None:
        return nullcontext()
    return patch_attr(trainer, "_get_num_items_in_batch", lambda _, device: count([batch], device))
