"""Snapshots of the global random generators."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class RNGState:
    """The state, at construction, of Python's, NumPy's and torch's generators and of the device's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._accelerator = None if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)

    def state_dict(self) -> dict[str, Any]:
        return {"python": self._python, "numpy": self._numpy, "cpu": self._cpu, "accelerator": self._accelerator}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], device: torch.device) -> "RNGState":
        rng = cls(device)
        rng._python, rng._numpy, rng._cpu = state["python"], state["numpy"], state["cpu"].cpu()
        rng._accelerator = None if state["accelerator"] is None else state["accelerator"].cpu()
        return rng

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._accelerator is not None:
            getattr(torch, self._device.type).set_rng_state(self._accelerator, self._device)


@contextmanager
def fork_rng(device: torch.device) -> Iterator[None]:
    """Leave the generators as they were, whatever the block draws."""
    before = RNGState(device)
    try:
        yield
    finally:
        before.restore()


def device_states(devices: Sequence[torch.device]) -> list[tuple[str, torch.Tensor]]:
    """Each device's kind, and its generator's state."""
    return [(device.type, getattr(torch, device.type).get_rng_state(device)) for device in devices]


def set_device_states(devices: Sequence[torch.device], states: Sequence[tuple[str, torch.Tensor]]) -> None:
    """Restore the result of `device_states`, skipping a state that is from another kind of device.

    They are matched by position, as a resumed run may be given other devices.
    """
    for device, (kind, state) in zip(devices, states, strict=False):
        if kind == device.type:
            getattr(torch, kind).set_rng_state(state, device)
