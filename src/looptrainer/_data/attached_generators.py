"""Finds the random generators that the user's code keeps outside the data pipeline, so that they can be saved."""

from __future__ import annotations

from typing import TYPE_CHECKING

from looptrainer._utils.models import uncompiled
from looptrainer._utils.rng_tracker import RNGTracker

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def of(trainer: LoopTrainer) -> RNGTracker:
    """Track the generators that are attributes of the trainer, of a callback or of one of the model's modules."""
    callbacks = {f"callback {type(each).__name__}": each for each in trainer.callback_handler.callbacks}
    modules = {f"model.{path}": module for path, module in uncompiled(trainer.model).named_modules()}
    owners = {"trainer": trainer, **callbacks, **modules}
    return RNGTracker(
        {name.replace(":", "_"): owner for name, owner in owners.items() if "__dict__" in dir(type(owner))}
    )
