"""Saves and restores the objects given to `register_state`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch

from looptrainer._utils import codec


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Mapping[Any, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def _loads_with(obj: Any, loaders: tuple[Any, ...]) -> bool:
    """A module's extra state is the exception, as it is handed over as it is."""
    has_extra_state = isinstance(obj, torch.nn.Module) and any(key.endswith("_extra_state") for key in obj.state_dict())
    return getattr(obj.load_state_dict, "__func__", None) in loaders and not has_extra_state


class Registry:
    """The registered objects, and the loaded state that no object has been registered for yet."""

    def __init__(self) -> None:
        self.objects: dict[str, Stateful] = {}
        self._unclaimed: dict[str, Any] = {}

    def register(self, name: str, obj: Stateful) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"register_state() takes a name and then the object, but the name is {name!r:.60}.")
        if not isinstance(obj, Stateful):
            raise TypeError(f"{name!r} is a {type(obj).__name__}, which needs state_dict() and load_state_dict().")
        codec.encode(obj.state_dict(), [], f"The state of {name!r}")  # Fail now, not at the first checkpoint.
        self.objects[name] = obj
        self._claim(name)

    @property
    def self_placing(self) -> list[str]:
        """The names of the objects that copy a loaded state to their own devices, so that it needn't be there."""
        loaders = torch.nn.Module.load_state_dict, torch.optim.Optimizer.load_state_dict
        return [name for name, obj in self.objects.items() if _loads_with(obj, loaders)]

    def restore(self, saved: dict[str, Any], warn: Callable[[str], None]) -> None:
        """Load what is registered. The rest waits for a later `register`, and is saved again meanwhile."""
        self._unclaimed = saved
        for name in self.objects:
            if name not in saved:
                warn(f"The checkpoint has no state for {name!r}, which keeps its current value.")
            self._claim(name)

    def forget_unclaimed(self) -> None:
        self._unclaimed = {}

    def state(self) -> dict[str, Any]:
        return {**self._unclaimed, **{name: obj.state_dict() for name, obj in self.objects.items()}}

    def _claim(self, name: str) -> None:
        if name in self._unclaimed:
            try:
                self.objects[name].load_state_dict(self._unclaimed.pop(name))
            except Exception as error:
                raise ValueError(f"The checkpoint's state for {name!r} doesn't fit the object: {error}") from error
