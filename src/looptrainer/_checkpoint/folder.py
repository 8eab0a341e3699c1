"""Makes every change to a run folder, in an order such that a kill at any point leaves the last checkpoint intact.

Work in progress is kept in `_looptrainer/`, a name that Trainer's upload to the Hub leaves out:

    new/checkpoint-N    being written; renamed into place when it is complete
    old/checkpoint-N    the one that it replaces, until then
    old/invalid         says that `old` is only part of a copy, on a file system that has no rename
    checkpoint-N.json   the pending marker, which says that the `checkpoint-N` in place is not complete yet
    trash/              being deleted
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from looptrainer._checkpoint import catalog, files, manifest, validation
from looptrainer._checkpoint.background import in_a_thread
from looptrainer._checkpoint.catalog import Entry
from looptrainer._checkpoint.files import MANIFEST
from looptrainer._checkpoint.manifest import Manifest
from looptrainer._utils import disk


def _written_by_a_run(checkpoint: Path) -> set[str]:
    """The files that may be deleted with a checkpoint. Any other is the user's."""
    names, found = set(disk.files_in(checkpoint)), manifest.read(checkpoint)
    if catalog.is_users_folder(checkpoint):
        return set()
    if found is None:
        return {name for name in names if files.is_training_state(name) or files.is_optional(name)}
    if found.files is None:
        return names
    # Shards that the user made in place of our weights are that checkpoint's weights too.
    resharded = any(files.is_model(name) and name not in names for name in found.files)
    listed = {MANIFEST, f".{MANIFEST}.partial", *found.files, *found.added}
    return {name for name in names if name in listed or (resharded and files.is_model(name))}


