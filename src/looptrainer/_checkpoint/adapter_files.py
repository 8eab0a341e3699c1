"""Reads a PEFT adapter's files, and adds the base model's changed tensors, which PEFT loads like any other."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from looptrainer import compat
from looptrainer._checkpoint import files, weights
from looptrainer._checkpoint.weights import Tensors
from looptrainer._utils import disk
from looptrainer._utils.adapters import has_adapter
from looptrainer._utils.models import saves_adapter
from looptrainer._utils.tensors import is_quantised_weight

_PREFIX = "base_model.model."
# This key goes into the config's `auto_mapping`, the one field that PEFT keeps on loading whatever it holds.
_CHANGED_KEY = "looptrainer_base_tensors"


def weights_file(folder: Path) -> Path | None:
    return next((folder / name for name in files.ADAPTER_FILES if (folder / name).is_file()), None)


def find(model: Any, folder: Path) -> dict[str, Path]:
    """Each adapter's weights file, by the adapter's name. PEFT gives all but the default one a subfolder.

    Only a checkpoint is searched for adapters that the model lacks. Another folder may hold checkpoints, or anything.
    """
    found = {}
    for directory in (folder, *sorted(path for path in folder.iterdir() if path.is_dir())):
        is_ours = directory == folder or directory.name in model.peft_config or (folder / files.TRAINER_STATE).exists()
        if is_ours and (path := weights_file(directory)):
            at_top = "default" if "default" in model.peft_config else compat.active_adapter(model)
            found[at_top if directory == folder else directory.name] = path
    return found


def _prefix(model: Any) -> str:
    """The prefix that the file adds to the model's names. transformers saves its adapters as a `PeftModel` would."""
    return "" if saves_adapter(model) else _PREFIX


def read(model: Any, adapter: str, path: Path) -> tuple[Tensors, Tensors]:
    """Return the adapter's tensors, checked against the model, and the base model's tensors that the file holds."""
    saved = {
        name.replace("_orig_mod.", "").removeprefix(_prefix(model)): value
        for name, value in weights.read_file(path).items()
    }
    expected, state = compat.adapter_state(model, adapter), model.state_dict()
    adapter_tensors = {name: saved.pop(name) for name in expected if name in saved}
    misshapen = [name for name in adapter_tensors if adapter_tensors[name].shape != expected[name].shape]
    if error := weights.mismatch_error(path, missing=expected.keys() - adapter_tensors.keys(), misshapen=misshapen):
        raise error
    if saved.keys() - state.keys():
        # With the embeddings PEFT saves second copies of an adapter's tensors, under names that it never loads.
        copies = compat.adapter_state(model, adapter, with_embeddings=True).keys() - state.keys()
        saved = {name: value for name, value in saved.items() if name not in copies}
    # PEFT counts trained biases as the adapter's, under the names that the model has for them.
    return adapter_tensors, saved | {name: value for name, value in adapter_tensors.items() if name in state}


def require_storable(model: Any, changed: Mapping[str, torch.Tensor]) -> None:
    """Raise if a changed tensor of the base model can't be put into an adapter's file."""
    merged = compat.merged_layers(model)
    if name := next((name for name in changed if name.startswith(merged)), None):
        raise RuntimeError(f"{name} has changed in training and has the adapter merged into it. Unmerge it to save.")
    parameters = dict(model.named_parameters())
    if name := next((name for name in changed if is_quantised_weight(parameters.get(name))), None):
        raise RuntimeError(
            f"The quantised {name} has changed in training, and an adapter's file can't hold it. "
            "Leave quantised weights as they are, or load the base model without quantisation."
        )


def add_base_tensors(model: Any, folder: Path, changed: Mapping[str, torch.Tensor]) -> None:
    """Add the `changed` tensors to each adapter in `folder`, so that it loads onto the original base model."""
    for path in (path for name, path in find(model, folder).items() if name in model.peft_config):
        _list_in_config(path.with_name("adapter_config.json"), changed)
        saved = weights.read_file(path)
        present = {weights.storage_identity(each) for name, each in changed.items() if _prefix(model) + name in saved}
        # Tied tensors are written once, under their first name.
        distinct = {weights.storage_identity(each): (name, each) for name, each in reversed(list(changed.items()))}
        new = {
            _prefix(model) + name: tensor.detach().to("cpu", copy=True).contiguous()
            for identity, (name, tensor) in distinct.items()
            if identity not in present
        }
        if new:
            partial = path.with_name(f".{path.name}.partial")
            if path.suffix == ".safetensors":
                save_file(saved | new, partial, metadata={"format": "pt"})
            else:
                torch.save(saved | new, partial)
            disk.replace(partial, path)


def _list_in_config(path: Path, changed: Mapping[str, torch.Tensor]) -> None:
    if path.is_file():
        config = json.loads(path.read_bytes())
        config["auto_mapping"] = {**(config.get("auto_mapping") or {}), _CHANGED_KEY: sorted(changed)}
        disk.write_atomically(path, json.dumps(config, indent=2, sort_keys=True))


def loaded_base_tensors(model: Any) -> list[str]:
    """The names of the base model's tensors that were loaded from an adapter which an earlier run saved."""
    configs = model.peft_config.values() if has_adapter(model) else ()
    return [name for config in configs for name in (config.auto_mapping or {}).get(_CHANGED_KEY, ())]
