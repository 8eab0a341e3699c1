"""`LoopTrainer`: the training loop, as methods to override.

Read it from the top: the driver, the phases that it runs, the calls that a rewritten phase is built from, the loss
hooks and helpers, and last the methods of `Trainer` that are overridden to make the rest work.

A *window* is the micro-batches behind one optimizer update. `loop`, in the methods below, holds the run's
components. `_loop/components.py` lists them with their jobs. Most are in `_step/`. `loop.data` is in `_data/`,
`loop.loss` is in `_loss/`, and those that act between steps are in `_loop/`, `_evaluation/` and `_checkpoint/`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput

from looptrainer import compat
from looptrainer._checkpoint import model_state
from looptrainer._checkpoint.baseline import Baseline
from looptrainer._checkpoint.manager import CheckpointManager
from looptrainer._checkpoint.registry import Stateful
from looptrainer._checkpoint.selection import choose
from looptrainer._data.order import training_loader
from looptrainer._evaluation import loaders
from looptrainer._evaluation.loop import evaluate_set
from looptrainer._loop import bypass, lifecycle, resume
from looptrainer._loop.components import LoopComponents
from looptrainer._loop.persistent_state import PersistentState
from looptrainer._loop.set_up import set_up, take_baseline
from looptrainer._loop.subclass_checks import check_subclass
from looptrainer._loss.passes import with_true_totals
from looptrainer._loss.smoothing import smoothing_corrected
from looptrainer._metrics.aggregation import Reduction
from looptrainer._step.loss_scale import with_loss_scale
from looptrainer._step.oom_splitting import split_on_oom
from looptrainer._unpad.padding_reads import again_if_padding_is_read
from looptrainer._utils.models import saves_adapter, uncompiled
from looptrainer._utils.modules import evaluating
from looptrainer._utils.optimizers import learning_rate_set, needs_closure
from looptrainer.options import LoopOptions
from looptrainer.run import Run, Step, Window

if TYPE_CHECKING:
    from looptrainer._diagnosis.report import CheckReport

__all__ = ["LoopTrainer"]


class LoopTrainer(Trainer):
    """A `transformers.Trainer` that trains through public phases. Each can be wrapped or rewritten.

        prepare
        init_state
        run_epoch                   once per epoch
            windows
            run_step                once per window
                compute_gradients
                clip_gradients
                optimizer_step
                zero_gradients
            run_evaluation          when it is due
        finalize

    With nothing overridden it gives what `Trainer` gives. To combine it with another trainer, put it last:
    `class Mine(SFTTrainer, LoopTrainer)`.

    Args:
        model: The model to train, as for `Trainer`.
        args: `TrainingArguments`, as for `Trainer`.
        *more: `Trainer`'s other positional arguments.
        loop_options: The loop's own switches. They may also be given as a class attribute of this name.
        **named: `Trainer`'s other keyword arguments.
    """

    loop_options: LoopOptions = LoopOptions()
    _loop_active: LoopComponents | None = None

    if TYPE_CHECKING:  # Their types in Trainer differ between releases, and allow for times outside of a run.
        args: Any
        model: Any
        model_wrapped: Any
        optimizer: Any
        lr_scheduler: Any
        current_flos: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_subclass(cls, LoopTrainer)
        compat.accept_other_signatures(cls, LoopTrainer)
        bypass.watch_train(cls, LoopTrainer)

    def __init__(
        self, model: Any = None, args: Any = None, *more: Any, loop_options: LoopOptions | None = None, **named: Any
    ) -> None:
        if loop_options is not None:
            self.loop_options = loop_options
        if not isinstance(self.loop_options, LoopOptions):
            raise TypeError(f"loop_options must be a LoopOptions, not {self.loop_options!r:.80}.")
        with compat.length_known(args, self.loop_options.epoch_length):
            super().__init__(model, args, *more, **named)
        compat.look_inside_wrappers(self)

    # The driver. `train()` gets here by way of `_inner_training_loop`.

    def _loop_drive(self, run: Run) -> TrainOutput:
        loop = self._loop_start(run)
        with lifecycle.training(self, loop):
            compat.fire(self, "on_train_begin")
            # This evaluates on start, does what was due when a resumed run was saved, and sets run.epoch.
            for _ in lifecycle.epochs(self, loop, evaluate=partial(self.run_evaluation, run)):
                self.run_epoch(run)
                self.end_epoch(run)  # Nothing happens if run_epoch has called it.
                self.log_evaluate_save(run)
                if self.control.should_training_stop:
                    break
            lifecycle.finish_saving(loop)
            output = self.finalize(run)
            totals = self.end_training(run)  # Nothing more happens if finalize has called it.
            return output or totals

    def _loop_start(self, run: Run) -> LoopComponents:
        self.prepare(run)
        if self._loop_active is None:
            raise RuntimeError(f"{type(self).__name__}.prepare must call super().prepare(run).")
        loop = self._loop_active
        self.state.max_steps, self.state.num_train_epochs = run.plan.max_steps, run.plan.epochs
        resume.load(self, loop)
        run.epoch, run.position = loop.data.start()
        self.init_state(run)
        return loop

    # The phases

    def prepare(self, run: Run) -> None:
        """Build the dataloader, the optimizer and the scheduler, wrap the model, and load a checkpoint's state.

        This is `Trainer`'s own set-up, so it is the one phase whose override must call `super()`.

        Args:
            run: The run. This sets its `model`, `dataloader` and `plan`.
        """
        self._loop_active = set_up(self, run, super()._inner_training_loop)

    def init_state(self, run: Run) -> None:
        """Override it to create your own state for this run. It does nothing by default.

        `self.state`, `run.epoch` and `run.position` already say where training begins, on a resume too. What you
        give to `register_state` is loaded from the checkpoint once this has returned.

        Args:
            run: The prepared run.
        """

    def run_epoch(self, run: Run) -> None:
        """Make a step for each window, until the windows end or a callback asks to stop.

        Args:
            run: The run. `run.epoch` is the epoch's index.
        """
        self.begin_epoch(run)
        for window in self.track_windows(run, self.windows(run)):
            self.run_step(run, window)
            self.log_evaluate_save(run)
            if self.control.should_epoch_stop or self.control.should_training_stop:
                break
        self.end_epoch(run)

    def windows(self, run: Run) -> Iterator[Window]:
        """Yield the rest of this epoch, `gradient_accumulation_steps` micro-batches at a time.

        Args:
            run: The run. A rewrite reads `run.dataloader`, and skips its first `run.position` batches.
        """
        data = self._loop_parts.data
        self.begin_epoch(run)
        while window := data.next_window():
            yield window
            if not data.is_tracking:  # Then `run_epoch` is a rewrite that may do nothing but call `run_step`.
                self.log_evaluate_save(run)
                if self._loop_should_stop:
                    return

    def run_step(self, run: Run, window: Window) -> None:
        """Make one update. Logging, evaluating and saving come after this has returned.

        Args:
            run: The run. Afterwards `run.step` has this step's loss, gradient norm and learning rate.
            window: The micro-batches to learn from.
        """
        step = self.begin_step(run, window)
        step.loss = self.compute_gradients(run, window)
        self.apply_gradients(run, step)  # This runs clip_gradients, optimizer_step, the scheduler and zero_gradients.
        self.end_step(run, step)

    @with_loss_scale
    @again_if_padding_is_read
    @split_on_oom
    @with_true_totals
    def compute_gradients(self, run: Run, window: Window) -> torch.Tensor:
        """Add the gradient of the window's mean loss to each parameter's `.grad`.

        A second call in the same step replays the window: the same inputs and dropout, and nothing counted twice.
        A rewrite can be as short as `sum(self.training_step(run.model, batch) for batch in window.batches)`.

        Args:
            run: The run. `run.model` is the model to call.
            window: The micro-batches.

        Returns:
            The window's loss, which is what gets logged.
        """
        loop, losses = self._loop_parts, []
        loop.data.recount(window, changed_in=("compute_gradients", "optimizer_step"))
        for batch in loop.micro_batcher.split(window):  # They are as drawn, unless unpad or split_on_oom is on.
            if not self._loop_end_substeps(before=batch.index):  # It is False once a callback has stopped the step.
                break
            with (
                loop.gradient_sync.micro_batch(batch),  # Processes exchange gradients on the last one only.
                loop.replay.micro_batch(batch),  # A second pass draws the same random numbers.
                loop.loss.micro_batch(batch) as num_items,  # Its loss gets its weight in the window.
                batch.context(),  # With unpad, the model computes each distinct token once inside this.
            ):
                loss = self.training_step(run.model, batch.inputs, *compat.count_argument(num_items))
                losses.append(loop.loss.part_of_window_loss(loss))
        loop.gradient_sync.finish()
        # Code that replays a window may act on its loss, so then every process must get the same number.
        return loop.stats.sum_losses(losses, over_processes=loop.replay.enabled)

    def apply_gradients(self, run: Run, step: Step) -> None:
        """The second half of a step: clip, update if the gradients are finite, move the schedule on, and zero.

        To change one of these, override its phase. A rewritten `run_step` calls this method.

        Args:
            run: The run.
            step: What `begin_step` returned, with its `loss` set. This fills in the other fields.
        """
        loop = self._loop_parts
        loop.steps.check_before_update(step)
        self._loop_end_substeps(before=len(step.window.batches))
        if step.interrupted:
            self.zero_gradients(run)
            loop.steps.mark_applied()
            return
        loop.loss.finish_for_overrides(step)
        loop.gradient_sync.finish_for_overrides()
        with loop.loss_scale.updating():  # Under fp16, the loss scale is adjusted at the end of this.
            loop.nonfinite.measure_gradients()  # Clipping would spread one parameter's NaN to all of them.
            step.grad_norm = self.clip_gradients(run)
            compat.fire(self, "on_pre_optimizer_step")

            own_rate = step.learning_rate
            step.learning_rate = self.optimizer.param_groups[0].get("lr") if own_rate is None else own_rate
            if loop.nonfinite.all_finite(step):  # All processes get the same answer.
                with loop.batch_size_retry.around_update(), learning_rate_set(self.optimizer, own_rate):
                    step.updated = self.optimizer_step(run, step.window) is not False
        compat.note_overflow(self, loop.nonfinite.overflowed)
        loop.data.commit(step.window)  # From here on, a resume starts after this window.
        compat.fire(self, "on_optimizer_step")

        if own_rate is None:
            step.learning_rate = compat.learning_rate(self)  # This is the one that Trainer would log.
        has_updated = step.updated and not self.accelerator.optimizer_step_was_skipped
        moves_anyway = loop.nonfinite.overflowed and compat.schedule_moves_on_overflow(self)
        is_stepped_elsewhere = compat.steps_on_metric(self.lr_scheduler) or loop.steps.scheduler_has_moved()
        if (has_updated or moves_anyway) and not is_stepped_elsewhere:
            self.lr_scheduler.step()
        self.zero_gradients(run)
        loop.steps.mark_applied()

    def clip_gradients(self, run: Run) -> torch.Tensor | None:
        """Clip the model's gradients to `args.max_grad_norm`.

        Args:
            run: The run.

        Returns:
            The norm before clipping, which is logged as `grad_norm`, or `None` to log none.
        """
        measured = self._loop_parts.nonfinite.pop_measured_norm()  # It saves taking the norm a second time.
        return compat.clip_grad_norm(self, run.model, measured)

    def optimizer_step(self, run: Run, window: Window) -> bool | None:
        """Change the weights, and nothing else.

        Args:
            run: The run.
            window: The micro-batches, for an update that needs another pass over them.

        Returns:
            `False` to say that no update was made. The schedule then stays where it is.
        """

        def closure() -> torch.Tensor:
            self.zero_gradients(run)
            return self.compute_gradients(run, window)

        with compat.sharded_tensors_allowed(self):
            if needs_closure(self.optimizer):  # LBFGS does.
                self.optimizer.step(closure)
            else:
                self.optimizer.step()
        return None

    def zero_gradients(self, run: Run) -> None:
        """Clear the gradients of the model, and of any other parameter in `self.optimizer` or a registered optimizer.

        Args:
            run: The run.
        """
        self._loop_parts.parameters.zero_grad()
        self._loop_parts.external_parameters.zero_grad()

    def run_evaluation(self, run: Run) -> dict[str, float]:
        """Call `self.evaluate()` on every evaluation set.

        Args:
            run: The run.

        Returns:
            The metrics. The best model, a plateau scheduler and a hyperparameter search go by them.
        """
        # A subclass's `_evaluate` may have asked for other data or another prefix.
        args, kwargs = self._loop_state.evaluate_arguments or ((), {"ignore_keys": run.ignore_keys_for_eval})
        return compat.evaluate(self, *args, **kwargs)

    def finalize(self, run: Run) -> TrainOutput:
        """End the run. This phase does not run after an error.

        Args:
            run: The run.

        Returns:
            What `train()` returns.
        """
        return self.end_training(run)

    # The calls that the phases are built from. They keep the counters and fire the events, so don't override them.

    def begin_epoch(self, run: Run) -> None:
        """Tell the data which epoch begins, and fire `on_epoch_begin`. Nothing happens if the epoch has begun.

        Args:
            run: The run.
        """
        loop = self._loop_parts
        if not loop.data.in_epoch:
            self.log_evaluate_save(run)
            loop.data.begin_epoch()
            compat.fire(self, "on_epoch_begin")
            loop.data.before_first_window()
            loop.steps.expect_first_step()

    def track_windows(self, run: Run, windows: Iterable[Window]) -> Iterator[Window]:
        """Pass windows on while keeping `run.position` right, and end on all processes together.

        A rewritten `run_epoch` needs this if its windows don't come from the default `windows`.

        Args:
            run: The run.
            windows: The epoch's windows, from `run.position` on.
        """
        self.begin_epoch(run)
        for window in self._loop_parts.data.track(windows):
            yield window
            self.log_evaluate_save(run)  # This is for a caller that has not done it.
            if self._loop_should_stop:
                return

    def begin_step(self, run: Run, window: Window) -> Step:
        """Fire `on_step_begin`. From the first step on, SIGTERM and Ctrl-C wait for `log_evaluate_save`.

        Args:
            run: The run.
            window: The step's micro-batches.

        Returns:
            The step's record, to give to `apply_gradients` and `end_step`. It is also `run.step`.
        """
        loop = self._loop_parts
        if loop.triggers.pending or loop.steps.current:
            self.log_evaluate_save(run)  # This is for the step before, if the caller has not done it.
        loop.data.check_source(window)
        loop.data.recount(window, changed_in=("run_epoch", "windows", "run_step"))
        loop.samples.keep_batch(window)
        step = loop.steps.begin(window)
        loop.counter.begin_step(window)
        loop.preemption.hold_signals()
        compat.fire(self, "on_step_begin")
        loop.steps.accept_step_count()
        lifecycle.follow_changes(loop)  # A callback may have changed the model or the optimizer.
        if not run.model.training:  # An evaluation leaves it so, and a rewritten phase may not call training_step.
            run.model.train()
        loop.nonfinite.begin_passes()
        loop.replay.begin_step()
        loop.loss.begin_step(window)
        loop.loss_scale.begin_step()
        return step

    def end_step(self, run: Run, step: Step) -> None:
        """Add the step's loss to the running loss, count the step, and fire `on_step_end`.

        Args:
            run: The run.
            step: The record that `apply_gradients` has filled in.
        """
        loop = self._loop_parts
        loop.steps.end(step)
        loop.counter.end_step()
        loop.replay.end_step()
        loop.loss.end_step()
        loop.loss_scale.end_step()
        loop.micro_batcher.end_step()
        loop.stats.add_step(step, loss_is_finite=step.interrupted or loop.nonfinite.loss_is_finite)
        if step.interrupted:
            loop.control_sync.sync()
            return
        self.state.global_step += 1
        self.state.epoch = loop.data.epochs_done
        loop.control_sync.update_declined = not step.updated
        loop.triggers.pending = True
        loop.batch_size_retry.can_retry = True
        compat.fire(self, "on_step_end")
        loop.steps.accept_step_count()

    def log_evaluate_save(self, run: Run) -> None:
        """Do whichever of the three is due after the step or the epoch that has just ended, in that order.

        This is also where a signal or `max_seconds` stops the run with a checkpoint. A second call does nothing.

        Args:
            run: The run.
        """
        loop = self._loop_parts
        loop.steps.check_between_steps()
        if not loop.triggers.pending:
            return
        loop.triggers.pending = False
        loop.batch_size_retry.can_retry = False  # A smaller training batch doesn't help an evaluation.
        loop.optimizers.follow_changes()
        loop.samples.write_if_due()
        loop.preemption.handle_signals()  # It also makes the processes agree on what is due.
        if not loop.preemption.paused and loop.triggers.run_due(evaluate=partial(self.run_evaluation, run)):
            loop.preemption.handle_signals()  # Time has passed, and callbacks have run.
        loop.preemption.stop_if_out_of_time()
        loop.steps.accept_step_count()
        loop.batch_size_retry.can_retry = True

    def end_epoch(self, run: Run) -> None:
        """Fire `on_epoch_end`. What is then due is done once `run_epoch` has returned. A second call does nothing.

        Args:
            run: The run.
        """
        loop = self._loop_parts
        if loop.data.in_epoch:
            self.log_evaluate_save(run)  # This is for the last step, if the caller has not done it.
            lifecycle.check_epoch(self, loop)
            loop.data.end_epoch(stopping=self.control.should_training_stop)
            loop.triggers.pending = True
            compat.fire(self, "on_epoch_end")

    def end_training(self, run: Run) -> TrainOutput:
        """Log the totals, load the best model if asked to, fire `on_train_end` and wait for pushes to the Hub.

        Args:
            run: The run.

        Returns:
            The run's totals. A second call only returns them again.
        """
        loop = self._loop_parts
        if loop.output is None:
            loop.output = lifecycle.conclude(self, loop)
            compat.fire(self, "on_train_end")
            compat.finish_push(self)
            lifecycle.clean_up(self)
        return loop.output

    def _loop_end_substeps(self, before: int) -> bool:
        """Count tokens and fire `on_substep_end` for the micro-batches before this one, once each in a step.

        Returns whether this one may be run. After an interruption a replay may only run those that were run before.
        """
        counter, step = self._loop_parts.counter, self._loop_parts.steps.current
        if step is None:
            return True
        while counter.finished < min(before, counter.total) and not step.interrupted:
            counter.finish_micro_batch()
            if counter.finished < counter.total:
                compat.fire(self, "on_substep_end")
                step.interrupted = counter.is_asked_to_stop()
                if not step.interrupted:
                    counter.begin_micro_batch()
        return not step.interrupted or before < counter.finished

    @property
    def _loop_should_stop(self) -> bool:
        return bool(self.control.should_epoch_stop or self.control.should_training_stop)

    # Losses to override

    def loss_and_metrics(self, model: torch.nn.Module, inputs: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        """Override it to replace the loss, in training and in evaluation.

        Args:
            model: The model to call.
            inputs: One micro-batch, on the model's device.

        Returns:
            The micro-batch's loss, and numbers to log by name.
        """
        return compat.mean_loss(self, model, inputs), {}

    def extra_losses(self, inputs: Any, outputs: Any) -> Mapping[str, torch.Tensor]:
        """Override it to add terms to the loss, in training and in evaluation.

        Args:
            inputs: One micro-batch.
            outputs: The model's outputs for it.

        Returns:
            Each term's value for the micro-batch, by the name to log it under.
        """
        return {}

    # Helpers for overrides to call

    @with_true_totals
    def window_loss(self, run: Run, window: Window) -> torch.Tensor:
        """Compute a window's loss without gradients or dropout. Every process must call it.

        Args:
            run: The run.
            window: The micro-batches.

        Returns:
            The loss, which is the same on every process.
        """
        loop, losses = self._loop_parts, []
        if compat.shards_sequences(self):
            raise RuntimeError("window_loss() can't be used with context or sequence parallelism.")
        loop.data.recount(window)
        for batch in loop.micro_batcher.split(window):
            with (
                loop.replay.micro_batch(batch, gradients=False),
                loop.loss.micro_batch(batch, trains=False) as num_items,
                batch.context(),
            ):
                inputs = self._prepare_inputs(batch.inputs)
                with evaluating(run.model), self.compute_loss_context_manager():
                    loss = self.compute_loss(run.model, inputs, **compat.count_keyword(num_items))
                losses.append(loop.loss.part_of_window_loss(loss.mean()))
        return loop.ranks.mean(torch.stack(losses).sum())

    def backward(self, loss: torch.Tensor, batch: Any = None, *, retain_graph: bool = False) -> torch.Tensor:
        """Backpropagate one micro-batch's loss at its weight in the window. In an evaluation it does nothing.

        Args:
            loss: The micro-batch's loss, as it would be for one batch.
            batch: The micro-batch, from `window.batches`. It is needed if the model was given copies of its tensors.
            retain_graph: As for `torch.Tensor.backward`.

        Returns:
            The weighted loss, detached. These add up to the window's loss.
        """
        if self._loop_state.evaluating:
            return loss.detach()
        loop = self._loop_parts
        return loop.loss_scale.unscaled_after(loop.loss.backward, loss, batch, retain_graph)

    def record_metric(
        self,
        name: str,
        value: torch.Tensor | float,
        weight: torch.Tensor | float | None = None,
        *,
        reduce: Reduction = "mean",
    ) -> None:
        """Log a number with the next training entry or, during an evaluation, with its metrics.

        Args:
            name: The key in the log. In an evaluation it gets the prefix `eval_`.
            value: A number, or a tensor with one element. It is not read from the device until it is logged.
            weight: Its weight in the mean or the sum. By default a batch's mean is weighted by what it is a mean over,
                and any other value by 1.
            reduce: How the values of all processes since the last entry are combined: "mean", "sum" or "max".
        """
        if weight is None and reduce == "mean" and self._loop_active and not self._loop_state.evaluating:
            weight = self._loop_active.loss.weights.metric_weight(value)
        self._loop_state.metrics.target.add(name, value, weight, reduce)

    def register_state(self, name: str, obj: Stateful) -> None:
        """Save an object in every checkpoint. On a resume it is loaded once `init_state` has returned.

        Args:
            name: The name to save it under.
            obj: Anything with `state_dict()` and `load_state_dict()`.
        """
        self._loop_state.registry.register(name, obj)

    def check(self) -> CheckReport:
        """Try a few steps of this trainer's own model, data and overrides, and look for the usual mistakes.

        It checks accumulation, resuming, what learns, the labels and `unpad`. Everything is left as it was found, so a
        `train()` afterwards gives the same weights.

        Returns:
            A report that prints as a table, and has `ok` and `problems`.
        """
        from looptrainer._diagnosis.check import check

        return check(self)

    # Trainer's methods

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        **kwargs: Any,
    ) -> TrainOutput:
        """As `Trainer.train`. If it raises, the model is left without hooks and the trainer can train again.

        Args:
            resume_from_checkpoint: A checkpoint's folder; `True` for the newest complete one in the output folder; or
                `"auto"` for that if there is any, and otherwise a fresh start.
            trial: A hyperparameter search's trial.
            ignore_keys_for_eval: Keys of the model's outputs that evaluations leave out of their predictions.
            **kwargs: Whatever else the installed `Trainer.train` takes.
        """
        state = self._loop_state
        if state.in_session:
            raise RuntimeError("This trainer is in a TrainingSession. Close that before train().")
        try:
            if resume_from_checkpoint not in (None, False):
                resume_from_checkpoint, state.ended = choose(self, resume_from_checkpoint, state.locks)
            with bypass.watching(self):
                return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval, **kwargs)
        finally:
            # This is not in the loop itself, because auto_find_batch_size enters that again after an error.
            lifecycle.release(self)

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: TrainingArguments | None = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        self._train_batch_size = batch_size or self._train_batch_size
        if resume_from_checkpoint is not None:
            self._train_batch_size = compat.resumed_batch_size(self, self._train_batch_size)
        if bypass.needs_trainer_loop(self):
            return super()._inner_training_loop(
                self._train_batch_size, args or self.args, resume_from_checkpoint, trial, ignore_keys_for_eval
            )
        if not compat.shards_weights(self):
            take_baseline(self)  # An override of `prepare` may change frozen weights too.
        checkpoint = None if self._loop_state.after_oom else resume_from_checkpoint
        try:
            return self._loop_drive(Run(checkpoint=checkpoint, trial=trial, ignore_keys_for_eval=ignore_keys_for_eval))
        finally:
            self._loop_active = None

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """As `Trainer.training_step`, with the micro-batch at its true weight in the window.

        Args:
            model: The model to call.
            inputs: One micro-batch.
            num_items_in_batch: The window's label count. A rewritten phase may leave it out.
        """
        count = compat.withheld(self, "training_step").get("num_items_in_batch", num_items_in_batch)
        if (loop := self._loop_active) is None:
            return super().training_step(model, inputs, *compat.count_argument(count))
        return loop.loss_scale.unscaled_after(loop.loss.training_step, super().training_step, model, inputs, count)

    def compute_loss(
        self, model: torch.nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """As `Trainer.compute_loss`.

        Args:
            model: The model to call.
            inputs: One micro-batch.
            return_outputs: Whether to return the model's outputs beside the loss.
            num_items_in_batch: The window's label count. Given that, the result is the micro-batch's part of the
                window's loss, and not its mean.
        """
        with smoothing_corrected(self):
            return super().compute_loss(model, inputs, return_outputs, **compat.count_keyword(num_items_in_batch))

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """As `Trainer.evaluate`, with the same arguments. Its figures are those of the whole set as one batch."""
        getter = partial(loaders.evaluation_loader, self, self.get_eval_dataloader)
        with compat.getter_replaced(self, "get_eval_dataloader", getter), compat.evaluation_loop_chosen(self.args):
            return self._loop_state.eval_csv.recorded(self, partial(super().evaluate, *args, **kwargs))

    def predict(self, *args: Any, **kwargs: Any) -> PredictionOutput:
        """As `Trainer.predict`, with the same arguments. It gives one result for each row, in order."""
        getter = partial(loaders.prediction_loader, self, self.get_test_dataloader)
        with compat.getter_replaced(self, "get_test_dataloader", getter), compat.evaluation_loop_chosen(self.args):
            return super().predict(*args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """As `Trainer.evaluation_loop`, with the same arguments. It counts each row once."""
        trainer_loop, ignore_keys = super().evaluation_loop, compat.keys_to_ignore(self, ignore_keys)

        def loop_over(batches: Any) -> EvalLoopOutput:
            return trainer_loop(batches, description, prediction_loss_only, ignore_keys, metric_key_prefix)

        return evaluate_set(self, loop_over, dataloader, metric_key_prefix, description == "Prediction")

    def get_train_dataloader(self) -> Any:
        """As `Trainer.get_train_dataloader`. If `data_seed` is set, that alone decides the order."""
        return training_loader(self, super().get_train_dataloader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """As `Trainer.get_eval_dataloader`, with the same argument. It gives every row, in order."""
        return loaders.evaluation_loader(self, super().get_eval_dataloader, eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """As `Trainer.get_test_dataloader`, with the same argument. It gives every row, in order."""
        return loaders.prediction_loader(self, super().get_test_dataloader, test_dataset)

    def _set_signature_columns_if_needed(self) -> None:
        if self._signature_columns is None:
            super()._set_signature_columns_if_needed()
            compat.add_inner_columns(self)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As `Trainer.save_model`. An adapter's file also gets the base model's tensors that training has changed.

        Args:
            output_dir: The folder to save to. By default it is `args.output_dir`.
        """
        loop, folder = self._loop_active, Path(str(self.args.output_dir) if output_dir is None else output_dir)
        baseline = loop.baseline if loop else Baseline.find(self.model)
        if baseline is None or (loop is not None and loop.checkpoints.is_writing_to(folder)):
            super().save_model(output_dir, _internal_call)
            return
        with model_state.exporting(self, folder, baseline, self._loop_state.best_tracker):
            super().save_model(output_dir, _internal_call)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        given, state = compat.named_arguments(self, "_save_checkpoint", args, kwargs), self._loop_state
        save = partial(compat.call_trainer, self, "_save_checkpoint", args, kwargs)
        if self._loop_active is not None:
            # Before 4.47 Trainer picks the best checkpoint here, by the metrics that it is given.
            state.best_tracker.note_score(self, given.get("metrics"))
            self._loop_active.checkpoints.write(save, given["trial"])
        elif compat.reason_for_trainer_loop(self) is None:
            with CheckpointManager.for_one_save(self, state.registry, state.best_tracker) as checkpoints:
                checkpoints.write(save, given["trial"])
        else:
            save()

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        self._loop_state.best_tracker.note_score(self, metrics)
        return super()._determine_best_metric(metrics, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if compat.engine_loads_weights(self) or model not in (None, self.model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            model_state.load(self, Path(resume_from_checkpoint), take_baseline(self))

    def _load_best_model(self) -> None:
        best = Path(str(self.state.best_model_checkpoint))
        if compat.engine_loads_weights(self):
            super()._load_best_model()
            model_state.load_after_engine(self, best, take_baseline(self))
            return
        model_state.load(self, best, take_baseline(self))
        if saves_adapter(self.model):
            uncompiled(self.model).eval()  # Trainer leaves a PEFT model so, and scripts generate from it next.

    # These are Trainer's own, made to take the arguments of any release, since an override may pass on old ones.
    log = compat.with_any_signature("log")
    get_batch_samples = compat.with_any_signature("get_batch_samples")
    create_optimizer = compat.with_any_signature("create_optimizer")
    _get_train_sampler = compat.with_any_signature("_get_train_sampler")
    _maybe_log_save_evaluate = compat.with_any_signature("_maybe_log_save_evaluate")

    def _loop_weigh_mean(self, result: Any, count: Any) -> Any:
        """Where Trainer's own loop runs, it would add up the means of a `compute_loss` that takes no label count."""
        on_trainers_loop = self._loop_active is None and not self._loop_state.evaluating and torch.is_tensor(result)
        is_added_up = on_trainers_loop and compat.declared_scaling(self) is None and compat.loss_is_share(self, count)
        return result / self.args.gradient_accumulation_steps if is_added_up else result

    # The loop's own attributes. They share one prefix, so that none collides with a subclass's.

    @cached_property
    def _loop_state(self) -> PersistentState:
        return PersistentState()

    @property
    def _loop_parts(self) -> LoopComponents:
        if self._loop_active is None:
            raise RuntimeError("This only works inside train(), after super().prepare(run).")
        return self._loop_active

    def _loop_overrides(self, *names: str) -> list[str]:
        """Those of these methods that a subclass, or an assignment on the instance, has replaced by now."""
        return [n for n in names if getattr(getattr(self, n), "__func__", None) is not getattr(LoopTrainer, n)]
