"""`LoopTrainer`: the phases of the training loop, and what they can call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from looptrainer import _bypass, compat
from looptrainer._checkpoint import model_state
from looptrainer._checkpoint.baseline import Baseline
from looptrainer._checkpoint.choice import choose
from looptrainer._checkpoint.lock import FolderLocks
from looptrainer._checkpoint.registry import Stateful
from looptrainer._checkpoint.saver import Saver
from looptrainer._crew import Crew
from looptrainer._data.workers import shielded
from looptrainer._evaluation.loop import evaluate_set
from looptrainer._metrics import Reduction
from looptrainer._objective import HOOKS
from looptrainer._residents import Residents, take_baseline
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
        _bypass.watch_train(cls, LoopTrainer)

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
        own = overridden(self, LoopTrainer, *PHASES, *HOOKS, "compute_loss", "_save_checkpoint")
        residents = self._loop_residents
        self._loop_crew = (residents.crew_class or Crew)(self, run, super()._inner_training_loop, residents, own)

    def init_state(self, run: Run) -> None:
        """Set the counters in `self.state`, and `run.epoch` and `run.position` to where training begins."""
        self.state.max_steps, self.state.num_train_epochs = run.plan.max_steps, run.plan.epochs
        run.epoch, run.position = self._crew.start()

    def run_epoch(self, run: Run) -> None:
        """Train on the windows of epoch `run.epoch`, until they end or a callback asks to stop."""
        crew = self._crew
        crew.feed.start_epoch()
        compat.fire(self, "on_epoch_begin")
        for window in crew.feed.deal(self.windows, own=crew.overrides("windows")):
            self.run_step(run, window)
            if self.control.should_epoch_stop or self.control.should_training_stop:
                break
        crew.end_epoch()  # on_epoch_end, then whatever is due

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
                crew.abandon()
                return
            crew.before_clipping()
            ledger.grad_norm = self.clip_gradients(run)
            compat.fire(self, "on_pre_optimizer_step")
            updated = crew.update(window)  # optimizer_step, if the gradients are finite
        compat.fire(self, "on_optimizer_step")
        ledger.rate = compat.step_scheduler(self, updated and not self.accelerator.optimizer_step_was_skipped)
        self.zero_gradients(run)
        self.state.global_step += 1
        self.state.epoch = crew.feed.progress
        crew.fire_between_steps("on_step_end")
        crew.after_step(window, updated)

    def compute_gradients(self, run: Run, window: Window) -> torch.Tensor:
        """Add the gradient of the window's loss to the parameters' `.grad`, and return that loss.

        A second call in the same step replays the window: same inputs, same dropout, nothing counted twice.
        """
        crew = self._crew
        crew.recount(window, "compute_gradients", "optimizer_step")
        losses = crew.accumulate(window)  # training_step for each micro-batch
        crew.passes.average_gradients()
        return crew.ledger.total(losses, crew.passes.shared)

    def clip_gradients(self, run: Run) -> torch.Tensor | None:
        """Clip to `max_grad_norm`; return the norm before clipping, to be logged as `grad_norm`."""
        norm = self._crew.clip()
        return torch.tensor(norm, dtype=torch.float64) if isinstance(norm, (int, float)) else norm

    def optimizer_step(self, run: Run, window: Window) -> bool | None:
        """Change the weights. An override returns `False` to decline: the schedule then stays where it is."""

        def closure() -> torch.Tensor:
            self.zero_gradients(run)
            return self.compute_gradients(run, window)

        compat.step_optimizer(self, closure if self._crew.needs_closure else None)
        return None

    def zero_gradients(self, run: Run) -> None:
        """Clear the gradient of everything that is trained."""
        self._crew.zero_gradients()

    def run_evaluation(self, run: Run) -> dict[str, float]:
        """Evaluate. The best model, a plateau scheduler and a hyperparameter search go by what is returned."""
        return compat.evaluate(self, run)

    def finalize(self, run: Run) -> TrainOutput:
        """Log the totals, load the best model if asked to, and return what `train()` returns."""
        output = self._crew.conclude()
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
        return self._crew.passes.loss(self._crew.cut(window))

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
        self._loop_residents.registry.register(name, obj)

    # Where stock calls in

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        **kwargs: Any,
    ) -> TrainOutput:
        """As `Trainer.train`. If it raises, the model is left without hooks and the trainer usable.

        `resume_from_checkpoint="auto"` resumes if the output folder has a checkpoint, and starts afresh if not.
        """
        residents = self._loop_residents
        if self._loop_crew is not None and self._loop_crew.in_session:
            raise RuntimeError("This trainer is in a TrainingSession. Close that before train().")
        try:
            if resume_from_checkpoint not in (None, False):
                resume_from_checkpoint, residents.ended = choose(self, resume_from_checkpoint, residents.locks)
            with _bypass.entering(self, LoopTrainer):
                return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval, **kwargs)
        finally:
            # Not in the loop itself: auto_find_batch_size enters that again after an error.
            residents.ended = residents.carried = None
            residents.locks.close()
            if baseline := Baseline.find(self.model):
                baseline.drop_originals()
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
        if resume_from_checkpoint is not None:
            self._train_batch_size = compat.resumed_batch_size(self, self._train_batch_size)
        self._loop_residents.note_reached()
        if (reason := compat.reason_for_stock_loop(self)) is not None:
            _bypass.report(self, LoopTrainer, f"has to run stock Trainer's loop, because {reason}")
            return super()._inner_training_loop(
                self._train_batch_size, args or self.args, resume_from_checkpoint, trial, ignore_keys_for_eval
            )
        checkpoint = None if self._loop_residents.carried else resume_from_checkpoint
        run = Run(checkpoint=checkpoint, trial=trial, ignore_keys_for_eval=ignore_keys_for_eval)
        if not compat.shards_weights(self):  # An override of `prepare` may change frozen weights too.
            self._loop_baseline()
        try:
            self.prepare(run)
            if self._loop_crew is None:
                raise RuntimeError(f"{type(self).__name__}.prepare must call super().prepare(run).")
            self.init_state(run)
            with self._crew.training():
                for epoch in self._crew.epochs():
                    if epoch != run.epoch:
                        run.epoch, run.position = epoch, 0
                    self.run_epoch(run)
                    if self.control.should_training_stop:
                        break
                self._crew.end_training()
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
        workers_shielded = shielded(self, dataloader)
        if description != "Prediction":  # predict() owes a result for every row
            dataloader = compat.first_batches(self, dataloader, self.loop_options.max_eval_batches)
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        residents, hooks = self._loop_residents, overridden(self, LoopTrainer, *HOOKS)
        unpadder = self._loop_crew.unpadder if self._loop_crew else None
        with shadow(residents, "evaluating", True), workers_shielded:
            stock_loop = partial(super().evaluation_loop, *arguments)
            return evaluate_set(self, residents.metrics, hooks, unpadder, stock_loop, metric_key_prefix)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As `Trainer.save_model`. An adapter's file also gets the base model's tensors that training has changed."""
        crew, folder = self._loop_crew, Path(str(self.args.output_dir) if output_dir is None else output_dir)
        baseline = crew.baseline if crew else Baseline.find(self.model)
        if baseline is None or (crew is not None and crew.saver.is_writing_to(folder)):
            super().save_model(output_dir, _internal_call)
            return
        with model_state.exporting(self, folder, baseline, self._loop_residents.lineage):
            super().save_model(output_dir, _internal_call)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        stock_save, residents = partial(super()._save_checkpoint, model, trial, *args, **kwargs), self._loop_residents
        if self._loop_crew is not None:
            # Before 4.47 Trainer picks the best here, by the metrics that it is given.
            residents.lineage.note_score(self, args[0] if args else kwargs.get("metrics"))
            self._loop_crew.saver.write(stock_save, trial)
        elif compat.reason_for_stock_loop(self) is None:
            with closing(FolderLocks()) as locks:
                Saver(self, Baseline.take(self), residents.registry, residents.lineage, locks).write(stock_save, trial)
        else:
            stock_save()

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        self._loop_residents.lineage.note_score(self, metrics)
        return super()._determine_best_metric(metrics, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if compat.engine_loads_weights(self) or model not in (None, self.model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            model_state.load(self, Path(resume_from_checkpoint), self._loop_baseline())

    def _load_best_model(self) -> None:
        best = Path(str(self.state.best_model_checkpoint))
        if compat.engine_loads_weights(self):
            super()._load_best_model()
            model_state.load_after_engine(self, best, self._loop_baseline())
            return
        model_state.load(self, best, self._loop_baseline())
        if compat.saves_adapter(self.model):
            compat.uncompiled(self.model).eval()  # Trainer leaves a PEFT model so, and scripts generate from it next.

    # Between the phases

    @cached_property
    def _loop_residents(self) -> Residents:
        return Residents()

    @property
    def _crew(self) -> Crew:
        if self._loop_crew is None:
            raise RuntimeError("This only works inside train(), after super().prepare(run).")
        return self._loop_crew

    def _loop_baseline(self) -> Baseline:
        if self._loop_crew is not None:
            return self._loop_crew.baseline
        return take_baseline(self, overridden(self, LoopTrainer, *PHASES))

    def _loop_clean_up(self) -> None:
        compat.remove_neftune(self)
        self.is_in_train = False
