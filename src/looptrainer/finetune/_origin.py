"""What a saved model was trained with, as its run's record or its export says."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from looptrainer._checkpoint import catalog, manifest
from looptrainer._utils.errors import UsageError
from looptrainer.finetune import _settings
from looptrainer.finetune._base import NAME_THE_BASE, adapter_in, base_of
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._folder import read_record
from looptrainer.finetune._layout import ADAPTER, CHAT_SETTINGS, MERGED, RECORD

FOR_TEMPLATE = "system_prompt", "chat_template_kwargs"


def run_of(folder: Path) -> Path | None:
    """The job's folder that this one is, or whose model or checkpoint it is."""
    is_part = folder.name in (ADAPTER, MERGED) or catalog.step_of(folder) is not None
    return next((each for each in (folder, *[folder.parent] * is_part) if (each / RECORD).is_file()), None)


def record_of(folder: Path) -> dict[str, Any]:
    """The run's `finetune.json`. An export has only what a chat needs of that."""
    if run := run_of(folder):
        return read_record(run)
    saved = manifest.read_json(folder / CHAT_SETTINGS)
    saved = saved if isinstance(saved, dict) else {}
    return {
        "data": {name: saved.get(name) for name in FOR_TEMPLATE},
        "settings": {"load_in_4bit": saved.get("load_in_4bit")},
        "has_chats": saved.get("has_chats", True),
        "base_weights": saved.get("base_weights"),
    }


def require_same_base(record: dict[str, Any], name: str) -> None:
    then = record.get("base_weights")
    if then and Path(name).is_dir() and _settings.weights_in(Path(name)) != then:
        raise UsageError(f"{name} has other weights than the adapter was trained on. {NAME_THE_BASE}")


def inheriting(config: FinetuneConfig) -> FinetuneConfig:
    """A job that goes on from an adapter must begin with the model that was trained, and prompt it in the same way."""
    if (adapter := adapter_in(config.model)) is None:
        return config
    record = record_of(adapter)
    require_same_base(record, base_of(adapter)[0])
    # Another template may not have the keywords of the adapter's.
    names = ["system_prompt"] if config.chat_template else FOR_TEMPLATE
    inherited = {name: record.get("data", {}).get(name) for name in names if getattr(config, name) is None}
    if record["settings"].get("load_in_4bit"):
        if config.method == "full" or config.fsdp:
            raise UsageError(
                f"{config.model} was trained on 4-bit weights, which can't be {'sharded' if config.fsdp else 'trained'}"
                ". Start from the merged model that looptrainer export writes."
            )
        inherited["load_in_4bit"] = True
    return replace(config, **inherited)
