"""Reads and writes the versioned JSON file that says which job or launch a run folder belongs to."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from looptrainer._checkpoint import manifest
from looptrainer._utils import disk
from looptrainer._utils.errors import UsageError


def read(path: Path, newest: int, kinds: Mapping[str, type]) -> dict[str, Any]:
    """Read a record whose format is at most `newest`. `kinds` gives the type of each key that it must have."""
    record = manifest.read_json(path)
    if isinstance(record, dict) and type(record.get("format")) is int:
        if record["format"] > newest:
            raise UsageError(
                f"{path.parent} is from a newer looptrainer (format {record['format']}). Upgrade to use it."
            )
        if all(isinstance(record.get(key), kind) for key, kind in kinds.items()):
            return record
    raise UsageError(f"{path} is damaged. Restore it, or give another output_dir.")


def write(path: Path, record: Mapping[str, Any]) -> None:
    disk.write_atomically(path, json.dumps(record, indent=2) + "\n")
