"""Nested Python data in a safetensors file, so that loading it never runs code.

The tensor "tree" holds JSON. In it a scalar or a list stands for itself, and everything else is a
one-key object that names its kind; arrays are the file's other tensors.
"""

from __future__ import annotations

import json
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

FORMAT = "2"
_READABLE = ("1", "2")  # The encoding is the same. Format 2 has more sections and keys.
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Unsavable(TypeError):
    pass


def encode(value: Any, tensors: list[torch.Tensor], place: str) -> Any:
    """The JSON form of `value`, its arrays appended to `tensors`. `place` names it in an error."""

    def stored(tensor: torch.Tensor) -> str:
        tensors.append(tensor)
        return str(len(tensors) - 1)

    def each(items: Any) -> list[Any]:
        # This is a fast path for long lists, such as a generator's state or a sampler's order.
        if all(type(item) is int for item in items):
            return list(items)
        return [encode(item, tensors, f"{place}[{index}]") for index, item in enumerate(items)]

    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return {"tensor" if value.device.type == "cpu" else "device_tensor": stored(value)}
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), dtype=np.uint8).copy())
        return {"numpy": [stored(raw), value.dtype.str, value.shape if isinstance(value, np.ndarray) else None]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, tensors, place), encode(item, tensors, f"{place}[{key!r}]")] for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if type(value) is list:
        return each(value)
    if type(value) in _COLLECTIONS.values():
        return {type(value).__name__: each(value)}
    if type(value) is deque:
        return {"deque": [each(value), value.maxlen]}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    raise Unsavable(
        f"{place} is a {type(value).__name__}, which can't be saved without pickle. State may hold dense tensors, "
        "NumPy arrays, numbers, text, bytes and None, in dicts, lists, tuples, sets and deques."
    )


def can_encode(value: Any) -> bool:
    try:
        encode(value, [], "")
    except Unsavable:
        return False
    return True


def _decode(node: Any, file: Any, device: torch.device) -> Any:
    if isinstance(node, list):
        return [_decode(item, file, device) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind in ("tensor", "device_tensor"):
        return file.get_tensor(content).to("cpu" if kind == "tensor" else device, copy=True)
    if kind == "numpy":
        name, dtype, shape = content
        values = np.frombuffer(file.get_tensor(name).numpy().tobytes(), dtype=dtype).copy()
        return values[0] if shape is None else values.reshape(shape)
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "deque":
        return deque(_decode(content[0], file, device), content[1])
    items = _decode(content, file, device)
    if kind in ("dict", "counter"):
        return Counter(dict(items)) if kind == "counter" else dict(items)
    return _COLLECTIONS[kind](items)


def write(path: Path, sections: Mapping[str, Any]) -> None:
    tensors: list[torch.Tensor] = []
    tree = json.dumps({name: encode(value, tensors, name) for name, value in sections.items()}).encode()
    # They are copied, because safetensors refuses tensors that share memory.
    contents = {str(index): tensor.detach().to("cpu", copy=True).contiguous() for index, tensor in enumerate(tensors)}
    contents["tree"] = torch.frombuffer(bytearray(tree), dtype=torch.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(contents, str(path), metadata={"looptrainer_format": FORMAT})


def read(path: Path, section: str, device: torch.device) -> Any:
    """One section of the file, or `None` if it has none by that name."""
    try:
        with safe_open(str(path), framework="pt") as file:
            version = (file.metadata() or {})["looptrainer_format"]
            if version in _READABLE:
                return _decode(json.loads(file.get_tensor("tree").numpy().tobytes()).get(section), file, device)
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}). Resume from another checkpoint.") from error
    raise ValueError(f"{path} has format {version}, and this looptrainer reads up to {FORMAT}. Upgrade looptrainer.")
