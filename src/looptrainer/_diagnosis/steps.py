"""Train for three steps with a save before the last, and once more from that save."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from looptrainer._diagnosis import trials
from looptrainer._diagnosis.reachable import MOST_ITEMS, SCALARS, is_flat, parameters, reachable
from looptrainer._diagnosis.sketches import sketch
from looptrainer._utils.optimizers import parameters_of
from looptrainer._utils.plan import count_updates
from looptrainer._utils.tensors import checksums, not_finite
from looptrainer.run import Run, Step, Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

# A warm-up's first rate is zero, and LoRA's first factor has no gradient until the second has moved.
STEPS = 3
SAVED_STEP = STEPS - 1
State = dict[str, object]
# torch may count an optimizer's steps for a warning, and a save writes the others into the model's config.
_NO_STATE = (
    "._step_count",
    *(f"config.{x}" for x in ("architectures", "dtype", "torch_dtype", "transformers_version")),
)


@dataclass
class Observed:
    """What one such run has shown. Parameters go by their paths.

    Attributes:
        before: The trainer's state when each step began, by the number of steps made until then.
        after: Its state after the last step.
        frozen: The model's parameters that required no gradient in any step.
        by_optimizer: For each optimizer, its parameters that had a gradient in the last step.
        skipped: For each step that made no update, the parameters whose gradients were not finite.
    """

    before: dict[int, State] = field(default_factory=dict)
    after: State | None = None
    trainable: set[str] = field(default_factory=set)
    in_model: list[str] = field(default_factory=list)
    frozen: set[str] = field(default_factory=set)
    with_gradient: set[str] = field(default_factory=set)
    optimized: set[str] = field(default_factory=set)
    by_optimizer: list[set[str]] = field(default_factory=list)
    moved: set[str] = field(default_factory=set)
    has_nonzero_gradient: bool = False
    skipped: list[list[str]] = field(default_factory=list)


def _value(thing: Any) -> object:
    """In a form that `distance` compares."""
    if isinstance(thing, (int, float)):
        return torch.tensor([float(thing)], dtype=torch.float64)
    if isinstance(thing, np.ndarray):
        return sketch(torch.tensor(thing.astype(float))) if thing.dtype.kind in "biuf" else None
    if isinstance(thing, np.generic):
        return _value(thing.item())
    if isinstance(thing, (list, tuple, deque)) and thing and all(isinstance(each, (int, float)) for each in thing):
        return torch.tensor(list(thing), dtype=torch.float64)
    if isinstance(thing, (list, tuple, deque, set)) and is_flat(thing):
        return sorted(map(repr, thing)) if isinstance(thing, set) else list(thing)
    if isinstance(thing, (list, deque, dict, set)):
        return f"{len(thing)} items" if len(thing) > MOST_ITEMS else None
    if isinstance(thing, torch.Generator):
        return thing.get_state().tolist()
    if isinstance(thing, (random.Random, np.random.Generator)):
        return repr(thing.getstate() if isinstance(thing, random.Random) else thing.bit_generator.state)
    return sketch(thing) if torch.is_tensor(thing) else thing if isinstance(thing, SCALARS) else None


def _state(trainer: LoopTrainer) -> State:
    values = ((path, _value(thing)) for path, thing in reachable(trainer))
    return {path: value for path, value in values if value is not None and not path.endswith(_NO_STATE)}


class _Observer:
    """Stands around the calls that every step makes, whichever phases are overridden."""

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainer, self.observed = trainer, Observed()
        self._first_checksums: dict[str, int] | None = None
        for name in ("begin_step", "apply_gradients", "log_evaluate_save"):
            trials.wrap(trainer, name, getattr(self, name))

    def begin_step(self, method: Callable[..., Step], run: Run, window: Window) -> Step:
        step, trainer, observed = method(run, window), self._trainer, self.observed
        found = parameters(trainer)
        if trainer.state.global_step in (0, SAVED_STEP):
            observed.before[trainer.state.global_step] = _state(trainer)
        if self._first_checksums is None:
            own = set(map(id, trainer.model.parameters()))
            observed.in_model = [path for path, each in found.items() if id(each) in own]
            self._first_checksums, observed.frozen = checksums(found), set(observed.in_model)
        return step

    def apply_gradients(self, method: Callable[..., None], run: Run, step: Step) -> None:
        found, observed = parameters(self._trainer), self.observed
        gradients = {path: each.grad for path, each in found.items() if each.grad is not None}
        optimizers = [each for _, each in reachable(self._trainer) if isinstance(each, torch.optim.Optimizer)]
        optimized = {id(each) for optimizer in optimizers for each in parameters_of(optimizer)}
        observed.trainable |= {path for path, each in found.items() if each.requires_grad}
        observed.frozen -= observed.trainable
        observed.optimized |= {path for path, each in found.items() if id(each) in optimized}
        names = {id(each): path for path, each in found.items() if path in gradients}
        groups = ({names[id(x)] for x in parameters_of(each) if id(x) in names} for each in optimizers)
        observed.by_optimizer = list(filter(None, groups)) or observed.by_optimizer
        observed.with_gradient |= gradients.keys()
        observed.has_nonzero_gradient |= any(sketch(each).any() for each in gradients.values())
        bad = list(not_finite(gradients))
        del gradients  # The update frees them.
        method(run, step)
        if not step.updated:
            observed.skipped.append(bad)

    def log_evaluate_save(self, method: Callable[..., None], run: Run) -> None:
        trainer, first = self._trainer, self._first_checksums
        if trainer.state.global_step >= STEPS and first is not None:
            self.observed.after = _state(trainer)
            now = checksums(parameters(trainer))
            self.observed.moved = {path for path, checksum in now.items() if checksum != first.get(path, checksum)}
            trials.stop()
        method(run)


def observe(runs: trials.Trials, batches_per_epoch: int | None, resumes: bool, saves: bool = False) -> Observed:
    with runs.trial() as trainer:
        length = trainer.loop_options.epoch_length
        batches = length * trainer.args.gradient_accumulation_steps if length else batches_per_epoch
        if count_updates(trainer.args, batches).max_steps < STEPS:
            trainer.args.max_steps = STEPS
        runs.save_at, observer = SAVED_STEP if saves else None, _Observer(trainer)
        trials.train(trainer, runs.output / f"checkpoint-{SAVED_STEP}" if resumes else None)
        return observer.observed
