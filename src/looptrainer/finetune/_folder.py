"""A job's output folder: check that the job may use or resume it, and keep its record and its models."""

from __future__ import annotations

import datetime
import itertools
import os
import shutil
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from looptrainer._checkpoint import catalog, files, manifest, records
from looptrainer._utils import disk
from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import OnceLogger
from looptrainer.finetune import _card, _config_file, _settings
from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data.examples import READING
from looptrainer.finetune._data.prepared import Circumstances, PreparedData
from looptrainer.finetune._data.store import ExampleStore
from looptrainer.finetune._data.summary import counted
from looptrainer.finetune._layout import (
    ADAPTER,
    CONFIG,
    EARLIER,
    EVALUATION_ROWS,
    MERGED,
    OVERWRITTEN,
    RECORD,
    is_of_the_run,
)

FORMAT, _MOST_EVALUATION_ROWS = 2, 1000
_ANEW = "Or give --restart for a new run, which keeps this one in a subfolder."
_DATA_FIELDS = "data", "subset", "split", "eval_data", "eval_split", "chat_template", *READING


class OutputFolder:
    """The folder and its `finetune.json`.

    Construction and the checks raise if the job can't use it, and write nothing. Each check notes what it has
    accepted, and `claim` then writes that record.

    Attributes:
        resumes: Whether it has a checkpoint to resume from.
        run_id: The ID of the first attempt at this run.
        config: The job's, with the length and the objective of the resumed run if it gives none.
    """

    def __init__(self, path: Path, config: FinetuneConfig) -> None:
        self.path = path
        _refuse_own_base(path, str(config.model))
        found = self._read()
        # A model whose checkpoints were deleted can't be trained on, and must not be overwritten.
        has_only_a_model = bool(self._model_entries(found)) and not catalog.has_checkpoint(path)
        self._restarts = bool(found) and (config.restart or has_only_a_model)
        self.resumes = would_resume(path, config)
        new: dict[str, Any] = {
            "format": FORMAT,
            "id": uuid.uuid4().hex[:12],
            "started": datetime.datetime.now().isoformat(),
            "began_in_format": FORMAT,
            "models": {},
        }
        self._record = new | (found if self.resumes else {})
        self.run_id: str = self._record["id"]
        self._keeps_length = self.resumes and config.epochs is None and config.max_steps is None
        length = self._record.get("length", {})
        self.config = config
        if self._keeps_length:
            patience = config.early_stopping or length.get("early_stopping")
            self.config = replace(
                config, epochs=length["epochs"], max_steps=length["max_steps"], early_stopping=patience
            )
        if self.resumes and config.objective == "auto":
            self.config = replace(self.config, objective=self._record["settings"].get("objective", "sft"))
        kinds = [*([ADAPTER] if config.method == "lora" else []), *([MERGED] if self._wants_whole_model else [])]
        for kind in set(kinds) - found.get("models", {}).keys():
            if self.place_of(kind) != path and any(self.place_of(kind).glob("*")):
                raise UsageError(f"{self.place_of(kind)} is not from this job, which would write there. Move it.")

    @property
    def _wants_whole_model(self) -> bool:
        return self.config.merge or self.config.method == "full"

    def _model_entries(self, record: dict[str, Any]) -> set[str]:
        """The files and subfolders at the top that hold the models of `record`."""
        models = record.get("models", {})
        names = {name for kind, each in models.items() for name in (each["files"] if each["folder"] == "." else [kind])}
        return names.intersection(os.listdir(self.path)) if names else names

    def _read(self) -> dict[str, Any]:
        if not (self.path / RECORD).exists():
            if taken := next((found for pattern in OVERWRITTEN for found in self.path.glob(pattern)), None):
                raise UsageError(f"{self.path} has a {taken.name} that is not from a job. Give another output_dir.")
            return {}
        return read_record(self.path)

    def circumstances(self, first_rows: int | None = None) -> Circumstances:
        started = datetime.datetime.fromisoformat(self._record["started"])
        return Circumstances(started, self._record["began_in_format"] == 1, self._record.get("holds_out"), first_rows)

    # What a resume must agree in

    def check_settings(self, base: PretrainedSource) -> None:
        now = _settings.resolved(_settings.fixed_settings(self.config), base.default_max_length)
        saved = _settings.resolved(self._record["settings"], base.default_max_length) if self.resumes else now
        if changes := [
            f"{name} {saved[name]!r} (now {value!r})" for name, value in now.items() if saved[name] != value
        ]:
            raise UsageError(f"{self.path} has a run with {', '.join(changes)}. Resume it with those settings. {_ANEW}")
        self._record["settings"] = now

    def follow_data(self, base: PretrainedSource, data: PreparedData) -> None:
        """The rows may have decided the objective. Note what the commands for a trained model need, too."""
        self.config = config = replace(self.config, objective=data.objective)
        self.check_settings(base)
        processes = int(os.environ.get("WORLD_SIZE", "1"))
        self._record |= {
            "started_from": str(base.adapter or base.name),
            "base_weights": _settings.weights_in(Path(base.name)) if Path(base.name).is_dir() else None,
            "has_chats": data.has_chats,
            "card": _card.facts(config, base, len(data.train), len(data.eval or ()), processes),
        }

    def card(self, kind: str, step: int, history: Any) -> str:
        return _card.text(self._record, kind == ADAPTER, step, _card.losses_in(history))

    def check_examples(self, data: PreparedData) -> None:
        saved, now = self._record.get("examples"), data.train.digest
        is_old = self._record["began_in_format"] == 1
        if self.resumes and saved != now and not (is_old and saved == data.train.digest_of_format_1()):
            cause = _read_wrongly(data) if is_old else self._changed_options()
            raise UsageError(f"{self.path} has a run on other examples: {cause} {_ANEW}")
        self._record |= {"examples": now, "holds_out": data.holds_out}

    def _changed_options(self) -> str:
        saved, now = self._record.get("data", {}), self._data_options()
        changes = [f"{name} {saved[name]!r:.200}" for name in saved if saved[name] != now.get(name)]
        had = f", with {', '.join(changes)}" if changes else ""
        return f"the data, the rows held out or the tokenizer have changed. Resume it on the data that it had{had}."

    def _data_options(self) -> dict[str, Any]:
        return dict(_settings.as_json({name: getattr(self.config, name) for name in _DATA_FIELDS}))

    def check_length(self, steps: int, log_once: OnceLogger) -> None:
        """`steps` are those that this job plans."""
        config, planned = self.config, self._record.get("length", {}).get("steps") or steps
        if self._keeps_length:
            log_once.info(f"The run in {self.path} keeps its length of {counted(steps, 'step')}. {_ANEW}")
        elif self.resumes and steps < (done := catalog.last_step(self.path) or 0):
            raise UsageError(
                f"{self.path} has a run that is at step {done:,}, and this one would end at {steps:,}. To resume it, "
                f"give no length. {_ANEW}"
            )
        elif steps > 2 * planned and not config.extend:
            raise UsageError(
                f"{self.path} has a run of {counted(planned, 'step')}, and this one would have {steps:,}. If that "
                "was a trial, give --restart, which keeps it in a subfolder. To continue it, give --extend."
            )
        elif steps > planned:
            jumps = "" if config.scheduler == "constant" else " Its learning rate jumps to that of the longer schedule."
            log_once.warn(f"This continues a run of {counted(planned, 'step')} to {steps:,}.{jumps} {_ANEW}")
        self._record["length"] = {
            "epochs": config.epochs,
            "max_steps": config.max_steps,
            "early_stopping": config.early_stopping,
            "steps": steps,
        }

    # Writing

    def claim(self, evaluated: ExampleStore | None, log_once: OnceLogger) -> None:
        """Record the job. Call it after the checks, and before anything else is written."""
        if self._restarts:
            log_once.warn(f"The earlier run is now in {self._move_aside()}.")
        for model in self._record["models"].values():
            if (model["step"] or 0) > (catalog.last_step(self.path) or 0):  # That step will be trained again.
                model["step"] = None
        self._write(data=self._data_options())
        disk.write_atomically(self.path / CONFIG, _config_file.as_text(self.config))
        shutil.rmtree(self.path / EVALUATION_ROWS, ignore_errors=True)
        if evaluated is not None:
            with disk.staged_folder(self.path / EVALUATION_ROWS) as staged:
                evaluated.copy_to(staged, _MOST_EVALUATION_ROWS)

    def _move_aside(self) -> Path:
        """The record is copied first and replaced last, so that both folders are a job's at any moment."""
        target = next(path for n in itertools.count(1) if not (path := self.path / f"{EARLIER}{n}").exists())
        target.mkdir()
        shutil.copyfile(self.path / RECORD, target / RECORD)
        recorded = self._model_entries(self._read())
        for name in sorted(os.listdir(self.path)):
            if is_of_the_run(name) or name in recorded:
                if (self.path / name).is_dir() and not disk.try_rename(self.path / name, target / name):
                    disk.move_into(self.path / name, target / name)
                elif (self.path / name).exists():
                    disk.replace(self.path / name, target / name)
        return target

    def _write(self, **changes: Any) -> None:
        self._record |= changes
        records.write(self.path / RECORD, self._record)

    @property
    def has_merged_model(self) -> bool:
        return MERGED in self._record["models"]

    def place_of(self, kind: str) -> Path:
        """The top of the folder has the kind that was asked for first. transformers can't load both from one folder."""
        models = self._record["models"]
        if kind in models:
            return self.path if models[kind]["folder"] == "." else self.path / kind
        is_asked_for = (kind == MERGED) == self._wants_whole_model
        is_free = all(each["folder"] != "." for each in models.values())
        return self.path if is_asked_for and is_free else self.path / kind

    def write_model(self, kind: str, step: int, save: Callable[[Path], None]) -> None:
        """Write the adapter or the whole model with `save`, unless it is there already as of this `step`."""
        place, earlier = self.place_of(kind), self._record["models"].get(kind, {"step": None, "files": []})
        old = [name for name in earlier["files"] if name == Path(name).name and not name.startswith(".")]

        def note(names: list[str], step: int | None) -> None:
            entry = {"folder": place.relative_to(self.path).as_posix(), "step": step, "files": names}
            self._write(
                models={**self._record["models"], kind: entry | {"written_at": catalog.last_step(self.path) or 0}}
            )

        if earlier["step"] == step and all((place / name).exists() for name in old):
            note(earlier["files"], step)
            return
        staged = self.path / ".model.partial"
        shutil.rmtree(staged, ignore_errors=True)
        try:
            save(staged)
            disk.sync_tree(staged)
            new = sorted(os.listdir(staged))
            note(sorted({*old, *new}), None)
            disk.move_into(staged, place)
            for name in set(old) - set(new):
                if (place / name).is_file():
                    (place / name).unlink()
            note(new, step)
        finally:
            shutil.rmtree(staged, ignore_errors=True)


