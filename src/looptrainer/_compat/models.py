"""Questions about the model, its tokenizer and its optimizer."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from looptrainer._compat.wrappers import innermost
from looptrainer._utils.models import saves_adapter, tokenizer_of, uncompiled

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_DROPS_FIRST_LABEL: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
_CAUSAL_MODELS = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


def predicts_next_token(trainer: LoopTrainer) -> bool:
    """Whether the loss shifts the labels, so that a row's first one is never predicted."""
    model = innermost(trainer.accelerator.unwrap_model(trainer.model))
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    if getattr(trainer, "_loss_shifts_labels", False):  # It came in 5.10, and was true of encoder-decoders too.
        return True
    names = [cls.__name__ for cls in type(model).__mro__]
    return any(name in _CAUSAL_MODELS or name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in names)


def drops_first_label(trainer: LoopTrainer) -> bool:
    """Whether a row's first label is never predicted. A soft prompt's last token does predict it."""
    model = uncompiled(trainer.model)
    if model not in _DROPS_FIRST_LABEL:
        prompt = getattr(model, "active_peft_config", None) if saves_adapter(model) else None
        has_prompt = getattr(prompt, "is_prompt_learning", False) and "Prefix" not in type(prompt).__name__
        _DROPS_FIRST_LABEL[model] = predicts_next_token(trainer) and not has_prompt
    return _DROPS_FIRST_LABEL[model]


def trains_plainly(module: Any) -> bool:
    """Whether `train()` does nothing but set flags. transformers' own also switches kernels from the Hub."""
    if "train" in vars(module) or getattr(module, "_use_kernels", False):
        return False
    return type(module).train in (torch.nn.Module.train, PreTrainedModel.train)


def without_cache(backbone: Any) -> dict[str, bool]:
    """The keyword that keeps it from building a cache of keys and values, if it has one."""
    return {"use_cache": False} if "use_cache" in inspect.signature(type(backbone).forward).parameters else {}


def in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def autocasts(device: torch.device) -> bool:
    if hasattr(torch, "get_autocast_dtype"):  # It is there from torch 2.4.
        return torch.is_autocast_enabled(device.type)
    return torch.is_autocast_cpu_enabled() if device.type == "cpu" else torch.is_autocast_enabled()


def processor(trainer: LoopTrainer) -> Any:
    """The trainer's tokenizer or processor, or else its collator's."""
    name = "processing_class" if hasattr(trainer, "processing_class") else "tokenizer"  # It was renamed in 4.46.
    found = getattr(trainer, name)
    return getattr(trainer.data_collator, "tokenizer", None) if found is None else found


def tokenizer(trainer: LoopTrainer) -> Any:
    return tokenizer_of(processor(trainer))
