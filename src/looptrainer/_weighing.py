"""Give each micro-batch its true weight in the window, whatever the installed release would give it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fractions import Fraction
from functools import partial
from typing import Any

import torch

from looptrainer import compat
from looptrainer._count_use import built_from, depends_on, divided_by
from looptrainer._notices import Notices
from looptrainer._shadow import shadow
from looptrainer.run import Window

_OWN_MEAN = (
    "Your loss does not seem to divide by num_items_in_batch, yet the micro-batches of a window are added up, "
    "as on stock Trainer. If it is a mean over one micro-batch, the gradient is too large by the number of "
    "accumulation steps: set `loss_is_scaled_for_ga = False` on your trainer class. If it allows for accumulation "
    "in another way, set that to True."
)


def _scaled(loss: Any, factor: Fraction) -> Any:
    return loss if factor == 1 else loss * factor.numerator / factor.denominator


class Weighing:
    """Stands on both sides of a subclass's `training_step` and `compute_loss`.

    `run_batch` calls the outermost `training_step`. `training_step` and `compute_loss` are reached
    from there, if the subclass calls `super()`, and call stock's. Where stock's arithmetic is right
    they add no operation to it, so the result is stock's to the bit.

    Attributes:
        active: A micro-batch of the loop is running.
    """

    def __init__(self, trainer: Any, notices: Notices) -> None:
        self._trainer, self._notices = trainer, notices
        self._stock_divisor = trainer.accelerator.gradient_accumulation_steps
        self._window = Window([])
        self._reached_stock = False
        self._model_uses_count: bool | None = None
        self._loss_checked = False
        self._share: torch.Tensor | None = None  # the last loss that compute_loss vouched for
        self._smoothed_total: Any = None
        self.active = False

    @property
    def _length(self) -> int:
        return len(self._window.batches)

    @property
    def _share_is_partial(self) -> bool:
        """Whether a micro-batch's mean differs from its share of the window."""
        return self._length > 1 or compat.rank_factor(self._trainer) > 1

    @contextmanager
    def weighing(self, window: Window) -> Iterator[None]:
        """One pass over a window."""
        self._window, self._smoothed_total, self.active = window, None, True
        self._trainer.current_gradient_accumulation_steps = len(window.batches)
        try:
            yield
        finally:
            self._window, self.active = Window([]), False
            self._trainer.accelerator.sync_gradients = True

    def run_batch(self, model: Any, inputs: Any) -> torch.Tensor:
        """Backpropagate one micro-batch; return its part of the window's loss."""
        trainer = self._trainer
        self._reached_stock = False
        with compat.backward_divisor(trainer, compat.own_backward_divisor(self._stock_divisor, self._length)):
            loss: torch.Tensor = trainer.training_step(model, inputs, *compat.count_argument(self._window.num_items))
        if not self._reached_stock:
            if fault := compat.own_backward_fault(self._stock_divisor, self._length):
                self._notices.warn(f"training_step does its own backward pass, and its scaling is left as is: {fault}.")
            loss = _scaled(loss, compat.own_backward_log_factor(trainer, self._length))
        return loss.detach()

    def training_step(self, stock_step: Callable[..., Any], model: Any, inputs: Any, count: Any) -> Any:
        """Call stock's `training_step`, with accelerate set to cancel any error in its scaling."""
        trainer = self._trainer
        self._reached_stock = True
        is_share = compat.loss_is_share(trainer, count)
        weight = Fraction(1, 1 if is_share else self._length)
        before_backward, in_result = compat.stock_factors(trainer, count, self._length)
        divisor = before_backward / weight
        if divisor != self._stock_divisor and not trainer.is_deepspeed_enabled:
            self._notices.corrected("stock gives accumulated micro-batches the wrong weight on this release")
        with (
            self._own_loss_checked(count, is_share),
            compat.count_delivered(trainer, count, self._length, self._notices.corrected),
            compat.backward_divisor(trainer, int(divisor) if divisor.denominator == 1 else float(divisor)),
        ):
            loss = stock_step(model, inputs, *compat.count_argument(count))
        self._share = None
        return _scaled(loss, weight / in_result)

    def _own_loss_checked(self, count: Any, is_share: bool) -> AbstractContextManager[None]:
        """Warn, once, if the user's own loss drops the count. It is left alone: it may divide in another way."""
        trainer = self._trainer
        undeclared_share = is_share and count is not None and compat.declared_scaling(trainer) is None
        if self._loss_checked or not undeclared_share or self._length == 1:
            return nullcontext()
        self._loss_checked = True
        compute_loss = trainer.compute_loss

        def checked(*args: Any, **kwargs: Any) -> Any:
            loss = compute_loss(*args, **kwargs)
            if torch.is_tensor(loss) and not (built_from(loss, self._share) or divided_by(loss, count)):
                self._notices.warn(_OWN_MEAN)
            return loss

        return shadow(trainer, "compute_loss", checked)

    def compute_loss(self, stock_loss: Callable[..., Any], model: Any, inputs: Any, outputs: bool, count: Any) -> Any:
        """Call stock's `compute_loss`, and turn a mean into a share where a share is due."""
        trainer = self._trainer

        def call(model: Any, inputs: Any, count: Any, outputs: bool = False) -> Any:
            return stock_loss(model, inputs, return_outputs=outputs, **compat.count_keyword(count))

        ours_to_mend = compat.declared_scaling(trainer) is None and not compat.has_loss_function(trainer)
        if not (ours_to_mend and compat.model_gets_count(trainer, count) and self._share_is_partial):
            return call(model, inputs, count, outputs)
        smoothed = compat.smoother_lacks_count(trainer) and "labels" in inputs
        if smoothed:
            self._notices.corrected("stock adds up label-smoothed losses without averaging them on this release")
        original = copy.copy(inputs)  # stock may pop the labels
        with shadow(trainer, "label_smoother", self._share_smoother()) if smoothed else nullcontext():
            result = call(model, inputs, count, outputs)
        loss = result[0] if outputs else result
        if not smoothed and self._model_drops_count(call, original, loss, count):
            self._notices.corrected("this model ignores num_items_in_batch, and stock would add up its mean losses")
            loss = loss / (self._length * compat.rank_factor(trainer))
        self._share = loss
        return (loss, *result[1:]) if outputs else loss

    def _model_drops_count(self, loss_of: Callable[..., Any], inputs: Any, loss: torch.Tensor, count: Any) -> bool:
        if self._model_uses_count is None:
            model = compat.uncompiled(self._trainer.model)
            device = self._trainer.args.device
            self._model_uses_count = divided_by(loss, count) or depends_on(loss_of, model, inputs, device)
        return self._model_uses_count is False

    def _share_smoother(self) -> Callable[..., Any]:
        return partial(self._smoothed_share, self._trainer.label_smoother)

    def _smoothed_share(self, smoother: Any, outputs: Any, labels: torch.Tensor, shift_labels: bool = False) -> Any:
        def count(of: torch.Tensor) -> torch.Tensor:
            return (of[..., 1:] if shift_labels else of).ne(smoother.ignore_index).sum().to(labels.device)

        if self._smoothed_total is None:
            total = torch.stack([count(batch["labels"]) for batch in self._window.batches]).sum()
            over_ranks = compat.counts_over_ranks(self._trainer)
            self._smoothed_total = self._trainer.accelerator.gather(total).sum() if over_ranks else total
        own = count(labels)
        share = smoother(outputs, labels, shift_labels=shift_labels) * own / self._smoothed_total
        return torch.where(own > 0, share, 0.0)  # the mean of no labels is NaN
