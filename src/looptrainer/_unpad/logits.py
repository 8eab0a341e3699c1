"""An output layer for any loss: it returns the padded logits, but computes only those of distinct real tokens."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.functional import linear

from looptrainer import compat
from looptrainer._loss.trace import as_rows_of, untraced
from looptrainer._unpad.backbone import Backbone
from looptrainer._unpad.host import on_device


class _Linear(torch.autograd.Function):
    """A linear layer whose backward pass leaves out the rows that have no gradient, such as a prompt's."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(rows, weight)
        return linear(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        rows, weight = (each.to(gradient.dtype) for each in context.saved_tensors)
        # A gradient that is to be differentiated again may be zero without its own gradient being so.
        has_gradient = gradient.amax(1).ne(0) | gradient.amin(1).ne(0) | torch.is_grad_enabled()
        used = has_gradient.nonzero()[:, 0]
        gradient = gradient if len(used) == len(gradient) else gradient.index_select(0, used)
        needs_rows, needs_weight, needs_bias = context.needs_input_grad
        return (
            torch.zeros_like(rows).index_copy(0, used, gradient @ weight) if needs_rows else None,
            gradient.T @ rows[used] if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )


def real_logits(head: Any, backbone: Backbone) -> AbstractContextManager[None]:
    """Patch the output layer. It runs as usual on anything but a slice of the backbone's latest hidden states."""
    project: Callable[..., torch.Tensor] = head.forward
    is_linear = type(head) is torch.nn.Linear and "forward" not in vars(head)

    def logits_of(rows: torch.Tensor) -> torch.Tensor:
        # Finding the rows that have a gradient would wait for any other device.
        if is_linear and rows.device.type == "cpu" and type(head.weight) is torch.nn.Parameter:
            apply: Callable[..., torch.Tensor] = _Linear.apply
            return apply(rows, head.weight, head.bias)
        return project(rows[None]).squeeze(0)

    def forward(hidden: Any, *args: Any, **kwargs: Any) -> Any:
        with untraced():
            found = None if args or kwargs else backbone.tokens_of(hidden)
            if found is not None:
                index, is_padding = found
                real = (~is_padding).flatten().nonzero()[:, 0]
                distinct, slots = index.flatten()[real].unique(return_inverse=True)
                first = torch.zeros_like(distinct).scatter_reduce_(0, slots, real, "amin", include_self=False)
                logits = logits_of(hidden.flatten(0, 1).index_select(0, on_device(first, hidden.device)))
                slot_of = torch.zeros_like(index).masked_scatter_(~is_padding, slots)
                logits = backbone.reads.spread(logits, slot_of, is_padding)
        return project(hidden, *args, **kwargs) if found is None else as_rows_of(hidden, logits)

    return compat.forward_replaced(head, forward)
