"""looptrainer's own file in a checkpoint: registered state, the position in the data, frozen weights' digests."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from looptrainer import compat
from looptrainer._checkpoint import codec
from looptrainer._checkpoint.frozen import Frozen
from looptrainer._checkpoint.registry import Registry
from looptrainer._shadow import shadow

_CHECKPOINT = re.compile(r"(tmp-)?checkpoint-\d+")


def _path(folder: str, rank: int) -> Path:
    return Path(folder, f"looptrainer_state{f'_{rank}' if rank else ''}.safetensors")


class Additions:
    """A run that has nothing to add writes no file, so its checkpoints are exactly stock's."""

    def __init__(self) -> None:
        self.registry = Registry()
        self.frozen = Frozen()

    def read(self, trainer: Any, checkpoint: str | None, section: str) -> Any:
        """From this process's file; a process that the saving run didn't have takes the main one's."""
        args = trainer.args
        paths = [] if checkpoint is None else [_path(checkpoint, args.process_index), _path(checkpoint, 0)]
        return next((codec.read(path, section, args.device) for path in paths if path.exists()), None)

    def check_frozen(self, trainer: Any, checkpoint: str) -> None:
        """Refuse to load trained weights onto other frozen ones than they were trained with."""
        self.frozen.check(compat.uncompiled(trainer.model), self.read(trainer, checkpoint, "frozen") or {}, checkpoint)

    @contextmanager
    def saved(
        self, trainer: Any, position: Callable[[], dict[str, int] | None], trainable_only: bool
    ) -> Iterator[None]:
        """Add to every checkpoint written in this block.

        Hooked to `save_model`, which every release and nearly every subclass calls on all processes with
        the folder being filled, before that folder is pushed, renamed or rotated.
        """
        save_model, save = trainer.save_model, trainer._save

        def save_with_additions(*args: Any, **kwargs: Any) -> Any:
            folder = args[0] if args else kwargs.get("output_dir")
            if not (kwargs.get("_internal_call") and folder and _CHECKPOINT.fullmatch(Path(folder).name)):
                return save_model(*args, **kwargs)
            trained = self.frozen.select(compat.uncompiled(trainer.model)) if trainable_only else None

            def save_trained(output_dir: str | None = None, state_dict: Any = None) -> None:
                save(output_dir, state_dict=trained)

            with shadow(trainer, "_save", save_trained) if trainable_only else nullcontext():
                result = save_model(*args, **kwargs)
            frozen = trainable_only and self.frozen.digests
            self._write(
                _path(folder, trainer.args.process_index),
                {"registered": self.registry.state(), "position": position(), "frozen": frozen},
            )
            return result

        with shadow(trainer, "save_model", save_with_additions):
            yield

    def _write(self, path: Path, sections: dict[str, Any]) -> None:
        if filled := {name: value for name, value in sections.items() if value}:
            codec.write(path, filled)
        else:
            path.unlink(missing_ok=True)  # an earlier run's, in a folder that is being reused
