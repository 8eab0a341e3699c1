"""Check that a step after a save and a load is the step of a run that was never stopped."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import torch

from looptrainer import compat
from looptrainer._diagnosis.report import NotChecked, Outcome, listed
from looptrainer._diagnosis.sketches import distance
from looptrainer._diagnosis.steps import SAVED_STEP, Observed
from looptrainer._utils.callbacks import listens

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_A_CLOCK = re.compile(r"(^|[._])(time|timer|times|timestamp|seconds|clock|elapsed|duration|tic|t0)($|[._])")
_FIX = (
    "Give it to self.register_state() in init_state, as or in an object with state_dict() and load_state_dict(); "
    "or compute it from self.state.global_step."
)


def _owner(path: str) -> str:
    """The attribute or variable that holds the value at this path."""
    if path.startswith("model."):
        return path
    start, *rest = path.split(".")
    return ".".join([re.sub(r"^callback (\w+) \d+$", r"\1", start), *rest[:1]])


def _lasting_differences(whole: Observed, resumed: Observed, rounding: float) -> list[str]:
    """What differs when the step begins, and still does after it. A value that each step sets anew is no state."""
    assert whole.after is not None
    assert resumed.after is not None
    before, found = whole.before[SAVED_STEP], []
    for path in before | resumed.before[SAVED_STEP]:
        at_first, last = distance(before.get(path), resumed.before[SAVED_STEP].get(path)), whole.after.get(path)
        scale = min(at_first, float(last.norm())) if torch.is_tensor(last) else 0
        if at_first and distance(last, resumed.after.get(path)) > rounding * scale and not _A_CLOCK.search(path):
            found.append(path)
    return found


def _weights_error(whole: Observed, resumed: Observed) -> float:
    """As a share of the update."""
    assert whole.after is not None
    assert resumed.after is not None
    paths = [f"model.{path}" for path in whole.in_model]
    error, update = (
        sum(distance(whole.after.get(path), other.get(path)) ** 2 for path in paths) ** 0.5
        for other in (resumed.after, whole.before[SAVED_STEP])
    )
    return float(error and error / max(update, error))


def _suspects(trainer: LoopTrainer, resumed: Observed, differing: list[str], libraries: set[str]) -> list[str]:
    """Once the update differs, so does all that is computed from it. The likeliest causes are named."""
    weights, found = {f"model.{path}" for path in resumed.in_model}, set(map(_owner, resumed.before[SAVED_STEP]))
    owners = list(dict.fromkeys(map(_owner, differing)))
    users = [name for name in owners if name not in libraries and name not in weights]
    readable = [name for name in users if name in found or hasattr(type(trainer), name.removeprefix("self."))]
    return readable or users or [name for name in owners if name in {*weights, "self.optimizer", "self.lr_scheduler"}]


def check_resuming(trainer: LoopTrainer, whole: Observed, resumed: Observed) -> Outcome:
    if resumed.after is None or SAVED_STEP not in resumed.before:
        return Outcome(
            "The resumed run made no step.", ["It stopped at once. Look for code that sets should_training_stop."]
        )
    rounding = 1e-3 if trainer.args.device.type == "cpu" else 5e-2  # A GPU adds in another order each time.
    error, differing = _weights_error(whole, resumed), _lasting_differences(whole, resumed, rounding)
    libraries = {f"self.{name}" for name in compat.library_attributes(trainer)}
    summary = f"After a save and a load, the next update is {f'{error:.1%} off' if error > rounding else 'the same'}."
    if error <= rounding:
        # A callback's or a module's count does no harm then. The trainer's own may be an average for evaluations.
        changed = (
            each for each in differing if distance(whole.before[0].get(each), whole.before[SAVED_STEP].get(each))
        )
        names = [
            name for name in dict.fromkeys(map(_owner, changed)) if name.startswith("self.") and name not in libraries
        ]
        return Outcome(summary, [f"{name} changed in training, and was not restored. {_FIX}" for name in names])
    if listens(trainer, "on_save") and not any(
        path.startswith("self.") and _owner(path) not in libraries for path in differing
    ):
        raise NotChecked("The update differs, but a callback's on_save may keep what is missing, and is not run here.")
    if names := _suspects(trainer, resumed, differing, libraries):
        return Outcome(summary, [f"{listed(names)} was not restored as it was saved, which changes the update. {_FIX}"])
    problem = (
        "The update differs, though the trainer's attributes are restored. Look for a generator without a seed, data "
        "that is not the same in each run, gradients that are not zeroed, or state in another library's object. "
        "Seed it, or register_state() it."
    )
    return Outcome(summary, [problem])