def would_resume(path: Path, config: FinetuneConfig) -> bool:
    return catalog.has_checkpoint(path) and not config.restart


def read_record(path: Path) -> dict[str, Any]:
    """A folder's `finetune.json`, in the newest format."""
    kinds = {"id": str, "started": str, "settings": dict, "examples": str}
    if records.read(path / RECORD, FORMAT, kinds)["format"] == 1:
        return _from_format_1(records.read(path / RECORD, FORMAT, {"model_files": list}), path)
    return records.read(path / RECORD, FORMAT, {"length": dict, "models": dict, "began_in_format": int})


def _from_format_1(record: dict[str, Any], path: Path) -> dict[str, Any]:
    """It has one model, at the top, and leaves the run's length to the checkpoints."""
    names, step = record.pop("model_files"), catalog.last_step(path)
    state = manifest.read_json(path / f"checkpoint-{step}" / files.TRAINER_STATE) or {}
    kind = ADAPTER if "adapter_config.json" in names else MERGED
    return record | {
        "format": FORMAT,
        "began_in_format": 1,
        "length": {"epochs": None, "max_steps": state.get("max_steps"), "steps": state.get("max_steps")},
        "models": {kind: {"folder": ".", "step": None, "files": names}} if names else {},
    }


def _refuse_own_base(path: Path, model: str) -> None:
    base, folder = Path(model).expanduser().resolve(), path.resolve()
    if base.is_dir() and base.is_relative_to(folder):
        top = next(iter(base.relative_to(folder).parts), None)
        if top in (None, ADAPTER, MERGED) or is_of_the_run(top or ""):
            raise UsageError(f"The model {model} is in {path}, where the job may replace it. Give another output_dir.")


def _read_wrongly(data: PreparedData) -> str:
    summary = data.summary
    faults = {
        "trained on answers that are marked as bad": summary.bad,
        "trained on answers that max_length had cut": summary.too_long or summary.shortened,
        "left out parts of rows that are now split": summary.split_up,
    }
    others = "left out or trained on other parts of the rows, or on files that are named as test data (see --split)"
    known = " and ".join(fault for fault, found in faults.items() if found) or others
    return f"either the data has changed, or looptrainer 0.1.0, which began it, {known}. Those rows can't be resumed."
