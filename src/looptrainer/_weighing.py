"""Give each micro-batch its true weight in the window, whatever the installed release would give it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size

from looptrainer import compat
from looptrainer._count_use import built_from, depends_on, divided_by
from looptrainer._inventory import Inventory
from looptrainer._metrics import Metrics
from looptrainer._notices import Notices
from looptrainer._shadow import shadow
from looptrainer.run import Window

_OWN_MEAN = (
    "Your loss does not seem to divide by num_items_in_batch, yet the micro-batches of a window are added up, "
    "as on stock Trainer. If it is a mean over one micro-batch, the gradient is too large by the number of "
    "accumulation steps: set `loss_is_scaled_for_ga = False` on your trainer class. If it allows for accumulation "
    "in another way, set that to True."
)


def _scaled(loss: torch.Tensor, factor: Fraction) -> torch.Tensor:
    return loss if factor == 1 else loss * factor.numerator / factor.denominator


class Weighing:
    """Stands on both sides of a subclass's `training_step` and `compute_loss`.

    `run_batch` calls the outermost `training_step`. `training_step` and `compute_loss` are reached
    from there, if the subclass calls `super()`, and call stock's. Where stock's arithmetic is right
    they add no operation to it, so the result is stock's to the bit.

    Attributes:
        active: A micro-batch of the loop is running.
    """

    def __init__(self, trainer: Any, notices: Notices, metrics: Metrics, inventory: Inventory) -> None:
        self._trainer, self._notices, self._metrics, self._inventory = trainer, notices, metrics, inventory
        self._stock_divisor = trainer.accelerator.gradient_accumulation_steps
        self._window = Window([])
        self._reached_stock = False
        self._model_uses_count: bool | None = None
        self._loss_checked = self._loss_trusted = False
        self._share: torch.Tensor | None = None  # the last loss that compute_loss vouched for
        self._totals: dict[tuple[int, bool], torch.Tensor] = {}
        self._shifts: bool | None = None
        self.active = False

    @property
    def _length(self) -> int:
        return len(self._window.batches)

    @property
    def _share_is_partial(self) -> bool:
        """Whether a micro-batch's mean differs from its share of the window."""
        return self._length > 1 or compat.rank_factor(self._trainer) > 1

    def _corrected(self, fault: str) -> None:
        trainer = self._trainer
        whole_on_stock = trainer.args.gradient_accumulation_steps == 1 and compat.rank_factor(trainer) == 1
        if not (whole_on_stock and trainer.loop_options.unpad):  # then the pieces are ours, and stock is right
            self._notices.corrected(fault)

    @contextmanager
    def weighing(self, window: Window) -> Iterator[None]:
        """One pass over a window."""
        self._window, self._totals, self.active = window, {}, True
        self._trainer.current_gradient_accumulation_steps = len(window.batches)
        try:
            yield
        finally:
            self._window, self._totals, self.active = Window([]), {}, False
            self._trainer.accelerator.sync_gradients = True

    def run_batch(self, model: Any, inputs: Any) -> tuple[torch.Tensor, bool]:
        """Call `training_step`; return its result, and whether that went through stock's and so was scaled by us."""
        trainer = self._trainer
        self._reached_stock = False
        with compat.backward_divisor(trainer, compat.own_backward_divisor(self._stock_divisor, self._length)):
            loss: torch.Tensor = trainer.training_step(model, inputs, *compat.count_argument(self._window.num_items))
        return loss.detach(), self._reached_stock

    def own_backward_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """The part of the window's loss for a `training_step` that called `accelerator.backward` itself."""
        if fault := compat.own_backward_fault(self._stock_divisor, self._length):
            self._notices.warn(f"training_step does its own backward pass, and its scaling is left as is: {fault}.")
        return _scaled(loss, compat.own_backward_log_factor(self._trainer, self._length))

    def training_step(self, stock_step: Callable[..., Any], model: Any, inputs: Any, count: Any) -> Any:
        """Call stock's `training_step`, with accelerate set to cancel any error in its scaling."""
        trainer = self._trainer
        self._reached_stock = True
        is_share = compat.loss_is_share(trainer, count)
        parts = 1 if is_share else self._length
        multiplied, divided, result_divided = compat.stock_divisors(trainer, count, self._length)
        divisor = multiplied * parts / divided
        if divisor != self._stock_divisor and not trainer.is_deepspeed_enabled:
            self._corrected("stock gives accumulated micro-batches the wrong weight on this release")
        with (
            self._own_loss_checked(count, is_share),
            compat.count_delivered(trainer, count, self._length, self._notices.corrected),
            compat.backward_divisor(trainer, int(divisor) if divisor.is_integer() else divisor),
            compat.engine_divisor(trainer, divisor),
            self._inventory.training_assumed(),
        ):
            loss = stock_step(model, inputs, *compat.count_argument(count))
        self._share = None
        return loss if result_divided == parts else _scaled(loss, Fraction(result_divided, parts))

    def _own_loss_checked(self, count: Any, is_share: bool) -> AbstractContextManager[None]:
        """Warn, once, if the user's own loss drops the count. It is left alone: it may divide in another way."""
        trainer = self._trainer
        if self._loss_checked or self._length == 1 or not is_share or count is None:
            return nullcontext()
        if compat.declared_scaling(trainer) is not None:
            return nullcontext()
        self._loss_checked = True
        compute_loss = trainer.compute_loss

        def checked(*args: Any, **kwargs: Any) -> Any:
            loss = compute_loss(*args, **kwargs)
            doubtful = torch.is_tensor(loss) and not self._loss_trusted
            if doubtful and not (built_from(loss, self._share) or divided_by(loss, count)):
                self._notices.warn(_OWN_MEAN)
            return loss

        return shadow(trainer, "compute_loss", checked)

    def compute_loss(self, stock_loss: Callable[..., Any], model: Any, inputs: Any, outputs: bool, count: Any) -> Any:
        """Call stock's `compute_loss`, and turn a mean into a share where a share is due."""
        trainer = self._trainer

        call = partial(stock_loss, model, inputs, return_outputs=outputs, **compat.count_keyword(count))
        if not (self._share_is_partial and compat.model_gets_count(trainer, count)):
            return call()
        ours_to_mend = compat.declared_scaling(trainer) is None and not compat.has_loss_function(trainer)
        ours_to_mend &= not compat.shards_sequences(trainer)  # a part of a row can't be run or counted alone
        if not ours_to_mend:
            return call()
        smoothed = compat.smoother_lacks_count(trainer) and "labels" in inputs
        if smoothed:
            self._corrected("stock adds up label-smoothed losses without averaging them on this release")
        original = copy.copy(inputs)  # stock may pop the labels
        smoother = partial(self._smoothed_share, trainer.label_smoother)
        with shadow(trainer, "label_smoother", smoother) if smoothed else nullcontext():
            result = call()
        loss = result[0] if outputs else result
        if not smoothed and self._model_drops_count(original, lambda: divided_by(loss, count)):
            self._corrected("this model ignores num_items_in_batch, and stock would add up its mean losses")
            loss = loss / (self._length * compat.rank_factor(trainer))
        self._share = loss
        return (loss, *result[1:]) if outputs else loss

    def _model_drops_count(self, inputs: Any, seen_in: Callable[[], bool] = lambda: False) -> bool:
        trainer = self._trainer

        def loss_of(model: Any, inputs: Any, count: Any) -> Any:
            return Trainer.compute_loss(trainer, model, trainer._prepare_input(inputs), **compat.count_keyword(count))

        if self._model_uses_count is None:
            model = compat.uncompiled(trainer.model)  # not worth compiling for
            with self._metrics.diverted():
                self._model_uses_count = seen_in() or depends_on(loss_of, model, inputs, trainer.args.device)
        return self._model_uses_count is False

    def _smoothed_share(self, smoother: Any, outputs: Any, labels: torch.Tensor, shift_labels: bool = False) -> Any:
        own, total = labelled(labels, shift_labels), self._total(self._window, shift_labels)
        share = smoother(outputs, labels, shift_labels=shift_labels) * own / total.to(own.device)
        return torch.where(own > 0, share, 0.0)  # the mean of no labels is NaN

    def weighs_equally(self, window: Window) -> bool:
        """Whether this window's micro-batches weigh the same, rather than by their labels."""
        trainer, count = self._trainer, window.num_items
        alone = len(window.batches) == 1 and not compat.counts_over_ranks(trainer)
        if alone or count is None or not compat.loss_is_share(trainer, count) or "labels" not in window.batches[0]:
            return True
        if compat.declared_scaling(trainer) or compat.has_loss_function(trainer) or trainer.label_smoother is not None:
            return False
        return self._model_drops_count(window.batches[0])

    def adds_up(self, window: Window) -> bool:
        """Whether each micro-batch's loss is divided by the window's count, so that any cut of it gives one sum."""
        shares = window.num_items is not None and compat.loss_is_share(self._trainer, window.num_items)
        return shares and ("labels" not in window.batches[0] or not self.weighs_equally(window))

    def weight(self, window: Window, batch: Any) -> torch.Tensor | float:
        """The factor for a mean over `batch`, such that the average over processes is the window's mean."""
        trainer = self._trainer
        if self.weighs_equally(window):
            return 1 / len(window.batches)
        if self._shifts is None:
            self._shifts = compat.predicts_next_token(trainer)
        total = self._total(window, self._shifts).clamp(min=1)
        ranks = trainer.accelerator.num_processes if compat.counts_over_ranks(trainer) else 1
        return labelled(batch["labels"], self._shifts).to(total.device) * int(ranks) / total

    def _total(self, window: Window, shift: bool) -> torch.Tensor:
        """The labels that are predicted. Stock's own count may include a row's first, which is not."""
        if (id(window), shift) not in self._totals:
            trainer = self._trainer
            total = torch.stack([labelled(batch["labels"], shift) for batch in window.batches]).sum()
            total = total.to(trainer.args.device)
            over_ranks = compat.counts_over_ranks(trainer)
            self._totals[id(window), shift] = trainer.accelerator.gather(total).sum() if over_ranks else total
        return self._totals[id(window), shift]

    def forget_totals(self) -> None:
        self._totals = {}

    def trust_loss(self) -> None:
        """The loss is scaled by us, so there is nothing to warn about."""
        self._loss_trusted = True


def labelled(labels: torch.Tensor, shift: bool) -> torch.Tensor:
    return (labels[..., 1:] if shift else labels).ne(-100).sum()


def terms(trainer: Any, batch: Any) -> int:
    """What the batch's mean loss is a mean over: its labels, or else its rows."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not torch.is_tensor(labels) or labels.is_floating_point():
        return int(find_batch_size(labels if torch.is_tensor(labels) else batch) or 1)
    return int(labelled(labels, shift=labels.ndim > 1 and compat.predicts_next_token(trainer)))
