"""Score the best checkpoint again, where a resumed run has inherited a score that was a mean of batches' means."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from looptrainer import compat
from looptrainer._checkpoint import catalog
from looptrainer._checkpoint.best import best_metric_name
from looptrainer._loop.components import LoopComponents
from looptrainer._loop.triggers import Evaluate
from looptrainer._loss.side_effects import unrecorded
from looptrainer._utils.logging import logger
from looptrainer._utils.modules import evaluating

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def update_best_score(trainer: LoopTrainer, loop: LoopComponents, evaluate: Evaluate) -> None:
    """Before a resumed run's first evaluation. The other old scores are forgotten, as they had lost to this one."""
    tracker, state, name = trainer._loop_state.best_tracker, trainer.state, best_metric_name(trainer)
    owed = loop.resumed.progress and loop.resumed.progress["owed"].get("should_evaluate")
    if not tracker.is_outdated or (state.global_step >= state.max_steps and not owed):
        return
    tracker.is_outdated = False
    has_scores = tracker.scores or state.best_metric is not None
    if name is None or not has_scores or trainer.eval_dataset is None or not _may_have_moved(trainer, name):
        return
    best = loop.ranks.gather(tracker.best_loadable(trainer))[0]
    step, score = None if best is None else catalog.step_of(best), None
    if best is not None and step is not None:
        with evaluating(trainer.model), _weights_of(trainer, best, str(loop.run.checkpoint)), unnoticed(trainer, step):
            score = loop.ranks.gather(evaluate().get(name))[0]
        loop.log_once.info(f"{best} was scored again, to compare it with later checkpoints. Its {name} is {score}.")
    if score is not None and math.isnan(score):
        logger.warning(f"The {name} of {best} is NaN. That checkpoint is kept until a later one has a score.")
        score = None
    worst = -math.inf if trainer.args.greater_is_better else math.inf
    tracker.scores = {} if step is None else {step: worst if score is None else float(score)}
    state.best_metric = score
    if hasattr(state, "best_global_step"):
        state.best_global_step = None if score is None else step
    tracker.name_best(trainer)
    if compat.steps_on_metric(scheduler := getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)):
        scheduler.best = scheduler.mode_worse if score is None else score


def _may_have_moved(trainer: LoopTrainer, name: str) -> bool:
    """A result of `compute_metrics` is as it was, unless that is now given other rows or another order."""
    has_own_code = trainer._loop_overrides("compute_loss", "prediction_step", "loss_and_metrics", "extra_losses")
    if trainer.compute_metrics is None or name.endswith(("loss", "perplexity")) or has_own_code:
        return True
    return bool(trainer.args.world_size > 1 or compat.has_training_options(trainer.args))


@contextmanager
def _weights_of(trainer: LoopTrainer, checkpoint: str, resumed: str) -> Iterator[None]:
    def load(path: str) -> None:
        # This is the one way to load weights during a run that every back end and every library's trainer has.
        named, trainer.state.best_model_checkpoint = trainer.state.best_model_checkpoint, path
        trainer._load_best_model()
        trainer.state.best_model_checkpoint = named

    if catalog.step_of(checkpoint) == trainer.state.global_step:
        yield
        return
    load(checkpoint)
    try:
        yield
    finally:
        load(resumed)


@contextmanager
def unnoticed(trainer: LoopTrainer, step: int) -> Iterator[None]:
    """Evaluate as at `step`, without a log entry, an event or a row in the CSV file."""
    state, control, current = trainer.state, copy.copy(trainer.control), trainer.state.global_step
    state.global_step = step
    try:
        with (
            unrecorded(trainer),
            compat.callbacks_silenced(trainer),
            compat.counters_restored(trainer),
            trainer._loop_state.eval_csv.paused(),
        ):
            yield
    finally:
        state.global_step, trainer.control = current, control
