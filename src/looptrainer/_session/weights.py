"""Load weights alone, from a session state, a checkpoint, a model or an adapter."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from looptrainer import compat
from looptrainer._checkpoint import adapter_files, manifest, state_file, weights
from looptrainer._checkpoint.model_state import require_same_frozen
from looptrainer._checkpoint.weights import Tensors
from looptrainer._session import state
from looptrainer._session.identity import flattened, require_same
from looptrainer._utils.adapters import adapter_depends_on_base, adapter_settings, names_in_base_model
from looptrainer._utils.models import never_saved, saves_adapter

Load = Callable[[], None]
# These decide how much an adapter's weights count. Their shapes tell the rest.
_ADAPTER_SCALE = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern")


def loader(model: Any, folder: Path) -> Load:
    """Check that `folder` has weights for all of `model` or for its adapter, and return a function to load them."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Weights from the Hub have to be downloaded first.")
    if (folder / state.FILE).exists():
        return _from_session(model, folder)
    if (folder / "adapter_config.json").exists():
        return _from_adapter(model, folder)
    return _from_model(model, folder)


def _checked(model: Any, saved: Tensors, folder: Path, optional: Collection[str]) -> Load:
    weights.require_fit(model, saved, folder, optional)
    return partial(weights.load, model, saved, folder, optional)


def _from_session(model: Any, folder: Path) -> Load:
    header, saved = state.read(folder, "weights")
    if header.get("sharded"):
        raise ValueError(
            f"{folder} holds FSDP's shards. Load it into a session like the saved one, and export_weights()."
        )
    adapter = {key: value for key, value in header["identity"].items() if key.startswith("adapter.")}
    if not adapter:
        return _into_base(model, saved, folder, state.left_out(header, model))
    _require_adapter(model, adapter, folder)
    require_same_frozen(model, header["frozen"], folder)
    return _checked(model, saved, folder, state.left_out(header, model))


def _from_adapter(model: Any, folder: Path) -> Load:
    settings = manifest.read_json(folder / "adapter_config.json")
    if not isinstance(settings, dict):
        raise ValueError(f"{folder / 'adapter_config.json'} is damaged: it is not a JSON object.")
    name = compat.active_adapter(model) if saves_adapter(model) else "default"
    _require_adapter(model, flattened(f"adapter.{name}.", settings), folder)
    if (path := adapter_files.weights_file(folder)) is None:
        raise FileNotFoundError(f"{folder} has no weights: there is an adapter_config.json, but no adapter_model.")
    adapter, others = adapter_files.read(model, name, path)
    others |= state_file.read(folder, "weights", rank=0) or {}
    load_others = _checked(model, others, folder, optional=model.state_dict())

    def load() -> None:
        compat.set_adapter_state(model, name, adapter, others)
        load_others()

    return load


def _require_adapter(model: Any, saved: dict[str, str], folder: Path) -> None:
    if not saves_adapter(model):
        raise ValueError(
            f"{folder} holds an adapter, and this session's model has none. Give the model the same adapter, or "
            "load a merged model, such as export_weights() writes."
        )
    scale = {key: value for key, value in saved.items() if key.split(".")[2] in _ADAPTER_SCALE}
    require_same(scale, flattened("adapter.", adapter_settings(model)), str(folder))


def _from_model(model: Any, folder: Path) -> Load:
    if (path := weights.model_file(folder)) is None:
        raise FileNotFoundError(f"{folder} has no weights: it is no session state, checkpoint, model or adapter.")
    core, tensors = model.get_base_model() if saves_adapter(model) else model, model.state_dict(keep_vars=True)
    base_tensors = {plain: tensors[name] for name, plain in names_in_base_model(model).items()}
    saved = weights.in_model_names(core, weights.read_file(path), base_tensors) | (
        state_file.read(folder, "weights", 0) or {}
    )
    digests = state_file.read(folder, "frozen", rank=0) or {}  # There are some under save_trainable_only.
    require_same_frozen(model, digests, folder)
    try:
        return _into_base(model, saved, folder, {*digests, *never_saved(core)})
    except ValueError:
        # A published model may have older names, or leftovers that its class knows to ignore.
        is_pretrained = isinstance(core, PreTrainedModel) and (folder / "config.json").exists() and not digests
        if not is_pretrained or (converted := weights_as_pretrained(core, folder)) is None:
            raise
    return _into_base(model, converted, folder, ())


def _into_base(model: Any, saved: Tensors, folder: Path, optional: Collection[str]) -> Load:
    """Prepare to load weights that were saved without an adapter. Both copies of a `modules_to_save` get them."""
    if reason := saves_adapter(model) and adapter_depends_on_base(model):
        raise ValueError(
            f"{folder} can't replace the weights under this adapter, as {reason}. Build the model from it."
        )
    names = names_in_base_model(model)
    placed = {name: saved[plain] for name, plain in names.items() if plain in saved}
    unplaced = {plain: saved[plain] for plain in saved.keys() - set(names.values())}
    exempt = {name for name in model.state_dict() if name not in names or names[name] in optional}
    return _checked(model, placed | unplaced, folder, exempt)


def weights_as_pretrained(model: Any, folder: Path) -> Tensors | None:
    """The folder's weights as `from_pretrained` names them; `None` if it fails, or makes up or drops any."""
    try:
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    except Exception:  # The caller has a better message.
        return None
    return None if report["missing_keys"] or report["unexpected_keys"] else dict(loaded.state_dict())
