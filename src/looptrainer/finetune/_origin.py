"""What a saved model was trained with, as its run's record or its export says."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from looptrainer._checkpoint import catalog, manifest
from looptrainer._utils.distributed import is_first_process
from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import OnceLogger
from looptrainer.finetune import _settings
from looptrainer.finetune._base import NAME_THE_BASE, adapter_in, base_of
from looptrainer.finetune._config import FinetuneConfig, changed_lora_options
from looptrainer.finetune._folder import read_record, would_resume
from looptrainer.finetune._layout import ADAPTER, CHAT_SETTINGS, MERGED, RECORD

FOR_TEMPLATE = "system_prompt", "chat_template_kwargs"
_IN_ADAPTER_CONFIG = {"lora_rank": "r", **{name: name for name in ("lora_alpha", "lora_dropout", "use_rslora")}}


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


def with_model_settings(config: FinetuneConfig, output: Path | None = None) -> FinetuneConfig:
    """The config with all that a job takes over from the model that it begins with."""
    return _with_adapter_settings(with_prompt_settings(config, output))


def with_prompt_settings(config: FinetuneConfig, output: Path | None = None) -> FinetuneConfig:
    """Fill in those that the model was trained with. A run that resumes in `output` keeps the ones that it has."""
    folder = Path(config.model).expanduser()
    if not (folder.is_dir() and (run_of(folder) or (folder / CHAT_SETTINGS).exists())):
        return config
    if output and (output / RECORD).exists() and would_resume(output, config):
        folder = output
    # Another template may not have the same keywords.
    names, used = ["system_prompt"] if config.chat_template else FOR_TEMPLATE, record_of(folder).get("data", {})
    return replace(config, **{name: used.get(name) for name in names if getattr(config, name) is None})


def _with_adapter_settings(config: FinetuneConfig) -> FinetuneConfig:
    """A job that goes on from an adapter must begin with the very model that was trained. Raise if it can't."""
    if (adapter := adapter_in(config.model)) is None:
        return config
    record, export = record_of(adapter), "start from the merged model that looptrainer export writes"
    require_same_base(record, base_of(adapter)[0])
    in_4_bits = bool(record["settings"].get("load_in_4bit"))
    if in_4_bits and (config.method == "full" or config.fsdp):
        raise UsageError(f"{config.model} was trained on 4-bit weights. For method 'full' or fsdp, {export}.")
    if config.method == "full":
        return config
    saved: Any = manifest.read_json(adapter / "adapter_config.json")
    kept = {name: saved[key] for name, key in _IN_ADAPTER_CONFIG.items() if key in saved}
    changed = [name for name in changed_lora_options(config) if getattr(config, name) != kept.get(name)]
    if changed := changed + ["new_tokens"] * bool(config.new_tokens):
        raise UsageError(
            f"{config.model} is an adapter, which keeps its own settings. Drop {' and '.join(changed)}, or {export}."
        )
    kept["load_in_4bit"] = in_4_bits or config.load_in_4bit
    shown = ", ".join(f"{name} {value}" for name, value in kept.items() if value)
    OnceLogger(is_first_process()).info(f"The adapter in {config.model} goes on with {shown}.")
    return replace(config, **kept)
