"""The parts of an update that Trainer does differently from release to release."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.memory import should_reduce_batch_size
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import Trainer, optimization

from looptrainer._compat.deepspeed import engine_updates
from looptrainer._compat.features import FEATURES, since
from looptrainer._compat.parallel import splits_model
from looptrainer._utils.optimizers import scales_loss

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_MISSING_EVENTS = {
    event
    for event, exists in (
        ("on_pre_optimizer_step", FEATURES.pre_optimizer_step_event),
        ("on_optimizer_step", FEATURES.optimizer_step_event),
    )
    if not exists
}
_STEPPED_BY_EVALUATION = (ReduceLROnPlateau, optimization.GreedyLR) if FEATURES.greedy_scheduler else ReduceLROnPlateau


def fire(trainer: LoopTrainer, event: str) -> None:
    """Send an event to the callbacks, if this release has that event."""
    if event not in _MISSING_EVENTS:
        handler = trainer.callback_handler
        # An override or a callback may have replaced these. Trainer sends some events itself, right after ours.
        handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler
        with trainer._loop_state.time_shares.during("other"):
            trainer.control = getattr(handler, event)(trainer.args, trainer.state, trainer.control)
        handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler


def adopt_optimizer(trainer: LoopTrainer, previous: Any) -> None:
    """Have accelerate forget the `previous` optimizer, and apply fp16's scaler to the one that has replaced it."""
    accelerator = trainer.accelerator
    if engine_updates(trainer):
        raise RuntimeError("DeepSpeed's engine owns the optimizer, so it can't be replaced in a run. Use DDP or FSDP.")
    accelerator._optimizers[:] = [each for each in accelerator._optimizers if each is not previous]
    if scales_loss(trainer) and not isinstance(trainer.optimizer, AcceleratedOptimizer):
        trainer.optimizer = accelerator.prepare_optimizer(trainer.optimizer)
    elif isinstance(trainer.optimizer, AcceleratedOptimizer) and trainer.optimizer not in accelerator._optimizers:
        accelerator._optimizers.append(trainer.optimizer)


def gradient_sync(trainer: LoopTrainer, model: Any, last: bool) -> AbstractContextManager[None]:
    """The context for one micro-batch: ranks exchange gradients on a window's last only."""
    accelerator = trainer.accelerator
    accelerator.sync_gradients = last
    always = FEATURES.sync_each_batch and accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    if engine_updates(trainer):
        model.set_gradient_accumulation_boundary(last)  # Left to count, it would carry a short window over.
        return nullcontext()
    if last or always:
        return nullcontext()
    if FEATURES.deferred_fsdp_reduction and trainer.is_distributed_loading_by_transformers and _is_sharded(trainer):
        return trainer._defer_fsdp_gradient_reduction()
    return cast("AbstractContextManager[None]", accelerator.no_sync(model))


def sync_fault(trainer: LoopTrainer) -> str | None:
    """Unneeded from 4.46.3."""
    inverted = since("4.46.2") and not since("4.46.3") and trainer.accelerator.num_processes > 1
    return "Trainer never exchanges the gradient of a window's last micro-batch on this release" if inverted else None


def _is_sharded(trainer: LoopTrainer) -> bool:
    return bool(import_module("transformers.trainer").is_fsdp_managed_module(trainer.model))


def _mixed_tensors(trainer: LoopTrainer, needed_from: str) -> Any:
    """Lets sharded and plain tensors meet under tensor parallelism. Unneeded from 5.3."""
    if FEATURES.phased_loop or not getattr(trainer, "is_tp_enabled", False) or not since(needed_from):
        return nullcontext()
    return import_module("torch.distributed._tensor.experimental").implicit_replication()


def clip_grad_norm(
    trainer: LoopTrainer, model: Any, measured: tuple[Sequence[torch.Tensor], torch.Tensor] | None
) -> torch.Tensor | None:
    """Clip as configured, and return the norm that Trainer would log, which may be `None`.

    `measured` has the parameters and their gradients' norm, if that is known. The result is the same to the bit.
    """
    limit = trainer.args.max_grad_norm or 0
    if measured is not None and _clips_plainly(trainer):
        if limit > 0:
            torch.nn.utils.clip_grads_with_norm_(measured[0], limit, measured[1])
        return measured[1] if limit > 0 or FEATURES.clipping_helpers else None
    norm: Any = None
    if FEATURES.clipping_helpers:
        norm = trainer._clip_grad_norm(model) if limit > 0 else None  # type: ignore[no-untyped-call]
        norm = trainer._get_grad_norm(model, grad_norm=norm)  # type: ignore[no-untyped-call]
    elif limit > 0:
        with _mixed_tensors(trainer, "4.53"):
            norm = trainer.accelerator.clip_grad_norm_(model.parameters(), limit)
        norm = model.get_global_grad_norm() if engine_updates(trainer) else norm
    return torch.tensor(norm, dtype=torch.float64) if isinstance(norm, (int, float)) else norm


def _clips_plainly(trainer: LoopTrainer) -> bool:
    """Whether Trainer's clipping is torch's and no more, with a torch that takes a known norm (from 2.6)."""
    methods: list[tuple[Any, type, str]] = [(trainer.accelerator, Accelerator, "clip_grad_norm_")]
    if FEATURES.clipping_helpers:
        methods += [(trainer, Trainer, "_clip_grad_norm"), (trainer, Trainer, "_get_grad_norm")]
    if any(getattr(getattr(own, name), "__func__", None) is not getattr(cls, name) for own, cls, name in methods):
        return False
    return hasattr(torch.nn.utils, "clip_grads_with_norm_") and not splits_model(trainer)


def is_out_of_memory(error: Exception) -> bool:
    """As `auto_find_batch_size` tells it."""
    return bool(should_reduce_batch_size(error))


def sharded_tensors_allowed(trainer: LoopTrainer) -> Any:
    """The context for the optimizer's step."""
    return _mixed_tensors(trainer, "4.54")


def learning_rate(trainer: LoopTrainer) -> float:
    """That of the update just made. Before 4.51 Trainer logs the next one's, which it reads itself."""
    rate: float = (
        trainer._get_learning_rate() if FEATURES.logs_given_rate else trainer.optimizer.param_groups[0].get("lr")
    )
    return rate


def steps_on_metric(scheduler: Any) -> bool:
    """Whether Trainer steps it after each evaluation, and not after each update."""
    return isinstance(scheduler, _STEPPED_BY_EVALUATION)


def add_loss(total: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
    """Add in the precision that Trainer does: out of place, a float64 loss widens the sum."""
    return total.add_(loss) if FEATURES.loss_summed_in_place else total + loss
