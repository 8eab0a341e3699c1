"""Refuse, before any work, the options and overrides that can't be honoured in this set-up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from transformers.trainer_utils import HubStrategy

from looptrainer import compat
from looptrainer._loop.subclass_checks import CALLS, PHASES
from looptrainer._loss.hooks import HOOKS

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_IN_THE_STEP = ("compute_gradients", "clip_gradients", "optimizer_step", "zero_gradients")


def check_options(trainer: LoopTrainer) -> None:
    options, args = trainer.loop_options, trainer.args
    if options.eval_on_start and trainer.eval_dataset is None:
        raise ValueError("LoopOptions.eval_on_start needs an eval_dataset.")
    for name in ("save_trainable_only", "background_save", "split_on_oom"):
        if getattr(options, name) and compat.has_sharding_back_end(trainer):
            raise ValueError(f"LoopOptions.{name} can't be used with FSDP or DeepSpeed. Leave it off.")
    if options.split_on_oom and args.world_size > 1:
        raise ValueError("LoopOptions.split_on_oom works on one process only: the others would wait. Leave it off.")
    if options.save_trainable_only and args.push_to_hub and args.hub_strategy != HubStrategy.END:
        raise ValueError("LoopOptions.save_trainable_only would push incomplete models. Set hub_strategy='end'.")
    trainer._loop_state.eval_csv.check(trainer)


def check_overrides(trainer: LoopTrainer) -> None:
    """Before the set-up, and again after `init_state`, which may assign a phase or a hook."""
    for name in (*PHASES, *CALLS):
        if not callable(getattr(trainer, name)):
            raise TypeError(
                f"{type(trainer).__name__} has an attribute {name}, which hides a part of the loop. Rename it."
            )
    if compat.engine_updates(trainer):
        cause = "DeepSpeed, which keeps the gradients to itself and clips and updates inside the backward pass"
        _refuse(trainer, _IN_THE_STEP, cause)
    if compat.shards_sequences(trainer):
        cause = "context or sequence parallelism, where a process holds only a part of each row"
        _refuse(trainer, ("compute_gradients", *HOOKS), cause)


def _refuse(trainer: LoopTrainer, names: tuple[str, ...], cause: str) -> None:
    if found := trainer._loop_overrides(*names):
        raise ValueError(
            f"{type(trainer).__name__} overrides {' and '.join(found)}, which can't work with {cause}. "
            "Use DDP or FSDP, or drop the override."
        )
