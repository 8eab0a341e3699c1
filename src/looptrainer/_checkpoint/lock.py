"""One run at a time in a folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from looptrainer._checkpoint.folder import RunFolder
from looptrainer._refusal import Refusal


def locked(path: Path) -> Any:
    """Held until the returned context is left. A save that was cut off is put right first."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        held = FileLock(path / ".lock").acquire(timeout=0)
    except Timeout:
        raise Refusal(f"Another run is using {path}. Wait for it, or give another output_dir.") from None
    except OSError as error:
        raise Refusal(f"{path} can't be written to ({error.strerror}). Give another output_dir.") from None
    RunFolder(path).recover()
    return held
