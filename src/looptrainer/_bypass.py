"""Trainers that can't run our loop, or that never get to it. None of that happens in silence."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from transformers import Trainer

from looptrainer._shadow import shadow
from looptrainer._subclasses import LOSS_HOOKS, PHASES, overridden

_WAYS_IN = ("train", "_inner_training_loop")


def report(trainer: Any, base: type, problem: str) -> None:
    """Warn; or raise, if the trainer relies on anything that only the loop of `base` (LoopTrainer) runs."""
    skipped = overridden(trainer, base, *PHASES, *LOSS_HOOKS)
    skipped += ["loop_options"] * (trainer.loop_options != vars(base)["loop_options"])
    skipped += ["registered state"] * bool(trainer._loop_residents.registry.objects)
    message = f"{type(trainer).__name__} {problem}"
    if skipped:
        raise RuntimeError(f"{message}. That would skip its own {', '.join(skipped)}: drop one or the other.")
    warnings.warn(f"{message}.", stacklevel=3)


def watch_train(cls: Any, base: type) -> None:
    """Put `entering` around the `train` of a subclass being defined, as that may never call ours."""
    inner = inspect.getattr_static(cls, "train")
    if inner is vars(base)["train"] or not inspect.isfunction(inner) or "_loop_watched" in vars(inner):
        return
    own = "train" in vars(cls)

    @functools.wraps(inner)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        with entering(self, base):
            return inner(self, *args, **kwargs) if own else super(cls, self).train(*args, **kwargs)

    vars(train)["_loop_watched"] = own
    cls.train = train


@contextmanager
def entering(trainer: Any, base: type) -> Iterator[None]:
    """Around the outermost `train`. Reports as early as it can be known that the loop is not reached."""
    residents = trainer._loop_residents
    if residents.reached is not None:
        yield
        return
    on_train_begin, first_step = trainer.callback_handler.on_train_begin, trainer.state.global_step

    def check(how: str) -> None:
        if not residents.reached:
            residents.reached = True
            report(trainer, base, f"runs a loop of its own, without looptrainer's phases and guarantees: {how}")

    def begin(*args: Any, **kwargs: Any) -> Any:
        check("it began to train without calling super().train() or super()._inner_training_loop()")
        return on_train_begin(*args, **kwargs)

    residents.reached = False
    try:
        if replaced := _replaced(type(trainer), base):
            check(f"{replaced} never calls super()")
        with shadow(trainer.callback_handler, "on_train_begin", begin):
            yield
        if trainer.state.global_step != first_step:
            check("it has trained without calling super().train() or super()._inner_training_loop()")
    finally:
        residents.reached = None


def _replaced(cls: type, base: type) -> str | None:
    """The override, if there is one, whose code has no way to the method that it overrides."""
    for owner in cls.__mro__[: cls.__mro__.index(base)]:
        for name in _WAYS_IN:
            method = vars(owner).get(name)
            if method is None or (inspect.isfunction(method) and vars(method).get("_loop_watched") is False):
                continue
            if not _may_hand_on(cls, inspect.unwrap(method), name, set()):
                return f"{owner.__name__}.{name}"
    return None


def _may_hand_on(cls: type, function: Callable[..., Any], name: str, seen: set[Any]) -> bool:
    """In doubt it may: a wrong alarm would stop a program that works."""
    if not inspect.isfunction(function):
        return True
    if function in seen:
        return False
    seen.add(function)
    names = set(_names(function.__code__))
    outside = [*map(function.__globals__.get, names), *inspect.getclosurevars(function).nonlocals.values()]
    if "super" in names or any(isinstance(value, type) and issubclass(value, Trainer) for value in outside):
        return True
    if "_inner_training_loop" in names and name == "train":
        return True
    helpers = [inspect.getattr_static(cls, used, None) for used in names if used not in dir(Trainer)]
    own = [value for value in outside if inspect.isfunction(value) and value.__module__ == function.__module__]
    kept = [value for value in outside if inspect.isfunction(value) and value.__name__ == name]  # the one patched over
    return bool(kept) or any(
        _may_hand_on(cls, inspect.unwrap(helper), name, seen)
        for helper in (*helpers, *own)
        if inspect.isfunction(helper)
    )


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
