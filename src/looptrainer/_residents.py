"""What a trainer keeps from one run to the next."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from transformers.trainer_utils import HubStrategy

from looptrainer import compat
from looptrainer._checkpoint.baseline import Baseline
from looptrainer._checkpoint.lineage import Lineage
from looptrainer._checkpoint.lock import FolderLocks
from looptrainer._checkpoint.registry import Registry
from looptrainer._evaluation.history import History
from looptrainer._metrics import Metrics
from looptrainer._objective import HOOKS
from looptrainer._progress import Origin
from looptrainer._subclasses import PHASES

_IN_THE_STEP = ("compute_gradients", "clip_gradients", "optimizer_step", "zero_gradients")


@dataclass
class Residents:
    """The collaborators that outlive a run, as `evaluate()` and `register_state()` need no run.

    Outside of `train()` none of them holds the trainer, so dropping it frees its memory as soon as on stock.

    Attributes:
        ended: From the checkpoint that `train()` has chosen.
        carried: What an attempt that ran out of memory leaves to the next.
        reached: Inside `train()`, whether it has got to our loop.
        crew_class: A session's, while it has `prepare` called.
    """

    metrics: Metrics = field(default_factory=Metrics)
    registry: Registry = field(default_factory=Registry)
    locks: FolderLocks = field(default_factory=FolderLocks)
    history: History = field(default_factory=History)
    lineage: Lineage = field(default_factory=Lineage)
    evaluating: bool = False
    ended: list[Any] | None = None
    carried: Origin | None = None
    reached: bool | None = None
    crew_class: type | None = None

    def note_reached(self) -> None:
        if self.reached is not None:
            self.reached = True


def take_baseline(trainer: Any, own: list[str]) -> Baseline:
    """Before a checkpoint is loaded, and before the first update. `own` are the overridden phases."""
    baseline = Baseline.take(trainer)
    if trainer.args.load_best_model_at_end:
        may_move = any(name in PHASES for name in own) or compat.has_own_callbacks(trainer)
        local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", trainer.args.world_size))
        baseline.keep_originals(compat.uncompiled(trainer.model), may_move, local_processes)
    return baseline


def check_options(trainer: Any, residents: Residents, own: list[str]) -> None:
    """Refuse, before any work, options and overrides (`own`) that can't be honoured."""
    options, args = trainer.loop_options, trainer.args
    if options.eval_on_start and trainer.eval_dataset is None:
        raise ValueError("LoopOptions.eval_on_start needs an eval_dataset.")
    for name in ("save_trainable_only", "background_save", "split_on_oom"):
        if getattr(options, name) and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            raise ValueError(f"LoopOptions.{name} can't be used with FSDP or DeepSpeed. Leave it off.")
    if options.split_on_oom and args.world_size > 1:
        raise ValueError("LoopOptions.split_on_oom works on one process only: the others would wait. Leave it off.")
    if options.save_trainable_only and args.push_to_hub and args.hub_strategy != HubStrategy.END:
        raise ValueError("LoopOptions.save_trainable_only would push incomplete models. Set hub_strategy='end'.")
    if trainer.is_deepspeed_enabled:
        cause = "DeepSpeed, which keeps the gradients to itself and clips and updates inside the backward pass"
        _refuse(trainer, own, _IN_THE_STEP, cause)
    if compat.shards_sequences(trainer):
        cause = "context or sequence parallelism, where a process holds only a part of each row"
        _refuse(trainer, own, ("compute_gradients", *HOOKS), cause)
    residents.history.check(trainer)


def _refuse(trainer: Any, own: list[str], names: tuple[str, ...], cause: str) -> None:
    if found := [name for name in names if name in own]:
        raise ValueError(
            f"{type(trainer).__name__} overrides {' and '.join(found)}, which can't work with {cause}. "
            "Use DDP or FSDP, or drop the override."
        )
