"""Notice a rewritten phase that leaves out one of the calls that make a step, and name that call."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from looptrainer._utils import tensors
from looptrainer._utils.optimizers import needs_closure, optimizer_state
from looptrainer.run import Run, Step, Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_THE_CALLS = (
    "A rewritten run_step goes: step = self.begin_step(run, window); step.loss = ...; "
    "self.apply_gradients(run, step); self.end_step(run, step). Those calls clip, update, move the schedule on and "
    "count the step."
)


class StepTracker:
    """A phase may skip a window, or catch an error inside a step. It may not update the weights outside of one.

    Attributes:
        current: The step that has begun and not ended.
        next_learning_rate: What a session has asked for, for the next step alone.
    """

    def __init__(self, trainer: LoopTrainer, run: Run) -> None:
        self._trainer, self._run = trainer, run
        self.current: Step | None = None
        self.next_learning_rate: float | None = None
        self._applied = self._any_begun = self._any_ended = False
        self._global_step: int | None = None
        self._first_weights: object = None
        self._schedule: tuple[int, object] | None = None

    def accept_step_count(self) -> None:
        """After callbacks have run, which may change `global_step` as they like."""
        if self._global_step is not None:
            self._global_step = self._trainer.state.global_step

    def expect_first_step(self) -> None:
        """Note the step count and, until a step has been made, the weights, to notice an update outside of a step."""
        self._global_step = self._trainer.state.global_step
        if not self._any_ended and self._may_be_rewritten:
            self._first_weights = self._weights()

    @property
    def _may_be_rewritten(self) -> bool:
        return bool(self._trainer._loop_overrides("run_epoch", "run_step"))

    def _step_count_moved(self) -> bool:
        return self._global_step not in (None, self._trainer.state.global_step) and self._may_be_rewritten

    def _weights(self) -> object:
        trained = {name: each for name, each in self._trainer.model.named_parameters() if each.requires_grad}
        return tensors.checksums(trained), len(optimizer_state(self._trainer))

    def begin(self, window: Window) -> Step:
        self._run.step = self.current = Step(window=window, learning_rate=self.next_learning_rate)
        self._applied, self._any_begun, self._global_step = False, True, self._trainer.state.global_step
        if self._first_weights is not None:  # An override may change the weights before it calls `super()`.
            self._first_weights = self._weights()
        self._schedule = self._schedule_position()
        self._trainer._loop_state.time_shares.switch("forward and backward")
        return self.current

    def _schedule_position(self) -> tuple[int, object]:
        scheduler = self._trainer.lr_scheduler
        return id(scheduler), getattr(scheduler, "last_epoch", None)

    def scheduler_has_moved(self) -> bool:
        """Whether an override has stepped the scheduler itself in this step, as a plain torch loop does."""
        now = self._schedule_position()
        is_same_scheduler = self._schedule is not None and now[0] == self._schedule[0]
        return (
            is_same_scheduler
            and now != self._schedule
            and bool(self._trainer._loop_overrides("run_step", "optimizer_step"))
        )

    def _has_gradients(self) -> bool:
        return any(each.grad is not None for group in self._trainer.optimizer.param_groups for each in group["params"])

    def check_before_update(self, step: Step) -> None:
        """Also makes `step.loss` a detached scalar on the trainer's device."""
        self._require_current(step, "apply_gradients")
        loss, device = step.loss, self._trainer._tr_loss.device
        if loss is None and not self._trainer._loop_overrides("compute_gradients"):
            raise self._error("called apply_gradients without setting step.loss")
        if not (loss.numel() == 1 if isinstance(loss, torch.Tensor) else isinstance(loss, (int, float))):
            raise TypeError(
                f"compute_gradients() must return the window's loss as one number, to be set as step.loss, not "
                f"{loss!r:.80}."
            )
        step.loss = loss = torch.as_tensor(loss)
        updates_itself = self._trainer._loop_overrides("optimizer_step") or needs_closure(self._trainer.optimizer)
        if loss.requires_grad and not self._any_ended and not updates_itself and not self._has_gradients():
            raise RuntimeError(
                "The step's loss was never backpropagated, so nothing would be learnt. In compute_gradients, give "
                "each micro-batch's loss to self.backward(loss), or call self.training_step."
            )
        if loss.requires_grad or loss.ndim or loss.device != device:
            step.loss = loss.detach().to(device).reshape(())

    def mark_applied(self) -> None:
        self._applied = True

    def end(self, step: Step) -> None:
        self._require_current(step, "end_step")
        if not self._applied:
            raise self._error("called end_step without apply_gradients")
        if self._step_count_moved():
            raise self._error("changed global_step, which end_step does")
        self.current = self._first_weights = None
        self._trainer._loop_state.time_shares.switch("other")
        self._any_ended, self._global_step = True, self._trainer.state.global_step + (not step.interrupted)

    def check_between_steps(self) -> None:
        step, self.current = self.current, None
        if step is not None and self._applied:
            raise self._error("never called end_step")
        missing = "begin_step" if step is None else "apply_gradients and end_step"
        if self._step_count_moved():
            how = ", which end_step does" if self._any_ended else f" without calling {missing}"
            raise self._error(f"changed global_step{how}")
        if step is not None and not self._any_ended and self._has_gradients():
            raise self._error(f"computed gradients without calling {missing}")
        if self._first_weights is not None and self._first_weights != self._weights():
            raise self._error(f"changed the weights without calling {missing}")

    def check_end_of_epoch(self) -> None:
        if self._any_begun and not self._any_ended:
            raise self._error("began steps for a whole epoch, and never got to apply_gradients and end_step")
        self._global_step = self._first_weights = None

    def check_end_of_run(self) -> None:
        if not self._any_begun and self._may_be_rewritten and self._has_gradients():
            raise self._error("computed gradients, but never made a step")

    def _require_current(self, step: Step, caller: str) -> None:
        if step is None or step is not self.current:
            raise self._error(f"called {caller} without the step that begin_step returns")

    def _error(self, mistake: str) -> RuntimeError:
        phase = "run_step" if self._trainer._loop_overrides("run_step") else "run_epoch"
        return RuntimeError(f"{type(self._trainer).__name__}.{phase} {mistake}. {_THE_CALLS}")
