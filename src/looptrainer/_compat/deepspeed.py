"""DeepSpeed. Its engine keeps the gradients to itself, and clips and updates inside the last backward pass."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def engine_updates(trainer: LoopTrainer) -> bool:
    """Whether the optimizer, its gradients and its update belong to the engine."""
    return bool(trainer.is_deepspeed_enabled)


def engine_division_undone(trainer: LoopTrainer, loss: torch.Tensor, options: Mapping[str, Any]) -> torch.Tensor:
    """The engine divides a loss by the configured accumulation, unless `backward`'s `options` tell it not to."""
    if not engine_updates(trainer) or options.get("scale_wrt_gas") is False:
        return loss
    return loss * int(trainer.model_wrapped.gradient_accumulation_steps())


def enable_engine_overflow_check(trainer: LoopTrainer) -> None:
    """ZeRO 1 and 2 look for a gradient that is not finite in bf16 only if they are asked to."""
    optimizer = getattr(trainer.model_wrapped, "optimizer", None) if engine_updates(trainer) else None
    if getattr(optimizer, "check_grad_overflow", True) is False and trainer.model_wrapped.bfloat16_enabled():
        optimizer.check_grad_overflow = True  # type: ignore[union-attr]


def engine_overflowed(trainer: LoopTrainer) -> bool:
    """Whether it left out the last update to lower its own loss scale."""
    in_fp16 = engine_updates(trainer) and trainer.model_wrapped.fp16_enabled()
    return bool(in_fp16 and trainer.accelerator.optimizer_step_was_skipped)


def engine_skipped(trainer: LoopTrainer) -> bool:
    """Whether it left out an update that was not finite, outside of fp16. Raises if it has applied one."""
    engine = trainer.model_wrapped
    if not engine_updates(trainer) or engine.fp16_enabled():
        return False
    if trainer.accelerator.optimizer_step_was_skipped:
        return True
    norm = engine.get_global_grad_norm()
    if norm is None:  # Without ZeRO it keeps no norm, so only the weights can tell.
        norm = torch.stack(torch._foreach_norm([p.detach() for p in engine.parameters() if p.requires_grad])).max()
    if not math.isfinite(norm):
        raise RuntimeError(
            f"The gradient is not finite (NaN or inf) at step {trainer.state.global_step + 1}, and DeepSpeed has "
            "applied it. Resume from the last checkpoint, with ZeRO and a DeepSpeed that skips such updates."
        )
    return False
