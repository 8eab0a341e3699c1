"""A copy of the model's buffers from before a window, as a forward pass on bad data spoils running statistics."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from looptrainer._utils import tensors

_COPIED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LARGEST_CACHE = 2**12

Slot = tuple[torch.nn.Module, str]


def _may_be_statistics(module: torch.nn.Module, key: str, buffer: torch.Tensor) -> bool:
    """Not masks, quantised weights and large caches, which would cost time and memory in each step."""
    if type(buffer) is not torch.Tensor or buffer.is_meta or buffer.layout is not torch.strided:
        return False
    if buffer.dtype not in _COPIED:
        return buffer.dtype is torch.int64 and buffer.numel() == 1
    return key not in module._non_persistent_buffers_set or buffer.numel() <= _LARGEST_CACHE


class BufferBackup:
    """Construction copies, in one call and with no wait for the device."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._unmade: list[Slot] = []
        self._slots: list[Slot] = []
        self._buffers: list[torch.Tensor] = []
        for module in modules:
            for key, buffer in module._buffers.items():
                if buffer is None:
                    self._unmade.append((module, key))
                elif _may_be_statistics(module, key, buffer):
                    self._slots.append((module, key))
                    self._buffers.append(buffer)
        with torch.no_grad():
            self._copies = torch._foreach_mul(self._buffers, 1) if self._buffers else ()

    def restore(self, everything: bool) -> None:
        """Put back the modules that have a buffer which is not finite; and, if `everything`, all lasting buffers."""
        slots = [*self._slots, *self._unmade]
        now = {str(index): each for index, (m, key) in enumerate(slots) if (each := m._buffers[key]) is not None}
        spoilt = {slots[int(index)][0] for index in tensors.not_finite(now)}

        def is_due(module: torch.nn.Module, key: str) -> bool:
            return module in spoilt or (everything and key not in module._non_persistent_buffers_set)

        for (module, key), buffer, copy in zip(self._slots, self._buffers, self._copies, strict=True):
            if is_due(module, key):
                module._buffers[key] = buffer
                if buffer.shape == copy.shape:
                    buffer.detach().copy_(copy)
                else:
                    module._buffers[key] = copy
        for module, key in self._unmade:
            if module in spoilt:
                module._buffers[key] = None
