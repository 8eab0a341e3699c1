"""One call of a torch function, as a trace sees it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from looptrainer._loss import recipes
from looptrainer._loss.recipes import Recipe
from looptrainer._loss.terms import Constant, PerRow, Reduced, Tag

_SYNONYMS = {
    **dict.fromkeys(("radd", "iadd"), "add"),
    **dict.fromkeys(("isub", "subtract"), "sub"),
    **dict.fromkeys(("rmul", "imul", "multiply"), "mul"),
    **dict.fromkeys(("truediv", "itruediv", "idiv", "divide", "true_divide"), "div"),
    "rtruediv": "rdiv",
    "nansum": "sum",
    "negative": "neg",
    "concat": "cat",
    **dict.fromkeys(("clamp_min", "clip", "maximum"), "clamp"),
}
_IN_PLACE_OPERATORS = (
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__idiv__",
    "__iand__",
    "__ior__",
    "__setitem__",
)


def name_of(function: Any) -> tuple[str, bool]:
    """One name for `a + b`, `torch.add` and `a.add_`, and whether it changes its first argument."""
    name = getattr(function, "__name__", "")
    if name == "__get__":  # It reads a property, such as `.T`.
        return function.__self__.__name__ if hasattr(function.__self__, "__name__") else "", False
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return _SYNONYMS.get(name.strip("_"), name.strip("_")), in_place


def call_site() -> str:
    """The line that has called torch. It is a name by which a step of the loss is recognised in another micro-batch."""
    frame: Any = inspect.currentframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("looptrainer._loss", "torch.")):
        frame = frame.f_back
    return f"{frame.f_code.co_name}:{frame.f_lineno}"


@dataclass
class Operation:
    """It is made after the call.

    Attributes:
        result: One tensor that it has returned or changed.
        inputs: The tensors among its arguments that have a tag.
        first_before: A copy of the first argument, if that was a number which the call has changed.
        rows: Those of the micro-batch.
    """

    function: Any
    name: str
    in_place: bool
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: torch.Tensor
    inputs: list[tuple[torch.Tensor, Tag]]
    first_before: torch.Tensor | None
    rows: int

    def tag(self, value: Any) -> Tag | None:
        return next((tag for tensor, tag in self.inputs if tensor is value), None)

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    @property
    def batch(self) -> int | None:
        batches = {tag.batch for _, tag in self.inputs if not isinstance(tag, Constant)} - {None}
        return batches.pop() if len(batches) == 1 else MIXED if batches else None

    def recipe(self, function: Callable[..., Any] | None = None) -> Recipe | None:
        """That of the result, or of what `function` makes of the same arguments."""
        if any(isinstance(tag, Constant) or tag.recipe is None for _, tag in self.inputs):
            return None

        def recipe_of(value: Any) -> Any:
            tag = self.tag(value) if isinstance(value, torch.Tensor) else None
            return tag.recipe if isinstance(tag, (PerRow, Reduced)) else value

        arguments = self.args, dict(self.kwargs)
        return recipes.recorded(function or self.function, self.name, arguments, self.in_place, recipe_of)


# This stands for the batch of a tensor that was computed from several.
MIXED = -1
