"""The end of a run: totals, the best model and hooks."""

from __future__ import annotations

import math
from importlib import import_module
from typing import TYPE_CHECKING

from transformers.trainer_utils import TrainOutput, speed_metrics

from looptrainer._compat.features import FEATURES
from looptrainer._compat.trainer_setup import TrainerSetup

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def conclude(
    trainer: LoopTrainer, setup: TrainerSetup, start_time: float, steps: int | None, more: dict[str, float]
) -> TrainOutput:
    """Log the run's totals, `more` among them, and load the best model, in this release's order.

    `steps` is the number of updates that the summed loss belongs to, if that differs from Trainer's count.
    """
    if not FEATURES.no_past_index:
        vars(trainer).pop("_past", None)
    if not FEATURES.phased_loop:
        _load_best_model(trainer)
        trainer.is_in_train = False
    output = _totals(trainer, setup, start_time, steps)
    output.metrics.update(more)

    def train() -> None:  # The tracker takes the stage from the name of its caller.
        trainer._memory_tracker.stop_and_update_metrics(output.metrics)

    train()
    trainer.log(output.metrics)
    if FEATURES.phased_loop:
        _load_best_model(trainer)
    return output


def _load_best_model(trainer: LoopTrainer) -> None:
    if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint is not None:
        if not FEATURES.best_model_needs_no_barrier:
            trainer.accelerator.wait_for_everyone()  # The main process may still be writing it.
        trainer._load_best_model()


def _totals(trainer: LoopTrainer, setup: TrainerSetup, start_time: float, counted: int | None) -> TrainOutput:
    state = trainer.state
    if FEATURES.totals_exclude_resumed_steps:
        steps = timed_steps = state.global_step - setup.first_step
        samples = setup.samples * steps / max(state.max_steps, 1)
    else:
        steps, timed_steps, samples = state.global_step, state.max_steps, setup.samples
    tokens = {} if setup.tokens is None else {"num_tokens": setup.tokens}
    metrics = speed_metrics("train", start_time, num_samples=samples, num_steps=timed_steps, **tokens)
    trainer._total_loss_scalar += trainer._tr_loss.item()
    if counted is None:
        loss = trainer._total_loss_scalar / (steps or 0.001)  # Trainer divides by this in a run with no update.
    else:
        loss = trainer._total_loss_scalar / counted if counted else math.nan
    trainer.store_flos()
    return TrainOutput(state.global_step, loss, {**metrics, "total_flos": state.total_flos, "train_loss": loss})


def finish_push(trainer: LoopTrainer) -> None:
    """Wait for an upload to the Hub. Every supported release has the method; it is private, so it may go."""
    if wait := getattr(trainer, "_finish_current_push", None):
        wait()


def remove_neftune(trainer: LoopTrainer) -> None:
    """Take the noise off the embeddings, if it is still on."""
    handle = getattr(trainer, "neftune_hook_handle", None) if FEATURES.neftune else None
    if handle is None or handle.id not in (handle.hooks_dict_ref() or ()):
        return
    if FEATURES.neftune_functions:
        import_module("transformers.integrations.neftune").deactivate_neftune(
            trainer.model, handle, trainer.accelerator
        )
    else:
        trainer._deactivate_neftune(trainer.model)  # type: ignore[attr-defined]
