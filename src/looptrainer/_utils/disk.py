"""File operations that hold up against a kill or a power cut, and that work on mounts with no rename or sync."""

from __future__ import annotations

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_FULL = (errno.ENOSPC, errno.EDQUOT)
# These mean that data may not have reached the disk. Mounts that can't sync or rename say so with many other codes.
_REAL_FAILURES = (*_FULL, errno.EIO, errno.ENOENT)
# safetensors and torch raise errors of their own, which have no errno.
_FULL_IN_WORDS = re.compile(r"No space left|[Qq]uota exceeded|not enough space|file write failed|unexpected pos \d")


def is_unsupported(error: OSError) -> bool:
    return error.errno not in _REAL_FAILURES


def is_full(error: BaseException) -> bool:
    return (isinstance(error, OSError) and error.errno in _FULL) or bool(_FULL_IN_WORDS.search(str(error)))


def full_disk_error(folder: str | Path, consequence: str) -> OSError:
    message = f"No space left on the disk (or in the quota) that holds {folder}. {consequence}"
    return OSError(errno.ENOSPC, message)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, are on the disk."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not is_unsupported(error):
            raise


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        if not path.is_symlink():
            sync(path)


def try_rename(source: Path, target: Path) -> bool:
    """Rename `source`, or return `False` if this file system can't."""
    try:
        os.replace(source, target)
    except OSError as error:
        if not is_unsupported(error):
            raise
        return False
    return True


def replace(source: Path, target: Path) -> None:
    """Move a file over `target`: in one step, or by a copy on a file system that has no rename."""
    if not try_rename(source, target):
        target.unlink(missing_ok=True)  # Some bucket mounts don't let a file be written twice.
        shutil.copyfile(source, target, follow_symlinks=False)
        sync(target)
        source.unlink()


def write_atomically(path: Path, text: str) -> None:
    """Write a file atomically: a reader finds the old contents or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    replace(partial, path)
    sync(path.parent)


def files_in(folder: Path) -> list[str]:
    """The paths of all files under `folder`, relative to it and with forward slashes. A link counts as a file."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def move_into(source: Path, target: Path) -> None:
    """Move what `source` holds, file by file. `target` keeps its other files."""
    target.mkdir(parents=True, exist_ok=True)
    for path in list(source.iterdir()):
        if path.is_dir() and not path.is_symlink():
            move_into(path, target / path.name)
        else:
            replace(path, target / path.name)
    source.rmdir()


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """A path for the block to make a folder at. That then becomes `target`, which appears complete or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        yield (staged := Path(scratch, "staged"))
        sync_tree(staged)
        if target.exists():
            target.rmdir()
        if not try_rename(staged, target):
            move_into(staged, target)
    sync(target.parent)


def copy_into(source: Path, target: Path) -> None:
    """Copy the files' contents only, as bucket mounts refuse to set modes and times."""
    for name in files_in(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name, follow_symlinks=False)
    target.mkdir(exist_ok=True)
    sync_tree(target)
