"""Snapshots of the global random generators."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch


class Generators:
    """The state, at construction, of Python's, NumPy's and torch's generators and of the device's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._accelerator = None if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._accelerator is not None:
            getattr(torch, self._device.type).set_rng_state(self._accelerator, self._device)


@contextmanager
def draws_undone(device: torch.device) -> Iterator[None]:
    """Leave the generators as they were, whatever the block draws."""
    before = Generators(device)
    try:
        yield
    finally:
        before.restore()


def device_states(devices: Sequence[torch.device]) -> list[tuple[str, torch.Tensor]]:
    """Each device's kind, and its generator's state."""
    return [(device.type, getattr(torch, device.type).get_rng_state(device)) for device in devices]


def set_device_states(devices: Sequence[torch.device], states: Sequence[tuple[str, torch.Tensor]]) -> None:
    """By position, as a resumed run may be given other devices. A state is of no use to another kind of device."""
    for device, (kind, state) in zip(devices, states, strict=False):
        if kind == device.type:
            getattr(torch, kind).set_rng_state(state, device)
