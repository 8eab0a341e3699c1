"""Finding the model and the tokenizer inside their wrappers."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from transformers import PretrainedConfig

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def uncompiled(model: Any) -> Any:
    """The module inside `torch.compile`'s wrapper."""
    return getattr(model, "_orig_mod", model)


def unwrapped(model: Any) -> Any:
    """The module inside the wrappers of `torch.compile` and of FSDP 1."""
    return getattr(uncompiled(model), "_fsdp_wrapped_module", uncompiled(model))


def saves_adapter(model: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(uncompiled(model), peft.PeftModel)


def can_generate(model: Any) -> bool:
    return hasattr(model, "generate") and getattr(model, "can_generate", lambda: True)()


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


def end_tokens(*holders: Any) -> set[int]:
    """Those that any of these tokenizers and configs names. Each may name one, several or none."""
    named = (getattr(holder, "eos_token_id", None) for holder in holders)
    tokens = (token for each in named for token in (each if isinstance(each, (list, tuple)) else [each]))
    return {token for token in tokens if token is not None}


def core_model(trainer: LoopTrainer) -> Any:
    """The trainer's model, without PEFT's wrapper."""
    return uncompiled(trainer.model).get_base_model() if saves_adapter(trainer.model) else trainer.model


def configuration_of(model: Any) -> dict[str, Any]:
    config = getattr(model, "config", None)
    return config.to_dict() if isinstance(config, PretrainedConfig) else {}


def never_saved(model: Any) -> Collection[str]:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()
