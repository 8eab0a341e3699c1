"""PEFT's adapters, and the names of the weights under them."""

from __future__ import annotations

import re
from typing import Any

from looptrainer._utils.models import saves_adapter, uncompiled


def adapter_settings(model: Any) -> dict[str, Any]:
    """Each adapter's configuration, by the adapter's name."""
    if not saves_adapter(model):
        return {}
    settings = {name: config.to_dict() for name, config in model.peft_config.items()}
    return {name: {key: _in_order(value) for key, value in each.items()} for name, each in settings.items()}


def _in_order(value: Any) -> Any:
    """Sort a list of module names, whose order is arbitrary because PEFT keeps them in sets."""
    return sorted(value) if isinstance(value, list) and all(isinstance(each, str) for each in value) else value


def has_adapter(model: Any) -> bool:
    """Whether a save holds adapters only: those of a `PeftModel`, or those that transformers' `add_adapter` made."""
    return saves_adapter(model) or bool(getattr(uncompiled(model), "_hf_peft_config_loaded", False))


def is_prompt_encoder(name: str) -> bool:
    return name.startswith("prompt_encoder.")


def names_outside_adapters(model: Any) -> list[str]:
    """The names in the model's state that an adapter's file is not sure to hold."""
    inside = re.compile(rf"\.({'|'.join(map(re.escape, model.peft_config))})(\.|$)")
    return [name for name in model.state_dict() if is_prompt_encoder(name) or not inside.search(name)]


def adapter_depends_on_base(model: Any) -> str | None:
    """Why the base weights can't be replaced under this adapter, or `None` if they can."""
    for config in model.peft_config.values():
        if getattr(config, "use_dora", False) or getattr(config, "init_lora_weights", 1) not in (1, 0, "gaussian"):
            return "the adapter was initialised from the present ones"
    return None


def names_in_base_model(model: Any) -> dict[str, str]:
    """For each tensor that the model would have without its adapter, the name that it would have there."""
    if not saves_adapter(model):
        return {name: name for name in model.state_dict()}
    core, adapters = model.get_base_model(), "|".join(map(re.escape, model.peft_config))
    prefix = next(f"{path}." for path, module in model.named_modules() if module is core)
    wrappers = re.compile(rf"\.(base_layer|original_module|modules_to_save\.({adapters}))(?=\.)")
    plain = {prefix + name: wrappers.sub("", name) for name in core.state_dict()}
    return {name: base_name for name, base_name in plain.items() if not re.search(rf"\.({adapters})(\.|$)", base_name)}


def merged(model: Any) -> Any:
    """The base model, with the adapter merged into it."""
    if not hasattr(model.base_model, "merge_and_unload") or model.active_peft_config.is_prompt_learning:
        raise ValueError("This kind of adapter can't be merged. Save it with session.model.save_pretrained().")
    return model.merge_and_unload()
