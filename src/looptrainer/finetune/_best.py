"""Keep the checkpoint with the lowest evaluation loss, and choose the weights that a job writes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from transformers import EarlyStoppingCallback, TrainerCallback

from looptrainer._checkpoint import catalog
from looptrainer._loop.rescoring import unnoticed

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

# In the log's history, a loss that was computed on other evaluation data than this job's goes by this name.
EARLIER_LOSS = "earlier_eval_loss"


class Choice(NamedTuple):
    """The weights that are written.

    Attributes:
        is_best: They were chosen by their evaluation loss, and are not merely the last.
        loss: That loss, if it is known for this job's evaluation data.
    """

    step: int
    is_best: bool = False
    loss: float | None = None


def set_scores_aside(trainer: LoopTrainer) -> None:
    """For a resumed run whose evaluation data has changed. Its best checkpoint is then scored again."""
    trainer._loop_state.best_tracker.is_outdated = True
    for entry in trainer.state.log_history:
        if "eval_loss" in entry:
            entry[EARLIER_LOSS] = entry.pop("eval_loss")


class SaveAtBest(TrainerCallback):
    """It acts on the log, as a callback that acts on evaluations would be taken for one that stops early."""

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loss, best = kwargs["logs"].get("eval_loss", math.nan), state.best_metric
        control.should_save |= state.global_step > 0 and loss < (math.inf if best is None else best)


class EarlyStopping(EarlyStoppingCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The base class wants arguments for evaluating and loading the best model, which a job does by itself."""

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        super().on_evaluate(args, state, control, metrics, **kwargs)  # type: ignore[no-untyped-call,unused-ignore]
        control.should_save |= control.should_training_stop  # Only a checkpoint shows that the run has ended.


def load_best(trainer: LoopTrainer, keeps_best: bool) -> Choice:
    """After training, on every process. Steps since the last evaluation are kept, unless that one was worse."""
    state, tracker = trainer.state, trainer._loop_state.best_tracker
    best = state.best_model_checkpoint and catalog.step_of(state.best_model_checkpoint)
    evaluated = [entry["step"] for entry in state.log_history if entry.keys() & {"eval_loss", EARLIER_LOSS}]
    is_best = bool(keeps_best and best and (best == state.global_step or best < max(evaluated, default=0)))
    step = int(best or 0) if is_best else state.global_step
    if step != state.global_step:
        trainer._load_best_model()
    if trainer.eval_dataset is None:
        return Choice(step, is_best)
    if not tracker.is_outdated:
        return Choice(step, is_best, tracker.scores.get(step))
    with unnoticed(trainer, step):  # A finished run has made no evaluation on its new data.
        return Choice(step, is_best, trainer.evaluate()["eval_loss"])
