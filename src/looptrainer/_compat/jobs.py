"""What a fine-tuning job needs to know of transformers (from 4.57), TRL and bitsandbytes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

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


def keep_differentiable(model: Any) -> None:
    """On some CPUs an evaluation has bitsandbytes repack its weights, for a kernel that has no backward pass."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
