"""Small tools for running and watching a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.dropout import _DropoutNd


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No gradients and no dropout; afterwards each submodule has the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()  # Its copies of the weights have no gradient, and a later pass would reuse them.
        for module, training in modes:  # Parents come first.
            if module.training != training:
                module.train(training)  # It may do more than set the flag: transformers' swaps the Hub's kernels.
                module.training = training


@contextmanager
def without_dropout(things: Iterable[Any]) -> Iterator[None]:
    """Set the rates in these modules and configs to zero. Evaluation mode would also end activation checkpointing."""
    rates = [
        (vars(thing), name, value)
        for thing in things
        for name, value in vars(thing).items()
        if type(value) is float and value and ("drop" in name or (name == "p" and isinstance(thing, _DropoutNd)))
    ]
    try:
        for attributes, name, _ in rates:
            attributes[name] = 0.0
        yield
    finally:
        for attributes, name, value in rates:
            attributes[name] = value


def leaves(value: Any) -> Iterator[Any]:
    """What nested dicts, lists and tuples hold."""
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


class Fingerprint:
    """Tells whether nested inputs are still the same objects, with none changed in place."""

    def __init__(self, inputs: Any) -> None:
        self._leaves = list(leaves(inputs))  # They are held so that their ids can't be reused.
        self._marks = self._marks_of(self._leaves)

    def matches(self, inputs: Any) -> bool:
        return self._marks == self._marks_of(list(leaves(inputs)))

    @staticmethod
    def _marks_of(values: list[Any]) -> list[tuple[int, int]]:
        return [(id(value), value._version if torch.is_tensor(value) else 0) for value in values]
