"""Make a step in two halves: gradients, a call at a time, and then the update when the session's owner says so."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from looptrainer import compat
from looptrainer._loop import lifecycle
from looptrainer._loss.hooks import LossFunction
from looptrainer._loss.side_effects import side_effects_undone, snapshot
from looptrainer._session.call_weights import counts_of, possible_bases
from looptrainer._session.calls import Call
from looptrainer._session.losses import LogprobLoss
from looptrainer._session.pending import Pending
from looptrainer._unpad.architectures import updates_in_backward
from looptrainer._utils.modules import evaluating, without_dropout
from looptrainer._utils.optimizers import needs_closure, parameters_of, scales_loss
from looptrainer._utils.rng import fork_rng
from looptrainer._utils.tensors import not_finite
from looptrainer.run import Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


Result = tuple[float, dict[str, float]]
Fatal = Callable[[], AbstractContextManager[None]]  # An error inside such a context ends the session.


def _unknown_loss(model: torch.nn.Module, inputs: Any) -> NoReturn:
    raise RuntimeError(
        "A phase runs the pending batches again, but they have no one loss: the calls before this update had "
        "different loss functions, one was of forward_backward_custom(), or a loss_fn was left behind by save_state(). "
        "Give all calls the same loss_fn, and save after optim_step()."
    )


def require_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise RuntimeError(f"The loss of these rows is {loss}. Check them, the loss and the learning rate.")


class Accumulator:
    """Construct it after `init_state`.

    Attributes:
        loop: The components of the trainer's run.
        pending: What the calls since the last update have left.
        last_update: Its gradient's norm before clipping, and its learning rate.
    """

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainer, self.loop = trainer, trainer._loop_parts
        self._announced = self._step_has_begun = False
        self.last_update: list[Any] = [None, None]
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

    def begin_step(self, fatal: Fatal) -> None:
        """Before a call's passes. `on_step_begin` is fired once for an update, also if its first call fails."""
        if not (self.pending.batches or self._step_has_begun):
            with fatal():
                compat.fire(self._trainer, "on_step_begin")
            self._step_has_begun = True
        lifecycle.follow_changes(self.loop)

    def keep_together(self, rows: bool | int) -> None:
        """Until the update, a lack of memory can't have a group of so many rows cut, or any batch if it is `True`."""
        if splitter := self.loop.micro_batcher.oom_splitter:
            earlier = splitter.group_size if self.pending.batches else 1
            splitter.group_size = math.lcm(earlier, 0 if rows is True else rows or 1)

    def score(self, window: Window, loss: LogprobLoss) -> None:
        """Show `loss` the log-probabilities that `backpropagate` will compute, with the same dropout."""
        trainer, loop = self._trainer, self.loop
        loop.run.model.train()
        with self._loss_replaced(loss), self._one_pass(window):
            batches = loop.micro_batcher.split(window)  # This may try the model, which is done before the draws.
            with fork_rng(trainer.args.device), torch.no_grad():
                for batch in batches:
                    with batch.context(), trainer.compute_loss_context_manager():
                        inputs = trainer._prepare_inputs(batch.inputs)
                        loss.note(inputs["input_ids"], loss.scorer(loop.run.model, inputs))
        torch.clear_autocast_cache()  # Its copies of the weights have no gradient.

    @property
    def can_undo(self) -> bool:
        """FSDP keeps gradients in buffers of its own, and a parameter's hook may update it in the backward pass."""
        return not (self._trainer.is_fsdp_enabled or updates_in_backward(self._trainer.model))

    def backpropagate(self, call: Call, loss_fn: LossFunction | None, fatal: Fatal) -> Result:
        """Add the call's gradient to the pending one. An error changes nothing, unless it was inside `fatal()`."""
        trainer, loop, pending, metrics = self._trainer, self.loop, self.pending, self._trainer._loop_state.metrics
        loop.nonfinite.begin_passes(has_begun=bool(pending.batches))
        can_undo = self.can_undo
        with self._undone_on_error() if can_undo else fatal():
            # After an error in one process's pass, the others are still waiting in theirs.
            with fatal() if can_undo and loop.ranks.count > 1 else nullcontext():
                with (
                    torch.enable_grad(),
                    metrics.redirected() as recorded,
                    self._loss_replaced(loss_fn),
                    self._one_pass(call.window),
                ):
                    loop.loss.weights.scale = scale = pending.scale_for(call.sizes)
                    loss = trainer.compute_gradients(loop.run, call.window)
                    terms, draws = loop.stats.pop_terms(loss), loop.replay.draws()
                value = loop.ranks.mean(loss.detach()).item() / scale
            require_finite(value)
            self._require_finite_gradient()
        pending.draws += draws
        pending.losses += terms
        is_declared = isinstance(loss_fn, LogprobLoss)
        bases = [loss_fn.objective.reduction] if is_declared else possible_bases(loop.loss.last, call.sizes)  # type: ignore[union-attr]
        pending.add_weight(call.sizes, scale, bases, counts_of(loop.loss.last))
        metrics.training.merge(recorded)
        return value, recorded.flush(loop.ranks)

    def _require_finite_gradient(self) -> None:
        """In fp16 it may be an overflow, for which the update is skipped."""
        named = dict(self._trainer.model.named_parameters())
        gradients = {name: each.grad for name, each in named.items() if each.grad is not None}
        own = None if scales_loss(self._trainer) else next(iter(not_finite(gradients)), None)
        if name := next(filter(None, self.loop.ranks.gather(own)), None):
            raise RuntimeError(f"For these rows the gradient of {name} is not finite. Check them and the loss.")

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """The pending gradient is set aside, and gets the block's added only if that ends well."""
        parameters, restore = self.parameters, snapshot(self._trainer, None)
        # DDP's gradients may be views of buckets that the next backward pass fills again.
        before = [
            each.grad.clone() if each.grad is not None and each.grad._is_view() else each.grad for each in parameters
        ]
        for parameter in parameters:
            parameter.grad = None
        try:
            yield
        except BaseException:
            if self._trainer._loop_active is not None:  # Otherwise the session has ended, and freed the trainer.
                restore()
            self._trainer.accelerator.sync_gradients = True
            for parameter, gradient in zip(parameters, before, strict=True):
                parameter.grad = gradient
            raise
        for parameter, gradient in zip(parameters, before, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)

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
            if self._trainer.is_fsdp_enabled:
                compat.reshard(self._trainer.model)

    # The second half

    def require_something_to_train(self) -> None:
        """An override of the update may train in any way."""
        trainer = self._trainer
        if self.defers or not self.can_undo or trainer._loop_overrides("optimizer_step"):
            return
        if all(parameter.grad is None for parameter in parameters_of(trainer.optimizer)):
            raise RuntimeError(
                "No parameter of the optimizer has a gradient, so this step would train nothing. The optimizer has "
                "those that were trainable when the session was opened: unfreeze others before that."
            )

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
        self.pending, self._step_has_begun = Pending(), False
        norm = loop.nonfinite.norm if loop.stats.grad_norm is None else loop.stats.grad_norm
        self.last_update = [norm, loop.stats.learning_rate]
        trainer.log_evaluate_save(run)
        if trainer.accelerator.optimizer_step_was_skipped:
            loop.log_once.warn(f"Update {trainer.state.global_step} overflowed in fp16 and was skipped by the scaler.")

    def _apply_pending(self, window: Window) -> None:
        """The step has begun in `backpropagate`, so this makes its record without firing `on_step_begin` again."""
        trainer, loop, pending = self._trainer, self.loop, self.pending
        lifecycle.follow_changes(loop)
        loop.nonfinite.begin_passes(has_begun=True)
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
        is_exact = isinstance(loss_fn, LogprobLoss) and not loss_fn.objective.allows_dropout
        modules = list(self._trainer.model.modules()) if is_exact else []
        configs = [each.config for each in modules if hasattr(vars(each).get("config"), "__dict__")]
        try:
            with without_dropout([*modules, *configs]):
                yield
        finally:
            self.loop.loss_hooks.loss_fn = None
