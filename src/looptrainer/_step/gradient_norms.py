"""Norms of gradients that may be sharded, sparse or on several devices."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

_KIND = attrgetter("device", "dtype", "layout")


def _values(gradient: Any) -> torch.Tensor:
    """This process's own, dense."""
    if type(gradient) is not torch.Tensor and hasattr(gradient, "to_local"):  # It is sharded.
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
