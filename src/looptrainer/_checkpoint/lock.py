"""A lock that allows one writer at a time in a run folder.

The `filelock` package won't do here. Where a mount has no locks it fails, or falls back on a file that outlives a
killed job; and a dataloader's forked workers would inherit its lock and keep it after their parent has died.
"""

from __future__ import annotations

import errno
import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from looptrainer._checkpoint import manifest
from looptrainer._checkpoint.folder import RunFolder
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.errors import UsageError

FILE = "_looptrainer.lock"  # Trainer's upload to the Hub leaves out names that begin so.
_DESCRIPTORS: dict[Path, int] = {}  # These are the locks that this process holds.
_HELD_BY_CALLER: ContextVar[Path | None] = ContextVar("looptrainer_locked_folder", default=None)


def _forget_after_fork() -> None:
    while _DESCRIPTORS:
        os.close(_DESCRIPTORS.popitem()[1])


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_forget_after_fork)


def _identity(pid: int) -> dict[str, Any]:
    """Identify a process. The start time tells it from a later one that got the same pid."""
    return {"host": socket.gethostname(), "pid": pid, "started": psutil.Process(pid).create_time()}


def _is_running_here(holder: Any) -> bool:
    if not (isinstance(holder, dict) and isinstance(holder.get("pid"), int)) or holder["pid"] == os.getpid():
        return False
    try:
        return holder == _identity(holder["pid"]) and psutil.Process(holder["pid"]).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_taken(descriptor: int, path: Path) -> bool:
    """Try to take the lock, and return whether another process has it.

    On a file system without locks, only a holder on this machine can be detected.
    """
    if sys.platform != "win32":
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK:
                return True
        else:
            return False
    return _is_running_here(manifest.read_json(path))


def _in_use_error(folder: Path) -> UsageError:
    holder = manifest.read_json(folder / FILE)
    who = f" (process {holder.get('pid')} on {holder.get('host')})" if isinstance(holder, dict) else ""
    return UsageError(f"Another run is using {folder}{who}. Wait for it to end, or give another output_dir.")


def _acquire(folder: Path) -> None:
    path = folder / FILE
    if folder in _DESCRIPTORS:
        raise _in_use_error(folder)
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    if _is_taken(descriptor, path):
        os.close(descriptor)
        raise _in_use_error(folder)
    if os.fstat(descriptor).st_nlink == 0 and not _is_same_file(descriptor, path):
        os.close(descriptor)  # Its holder has just ended, and deleted the file that we had opened.
        _acquire(folder)
        return
    _DESCRIPTORS[folder] = descriptor
    with suppress(OSError):  # The lock holds without this, and a full disk is reported by the first save.
        os.write(descriptor, json.dumps(_identity(os.getpid())).ljust(256).encode())
        os.fsync(descriptor)


def _is_same_file(descriptor: int, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())


def _release(folder: Path) -> None:
    if (descriptor := _DESCRIPTORS.pop(folder, None)) is not None:
        with suppress(OSError):  # A file that is left blocks nobody.
            (folder / FILE).unlink()
        os.close(descriptor)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock a folder for a job or a launch, whose trainer then needs no lock. An interrupted save is undone first."""
    folder = path.resolve()
    try:
        _acquire(folder)
    except OSError as error:
        raise UsageError(f"{path} can't be written to ({error.strerror}). Give another output_dir.") from None
    token = _HELD_BY_CALLER.set(folder)
    try:
        RunFolder(path).recover()
        yield
    finally:
        _HELD_BY_CALLER.reset(token)
        _release(folder)


class FolderLocks:
    """The locks on the folders that a trainer writes checkpoints to. Every process makes the same calls."""

    def __init__(self) -> None:
        self._writes: dict[Path, bool] = {}
        self._held: list[Path] = []

    def acquire(self, path: str | Path, args: Any, ranks: Collectives) -> bool:
        """Lock the folder, and return whether this process is its writer. All raise if another run has it."""
        folder = Path(path).resolve()
        if folder not in self._writes:
            writes = args.should_save and args.process_index == 0
            ranks.run_and_gather(lambda: self._take(folder) if writes else None)
            if args.save_on_each_node:
                # Nodes may share a folder despite `save_on_each_node`. The first node is then its only writer.
                first = ranks.gather(_identity(os.getpid()))[0]
                also_writes = args.should_save and not writes and manifest.read_json(folder / FILE) != first
                ranks.run_and_gather(lambda: self._take(folder) if also_writes else None)
                writes = writes or also_writes
            self._writes[folder] = writes
        return self._writes[folder]

    def writes(self, path: str | Path) -> bool:
        return self._writes.get(Path(path).resolve(), False)

    def _take(self, folder: Path) -> None:
        if folder != _HELD_BY_CALLER.get():
            with suppress(OSError):  # A folder that can't be written to needs no lock, and may still be resumed from.
                _acquire(folder)
                self._held.append(folder)

    def close(self) -> None:
        self._writes.clear()
        while self._held:
            _release(self._held.pop())
