"""PEFT's adapters, and the names of the weights under them."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig

from looptrainer._compat.models import saves_adapter


def configuration_of(model: Any) -> dict[str, Any]:
    config = getattr(model, "config", None)
    return config.to_dict() if isinstance(config, PretrainedConfig) else {}


def adapter_settings(model: Any) -> dict[str, Any]:
    """By each adapter's name."""
    if not saves_adapter(model):
        return {}
    settings = {name: config.to_dict() for name, config in model.peft_config.items()}
    return {name: {key: _in_order(value) for key, value in each.items()} for name, each in settings.items()}


def _in_order(value: Any) -> Any:
    """Lists of module names pass through sets on their way."""
    return sorted(value) if isinstance(value, list) and all(isinstance(each, str) for each in value) else value


def adapter_weights(model: Any) -> tuple[dict[str, torch.Tensor], Callable[[Any], Any]]:
    """The active adapter's, under the names that its file has; and a function that loads such a dict."""
    peft, name = import_module("peft"), model.active_adapter
    own = peft.get_peft_model_state_dict(model, adapter_name=name)
    return own, partial(peft.set_peft_model_state_dict, model, adapter_name=name)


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


def base_tensors(model: Any) -> list[tuple[str, torch.Tensor]]:
    """The state of the model without its adapter. A module that is trained whole has two tensors under one name."""
    if not saves_adapter(model):
        return [(name, each) for name, each in model.state_dict(keep_vars=True).items() if torch.is_tensor(each)]
    core, adapters = model.get_base_model(), "|".join(map(re.escape, model.peft_config))
    wrappers = re.compile(rf"\.(base_layer|original_module|modules_to_save\.({adapters}))(?=\.)")
    named = ((wrappers.sub("", name), each) for name, each in core.state_dict(keep_vars=True).items())
    return [(name, each) for name, each in named if not re.search(rf"\.({adapters})(\.|$)", name)]


def merged(model: Any) -> Any:
    if not hasattr(model.base_model, "merge_and_unload") or model.active_peft_config.is_prompt_learning:
        raise ValueError("This kind of adapter can't be merged. Save it with session.model.save_pretrained().")
    return model.merge_and_unload()


def converted_weights(model: Any, folder: Path) -> dict[str, torch.Tensor] | None:
    """The folder's weights as `from_pretrained` names them; `None` if it fails or has to make some up."""
    try:
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    except Exception:  # the caller has a better message
        return None
    return None if report["missing_keys"] else dict(loaded.state_dict())
