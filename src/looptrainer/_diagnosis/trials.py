"""Run the user's own `train()` for a few steps, where it can reach no tracker and no folder of theirs."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from transformers import DefaultFlowCallback, TrainerCallback

from looptrainer._diagnosis.backup import Backup
from looptrainer._utils.logging import logger
from looptrainer._utils.optimizers import scales_loss

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_LOSS_SCALE = 256.0  # fp16's first steps usually overflow at its usual first scale, and would show nothing.
_ARGUMENTS = {"push_to_hub": False, "eval_on_start": False, "load_best_model_at_end": False, "report_to": []}


class _Stop(BaseException):
    """It is no `Exception`, so that no handler of the user's takes it for an error."""


def stop(*args: Any, **kwargs: Any) -> NoReturn:
    """End the trial, without `finalize`."""
    raise _Stop


def train(trainer: LoopTrainer, checkpoint: Path | None = None) -> None:
    with suppress(_Stop):
        trainer.train(resume_from_checkpoint=None if checkpoint is None else str(checkpoint))


def wrap(trainer: LoopTrainer, name: str, wrapper: Callable[..., Any]) -> None:
    """For the rest of the trial, call `wrapper(method, ...)` in place of one of the trainer's methods."""
    setattr(trainer, name, partial(wrapper, getattr(trainer, name)))


def _may_shape_training(callback: Any) -> bool:
    """The libraries' callbacks report, evaluate or stop the run. So does a subclass of one."""
    bases = (cls for cls in type(callback).__mro__ if issubclass(cls, TrainerCallback) and cls is not TrainerCallback)
    from_library = any(cls.__module__.startswith(("transformers.", "trl.", "looptrainer.")) for cls in bases)
    return isinstance(callback, DefaultFlowCallback) or not from_library


class Trials:
    """Each trial finds the trainer as the user left it, and may assign to anything that `Backup` restores."""

    def __init__(self, trainer: LoopTrainer, folder: Path) -> None:
        self.trainer, self.output = trainer, folder / "output"
        self.output.mkdir()
        self._backup = Backup(trainer, folder)
        self.save_at: int | None = None  # The one step that the trial in progress saves.

    @contextmanager
    def trial(self) -> Iterator[LoopTrainer]:
        level = logger.level
        logger.setLevel(logging.CRITICAL)  # Each trial would repeat the loop's warnings.
        try:
            self._isolate()
            yield self.trainer
        finally:
            logger.setLevel(level)
            self._backup.restore()
            gc.collect()  # The trial's optimizer must be gone before the next one is made.

    def _isolate(self) -> None:
        trainer, handler, registered = self.trainer, self.trainer.callback_handler, self.trainer._loop_state.registry
        vars(trainer.args).update({name: value for name, value in _ARGUMENTS.items() if hasattr(trainer.args, name)})
        trainer.args.output_dir = str(self.output)
        trainer.loop_options = replace(
            trainer.loop_options,
            max_seconds=None,
            eval_csv=None,
            sample_steps=None,
            sample_prompts=(),
            eval_on_start=False,
            background_save=False,
        )
        del trainer._loop_state
        trainer._loop_state.registry.objects.update(registered.objects)
        vars(trainer)["model_init"] = None  # A second model would take memory.
        trainer._memory_tracker.skip_memory_metrics = True
        handler.callbacks = list(filter(_may_shape_training, handler.callbacks))
        vars(trainer).update(log=self._only_into_history, finalize=stop)
        vars(handler)["on_save"] = lambda args, state, control, **kwargs: replace(control, should_save=False)
        wrap(trainer, "log_evaluate_save", self._only_own_save)
        if scales_loss(trainer):
            scaler = trainer.accelerator.scaler
            scaler.load_state_dict(scaler.state_dict() | {"scale": min(scaler.get_scale(), _LOSS_SCALE)})
        self.save_at = None

    def _only_into_history(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """A callback may read the history. The trainer's own `log` may write to a tracker."""
        state = self.trainer.state
        state.log_history.append({**logs, "epoch": state.epoch, "step": state.global_step})
        self.trainer.control.should_log = False

    def _only_own_save(self, log_evaluate_save: Callable[..., None], run: Any) -> None:
        control = self.trainer.control
        control.should_evaluate = False
        control.should_save = (
            self.trainer._loop_parts.triggers.pending and self.trainer.state.global_step == self.save_at
        )
        self.save_at = None if control.should_save else self.save_at
        log_evaluate_save(run)
