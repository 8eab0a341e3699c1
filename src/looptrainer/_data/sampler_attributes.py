"""The state that samplers and streams keep in plain attributes, such as a counter or a shuffled order."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from looptrainer._utils.rng_tracker import States

_MAX_LENGTH = 2**22


def _may_be_state(value: Any) -> bool:
    """Whether an attribute may be state. Anything long or memory-mapped is taken for data, and is not copied."""
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "iuf" and value.size <= _MAX_LENGTH
    if type(value) is torch.Tensor:
        return value.ndim <= 1 and value.device.type == "cpu" and value.numel() <= _MAX_LENGTH
    if type(value) is list:
        return 0 < len(value) <= _MAX_LENGTH and type(value[0]) is type(value[-1]) is int
    return type(value) is int


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return bool(np.array_equal(first, second))
    return torch.equal(first, second) if torch.is_tensor(first) else bool(first == second)


class SamplerAttributes:
    """Saves and restores the counters and lists of numbers that `parts` change, such as an order shuffled in place.

    An attribute that never changes is a setting, and a resumed run may give it another value.
    """

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = {name: vars(part) for name, part in parts.items()}
        self._initial = self.values()
        self._changing: set[str] = set()

    def values(self) -> States:
        """Copies of the attributes, each under the name `part:attribute`."""
        return {
            f"{name}:{key}": value.clone() if torch.is_tensor(value) else copy.copy(value)
            for name, attributes in self._parts.items()
            for key, value in attributes.items()
            if _may_be_state(value)
        }

    def packed(self, *snapshots: States) -> list[States]:
        """Reduce each result of `values()` to the attributes that have ever changed, for a checkpoint."""
        for values in snapshots:
            self._changing |= {name for name in values if not _same(values[name], self._initial.get(name))}
        return [{name: values[name] for name in sorted(self._changing) if name in values} for values in snapshots]

    def set(self, values: States) -> None:
        for name, value in values.items():
            part, key = name.split(":")
            if part not in self._parts or _same(value, current := self._parts[part].get(key)):
                continue
            if torch.is_tensor(current) and torch.is_tensor(value) and current.shape == value.shape:
                current.copy_(value)  # It is set in place, because workers may share its memory.
            else:
                self._parts[part][key] = value.clone() if torch.is_tensor(value) else copy.copy(value)
            self._changing.add(name)
