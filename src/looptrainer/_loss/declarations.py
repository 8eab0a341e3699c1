"""The losses that need no trace, because the user or their trainer's library has said how they add up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from looptrainer import compat
from looptrainer._loss.counts import MICRO_BATCHES, ROWS
from looptrainer._loss.terms import Kind, Term

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

SCALED = Term(Kind.SCALED, is_declared=True)
WEIGHTED = Term(Kind.WEIGHTED, is_declared=True)
EQUAL_MEAN = Term(Kind.MEAN, MICRO_BATCHES, is_declared=True)
ROW_MEAN = Term(Kind.MEAN, ROWS, is_declared=True)


def trainers_own_scaling(trainer: LoopTrainer, has_count: bool) -> Term | None:
    """What `compute_loss` returns, where that is settled. Such a loss is run exactly as Trainer runs it."""
    declared = compat.declared_scaling(trainer)
    if declared is not None:
        return SCALED if declared else EQUAL_MEAN
    if compat.shards_sequences(trainer):  # A process has a part of each row, which can't be counted or tried alone.
        return SCALED if has_count else EQUAL_MEAN
    return ROW_MEAN if compat.library_averages_rows(trainer) else None


def is_models_loss(trainer: LoopTrainer) -> bool:
    """Whether the loss is what the model returns, so that it is computed in the same way in every window."""
    overridden = trainer._loop_overrides("training_step", "compute_loss", "_prepare_inputs")
    return not (overridden and compat.foreign_method(trainer, *overridden)) and not compat.has_loss_function(trainer)
