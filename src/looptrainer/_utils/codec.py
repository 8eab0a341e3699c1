"""Nested Python data in a safetensors file, so that loading it never runs code.

The tensor "tree" holds JSON. In it a scalar or a list stands for itself, and everything else is a
one-key object that names its kind; arrays are the file's other tensors.
"""

from __future__ import annotations

import json
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

FORMAT = "2"
_CPU = torch.device("cpu")
_READABLE = ("1", "2")  # The encoding is the same. Format 2 has more sections and keys.
_DEVICES = "_devices"  # If tensors were on several devices, this section has the index of each one's.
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


def _decode(node: Any, file: Any, device_of: Callable[[str], torch.device]) -> Any:
    if isinstance(node, list):
        return [_decode(item, file, device_of) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind in ("tensor", "device_tensor"):
        return file.get_tensor(content).to("cpu" if kind == "tensor" else device_of(content), copy=True)
    if kind == "numpy":
        name, dtype, shape = content
        values = np.frombuffer(file.get_tensor(name).numpy().tobytes(), dtype=dtype).copy()
        return values[0] if shape is None else values.reshape(shape)
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "deque":
        return deque(_decode(content[0], file, device_of), content[1])
    items = _decode(content, file, device_of)
    if kind in ("dict", "counter"):
        return Counter(dict(items)) if kind == "counter" else dict(items)
    return _COLLECTIONS[kind](items)


def write(path: Path, sections: Mapping[str, Any]) -> None:
    tensors: list[torch.Tensor] = []
    encoded = {name: encode(value, tensors, name) for name, value in sections.items()}
    indices = {str(number): each.device.index for number, each in enumerate(tensors) if each.device.type != "cpu"}
    tree = json.dumps(encoded | ({_DEVICES: indices} if len(set(indices.values())) > 1 else {})).encode()
    # They are copied, because safetensors refuses tensors that share memory.
    contents = {str(index): tensor.detach().to("cpu", copy=True).contiguous() for index, tensor in enumerate(tensors)}
    contents["tree"] = torch.frombuffer(bytearray(tree), dtype=torch.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(contents, str(path), metadata={"looptrainer_format": FORMAT})


def _section(file: Any, section: str, device: torch.device, on_host: Collection[str]) -> Any:
    tree = json.loads(file.get_tensor("tree").numpy().tobytes())
    indices = tree.get(_DEVICES, {}) if device.type != "cpu" else {}
    count = getattr(torch, device.type).device_count() if indices else 0

    def device_of(name: str) -> torch.device:
        return torch.device(device.type, indices[name]) if indices.get(name, count) < count else device

    if not (on_host and section in tree):
        return _decode(tree.get(section), file, device_of)
    pairs = tree[section]["dict"]
    return {key: _decode(node, file, (lambda _: _CPU) if key in on_host else device_of) for key, node in pairs}


def read(path: Path, section: str, device: torch.device, on_host: Collection[str] = ()) -> Any:
    """One section of the file, or `None` if it has none by that name.

    Tensors that were on a device go to `device`, or to their own if they were spread over several. Those under the
    section's keys that are named in `on_host` stay in main memory.
    """
    try:
        with safe_open(str(path), framework="pt") as file:
            version = (file.metadata() or {})["looptrainer_format"]
            if version in _READABLE:
                return _section(file, section, device, on_host)
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}). Resume from another checkpoint.") from error
    raise ValueError(f"{path} has format {version}, and this looptrainer reads up to {FORMAT}. Upgrade looptrainer.")
