"""What an attempt at training goes on from, as read from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from looptrainer import compat
from looptrainer._checkpoint import files, manifest, state_file
from looptrainer._data.position import DataPosition
from looptrainer._utils.rng import set_device_states

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_ADDED_IN_FORMAT_2: dict[str, Any] = {
    "optimizer": None,
    "requires_grad": {},
    "scaler": None,
    "process": None,
    "device_generators": [],
    "attached_generators": {},
    "unpad": None,
    "seeded_order": False,
    "whole_set_scores": False,
}


@dataclass
class ResumeState:
    """What an attempt at training goes on from: nothing, a checkpoint, or an attempt that ran out of memory.

    Attributes:
        progress: That section of looptrainer's state file.
        read_registered: Gives the registered state. That of the objects it is given the names of stays in main memory.
        ended: As in the manifest.
        in_memory: Puts back what Trainer's set-up makes anew, where there is no checkpoint to load it from.
        load_optimizer: Loads the state of an optimizer and a schedule that `init_state` has rebuilt.
    """

    step: int = 0
    progress: dict[str, Any] | None = None
    read_registered: Callable[[Collection[str]], dict[str, Any]] | None = None
    ended: list[Any] | None = None
    load_rng: Callable[[], None] | None = None
    in_memory: Callable[[], None] | None = None
    load_optimizer: Callable[[], None] | None = None

    @classmethod
    def read(cls, trainer: LoopTrainer, checkpoint: str | None, ended: list[Any] | None) -> ResumeState:
        if checkpoint is None:
            return cls()
        step = (manifest.read_json(Path(checkpoint, files.TRAINER_STATE)) or {}).get("global_step", 0)
        rank, device = trainer.args.process_index, trainer.args.device
        progress = state_file.read(checkpoint, "progress", rank, device)
        if progress is not None:
            progress = _ADDED_IN_FORMAT_2 | progress

        def read_registered(on_host: Collection[str]) -> dict[str, Any]:
            return state_file.read(checkpoint, "registered", rank, device, on_host) or {}

        def load_rng() -> None:
            trainer._load_rng_state(checkpoint)
            if progress is not None and progress["process"] == rank:  # A new process must not draw as the first does.
                set_device_states(device, progress["device_generators"])

        load_optimizer = partial(compat.load_optimizer, trainer, checkpoint)
        return cls(step, progress, read_registered, ended, load_rng, load_optimizer=load_optimizer)

    @property
    def is_resuming(self) -> bool:
        return self.load_rng is not None

    @property
    def is_after_oom(self) -> bool:
        return self.in_memory is not None

    def has(self, feature: str) -> bool:
        """Whether the run goes by a rule that Trainer's checkpoints, and those in format 1, were made without."""
        return not self.is_resuming or bool(self.progress and self.progress[feature])

    @property
    def rebuilt_optimizer(self) -> Any:
        """Its layout, if the saved run had an optimizer or a schedule that the set-up doesn't make."""
        return self.progress["optimizer"] if self.progress else None

    @property
    def position(self) -> DataPosition | None:
        return DataPosition.from_state_dict(self.progress["place"]) if self.progress else None
