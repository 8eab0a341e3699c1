"""Snapshots of the global random generators."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

DeviceStates = Sequence[tuple[str, torch.Tensor]]  # Each device's kind, and its generator's state.


class RNGState:
    """The state, at construction, of Python's, NumPy's and torch's generators, and of all devices like `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._devices = device_states(device)

    def state_dict(self) -> dict[str, Any]:
        return {"python": self._python, "numpy": self._numpy, "cpu": self._cpu, "devices": self._devices}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], device: torch.device) -> "RNGState":
        rng = cls(device)
        rng._python, rng._numpy, rng._cpu = state["python"], state["numpy"], state["cpu"].cpu()
        rng._devices = state["devices"] if "devices" in state else from_format_1(state["accelerator"], device)
        return rng

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        set_device_states(self._device, self._devices)


@contextmanager
def fork_rng(device: torch.device) -> Iterator[None]:
    """Leave the generators as they were, whatever the block draws."""
    before = RNGState(device)
    try:
        yield
    finally:
        before.restore()


def _with_generators(device: torch.device) -> list[torch.device]:
    """`device` first, and then the others of its kind. Under `device_map` or DataParallel, those draw too."""
    module: Any = None if device.type == "cpu" else getattr(torch, device.type, None)
    if not hasattr(module, "get_rng_state"):
        return []
    count = module.device_count() if hasattr(module, "device_count") else 1
    own = device.index if device.index is not None else module.current_device() if count > 1 else 0
    return [device, *(torch.device(device.type, index) for index in range(count) if index != own)]


def device_states(device: torch.device) -> DeviceStates:
    """Reading a generator doesn't wait for its device, and takes none of its memory."""
    return [(each.type, getattr(torch, each.type).get_rng_state(each)) for each in _with_generators(device)]


def set_device_states(device: torch.device, states: DeviceStates) -> None:
    """Restore the result of `device_states`, skipping a state that is from another kind of device.

    They are matched by position, as a resumed run may be given other devices.
    """
    for each, (kind, state) in zip(_with_generators(device), states, strict=False):
        if kind == each.type:
            getattr(torch, kind).set_rng_state(state.cpu(), each)


def from_format_1(state: torch.Tensor | None, device: torch.device) -> DeviceStates:
    """That format has one device's state, without its kind."""
    return [] if state is None else [(device.type, state)]
