"""Questions about the model, its tokenizer and its optimizer."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from looptrainer._shadow import shadow

_CAUSAL_MODELS = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


def uncompiled(model: Any) -> Any:
    """The module inside `torch.compile`'s wrapper."""
    return getattr(model, "_orig_mod", model)


def saves_adapter(model: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(uncompiled(model), peft.PeftModel)


def predicts_next_token(trainer: Any) -> bool:
    """Whether the loss shifts the labels, so that a row's first one is never predicted."""
    model = uncompiled(trainer.accelerator.unwrap_model(trainer.model))
    model = model.get_base_model() if saves_adapter(model) else model
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    if getattr(trainer, "_loss_shifts_labels", False):  # from 5.10, and at first true of encoder-decoders too
        return True
    names = [cls.__name__ for cls in type(model).__mro__]
    return any(name in _CAUSAL_MODELS or name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in names)


def size_remembered(trainer: Any) -> Callable[[], AbstractContextManager[None]]:
    """Makes contexts inside which the model's `num_parameters` gives what it gave the first time."""
    count = getattr(trainer.model, "num_parameters", None)
    if not inspect.ismethod(count) or "num_parameters" in vars(count.__self__):  # a wrapper hands on its model's
        return nullcontext
    return partial(shadow, count.__self__, "num_parameters", cache(count))


def trains_plainly(module: Any) -> bool:
    """Whether `train()` does nothing but set flags. transformers' own also switches kernels from the Hub."""
    if "train" in vars(module) or getattr(module, "_use_kernels", False):
        return False
    return type(module).train in (torch.nn.Module.train, PreTrainedModel.train)


def autocasts(device: torch.device) -> bool:
    if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
        return torch.is_autocast_enabled(device.type)
    return torch.is_autocast_cpu_enabled() if device.type == "cpu" else torch.is_autocast_enabled()


def watches_operations() -> bool:
    """As selective checkpointing does, which keeps a product and refuses one that was then changed in place."""
    return bool(torch._C._len_torch_dispatch_stack())


def can_generate(model: Any) -> bool:
    return hasattr(model, "generate") and getattr(model, "can_generate", lambda: True)()


def processor(trainer: Any) -> Any:
    """The trainer's tokenizer or processor, or else its collator's."""
    found = trainer.processing_class if hasattr(trainer, "processing_class") else trainer.tokenizer  # from 4.46
    return getattr(trainer.data_collator, "tokenizer", None) if found is None else found


def tokenizer(trainer: Any) -> Any:
    return tokenizer_of(processor(trainer))


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


def bare_optimizer(optimizer: Any) -> Any:
    """Without accelerate's wrapper, of which some releases add one per run."""
    while hasattr(optimizer, "gradient_state"):
        optimizer = optimizer.optimizer
    return optimizer


def needs_closure(optimizer: Any) -> bool:
    """Whether `step` can't be called without one, as LBFGS's can't."""
    inner = getattr(optimizer, "optimizer", optimizer)
    step = getattr(type(inner), "step", None)
    closure = inspect.signature(step).parameters.get("closure") if step else None
    return closure is not None and closure.default is inspect.Parameter.empty
