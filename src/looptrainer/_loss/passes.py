"""Run a pass over a window, and correct it if it was weighted by a wrong total. Follow a phase's own passes too."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import torch

from looptrainer import compat
from looptrainer._loss.hooks import LossHooks
from looptrainer._loss.operations import MIXED
from looptrainer._loss.probe import undecided
from looptrainer._loss.reader import Reading
from looptrainer._loss.side_effects import side_effects_undone, snapshot, unrecorded
from looptrainer._loss.terms import PerRow
from looptrainer._loss.totals import Outcome
from looptrainer._loss.weights import LossWeights, Pass
from looptrainer._step.micro_batches import MicroBatch
from looptrainer._utils.batches import count_rows, has_token_labels
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.modules import leaves
from looptrainer.run import Run, Step, Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

Phase = TypeVar("Phase", bound=Callable[..., torch.Tensor])
_UNKNOWN_TOTAL = "a term is a mean over a count that can't be computed from the batch alone"


def with_true_totals(phase: Phase) -> Phase:
    """If a mean's count could not be predicted, rescale what this phase has computed, or else run it again."""

    @functools.wraps(phase)
    def corrected(self: LoopTrainer, run: Run, window: Window) -> torch.Tensor:
        return self._loop_parts.loss.run_pass(functools.partial(phase, self, run, window))

    return cast("Phase", corrected)


class LastPass(NamedTuple):
    done: Pass
    outcome: Outcome | None
    is_exact: bool


