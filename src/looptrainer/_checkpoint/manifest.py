"""The manifest, which says what a checkpoint holds and when it was saved."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from looptrainer._checkpoint import files
from looptrainer._checkpoint.files import MANIFEST, TRAINER_STATE
from looptrainer._utils import disk

FORMAT = 2
_KEYS_OF_FORMAT_1: dict[str, Any] = {
    "format": int,
    "order": int,
    "run": int,
    "earlier": dict,
    "files": dict | None,
    "ended": list | None,
}
_KEYS = {1: _KEYS_OF_FORMAT_1, 2: _KEYS_OF_FORMAT_1 | {"added": list}}
_MEBIBYTE = 2**20
_SAMPLED_BLOCK, _SAMPLED_BLOCKS = 2**16, 16


@dataclass(frozen=True)
class Manifest:
    """What `looptrainer_manifest.json` holds. The fields' names are its keys.

    Attributes:
        order: The save's sequence number in the run folder.
        run: The `order` of the run's first checkpoint there. A resumed run keeps it.
        earlier: The checkpoints without a manifest that were there already, each with the sampled checksum of its
            trainer state. Format 1 lists those with a manifest too.
        files: Each file's size and checksum. `None` until the save is complete.
        ended: The run's last step and the callbacks that stopped it, if no checkpoint is of that step.
        added: The files that the run's callbacks wrote. They are deleted with the checkpoint, but not checked.
    """

    order: int
    run: int
    earlier: dict[str, int | None]
    files: dict[str, list[int]] | None = None
    ended: list[Any] | None = None
    added: list[str] = field(default_factory=list)
    format: int = FORMAT

    def write(self, path: Path) -> None:
        fields = asdict(self)
        disk.write_atomically(path, json.dumps({key: fields[key] for key in _KEYS[self.format]}, indent=1) + "\n")

    def measure(self, path: Path) -> list[int]:
        """A file's size and checksum, as this manifest's format has them."""
        return sampled_checksum(path) if self.format == 1 else checksum(path)

    def listing(self, folder: Path) -> Manifest:
        """A copy of this manifest that lists the files in `folder`."""
        names = (name for name in disk.files_in(folder) if MANIFEST not in name and (folder / name).is_file())
        return replace(self, files={name: self.measure(folder / name) for name in names})


def checksum(path: Path) -> list[int]:
    """The size, and the CRC-32 of every byte. Reading and summing both let other threads run."""
    size = total = 0
    buffer = memoryview(bytearray(_MEBIBYTE))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            size, total = size + count, zlib.crc32(buffer[:count], total)
    return [size, total]


def sampled_checksum(path: Path) -> list[int]:
    """As `checksum` up to 1 MiB, and of evenly spread blocks above. It tells files apart, but may miss damage."""
    size, total = path.stat().st_size, 0
    if size <= _SAMPLED_BLOCK * _SAMPLED_BLOCKS:
        return checksum(path)
    with path.open("rb") as file:
        for index in range(_SAMPLED_BLOCKS):
            file.seek((size - _SAMPLED_BLOCK) * index // (_SAMPLED_BLOCKS - 1))
            total = zlib.crc32(file.read(_SAMPLED_BLOCK), total)
    return [size, total]


def read_json(path: Path) -> Any:
    """The file's contents, or `None` if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def _parse(folder: Path) -> Manifest | None:
    fields = read_json(folder / MANIFEST)
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        return None
    # This raises, because the checkpoint is sound and a resume must not fall back on an older one.
    if fields["format"] > FORMAT:
        raise ValueError(
            f"{folder / MANIFEST} has format {fields['format']}, and this looptrainer reads formats up to {FORMAT}. "
            "Upgrade looptrainer."
        )
    kinds = _KEYS.get(fields["format"], {})
    well_formed = fields.keys() == kinds.keys() and all(isinstance(fields[key], kinds[key]) for key in kinds)
    return Manifest(**fields) if well_formed else None


def read(folder: Path) -> Manifest | None:
    """The folder's manifest, or `None` if it is missing or damaged, or Trainer has saved over the checkpoint."""
    return None if is_stale(folder) else _parse(folder)


def is_stale(folder: Path) -> bool:
    """Whether Trainer has saved into the folder since we did, which leaves our own files out of date."""
    arguments, path = folder / "training_args.bin", folder / MANIFEST
    if not (arguments.exists() and path.exists() and arguments.stat().st_mtime > path.stat().st_mtime):
        return False
    found = _parse(folder)
    if found is None or found.files is None or not isinstance(read_json(folder / TRAINER_STATE), dict):
        return False
    return found.files.get(TRAINER_STATE) != found.measure(folder / TRAINER_STATE)


def stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """Each large file's size and time, by which `refresh` knows that it needn't be read again."""
    found = {name: (folder / name).lstat() for name in disk.files_in(folder)}
    return {name: (each.st_size, each.st_mtime_ns) for name, each in found.items() if each.st_size > _MEBIBYTE}


def refresh(folder: Path, before: Mapping[str, tuple[int, int]], not_ours: Collection[str]) -> None:
    """Accept what `on_save` callbacks have changed, deleted or added since `before` was taken by `stamps`.

    `not_ours` are the files that were taken over from an earlier checkpoint of the same step.
    """
    old = _parse(folder)
    if old is None or old.files is None:
        return
    present, now = set(disk.files_in(folder)) - {MANIFEST, *not_ours}, stamps(folder)
    model = {name for name in present if files.is_model(name)}
    listed = (old.files.keys() & present) | model  # A callback may have sharded the weights anew.
    untouched = {name for name in listed & old.files.keys() if name in now and now[name] == before.get(name)}
    measured = {name: old.files[name] if name in untouched else old.measure(folder / name) for name in sorted(listed)}
    if any(map(files.is_optimizer, listed)):
        # With only some of these files Trainer would silently reset the optimizer, so deleted ones stay listed.
        measured |= {
            name: entry for name, entry in old.files.items() if files.is_optimizer(name) and name not in listed
        }
    new = replace(old, files=measured, added=sorted(present - listed))
    if new != old:
        for name in listed - untouched:
            disk.sync(folder / name)
        new.write(folder / MANIFEST)
