"""Questions about the optimizer, and about fp16's gradient scaler."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def bare_optimizer(optimizer: Any) -> Any:
    """The optimizer inside accelerate's wrappers, of which some releases add one per run."""
    while hasattr(optimizer, "gradient_state"):
        optimizer = optimizer.optimizer
    return optimizer


def parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def needs_closure(optimizer: Any) -> bool:
    """Whether the optimizer's `step` requires a closure, as that of LBFGS does."""
    kind: Any = type(getattr(optimizer, "optimizer", optimizer))
    return _requires_closure(getattr(kind, "step", None))


@lru_cache(maxsize=8)
def _requires_closure(step: Any) -> bool:
    closure = inspect.signature(step).parameters.get("closure") if step else None
    return closure is not None and closure.default is inspect.Parameter.empty


def learning_rate_set(optimizer: Any, rate: float | None) -> AbstractContextManager[None]:
    """Give every group this rate inside the block, unless it is `None`."""
    return nullcontext() if rate is None else _with_rate(optimizer.param_groups, rate)


@contextmanager
def _with_rate(groups: list[dict[str, Any]], rate: float) -> Iterator[None]:
    scheduled = [group["lr"] for group in groups]
    for group in groups:
        group["lr"] = rate
    try:
        yield
    finally:  # Some schedulers go on from the rate that they find.
        for group, before in zip(groups, scheduled, strict=False):
            group["lr"] = before


def scales_loss(trainer: LoopTrainer) -> bool:
    scaler = trainer.accelerator.scaler
    return scaler is not None and bool(scaler.is_enabled())


def optimizer_state(trainer: LoopTrainer) -> dict[Any, Any]:
    state: dict[Any, Any] = getattr(trainer.optimizer, "state", {})
    return state


def start_scaler(trainer: LoopTrainer) -> None:
    """Initialise fp16's scaler, which otherwise can't unscale loaded gradients before a first backward pass."""
    if scales_loss(trainer):
        trainer.accelerator.scaler.scale(torch.zeros((), device=trainer.args.device))
