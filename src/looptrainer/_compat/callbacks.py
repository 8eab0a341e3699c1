"""Saves and restores callbacks' state, and covers other differences between releases in how callbacks work."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from transformers import EarlyStoppingCallback, trainer_callback

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_EXPORTABLE = getattr(trainer_callback, "ExportableState", ())  # It is there from 4.41.


def fire_late_save(trainer: LoopTrainer, state: Any) -> Any:
    """Fire `on_save` for an earlier step. Unlike the handler's method, this doesn't cancel a save that is due now."""
    return trainer.callback_handler.call_event("on_save", trainer.args, state, trainer.control)


def _attributes(callback: Any) -> dict[str, Any] | None:
    if isinstance(callback, _EXPORTABLE):
        attributes: dict[str, Any] = callback.state().get("attributes", {})
        return attributes
    if isinstance(callback, EarlyStoppingCallback):
        return {"early_stopping_patience_counter": callback.early_stopping_patience_counter}
    return None


def callback_states(trainer: LoopTrainer) -> str:
    """The callbacks' states by class name, in order. They are JSON, which is what Trainer requires of them."""
    states = defaultdict(list)
    for callback in trainer.callback_handler.callbacks:
        if (attributes := _attributes(callback)) is not None:
            states[type(callback).__name__].append(attributes)
    return json.dumps(states)


def restore_callbacks(trainer: LoopTrainer, saved: str) -> None:
    """Restore the states in place, so that the callbacks keep the arguments that they were built with."""
    states = json.loads(saved)
    for callback in trainer.callback_handler.callbacks:
        if queue := states.get(type(callback).__name__):
            for name, value in queue.pop(0).items():
                setattr(callback, name, value)


def admit_new_callbacks(trainer: LoopTrainer) -> None:
    """Add stateful callbacks that the resumed state doesn't know, on which Trainer's save would fail."""
    if _EXPORTABLE:
        known: Any = trainer.state.stateful_callbacks
        for callback in (*trainer.callback_handler.callbacks, trainer.control):
            if isinstance(callback, _EXPORTABLE):
                known.setdefault(type(callback).__name__, callback.state())


def is_jit_handler(handler: Any) -> bool:
    """Whether this is the SIGTERM handler of `enable_jit_checkpoint`, from 5.0."""
    return getattr(handler, "__module__", None) == "transformers.trainer_jit_checkpoint"
