"""looptrainer's own file in a checkpoint. Each process has one, with the sections that docs/formats.md lists."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from looptrainer._checkpoint import manifest
from looptrainer._utils import codec


def path_of(folder: str | Path, rank: int) -> Path:
    return Path(folder, f"looptrainer_state_{rank}.safetensors" if rank else "looptrainer_state.safetensors")


def read(
    checkpoint: str | Path, section: str, rank: int, device: torch.device | None = None, on_host: Collection[str] = ()
) -> Any:
    """Read a section of this process's file. A process that the saving run didn't have reads the main one's."""
    if manifest.is_stale(Path(checkpoint)):
        return None
    paths = [path_of(checkpoint, rank), path_of(checkpoint, 0)]
    path = next((path for path in paths if path.exists()), None)
    return None if path is None else codec.read(path, section, device or torch.device("cpu"), on_host)


def write(folder: Path, rank: int, sections: Mapping[str, Any]) -> None:
    if filled := {name: value for name, value in sections.items() if value}:
        codec.write(path_of(folder, rank), filled)
