"""Changes to a run folder, ordered so that a kill between any two leaves the last good checkpoint whole.

Work in progress is kept in `_looptrainer/`, a name that stock's upload to the Hub leaves out:

    new/checkpoint-N    being written; renamed into place when it is complete
    old/checkpoint-N    the one that it replaces, until then
    checkpoint-N.json   says that the `checkpoint-N` in place is not complete yet
    trash/              being deleted
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from looptrainer._checkpoint import catalog, disk, manifest
from looptrainer._checkpoint.manifest import Manifest

# What a resume reads. Left over from a replaced checkpoint, it would be mixed with the new one's.
_TRAINING_STATE = re.compile(
    r"(model|pytorch_model|adapter_model|optimizer|scheduler|scaler|rng_state)([-_.](\d|fsdp|safet|bin|pt).*)"
    r"|global_step\d+|\.?looptrainer_(state|manifest).*|trainer_state\.json|checkpoint-is-incomplete\.txt"
)


class RunFolder:
    """Only one process of a job may change it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._work = self.path / "_looptrainer"
        self.staging = self._work / "new"

    def is_held(self, name: str) -> bool:
        return (self._work / f"{name}.json").exists()

    def recover(self) -> list[str]:
        """Undo any save that was cut off; return the names of the checkpoints that it was for."""
        cut_off = {path.name for path in self.staging.glob("checkpoint-*")}
        for old in list(self._work.glob("old/checkpoint-*")):
            final = self.path / old.name
            if self.is_held(old.name) or not (final / manifest.NAME).exists():
                self._discard(final)
                self._release(old.name)
                old.rename(final)
        for hold in list(self._work.glob("checkpoint-*.json")):
            cut_off.add(hold.stem)
            if (self.path / hold.stem).is_dir():  # its weights may be all that the user has
                os.replace(hold, self.path / hold.stem / manifest.NAME)
                disk.sync(self.path / hold.stem)
        shutil.rmtree(self._work, ignore_errors=True)
        return sorted(cut_off)

    def begin(self, name: str, run: int | None) -> Manifest:
        """Make room for a checkpoint, and give it its place in the order of saving."""
        self.recover()
        entries = catalog.scan(self.path)
        order = max((entry.manifest.order for entry in entries if entry.manifest), default=0) + 1
        earlier = {entry.path.name: entry.checksum for entry in entries if entry.path.name != name}
        self.staging.mkdir(parents=True)
        if (self.path / name).is_dir():
            (self._work / "old").mkdir()
            (self.path / name).rename(self._work / "old" / name)
        return Manifest(order, run or order, dict(sorted(earlier.items())))

    def hold(self, name: str, pending: Manifest) -> None:
        """Until `commit`, the checkpoint in place doesn't count."""
        pending.write(self._work / f"{name}.json")
        disk.sync(self.path)

    def occupy(self, name: str, pending: Manifest) -> None:
        """For writing in place. Into an empty folder, transformers 4.36 to 4.38 would rename one of their own."""
        (self.path / name).mkdir(exist_ok=True)
        pending.write(self.path / name / manifest.NAME)

    def publish(self, name: str, pending: Manifest, complete: bool) -> None:
        """Put the checkpoint in its place; if `complete`, synced and with its manifest."""
        staged, final = self.staging / name, self.path / name
        if staged.is_dir() and not final.exists():
            if complete:
                self._seal(staged, pending)
            try:
                staged.rename(final)
            except OSError:
                pass  # some object stores rename files only
            else:
                complete = False
        if staged.is_dir():
            self.hold(name, pending)
        if self.staging.is_dir():  # with anything that a subclass wrote beside the checkpoint
            disk.move_into(self.staging, self.path)
        if complete and final.is_dir():
            self._seal(final, pending)

    def commit(self, name: str) -> None:
        disk.sync(self.path)
        self._release(name)
        self.recover()

    def _seal(self, folder: Path, pending: Manifest) -> None:
        # Stock saves over a folder, so other files in it stay.
        for path in self._work.glob(f"old/{folder.name}/*"):
            if not _TRAINING_STATE.fullmatch(path.name) and not (folder / path.name).exists():
                (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)
        disk.sync_tree(folder)
        pending.listing(folder).write(folder / manifest.NAME)

    def _release(self, name: str) -> None:
        if self.is_held(name):
            (self._work / f"{name}.json").unlink()
            disk.sync(self._work)

    def rotate(self, limit: int | None, keep: Collection[str | Path]) -> None:
        """Delete our unfinished checkpoints, and then the first saved until `limit` are left."""
        limited = limit is not None and limit > 0
        entries = catalog.in_order(self.path) if limited else catalog.scan(self.path)
        kept = {Path(path).resolve() for path in keep}
        surplus = len(entries) - limit if limit and limited else 0
        for entry in entries:
            torn = entry.manifest is not None and entry.unfinished
            if (surplus > 0 or torn) and entry.path.resolve() not in kept:
                self._discard(entry.path)
                surplus -= 1
        shutil.rmtree(self._work, ignore_errors=True)

    def mark_end(self, checkpoint: Path, ended: list[Any]) -> None:
        """With no checkpoint of the run's last step, only this tells that there is nothing to resume."""
        own = manifest.read(checkpoint) if checkpoint.parent.resolve() == self.path.resolve() else None
        if own is not None and catalog.step_of(checkpoint) != ended[0]:
            replace(own, ended=ended).write(checkpoint / manifest.NAME)

    def keep_only(self, best: Path, among: Collection[str] | None) -> None:
        for entry in catalog.in_order(self.path):  # the last goes last, so a resume meanwhile finds the end
            listed = among is None or entry.path.name in {Path(path).name for path in among}
            if listed and entry.path.resolve() != best.resolve():
                self._discard(entry.path)
        shutil.rmtree(self._work, ignore_errors=True)

    def _discard(self, path: Path) -> None:
        """Out of sight first, so that no half-deleted checkpoint is ever found."""
        if not path.exists():
            return
        try:
            (self._work / "trash").mkdir(parents=True, exist_ok=True)
            path.rename(Path(tempfile.mkdtemp(dir=self._work / "trash"), path.name))
        except OSError:
            shutil.rmtree(path, ignore_errors=True)
