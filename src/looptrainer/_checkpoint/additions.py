"""looptrainer's state file in a checkpoint: the run's progress, registered state, frozen weights' digests."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from looptrainer import compat
from looptrainer._checkpoint import codec, manifest
from looptrainer._checkpoint.frozen import Frozen
from looptrainer._checkpoint.registry import Registry
from looptrainer._shadow import shadow


def state_path(folder: str | Path, rank: int) -> Path:
    return Path(folder, f"looptrainer_state{f'_{rank}' if rank else ''}.safetensors")


class Additions:
    """Reads and writes that file.

    Attributes:
        trainable_only: Frozen weights are left out of checkpoints.
    """

    def __init__(self) -> None:
        self.registry = Registry()
        self.frozen = Frozen()
        self.trainable_only = False

    def read(self, trainer: Any, checkpoint: str | None, section: str) -> Any:
        """From this process's file; a process that the saving run didn't have takes the main one's."""
        if checkpoint is None or manifest.is_stale(Path(checkpoint)):
            return None
        paths = [state_path(checkpoint, trainer.args.process_index), state_path(checkpoint, 0)]
        return next((codec.read(path, section, trainer.args.device) for path in paths if path.exists()), None)

    def write(self, trainer: Any, folder: Path, progress: dict[str, Any] | None) -> None:
        frozen = self.trainable_only and self.frozen.digests
        sections = {"progress": progress, "registered": self.registry.state(), "frozen": frozen}
        if filled := {name: value for name, value in sections.items() if value}:
            codec.write(state_path(folder, trainer.args.process_index), filled)

    def check_frozen(self, trainer: Any, checkpoint: str) -> None:
        """Refuse to load trained weights onto other frozen ones than they were trained with."""
        self.frozen.check(compat.uncompiled(trainer.model), self.read(trainer, checkpoint, "frozen") or {}, checkpoint)

    @contextmanager
    def frozen_left_out(self, trainer: Any) -> Iterator[None]:
        """Around the writing of a checkpoint."""
        if not self.trainable_only:
            yield
            return
        save, trained = trainer._save, self.frozen.select(compat.uncompiled(trainer.model))

        def save_trained(output_dir: str | None = None, state_dict: Any = None) -> None:
            in_checkpoint = output_dir is not None and "checkpoint-" in Path(output_dir).name
            save(output_dir, state_dict=trained if in_checkpoint else state_dict)

        with shadow(trainer, "_save", save_trained):
            yield
