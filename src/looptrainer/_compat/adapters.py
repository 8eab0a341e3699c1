"""PEFT's adapters, and the names of the weights under them."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig

from looptrainer._compat.models import saves_adapter, uncompiled


def configuration_of(model: Any) -> dict[str, Any]:
    config = getattr(model, "config", None)
    return config.to_dict() if isinstance(config, PretrainedConfig) else {}


def has_default_configuration(model: Any) -> bool:
    """Whether its configuration's class can be built with no arguments, which that of an encoder-decoder pair can't."""
    return not any(getattr(model.config, name, False) for name in ("has_no_defaults_at_init", "is_composition"))


def adapter_settings(model: Any) -> dict[str, Any]:
    """By each adapter's name."""
    if not saves_adapter(model):
        return {}
    settings = {name: config.to_dict() for name, config in model.peft_config.items()}
    return {name: {key: _in_order(value) for key, value in each.items()} for name, each in settings.items()}


def _in_order(value: Any) -> Any:
    """Lists of module names pass through sets on their way."""
    return sorted(value) if isinstance(value, list) and all(isinstance(each, str) for each in value) else value


def has_adapter(model: Any) -> bool:
    """Whether a save holds adapters only: those of a `PeftModel`, or those that transformers' `add_adapter` made."""
    return saves_adapter(model) or bool(getattr(uncompiled(model), "_hf_peft_config_loaded", False))


def active_adapter(model: Any) -> str:
    active = getattr(model, "active_adapters", None) or model.active_adapter  # The first is there from PEFT 0.6.
    active = active() if callable(active) else active
    return active if isinstance(active, str) else str(active[0])


def adapter_state(model: Any, name: str, with_embeddings: bool = False) -> dict[str, torch.Tensor]:
    """An adapter's tensors, under the names that its file has."""
    get_state = import_module("peft").get_peft_model_state_dict
    # Left to decide, PEFT (from 0.7) would ask the Hub whether the embeddings have been resized.
    decides = "save_embedding_layers" in inspect.signature(get_state).parameters
    return dict(get_state(model, adapter_name=name, **({"save_embedding_layers": with_embeddings} if decides else {})))


def set_adapter_state(model: Any, name: str, state: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    """Unlike `load_adapter`, this keeps the adapter's dtype. `others` are saved tensors under the model's names."""
    # The file has what a prompt's encoder puts out, which needn't even have the shape of what goes in.
    embedding = others.get(f"prompt_encoder.{name}.embedding.weight")
    inputs = {} if embedding is None else {"prompt_embeddings": embedding}
    import_module("peft").set_peft_model_state_dict(model, {**state, **inputs}, adapter_name=name)


def add_saved_adapter(model: Any, name: str, folder: Path) -> None:
    """As Trainer does on a resume, but the model keeps its mode and what it trains."""
    trained, training, active = (
        [(p, p.requires_grad) for p in model.parameters()],
        model.training,
        active_adapter(model),
    )
    model.load_adapter(str(folder), name)
    model.set_adapter(active)
    model.train(training)
    for parameter, requires_grad in trained:
        parameter.requires_grad_(requires_grad)


def is_prompt_encoder(name: str) -> bool:
    return name.startswith("prompt_encoder.")


def names_outside_adapters(model: Any) -> list[str]:
    """Those of the model's state that an adapter's file is not sure to hold."""
    inside = re.compile(rf"\.({'|'.join(map(re.escape, model.peft_config))})(\.|$)")
    return [name for name in model.state_dict() if is_prompt_encoder(name) or not inside.search(name)]


def merged_layers(model: Any) -> tuple[str, ...]:
    """The prefixes of the weights that an adapter has been added to, until it is unmerged."""
    if not has_adapter(model):
        return ()
    merged = (
        path for path, each in model.named_modules() if vars(each).get("merged_adapters") or vars(each).get("merged")
    )
    return tuple(f"{path}." for path in merged)


def adapter_depends_on_base(model: Any) -> str | None:
    for config in model.peft_config.values():
        if getattr(config, "use_dora", False) or getattr(config, "init_lora_weights", 1) not in (1, 0, "gaussian"):
            return "the adapter was initialised from the present ones"
    return None


def lora_layers(model: torch.nn.Module) -> list[Any]:
    """PEFT's own LoRA layers over torch's own linear ones."""
    if "peft" not in sys.modules:
        return []
    kind = import_module("peft.tuners.lora").Linear
    layers = (module for module in model.modules() if type(module) is kind)
    return [layer for layer in layers if type(getattr(layer, "base_layer", None)) is torch.nn.Linear]


def plain_lora(layer: Any) -> tuple[Any, Any, Any, float] | None:
    """The dropout, the two factors and the scale, if these are all that the layer now adds to its base."""
    if layer.disable_adapters or layer.merged or len(active := layer.active_adapters) != 1:
        return None
    (name,), settings = active, vars(layer)
    if name not in layer.lora_A or name in settings.get("lora_variant", ()) or settings.get("use_dora", {}).get(name):
        return None
    return layer.lora_dropout[name], layer.lora_A[name], layer.lora_B[name], layer.scaling[name]


def names_in_base_model(model: Any) -> dict[str, str]:
    """For each tensor that the model would have without its adapter, the name that it would have there."""
    if not saves_adapter(model):
        return {name: name for name in model.state_dict()}
    core, adapters = model.get_base_model(), "|".join(map(re.escape, model.peft_config))
    prefix = next(f"{path}." for path, module in model.named_modules() if module is core)
    wrappers = re.compile(rf"\.(base_layer|original_module|modules_to_save\.({adapters}))(?=\.)")
    plain = {prefix + name: wrappers.sub("", name) for name in core.state_dict()}
    return {name: own for name, own in plain.items() if not re.search(rf"\.({adapters})(\.|$)", own)}


def merged(model: Any) -> Any:
    if not hasattr(model.base_model, "merge_and_unload") or model.active_peft_config.is_prompt_learning:
        raise ValueError("This kind of adapter can't be merged. Save it with session.model.save_pretrained().")
    return model.merge_and_unload()