class LossScaler:
    """What the phases call to have their losses weighted.

    Attributes:
        last: In a session, the last pass, with what it has shown and whether its gradient is exact.
    """

    def __init__(
        self,
        trainer: LoopTrainer,
        run: Run,
        weights: LossWeights,
        hooks: LossHooks,
        parameters: Callable[[], Sequence[torch.Tensor]],
        log_once: OnceLogger,
    ) -> None:
        self._trainer, self._run, self.weights, self._hooks = trainer, run, weights, hooks
        self._parameters, self._log_once, self._ranks = parameters, log_once, Collectives(trainer.accelerator)
        self._window: Window | None = None
        self._step_scope, self._following = ExitStack(), ExitStack()
        self._is_following = self._ran_default_pass = False
        self._expects_backward = self._expects_second_run = True
        self._known: dict[str, float] | None = None
        self._gradients_before: list[torch.Tensor | None] | None = None
        self._trains, self._has_run_twice = True, False
        self._phase_pass: Pass | None = None
        self._phase_readings: dict[int, Reading] = {}
        self._phase_calls = 0
        self.last: LastPass | None = None

    # A step

    def begin_step(self, window: Window) -> None:
        """Until `end_step`, a phase may run the model and the backward pass itself."""
        trainer = self._trainer
        self.end_step()
        self._window, trainer.current_gradient_accumulation_steps = window, len(window.batches)
        # Some releases have accelerate divide every loss. Inside the phases none does.
        self._step_scope.enter_context(compat.backward_divisor(trainer, 1))
        if trainer._loop_overrides("run_step", "compute_gradients", "optimizer_step"):
            self._step_scope.enter_context(self._traced_once_called(window))
            if self._expects_backward:  # Then what the phase does to a batch before it calls the model is seen too.
                self._follow()
        self._expects_backward = False

    def end_step(self) -> None:
        if self._window is None and self.weights.trace.is_empty:
            return
        self._stop_following()
        self._step_scope.close()
        self._window = self._phase_pass = None
        self._phase_readings, self._phase_calls, self._ran_default_pass = {}, 0, False
        self.weights.new_trace()

    # The default phases' passes

    def run_pass(self, phase: Callable[[], torch.Tensor]) -> torch.Tensor:
        self._stop_following()
        weights, outer = self.weights, (self.weights.current, self._known, self._gradients_before, self._trains)
        weights.current = self._known = self._gradients_before = None
        try:
            return self._corrected(phase)
        finally:
            weights.current, self._known, self._gradients_before, self._trains = outer

    def _corrected(self, phase: Callable[[], torch.Tensor]) -> torch.Tensor:
        weights, step = self.weights, self._run.step
        # A replay's second run would rewind the trainer's counters once more, and so leave none counted.
        can_rewind = self._expects_second_run and not self._trainer._loop_parts.replay.enabled
        rewind = snapshot(self._trainer, self._hooks.loss_fn) if can_rewind else None
        loss, self._expects_second_run = phase(), self._expects_second_run and self._has_run_twice
        while (done := weights.current) is not None and not (self._window and step and step.interrupted):
            outcome = weights.settle(done)
            is_exact = outcome is None or outcome.factor == 1
            # A session can't take one call's gradient out again, and runs its whole window at the update.
            is_left_to_session = weights.in_session and self._trains and self._gradients_before is not None
            self.last = LastPass(done, outcome, is_exact or not is_left_to_session) if weights.in_session else None
            if outcome is None or is_exact or is_left_to_session:
                break
            if self._trains and compat.engine_updates(self._trainer):
                raise undecided(f"{_UNKNOWN_TOTAL}, and DeepSpeed has made its update with an estimate")
            if outcome.factor is not None:
                self._rescale(outcome.factor)
                return loss * outcome.factor
            if self._known is not None:  # The counts are random, and a third run would come no closer.
                break
            loss = self._second_run(phase, outcome, rewind)
        return loss

    def _second_run(
        self, phase: Callable[[], torch.Tensor], outcome: Outcome, rewind: Callable[[], None] | None
    ) -> torch.Tensor:
        """Only one of the two runs leaves its side effects: the second, if the first can be rewound."""
        if outcome.mispredicted:
            self._expects_second_run = self._has_run_twice = True
            self._log_once.warn(
                f"Each window is run twice, as {_UNKNOWN_TOTAL} and the loss has other terms beside it. To save "
                "that, tell looptrainer.declare_reduction a function of the batch that gives the count."
            )
        self._rescale(0)
        self.weights.current, self._known = None, None if outcome.must_repeat else outcome.totals
        if rewind is None:
            with side_effects_undone(self._trainer, self._hooks.loss_fn):
                return phase()
        rewind()
        with unrecorded(self._trainer):
            return phase()

    def _rescale(self, factor: float) -> None:
        """Multiply the gradient that this pass has added."""
        parameters = self._parameters() if self._trains else ()
        for parameter, before in zip(parameters, self._gradients_before or [None] * len(parameters), strict=True):
            if parameter.grad is None or factor == 0:
                parameter.grad = None if before is None else before.clone()
            elif before is None:
                parameter.grad.mul_(factor)
            else:
                parameter.grad.sub_(before).mul_(factor).add_(before)

    def micro_batch(self, batch: MicroBatch, trains: bool = True) -> AbstractContextManager[Any]:
        """Weight the loss that is computed inside this. It yields the label count to give that loss."""
        weights = self.weights
        if weights.current is None:
            weights.current, self._trains = weights.new_pass(batch.window, self._known), trains
            self._ran_default_pass |= trains
            if trains and weights.current.term is None and self._gradients_before is None:
                self._keep_gradients()
        return weights.micro_batch(batch, trains)

    def _keep_gradients(self) -> None:
        """Those from before the pass, of which there usually are none, must not be corrected with it."""
        gradients = [parameter.grad for parameter in self._parameters()]
        if any(each is not None for each in gradients):
            copies = not self.weights.in_session
            self._gradients_before = [each.clone() if copies and each is not None else None for each in gradients]

    def part_of_window_loss(self, loss: torch.Tensor) -> torch.Tensor:
        return self.weights.part_of_window_loss(loss)

    # A phase that runs the micro-batches itself

    @contextmanager
    def _in_phase_pass(self, window: Window) -> Iterator[None]:
        weights, outer = self.weights, self.weights.current
        self._phase_pass = weights.current = self._phase_pass or weights.new_pass(window, may_remember=False)
        try:
            yield
        finally:
            weights.current = outer

    def training_step(
        self, trainer_step: Callable[..., torch.Tensor], model: Any, inputs: Any, count: Any
    ) -> torch.Tensor:
        """`LoopTrainer.training_step`."""
        weights, window = self.weights, self._window
        if weights.reading is not None:
            return weights.training_step(trainer_step, model, inputs, count)
        if window is None:
            return trainer_step(model, inputs, *compat.count_argument(count))
        position = self._position(inputs, window)
        position = self._phase_calls % len(window.batches) if position is None else position
        self._phase_calls += 1
        # The inputs are copied because the loss may pop the labels, which the weights still need.
        batch = MicroBatch(inputs, copy.copy(inputs), window, position, position)
        with self._in_phase_pass(window), weights.micro_batch(batch) as own_count:
            return weights.training_step(trainer_step, model, batch.inputs, own_count)

    def backward(self, loss: torch.Tensor, batch: Any, retain_graph: bool) -> torch.Tensor:
        """`LoopTrainer.backward`."""
        weights, window = self.weights, self._window
        trains = weights.reading is None or (weights.reading.trains and not weights.is_probing)
        if not (torch.is_tensor(loss) and loss.numel() == 1 and (loss.requires_grad or not trains)):
            raise RuntimeError(f"backward() needs a loss of one number that carries a gradient, not {loss!r:.80}.")
        if trains and compat.engine_updates(self._trainer):
            raise RuntimeError("backward() can't be used with DeepSpeed, which updates inside the backward pass.")
        if weights.reading is not None:
            return weights.backward(loss, weights.reading, retain_graph)
        if window is None:
            raise RuntimeError("backward() only works during a step: in a loss, or after begin_step in a phase.")
        self._expects_backward = True
        position = weights.trace.batch_of(loss) if batch is None else self._position(batch, window)
        if position in (None, MIXED):
            position = self._any_position(window)
        assert position is not None
        with self._in_phase_pass(window):
            assert weights.current is not None
            trace = weights.trace if weights.current.term is None else None
            reading = Reading(window.batches[position], position, None, trace, can_probe=False)
            return weights.backward(loss, self._phase_readings.setdefault(position, reading), retain_graph)

    def _position(self, batch: Any, window: Window) -> int | None:
        found = next((index for index, each in enumerate(window.batches) if each is batch), None)
        return self.weights.trace.batch_of(batch) if found is None else found

    def _any_position(self, window: Window) -> int:
        """Where all micro-batches are alike, it doesn't matter which one a loss is from."""
        alike = len(set(map(count_rows, window.batches))) == 1 and not has_token_labels(window.batches[0])
        if len(window.batches) > 1 and not alike:
            raise RuntimeError(
                "backward() takes the loss of one micro-batch and weights it by that batch's rows or labels, but it "
                "can't tell which batch this loss is from. Name it: self.backward(loss, batch). For a loss over the "
                "whole window, call self.accelerator.backward(loss)."
            )
        self._phase_calls += 1
        return (self._phase_calls - 1) % len(window.batches)

    @contextmanager
    def _traced_once_called(self, window: Window) -> Iterator[None]:
        """Start the trace when a phase calls the model itself. One that only calls `super()` pays nothing."""
        weights, mode = self.weights, compat.current_function_mode()
        model = compat.outermost_eager_module(self._trainer, self._run.model)
        for position, batch in enumerate(window.batches):
            weights.trace.add_batch(batch, position)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if weights.reading is not None or weights.current is not None or not torch.is_grad_enabled():
                return unfollowed(*args, **kwargs)
            trace = weights.trace
            # Inside another mode's block, that mode would later be left in place of ours.
            if not self._is_following and compat.current_function_mode() is mode:
                self._follow()
            with trace.paused():
                trace.rows = count_rows(kwargs or list(args)[:1])
                for tensor in leaves((args, kwargs)):
                    if torch.is_tensor(tensor) and tensor.ndim and trace.tag(tensor) is None:
                        trace.set(tensor, PerRow())
            return unfollowed(*args, **kwargs)

        with weights.skipping_backbones():
            unfollowed = model.forward
            with compat.forward_replaced(model, forward, like=unfollowed):
                yield

    def _follow(self) -> None:
        self._is_following = True
        self._following.enter_context(self.weights.trace.running())

    def _stop_following(self) -> None:
        if self._is_following:
            self._following.close()
            self._is_following = False

    def finish_for_overrides(self, step: Step) -> None:
        """Before clipping: check the totals by which a phase's own passes were weighted."""
        self._stop_following()
        done, self._phase_pass = self._phase_pass, None
        outcome = None if done is None or step.interrupted else self.weights.settle(done)
        if outcome is None or outcome.factor == 1:
            return
        if outcome.factor is None or self._ran_default_pass:
            raise undecided(f"{_UNKNOWN_TOTAL}, and a rewritten phase can't be run again with the true one")
        self._gradients_before, self._trains = None, True
        self._rescale(outcome.factor)
        step.loss = torch.as_tensor(step.loss) * outcome.factor
