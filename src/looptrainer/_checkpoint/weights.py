"""Loads saved weights strictly: each saved tensor must have a place, and each of the model's must get a value."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from looptrainer import compat
from looptrainer._checkpoint import files, manifest

Tensors = dict[str, Any]  # A module's extra state needn't be a tensor.
_NAMES_SHOWN = 4


# Reading files


def model_file(folder: Path) -> Path | None:
    """The weights' file or its index. If there are several, the one that the checkpoint was saved with wins."""
    found = manifest.read(folder)
    listed = [name for name in (found and found.files) or () if files.is_model(name)]
    intact = all((folder / name).is_file() for name in listed)
    preferred = [name for name in files.MODEL_FILES if intact and name in listed]
    return next((folder / name for name in (*preferred, *files.MODEL_FILES) if (folder / name).is_file()), None)


def read_file(path: Path) -> Tensors:
    """Read the tensors of one file, or of all the shards that an index names. No code in them is run."""
    if path.name.endswith(".index.json"):
        index = manifest.read_json(path)
        if not (isinstance(index, dict) and isinstance(index.get("weight_map"), dict)):
            raise ValueError(f"{path} is damaged: it has no weight_map.")
        shards = sorted({os.path.basename(str(shard)) for shard in index["weight_map"].values()})
        return {name: value for shard in shards for name, value in read_file(path.with_name(shard)).items()}
    try:
        read = load_file(path) if path.suffix == ".safetensors" else compat.load_without_code(path)
        if not all(torch.is_tensor(value) or name.endswith("_extra_state") for name, value in read.items()):
            raise ValueError("it holds more than tensors")
    except Exception as error:
        raise ValueError(f"{path} can't be read as weights ({str(error).strip():.200}).") from error
    return dict(read)


def in_model_names(model: torch.nn.Module, saved: Tensors, expected: Mapping[str, Any] | None = None) -> Tensors:
    """Undo the renaming and conversion that `save_pretrained` did.

    `expected` is the state to match, if that is not all of the model's.
    """
    expected = model.state_dict(keep_vars=True) if expected is None else expected
    # torch.compile adds a level to the names, and may have been used in only one of the two runs.
    with_compile = {name.replace("_orig_mod.", ""): name for name in expected}
    saved = {name.replace("_orig_mod.", ""): value for name, value in saved.items()}
    best: tuple[int, Tensors] | None = None
    for candidate in compat.converted_weights(model, saved, with_compile):
        tensors = {with_compile.get(name, name): value for name, value in candidate.items()}
        mismatches = (
            len(tensors.keys() - expected.keys())
            + len(_missing(expected, tensors))
            + len(_misshapen(expected, tensors))
        )
        if best is None or mismatches < best[0]:
            best = mismatches, tensors
        if not mismatches:
            break
    assert best is not None, "the last reading is the file as it is"
    return best[1]


# Comparing them with the model


def storage_identity(value: Any) -> Any:
    """A key that is equal for tied weights."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_sparse or not value.data_ptr():
        return id(value)
    return value.device, value.data_ptr(), value.shape, value.stride()


def _missing(expected: Mapping[str, Any], covered: Collection[str]) -> list[str]:
    """The names in `expected` that get no value. A tied weight needs one under only one of its names."""
    names = defaultdict(list)
    for name, value in expected.items():
        names[storage_identity(value) if torch.is_tensor(value) else name].append(name)
    return [tied[0] for tied in names.values() if not any(name in covered for name in tied)]


def _misshapen(expected: Mapping[str, Any], tensors: Tensors) -> list[str]:
    comparable = (name for name in tensors if torch.is_tensor(expected.get(name)) and not name.endswith("_extra_state"))
    built = (name for name in comparable if not torch.nn.parameter.is_lazy(expected[name]))
    return [name for name in built if tensors[name].shape != expected[name].shape]


def _buffer_slots(model: torch.nn.Module) -> dict[str, tuple[torch.nn.Module, str]]:
    """Each declared buffer's module and attribute, also while it is `None`."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{path}.{key}".lstrip("."): (module, key) for path, module in modules for key in module._buffers}


