"""The running loss, and what else of the last step goes into the training log."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._metrics.throughput import Throughput
from looptrainer._utils.distributed import Collectives
from looptrainer.run import Step

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class TrainingStats:
    """The running loss is kept under Trainer's own names, because subclasses' logging reads it and zeroes it.

    Attributes:
        grad_norm, learning_rate: Those of the last update, for the next log entry.
    """

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainer, self._ranks = trainer, Collectives(trainer.accelerator)
        self._sums: list[tuple[torch.Tensor, int, list[torch.Tensor]]] = []
        # These count the updates whose loss was not finite: since the last log entry, and in the whole run.
        self._left_out_of_entry = self._left_out_of_run = 0
        self._start_step = trainer.state.global_step
        self._saved_first_step: int | None = None
        self.grad_norm: Any = None
        self.learning_rate: float | None = None
        self.start_time = time.time()
        self.throughput = Throughput(trainer, self.start_time)
        trainer._tr_loss = torch.zeros((), dtype=torch.get_default_dtype(), device=trainer.args.device)

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "running": trainer._tr_loss.clone(),
            "total": trainer._total_loss_scalar,
            "last_logged": trainer._globalstep_last_logged,
            "first_step": self._first_step,
            "left_out": [self._left_out_of_entry, self._left_out_of_run],
            "tokens": self.throughput.state(),
            "last_update": [None if each is None else float(each) for each in (self.grad_norm, self.learning_rate)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        trainer._tr_loss, trainer._total_loss_scalar = state["running"].to(trainer.args.device), state["total"]
        trainer._globalstep_last_logged, self._saved_first_step = state["last_logged"], state["first_step"]
        self._left_out_of_entry, self._left_out_of_run = state["left_out"]
        self.grad_norm, self.learning_rate = state["last_update"]
        self.throughput.load(state["tokens"])

    def sum_losses(self, losses: list[torch.Tensor], over_processes: bool) -> torch.Tensor:
        """A window's loss. Its terms are remembered, as Trainer adds them to the running loss one by one."""
        losses = losses or [torch.zeros_like(self._trainer._tr_loss)]  # A callback stopped it before the first.
        total = sum(losses[1:], losses[0]) if len(losses) > 1 else losses[0].clone()
        total = self._ranks.mean(total) if over_processes else total
        self._sums.append((total, total._version, losses))
        return total

    def pop_terms(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """What `sum_losses` made `loss` from, or just `loss` if an override has made or changed it."""
        sums, self._sums = self._sums, []
        return next((terms for total, version, terms in sums if total is loss and loss._version == version), [loss])

    def add_step(self, step: Step, loss_is_finite: bool) -> None:
        """Trainer's filter would put a plausible number in place of a NaN. Here that step is left out of the mean."""
        trainer, filters = self._trainer, self._trainer.args.logging_nan_inf_filter
        terms = self.pop_terms(torch.as_tensor(step.loss))
        if not step.interrupted:
            self.grad_norm, self.learning_rate = step.grad_norm, step.learning_rate
        if filters and not loss_is_finite:
            self._left_out_of_entry += 1
            self._left_out_of_run += 1
            return
        unchecked = step.interrupted or trainer.loop_options.nonfinite == "stock"
        for term in terms:
            if term.ndim or term.device != trainer._tr_loss.device:
                term = term.to(trainer._tr_loss.device).reshape(())
            if filters and unchecked:  # This is Trainer's filter, without its wait for the device.
                steps = trainer.state.global_step - trainer._globalstep_last_logged + 1
                term = torch.where(term.isfinite(), term, trainer._tr_loss / steps)
            trainer._tr_loss = compat.add_loss(trainer._tr_loss, term)

    @property
    def _first_step(self) -> int:
        """Of the whole run, if a checkpoint has told it."""
        return int(self._start_step if self._saved_first_step is None else self._saved_first_step)

    @property
    def has_unlogged_steps(self) -> bool:
        return bool(self._trainer.state.global_step > self._trainer._globalstep_last_logged)

    @property
    def counted_steps(self) -> int | None:
        """The updates that the run's total loss is a sum over, or `None` if Trainer's count is right."""
        if self._saved_first_step is None and not self._left_out_of_run:
            return None
        return int(self._trainer.state.global_step - self._first_step - self._left_out_of_run)

    def before_log(self) -> dict[str, float]:
        """Have Trainer average over the updates with a finite loss. Returns what its entry must say instead."""
        trainer, left_out, self._left_out_of_entry = self._trainer, self._left_out_of_entry, 0
        if not left_out:
            return {}
        counted = trainer.state.global_step - trainer._globalstep_last_logged - left_out
        trainer._globalstep_last_logged = trainer.state.global_step - max(counted, 1)
        return {} if counted > 0 else {"loss": math.nan}
