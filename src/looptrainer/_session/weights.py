"""Weights alone, from any kind of folder that holds some."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from looptrainer import compat
from looptrainer._checkpoint import codec, manifest
from looptrainer._checkpoint.additions import state_path
from looptrainer._checkpoint.frozen import Frozen
from looptrainer._session import state
from looptrainer._session.identity import flattened, require_same

Tensors = Mapping[str, torch.Tensor]
# What decides how much an adapter's weights count. Their shapes tell the rest.
_ADAPTER_SCALE = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern")


@dataclass(frozen=True)
class Source:
    """`load` copies the weights, which have been read and checked. `replaces_frozen`: those under an adapter too."""

    load: Callable[[], object]
    replaces_frozen: bool


def source(model: Any, folder: Path) -> Source:
    """Raises, before anything changes, unless `folder` has weights for all of `model` or for its adapter."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Weights from the Hub have to be downloaded first.")
    if (folder / state.FILE).exists():
        return _from_session(model, folder)
    if (folder / "adapter_config.json").exists():
        return _from_adapter(model, folder)
    return _from_model(model, folder)


def _from_session(model: Any, folder: Path) -> Source:
    header, weights = state.read(folder, "weights")
    adapter = {key: value for key, value in header["identity"].items() if key.startswith("adapter.")}
    if not adapter:
        return _copying(_base_tensors(model, folder), weights, folder)
    _require_adapter(model, adapter, folder)
    Frozen().check(model, header["frozen"], str(folder))
    return _copying(model.state_dict(keep_vars=True), weights, folder, header["frozen"])


def _from_adapter(model: Any, folder: Path) -> Source:
    settings = manifest.read_json(folder / "adapter_config.json")
    if not isinstance(settings, dict):
        raise ValueError(f"{folder / 'adapter_config.json'} is damaged: it is not a JSON object.")
    name = model.active_adapter if compat.saves_adapter(model) else "default"
    _require_adapter(model, flattened(f"adapter.{name}.", settings), folder)
    weights = _read(folder, "adapter_model", "adapter_model")
    expected, load = compat.adapter_weights(model)
    _copying(expected, weights, folder)  # for its checks
    return Source(partial(load, weights), replaces_frozen=False)


def _require_adapter(model: Any, saved: dict[str, str], folder: Path) -> None:
    if not compat.saves_adapter(model):
        raise ValueError(
            f"{folder} holds an adapter, and this session's model has none. Give the model the same adapter, or "
            "load a merged model, such as export_weights() writes."
        )
    scale = {key: value for key, value in saved.items() if key.split(".")[2] in _ADAPTER_SCALE}
    require_same(scale, flattened("adapter.", compat.adapter_settings(model)), str(folder))


def _from_model(model: Any, folder: Path) -> Source:
    own, weights = _base_tensors(model, folder), _read(folder, "model", "pytorch_model")
    core = model.get_base_model() if compat.saves_adapter(model) else model
    additions = state_path(folder, 0)
    if digests := additions.exists() and codec.read(additions, "frozen", torch.device("cpu")):  # save_trainable_only
        Frozen().check(model, digests, str(folder))
        return _copying(own, weights, folder, digests)
    try:
        return _copying(own, weights, folder)
    except ValueError as fault:
        if not (isinstance(core, PreTrainedModel) and (folder / "config.json").exists()):
            raise
        # The file's names may be older ones, or those of unfused experts, which transformers knows how to convert.
        converted = compat.converted_weights(core, folder)
        if converted is None:
            raise fault from None
    return _copying(own, converted, folder)


def _base_tensors(model: Any, folder: Path) -> list[tuple[str, torch.Tensor]]:
    if reason := compat.saves_adapter(model) and compat.adapter_depends_on_base(model):
        raise ValueError(
            f"{folder} can't replace the weights under this adapter, as {reason}. Build the model from it."
        )
    return compat.base_tensors(model)


def _copying(own: Any, weights: Tensors, folder: Path, exempt: Collection[str] = ()) -> Source:
    """`own` has names and tensors, as a dict or as pairs. A tensor with several names needs a value under one."""
    pairs = list(own.items() if isinstance(own, Mapping) else own)
    names: dict[int, list[str]] = defaultdict(list)
    for name, tensor in pairs:
        names[id(tensor)].append(name)
    found = [(name, tensor) for name, tensor in pairs if name in weights]
    faults = {
        "lacks": [each[0] for each in names.values() if not any(name in weights or name in exempt for name in each)],
        "has no place here for": sorted(weights.keys() - {name for name, _ in pairs}),
        "has another shape for": [name for name, tensor in found if weights[name].shape != tensor.shape],
        "can't replace the quantised": [
            name for name, tensor in found if weights[name].is_floating_point() and not tensor.is_floating_point()
        ],
    }
    listed = [f"it {fault} {', '.join(keys[:4])}{', ...' * (len(keys) > 4)}" for fault, keys in faults.items() if keys]
    if listed:
        raise ValueError(f"{folder} doesn't fit this session's model: {'; '.join(listed)}.")
    return Source(lambda: [tensor.detach().copy_(weights[name]) for name, tensor in found], replaces_frozen=not exempt)


def _read(folder: Path, safe_name: str, torch_name: str) -> Tensors:
    """From one file, or from those that an index names."""
    for name in (f"{safe_name}.safetensors", f"{torch_name}.bin"):
        if (folder / name).exists():
            return _read_file(folder / name)
        if (index := folder / f"{name}.index.json").exists():
            listed = manifest.read_json(index)
            if not (isinstance(listed, dict) and isinstance(listed.get("weight_map"), dict)):
                raise ValueError(f"{index} is damaged: it has no weight_map.")
            shards = sorted({Path(str(shard)).name for shard in listed["weight_map"].values()})
            return {key: value for shard in shards for key, value in _read_file(folder / shard).items()}
    raise FileNotFoundError(f"{folder} has no weights: it is no session state, checkpoint, model or adapter.")


def _read_file(path: Path) -> Tensors:
    try:
        read = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        if not all(map(torch.is_tensor, read.values())):
            raise ValueError("it holds more than tensors")
    except Exception as error:
        raise ValueError(f"{path} can't be read as weights ({str(error).strip():.100}).") from error
    return dict(read)
