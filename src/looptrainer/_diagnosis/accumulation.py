"""Check that two micro-batches give the gradient of the same rows in one batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from looptrainer import compat
from looptrainer._diagnosis.gradient import Gradient, rounding
from looptrainer._diagnosis.pieces import Division, with_other_inputs
from looptrainer._diagnosis.report import NotChecked, Outcome
from looptrainer._step.oom_splitting import rows_in
from looptrainer._unpad.architectures import rows_depend_on_each_other

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_MAKE_GRADIENTS = "run_step", "compute_gradients", "training_step", "get_batch_samples"
_LOSSES = "compute_loss", "loss_and_metrics", "extra_losses"


def _mixes_rows(division: Division, whole: Gradient, measure: Callable[..., Gradient]) -> bool:
    """If a loss is a sum over rows, then what other inputs in some rows add to it doesn't depend on the other rows."""
    if rows_in(division.whole) != division.rows:
        return False
    first, second, both = (
        measure([with_other_inputs(division, *changed)]).loss
        for changed in ((True, False), (False, True), (True, True))
    )
    effects = abs(first - whole.loss) + abs(second - whole.loss)
    return abs(both - first - second + whole.loss) > 0.01 * effects + 4 * torch.finfo().eps * abs(whole.loss)


def _problem(trainer: LoopTrainer, ratio: float) -> str:
    if ratio > 1.8:
        cause = (
            f"It is {ratio:.2f} times as large, as when the micro-batches' losses are added up, or one stands for all."
        )
    elif 0.45 < ratio < 0.55:
        cause = f"It is {ratio:.2f} times as large, so a loss is divided by the accumulation steps twice."
    else:
        cause = "The micro-batches don't count by their rows or labels, or one's gradient is changed or lost."
    if trainer.loop_options.loss_reduction is not None or compat.declared_scaling(trainer) is not None:
        fix = "Check loss_reduction and loss_is_scaled_for_ga against the loss, or drop them and the loop finds out."
    elif own := trainer._loop_overrides(*_MAKE_GRADIENTS):
        fix = (
            f"In {' and '.join(own)}, give each micro-batch's own mean to self.backward(loss), undivided. Change "
            "gradients once per window: in clip_gradients, or after super().compute_gradients()."
        )
    else:
        fix = (
            f"Have {' and '.join(trainer._loop_overrides(*_LOSSES)) or 'the model'} return the batch's own mean, "
            "undivided. If that calls declare_reduction, check that it names what the term is a mean over."
        )
    return f"The accumulated gradient is not that of one batch. {cause} {fix}"


def check_accumulation(
    trainer: LoopTrainer, division: Division, accumulated: Gradient, measure: Callable[..., Gradient]
) -> Outcome:
    """`measure(batches, seed=0)` runs a trial. `accumulated` is its result for the pieces."""
    whole = measure([division.whole])
    error = accumulated.error(whole)
    summary = f"Two micro-batches differ from one batch of the same {division.rows} rows by {error:.0e}."
    if error <= rounding(trainer):
        return Outcome(summary)
    if reason := rows_depend_on_each_other(trainer.model):
        raise NotChecked(f"Two micro-batches can't equal one batch, as {reason}.")
    if measure([division.whole], seed=1).error(whole) > max(rounding(trainer), error / 4):
        raise NotChecked("The step draws random numbers other than dropout's, so no two gradients are alike.")
    if _mixes_rows(division, whole, measure):
        raise NotChecked(
            "The loss compares a batch's rows with each other, so two micro-batches can't equal one batch."
        )
    return Outcome(summary, [_problem(trainer, accumulated.norm / whole.norm)])
