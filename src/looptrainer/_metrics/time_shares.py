"""Where a run's time goes, by the host's clock and so without a wait for the device."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, get_args

from looptrainer._utils.logging import logger
from looptrainer._utils.optimizers import bare_optimizer

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

Activity = Literal["waiting for data", "forward and backward", "optimizer", "evaluation", "saving", "other"]
_LARGE, _LONG_RUN_SECONDS = 0.25, 60


class TimeShares:
    """Each moment is counted for one activity."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self._seconds: dict[Activity, float] = dict.fromkeys(get_args(Activity), 0.0)
        self._activity: Activity = "other"
        self._since = time.perf_counter()

    def switch(self, activity: Activity) -> Activity:
        """Returns the one that has ended."""
        before, now = self._activity, time.perf_counter()
        self._seconds[before] += now - self._since
        self._activity, self._since = activity, now
        return before

    @contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        before = self.switch(activity)
        try:
            yield
        finally:
            self.switch(before)

    def log(self, trainer: LoopTrainer, padding: float | None) -> None:
        """It is a warning if a long run could have been much shorter."""
        self.switch("other")
        total = sum(self._seconds.values())
        shares = {activity: seconds / max(total, 1e-9) for activity, seconds in self._seconds.items()}
        line = f"Where the time went ({total:,.1f} s): {', '.join(f'{name} {x:.0%}' for name, x in shares.items())}."
        line += "" if padding is None else f" Padding was {padding:.0%} of the tokens."
        advice = _advice(trainer, shares, padding or 0)
        logger.log(logging.WARNING if advice and total > _LONG_RUN_SECONDS else logging.INFO, line + advice)


def _advice(trainer: LoopTrainer, shares: dict[Activity, float], padding: float) -> str:
    options, args = trainer.loop_options, trainer.args
    can_defer = not (options.background_save or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
    can_fuse = args.optim == "adamw_torch" and type(bare_optimizer(trainer.optimizer)).__name__ == "AdamW"
    remedies = {
        "raise dataloader_num_workers": shares["waiting for data"],
        'set optim="adamw_torch_fused"' if can_fuse else "raise gradient_accumulation_steps": shares["optimizer"],
        "evaluate less often, or set LoopOptions(max_eval_batches=...)": shares["evaluation"],
        "set LoopOptions(background_save=True)" if can_defer else "save less often": shares["saving"],
        "look for a slow callback, or log less often": shares["other"],
        "set LoopOptions(unpad=True)": 0 if options.unpad else padding * shares["forward and backward"],
    }
    large = [
        remedy for remedy in sorted(remedies, key=remedies.__getitem__, reverse=True) if remedies[remedy] >= _LARGE
    ]
    return f" To be faster, {'; '.join(large)}." if large else ""
