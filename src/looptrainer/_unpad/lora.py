"""A LoRA layer that adds its product in place, where PEFT makes three more tensors the size of the output."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.nn.functional import linear

from looptrainer import compat


class _Lora(torch.autograd.Function):
    """Over a frozen base. `dropped` is the input after dropout, or `None` if there is no dropout."""

    @staticmethod
    def forward(context: Any, rows: Any, dropped: Any, down: Any, up: Any, base: Any, scale: float) -> torch.Tensor:
        seen = rows if dropped is None else dropped
        narrow = linear(seen, down).mul_(scale)
        context.save_for_backward(seen, narrow, down, up, base.weight)
        context.scale, context.drops = scale, dropped is not None
        return linear(rows, base.weight, base.bias).addmm_(narrow, up.T.to(narrow.dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        seen, narrow, down, up, weight = (each.to(gradient.dtype) for each in context.saved_tensors)
        for_rows, for_dropped, *_ = context.needs_input_grad
        by_narrow = (gradient @ up).mul_(context.scale)
        by_rows = gradient @ weight if for_rows else None
        if by_rows is not None and not context.drops:
            by_rows.addmm_(by_narrow, down)
        return by_rows, by_narrow @ down if for_dropped else None, by_narrow.T @ seen, gradient.T @ narrow, None, None


def _unwatched(module: Any) -> bool:
    """Nothing would notice that this linear layer is not called."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    plain = type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter
    return plain and "forward" not in vars(module) and not any(hooks)


def _parts(layer: Any) -> tuple[Any, Any, Any, float] | None:
    if (parts := compat.plain_lora(layer)) is None:
        return None
    base, (_, down, up, _) = layer.base_layer, parts
    if not all(map(_unwatched, (base, down, up))) or up.bias is not None:
        return None
    return None if base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad) else parts


def suits(layer: Any) -> bool:
    return _parts(layer) is not None


def _fused(layer: Any, inputs: torch.Tensor) -> torch.Tensor | None:
    if (parts := _parts(layer)) is None or watches_operations():
        return None
    base, (dropout, down, up, scale) = layer.base_layer, parts
    if inputs.dtype != down.weight.dtype and not compat.autocasts(inputs.device):
        return None
    rows = inputs.reshape(-1, inputs.shape[-1])
    dropped = dropout(rows)
    apply: Any = _Lora.apply
    result: torch.Tensor = apply(rows, None if dropped is rows else dropped, down.weight, up.weight, base, scale)
    return result.view(*inputs.shape[:-1], result.shape[-1])


def _forward(layer: Any, inputs: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = None if args or kwargs else _fused(layer, inputs)
    return type(layer).forward(layer, inputs, *args, **kwargs) if result is None else result


def agrees(layer: Any, tolerance: float) -> bool:
    """With the installed PEFT's own result. The second factor is replaced, as it begins at zero."""
    if (parts := _parts(layer)) is None:
        return False
    inputs, up = torch.randn(2, 3, layer.base_layer.in_features).to(layer.base_layer.weight), parts[2]
    with compat.weight_replaced(up, torch.randn_like(up.weight)):
        expected, got = layer(inputs).float(), _forward(layer, inputs).float()
    return bool((got - expected).norm() <= expected.norm() * tolerance)


@contextmanager
def fused(layers: list[Any]) -> Iterator[None]:
    """Each layer decides at each call, as adapters can be switched and hooks added."""
    with ExitStack() as stack:
        for layer in layers:
            if "forward" not in vars(layer):
                stack.enter_context(compat.forward_replaced(layer, partial(_forward, layer)))
        yield


def watches_operations() -> bool:
    """As selective checkpointing does, which keeps a product and refuses one that was then changed in place."""
    return bool(torch._C._len_torch_dispatch_stack())


def lora_layers(model: torch.nn.Module) -> list[Any]:
    """PEFT's own LoRA layers over torch's own linear ones."""
    if "peft" not in sys.modules:
        return []
    kind = import_module("peft.tuners.lora").Linear
    layers = (module for module in model.modules() if type(module) is kind)
    return [layer for layer in layers if type(getattr(layer, "base_layer", None)) is torch.nn.Linear]
