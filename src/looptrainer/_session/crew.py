"""A run whose windows arrive a call at a time, and whose owner says when to update."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers.trainer_utils import TrainOutput

from looptrainer import compat
from looptrainer._crew import Crew
from looptrainer._cut import Cut
from looptrainer._generators import draws_undone
from looptrainer._modules import evaluating
from looptrainer._objective import HOOKS
from looptrainer._ranks import Ranks
from looptrainer._shadow import shadow
from looptrainer._weighing import terms
from looptrainer.run import Window

LossFunction = Callable[[torch.nn.Module, Any], Any]


@dataclass
class Pending:
    """What the calls since the last update have left.

    Attributes:
        unit: The first call's weight. The gradients and `losses` are sums of means, each times its weight over this,
            so that a single call's are `train()`'s to the bit.
        weight: Of all the calls.
    """

    batches: list[Any] = field(default_factory=list)
    num_items: Any = None
    losses: list[torch.Tensor] = field(default_factory=list)
    unit: float = 0
    weight: float = 0
    loss_fn: LossFunction | None = None


class SessionCrew(Crew):
    """`run_step` makes the update, as in `train()`. It finds the gradients of the window's batches already there."""

    in_session = True

    def begin(self) -> None:
        """After `init_state`."""
        self._wire()
        self.trained.update()
        self._announced = False
        self._scale, self._made, self._waiting = 1.0, list[torch.Tensor](), False
        self._rate: float | None = None
        self._samples = None
        self._guard.be_strict()
        self.ledger.finish_every_window()
        if self.unpadder:
            self.unpadder.by_label = True
        self.drop_pending()

    def announce(self) -> None:
        """Fire `on_train_begin`, once. As in `train()`, that comes after anything has been loaded."""
        if not self._announced:
            self._announced = True
            with draws_undone(self._trainer.args.device):  # a loaded session hears it later than the saved one did
                compat.fire(self._trainer, "on_train_begin")
            self._wire()

    def drop_pending(self) -> None:
        self.pending = Pending()
        self.zero_gradients()
        with suppress(AssertionError):  # a scaler that was cut off in the middle of unscaling
            compat.finish_scaler(self._trainer)

    @property
    def defers(self) -> bool:
        """Such a phase is written for a whole window (SAM's gradient is no sum over parts), so it waits for one."""
        return self.needs_closure or self.overrides("run_step", "compute_gradients", "optimizer_step")

    def has_loss(self, window: Window) -> bool:
        """False where only an override of `compute_gradients` can know the loss of such batches."""
        trainer, batch = self._trainer, window.batches[0]
        labelled = isinstance(batch, Mapping) and any("label" in key or key in trainer.label_names for key in batch)
        return labelled or self.overrides("compute_loss", "loss_and_metrics") or not self.overrides("compute_gradients")

    @property
    def declared(self) -> list[dict[str, Any]]:
        return self._handover.declared

    # The calls

    def measure(self, window: Window, loss_fn: LossFunction | None) -> tuple[float, dict[str, float]]:
        """The loss and its metrics, without gradients or dropout."""
        trainer, model = self._trainer, self._run.model
        with self._call(loss_fn) as metrics, evaluating(model), self.passes.step(window):
            loss = trainer.window_loss(self._run, window)
        return loss.item(), metrics

    def backpropagate(self, window: Window, loss_fn: LossFunction | None) -> tuple[float, dict[str, float]]:
        """Add the window's gradient to those that are pending."""
        pending = self.pending
        self._begin_step()
        with self._call(loss_fn, logged=True) as metrics:
            weight = self._weight(window)
            scale = weight / (pending.unit or weight)
            with shadow(self, "_scale", scale), self.passes.step(window):
                loss = self._trainer.compute_gradients(self._run, window)
        pending.losses += self._made
        pending.unit, pending.weight = pending.unit or weight, pending.weight + weight
        return loss.item() / scale, metrics

    def keep(self, window: Window, loss_fn: LossFunction | None) -> None:
        pending = self.pending
        earlier = pending.num_items if pending.batches else 0
        pending.num_items = None if earlier is None or window.num_items is None else earlier + window.num_items
        pending.batches += window.batches
        pending.loss_fn = loss_fn if self.defers else None

    def make_update(self, rate: float | None) -> None:
        trainer, pending = self._trainer, self.pending
        self._run.position = (trainer.state.global_step + 1) * trainer.args.gradient_accumulation_steps
        with self._loss_replaced(pending.loss_fn), shadow(self, "_rate", rate):
            self._waiting = not self.defers
            trainer.run_step(self._run, Window(pending.batches, pending.num_items))
        self.pending = Pending()

    @contextmanager
    def _call(self, loss_fn: LossFunction | None, logged: bool = False) -> Iterator[dict[str, float]]:
        """Yields a dict that gets the call's own metrics."""
        metrics, results = self._residents.metrics, dict[str, float]()
        try:
            with self._loss_replaced(loss_fn), metrics.diverted() as tally:
                yield results
        finally:
            self._forget_pieces()
        if logged:
            metrics.training.merge(tally)
        results.update(tally.flush(Ranks(self._trainer.accelerator)))

    @contextmanager
    def _loss_replaced(self, loss_fn: LossFunction | None) -> Iterator[None]:
        def loss_and_metrics(model: torch.nn.Module, inputs: Any) -> Any:
            assert loss_fn is not None
            result = loss_fn(model, inputs)
            return result if isinstance(result, tuple) else (result, {})

        with ExitStack() as stack:
            if loss_fn is not None:
                self.weighing.trust_loss()
                hooks = [name for name in HOOKS if name == "loss_and_metrics" or name in self.own]
                stack.enter_context(shadow(self._trainer, "loss_and_metrics", loss_and_metrics))
                stack.enter_context(shadow(self.passes.objective, "hooks", hooks))
                stack.enter_context(shadow(self, "unpadder", None))
                # Or the model would be tried on labels that are not meant for it, to see if it uses their count.
                stack.enter_context(shadow(self._trainer, "model_accepts_loss_kwargs", False))
            yield

    # Weighing

    def _adds_up(self, window: Window) -> bool:
        if window.num_items is None:
            return False
        if compat.fuses_head(self._trainer) and not self.passes.objective.hooks:
            return True
        return self.weighing.adds_up(Window(window.batches[:1] * 2, window.num_items))

    def _weight(self, window: Window) -> float:
        """What the window's loss is divided by."""
        if window.num_items is not None and not self.passes.objective.hooks and self._adds_up(window):
            return float(window.num_items)
        return sum(terms(self._trainer, batch) for batch in window.batches)

    def cut(self, window: Window, split: Cut | None = None) -> Cut:
        """Where `train()` would weigh micro-batches equally, they are weighed by their labels or rows."""
        cut = super().cut(window, split)
        factors = [factor * self._scale for factor in cut.factors]
        regrouped = split is None and cut.window is not window
        if len(window.batches) > 1 and not regrouped and not self._adds_up(window):
            counts = [terms(self._trainer, batch) for batch in window.batches]
            for count, span in zip(counts, cut.spans, strict=True):
                for piece in span:
                    factors[piece] *= count * len(counts) / sum(counts)
        return replace(cut, factors=factors)

    # Where the phases call in

    def _begin_step(self) -> None:
        """At the first call that computes a gradient. Signals are left to the session's owner."""
        if self.defers or not self.pending.batches:
            compat.fire(self._trainer, "on_step_begin")
        self._take_stock()

    def accumulate(self, window: Window) -> list[torch.Tensor]:
        if not self._waiting:
            self._made = super().accumulate(window)
            return self._made
        self._waiting, pending = False, self.pending
        if pending.weight == pending.unit:
            return pending.losses
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(pending.unit / pending.weight)
        return [loss * (pending.unit / pending.weight) for loss in pending.losses]

    def update(self, window: Window) -> bool:
        if self._rate is None:
            return super().update(window)
        groups = self._trainer.optimizer.param_groups
        scheduled = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = self._rate
        try:
            return super().update(window)
        finally:  # before the scheduler's step, which may go on from the rate that it finds
            for group, rate in zip(groups, scheduled, strict=True):
                group["lr"] = rate

    def after_step(self, window: Window, updated: bool) -> None:
        """Logs when due. Evaluating, saving and stopping are left to the session's owner."""
        trainer, control = self._trainer, self._trainer.control
        self._forget_pieces()
        if trainer.accelerator.optimizer_step_was_skipped:
            self._notices.warn(f"Update {trainer.state.global_step} overflowed in fp16 and was skipped by the scaler.")
        if self._rate is not None:
            self.ledger.rate = self._rate
        control.should_evaluate = control.should_save = False
        self._reports.if_due()

    def conclude(self) -> TrainOutput:
        self.saver.require_finite_weights()
        ledger, steps = self.ledger, self._trainer.state.global_step
        handover = replace(self._handover, tokens=None)
        return compat.conclude(self._trainer, handover, ledger.start_time, steps or None, self._reports.counts())
