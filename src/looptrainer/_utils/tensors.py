"""Questions about many tensors at once, answered on their devices with one wait for each device."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

_WORDS_PER_ROW = 512
_SAMPLED_VALUES = 1024
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _read_each(tensors: Mapping[str, Any], reduce: Callable[[list[torch.Tensor]], torch.Tensor]) -> dict[str, Any]:
    """`reduce` turns the dense tensors that hold one value into a scalar. Values that hold none are left out."""
    by_device: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, value in tensors.items():
        if parts := dense_parts(value):
            result = reduce(parts)
            by_device[result.device][name] = result
    read = (zip(each, torch.stack(list(each.values())).tolist(), strict=True) for each in by_device.values())
    return {name: number for pairs in read for name, number in pairs}


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Weighted sums of the rows and the columns of its bytes, so that values which only move are noticed too."""
    raw = tensor.contiguous().reshape(-1).view(torch.uint8)
    row_bytes = 8 * _WORDS_PER_ROW
    if len(raw) % row_bytes or raw.storage_offset() % 8:
        raw = torch.cat([raw, raw.new_zeros(-len(raw) % row_bytes)])
    words = raw.view(torch.int64).view(-1, _WORDS_PER_ROW)
    sums = torch.cat([words.sum(dim=0), words.sum(dim=1)])  # Overflow wraps round, which is what a checksum wants.
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()


def checksums(tensors: Mapping[str, Any]) -> dict[str, int]:
    """Of every byte. They are for comparing within one process, and are never stored."""
    return _read_each(tensors, lambda parts: torch.stack([_checksum(part) for part in parts]).sum())


def digest(tensor: torch.Tensor) -> str:
    """Of a spread of values. Checkpoints store it, to tell the weights that they leave out from another model's."""
    values = tensor.detach().reshape(-1)
    sample = values[:: max(len(values) // _SAMPLED_VALUES, 1)].cpu().float()
    return hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:16]


def not_finite(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Those that hold a value which is not finite, each with "NaN" or "inf"."""
    floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype in _FLOATS}
    # A sum is quick and needs no memory, but it can overflow, so the suspects get a second look.
    suspect = _read_each(floats, lambda parts: ~torch.stack([part.sum().isfinite() for part in parts]).all())
    found = {}
    for name in (name for name in floats if suspect.get(name)):
        parts = dense_parts(floats[name])
        if any(part.isnan().any() for part in parts):
            found[name] = "NaN"
        elif any(part.isinf().any() for part in parts):
            found[name] = "inf"
    return found


def local_shard(tensor: Any) -> torch.Tensor:
    """What this process holds of it, under ZeRO 3 and under FSDP 2."""
    part = tensor if getattr(tensor, "ds_tensor", None) is None else tensor.ds_tensor
    local: torch.Tensor = part.detach().to_local() if hasattr(part, "to_local") else part.data
    return local


def dense_parts(value: Any) -> list[torch.Tensor]:
    """The plain tensors that hold its values on this process. A quantised one may have several."""
    if not torch.is_tensor(value) or torch.nn.parameter.is_lazy(value) or value.is_meta:
        return []
    tensor: Any = local_shard(value)
    if hasattr(tensor, "__tensor_flatten__"):
        return [part for name in tensor.__tensor_flatten__()[0] for part in dense_parts(getattr(tensor, name))]
    if tensor.is_quantized:
        return [tensor.int_repr()]
    return [tensor if tensor.layout is torch.strided else tensor.to_dense()] if tensor.numel() else []


def is_quantised_weight(tensor: torch.Tensor | None) -> bool:
    return hasattr(tensor, "quant_state") or hasattr(tensor, "SCB") or hasattr(tensor, "__tensor_flatten__")
