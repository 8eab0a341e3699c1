"""A launcher's config and where it runs: afresh from a file, or again from a run's folder."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from looptrainer._notices import logger
from looptrainer._ranks import Ranks
from looptrainer._refusal import Refusal
from looptrainer.launch import _checks, _record
from looptrainer.launch._compose import Resolvers, compose
from looptrainer.launch._secrets import without_secrets
from looptrainer.launch._tree import Tree

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Stored:
    """A run's own config. It is a path, so that a resume goes through a subclass's constructor like any launch."""

    folder: Path
    allow_changes: bool

    def __fspath__(self) -> str:
        return str(self.folder / _record.CONFIG)


class Setting:
    """Construction checks the config.

    Attributes:
        config: Resolved.
        folder: The run's.
    """

    def __init__(
        self,
        source: Folder,
        overrides: Sequence[str],
        launcher: str,
        resolvers: Resolvers,
        extra_keys: Sequence[str],
        own_stages: Sequence[str],
    ) -> None:
        if isinstance(overrides, str):
            raise TypeError(f"overrides must be a list, such as [{overrides!r:.80}].")
        path, stored = Path(source).expanduser().absolute(), source if isinstance(source, Stored) else None
        self._resumes, self._changes = stored is not None, list[str]()
        self._record: dict[str, Any] = {
            "launcher": launcher,
            "working_dir": os.getcwd(),
            "config_dir": str(path.parent),
        }
        if stored is not None:
            self._record = _record.read(stored.folder)
            if self._record["launcher"].rpartition(".")[2] != launcher.rpartition(".")[2]:
                raise Refusal(f"This run was made by {self._record['launcher']}. Resume it with that class.")
        with self.entered():
            self._written, self._resolved = compose(path, overrides, resolvers)
            self.config = _checks.used_keys(self._written, self._resolved, (*extra_keys, *own_stages))
            _checks.check(self.config, own_stages)
            self.folder = stored.folder if stored else Path(self.config["args"]["output_dir"]).expanduser().absolute()
        if stored is not None:
            self._compare(stored, overrides)

    def _compare(self, stored: Stored, overrides: Sequence[str]) -> None:
        before: Any = OmegaConf.to_container(OmegaConf.load(os.fspath(stored)))
        if before["args"]["output_dir"] != self.storable()[0]["args"]["output_dir"]:
            raise Refusal("A run goes on in its own folder. For another args.output_dir, copy the folder first.")
        self._changes = _record.changes(before, self.storable()[0], self._record["withheld"]) if overrides else []
        if self._changes and not stored.allow_changes:
            raise Refusal(
                f"These overrides would change the run's result: {'; '.join(self._changes)}. "
                "Drop them, or add --allow-changes."
            )

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Relative paths and local modules are found where the run began, as long as those folders exist."""
        here, home = os.getcwd(), self._record["working_dir"]
        added = [each for each in dict.fromkeys([self._record["config_dir"], home, here]) if each not in sys.path]
        sys.path += added  # last, so that no file there hides a library
        try:
            os.chdir(home if os.path.isdir(home) else here)
            yield
        finally:
            os.chdir(here)
            sys.path[:] = [each for each in sys.path if each not in added]

    def storable(self) -> tuple[Tree, list[str]]:
        """The config without secrets, and the keys that have lost one."""
        return without_secrets(self._written, self._resolved, self.config)

    def agree_on_folder(self, ranks: Ranks, args: Any) -> None:
        """A name made from the time may differ between processes."""
        self.folder = ranks.collect(self.folder)[0]
        args.output_dir = str(self.folder)

    def store(self, processes: int) -> None:
        record, (config, withheld) = dict(self._record), self.storable()
        if not self._resumes:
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
        self._record, self._resumes = record, True
        _record.write(self.folder, config, record)

    def mark_finished(self) -> None:
        _record.write(self.folder, None, {**self._record, "finished": True})
