"""What a fine-tuning job needs to know of transformers (from 4.57), TRL and bitsandbytes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from looptrainer._compat.features import since

_PRECISION = "ACCELERATE_MIXED_PRECISION"


def runs_jobs() -> bool:
    return since("4.57")


def device_arguments() -> dict[str, Any]:
    """Without these, processes that a launcher has started on the CPU would each train alone."""
    accelerator = getattr(torch, "accelerator", torch.cuda)  # from torch 2.6
    if accelerator.is_available() and not torch.backends.mps.is_available():
        return {}
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return {"use_cpu": True, "ddp_backend": "gloo"}
    return {} if torch.backends.mps.is_available() else {"use_cpu": True}


def job_arguments(kind: Any, **settings: Any) -> Any:
    """`settings` are as on the newest release. Each process gets one device."""
    names = {item.name for item in dataclasses.fields(kind)}
    if "activation_checkpointing" not in names:  # from 5.23
        settings["gradient_checkpointing"] = settings.pop("activation_checkpointing")
        settings["gradient_checkpointing_kwargs"] = {"use_reentrant": False}
    if not since("5.0") and settings["warmup_steps"] < 1:
        settings["warmup_ratio"] = settings.pop("warmup_steps")
    args = kind(**settings, **device_arguments())
    args._n_gpu = min(args.n_gpu, 1)  # TRL refuses DataParallel
    return args


@contextmanager
def mixed_precision(name: str) -> Iterator[None]:
    """Before 5.0 the precision is handed on through the environment, where the next job would find it."""
    before = os.environ.get(_PRECISION)
    os.environ[_PRECISION] = "no" if name == "fp32" else name
    try:
        yield
    finally:
        os.environ.pop(_PRECISION, None)
        os.environ.update({} if before is None else {_PRECISION: before})


def generative_class(config: Any) -> tuple[Any, bool]:
    """The auto class that loads a model which predicts the next token, if any; and whether it takes pictures."""
    remote, sees = getattr(config, "auto_map", None) or {}, getattr(config, "vision_config", None) is not None
    encoder = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    if getattr(config, "is_encoder_decoder", False) or encoder:
        return None, False
    for kind in (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM):
        if kind.__name__ in remote or type(config) in kind._model_mapping:
            return kind, sees or kind is transformers.AutoModelForImageTextToText
    return None, False


def longest_input(config: Any) -> int | None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if type(limit) is int and limit > 1 else None


def is_quantised(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def keep_differentiable(model: Any) -> None:
    """On some CPUs an evaluation has bitsandbytes repack its weights, for a kernel that has no backward pass."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False


def dequantised(model: Any) -> Any:
    """On the CPU, as the device may be too small for it."""
    model = model.to("cpu").dequantize()
    vars(model).pop("peft_config", None)
    return model
