"""Record how a tensor was computed from a batch's columns, so that it can be computed for another batch.

That is how a mask's sum over the whole window is known while only the first micro-batch has been run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch

_MOST_OPERATIONS = 64
_LARGEST_CONSTANT = 2**20
_RANDOM = ("rand", "bernoulli", "dropout", "multinomial", "normal", "uniform")
_PICKS = ("eq", "ne", "remainder", "mod")
_NOT_SIZES = (-100, -2, -1, 0, 1)


@dataclass(frozen=True)
class Recipe:
    """A function from a batch to a tensor.

    Attributes:
        outline: Its operations and columns, without any size, so that it is the same for every batch.
        columns: Those that it reads.
        exact: The outline with all its numbers. Two recipes of one batch that agree in it give the same tensor.
        any_shape: No number in it can be a size of the batch that it was recorded on.
    """

    compute: Callable[[Any], Any]
    outline: str
    columns: frozenset[str]
    operations: int = 0
    any_shape: bool = True
    exact: str = ""

    def then(self, name: str, function: Callable[[Any], Any], detail: object = "") -> Recipe:
        compute = self.compute
        return replace(
            self,
            compute=lambda batch: function(compute(batch)),
            outline=f"{name}({self.outline})",
            exact=f"{name}({self.exact} {detail})",
            operations=self.operations + 1,
        )


def column(key: str) -> Recipe:
    return Recipe(itemgetter(key), key, frozenset([key]), exact=key)


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, function) for item in value)
    if type(value) is dict:
        return {key: _mapped(item, function) for key, item in value.items()}
    return function(value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _is_column_pick(name: str, template: Any) -> bool:
    """As in `labels[:, 2]`."""
    index = template[0][1] if name == "getitem" else None
    return isinstance(index, tuple) and all(
        type(each) is int or each in (slice(None), ...)
        for each in index
        if not isinstance(each, (Recipe, torch.Tensor))
    )


def recorded(
    function: Any, name: str, arguments: tuple[Any, Mapping[str, Any]], in_place: bool, recipe_of: Callable[[Any], Any]
) -> Recipe | None:
    """The recipe of one call. `recipe_of` gives an argument's recipe, or the argument itself if it is a constant."""
    if any(word in name for word in _RANDOM):
        return None
    template = _mapped(arguments, recipe_of)
    leaves = list(_leaves(template))
    parts = [leaf for leaf in leaves if isinstance(leaf, Recipe)]
    constants = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    operations = 1 + sum(part.operations for part in parts)
    is_heavy = any(isinstance(each, torch.nn.Parameter) or each.numel() > _LARGEST_CONSTANT for each in constants)
    if not parts or operations > _MOST_OPERATIONS or is_heavy or any(each.requires_grad for each in constants):
        return None

    def compute(batch: Any) -> Any:
        args, kwargs = _mapped(template, lambda leaf: leaf.compute(batch) if isinstance(leaf, Recipe) else leaf)
        if not in_place:
            return function(*args, **kwargs)
        target = args[0].clone()
        function(target, *args[1:], **kwargs)
        return target

    has_size = any(type(leaf) is int and leaf not in _NOT_SIZES for leaf in leaves) or bool(constants)
    # The numbers that pick out a task or a class tell one mask from another. Any other integer may be a size.
    is_pick = name in _PICKS or _is_column_pick(name, template)
    picks = [repr(leaf) for leaf in leaves if type(leaf) is int] if is_pick else []
    outline = f"{name}({', '.join([*(part.outline for part in parts), *picks])})"
    columns = frozenset().union(*(part.columns for part in parts))
    any_shape = not has_size and all(part.any_shape for part in parts)
    exact = f"{name}{[_exactly(leaf) for leaf in leaves]}"
    return Recipe(compute, outline, columns, operations, any_shape, exact)


def _exactly(leaf: Any) -> Any:
    return hash(leaf.exact) if isinstance(leaf, Recipe) else id(leaf) if isinstance(leaf, torch.Tensor) else leaf
