"""What decides the rows of a pass and their augmentation, besides the data: generators, and samplers' own state."""

from __future__ import annotations

import copy
import ctypes
import json
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

States = dict[str, Any]
_LONGEST_HABIT = 2**22
_TWISTER_BYTES = 625 * 4  # 624 words, and the position in them


def _plain(state: Any) -> str:
    return json.dumps(state, default=np.ndarray.tolist)


def _legacy_state(generator: Any) -> Any:
    state = generator.get_state()
    return _plain(state) if isinstance(state, dict) else (state[0], state[1].tobytes(), *state[2:])


def _set_legacy_state(generator: Any, state: Any) -> None:
    if isinstance(state, str):
        generator.set_state(json.loads(state))
    else:
        generator.set_state((state[0], np.frombuffer(state[1], dtype=np.uint32), *state[2:]))


# For each kind: how to read a state that compares with ==, how to set it, and how to make a generator to take it.
_KINDS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], Any], Callable[[Any], Any]]] = {
    "python": (lambda g: g.getstate(), lambda g, state: g.setstate(state), lambda _: random.Random()),
    "numpy": (_legacy_state, _set_legacy_state, lambda _: np.random.RandomState()),
    "numpy_generator": (
        lambda g: _plain(g.bit_generator.state),
        lambda g, state: setattr(g.bit_generator, "state", json.loads(state)),
        lambda state: np.random.Generator(getattr(np.random, json.loads(state)["bit_generator"])()),
    ),
    "torch": (
        lambda g: g.get_state().numpy().tobytes(),
        lambda g, state: g.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        lambda _: torch.Generator(),
    ),
}
_KIND_OF = {
    random.Random: "python",
    np.random.RandomState: "numpy",
    np.random.Generator: "numpy_generator",
    torch.Generator: "torch",
}
_GLOBAL = {"python": random, "numpy": np.random, "torch": torch.default_generator}


def _python_memory() -> Any:
    generator = vars(random)["_inst"]
    if sys.implementation.name != "cpython":
        return None
    return ctypes.string_at(id(generator), type(generator).__basicsize__), generator.gauss_next


def _numpy_memory() -> Any:
    generator = vars(np.random.mtrand)["_rand"]._bit_generator
    twister = type(generator) is np.random.MT19937
    return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES) if twister else None


class _Globals:
    """The global generators' states. Two are slow to read, and are read again only once their memory changes."""

    def __init__(self) -> None:
        self._memories: dict[str, Any] = {}
        self._states: States = {}
        self._has_spares = False

    def read(self) -> States:
        for kind, memory in (("python", _python_memory()), ("numpy", _numpy_memory()), ("torch", None)):
            if memory is None or memory != self._memories.get(kind):
                state = _KINDS[kind][0](_GLOBAL[kind])
                self._states[kind] = kind, state
                # NumPy keeps a spare normal number elsewhere, and handing it out changes nothing that is seen here.
                self._has_spares |= kind == "numpy" and (memory is None or bool(state[3]))
                self._memories[kind] = None if kind == "numpy" and self._has_spares else memory
        return dict(self._states)


class Dice:
    """The global generators, and those that are attributes of `parts`. A state is named `part:attribute`."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = {name: vars(part) for name, part in parts.items()}
        self._own: dict[str, Any] = {}
        self._globals = _Globals()
        self.search()

    def search(self) -> None:
        """Again, as a collator may make its generator on first use."""
        for name, attributes in self._parts.items():
            for key, value in attributes.items():
                if type(value) in _KIND_OF:
                    self._own[f"{name}:{key}"] = value

    def _attached(self) -> Iterator[tuple[str, Any]]:
        for name, generator in self._own.items():
            part, key = name.split(":")
            if self._parts[part].get(key) is generator:
                yield name, generator

    def own_states(self) -> States:
        kinds = ((name, generator, _KIND_OF[type(generator)]) for name, generator in self._attached())
        return {name: (kind, _KINDS[kind][0](generator)) for name, generator, kind in kinds}

    def states(self) -> States:
        return self._globals.read() | self.own_states()

    def set(self, states: States) -> None:
        for name, (kind, state) in states.items():
            _, set_state, make = _KINDS[kind]
            part, _, key = name.partition(":")
            if not key:
                set_state(_GLOBAL[kind], state)
            elif key in self._parts.get(part, ()):
                if name not in self._own:
                    self._own[name] = make(state)
                self._parts[part][key] = self._own[name]
                set_state(self._own[name], state)

    def reset(self, states: States) -> None:
        """Like `set`; and a generator that didn't exist yet is taken away, to be made again."""
        self.search()
        for name, _ in list(self._attached()):
            if name not in states and not name.startswith("loader:"):  # accelerate's, which it insists on
                part, key = name.split(":")
                self._parts[part][key] = None
        self.set(states)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Generators that exist now are left as they are now."""
        self.search()
        before = self.states()
        try:
            yield
        finally:
            self.set(before)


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


class Habits:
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
