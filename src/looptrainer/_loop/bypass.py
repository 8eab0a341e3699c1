"""Trainers that can't run our loop, or that never get to it. None of that happens in silence."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from looptrainer import compat
from looptrainer._loop.subclass_checks import LOSS_HOOKS, PHASES
from looptrainer.options import LoopOptions

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def needs_trainer_loop(trainer: LoopTrainer) -> bool:
    """At the start of `_inner_training_loop`: whether this trainer can only run Trainer's own."""
    if trainer._loop_state.reached is not None:
        trainer._loop_state.reached = True
    reason = compat.reason_for_trainer_loop(trainer)
    if reason is not None:
        _report(trainer, f"has to run Trainer's own loop, because {reason}")
    return reason is not None


def _report(trainer: LoopTrainer, problem: str) -> None:
    """Warn; or raise, if the trainer relies on anything that only our loop runs."""
    skipped = trainer._loop_overrides(*PHASES, *LOSS_HOOKS)
    if trainer.loop_options != LoopOptions():
        skipped.append("loop_options")
    if trainer._loop_state.registry.objects:
        skipped.append("registered state")
    message = f"{type(trainer).__name__} {problem}"
    if skipped:
        raise RuntimeError(f"{message}. That would skip its own {', '.join(skipped)}: drop one or the other.")
    warnings.warn(f"{message}.", stacklevel=4)


def watch_train(cls: Any, base: type) -> None:
    """Put `watching` around the `train` of `cls`, a new subclass of `base` (LoopTrainer). It may never call ours."""
    inner = inspect.getattr_static(cls, "train")
    if inner is vars(base)["train"] or not inspect.isfunction(inner) or "_loop_watched" in vars(inner):
        return
    inherited = "train" not in vars(cls)

    @functools.wraps(inner)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        with watching(self):
            return super(cls, self).train(*args, **kwargs) if inherited else inner(self, *args, **kwargs)

    vars(train)["_loop_watched"] = True
    cls.train = train


@contextmanager
def watching(trainer: LoopTrainer) -> Iterator[None]:
    """Around `train`. Another loop gives itself away by `on_train_begin` or, failing that, by the steps it has made."""
    state = trainer._loop_state
    if state.reached is not None:  # An outer `train` is being watched already.
        yield
        return
    on_train_begin, first_step = trainer.callback_handler.on_train_begin, trainer.state.global_step

    def require_our_loop(sign: str) -> None:
        if not state.reached:
            state.reached = True
            how = f"it {sign} without calling super().train() or super()._inner_training_loop()"
            _report(trainer, f"runs a loop of its own, without looptrainer's phases and guarantees: {how}")

    def checked_on_train_begin(*args: Any, **kwargs: Any) -> Any:
        require_our_loop("began to train")
        return on_train_begin(*args, **kwargs)

    state.reached = False
    try:
        with compat.train_begin_replaced(trainer, checked_on_train_begin):
            yield
        if trainer.state.global_step != first_step:
            require_our_loop("has trained")
    finally:
        state.reached = None
