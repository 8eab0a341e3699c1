"""Checks whether a checkpoint can be used. Each check returns what is wrong, naming the file, or `None`."""

from __future__ import annotations

import zipfile
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from looptrainer._checkpoint import files, manifest
from looptrainer._checkpoint.files import INCOMPLETE_MARKER, MANIFEST, TRAINER_STATE
from looptrainer._utils import disk

_REWRITTEN_WITH_THE_WEIGHTS = ("config.json", "generation_config.json")


def fault(folder: Path) -> str | None:
    """Check for a resume. A file that a resume doesn't read may be missing, but no file may be damaged."""
    return _fault(folder, needed=lambda name: not files.is_optional(name), checked=lambda name: True)


def fault_in_needed_files(folder: Path) -> str | None:
    """Check only the files that a resume reads. This is the fallback when no checkpoint passes `fault`."""
    return _fault(folder, lambda name: not files.is_optional(name), lambda name: not files.is_optional(name))


def fault_in_weights(folder: Path) -> str | None:
    """Check only the files that loading the best model reads."""
    return _fault(folder, files.is_weights, lambda name: files.is_weights(name) or files.is_our_state(name))


def cut_off_file(folder: Path) -> str | None:
    """The name of a truncated file, if any. Older torch releases don't report a disk that fills in the last write."""
    names = (name for name in disk.files_in(folder) if files.is_training_state(name))
    by_torch = (name for name in names if name.endswith((".pt", ".pth", ".bin")))
    return next((name for name in by_torch if not _well_formed(folder / name)), None)


def _fault(folder: Path, needed: Callable[[str], bool], checked: Callable[[str], bool]) -> str | None:
    """The first problem: a file that is `needed` and missing, or one that is `checked` and damaged."""
    found = manifest.read(folder)
    if found is None:
        if checked(MANIFEST) and (folder / MANIFEST).exists() and not manifest.is_stale(folder):
            return f"{MANIFEST} is damaged"
        return (_missing_state(folder) if needed(TRAINER_STATE) else None) or _fault_in_form(folder, checked)
    if found.files is None:
        return f"its save never finished ({MANIFEST} lists no files)"
    listed = {name: entry for name, entry in found.files.items() if checked(name)}
    if _is_resharded(folder, found.files):
        replaced = [name for name in listed if files.is_model(name) and not _has_listed_model(folder, found.files)]
        listed = {name: listed[name] for name in listed if name not in (*replaced, *_REWRITTEN_WITH_THE_WEIGHTS)}
        if replaced and (problem := _fault_in_form(folder, files.is_model)):
            return problem
    if missing := next((name for name in listed if needed(name) and not (folder / name).is_file()), None):
        return f"{missing} is missing"
    for name, saved in listed.items():
        if (folder / name).is_file() and (now := found.measure(folder / name)) != saved:
            cause = "its contents have changed" if now[0] == saved[0] else f"{now[0]} bytes, not {saved[0]}"
            return f"{name} is damaged ({cause})"
    return None


def _is_resharded(folder: Path, listed: dict[str, list[int]]) -> bool:
    """Whether the user has saved the model into the folder again, in other files than we did."""
    return any(map(files.is_model, listed)) and any(
        files.is_model(path.name) and path.name not in listed for path in folder.iterdir()
    )


def _has_listed_model(folder: Path, listed: dict[str, list[int]]) -> bool:
    return all((folder / name).is_file() for name in listed if files.is_model(name))


def _missing_state(folder: Path) -> str | None:
    if (folder / INCOMPLETE_MARKER).exists():
        return f"its save never finished ({INCOMPLETE_MARKER} is there)"
    if not (folder / TRAINER_STATE).exists():
        return f"{TRAINER_STATE} is missing"
    has_optimizer = any(any(folder.glob(pattern)) for pattern in ("*optimizer*", "global_step*"))
    if (folder / "optimizer.pt").exists() and not (folder / "scheduler.pt").exists():
        return "scheduler.pt is missing (to start the optimizer and the schedule afresh, delete optimizer.pt too)"
    if (folder / "scheduler.pt").exists() and not has_optimizer:
        return "optimizer.pt is missing (to start the optimizer and the schedule afresh, delete scheduler.pt too)"
    return None


def _fault_in_form(folder: Path, checked: Callable[[str], bool]) -> str | None:
    """Check that the files parse and that no shard is missing, which is all that can be done without checksums."""
    names = [name for name in disk.files_in(folder) if checked(name) and (folder / name).is_file()]
    if damaged := next((name for name in names if not _well_formed(folder / name)), None):
        return f"{damaged} is damaged"
    entry = next((name for name in files.MODEL_FILES if name in names), None)
    if entry is not None and entry.endswith(".index.json"):
        shards = set(manifest.read_json(folder / entry).get("weight_map", {}).values())
        if lost := sorted(name for name in shards if not (folder / name).exists()):
            return f"{lost[0]} is missing"
    if entry is None and (shard := next(filter(files.is_model, names), None)):
        return f"the index of {shard} is missing"
    return None


def _well_formed(path: Path) -> bool:
    if path.name == TRAINER_STATE or path.name.endswith(".index.json"):
        return isinstance(manifest.read_json(path), dict)
    if path.suffix == ".safetensors":
        try:
            with safe_open(str(path), framework="pt"):
                return True
        except SafetensorError:
            return False
    if path.suffix in (".pt", ".pth", ".bin") and path.name != "user_content.pt":  # SageMaker leaves that one empty.
        with path.open("rb") as file:
            start = file.read(2)
        return bool(start) and (start != b"PK" or zipfile.is_zipfile(path))
    return True
