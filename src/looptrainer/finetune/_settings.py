"""The settings that a run's folder remembers, and the run's length."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from looptrainer._checkpoint import manifest
from looptrainer._utils.plan import count_updates
from looptrainer.finetune._config import FinetuneConfig, learning_rate
from looptrainer.run import Plan


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def weights_in(folder: Path) -> str:
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])
    return f"weights {zlib.crc32(json.dumps(list(map(manifest.sampled_checksum, files))).encode()):08x}"


def fixed_settings(config: FinetuneConfig) -> dict[str, Any]:
    """The settings that a resume must not change, as they were given."""
    settings = {item.name: getattr(config, item.name) for item in fields(config) if item.metadata["fixed"]}
    # A local model is identified by its weights, as folders get moved.
    if (model := Path(config.model).expanduser()).is_dir():
        settings["model"] = weights_in(model)
    return settings


def resolved(given: Mapping[str, Any], default_max_length: int) -> dict[str, Any]:
    """Each setting with the value that the run uses, so that a default is the same however it is spelt."""
    # A field that is newer than a saved run had its default then.
    settings: dict[str, Any] = {item.name: item.default for item in fields(FinetuneConfig) if item.metadata["fixed"]}
    settings |= given
    settings |= {
        "learning_rate": learning_rate(settings["learning_rate"], settings["method"], settings["objective"]),
        "objective": settings["objective"].replace("auto", "sft"),
        "lora_alpha": settings["lora_alpha"] or 2 * settings["lora_rank"],
        "max_length": settings["max_length"] or default_max_length,
        "warmup_ratio": settings["warmup_ratio"] or 0,
        "warmup_steps": settings["warmup_steps"] or 0,
        "revision": settings["revision"] or "main",
        "processor_options": settings["processor_options"] or {},
        "target_modules": sorted(settings["target_modules"]),
    }
    return dict(as_json(settings))


def plan(config: FinetuneConfig, rows: int, processes: int) -> Plan:
    length = SimpleNamespace(
        max_steps=config.max_steps or -1,
        num_train_epochs=config.epochs or 1,
        gradient_accumulation_steps=config.gradient_accumulation_steps,
    )
    return count_updates(length, math.ceil(rows / config.batch_size / processes))
