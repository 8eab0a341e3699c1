"""Keep a split's tokenized examples on disk, under a hash of all that they were made from."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
from filelock import FileLock, Timeout

from looptrainer import compat
from looptrainer._utils import disk
from looptrainer._utils.logging import OnceLogger
from looptrainer.finetune._data.store import ExampleStore
from looptrainer.finetune._data.summary import Summary
from looptrainer.finetune._progress import POLL_SECONDS, ProgressChannel

_SUMMARY, _SECONDS_KEPT = "summary.json", 30 * 24 * 3600
Write = Callable[[Path], Summary]


def cache_folder() -> Path:
    """It is beside the cache of `datasets`, and follows the same environment variables."""
    return Path(datasets.config.HF_DATASETS_CACHE, "looptrainer")


@cache
def _code() -> list[Any]:
    """Any change to the code that reads rows makes the entries stale."""
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(disk.__file__).with_name("text.py")]
    sources = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    return [sources, *map(compat.installed, ("transformers", "tokenizers", "pillow"))]


def _stamp_of_pictures(store: ExampleStore, summary: Summary) -> str:
    """Pictures in files of their own are not a part of the key, as only reading the rows finds them."""
    stamp = hashlib.sha256()
    for path in chain(store.picture_paths(), summary.dropped_pictures):
        with suppress(OSError):
            found = os.stat(path)
            stamp.update(f"{path} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}".encode())
    return stamp.hexdigest()


class ExampleCache:
    """If it is not `enabled`, or its folder can't be written to, examples go to `scratch` and last for one job."""

    def __init__(self, enabled: bool, scratch: Path, channel: ProgressChannel, log_once: OnceLogger) -> None:
        self._scratch, self._channel, self._log_once = scratch, channel, log_once
        self._folder: Path | None = None
        if enabled:
            with suppress(OSError):
                cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the user's rows.
                self._folder = cache_folder() if os.access(cache_folder(), os.W_OK) else None

    def get(self, ingredients: Callable[[], Sequence[Any]], write: Write) -> tuple[ExampleStore, Summary]:
        """The examples that `write` puts into a folder. It is only called if they are not there yet."""
        if self._folder is None:
            summary = write(folder := Path(tempfile.mkdtemp(dir=self._scratch)))
            return ExampleStore(folder), summary
        key = json.dumps([_code(), *ingredients()], default=str, sort_keys=True)
        entry = self._folder / hashlib.sha256(key.encode()).hexdigest()[:32]
        with self._locked(entry):  # Of several processes, one prepares the rows and the others wait for it.
            if (found := self._read(entry)) is None:
                self._delete_unused(self._folder)
                found = self._fill(entry, write)
        return found

    @contextmanager
    def _locked(self, entry: Path) -> Iterator[None]:
        lock = FileLock(entry.with_suffix(".lock"))
        while not lock.is_locked:
            self._channel.check()
            with suppress(Timeout):
                lock.acquire(POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()

    def _read(self, entry: Path) -> tuple[ExampleStore, Summary] | None:
        try:
            saved, store = json.loads((entry / _SUMMARY).read_bytes()), ExampleStore(entry)
            summary = Summary(**saved["summary"])
            is_whole = all((entry / name).stat().st_size == size for name, size in saved["sizes"].items())
            if not is_whole or saved["pictures"] != _stamp_of_pictures(store, summary):
                return None
            os.utime(entry)
        except (OSError, ValueError, EOFError):
            return None
        for message, is_warning in summary.messages:
            (self._log_once.warn if is_warning else self._log_once.info)(message)
        return store, summary

    def _fill(self, entry: Path, write: Write) -> tuple[ExampleStore, Summary]:
        """The summary is written last, so an entry without one was cut off."""
        shutil.rmtree(entry, ignore_errors=True)
        entry.mkdir(exist_ok=True)
        try:
            summary, store = write(entry), ExampleStore(entry)
            disk.sync_tree(entry)
            sizes = {file.name: file.stat().st_size for file in entry.iterdir()}
            saved = {
                "summary": dataclasses.asdict(summary),
                "sizes": sizes,
                "pictures": _stamp_of_pictures(store, summary),
            }
            disk.write_atomically(entry / _SUMMARY, json.dumps(saved))
        except BaseException as error:
            shutil.rmtree(entry, ignore_errors=True)
            if disk.is_full(error):
                raise disk.full_disk_error(entry.parent, "Set HF_DATASETS_CACHE, or give --no-cache.") from error
            raise
        return store, summary

    def _delete_unused(self, folder: Path) -> None:
        for entry in folder.iterdir():
            with suppress(OSError):
                if entry.is_dir() and time.time() - entry.stat().st_mtime > _SECONDS_KEPT:
                    shutil.rmtree(entry)
                    entry.with_suffix(".lock").unlink()
