"""What a fine-tuning job needs to know of transformers (from 4.57), TRL and bitsandbytes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from packaging.version import Version

from looptrainer._compat.features import since
from looptrainer._compat.releases import installed

_PRECISION = "ACCELERATE_MIXED_PRECISION"


def runs_jobs() -> bool:
    return since("4.57")


def runs_preference_jobs() -> bool:
    """Earlier releases of TRL have other columns for tokenized pairs, and a KTO trainer that tokenizes by itself."""
    return Version(installed("trl") or "0") >= Version("1.20")


def runs_sharded_jobs() -> bool:
    """Earlier releases ignore the version in `fsdp_config`, and would use FSDP 1."""
    return since("5.0")


def sharding_arguments() -> dict[str, Any]:
    """For FSDP 2, with checkpoints that hold a whole model."""
    config = {"version": 2, "fsdp_version": 2, "state_dict_type": "FULL_STATE_DICT", "sync_module_states": False}
    return {"fsdp": "full_shard auto_wrap", "fsdp_config": config}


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


def expose_head_bias(model: Any) -> None:
    """TRL's fused head reads the output layer's bias, which PEFT's wrapper for new tokens doesn't pass on."""
    head = model.get_output_embeddings()
    if hasattr(head, "token_adapter") and not hasattr(head, "bias"):
        vars(head)["bias"] = head.original_module.bias  # It is not registered, so it is not saved a second time.
