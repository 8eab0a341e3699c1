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
    path: Path
    step: int
    manifest: Manifest | None

    @cached_property
    def unfinished(self) -> bool:
        """Its save was cut off, so it says nothing about which run saved last."""
        if self.manifest is not None:
            return self.manifest.files is None
        return not (self.path / TRAINER_STATE).exists() or (self.path / files.INCOMPLETE_MARKER).exists()

    @cached_property
    def checksum(self) -> int | None:
        """What tells it from another checkpoint that is saved under the same name."""
        state = self.path / TRAINER_STATE
        return manifest.sampled_checksum(state)[1] if state.is_file() else None

    @cached_property
    def _log(self) -> str | None:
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

    def was_there_for(self, later: Entry) -> bool:
        """For a checkpoint that has no manifest, and a `later` that has one."""
        earlier, name = later.manifest.earlier if later.manifest else {}, self.path.name
        if name in earlier:
            return earlier[name] == self.checksum or self._log is None
        return self._lost_its_manifest and later.follows(self)


def scan(folder: Path) -> list[Entry]:
    """In no particular order. A folder in which only the user's own files are left is no checkpoint."""
    paths = [path for path in folder.glob("checkpoint-*") if path.is_dir()]
    entries = [Entry(path, step, manifest.read(path)) for path in paths if (step := step_of(path)) is not None]
    return [entry for entry in entries if entry.manifest or not entry.unfinished or not is_users_folder(entry.path)]


def is_users_folder(path: Path) -> bool:
    """Whether it has files, but none that only a trainer writes. Users put weights and configs there themselves."""
    names = disk.files_in(path)
    return bool(names) and not any(files.is_trainers_own(name) for name in names)


def is_checkpoint(path: str | Path) -> bool:
    """Whether it is there and its save has finished, as far as a quick look can tell."""
    folder = Path(path)
    if (found := manifest.read(folder)) is not None:
        return found.files is not None
    return folder.is_dir() and (not is_users_folder(folder) or any(map(files.is_weights, disk.files_in(folder))))


def last_step(folder: Path) -> int | None:
    """That of the checkpoint that was saved last, if any save has finished."""
    return next((entry.step for entry in ancestry(in_order(folder))), None)


def has_checkpoint(folder: Path) -> bool:
    return any(not entry.unfinished for entry in scan(folder))


def in_order(folder: Path) -> list[Entry]:
    """From the first saved to the last; unfinished ones come before all others."""
    entries = scan(folder)
    ours = [(entry.manifest.order, entry) for entry in entries if entry.manifest and not entry.unfinished]
    others = [entry for entry in entries if entry.manifest is None and not entry.unfinished]

    def rank(entry: Entry) -> tuple[float, float, int]:
        if entry.unfinished:
            return -1, 0, entry.step
        if entry.manifest is not None:
            return entry.manifest.order, 0, entry.step
        before = min((order for order, later in ours if entry.was_there_for(later)), default=math.inf)
        # Copying a folder scrambles the times, so none counts as older than its own run's earlier ones.
        own_run = [other for other in others if other is entry or entry.follows(other)]
        return before - 0.5, max((other.path / TRAINER_STATE).stat().st_mtime for other in own_run), entry.step

    return sorted(entries, key=rank)


def ancestry(entries: list[Entry], last: Entry | None = None) -> Iterator[Entry]:
    """`last` (by default the last saved) and the earlier checkpoints of its run, newest first."""
    head = None
    for entry in reversed(entries if last is None else entries[: entries.index(last) + 1]):
        if not entry.unfinished and (head is None or head.follows(entry)):
            head = entry
            yield entry
