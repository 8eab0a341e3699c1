"""Measure the gradient that the user's step makes from given micro-batches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader
from transformers import PretrainedConfig, set_seed

from looptrainer._diagnosis import trials
from looptrainer._diagnosis.labels import Targets
from looptrainer._diagnosis.reachable import parameters, reachable
from looptrainer._diagnosis.report import NotChecked
from looptrainer._diagnosis.sketches import aligned, sketch
from looptrainer._unpad.messages import Messages
from looptrainer._unpad.trials import relative_error, tolerance
from looptrainer._utils.modules import without_dropout
from looptrainer.run import Run, Step, Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


@dataclass
class Gradient:
    """That of one window, before clipping.

    Attributes:
        sketches: By the parameters' paths.
        unpad: What `unpad` has said of the window, if it was on.
    """

    sketches: dict[str, torch.Tensor] = field(default_factory=dict)
    loss: float = 0
    unpad: Messages | None = None

    def error(self, expected: Gradient) -> float:
        return relative_error(*aligned(self.sketches, expected.sketches))

    @property
    def norm(self) -> float:
        return float(aligned(self.sketches)[0].norm())


def rounding(trainer: LoopTrainer) -> float:
    """The largest error of a gradient that rounding can explain. A wrong weight gives far more."""
    return max(2 * tolerance(trainer, trainer.model), 2e-3)


def measure(
    runs: trials.Trials, batches: Sequence[Any], *, unpad: bool, seed: int = 0, targets: Targets | None = None
) -> Gradient:
    """The batches take the place of the dataloader's, so they pass through every override on their way."""
    found, unread = Gradient(), list(batches)

    def read(index: int) -> Any:
        unread[index] = None
        return send_to_device(copy.deepcopy(batches[index]), runs.trainer.args.device)

    def begin_epoch(method: Callable[..., None], run: Run) -> None:
        if not runs.trainer._loop_parts.data.in_epoch:
            run.dataloader = DataLoader(range(len(batches)), batch_size=None, collate_fn=read)  # type: ignore[arg-type]
            set_seed(seed)
        method(run)

    def begin_step(method: Callable[..., Step], run: Run, window: Window) -> Step:
        if any(each is not None for each in unread):
            raise NotChecked("The windows are not the next batches of run.dataloader, so no others can be put in.")
        step = method(run, window)
        things = (each for _, each in reachable(runs.trainer) if isinstance(each, (torch.nn.Module, PretrainedConfig)))
        stack.enter_context(without_dropout(things))
        return step

    def keep_gradient(run: Run, step: Step) -> None:
        loop = runs.trainer._loop_parts
        loop.steps.check_before_update(step)
        loop.loss.finish_for_overrides(step)
        with loop.loss_scale.updating():
            found.sketches = {
                path: sketch(x.grad) for path, x in parameters(runs.trainer).items() if x.grad is not None
            }
        found.loss = float(step.loss or 0)
        found.unpad = getattr(loop.micro_batcher.unpadder, "messages", None)
        trials.stop()

    with runs.trial() as trainer, ExitStack() as stack:
        trainer.args.gradient_accumulation_steps = len(batches)
        trainer.loop_options = replace(trainer.loop_options, unpad=unpad)
        vars(trainer).update(apply_gradients=keep_gradient, neftune_noise_alpha=None)
        trials.wrap(trainer, "begin_epoch", begin_epoch)
        trials.wrap(trainer, "begin_step", begin_step)
        if targets is not None and not unpad:
            targets.watch(trainer)
        trials.train(trainer)
    if not 0 < found.norm < float("inf"):
        raise NotChecked("A step has no gradient to compare before its update: it is missing, zero or not finite.")
    return found
