"""What DeepSpeed, FSDP and the ways of sharing a sequence between processes, expect of a loop."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from looptrainer._compat.features import since
from looptrainer._compat.models import bare_optimizer
from looptrainer._shadow import shadow


def shards_sequences(trainer: Any) -> bool:
    """Context or sequence parallelism: each process gets a part of every row, cut inside the step. From 4.56."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return bool(getattr(config, "cp_enabled", False) or getattr(config, "sp_enabled", False))


def splits_model(trainer: Any) -> bool:
    """Whether processes hold parts of the model or of each row, so that a forward pass needs them all."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    by_tensor = getattr(config, "tp_enabled", False) or (getattr(trainer.model, "tp_size", None) or 1) > 1
    by_loading = getattr(trainer, "is_distributed_loading_by_transformers", False)
    sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or by_loading
    return bool(sharded or by_tensor or shards_sequences(trainer))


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
    if norm is None:  # without ZeRO it keeps none, so only the weights can tell
        norm = torch.stack(torch._foreach_norm([p.detach() for p in engine.parameters() if p.requires_grad])).max()
    return None if math.isfinite(norm) else "applied"


def load_lost_optimizer_shards(trainer: Any, checkpoint: str) -> None:
    """accelerate loads sharded state into the shape of a fresh optimizer's, which is empty, and so loads nothing.

    Seen with FSDP 1 in 1.16, and with FSDP 2 in 1.12.
    """
    folder = Path(checkpoint, "optimizer_0")
    if not (trainer.is_fsdp_enabled and folder.is_dir()):
        return
    optimizer = bare_optimizer(trainer.optimizer)
    if trainer.accelerator.gather(torch.tensor([len(optimizer.state)], device=trainer.args.device)).any():
        return
    shards, states = (import_module(f"torch.distributed.checkpoint{name}") for name in ("", ".state_dict"))
    state = {"optimizer": states.get_optimizer_state_dict(trainer.model, optimizer)}
    # A parameter that has never had a gradient has no state.
    shards.load(state, checkpoint_id=str(folder), planner=shards.DefaultLoadPlanner(allow_partial_load=True))
    states.set_optimizer_state_dict(trainer.model, optimizer, state["optimizer"])
