"""The parts of an update that stock does differently from release to release."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from operator import attrgetter
from typing import Any, cast

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.memory import should_reduce_batch_size
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import Trainer, optimization

from looptrainer._compat.features import FEATURES, since
from looptrainer._compat.parallel import splits_model

_MISSING_EVENTS = {
    event
    for event, exists in (
        ("on_pre_optimizer_step", FEATURES.pre_optimizer_step_event),
        ("on_optimizer_step", FEATURES.optimizer_step_event),
    )
    if not exists
}
_KIND = attrgetter("device", "dtype", "layout")
_STEPPED_BY_EVALUATION = (ReduceLROnPlateau, optimization.GreedyLR) if FEATURES.greedy_scheduler else ReduceLROnPlateau


def fire(trainer: Any, event: str) -> None:
    """Send an event to the callbacks, if this release has that event."""
    if event not in _MISSING_EVENTS:
        handler = trainer.callback_handler
        # An override or a callback may have replaced these. Trainer sends some events itself, right after ours.
        handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler
        trainer.control = getattr(handler, event)(trainer.args, trainer.state, trainer.control)
        handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler


def adopt_optimizer(trainer: Any, previous: Any) -> None:
    """Have accelerate forget the `previous` optimizer, and apply fp16's scaler to the one that has replaced it."""
    accelerator = trainer.accelerator
    if trainer.is_deepspeed_enabled:
        raise RuntimeError("DeepSpeed's engine owns the optimizer, so it can't be replaced in a run. Use DDP or FSDP.")
    accelerator._optimizers[:] = [each for each in accelerator._optimizers if each is not previous]
    if scales_loss(trainer) and not isinstance(trainer.optimizer, AcceleratedOptimizer):
        trainer.optimizer = accelerator.prepare_optimizer(trainer.optimizer)
    elif isinstance(trainer.optimizer, AcceleratedOptimizer) and trainer.optimizer not in accelerator._optimizers:
        accelerator._optimizers.append(trainer.optimizer)


def gradient_sync(trainer: Any, model: Any, last: bool) -> Any:
    """The context for one micro-batch: ranks exchange gradients on a window's last only."""
    accelerator = trainer.accelerator
    accelerator.sync_gradients = last
    always = FEATURES.sync_each_batch and accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    if trainer.is_deepspeed_enabled:  # which would else count micro-batches, and carry a short window over
        model.set_gradient_accumulation_boundary(last)
    if last or always or trainer.is_deepspeed_enabled:
        return nullcontext()
    if FEATURES.deferred_fsdp_reduction and trainer.is_distributed_loading_by_transformers and _is_sharded(trainer):
        return trainer._defer_fsdp_gradient_reduction()
    return accelerator.no_sync(model)


def sync_fault(trainer: Any) -> str | None:
    """Unneeded from 4.46.3."""
    inverted = since("4.46.2") and not since("4.46.3") and trainer.accelerator.num_processes > 1
    return "stock never exchanges the gradient of a window's last micro-batch on this release" if inverted else None


def _is_sharded(trainer: Any) -> bool:
    return bool(import_module("transformers.trainer").is_fsdp_managed_module(trainer.model))


def _mixed_tensors(trainer: Any, needed_from: str) -> Any:
    """Lets sharded and plain tensors meet under tensor parallelism. Unneeded from 5.3."""
    if FEATURES.phased_loop or not getattr(trainer, "is_tp_enabled", False) or not since(needed_from):
        return nullcontext()
    return import_module("torch.distributed._tensor.experimental").implicit_replication()


def clip_gradients(trainer: Any, model: Any, unscale: bool) -> torch.Tensor | float | None:
    """Clip as configured; return the norm that stock would log, which may be `None`.

    With no clipping, older releases leave fp16's scale for the optimizer to remove, unless `unscale`.
    """
    clips = (trainer.args.max_grad_norm or 0) > 0
    if FEATURES.clipping_helpers:
        clipped = trainer._clip_grad_norm(model) if clips else None
        norm: torch.Tensor | float | None = trainer._get_grad_norm(model, grad_norm=clipped)
        return norm
    if not clips:
        if unscale:
            trainer.accelerator.unscale_gradients()
        return None
    with _mixed_tensors(trainer, "4.53"):
        norm = trainer.accelerator.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)
    return cast("float", model.get_global_grad_norm()) if trainer.is_deepspeed_enabled else norm


