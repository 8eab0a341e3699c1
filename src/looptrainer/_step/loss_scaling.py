"""Scale each micro-batch's loss to its weight in the window, whatever the installed release would do to it.

A loss gets to the backward pass in one of three ways, and each has its method here:

    Trainer's training_step     `training_step`, with `compute_loss` inside it
    a subclass's own backward   `micro_batch` sets accelerate's divisor as that code expects it
    LoopTrainer.backward        `backward`

Where Trainer's arithmetic is right nothing is added to it, so the result is the same to the bit.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._step.count_probe import built_from, divided_by
from looptrainer._step.gradient_sync import GradientSync
from looptrainer._step.label_weights import LabelWeights, count_labels, weighted
from looptrainer._step.loss_hooks import BatchWeight, LossHooks
from looptrainer._step.loss_origin import marking_outputs, origin
from looptrainer._step.micro_batches import MicroBatch
from looptrainer._step.parameters import ParameterCache
from looptrainer._utils.logging import OnceLogger
from looptrainer.run import Run, Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_OWN_MEAN = (
    "Your loss does not seem to divide by num_items_in_batch, yet the micro-batches of a window are added up, "
    "as in Trainer. If it is a mean over one micro-batch, the gradient is too large by the number of "
    "accumulation steps: set `loss_is_scaled_for_ga = False` on your trainer class. If it allows for accumulation "
    "in another way, set that to True."
)


def _scaled(loss: torch.Tensor, factor: Fraction) -> torch.Tensor:
    return loss if factor == 1 else loss * factor.numerator / factor.denominator


@dataclass
class _Running:
    """The micro-batch that is in the model now.

    Attributes:
        backward_calls: How often `LoopTrainer.backward` had been called before it.
        reached_trainer: Its `training_step` has got as far as Trainer's.
        share: The last loss that `compute_loss` has made sure is a share of the window's.
    """

    batch: MicroBatch
    weight: BatchWeight
    backward_calls: int
    reached_trainer: bool = False
    share: torch.Tensor | None = None

    @property
    def length(self) -> int:
        return len(self.batch.window.batches)


class LossScaler:
    def __init__(
        self,
        trainer: LoopTrainer,
        run: Run,
        weights: LabelWeights,
        hooks: LossHooks,
        gradient_sync: GradientSync,
        parameters: ParameterCache,
        log_once: OnceLogger,
    ) -> None:
        self._trainer, self._run, self._weights, self._hooks = trainer, run, weights, hooks
        self._gradient_sync, self._parameters, self._log_once = gradient_sync, parameters, log_once
        self._accelerate_divisor = trainer.accelerator.gradient_accumulation_steps
        self._window: Window | None = None
        self._step_scope = ExitStack()
        self._running: _Running | None = None
        self._loss_checked = self._loss_is_ours = False

    # A step, and one micro-batch of it

    def begin_step(self, window: Window) -> None:
        """Until `end_step`, a phase may run the model and the backward pass itself."""
        trainer = self._trainer
        self.end_step()
        self._window, trainer.current_gradient_accumulation_steps = window, len(window.batches)
        # Some releases have accelerate divide every loss. Inside the phases none does.
        self._step_scope.enter_context(compat.backward_divisor(trainer, 1))
        may_run_model = trainer._loop_overrides("run_step", "compute_gradients", "optimizer_step")
        if may_run_model and window.num_items is not None and trainer.args.n_gpu <= 1:
            self._step_scope.enter_context(marking_outputs(self._run.model, window))

    def end_step(self) -> None:
        self._window = None
        self._weights.forget_totals()
        self._step_scope.close()

    @contextmanager
    def micro_batch(self, batch: MicroBatch, trains: bool = True) -> Iterator[None]:
        """Around the outermost `training_step` or, unless it `trains`, the outermost `compute_loss`."""
        trainer, length = self._trainer, len(batch.window.batches)
        if batch.position == 0:
            self._weights.forget_totals()
        trainer.current_gradient_accumulation_steps = length
        in_window = cache(partial(self._weights.weight, batch.window, batch.source))

        def in_loss(count: Any) -> Any:
            return in_window() if compat.loss_is_share(trainer, count) else 1

        weight, outer = BatchWeight(in_loss, in_window, trains, batch.factor), self._running
        self._running = _Running(batch, weight, self._hooks.backward_calls)
        try:
            with (
                compat.backward_scaled(trainer.accelerator, batch.factor),
                compat.backward_divisor(
                    trainer, compat.own_backward_divisor(trainer, self._accelerate_divisor, length)
                ),
                self._hooks.in_step(weight),
            ):
                yield
        finally:
            self._running = outer

    def part_of_window_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """Inside `micro_batch`: turn the loss that was returned into a term of the sum that is the window's loss."""
        trainer, running, loss = self._trainer, self._running, loss.detach()
        assert running is not None
        if not running.weight.trains:
            is_share = compat.loss_is_share(trainer, running.batch.window.num_items)
            loss = loss if is_share else loss / running.length
        elif not running.reached_trainer and self._hooks.backward_calls > running.backward_calls:
            loss = weighted(loss, running.weight.in_window())  # It is a mean, and `backward` has scaled its gradient.
        elif not running.reached_trainer:
            if fault := compat.own_backward_fault(trainer, self._accelerate_divisor, running.length):
                self._log_once.warn(
                    f"training_step does its own backward pass, and its scaling is left as is: {fault}."
                )
            loss = _scaled(loss, compat.own_backward_log_factor(trainer, running.length))
        return weighted(loss, running.batch.factor)

    # Trainer's training_step and compute_loss

    def training_step(
        self, trainer_step: Callable[..., torch.Tensor], model: Any, inputs: Any, count: Any
    ) -> torch.Tensor:
        """Call Trainer's `training_step`, with accelerate's divisor set to cancel any error in its scaling."""
        trainer, running = self._trainer, self._running
        if running is None:
            return self._step_of_rewritten_phase(trainer_step, model, inputs, count)
        running.reached_trainer = True
        is_share = compat.loss_is_share(trainer, count)
        parts = 1 if is_share else running.length
        multiplied, divided, result_divided = compat.trainer_divisors(trainer, count, running.length)
        divisor = multiplied * parts / divided
        if divisor != self._accelerate_divisor and not compat.engine_updates(trainer):
            self._report_correction("Trainer gives accumulated micro-batches the wrong weight on this release")
        with (
            self._own_loss_checked(running, count, is_share),
            compat.count_delivered(trainer, count, running.length, self._log_once.corrected),
            compat.backward_divisor(trainer, int(divisor) if divisor.is_integer() else divisor),
            compat.engine_divisor(trainer, divisor),
            self._parameters.training_mode_assumed(),
        ):
            loss = trainer_step(model, inputs, *compat.count_argument(count))
        running.share = None
        return _scaled(loss, Fraction(result_divided, parts))

    def _step_of_rewritten_phase(
        self, trainer_step: Callable[..., torch.Tensor], model: Any, inputs: Any, count: Any
    ) -> torch.Tensor:
        """A phase has called `training_step` itself, so no `micro_batch` is open."""
        if (window := self._window) is None:
            return trainer_step(model, inputs, *compat.count_argument(count))
        # The inputs are copied because the loss may pop the labels, which the weights still need.
        batch = MicroBatch(inputs, copy.copy(inputs), window, position=-1, index=-1)
        with self.micro_batch(batch):
            return self.training_step(trainer_step, model, batch.inputs, window.num_items if count is None else count)

    def compute_loss(self, trainer_loss: Callable[..., Any], model: Any, inputs: Any, outputs: bool, count: Any) -> Any:
        """Call Trainer's `compute_loss`, and turn a mean into a share where a share is due."""
        trainer, running = self._trainer, self._running
        call = partial(trainer_loss, model, inputs, return_outputs=outputs, **compat.count_keyword(count))
        if running is None or not self._may_be_mean(running, count):
            return call()
        smoothed = compat.smoother_lacks_count(trainer) and "labels" in inputs
        if smoothed:
            self._report_correction("Trainer adds up label-smoothed losses without averaging them on this release")
        original = copy.copy(inputs)  # Trainer may pop the labels.
        smoother = partial(self._smoothed_share, running.batch.window, trainer.label_smoother)
        with compat.label_smoother_replaced(trainer, smoother) if smoothed else nullcontext():
            result = call()
        loss = result[0] if outputs else result
        if not smoothed and self._weights.model_drops_count(original, lambda: divided_by(loss, count)):
            self._report_correction("this model ignores num_items_in_batch, and Trainer would add up its mean losses")
            loss = loss / (running.length * compat.rank_factor(trainer))
        running.share = loss
        return (loss, *result[1:]) if outputs else loss

    def _may_be_mean(self, running: _Running, count: Any) -> bool:
        """Whether Trainer expects a share, might get a mean, and the two differ."""
        trainer = self._trainer
        differ = running.length > 1 or compat.rank_factor(trainer) > 1
        users_own = compat.declared_scaling(trainer) is not None or compat.has_loss_function(trainer)
        # Under sequence parallelism a process has a part of each row, which can't be run or counted alone.
        return (
            differ and compat.model_gets_count(trainer, count) and not (users_own or compat.shards_sequences(trainer))
        )

    def _smoothed_share(
        self, window: Window, smoother: Any, outputs: Any, labels: torch.Tensor, shift_labels: bool = False
    ) -> torch.Tensor:
        own, total = count_labels(labels, shift_labels), self._weights.total(window, shift_labels)
        share = smoother(outputs, labels, shift_labels=shift_labels) * own / total.to(own.device)
        return torch.where(own > 0, share, 0.0)  # The mean of no labels is NaN.

    def weigh_mean(self, loss: torch.Tensor, count: Any) -> torch.Tensor:
        """For a `compute_loss` that was written before there was a label count, and so returns a mean."""
        running = self._running
        if running is None or compat.declared_scaling(self._trainer) is not None:
            return loss
        self._loss_is_ours = True
        already_backpropagated = running.weight.trains and not loss.requires_grad
        return loss if already_backpropagated else weighted(loss, running.weight.in_loss(count))

    def _own_loss_checked(self, running: _Running, count: Any, is_share: bool) -> AbstractContextManager[None]:
        """Warn, once, if the user's own loss drops the count. It is left alone, as it may divide in another way."""
        trainer = self._trainer
        if self._loss_checked or running.length == 1 or not is_share or count is None:
            return nullcontext()
        if compat.declared_scaling(trainer) is not None or "loss_and_metrics" in self._hooks.names:
            return nullcontext()
        self._loss_checked = True
        compute_loss = trainer.compute_loss

        def checked(*args: Any, **kwargs: Any) -> Any:
            loss = compute_loss(*args, **kwargs)
            doubtful = torch.is_tensor(loss) and not self._loss_is_ours
            if doubtful and not (built_from(loss, running.share) or divided_by(loss, count)):
                self._log_once.warn(_OWN_MEAN)
            return loss

        return compat.compute_loss_replaced(trainer, checked)

    def _report_correction(self, fault: str) -> None:
        trainer = self._trainer
        whole_in_trainer = trainer.args.gradient_accumulation_steps == 1 and compat.rank_factor(trainer) == 1
        if not (whole_in_trainer and trainer.loop_options.unpad):  # Then the pieces are ours, and Trainer is right.
            self._log_once.corrected(fault)

    # LoopTrainer.backward

    def backward(self, loss: torch.Tensor, batch: Any, retain_graph: bool) -> torch.Tensor:
        running, window = self._running, self._window
        if running is not None and not running.weight.trains:
            return weighted(loss.detach(), running.weight.in_window())
        if not (torch.is_tensor(loss) and loss.requires_grad and loss.numel() == 1):
            raise RuntimeError(f"backward() needs a mean loss that carries a gradient, not {loss!r:.80}.")
        if compat.engine_updates(self._trainer):
            raise RuntimeError("backward() can't be used with DeepSpeed, which updates inside the backward pass.")
        if running is not None:
            weight = running.weight.in_window()
        elif window is None:
            raise RuntimeError("backward() only works during a step: in a loss, or after begin_step in a phase.")
        elif self._weights.weighs_equally(window):
            weight = 1 / len(window.batches)
        else:
            weight = self._weights.weight(window, origin(loss, window) if batch is None else batch)
        scaled = weighted(loss.reshape(()), weight)
        self._hooks.backward_calls += 1
        self._loss_is_ours = True
        self._gradient_sync.note_own_backward()
        compat.backward(self._trainer, scaled, retain_graph)
        return scaled.detach()
