"""Differences between releases of PEFT in how adapters are read, loaded and merged."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from looptrainer._utils.adapters import has_adapter
from looptrainer._utils.models import saves_adapter


def has_default_configuration(model: Any) -> bool:
    """Whether its configuration's class can be built with no arguments, which that of an encoder-decoder pair can't."""
    return not any(getattr(model.config, name, False) for name in ("has_no_defaults_at_init", "is_composition"))


def active_adapter(model: Any) -> str:
    active = getattr(model, "active_adapters", None) or model.active_adapter  # The first is there from PEFT 0.6.
    active = active() if callable(active) else active
    return active if isinstance(active, str) else str(active[0])


def adapters_in_use(model: Any) -> tuple[str, ...]:
    """Those of a `PeftModel` that its layers now apply, which is none if they are switched off."""
    if not saves_adapter(model):
        return ()
    layer = next(
        (each for each in model.modules() if hasattr(each, "merged") and hasattr(each, "disable_adapters")), None
    )
    if layer is not None and layer.disable_adapters:
        return ()
    active = model.active_adapter if layer is None else layer.active_adapter
    return (active,) if isinstance(active, str) else tuple(active)


def adapter_state(model: Any, name: str, with_embeddings: bool = False) -> dict[str, torch.Tensor]:
    """An adapter's tensors, under the names that its file has."""
    get_state = import_module("peft").get_peft_model_state_dict
    # Left to decide, PEFT (from 0.7) would ask the Hub whether the embeddings have been resized.
    decides = "save_embedding_layers" in inspect.signature(get_state).parameters
    return dict(get_state(model, adapter_name=name, **({"save_embedding_layers": with_embeddings} if decides else {})))


def set_adapter_state(model: Any, name: str, state: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    """Load an adapter's tensors. Unlike `load_adapter`, this keeps its dtype.

    `others` are the saved tensors that are under the model's names.
    """
    # The file holds a prompt encoder's output, which needn't even have the shape of its input embedding.
    embedding = others.get(f"prompt_encoder.{name}.embedding.weight")
    inputs = {} if embedding is None else {"prompt_embeddings": embedding}
    import_module("peft").set_peft_model_state_dict(model, {**state, **inputs}, adapter_name=name)


def add_saved_adapter(model: Any, name: str, folder: Path) -> None:
    """Add an adapter as Trainer does on a resume, but keep the model's mode and which parameters it trains."""
    trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    training = model.training
    active = active_adapter(model)
    model.load_adapter(str(folder), name)
    model.set_adapter(active)
    model.train(training)
    for parameter, requires_grad in trained:
        parameter.requires_grad_(requires_grad)


def merged_layers(model: Any) -> tuple[str, ...]:
    """The prefixes of the weights that an adapter has been added to, until it is unmerged."""
    if not has_adapter(model):
        return ()
    merged = (
        path for path, each in model.named_modules() if vars(each).get("merged_adapters") or vars(each).get("merged")
    )
    return tuple(f"{path}." for path in merged)


def plain_lora(layer: Any) -> tuple[Any, Any, Any, float] | None:
    """The dropout, the two factors and the scale, if these are all that the layer now adds to its base."""
    if layer.disable_adapters or layer.merged or len(active := layer.active_adapters) != 1:
        return None
    (name,) = active
    settings = vars(layer)
    if name not in layer.lora_A or name in settings.get("lora_variant", ()) or settings.get("use_dora", {}).get(name):
        return None
    return layer.lora_dropout[name], layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
