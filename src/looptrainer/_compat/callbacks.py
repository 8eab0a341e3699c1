"""What the callbacks listen to, and the state that they keep."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, trainer_callback

_EXPORTABLE = getattr(trainer_callback, "ExportableState", ())  # from 4.41


def _hears(callback: Any, event: str) -> bool:
    method = getattr(callback, event, None)
    return getattr(method, "__func__", method) is not getattr(TrainerCallback, event, None)


def listens(trainer: Any, event: str) -> bool:
    return any(_hears(callback, event) for callback in trainer.callback_handler.callbacks)


def has_own_callbacks(trainer: Any) -> bool:
    """Whether any is the user's, and so may do anything to the model."""
    packages = (type(each).__module__.partition(".")[0] for each in trainer.callback_handler.callbacks)
    return any(package not in ("transformers", "trl", "looptrainer") for package in packages)


def fire_late_save(trainer: Any, state: Any) -> Any:
    """`on_save` for an earlier step. Unlike the handler's own method, it doesn't cancel a save that is due now."""
    return trainer.callback_handler.call_event("on_save", trainer.args, state, trainer.control)


def _attributes(callback: Any) -> dict[str, Any] | None:
    if isinstance(callback, _EXPORTABLE):
        attributes: dict[str, Any] = callback.state().get("attributes", {})
        return attributes
    if isinstance(callback, EarlyStoppingCallback):
        return {"early_stopping_patience_counter": callback.early_stopping_patience_counter}
    return None


def callback_states(trainer: Any) -> str:
    """As JSON, which is what stock asks of them. By class, in the callbacks' order."""
    states = defaultdict(list)
    for callback in trainer.callback_handler.callbacks:
        if (attributes := _attributes(callback)) is not None:
            states[type(callback).__name__].append(attributes)
    return json.dumps(states)


def restore_callbacks(trainer: Any, saved: str) -> None:
    """In place, so that the arguments that they were built with stand."""
    states = json.loads(saved)
    for callback in trainer.callback_handler.callbacks:
        if queue := states.get(type(callback).__name__):
            for name, value in queue.pop(0).items():
                setattr(callback, name, value)


def admit_new_callbacks(trainer: Any) -> None:
    """Stock's save fails on a stateful callback that the resumed state doesn't know."""
    if _EXPORTABLE:
        for callback in (*trainer.callback_handler.callbacks, trainer.control):
            if isinstance(callback, _EXPORTABLE):
                trainer.state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())


def early_stoppers(trainer: Any) -> list[list[Any]]:
    """The callbacks that can stop a run because of an evaluation, each with its patience if it has one."""
    found = []
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, EarlyStoppingCallback):
            if callback.early_stopping_patience_counter >= callback.early_stopping_patience:
                return [[type(callback).__name__, callback.early_stopping_patience]]
        elif _hears(callback, "on_evaluate") and not type(callback).__module__.startswith("transformers."):
            found.append([type(callback).__name__, None])
    return found


def would_stop_again(trainer: Any, stoppers: list[list[Any]]) -> bool:
    """Whether the callbacks that `early_stoppers` named are still there, with no more patience."""
    callbacks = trainer.callback_handler.callbacks
    patience = {type(each).__name__: getattr(each, "early_stopping_patience", None) for each in callbacks}
    return bool(stoppers) and all(name in patience and (old is None or patience[name] <= old) for name, old in stoppers)


def is_jit_handler(handler: Any) -> bool:
    """Whether this is the SIGTERM handler of `enable_jit_checkpoint`, from 5.0."""
    return getattr(handler, "__module__", None) == "transformers.trainer_jit_checkpoint"
