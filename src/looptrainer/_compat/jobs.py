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
    """The arguments that choose the device. Without them, launched CPU processes would each train alone."""
    accelerator = getattr(torch, "accelerator", torch.cuda)  # It is there from torch 2.6.
    if accelerator.is_available() and not torch.backends.mps.is_available():
        return {}
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return {"use_cpu": True, "ddp_backend": "gloo"}
    return {} if torch.backends.mps.is_available() else {"use_cpu": True}


def job_arguments(kind: Any, **settings: Any) -> Any:
    """Build arguments of class `kind` from `settings`, which have the newest release's names, for one device."""
    names = {item.name for item in dataclasses.fields(kind)}
    if "activation_checkpointing" not in names:  # It is there from 5.23.
        settings["gradient_checkpointing"] = settings.pop("activation_checkpointing")
        settings["gradient_checkpointing_kwargs"] = {"use_reentrant": False}
    if not since("5.0") and settings["warmup_steps"] < 1:
        settings["warmup_ratio"] = settings.pop("warmup_steps")
    args = kind(**settings, **device_arguments())
    args._n_gpu = min(args.n_gpu, 1)  # TRL refuses DataParallel.
    return args


@contextmanager
def mixed_precision(name: str) -> Iterator[None]:
    """Set the precision for one job. Before 5.0 it goes through the environment, where the next job would find it."""
    before = os.environ.get(_PRECISION)
    os.environ[_PRECISION] = "no" if name == "fp32" else name
    try:
        yield
    finally:
        os.environ.pop(_PRECISION, None)
        if before is not None:
            os.environ[_PRECISION] = before


def keep_differentiable(model: Any) -> None:
    """Stop bitsandbytes from repacking weights in an evaluation, for a CPU kernel that has no backward pass."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
