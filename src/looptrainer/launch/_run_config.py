"""`RunConfig`: a launcher's checked config and its run's folder, for a new run or a resumed one."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from looptrainer._checkpoint import catalog
from looptrainer._checkpoint.lock import locked
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import logger
from looptrainer.launch import _checks, _record
from looptrainer.launch._compose import Resolvers, compose
from looptrainer.launch._secrets import storable

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class StoredConfig:
    """The config in a run's folder. It is path-like, so that a resume can go through a subclass's constructor."""

    folder: Path
    allow_changes: bool

    def __fspath__(self) -> str:
        return str(self.folder / _record.CONFIG)


class RunConfig:
    """Composes and checks the config on construction, and keeps the run's record up to date.

    Attributes:
        config: The resolved config.
        storable: The config as it is written to the run's folder.
        folder: The run's folder.
    """

    def __init__(
        self,
        source: Folder,
        overrides: Sequence[str],
        launcher: str,
        resolvers: Resolvers,
        extra_keys: Sequence[str],
        overridden_stages: Sequence[str],
    ) -> None:
        if isinstance(overrides, str):
            raise TypeError(f"overrides must be a list, such as [{overrides!r:.80}].")
        path, stored = Path(source).expanduser().absolute(), source if isinstance(source, StoredConfig) else None
        self._has_record, self._changes = stored is not None, list[str]()
        self._allows_changes = stored is not None and stored.allow_changes
        self._record: dict[str, Any] = {
            "launcher": launcher,
            "working_dir": os.getcwd(),
            "config_dir": str(path.parent),
        }
        if stored is not None:
            self._take_record(stored.folder)
        with self.entered():
            composed = compose(path, overrides, resolvers)
            _checks.restore_no_strategies(composed.resolved)
            self.config = _checks.used_keys(composed.written, composed.resolved, (*extra_keys, *overridden_stages))
            self.storable = storable(composed.written, composed.resolved, self.config, composed.reads)
            self._digests = _record.environment_digests(composed.reads)
            _checks.check(self.config, overridden_stages)
            self.folder = stored.folder if stored else Path(self.config["args"]["output_dir"]).expanduser().absolute()
        if stored is not None:
            if _stored_config(stored)["args"]["output_dir"] != self.storable.config["args"]["output_dir"]:
                raise UsageError("A run goes on in its own folder. For another args.output_dir, copy the folder first.")
            self._compare(stored, with_config=bool(overrides))

    def _take_record(self, folder: Path) -> None:
        record = _record.read(folder)
        if record["launcher"].rpartition(".")[2] != self._record["launcher"].rpartition(".")[2]:
            raise UsageError(f"This run was made by {record['launcher']}. Resume it with that class.")
        self._record, self._has_record = record, True

    def _compare(self, stored: StoredConfig, with_config: bool) -> None:
        record = self._record
        if with_config:
            self._changes = _record.changes(_stored_config(stored), self.storable.config, record["withheld"])
        then = record.get("environment", {})
        self._changes += [
            f"${name} has another value" for name, now in self._digests.items() if then.get(name, now) != now
        ]
        if self._changes and not stored.allow_changes:
            raise UsageError(
                f"These would change the run's result: {'; '.join(self._changes)}. "
                f"Undo them, or give --resume {stored.folder} --allow-changes."
            )

    def resume_if_begun(self) -> None:
        """Take the run in the config's own folder for this one, if there is any and it has the same config."""
        if not self._has_record and _record.has_work(self.folder):
            places = {key: self._record[key] for key in ("working_dir", "config_dir")}
            self._take_record(self.folder)
            self._record |= places
            self._compare(StoredConfig(self.folder, allow_changes=False), with_config=True)

    def finished_steps(self) -> list[int] | None:
        """The run's steps and its planned steps, if it has ended and saved its model, and is not to go on."""
        finished: list[int] | None = _record.read(self.folder).get("finished") if self._has_record else None
        if finished and self._changes and not catalog.has_checkpoint(self.folder):
            raise UsageError(
                f"The run in {self.folder} has finished and has no checkpoint, so it would be trained again from the "
                "start, over its model. Launch a new run with another args.output_dir."
            )
        return None if self._changes else finished

    def awaits_training(self) -> bool:
        """For a sweep. A run that ended before it had been evaluated has that left to do."""
        self.resume_if_begun()
        is_scored = (self.folder / "eval_results.json").exists() or not self.config.keys() & {
            "eval_dataset",
            "eval_dataloader",
        }
        return self.finished_steps() is None or not is_scored

    def reserve(self, processes: int) -> None:
        """Store a run that has not begun, so that its sweep can be resumed from the folders alone."""
        if not self._has_record:
            with locked(self.folder):
                self.store(processes)

    def check_data(self, digest: str, is_finished: bool) -> None:
        """After `store`. Refuse to go on from a checkpoint with other training data."""
        has_changed = self._record.get("data", digest) != digest
        if is_finished:
            if has_changed:
                logger.warning("This run has finished, on other training data than there is now. Start a new one.")
            return
        if has_changed and catalog.has_checkpoint(self.folder):
            if not self._allows_changes:
                raise UsageError(
                    "The training data has changed since this run began, which would change its result. Put the old "
                    f"data back, or give --resume {self.folder} --allow-changes."
                )
            logger.warning("The training data has changed since this run began.")
            self._record["changes"] = [*self._record["changes"], "the training data"]
        self._record["data"] = digest
        _record.write(self.folder, None, self._record)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Use the working folder and import path that the run began with, as long as those folders exist."""
        here, home = os.getcwd(), self._record["working_dir"]
        added = [each for each in dict.fromkeys([self._record["config_dir"], home, here]) if each not in sys.path]
        sys.path += added  # They go last, so that no file there hides a library.
        try:
            os.chdir(home if os.path.isdir(home) else here)
            yield
        finally:
            os.chdir(here)
            sys.path[:] = [each for each in sys.path if each not in added]

    def agree_on_folder(self, ranks: Collectives, args: Any) -> None:
        """Use the first process's folder on all, as a name made from the time may differ between them."""
        self.folder = ranks.gather(self.folder)[0]
        args.output_dir = str(self.folder)

    def store(self, processes: int) -> None:
        """Write the config and the record to the run's folder, and warn of what differs on a resume."""
        record, config, withheld = dict(self._record), self.storable.config, self.storable.withheld
        if not self._has_record:
            _record.require_free(self.folder)
            record |= {"processes": processes, "versions": _record.versions(), "withheld": withheld, "changes": []}
        else:
            if differences := _record.differences(record, processes):
                logger.warning(f"The result may differ, as the run began with {', '.join(differences)}.")
            if self._changes:
                logger.warning(f"These overrides change the run's result: {'; '.join(self._changes)}.")
            if blank := [key for key in record["withheld"] if key not in withheld]:
                logger.warning(f"Secrets are not stored. If {', '.join(blank)} is needed, give it as an override.")
            record["changes"] = [*record.get("changes", []), *self._changes]
        self._record, self._has_record = record | {"environment": self._digests, "finished": None}, True
        self._changes = []
        _record.write(self.folder, config, self._record)

    def mark_finished(self, step: int, max_steps: int, train_loss: float | None) -> None:
        """Record that the run has finished, unless it stopped early with a checkpoint to resume from."""
        if step >= max_steps or catalog.last_step(self.folder) != step:
            _record.write(self.folder, None, {**self._record, "finished": [step, max_steps], "train_loss": train_loss})


def _stored_config(stored: StoredConfig) -> Any:
    return OmegaConf.to_container(OmegaConf.load(os.fspath(stored)))
