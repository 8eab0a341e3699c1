"""The run's bookkeeping: running loss, tokens, FLOPs and the events between micro-batches."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from looptrainer import compat
from looptrainer._notices import Notices
from looptrainer.run import Window


class Ledger:
    """Books each micro-batch exactly once, however often (or never) `compute_gradients` runs it.

    Attributes:
        abandoned: A callback asked to stop before the current window's last micro-batch.
        grad_norm, rate: Those of the last update, for the next log entry.
    """

    def __init__(self, trainer: Any, notices: Notices) -> None:
        self._trainer, self._notices = trainer, notices
        self._batches: list[Any] = []
        self._begun = self._ended = 0
        self._sums: list[tuple[torch.Tensor, int, list[torch.Tensor]]] = []
        self.abandoned = False
        self.grad_norm: Any = None
        self.rate: float | None = None
        self.start_time = time.time()
        # Under upstream's name, because subclasses' logging reads it and zeroes it in place.
        trainer._tr_loss = torch.zeros((), dtype=torch.get_default_dtype(), device=trainer.args.device)

    def open(self, window: Window) -> None:
        self._batches, self._sums = window.batches, []
        self._begun = self._ended = 0
        self.abandoned = False
        self.begin(0)

    def begin(self, index: int) -> bool:
        """Before micro-batch `index`. Returns whether it is still to be run."""
        if self.abandoned:
            return index < self._ended
        if index == self._begun < len(self._batches):
            self._begun += 1
            compat.count_tokens_before(self._trainer, self._batches[index], self._notices.warn)
        return True

    def end(self, index: int, inputs: Any) -> None:
        """After micro-batch `index`."""
        if index != self._ended or index >= self._begun:
            return
        trainer = self._trainer
        self._ended += 1
        trainer.current_flos += float(trainer.floating_point_ops(inputs))
        compat.count_tokens_after(trainer, inputs)
        if self._ended < len(self._batches):
            compat.fire(trainer, "on_substep_end")
            self.abandoned = trainer.control.should_epoch_stop or trainer.control.should_training_stop

    def total(self, losses: list[torch.Tensor], share: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """The window's loss. Its parts are kept: stock adds them to the running loss one by one."""
        total = share(sum(losses[1:], losses[0].clone()))
        self._sums.append((total, total._version, losses))
        return total

    def close(self, loss: object) -> None:
        """Book what `compute_gradients` returned, and any micro-batch that it ran in its own way."""
        if not isinstance(loss, (torch.Tensor, int, float)) or torch.as_tensor(loss).numel() != 1:
            raise TypeError(f"compute_gradients() must return the window's loss as one number, not {loss!r:.80}.")
        for index in range(self._ended, len(self._batches)):
            if self.begin(index):
                self.end(index, self._batches[index])
        untouched = (parts for total, version, parts in self._sums if total is loss and total._version == version)
        for part in next(untouched, [torch.as_tensor(loss)]):
            self._add(part.detach())
        self._batches, self._sums = [], []

    def _add(self, loss: torch.Tensor) -> None:
        trainer = self._trainer
        loss = loss.to(trainer._tr_loss.device)
        if trainer.args.logging_nan_inf_filter:
            steps = trainer.state.global_step - trainer._globalstep_last_logged + 1
            loss = torch.where(loss.isfinite(), loss, trainer._tr_loss / steps)  # no host sync
        trainer._tr_loss = compat.add_loss(trainer._tr_loss, loss)