def clips_plainly(trainer: Any) -> bool:
    """Whether stock's clipping is torch's and no more, with a torch that takes a known norm (from 2.6)."""
    methods = [(trainer, Trainer, "_clip_grad_norm"), (trainer, Trainer, "_get_grad_norm")] * FEATURES.clipping_helpers
    methods.append((trainer.accelerator, Accelerator, "clip_grad_norm_"))
    if any(getattr(getattr(own, name), "__func__", None) is not getattr(cls, name) for own, cls, name in methods):
        return False
    return hasattr(torch.nn.utils, "clip_grads_with_norm_") and not (scales_loss(trainer) or splits_model(trainer))


def clip_measured(trainer: Any, parameters: Sequence[torch.Tensor], norm: torch.Tensor) -> torch.Tensor | None:
    """`clip_gradients`, to the bit, for gradients whose norm is known."""
    if (trainer.args.max_grad_norm or 0) > 0:
        torch.nn.utils.clip_grads_with_norm_(parameters, trainer.args.max_grad_norm, norm)
        return norm
    return norm if FEATURES.clipping_helpers else None


def _values(gradient: Any) -> torch.Tensor:
    """This process's own, dense."""
    if type(gradient) is not torch.Tensor and hasattr(gradient, "to_local"):  # sharded, from torch 2.1
        gradient = gradient.to_local()
    values: torch.Tensor = gradient._values() if gradient.is_sparse else gradient
    return values


def gradient_norms(parameters: Sequence[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, bool]:
    """One per parameter, with no read from the device; and whether they are those that clipping would take."""
    gradients: list[Any] = [parameter.grad for parameter in parameters]
    if not gradients:
        return torch.zeros(0, device=device), False
    if set(map(type, gradients)) == {torch.Tensor}:
        kinds = set(map(_KIND, gradients))
        if len(kinds) == 1 and gradients[0].layout is torch.strided and not gradients[0].requires_grad:
            return torch.stack(torch._foreach_norm(gradients)), True
    gradients = [torch.zeros((), device=device) if each is None else _values(each).detach() for each in gradients]
    return torch.stack([norm.to(device, torch.float32) for norm in torch._foreach_norm(gradients)]), False


def gradient_is_finite(parameter: torch.Tensor) -> bool:
    return parameter.grad is None or bool(_values(parameter.grad).isfinite().all())


def scales_loss(trainer: Any) -> bool:
    scaler = trainer.accelerator.scaler
    return scaler is not None and bool(scaler.is_enabled())


def is_out_of_memory(error: Exception) -> bool:
    """As `auto_find_batch_size` tells it."""
    return bool(should_reduce_batch_size(error))


def optimizer_state(trainer: Any) -> dict[Any, Any]:
    state: dict[Any, Any] = getattr(trainer.optimizer, "state", {})
    return state


def _stepper(optimizer: Any) -> Any:
    """The optimizer inside accelerate's, where that would only search the disk for LOMO and then hand on.

    A scheduler wraps `step` to learn that it has been called, so the first step goes the long way.
    """
    if type(optimizer) is not AcceleratedOptimizer or optimizer.scaler is not None:
        return optimizer
    own, inner = vars(optimizer).get("step"), optimizer.optimizer
    only_noted = inspect.isfunction(own) and own.__code__.co_filename == lr_scheduler.__file__
    only_noted = only_noted and getattr(own, "__wrapped__", None) is AcceleratedOptimizer.step
    hands_on = optimizer.gradient_state.sync_gradients and type(inner).__module__.startswith("torch.optim.")
    seen = own is None or (only_noted and vars(optimizer).get("_opt_called"))
    return inner if hands_on and seen else optimizer


def step_optimizer(trainer: Any, closure: Any) -> None:
    with _mixed_tensors(trainer, "4.54"):
        _stepper(trainer.optimizer).step(*(() if closure is None else (closure,)))


def start_scaler(trainer: Any) -> None:
    """fp16's scaler makes its scale in the first backward pass, and can't unscale gradients that were loaded."""
    if scales_loss(trainer):
        trainer.accelerator.scaler.scale(torch.zeros((), device=trainer.args.device))


def finish_scaler(trainer: Any) -> None:
    """fp16's scaler refuses to unscale again until it is updated, which only the optimizer's own step does."""
    scaler = trainer.accelerator.scaler
    if getattr(scaler, "_per_optimizer_states", None):
        scaler.update()


def step_scheduler(trainer: Any, updated: bool) -> float | None:
    """Move the schedule on; return the rate of the update just made, on releases that log that one."""
    rate: float | None = trainer._get_learning_rate() if FEATURES.logs_given_rate else None
    if updated and not isinstance(trainer.lr_scheduler, _STEPPED_BY_EVALUATION):
        trainer.lr_scheduler.step()
    return rate


def add_loss(total: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
    """Add in the precision that stock does: out of place, a float64 loss widens the sum."""
    return total.add_(loss) if FEATURES.loss_summed_in_place else total + loss
