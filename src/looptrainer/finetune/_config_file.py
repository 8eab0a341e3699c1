"""A job's options as YAML: those that `--config` reads, and the file that repeats a run."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from looptrainer._utils.errors import UsageError
from looptrainer._utils.yaml_files import invalid, read_config, require_file
from looptrainer.finetune._config import FinetuneConfig, option_meant, without_secrets

_FIELDS = {item.name: item for item in fields(FinetuneConfig)}
_PATHS = "model", "data", "eval_data", "chat_template"
_OF_ONE_START = "output_dir", "restart", "extend"


def read(path: Path) -> dict[str, Any]:
    require_file(path)
    try:
        loaded = yaml.safe_load(read_config(path))
    except (yaml.YAMLError, ValueError) as error:
        raise error if isinstance(error, UsageError) else invalid(path, error) from None
    if not isinstance(loaded, dict):
        raise UsageError(f"{path} must have one option on each line, as in 'learning_rate: 1e-4'.")
    given = {}
    for key, value in loaded.items():
        name = str(key).replace("-", "_")
        if name not in _FIELDS:
            meant = option_meant(name, _FIELDS)
            raise UsageError(f"{path}: {key} is not an option.{f' Did you mean {meant!r}?' if meant else ''}")
        if name in given:
            raise UsageError(f"{path}: {name} is there twice. Keep one.")
        if _FIELDS[name].metadata["group"] == "secret":
            raise UsageError(f"{path}: {key} doesn't belong in a file. Log in, or set its environment variable.")
        if isinstance(value, str) and _FIELDS[name].metadata["kind"].parsing.get("type") is float:
            with suppress(ValueError):  # YAML reads 1e-4 as a text.
                value = float(value)
        if value is not None:
            given[name] = value
    return given


def _plain(value: Any, is_path: bool) -> Any:
    if isinstance(value, (list, tuple)):
        return [_plain(each, is_path) for each in value]
    if isinstance(value, dict):
        return {key: _plain(each, False) for key, each in value.items()}
    if callable(value):
        return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__qualname__)}"
    if is_path and value not in (None, "none") and (path := Path(value).expanduser()).exists():
        return str(path.absolute())
    return value if isinstance(value, (str, int, float, type(None))) else os.fspath(value) if is_path else str(value)


def as_text(config: FinetuneConfig) -> str:
    """Every option but the folder and the tokens. Paths are absolute, so that it works from any folder."""
    names = [name for name, item in _FIELDS.items() if item.repr and name not in _OF_ONE_START]
    options = {name: _plain(getattr(config, name), name in _PATHS) for name in names}
    heading = "# To repeat this run: looptrainer finetune --config THIS_FILE --output-dir NEW_FOLDER\n"
    return heading + without_secrets(config, yaml.safe_dump(options, sort_keys=False, allow_unicode=True))
