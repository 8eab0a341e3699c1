"""What DeepSpeed, and the ways of sharing a sequence between processes, expect of a loop."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from looptrainer._compat.features import since
from looptrainer._shadow import shadow


def shards_sequences(trainer: Any) -> bool:
    """Context or sequence parallelism: each process gets a part of every row, cut inside the step. From 4.56."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return bool(getattr(config, "cp_enabled", False) or getattr(config, "sp_enabled", False))


def backward_scaled(accelerator: Any, factor: float) -> AbstractContextManager[None]:
    """Have `accelerator.backward` multiply its loss."""
    if factor == 1:
        return nullcontext()
    backward = accelerator.backward
    return shadow(accelerator, "backward", lambda loss, **options: backward(loss * factor, **options))


def engine_divisor(trainer: Any, divisor: float) -> AbstractContextManager[None]:
    """accelerate leaves the division to DeepSpeed, which does it by the configured accumulation until told not to."""
    if not trainer.is_deepspeed_enabled:
        return nullcontext()
    own = 1 if since("4.49") else trainer.model_wrapped.gradient_accumulation_steps()
    return backward_scaled(trainer.accelerator, own / divisor)


def watch_engine(trainer: Any) -> None:
    """ZeRO 1 and 2 look for a gradient that is not finite in bf16 only if asked to."""
    optimizer = getattr(trainer.model_wrapped, "optimizer", None) if trainer.is_deepspeed_enabled else None
    if getattr(optimizer, "check_grad_overflow", True) is False and trainer.model_wrapped.bfloat16_enabled():
        optimizer.check_grad_overflow = True  # type: ignore[union-attr]


def engine_verdict(trainer: Any) -> str | None:
    """What DeepSpeed did about a gradient that was not finite, outside of fp16: "skipped" or "applied"."""
    engine = trainer.model_wrapped
    if not trainer.is_deepspeed_enabled or engine.fp16_enabled():
        return None
    if trainer.accelerator.optimizer_step_was_skipped:
        return "skipped"
    norm = engine.get_global_grad_norm()
    return None if norm is None or math.isfinite(norm) else "applied"