class RunFolder:
    """A folder of checkpoints. Only the process that holds its lock may change it.

    Attributes:
        can_rename: False once the file system has refused to rename a folder.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._work = self.path / "_looptrainer"
        self.staging, self._old = self._work / "new", self._work / "old"
        self.can_rename = True

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        """The checkpoints in the order of saving. They are read once, so that keeping many doesn't slow a save."""
        return {entry.path.name: entry for entry in catalog.in_order(self.path)}

    # Saving a checkpoint: begin, publish, commit

    def begin(self, name: str, run: int | None) -> Manifest:
        """Prepare to save a checkpoint, and return its pending manifest, which has its place in the order of saving."""
        self.recover()
        entries = self._entries.values()
        order = max((entry.manifest.order for entry in entries if entry.manifest), default=0) + 1
        earlier = {
            each.path.name: each.checksum for each in entries if each.manifest is None and each.path.name != name
        }
        pending = Manifest(order, run or order, dict(sorted(earlier.items())))
        self.staging.mkdir(parents=True)
        if (self.path / name).is_dir():
            self._set_aside(name, pending)
        return pending

    def _set_aside(self, name: str, pending: Manifest) -> None:
        """Move an earlier checkpoint of the same name to `old/`, from where a failed save can restore it."""
        self._old.mkdir()
        if not self._rename(self.path / name, self._old / name):
            (self._old / "invalid").touch()
            disk.copy_into(self.path / name, self._old / name)
            self.mark_pending(name, pending)
            (self._old / "invalid").unlink()
            shutil.rmtree(self.path / name)

    def mark_pending(self, name: str, pending: Manifest) -> None:
        """Mark the checkpoint in the run folder as incomplete, until `commit`."""
        if not self.is_pending(name):
            pending.write(self._marker(name))
            disk.sync(self.path)

    def is_pending(self, name: str) -> bool:
        return self._marker(name).exists()

    def create_in_place(self, name: str, pending: Manifest) -> None:
        """Create the checkpoint's folder, for a save that is not staged.

        The pending manifest goes in at once, because transformers 4.36 to 4.38 would stage and rename a folder of their
        own if this one were empty.
        """
        self.mark_pending(name, pending)
        (self.path / name).mkdir(exist_ok=True)
        pending.write(self.path / name / MANIFEST)

    def publish(self, name: str, pending: Manifest, complete: bool) -> None:
        """Move the staged checkpoint to its final path. If it is `complete`, also sync it and write its manifest."""
        staged, final = self.staging / name, self.path / name
        needs_manifest = complete
        if staged.is_dir() and not final.exists():
            if complete:
                self._write_manifest(staged, pending)
            if self._rename(staged, final):
                needs_manifest = False
        if staged.is_dir():
            self.mark_pending(name, pending)
        if self.staging.is_dir():  # It may also hold what a subclass wrote beside the checkpoint.
            disk.move_into(self.staging, self.path)
        if needs_manifest and final.is_dir():
            self._write_manifest(final, pending)

    def _write_manifest(self, folder: Path, pending: Manifest) -> None:
        if name := validation.cut_off_file(folder):
            raise disk.full_disk_error(folder, f"{name} was cut off.")
        syncing = in_a_thread(partial(disk.sync_tree, folder))  # The checksums are taken while the disk works.
        try:
            listing = pending.listing(folder)
        finally:
            syncing.result()
        listing.write(folder / MANIFEST)

    def commit(self, name: str) -> list[str]:
        """Mark the checkpoint as complete. Return the user's files that it took over from the one that it replaces."""
        final, old = self.path / name, self._old / name
        disk.sync(self.path)
        self._unmark(name)
        kept = self._finish_replacing(old) if (old / files.TRAINER_STATE).exists() and final.is_dir() else []
        self.recover()
        self._entries.pop(name, None)
        if final.is_dir():
            self._entries[name] = Entry(final, catalog.step_of(name) or 0, manifest.read(final))
        return kept

    def _finish_replacing(self, old: Path) -> list[str]:
        """Move the replaced checkpoint's other files into the new one, and return those that are the user's.

        Trainer would have saved over the folder, so every file that a resume doesn't read is kept.
        """
        final = self.path / old.name
        written = _written_by_a_run(old)
        kept = []
        for name in disk.files_in(old):
            if not (name in written and files.is_training_state(name)) and not os.path.lexists(final / name):
                (final / name).parent.mkdir(parents=True, exist_ok=True)
                disk.replace(old / name, final / name)
                kept.append(name)
        return [name for name in kept if name not in written]

    # After a save that was cut off

    def recover(self) -> list[str]:
        """Undo any save that was cut off; return the names of the checkpoints that it was for."""
        cut_off = {path.name for path in self.staging.glob("checkpoint-*")}
        for old in list(self._old.glob("checkpoint-*")):
            if (self._old / "invalid").exists():
                self._unmark(old.name)
            elif self.is_pending(old.name) or not (self.path / old.name / MANIFEST).exists():
                self._put_back(old)
            else:
                self._finish_replacing(old)
        for marker in list(self._work.glob("checkpoint-*.json")):
            cut_off.add(marker.stem)
            if (self.path / marker.stem).is_dir():  # Its weights may be all that the user has.
                disk.replace(marker, self.path / marker.stem / MANIFEST)
                disk.sync(self.path / marker.stem)
        for old in list(self._old.glob("checkpoint-*")):  # These go before the file that says they are invalid.
            shutil.rmtree(old, ignore_errors=True)
        shutil.rmtree(self._work, ignore_errors=True)
        if cut_off:
            vars(self).pop("_entries", None)
        return sorted(cut_off)

    def _put_back(self, old: Path) -> None:
        """Restore a checkpoint that `_set_aside` moved."""
        final = self.path / old.name
        self._discard(final)
        self._unmark(old.name)
        if not self._rename(old, final):
            self.mark_pending(old.name, Manifest(0, 0, {}))
            disk.copy_into(old, final)
            (self._old / "invalid").touch()
            self._unmark(old.name)

    # Deleting

    def rotate(self, limit: int | None, keep: Collection[str | Path]) -> None:
        """Delete our unfinished checkpoints, and then the first saved until `limit` are left."""
        surplus = 0
        if limit is not None and limit > 0:
            for name in self._entries.keys() - set(os.listdir(self.path)):  # The user has deleted these.
                del self._entries[name]
            surplus = len(self._entries) - limit
        kept = {Path(path).resolve() for path in keep}
        for entry in list(self._entries.values()):
            interrupted = entry.manifest is not None and entry.unfinished
            if (surplus > 0 or interrupted) and entry.path.resolve() not in kept:
                self._delete(entry.path)
                surplus -= 1
        shutil.rmtree(self._work, ignore_errors=True)

    def keep_only(self, best: Path, among: Collection[str] | None) -> None:
        """Delete every checkpoint but `best`. If `among` is given, only those that it lists may be deleted."""
        # The newest is deleted last, so that a resume after a kill here still finds the run finished.
        for entry in list(self._entries.values()):
            listed = among is None or entry.path.name in {Path(path).name for path in among}
            if listed and entry.path.resolve() != best.resolve():
                self._delete(entry.path)
        shutil.rmtree(self._work, ignore_errors=True)

    def mark_end(self, checkpoint: Path, ended: list[Any]) -> None:
        """Record the run's end in a manifest. If the last step has no checkpoint, nothing else shows that it ended."""
        found = manifest.read(checkpoint) if checkpoint.parent.resolve() == self.path.resolve() else None
        if found is not None and catalog.step_of(checkpoint) != ended[0]:
            replace(found, ended=ended).write(checkpoint / MANIFEST)

    def _delete(self, checkpoint: Path) -> None:
        """Delete a checkpoint. Files that the user has put into it stay, and their folder with them."""
        self._entries.pop(checkpoint.name, None)
        written = _written_by_a_run(checkpoint)
        if written.issuperset(disk.files_in(checkpoint)):
            self._discard(checkpoint)
            return
        # The manifest goes last, so that after a kill it still says which files are ours.
        for name in sorted(written, key=lambda name: name == MANIFEST):
            (checkpoint / name).unlink()
        for folder in sorted({parent for name in written for parent in Path(name).parents}, reverse=True):
            with suppress(OSError):  # It has files of the user's.
                (checkpoint / folder).rmdir()

    def _discard(self, path: Path) -> None:
        """Delete a folder by first moving it to `trash/`, so that no half-deleted checkpoint is ever found."""
        if not path.exists():
            return
        try:
            (self._work / "trash").mkdir(parents=True, exist_ok=True)
            path.rename(Path(tempfile.mkdtemp(dir=self._work / "trash"), path.name))
        except OSError:
            shutil.rmtree(path, ignore_errors=True)

    def _rename(self, source: Path, target: Path) -> bool:
        self.can_rename = disk.try_rename(source, target)
        return self.can_rename

    def _marker(self, name: str) -> Path:
        return self._work / f"{name}.json"

    def _unmark(self, name: str) -> None:
        if self.is_pending(name):
            self._marker(name).unlink()
            disk.sync(self._work)
