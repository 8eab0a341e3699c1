"""`LoopTrainer`: the phases of the training loop, and what they can call."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from looptrainer import compat
from looptrainer._checkpoint.registry import Stateful
from looptrainer._crew import Crew, Residents, check_options
from looptrainer._evaluation.loop import evaluate_set
from looptrainer._metrics import Reduction
from looptrainer._objective import HOOKS
from looptrainer._shadow import shadow
from looptrainer._subclasses import PHASES, check_subclass, overridden
from looptrainer.options import LoopOptions
from looptrainer.run import Run, Window

__all__ = ["LoopTrainer"]


class LoopTrainer(Trainer):
    """A `transformers.Trainer` that trains through public phases, each of which can be overridden.

        prepare
        init_state
        run_epoch                 once per epoch
            windows
            run_step              once per window
                compute_gradients
                clip_gradients
                optimizer_step
                zero_gradients
            run_evaluation        when due
        finalize

    It takes `Trainer`'s arguments and `loop_options`. With nothing overridden it gives what `Trainer`
    gives. To combine it with another trainer, put it last: `class Mine(SFTTrainer, LoopTrainer)`.
    """

    loop_options: LoopOptions = LoopOptions()
    _loop_crew: Crew | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_subclass(cls, LoopTrainer)

    def __init__(
        self, model: Any = None, args: Any = None, *more: Any, loop_options: LoopOptions | None = None, **named: Any
    ) -> None:
        if loop_options is not None:
            self.loop_options = loop_options
        if not isinstance(self.loop_options, LoopOptions):
            raise TypeError(f"loop_options must be a LoopOptions, not {self.loop_options!r:.80}.")
        steps = None
        if self.loop_options.epoch_length and args is not None and args.max_steps <= 0:
            steps = compat.count_updates(args, self.loop_options.epoch_length * args.gradient_accumulation_steps)
        # Stock refuses data with no length unless it knows the number of steps.
        with shadow(args, "max_steps", steps.max_steps) if steps else nullcontext():
            super().__init__(model, args, *more, **named)

    # The phases

    def prepare(self, run: Run) -> None:
        """Build the dataloader, optimizer and scheduler, wrap the model and load a checkpoint's state.

        Sets `run.model`, `run.dataloader` and `run.plan`. An override must call `super()`.
        """
        check_options(self, self._loop_residents)
        handover = compat.prepare(self, super()._inner_training_loop, run, self.loop_options.epoch_length)
        own = overridden(self, LoopTrainer, *PHASES, *HOOKS, "compute_loss")
        self._loop_crew = Crew(self, run, handover, self._loop_residents, own)

    def init_state(self, run: Run) -> None:
        """Set the counters in `self.state`, and `run.epoch` and `run.position` to where training begins."""
        self.state.max_steps, self.state.num_train_epochs = run.plan.max_steps, run.plan.epochs
        run.epoch, run.position = self._crew.start()

    def run_epoch(self, run: Run) -> None:
        """Train on the windows of epoch `run.epoch`, until they end or a callback asks to stop."""
        crew = self._crew
        crew.feed.start_epoch()
        compat.fire(self, "on_epoch_begin")
        for window in crew.feed.deal(self.windows):
            self.run_step(run, window)
            if self.control.should_epoch_stop or self.control.should_training_stop:
                break
        crew.feed.epoch_over = not self.control.should_training_stop
        compat.fire(self, "on_epoch_end")
        if not crew.reports.out_of_time:  # the resumed run will end this epoch
            crew.reports.if_due()
            crew.stop_if_out_of_time()

    def windows(self, run: Run) -> Iterator[Window]:
        """Yield the rest of this epoch, `gradient_accumulation_steps` micro-batches at a time."""
        return self._crew.feed.draw()

    def run_step(self, run: Run, window: Window) -> None:
        """Make one update from `window`, then log, evaluate and save if they are due."""
        crew, ledger = self._crew, self._crew.ledger
        with crew.step(window):
            ledger.close(self.compute_gradients(run, window))
            if ledger.abandoned:
                self.zero_gradients(run)
                return
            if crew.overrides("compute_gradients"):
                crew.passes.average_gradients()
            ledger.grad_norm = self.clip_gradients(run)
            compat.fire(self, "on_pre_optimizer_step")
            declined = self.optimizer_step(run, window) is False
            compat.finish_scaler(self)
        compat.fire(self, "on_optimizer_step")
        ledger.rate = compat.step_scheduler(self, updated=not (declined or self.accelerator.optimizer_step_was_skipped))
        self.zero_gradients(run)
        self.state.global_step += 1
        self.state.epoch = crew.feed.progress
        compat.fire(self, "on_step_end")
        crew.after_step(window)

    def compute_gradients(self, run: Run, window: Window) -> torch.Tensor:
        """Add the gradient of the window's loss to the parameters' `.grad`, and return that loss.

        A second call in the same step replays the window: same inputs, same dropout, nothing counted twice.
        """
        ledger, passes = self._crew.ledger, self._crew.passes
        self._crew.recount(window, "compute_gradients", "optimizer_step")
        losses = []
        with passes.one_pass(window):
            for index, batch in enumerate(window.batches):
                if not ledger.begin(index):
                    break
                inputs = copy.copy(batch)  # a step may pop keys, and the window may be run again
                losses.append(passes.gradients(window, index, inputs))
                ledger.end(index, inputs)
        passes.average_gradients()
        return ledger.total(losses, passes.shared)

    def clip_gradients(self, run: Run) -> torch.Tensor | None:
        """Clip to `max_grad_norm`; return the norm before clipping, to be logged as `grad_norm`."""
        norm = compat.clip_gradients(self, run.model, unscale=self._crew.overrides("optimizer_step"))
        return None if norm is None else torch.as_tensor(norm)

    def optimizer_step(self, run: Run, window: Window) -> bool | None:
        """Change the weights. An override returns `False` to decline: the schedule then stays where it is."""

        def closure() -> torch.Tensor:
            self.zero_gradients(run)
            return self.compute_gradients(run, window)

        compat.step_optimizer(self, closure if self._crew.needs_closure else None)
        return None

    def zero_gradients(self, run: Run) -> None:
        """Clear the gradient of everything that is trained."""
        run.model.zero_grad()
        self._crew.zero_outside_model()

    def run_evaluation(self, run: Run) -> dict[str, float]:
        """Evaluate. The best model, a plateau scheduler and a hyperparameter search go by what is returned."""
        return compat.evaluate(self, run)

    def finalize(self, run: Run) -> TrainOutput:
        """Log the totals, load the best model if asked to, and return what `train()` returns."""
        output = compat.conclude(self, self._crew.handover, self._crew.ledger.start_time)
        if not self._crew.reports.out_of_time:  # or the checkpoint to go on from would be deleted
            compat.keep_only_best_checkpoint(self, run)
        compat.fire(self, "on_train_end")
        compat.finish_push(self)
        self._loop_clean_up()
        return output

    # Losses to override

    def loss_and_metrics(self, model: torch.nn.Module, inputs: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        """Override to replace the loss, in training and evaluation: return the batch's mean, and metrics to log."""
        return compat.mean_loss(self, model, inputs), {}

    def extra_losses(self, inputs: Any, outputs: Any) -> Mapping[str, torch.Tensor]:
        """Override to add terms to the loss, each a mean over the batch. They are logged under their names."""
        return {}

    # For overrides to call

    def window_loss(self, run: Run, window: Window) -> torch.Tensor:
        """The window's loss without gradients or dropout. Every process must call it, and gets the same number."""
        self._crew.feed.recount(window)
        return self._crew.passes.loss(window)

    def backward(self, loss: torch.Tensor, batch: Any = None, *, retain_graph: bool = False) -> torch.Tensor:
        """Backpropagate a micro-batch's mean loss at its weight in the window; return it so weighted.

        `batch` names the micro-batch, for a phase that ran the model on copies of its tensors.
        During an evaluation or `window_loss` there is no backward pass.
        """
        if self._loop_residents.evaluating:
            return loss.detach()
        return self._crew.passes.backward(loss, batch, retain_graph)

    def record_metric(
        self, name: str, value: torch.Tensor | float, weight: torch.Tensor | float = 1, *, reduce: Reduction = "mean"
    ) -> None:
        """Log `name` with the next training entry, or as `eval_name` if called during an evaluation.

        The values of all processes since the last entry give a weighted mean, a weighted sum or a maximum.
        """
        self._loop_residents.metrics.target.add(name, value, weight, reduce)

    def register_state(self, name: str, obj: Stateful) -> None:
        """Save `obj.state_dict()` in every checkpoint. On a resume it is loaded once `init_state` has returned."""
        self._loop_residents.additions.registry.register(name, obj)

    # Where stock calls in

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        **kwargs: Any,
    ) -> TrainOutput:
        """As `Trainer.train`. If it raises, the model is left without hooks and the trainer usable."""
        try:
            return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval, **kwargs)
        finally:
            # Not in the loop itself: auto_find_batch_size enters that again after an error.
            self._loop_clean_up()

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: TrainingArguments | None = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        self._train_batch_size = batch_size or self._train_batch_size
        if self._loop_must_be_stock():
            return super()._inner_training_loop(
                self._train_batch_size, args or self.args, resume_from_checkpoint, trial, ignore_keys_for_eval
            )
        run = Run(checkpoint=resume_from_checkpoint, trial=trial, ignore_keys_for_eval=ignore_keys_for_eval)
        try:
            self.prepare(run)
            if self._loop_crew is None:
                raise RuntimeError(f"{type(self).__name__}.prepare must call super().prepare(run).")
            self.init_state(run)
            with self._crew.training():
                for epoch in self._crew.feed.epochs():
                    if epoch != run.epoch:
                        run.epoch, run.position = epoch, 0
                    self.run_epoch(run)
                    if self.control.should_training_stop:
                        break
                return self.finalize(run)
        finally:
            self._loop_crew = None

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """As `Trainer.training_step`, with the micro-batch at its true weight in the window."""
        if self._loop_crew is None or not self._loop_crew.weighing.active:
            return super().training_step(model, inputs, *compat.count_argument(num_items_in_batch))
        loss: torch.Tensor = self._crew.weighing.training_step(super().training_step, model, inputs, num_items_in_batch)
        return loss

    def compute_loss(
        self, model: torch.nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """As `Trainer.compute_loss`. Given the window's label count, it returns a share of the window's loss."""
        if self._loop_crew is None or not self._loop_crew.weighing.active or self._loop_residents.evaluating:
            return super().compute_loss(model, inputs, return_outputs, **compat.count_keyword(num_items_in_batch))
        return self._crew.weighing.compute_loss(super().compute_loss, model, inputs, return_outputs, num_items_in_batch)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """As `Trainer.evaluate`."""
        return self._loop_residents.history.recorded(self, partial(super().evaluate, *args, **kwargs))

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """As `Trainer.evaluation_loop`, with this class's losses and what `record_metric` is given."""
        if description != "Prediction":  # predict() owes a result for every row
            dataloader = compat.first_batches(self, dataloader, self.loop_options.max_eval_batches)
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        residents, hooks = self._loop_residents, overridden(self, LoopTrainer, *HOOKS)
        with shadow(residents, "evaluating", True):
            stock_loop = partial(super().evaluation_loop, *arguments)
            return evaluate_set(self, residents.metrics, hooks, stock_loop, metric_key_prefix)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._loop_residents.additions.check_frozen(self, resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        left_out = self._loop_residents.additions.frozen.digests
        if left_out:
            load_result.missing_keys[:] = [key for key in load_result.missing_keys if key not in left_out]
        super()._issue_warnings_after_load(load_result)

    # Between the phases

    @cached_property
    def _loop_residents(self) -> Residents:
        return Residents()

    @property
    def _crew(self) -> Crew:
        if self._loop_crew is None:
            raise RuntimeError("This only works inside train(), after super().prepare(run).")
        return self._loop_crew

    def _loop_must_be_stock(self) -> bool:
        reason = compat.reason_for_stock_loop(self)
        if reason is None:
            return False
        skipped = overridden(self, LoopTrainer, *PHASES, *HOOKS)
        skipped += ["loop_options"] * (self.loop_options != LoopOptions())
        skipped += ["registered state"] * bool(self._loop_residents.additions.registry.objects)
        message = f"{type(self).__name__} has to run stock Trainer's loop, because {reason}"
        if skipped:
            raise RuntimeError(f"{message}. That would skip its own {', '.join(skipped)}: drop one or the other.")
        warnings.warn(f"{message}.", stacklevel=2)
        return True

    def _loop_clean_up(self) -> None:
        compat.remove_neftune(self)
        self.is_in_train = False
