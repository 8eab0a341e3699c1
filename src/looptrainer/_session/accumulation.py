"""Make a step in two halves: gradients, a call at a time, and then the update when the session's owner says so."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from looptrainer import compat
from looptrainer._loop import lifecycle
from looptrainer._loss.hooks import LossFunction
from looptrainer._loss.side_effects import side_effects_undone
from looptrainer._session.call_weights import counts_of, possible_bases, sizes_of
from looptrainer._session.pending import Pending
from looptrainer._utils.modules import evaluating
from looptrainer._utils.optimizers import needs_closure
from looptrainer._utils.rng import fork_rng
from looptrainer.run import Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


Result = tuple[float, dict[str, float]]


def _unknown_loss(model: torch.nn.Module, inputs: Any) -> NoReturn:
    raise RuntimeError(
        "A phase runs the pending batches again, but they have no one loss: the calls before this update had "
        "different loss functions, or a loss_fn was left behind by save_state(). Give all calls the same loss_fn, "
        "and save after optim_step()."
    )


class Accumulator:
    """Construct it after `init_state`.

    Attributes:
        loop: The components of the trainer's run.
        pending: What the calls since the last update have left.
    """

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainer, self.loop = trainer, trainer._loop_parts
        self._announced = False
        loop = self.loop
        lifecycle.follow_init_state(trainer, loop)
        loop.external_parameters.follow_changes()
        loop.nonfinite.mode = "raise"
        loop.triggers.only_logs = True
        loop.preemption.enabled = False
        loop.data.needs_tracking = False
        loop.loss.weights.in_session = True
        self.drop_pending()

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [*self.loop.parameters.current(), *self.loop.external_parameters.trained]

    @property
    def defers(self) -> bool:
        """Whether gradients wait for the whole window. SAM's, for one, is not a sum over the window's parts."""
        trainer, pending = self._trainer, self.pending
        if pending.batches:
            return not pending.losses
        return needs_closure(trainer.optimizer) or bool(trainer._loop_overrides("run_step", "compute_gradients"))

    def has_loss(self, window: Window) -> bool:
        """False where only an override of `compute_gradients` can know the loss of such batches."""
        trainer, batch = self._trainer, window.batches[0]
        labelled = isinstance(batch, Mapping) and any("label" in key or key in trainer.label_names for key in batch)
        own_loss = trainer._loop_overrides("compute_loss", "loss_and_metrics")
        return labelled or bool(own_loss) or not trainer._loop_overrides("compute_gradients")

    def announce(self) -> None:
        """Fire `on_train_begin`, once. As in `train()`, that comes after anything has been loaded."""
        if not self._announced:
            self._announced = True
            with fork_rng(self._trainer.args.device):  # A loaded session hears it later than the saved one did.
                compat.fire(self._trainer, "on_train_begin")
            lifecycle.follow_init_state(self._trainer, self.loop)

    def drop_pending(self) -> None:
        self.pending = Pending()
        self.loop.loss.end_step()
        self.loop.parameters.zero_grad()
        self.loop.external_parameters.zero_grad()
        self.loop.loss_scale.end_step()

    # The first half

    def measure(self, window: Window, loss_fn: LossFunction | None) -> Result:
        """The loss and its metrics, without gradients or dropout."""
        run, metrics = self.loop.run, self._trainer._loop_state.metrics
        with (
            metrics.redirected() as recorded,
            self._loss_replaced(loss_fn),
            self._one_pass(window),
            evaluating(run.model),
        ):
            loss = self._trainer.window_loss(run, window)
        return loss.item(), recorded.flush(self.loop.ranks)

    def backpropagate(self, window: Window, loss_fn: LossFunction | None) -> Result:
        """Add the window's gradient to the pending one."""
        trainer, loop, pending, metrics = self._trainer, self.loop, self.pending, self._trainer._loop_state.metrics
        if not pending.batches:
            compat.fire(trainer, "on_step_begin")
        lifecycle.follow_changes(loop)
        loop.nonfinite.back_up_buffers()
        sizes = sizes_of(window, compat.drops_first_label(trainer))
        with metrics.redirected() as recorded, self._loss_replaced(loss_fn), self._one_pass(window):
            loop.loss.weights.scale = scale = pending.scale_for(sizes)
            loss = trainer.compute_gradients(loop.run, window)
            pending.draws += loop.replay.draws()
        pending.losses += loop.stats.pop_terms(loss)
        pending.add_weight(sizes, scale, possible_bases(loop.loss.last, sizes), counts_of(loop.loss.last))
        metrics.training.merge(recorded)
        return loss.item() / scale, recorded.flush(loop.ranks)

    @contextmanager
    def _one_pass(self, window: Window) -> Iterator[None]:
        loop = self.loop
        loop.replay.begin_step()
        loop.loss.begin_step(window)
        try:
            yield
        finally:
            loop.loss.weights.scale = 1.0
            loop.replay.end_step()
            loop.loss.end_step()
            loop.micro_batcher.end_step()

    # The second half

    def update(self, learning_rate: float | None) -> None:
        trainer, loop, run, pending = self._trainer, self.loop, self.loop.run, self.pending
        window = Window(pending.batches, pending.num_items)
        run.position = (trainer.state.global_step + 1) * trainer.args.gradient_accumulation_steps
        loop.steps.next_learning_rate = learning_rate
        with self._loss_replaced(pending.loss_fn if pending.has_one_loss else _unknown_loss):
            if self.defers:
                loop.steps.expect_first_step()
                trainer.run_step(run, window)
            else:
                self._apply_pending(window)
        self.pending = Pending()
        trainer.log_evaluate_save(run)
        if trainer.accelerator.optimizer_step_was_skipped:
            loop.log_once.warn(f"Update {trainer.state.global_step} overflowed in fp16 and was skipped by the scaler.")

    def _apply_pending(self, window: Window) -> None:
        """The step has begun in `backpropagate`, so this makes its record without firing `on_step_begin` again."""
        trainer, loop, pending = self._trainer, self.loop, self.pending
        lifecycle.follow_changes(loop)
        loop.nonfinite.back_up_buffers()
        loop.replay.begin_step(earlier=pending.draws)
        loop.loss.begin_step(window)
        loop.loss_scale.begin_step(has_scaled=True)
        losses, to_mean = pending.losses, pending.unit / pending.weight
        if pending.must_be_run_whole:
            trainer.zero_gradients(loop.run)
            with side_effects_undone(trainer, pending.loss_fn):
                losses = loop.stats.pop_terms(trainer.compute_gradients(loop.run, window))
        elif to_mean != 1:
            losses = [loss * to_mean for loss in losses]
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(to_mean)
        step = loop.steps.begin(window)
        loop.counter.begin_step(window)
        step.loss = loop.stats.sum_losses(losses, over_processes=False)
        trainer.apply_gradients(loop.run, step)
        trainer.end_step(loop.run, step)

    @contextmanager
    def _loss_replaced(self, loss_fn: LossFunction | None) -> Iterator[None]:
        if loss_fn is None:
            yield
            return
        self.loop.loss_hooks.loss_fn = loss_fn
        try:
            yield
        finally:
            self.loop.loss_hooks.loss_fn = None
