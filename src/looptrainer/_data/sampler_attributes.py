"""The state that samplers and streams keep in plain attributes, such as a counter or a shuffled order."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from looptrainer._utils.rng_tracker import States

_LONGEST_HABIT = 2**22


def _is_habit(value: Any) -> bool:
    """Anything longer, or mapped from a file, is taken for data, which is not to be copied."""
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "iuf" and value.size <= _LONGEST_HABIT
    if type(value) is torch.Tensor:
        return value.ndim <= 1 and value.device.type == "cpu" and value.numel() <= _LONGEST_HABIT
    if type(value) is list:
        return 0 < len(value) <= _LONGEST_HABIT and type(value[0]) is type(value[-1]) is int
    return type(value) is int


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return bool(np.array_equal(first, second))
    return torch.equal(first, second) if torch.is_tensor(first) else bool(first == second)


class SamplerAttributes:
    """Counters and lists of numbers that `parts` change as they are used, such as an order shuffled in place.

    One that never changes is a setting, and a resumed run may give it another value.
    """

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = {name: vars(part) for name, part in parts.items()}
        self._first = self.values()
        self._changing: set[str] = set()

    def values(self) -> States:
        return {
            f"{name}:{key}": value.clone() if torch.is_tensor(value) else copy.copy(value)
            for name, attributes in self._parts.items()
            for key, value in attributes.items()
            if _is_habit(value)
        }

    def packed(self, *moments: States) -> list[States]:
        """For a checkpoint: those of `values()` that have ever changed."""
        for values in moments:
            self._changing |= {name for name in values if not _same(values[name], self._first.get(name))}
        return [{name: values[name] for name in sorted(self._changing) if name in values} for values in moments]

    def set(self, values: States) -> None:
        for name, value in values.items():
            part, key = name.split(":")
            if part not in self._parts or _same(value, own := self._parts[part].get(key)):
                continue
            if torch.is_tensor(own) and torch.is_tensor(value) and own.shape == value.shape:
                own.copy_(value)  # which may be shared with workers
            else:
                self._parts[part][key] = value.clone() if torch.is_tensor(value) else copy.copy(value)
            self._changing.add(name)
