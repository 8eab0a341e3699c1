"""Saves and restores the global random generators, and those that objects such as samplers keep as attributes."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

States = dict[str, Any]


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


class RNGTracker:
    """The global generators, and those that are attributes of `parts`. A state is named `part:attribute`."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = {name: vars(part) for name, part in parts.items()}
        self._found: dict[str, Any] = {}
        self.search()

    def search(self) -> None:
        """Look for generators among the attributes. It is repeated, as a collator may make one on first use."""
        for name, attributes in self._parts.items():
            for key, value in attributes.items():
                if type(value) in _KIND_OF:
                    self._found[f"{name}:{key}"] = value

    def _attached(self) -> Iterator[tuple[str, Any]]:
        """The generators that were found and are still their objects' attributes."""
        for name, generator in self._found.items():
            part, key = name.split(":")
            if self._parts[part].get(key) is generator:
                yield name, generator

    def attribute_states(self) -> States:
        """The states of the generators that are attributes, without the global ones."""
        kinds = ((name, generator, _KIND_OF[type(generator)]) for name, generator in self._attached())
        return {name: (kind, _KINDS[kind][0](generator)) for name, generator, kind in kinds}

    def states(self) -> States:
        shared = {kind: (kind, _KINDS[kind][0](generator)) for kind, generator in _GLOBAL.items()}
        return shared | self.attribute_states()

    def set(self, states: States) -> None:
        for name, (kind, state) in states.items():
            _, set_state, make = _KINDS[kind]
            part, _, key = name.partition(":")
            if not key:
                set_state(_GLOBAL[kind], state)
            elif key in self._parts.get(part, ()):
                if name not in self._found:
                    self._found[name] = make(state)
                self._parts[part][key] = self._found[name]
                set_state(self._found[name], state)

    def reset(self, states: States) -> None:
        """Like `set`, but also remove the generators that `states` lacks, so that their owners make them again."""
        self.search()
        for name, _ in list(self._attached()):
            # accelerate fails without the dataloader's generator, so that one stays.
            if name not in states and not name.startswith("loader:"):
                part, key = name.split(":")
                self._parts[part][key] = None
        self.set(states)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Restore the generators that exist now when the block ends."""
        self.search()
        before = self.states()
        try:
            yield
        finally:
            self.set(before)
