"""Give a scheduler the run's length and warm-up, under whatever names it has for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, SequentialLR

from looptrainer._utils.errors import UsageError

_TOTAL = ("num_training_steps", "total_steps", "T_max", "total_iters", "max_steps", "max_iters", "t_total", "num_steps")
_WARMUP = ("num_warmup_steps", "warmup_steps", "warmup_iters", "warmup_updates", "pct_start")
PLAN = ("max_steps", "warmup_steps", "decay_steps")
FILLED = ("optimizer", *_TOTAL, *_WARMUP)


@dataclass(frozen=True)
class Warmup:
    """The config's `warmup`: a length given as a share of the run, in updates or in epochs."""

    ratio: float | None = None
    steps: int | None = None
    epochs: float | None = None

    def __post_init__(self) -> None:
        given = [value for value in vars(self).values() if value is not None]
        if len(given) > 1 or not all(0 <= value < math.inf for value in given) or (self.ratio or 0) > 1:
            raise UsageError("warmup takes one of ratio (from 0 to 1), steps and epochs, and no negative number.")

    def updates(self, max_steps: int, per_epoch: int | None) -> int | None:
        if self.epochs is not None and per_epoch is None:
            raise UsageError("warmup.epochs needs data with a length, or loop_options.epoch_length.")
        exact = self.steps
        for share, whole in ((self.ratio, max_steps), (self.epochs, per_epoch)):
            if share is not None and whole is not None:
                exact = math.ceil(round(share * whole, 6))  # In floating point, 0.07 * 100 is a little over 7.
        return exact


def scheduler(
    make: Callable[..., Any],
    takes: Collection[str],
    node: Mapping[str, Any],
    placed_warmup: bool,
    optimizer: Any,
    steps: tuple[int, int],
) -> Any:
    """Build the scheduler. One that takes no warm-up argument is put after a linear warm-up.

    Args:
        make: Builds it from keywords.
        takes: The names of its parameters.
        node: Its part of the config, whose keys are not filled in.
        placed_warmup: Whether the config passes on the warm-up's length itself, through `${plan:...}`.
        optimizer: The optimizer to schedule.
        steps: The total number of updates, and the number in the warm-up.
    """
    total, warmup = steps
    warmup_name = next((name for name in _WARMUP if name in takes), None)
    needs_linear_warmup = warmup > 0 and warmup_name is None and not placed_warmup
    filled: dict[str, Any] = {"optimizer": optimizer} if "optimizer" in takes else {}
    if name := next((name for name in _TOTAL if name in takes), None):
        filled[name] = max(total - warmup if needs_linear_warmup else total, 1)
    if warmup_name is not None and (warmup or warmup_name != "pct_start"):
        # OneCycleLR peaks one update before `pct_start`, so one is added.
        filled[warmup_name] = (warmup + 1) / total if warmup_name == "pct_start" else warmup
    made = make(**{name: value for name, value in filled.items() if name not in node})
    if not needs_linear_warmup:
        return made
    return SequentialLR(optimizer, [LambdaLR(optimizer, lambda step: step / warmup), made], [warmup])


def explicit_warmup_key(node: Mapping[str, Any]) -> str | None:
    return next((name for name in _WARMUP if isinstance(node.get(name), (int, float))), None)
