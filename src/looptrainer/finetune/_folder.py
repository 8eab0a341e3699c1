"""A job's output folder: check that the job may use or resume it, and write the final model there."""

from __future__ import annotations

import datetime
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from looptrainer._checkpoint import catalog, manifest, records
from looptrainer._utils import disk
from looptrainer._utils.errors import UsageError
from looptrainer.finetune._config import FinetuneConfig

RECORD, FORMAT = "finetune.json", 1
_WRITTEN = "checkpoint-*", "*.safetensors", "*config.json", "tokenizer*", "README.md", "metrics.csv", "loss.png"
_ELSEWHERE = "Give another output_dir, or delete this one to start again."


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _fixed_settings(config: FinetuneConfig) -> dict[str, Any]:
    """The settings that a resume must not change, as they are stored."""
    settings = {item.name: getattr(config, item.name) for item in fields(config) if item.metadata["fixed"]}
    # A local model is identified by its weights, as folders get moved.
    if (model := Path(config.model).expanduser()).is_dir():
        files = sorted([*model.glob("*.safetensors"), *model.glob("pytorch_model*.bin")])
        settings["model"] = (
            f"weights {zlib.crc32(json.dumps(list(map(manifest.sampled_checksum, files))).encode()):08x}"
        )
    return dict(_as_json(settings))


class OutputFolder:
    """The folder and its `finetune.json`. Construction only reads, and raises if the job can't use the folder.

    Attributes:
        resumes: Whether it has a checkpoint to resume from.
        started, run_id: The start time and the ID of the first attempt at this run.
    """

    def __init__(self, path: Path, config: FinetuneConfig) -> None:
        self.path, self._settings = path, _fixed_settings(config)
        self._record = self._read()
        self.resumes = catalog.has_checkpoint(path)
        kept = self._record if self.resumes else {}
        self.started = datetime.datetime.fromisoformat(kept.get("started") or datetime.datetime.now().isoformat())
        self.run_id: str = kept.get("id") or uuid.uuid4().hex[:12]
        # A field that is newer than the run had its default then.
        saved = _as_json({item.name: item.default for item in fields(config)}) | kept.get("settings", self._settings)
        if changes := [
            f"{name} {saved[name]!r} (now {now!r})" for name, now in self._settings.items() if saved[name] != now
        ]:
            raise UsageError(
                f"{path} has a run with {', '.join(changes)}. Resume it with those settings. Or: {_ELSEWHERE}"
            )

    def _read(self) -> dict[str, Any]:
        if not (self.path / RECORD).exists():
            if taken := next((found for pattern in _WRITTEN for found in self.path.glob(pattern)), None):
                raise UsageError(f"{self.path} has a {taken.name} that is not from a job. Give another output_dir.")
            return {}
        kinds = {"id": str, "started": str, "settings": dict, "examples": str, "model_files": list}
        return records.read(self.path / RECORD, FORMAT, kinds)

    def check_examples(self, digest: str) -> None:
        if self.resumes and self._record["examples"] != digest:
            raise UsageError(
                f"{self.path} has a run on other examples: the data, the rows held out or the tokenizer have changed. "
                f"Resume it with the data that it had. Or: {_ELSEWHERE}"
            )

    def claim(self, digest: str) -> None:
        """Record the job's settings and the digest of its examples. Call it before anything else is written."""
        identity = {"format": FORMAT, "id": self.run_id, "started": self.started.isoformat()}
        self._write(**identity, settings=self._settings, examples=digest, model_files=self._model_files)

    @property
    def _model_files(self) -> list[str]:
        return [name for name in self._record.get("model_files", []) if name == Path(name).name and name[:1] != "."]

    def _write(self, **changes: Any) -> None:
        self._record |= changes
        records.write(self.path / RECORD, self._record)

    def replace_model(self, save: Callable[[Path], None]) -> None:
        """Write the model with `save`, in place of any earlier one.

        The earlier files are deleted, as transformers would load an old adapter in place of a merged model.
        """
        staged = self.path / ".model.partial"
        shutil.rmtree(staged, ignore_errors=True)
        try:
            save(staged)
            disk.sync_tree(staged)
            old, new = self._model_files, sorted(os.listdir(staged))
            self._write(model_files=sorted({*old, *new}))
            for name in old:
                if (self.path / name).is_file():
                    (self.path / name).unlink()
            disk.move_into(staged, self.path)
            self._write(model_files=new)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
