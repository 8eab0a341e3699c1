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
from looptrainer._unpad.trials import relative_error


class _Lora(torch.autograd.Function):
    """A frozen linear layer plus LoRA. `dropped` is the input after dropout, or `None` without dropout."""

    @staticmethod
    def forward(context: Any, rows: Any, dropped: Any, down: Any, up: Any, base: Any, scale: float) -> torch.Tensor:
        lora_input = rows if dropped is None else dropped
        low_rank = linear(lora_input, down).mul_(scale)
        context.save_for_backward(lora_input, low_rank, down, up, base.weight)
        context.scale, context.drops = scale, dropped is not None
        return linear(rows, base.weight, base.bias).addmm_(low_rank, up.T.to(low_rank.dtype))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        lora_input, low_rank, down, up, weight = (each.to(gradient.dtype) for each in context.saved_tensors)
        if torch.is_grad_enabled():  # The gradient is to be differentiated again, and what was saved has no graph.
            low_rank = linear(lora_input, down) * context.scale
        needs_rows, needs_dropped, *_ = context.needs_input_grad
        grad_low_rank = (gradient @ up).mul_(context.scale)
        grad_rows = gradient @ weight if needs_rows else None
        if grad_rows is not None and not context.drops:
            grad_rows.addmm_(grad_low_rank, down)
        return (
            grad_rows,
            grad_low_rank @ down if needs_dropped else None,
            grad_low_rank.T @ lora_input,
            gradient.T @ low_rank,
            None,
            None,
        )


def _is_plain_linear(module: Any) -> bool:
    """Whether this is an ordinary `nn.Linear` without hooks, so that its `forward` can be bypassed."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    plain = type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter
    return plain and "forward" not in vars(module) and not any(hooks)


def _parts(layer: Any) -> tuple[Any, Any, Any, float] | None:
    """The layer's dropout, A, B and scale, or `None` if it can't be fused."""
    if (parts := compat.plain_lora(layer)) is None:
        return None
    base, (_, down, up, _) = layer.base_layer, parts
    if not all(map(_is_plain_linear, (base, down, up))) or up.bias is not None:
        return None
    return None if base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad) else parts


def can_fuse(layer: Any) -> bool:
    return _parts(layer) is not None


def _fused(layer: Any, inputs: torch.Tensor) -> torch.Tensor | None:
    if (parts := _parts(layer)) is None or in_dispatch_mode():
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


def matches_peft(layer: Any, tolerance: float) -> bool:
    """Whether the fused layer gives the installed PEFT's result and gradients. B starts at zero, so it is made up."""
    if (parts := _parts(layer)) is None:
        return False
    inputs, up = torch.randn(2, 3, layer.base_layer.in_features).to(layer.base_layer.weight).requires_grad_(), parts[2]
    with compat.weight_replaced(up, torch.randn_like(up.weight)):
        outputs = layer(inputs), _forward(layer, inputs)
        sources = [each for each in (inputs, parts[1].weight, up.weight) if each.requires_grad]
        gradients = (torch.autograd.grad(each, sources, outputs[0].detach().tanh()) for each in outputs)
        pairs = [outputs, *zip(*gradients, strict=True)]
    return all(relative_error(got, expected) <= tolerance for expected, got in pairs)


@contextmanager
def fused(layers: list[Any]) -> Iterator[None]:
    """Fuse these layers inside the block. Each call checks again, as adapters can be switched and hooks added."""
    with ExitStack() as stack:
        for layer in layers:
            if "forward" not in vars(layer):
                stack.enter_context(compat.forward_replaced(layer, partial(_forward, layer)))
        yield


def in_dispatch_mode() -> bool:
    """Whether a torch dispatch mode is on. Selective checkpointing is one, and it refuses in-place changes."""
    return bool(torch._C._len_torch_dispatch_stack())


def lora_layers(model: torch.nn.Module) -> list[Any]:
    """PEFT's own LoRA layers over torch's own linear ones."""
    if "peft" not in sys.modules:
        return []
    kind = import_module("peft.tuners.lora").Linear
    layers = (module for module in model.modules() if type(module) is kind)
    return [layer for layer in layers if type(getattr(layer, "base_layer", None)) is torch.nn.Linear]
