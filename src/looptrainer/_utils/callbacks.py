"""What a trainer's callbacks listen to, and which of them stop a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from transformers import EarlyStoppingCallback, TrainerCallback

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def _implements(callback: Any, event: str) -> bool:
    method = getattr(callback, event, None)
    return getattr(method, "__func__", method) is not getattr(TrainerCallback, event, None)


def listens(trainer: LoopTrainer, event: str) -> bool:
    """Whether any callback implements `event`."""
    return any(_implements(callback, event) for callback in trainer.callback_handler.callbacks)


def has_user_callbacks(trainer: LoopTrainer) -> bool:
    """Whether any callback is the user's, and so may do anything to the model."""
    packages = (type(each).__module__.partition(".")[0] for each in trainer.callback_handler.callbacks)
    return any(package not in ("transformers", "trl", "looptrainer") for package in packages)


def early_stoppers(trainer: LoopTrainer) -> list[list[Any]]:
    """The callbacks that can stop a run because of an evaluation, each with its patience if it has one."""
    found = []
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, EarlyStoppingCallback):
            if callback.early_stopping_patience_counter >= callback.early_stopping_patience:
                return [[type(callback).__name__, callback.early_stopping_patience]]
        elif _implements(callback, "on_evaluate") and not type(callback).__module__.startswith("transformers."):
            found.append([type(callback).__name__, None])
    return found


def would_stop_again(trainer: LoopTrainer, stoppers: list[list[Any]]) -> bool:
    """Whether the callbacks that `early_stoppers` named are still there, with no more patience."""
    callbacks = trainer.callback_handler.callbacks
    patience = {type(each).__name__: getattr(each, "early_stopping_patience", None) for each in callbacks}
    return bool(stoppers) and all(name in patience and (old is None or patience[name] <= old) for name, old in stoppers)
