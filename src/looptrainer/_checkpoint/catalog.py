"""The numbered checkpoints of a run folder: the order they were saved in, and which belong to one run."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from looptrainer._checkpoint import manifest
from looptrainer._checkpoint.manifest import STATE, Manifest

_NUMBERED = re.compile(r"checkpoint-([0-9]+)")


def step_of(path: str | Path) -> int | None:
    match = _NUMBERED.fullmatch(Path(path).name)
    return int(match[1]) if match else None


@dataclass(eq=False)
class Entry:
    path: Path
    step: int
    manifest: Manifest | None

    @property
    def unfinished(self) -> bool:
        """Its save was cut off, so it says nothing about which run saved last."""
        if self.manifest is not None:
            return self.manifest.files is None
        return not (self.path / STATE).exists() or (self.path / manifest.STOCK_MARKER).exists()

    @cached_property
    def checksum(self) -> int | None:
        if self.manifest is not None and self.manifest.files and STATE in self.manifest.files:
            return self.manifest.files[STATE][1]
        return manifest.measure(self.path / STATE)[1] if (self.path / STATE).is_file() else None

    @cached_property
    def _log(self) -> str | None:
        state = manifest.read_json(self.path / STATE)
        return json.dumps(state.get("log_history", []))[:-1] if isinstance(state, dict) else None

    def follows(self, other: Entry) -> bool:
        """Whether one run saved `other` and later this. Stock names no run, but a run's log only grows."""
        if other.step >= self.step:
            return False
        if self.manifest is not None and other.manifest is not None:
            return self.manifest.run == other.manifest.run
        return self._log is None or other._log is None or self._log.startswith(other._log)

    def was_there_for(self, later: Manifest) -> bool:
        name = self.path.name
        return name in later.earlier and (later.earlier[name] == self.checksum or self._log is None)


def scan(folder: Path) -> list[Entry]:
    """In no particular order."""
    paths = [path for path in folder.glob("checkpoint-*") if path.is_dir()]
    return [Entry(path, step, manifest.read(path)) for path in paths if (step := step_of(path)) is not None]


def has_checkpoint(folder: Path) -> bool:
    return any(not entry.unfinished for entry in scan(folder))


def in_order(folder: Path) -> list[Entry]:
    """From the first saved to the last; unfinished ones come before all others."""
    entries = scan(folder)
    manifests = [entry.manifest for entry in entries if entry.manifest and not entry.unfinished]
    stocks = [entry for entry in entries if entry.manifest is None and not entry.unfinished]

    def rank(entry: Entry) -> tuple[float, float, int]:
        if entry.unfinished:
            return -1, 0, entry.step
        if entry.manifest is not None:
            return entry.manifest.order, 0, entry.step
        before = min((later.order for later in manifests if entry.was_there_for(later)), default=math.inf)
        # Copying a folder scrambles the times, so none counts as older than its own run's earlier ones.
        own_run = [other for other in stocks if other is entry or entry.follows(other)]
        return before - 0.5, max((other.path / STATE).stat().st_mtime for other in own_run), entry.step

    return sorted(entries, key=rank)


def ancestry(entries: list[Entry], last: Entry | None = None) -> Iterator[Entry]:
    """`last` (by default the last saved) and the earlier checkpoints of its run, newest first."""
    head = None
    for entry in reversed(entries if last is None else entries[: entries.index(last) + 1]):
        if not entry.unfinished and (head is None or head.follows(entry)):
            head = entry
            yield entry
