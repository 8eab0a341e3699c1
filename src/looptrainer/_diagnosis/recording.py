"""Record how large each module's outputs and gradients are, row by row, in the order in which they are computed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from looptrainer._utils.modules import leaves

Kind = Literal["output", "gradient at output", "gradient at input"]


@dataclass
class Event:
    """One tensor that has passed a module's boundary.

    Attributes:
        sizes: Each row's largest magnitude, or one number if the tensor has no axis of rows.
    """

    module: str
    kind: Kind
    sizes: torch.Tensor

    @property
    def place(self) -> str:
        if self.kind == "output":
            return f"the output of {self.module}"
        if self.kind == "gradient at input":
            return f"the backward pass of {self.module}"
        return f"the gradient that reaches the output of {self.module}"


def _sizes(tensor: torch.Tensor, rows: int, may_be_mask: bool) -> torch.Tensor:
    values = tensor.detach()[:, None] if tensor.ndim and len(tensor) == rows else tensor.detach().reshape(1, -1)
    axes = tuple(range(1, values.ndim))
    highest, lowest = values.amax(axes), values.amin(axes)
    if may_be_mask:  # A mask, or a logit that is ruled out, holds -inf on purpose.
        lowest = lowest.masked_fill(lowest == -torch.inf, 0)
    return torch.maximum(highest, -lowest).float().cpu()


def _is_activation(thing: Any) -> bool:
    return torch.is_tensor(thing) and thing.is_floating_point() and thing.layout is torch.strided and thing.numel() > 0


@contextmanager
def recorded(model: torch.nn.Module, rows: int) -> Iterator[list[Event]]:
    events: list[Event] = []

    def note(module: str, kind: Kind, tensor: torch.Tensor | None) -> None:
        if _is_activation(tensor):
            assert tensor is not None
            events.append(Event(module, kind, _sizes(tensor, rows, may_be_mask=kind == "output")))

    def before(name: str, module: Any, args: Any, kwargs: Any) -> Any:
        def aliased(value: Any) -> Any:
            """A view has only this module's gradient, where the tensor itself has that of all who use it."""
            if _is_activation(value) and value.requires_grad and not value.is_leaf and torch.is_grad_enabled():
                value = value.view_as(value)
                value.register_hook(partial(note, name, "gradient at input"))
            return value

        return tuple(map(aliased, args)), {key: aliased(value) for key, value in kwargs.items()}

    def after(name: str, module: Any, args: Any, outputs: Any) -> None:
        for tensor in filter(_is_activation, leaves(outputs)):
            note(name, "output", tensor)
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(note, name, "gradient at output"))

    with ExitStack() as stack:
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                name = f"{path or 'the model'} ({type(module).__name__})"
                stack.enter_context(module.register_forward_pre_hook(partial(before, name), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(after, name)))
        yield events
