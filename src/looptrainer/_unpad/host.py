"""Token ids, masks and labels in main memory, where rows are planned, with as few waits for the device as possible."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

# For a tensor on a device: its version when it was copied, and the copy.
_COPIES = WeakIdKeyDictionary()  # type: ignore[no-untyped-call,unused-ignore]


def _copy_of(tensor: torch.Tensor) -> Any:
    if tensor.device.type == "cpu":
        return tensor
    version, copy = _COPIES.get(tensor, (None, None))
    return copy if version == _version(tensor) else None


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def on_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Their values, which must not be changed. Those that are not known yet are read with one wait."""
    if unknown := [each for each in tensors if _copy_of(each) is None]:
        raw = [each.detach().contiguous().view(-1).view(torch.uint8).to(unknown[0].device) for each in unknown]
        for tensor, values in zip(unknown, torch.cat(raw).cpu().split(list(map(len, raw))), strict=True):
            _COPIES[tensor] = _version(tensor), values.clone().view(tensor.dtype).view(tensor.shape)
    return list(map(_copy_of, tensors))


def on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Upload without a wait. MPS may read the source after it has been freed, so there the copy blocks."""
    uploaded = tensor.to(device, non_blocking=device.type != "mps")
    if uploaded is not tensor:
        _COPIES[uploaded] = _version(uploaded), tensor
    return uploaded