def _unmade_buffers(model: torch.nn.Module, tensors: Tensors) -> dict[str, tuple[torch.nn.Module, str]]:
    """The saved buffers that the model would make on first use, and holds as `None` or as an empty tensor."""
    slots = {name: slot for name, slot in _buffer_slots(model).items() if name in tensors}
    held = {name: module._buffers[key] for name, (module, key) in slots.items()}
    return {name: slots[name] for name, buffer in held.items() if buffer is None or buffer.numel() == 0}


def mismatch_error(source: Path, **faults: Iterable[str]) -> ValueError | None:
    """An error that lists the tensors which don't fit, or `None` if there are none.

    The keywords are `missing`, `unexpected`, `misshapen` and `quantised`, each with the tensors' names.
    """
    words = {
        "missing": "it lacks",
        "unexpected": "the model has no place for",
        "misshapen": "it has another shape for",
        "quantised": "it can't replace the quantised",
    }
    found = {kind: names for kind, given in faults.items() if (names := sorted(given))}
    if not found:
        return None
    clauses = []
    for kind, names in found.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        clauses.append(f"{words[kind]} {', '.join(names[:_NAMES_SHOWN])}{more}")
    fix = "Build the model as the run that saved it did."
    if "unexpected" in found:
        fix += " Declare a buffer that is made on first use in __init__, with register_buffer(name, None)."
    return ValueError(f"{source} doesn't fit the model: {'; '.join(clauses)}. {fix}")


def require_fit(model: torch.nn.Module, tensors: Tensors, source: Path, optional: Collection[str] = ()) -> None:
    """Raise what `load` would, before anything has changed. It goes by names, without the modules' loading hooks."""
    expected, unmade = model.state_dict(keep_vars=True), _unmade_buffers(model, tensors)
    quantised = [
        name
        for name, value in tensors.items()
        if isinstance(expected.get(name), torch.nn.Parameter)
        and value.is_floating_point() > expected[name].is_floating_point()
    ]
    if error := mismatch_error(
        source,
        missing=_missing(expected, {*tensors, *optional}),
        unexpected=tensors.keys() - expected.keys() - _buffer_slots(model).keys(),
        misshapen=set(_misshapen(expected, tensors)) - unmade.keys(),
        quantised=quantised,
    ):
        raise error


def load(model: torch.nn.Module, tensors: Tensors, source: Path, optional: Collection[str] = ()) -> None:
    """Load `tensors`, which are under the model's names. Only the names in `optional` may be missing."""
    device = next((parameter.device for parameter in model.parameters()), None)
    for name, (module, key) in _unmade_buffers(model, tensors).items():
        beside = next((each.device for each in (*module.parameters(), *module.buffers())), device)
        module._buffers[key] = torch.empty_like(tensors[name], device=beside)
    expected = model.state_dict(keep_vars=True)
    try:
        result = model.load_state_dict(tensors, False)  # By position, as some wrappers have no keyword for it.
    except RuntimeError as cause:
        raise mismatch_error(source, misshapen=_misshapen(expected, tensors)) or cause from None
    if result is None:  # The model overrides `load_state_dict`, and reports nothing.
        return
    loaded = expected.keys() - set(result.missing_keys)
    # A buffer that is not persistent any more is the model's to compute.
    unexpected = set(result.unexpected_keys) - _buffer_slots(model).keys()
    if error := mismatch_error(source, missing=_missing(expected, {*loaded, *optional}), unexpected=unexpected):
        raise error


def unmake_buffers(model: torch.nn.Module, names: Iterable[str]) -> None:
    slots = _buffer_slots(model)
    for module, key in (slots[name] for name in names):
        module._buffers[key] = None
