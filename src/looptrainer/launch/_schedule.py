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
    """The config's `warmup`."""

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
                exact = math.ceil(round(share * whole, 6))  # 0.07 * 100 is a little over 7
        return exact


def scheduler(
    make: Callable[..., Any],
    takes: Collection[str],
    node: Mapping[str, Any],
    placed_warmup: bool,
    optimizer: Any,
    steps: tuple[int, int],
) -> Any:
    """`steps` are all and the warm-up's. One that has no warm-up of its own follows a linear one.

    `placed_warmup` tells that the config uses the warm-up's length itself.
    """
    total, warmup = steps
    own = next((name for name in _WARMUP if name in takes), None)
    follows = warmup > 0 and own is None and not placed_warmup
    filled: dict[str, Any] = {"optimizer": optimizer} if "optimizer" in takes else {}
    if name := next((name for name in _TOTAL if name in takes), None):
        filled[name] = max(total - warmup * follows, 1)
    if own is not None and (warmup or own != "pct_start"):
        filled[own] = (warmup + 1) / total if own == "pct_start" else warmup  # which peaks one update early
    made = make(**{name: value for name, value in filled.items() if name not in node})
    if not follows:
        return made
    return SequentialLR(optimizer, [LambdaLR(optimizer, lambda step: step / warmup), made], [warmup])


def own_warmup_key(node: Mapping[str, Any]) -> str | None:
    return next((name for name in _WARMUP if isinstance(node.get(name), (int, float))), None)
