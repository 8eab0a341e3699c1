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


class _PaddedLinear(torch.autograd.Function):
    """`linear(rows)[slots]`. Its backward pass leaves out the positions that have no gradient, such as a prompt's."""

    @staticmethod
    def forward(context: Any, rows: Any, weight: Any, bias: Any, slots: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(rows, weight, slots)
        return linear(rows, weight, bias).index_select(0, slots)

    @staticmethod
    def backward(context: Any, padded: torch.Tensor) -> tuple[Any, ...]:
        rows, weight, slots = context.saved_tensors
        rows, weight = rows.to(padded.dtype), weight.to(padded.dtype)
        # A gradient that is to be differentiated again may be zero without its own gradient being so.
        positions = (padded.amax(1).ne(0) | padded.amin(1).ne(0) | torch.is_grad_enabled()).nonzero()[:, 0]
        gradient, used = padded.index_select(0, positions), slots[positions]
        distinct, places = used.unique(return_inverse=True)
        if len(distinct) < len(used):  # A shared prefix has labels.
            gradient, used = gradient.new_zeros(len(distinct), len(weight)).index_add_(0, places, gradient), distinct
        needs_rows, needs_weight, needs_bias, _ = context.needs_input_grad
        return (
            torch.zeros_like(rows).index_copy(0, used, gradient @ weight) if needs_rows else None,
            gradient.T @ rows[used] if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
            None,
        )


def real_logits(head: Any, backbone: Backbone) -> AbstractContextManager[None]:
    """Patch the output layer. It runs as usual on anything but a slice of the backbone's latest hidden states."""
    project: Callable[..., torch.Tensor] = head.forward
    is_linear = type(head) is torch.nn.Linear and "forward" not in vars(head)

    def logits_of(rows: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        # Finding the rows that have a gradient would wait for any other device.
        if is_linear and rows.device.type == "cpu" and type(head.weight) is torch.nn.Parameter:
            apply: Callable[..., torch.Tensor] = _PaddedLinear.apply
            return apply(rows, head.weight, head.bias, slots)
        logits = project(rows[None]).squeeze(0)
        return logits.index_select(0, on_device(slots, logits.device))

    def forward(hidden: Any, *args: Any, **kwargs: Any) -> Any:
        with untraced():
            found = None if args or kwargs else backbone.tokens_of(hidden)
            if found is not None:
                index, is_padding = found
                real = (~is_padding).flatten().nonzero()[:, 0]
                distinct, slots = index.flatten()[real].unique(return_inverse=True)
                first = torch.zeros_like(distinct).scatter_reduce_(0, slots, real, "amin", include_self=False)
                rows = hidden.flatten(0, 1).index_select(0, on_device(first, hidden.device))
                slot_of = torch.zeros_like(index).masked_scatter_(~is_padding, slots)
                logits = backbone.reads.watched(logits_of(rows, slot_of.flatten()), is_padding)
        return project(hidden, *args, **kwargs) if found is None else as_rows_of(hidden, logits)

    return compat.forward_replaced(head, forward)
