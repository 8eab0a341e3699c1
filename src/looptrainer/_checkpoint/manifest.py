"""The manifest, which says what a checkpoint holds and when it was saved, and the test of a checkpoint against it."""

from __future__ import annotations

import json
import zipfile
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from looptrainer._checkpoint import disk

NAME = "looptrainer_manifest.json"
STATE = "trainer_state.json"
STOCK_MARKER = "checkpoint-is-incomplete.txt"  # of enable_jit_checkpoint
FORMAT = 1
_BLOCK, _BLOCKS = 2**16, 16


@dataclass(frozen=True)
class Manifest:
    """What `looptrainer_manifest.json` holds.

    Attributes:
        order: Counts the saves into the run folder.
        run: The `order` of the run's first checkpoint there. A resumed run keeps it.
        earlier: The checkpoints that were there already, each with the checksum of its trainer state.
        files: Each file's size and checksum. `None` until the save is complete.
        ended: The run's last step and the callbacks that stopped it, if no checkpoint is of that step.
    """

    order: int
    run: int
    earlier: dict[str, int | None]
    files: dict[str, list[int]] | None = None
    ended: list[Any] | None = None

    def write(self, path: Path) -> None:
        disk.write_whole(path, json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n")

    def listing(self, folder: Path) -> Manifest:
        paths = sorted(path for path in folder.rglob("*") if path.is_file() and NAME not in path.name)
        return replace(self, files={path.relative_to(folder).as_posix(): measure(path) for path in paths})


def measure(path: Path) -> list[int]:
    """The size, and a CRC-32: of a large file, of evenly spread blocks, so that a check takes no time."""
    size, checksum = path.stat().st_size, 0
    with path.open("rb") as file:
        if size <= _BLOCK * _BLOCKS:
            return [size, zlib.crc32(file.read())]
        for index in range(_BLOCKS):
            file.seek((size - _BLOCK) * index // (_BLOCKS - 1))
            checksum = zlib.crc32(file.read(_BLOCK), checksum)
    return [size, checksum]


def read_json(path: Path) -> Any:
    """`None` if the file is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def read(folder: Path) -> Manifest | None:
    """`None` if there is none, it is damaged, or stock has written another checkpoint over its files."""
    fields = read_json(folder / NAME)
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        return None
    if (version := fields.pop("format")) != FORMAT:
        raise ValueError(  # no fault of the checkpoint's, so no reason to go back to an older one
            f"{folder / NAME} has format {version}, and this looptrainer reads format {FORMAT}. Upgrade looptrainer."
        )
    shapes: dict[str, Any] = {"order": int, "run": int, "earlier": dict, "files": dict | None, "ended": list | None}
    if fields.keys() != shapes.keys() or not all(isinstance(fields[key], shapes[key]) for key in shapes):
        return None
    return None if is_stale(folder) else Manifest(**fields)


def is_stale(folder: Path) -> bool:
    """Whether stock has saved into the folder since we did, which leaves our two files out of date."""
    arguments, manifest = folder / "training_args.bin", folder / NAME
    if not (arguments.exists() and manifest.exists() and arguments.stat().st_mtime > manifest.stat().st_mtime):
        return False
    fields = read_json(manifest)
    files = fields.get("files") if isinstance(fields, dict) else None
    if not isinstance(files, dict) or not isinstance(read_json(folder / STATE), dict):
        return False
    return files.get(STATE) != measure(folder / STATE)


def refresh(folder: Path) -> None:
    """Accept what callbacks have changed or deleted. New files stay unlisted: other processes may be writing them."""
    fields = read_json(folder / NAME)
    if fields and fields.pop("format") == FORMAT and fields["files"]:
        files = {name: measure(folder / name) for name in fields["files"] if (folder / name).is_file()}
        if files != fields["files"]:
            disk.sync_tree(folder)
            Manifest(**{**fields, "files": files}).write(folder / NAME)


def fault(folder: Path) -> str | None:
    """What is wrong with a checkpoint, naming the file."""
    manifest = read(folder)
    if manifest is None:
        damaged = (folder / NAME).exists() and not is_stale(folder)
        return f"{NAME} is damaged" if damaged else _fault_in_form(folder)
    if manifest.files is None:
        return f"its save never finished ({NAME} lists no files)"
    for name, saved in manifest.files.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        found = measure(folder / name)
        if found != saved:
            cause = "its contents have changed" if found[0] == saved[0] else f"{found[0]} bytes, not {saved[0]}"
            return f"{name} is damaged ({cause})"
    return None


def _fault_in_form(folder: Path) -> str | None:
    """With no manifest, only what the files say of themselves can be checked."""
    if (folder / STOCK_MARKER).exists():
        return f"its save never finished ({STOCK_MARKER} is there)"
    if not (folder / STATE).exists():
        return f"{STATE} is missing"
    optimizer = any(any(folder.glob(pattern)) for pattern in ("*optimizer*", "global_step*"))
    if (folder / "optimizer.pt").exists() and not (folder / "scheduler.pt").exists():
        return "scheduler.pt is missing (to start the optimizer and the schedule afresh, delete optimizer.pt too)"
    if (folder / "scheduler.pt").exists() and not optimizer:
        return "optimizer.pt is missing (to start the optimizer and the schedule afresh, delete scheduler.pt too)"
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not _well_formed(path):
            return f"{path.relative_to(folder)} is damaged"
        if path.name.endswith(".index.json"):
            shards = set(read_json(path).get("weight_map", {}).values())
            if lost := sorted(name for name in shards if not path.with_name(name).exists()):
                return f"{lost[0]} is missing"
    return None


def _well_formed(path: Path) -> bool:
    if path.name == STATE or path.name.endswith(".index.json"):
        return isinstance(read_json(path), dict)
    if path.suffix == ".safetensors":
        try:
            with safe_open(str(path), framework="pt"):
                return True
        except SafetensorError:
            return False
    if path.suffix in (".pt", ".pth", ".bin") and path.name != "user_content.pt":  # which SageMaker leaves empty
        with path.open("rb") as file:
            start = file.read(2)
        return bool(start) and (start != b"PK" or zipfile.is_zipfile(path))
    return True
