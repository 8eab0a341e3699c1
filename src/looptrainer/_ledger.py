"""The run's bookkeeping: running loss, tokens, FLOPs and the events between micro-batches."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from looptrainer import compat
from looptrainer._inventory import Inventory
from looptrainer._notices import Notices
from looptrainer._ranks import Ranks
from looptrainer._throughput import Throughput
from looptrainer.run import Window


class Ledger:
    """Books each micro-batch exactly once, however often (or never) `compute_gradients` runs it.

    Attributes:
        abandoned: A callback asked to stop before the current window's last micro-batch.
        loss: Of the window just closed.
        grad_norm, rate: Those of the last update, for the next log entry.
    """

    def __init__(self, trainer: Any, notices: Notices, inventory: Inventory) -> None:
        self._trainer, self._notices, self._inventory = trainer, notices, inventory
        self._batches: list[Any] = []
        self._begun = self._ended = 0
        self._sums: list[tuple[torch.Tensor, int, list[torch.Tensor]]] = []
        self._parts: list[torch.Tensor] = []
        self._ranks = Ranks(trainer.accelerator)
        self._substeps_heard = True
        self._tokens_before: dict[str, int] = {}
        self._unlogged = self._left_out = 0  # updates with no finite loss: since the last entry, and in all
        self._first_step: int | None = None  # of the whole run, if a checkpoint told it
        self.abandoned = False
        self.loss = torch.zeros(())
        self.grad_norm: Any = None
        self.rate: float | None = None
        self.start_time, self._start = time.time(), trainer.state.global_step
        self.throughput = Throughput(trainer, self.start_time)
        # Under upstream's name, because subclasses' logging reads it and zeroes it in place.
        trainer._tr_loss = torch.zeros((), dtype=torch.get_default_dtype(), device=trainer.args.device)

    def state(self) -> dict[str, Any]:
        trainer, norm = self._trainer, self.grad_norm
        return {
            "running": trainer._tr_loss.clone(),
            "total": trainer._total_loss_scalar,
            "last_logged": trainer._globalstep_last_logged,
            "first_step": self._first,
            "left_out": [self._unlogged, self._left_out],
            "tokens": self.throughput.state(),
            "last_update": [None if norm is None else float(norm), None if self.rate is None else float(self.rate)],
        }

    def load(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        trainer._tr_loss, trainer._total_loss_scalar = state["running"].to(trainer.args.device), state["total"]
        trainer._globalstep_last_logged, self._first_step = state["last_logged"], state["first_step"]
        (self._unlogged, self._left_out), (self.grad_norm, self.rate) = state["left_out"], state["last_update"]
        self.throughput.load(state["tokens"])

    @property
    def _first(self) -> int:
        return int(self._start if self._first_step is None else self._first_step)

    @property
    def has_news(self) -> bool:
        return bool(self._trainer.state.global_step > self._trainer._globalstep_last_logged)

    @property
    def counted_steps(self) -> int | None:
        """The updates that the run's total loss is a sum over, or `None` if stock's count is to be used."""
        if self._first_step is None and not self._left_out:
            return None
        return int(self._trainer.state.global_step - self._first - self._left_out)

    def before_log(self) -> dict[str, float]:
        """Have stock average over the updates with a finite loss. Returns what its entry must say instead."""
        trainer, unlogged, self._unlogged = self._trainer, self._unlogged, 0
        if not unlogged:
            return {}
        counted = trainer.state.global_step - trainer._globalstep_last_logged - unlogged
        trainer._globalstep_last_logged = trainer.state.global_step - max(counted, 1)
        return {} if counted > 0 else {"loss": math.nan}

    def note_listeners(self) -> None:
        """Processes can leave a window together only if they talk after each micro-batch; they do if one might."""
        events = ("on_step_begin", "on_substep_end")
        heard = self._ranks.any(any(compat.listens(self._trainer, event) for event in events))
        # DeepSpeed's partial gradient can't be cleared, so there a window is always finished.
        self._substeps_heard = (heard or self._ranks.count == 1) and not self._trainer.is_deepspeed_enabled

    def finish_every_window(self) -> None:
        """Whatever callbacks ask for."""
        self._substeps_heard = False

    def open(self, window: Window) -> None:
        self._batches, self._sums = window.batches, []
        self._begun = self._ended = 0
        self.abandoned = False
        self._tokens_before = compat.tokens_seen(self._trainer.state)
        self.begin(0)

    def retract(self) -> None:
        """The open window, if there is one, will be run again."""
        if self._batches:
            vars(self._trainer.state).update(self._tokens_before)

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
        trainer.current_flos += self._inventory.operations(inputs)
        compat.count_tokens_after(trainer, inputs)
        if self._ended < len(self._batches):
            compat.fire(trainer, "on_substep_end")
            stop = trainer.control.should_epoch_stop or trainer.control.should_training_stop
            self.abandoned = self._substeps_heard and self._ranks.any(stop)

    def total(self, losses: list[torch.Tensor], share: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """The window's loss. Its parts are kept: stock adds them to the running loss one by one."""
        total = share(sum(losses[1:], losses[0]) if len(losses) > 1 else losses[0].clone())
        self._sums.append((total, total._version, losses))
        return total

    def close(self, loss: object) -> None:
        """Take what `compute_gradients` returned, and book any micro-batch that it ran in its own way."""
        if not (loss.numel() == 1 if isinstance(loss, torch.Tensor) else isinstance(loss, (int, float))):
            raise TypeError(f"compute_gradients() must return the window's loss as one number, not {loss!r:.80}.")
        for index in range(self._ended, len(self._batches)):
            if self.begin(index):
                self.end(index, self._batches[index])
        untouched = [parts for total, version, parts in self._sums if total is loss and total._version == version]
        device = self._trainer._tr_loss.device
        self.loss = torch.as_tensor(loss)
        if self.loss.requires_grad or self.loss.ndim or self.loss.device != device:
            self.loss = self.loss.detach().to(device).reshape(())
        self._parts = untouched[0] if untouched else [self.loss]
        self.throughput.count(self._batches[: self._ended])
        self._batches, self._sums = [], []

    def book(self, finite: bool) -> None:
        """Add that loss to the running one. Stock's filter would put a plausible number in place of a NaN."""
        trainer, filters = self._trainer, self._trainer.args.logging_nan_inf_filter
        if not finite and filters:
            self._unlogged, self._left_out = self._unlogged + 1, self._left_out + 1
            return
        for part in self._parts:
            if part.ndim or part.device != trainer._tr_loss.device:
                part = part.to(trainer._tr_loss.device).reshape(())
            if filters and (self.abandoned or trainer.loop_options.nonfinite == "stock"):
                steps = trainer.state.global_step - trainer._globalstep_last_logged + 1
                part = torch.where(part.isfinite(), part, trainer._tr_loss / steps)  # no host sync
            trainer._tr_loss = compat.add_loss(trainer._tr_loss, part)
