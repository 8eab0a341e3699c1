"""File operations that hold up against a kill or a power cut."""

from __future__ import annotations

import errno
import os
from pathlib import Path

_NO_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)  # some network and FUSE file systems


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, are on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        if not path.is_symlink():
            sync(path)


def write_whole(path: Path, text: str) -> None:
    """A reader finds the old contents or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    os.replace(partial, path)
    sync(path.parent)


def move_into(source: Path, target: Path) -> None:
    """Move what `source` holds, file by file. `target` keeps its other files."""
    target.mkdir(parents=True, exist_ok=True)
    for path in list(source.iterdir()):
        if path.is_dir() and not path.is_symlink():
            move_into(path, target / path.name)
        else:
            os.replace(path, target / path.name)
    source.rmdir()
