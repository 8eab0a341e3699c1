"""What the loop needs of fp16's gradient scaler, and of accelerate's optimizers, that neither offers in public."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._compat.patching import patch_all, patch_attr
from looptrainer._utils.optimizers import bare_optimizer, scales_loss

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def scaler_replaced(scaler: Any, methods: Mapping[str, Any]) -> AbstractContextManager[None]:
    return patch_all([patch_attr(scaler, name, method) for name, method in methods.items()])


def scaler_findings(scaler: Any, optimizer: Any = None) -> list[torch.Tensor]:
    """For each device on which it has unscaled gradients since its last update: 1 if one was not finite, or else 0."""
    states = scaler._per_optimizer_states
    chosen = states.values() if optimizer is None else [states[id(optimizer)]]
    return [found for state in chosen for found in state["found_inf_per_device"].values()]


def optimizers(trainer: LoopTrainer) -> list[Any]:
    """Those that accelerate has prepared."""
    return list(trainer.accelerator._optimizers)


def note_overflow(trainer: LoopTrainer, overflowed: bool) -> None:
    """Make `accelerator.optimizer_step_was_skipped` true of this step, though the scaler has not skipped it itself."""
    for optimizer in optimizers(trainer) if scales_loss(trainer) else ():
        optimizer._is_overflow = overflowed
    if overflowed and schedule_moves_on_overflow(trainer):
        # The scheduler would warn that it is stepped before the optimizer.
        trainer.optimizer._opt_called = bare_optimizer(trainer.optimizer)._opt_called = True


def schedule_moves_on_overflow(trainer: LoopTrainer) -> bool:
    """A fused optimizer skips an overflow inside its kernel, so Trainer doesn't notice and moves the schedule on."""
    is_fused = getattr(bare_optimizer(trainer.optimizer), "_step_supports_amp_scaling", False)
    return bool(is_fused) and not trainer._loop_overrides("optimizer_step")
