"""Random generators that the user's own code keeps, outside of the data."""

from __future__ import annotations

from typing import Any

from looptrainer import compat
from looptrainer._data.chance import Dice


def of(trainer: Any) -> Dice:
    """Those that are attributes of the trainer, of a callback or of one of the model's modules."""
    callbacks = {f"callback {type(each).__name__}": each for each in trainer.callback_handler.callbacks}
    modules = {f"model.{path}": module for path, module in compat.uncompiled(trainer.model).named_modules()}
    owners = {"trainer": trainer, **callbacks, **modules}
    return Dice({name.replace(":", "_"): owner for name, owner in owners.items() if "__dict__" in dir(type(owner))})
