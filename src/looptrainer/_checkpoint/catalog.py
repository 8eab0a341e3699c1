"""The numbered checkpoints of a run folder: the order they were saved in, and which belong to one run."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from looptrainer._checkpoint import files, manifest
from looptrainer._checkpoint.files import TRAINER_STATE
from looptrainer._checkpoint.manifest import Manifest
from looptrainer._utils import disk

_NUMBERED = re.compile(r"checkpoint-([0-9]+)")


def step_of(path: str | Path) -> int | None:
    match = _NUMBERED.fullmatch(Path(path).name)
    return int(match[1]) if match else None


@dataclass(eq=False)
class Entry:
    """One `checkpoint-N` folder. It has no manifest if Trainer wrote it, or if the manifest is lost."""

    path: Path
    step: int
    manifest: Manifest | None

    @cached_property
    def unfinished(self) -> bool:
        """Whether its save was interrupted. Such a checkpoint says nothing about which run saved last."""
        if self.manifest is not None:
            return self.manifest.files is None
        return not (self.path / TRAINER_STATE).exists() or (self.path / files.INCOMPLETE_MARKER).exists()

    @cached_property
    def checksum(self) -> int | None:
        """A checksum of its trainer state, which tells it from another checkpoint saved under the same name."""
        state = self.path / TRAINER_STATE
        return manifest.sampled_checksum(state)[1] if state.is_file() else None

    @cached_property
    def _log(self) -> str | None:
        """The log history as JSON without the closing bracket, so that an earlier log is a prefix of a later one."""
        state = manifest.read_json(self.path / TRAINER_STATE)
        return json.dumps(state.get("log_history", []))[:-1] if isinstance(state, dict) else None

    @cached_property
    def _lost_its_manifest(self) -> bool:
        return (self.path / "looptrainer_state.safetensors").exists() and not manifest.is_stale(self.path)

    def follows(self, other: Entry) -> bool:
        """Whether one run saved `other` and later this. Trainer names no run, but a run's log only grows."""
        if other.step >= self.step:
            return False
        if self.manifest is not None and other.manifest is not None:
            return self.manifest.run == other.manifest.run
        return self._log is None or other._log is None or self._log.startswith(other._log)

    def existed_before(self, later: Entry) -> bool:
        """Whether this checkpoint, which has no manifest, existed when `later`, which has one, was saved."""
        earlier, name = later.manifest.earlier if later.manifest else {}, self.path.name
        if name in earlier:
            return earlier[name] == self.checksum or self._log is None
        return self._lost_its_manifest and later.follows(self)


def scan(folder: Path) -> list[Entry]:
    """The folder's checkpoints, in no particular order. One with only the user's files left in it doesn't count."""
    paths = [path for path in folder.glob("checkpoint-*") if path.is_dir()]
    entries = [Entry(path, step, manifest.read(path)) for path in paths if (step := step_of(path)) is not None]
    return [entry for entry in entries if entry.manifest or not entry.unfinished or not is_users_folder(entry.path)]


def is_users_folder(path: Path) -> bool:
    """Whether it has files, but none that only a trainer writes. Users put weights and configs there themselves."""
    names = disk.files_in(path)
    return bool(names) and not any(files.is_written_only_by_trainer(name) for name in names)


def is_checkpoint(path: str | Path) -> bool:
    """Whether the folder exists and its save has finished. No checksum is verified."""
    folder = Path(path)
    if (found := manifest.read(folder)) is not None:
        return found.files is not None
    return folder.is_dir() and (not is_users_folder(folder) or any(map(files.is_weights, disk.files_in(folder))))


def last_step(folder: Path) -> int | None:
    """The step of the checkpoint that was saved last, if any save has finished."""
    return next((entry.step for entry in ancestry(in_order(folder))), None)


def has_checkpoint(folder: Path) -> bool:
    return any(not entry.unfinished for entry in scan(folder))


def in_order(folder: Path) -> list[Entry]:
    """The folder's checkpoints, from the first saved to the last. Unfinished ones come before all others."""
    entries = scan(folder)
    with_manifest = [(entry.manifest.order, entry) for entry in entries if entry.manifest and not entry.unfinished]
    without_manifest = [entry for entry in entries if entry.manifest is None and not entry.unfinished]

    def rank(entry: Entry) -> tuple[float, float, int]:
        if entry.unfinished:
            return -1, 0, entry.step
        if entry.manifest is not None:
            return entry.manifest.order, 0, entry.step
        before = min((order for order, later in with_manifest if entry.existed_before(later)), default=math.inf)
        # Copying a folder scrambles the times, so none counts as older than its own run's earlier ones.
        same_run = [other for other in without_manifest if other is entry or entry.follows(other)]
        return before - 0.5, max((other.path / TRAINER_STATE).stat().st_mtime for other in same_run), entry.step

    return sorted(entries, key=rank)


def ancestry(entries: list[Entry], last: Entry | None = None) -> Iterator[Entry]:
    """`last` (by default the last saved) and the earlier checkpoints of its run, newest first."""
    head = None
    for entry in reversed(entries if last is None else entries[: entries.index(last) + 1]):
        if not entry.unfinished and (head is None or head.follows(entry)):
            head = entry
            yield entry
