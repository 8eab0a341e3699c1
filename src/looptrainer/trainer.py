"""`LoopTrainer`: the phases of the training loop."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from looptrainer import compat
from looptrainer._feed import Feed
from looptrainer._ledger import Ledger
from looptrainer._notices import Notices
from looptrainer._subclasses import PHASES, check_subclass, overridden
from looptrainer._weighing import Weighing
from looptrainer.run import Run, Window

__all__ = ["LoopTrainer"]


@dataclass
class _Crew:
    """The collaborators of one run, under one name so that none collides with a subclass's attribute."""

    handover: compat.Handover
    feed: Feed
    ledger: Ledger
    weighing: Weighing
    trains_outside_model: bool = False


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

    With nothing overridden it gives what `Trainer` gives. To combine it with another trainer, put it
    last: `class Mine(SFTTrainer, LoopTrainer)`.
    """

    _loop_crew: _Crew | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_subclass(cls, LoopTrainer)

    # The phases

    def prepare(self, run: Run) -> None:
        """Build the dataloader, optimizer and scheduler, wrap the model and load a checkpoint's state.

        Sets `run.model`, `run.dataloader` and `run.plan`. An override must call `super()`.
        """
        handover = compat.prepare(self, super()._inner_training_loop, run)
        notices = Notices(speaks=self.is_world_process_zero())
        feed = Feed(self, run, handover, notices)
        self._loop_crew = _Crew(handover, feed, Ledger(self, notices), Weighing(self, notices))

    def init_state(self, run: Run) -> None:
        """Set the counters in `self.state`, and `run.epoch` and `run.position` to where training begins."""
        self.state.max_steps, self.state.num_train_epochs = run.plan.max_steps, run.plan.epochs
        run.epoch, run.position = self._crew.handover.start

    def run_epoch(self, run: Run) -> None:
        """Train on the windows of epoch `run.epoch`, until they end or a callback asks to stop."""
        self._crew.feed.start_epoch()
        compat.fire(self, "on_epoch_begin")
        for window in self._crew.feed.deal(self.windows):
            self.run_step(run, window)
            if self.control.should_epoch_stop or self.control.should_training_stop:
                break
        compat.fire(self, "on_epoch_end")
        self._report(run)

    def windows(self, run: Run) -> Iterator[Window]:
        """Yield the rest of this epoch, `gradient_accumulation_steps` micro-batches at a time."""
        return self._crew.feed.draw()

    def run_step(self, run: Run, window: Window) -> None:
        """Make one update from `window`, then log, evaluate and save if they are due."""
        ledger = self._crew.ledger
        self._recount_if_overridden(window, "windows", "run_step")
        ledger.open(window)
        compat.fire(self, "on_step_begin")
        # Some releases have accelerate divide every loss; inside the phases none does.
        with compat.backward_divisor(self, 1):
            ledger.close(self.compute_gradients(run, window))
            if ledger.abandoned:
                self.zero_gradients(run)
                return
            ledger.grad_norm = self.clip_gradients(run)
            compat.fire(self, "on_pre_optimizer_step")
            self.optimizer_step(run, window)
        compat.fire(self, "on_optimizer_step")
        ledger.rate = compat.step_scheduler(self, updated=not self.accelerator.optimizer_step_was_skipped)
        self.zero_gradients(run)
        self.state.global_step += 1
        self.state.epoch = self._crew.feed.progress
        compat.fire(self, "on_step_end")
        self._report(run)

    def compute_gradients(self, run: Run, window: Window) -> torch.Tensor:
        """Add the gradient of the window's loss to the parameters' `.grad`, and return that loss."""
        ledger, weighing = self._crew.ledger, self._crew.weighing
        self._recount_if_overridden(window, "compute_gradients")
        losses = []
        with weighing.weighing(window):
            for index, batch in enumerate(window.batches):
                if not ledger.begin(index):
                    break
                inputs = copy.copy(batch)  # a step may pop keys, and the window may be run again
                with compat.gradient_sync(self, run.model, last=index == len(window.batches) - 1):
                    losses.append(weighing.run_batch(run.model, inputs))
                ledger.end(index, inputs)
        return ledger.total(losses)

    def clip_gradients(self, run: Run) -> torch.Tensor | None:
        """Clip to `max_grad_norm`; return the norm before clipping, to be logged as `grad_norm`."""
        norm = compat.clip_gradients(self, run.model)
        return None if norm is None else torch.as_tensor(norm)

    def optimizer_step(self, run: Run, window: Window) -> None:
        """Change the weights. Callbacks, the schedule and the counters are `run_step`'s work."""
        compat.step_optimizer(self)

    def zero_gradients(self, run: Run) -> None:
        """Clear the gradient of everything that is trained."""
        run.model.zero_grad()
        if self._crew.trains_outside_model and self.optimizer is not None:
            self.optimizer.zero_grad(set_to_none=True)

    def run_evaluation(self, run: Run) -> dict[str, float]:
        """Evaluate. The best model, a plateau scheduler and a hyperparameter search go by what is returned."""
        return compat.evaluate(self, run)

    def finalize(self, run: Run) -> TrainOutput:
        """Log the totals, load the best model if asked to, and return what `train()` returns."""
        output = compat.conclude(self, self._crew.handover, self._crew.ledger.start_time)
        compat.keep_only_best_checkpoint(self, run)
        compat.fire(self, "on_train_end")
        compat.finish_push(self)
        self._clean_up()
        return output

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
            self._clean_up()

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: TrainingArguments | None = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        self._train_batch_size = batch_size or self._train_batch_size
        if self._needs_stock_loop():
            return super()._inner_training_loop(
                self._train_batch_size, args or self.args, resume_from_checkpoint, trial, ignore_keys_for_eval
            )
        run = Run(checkpoint=resume_from_checkpoint, trial=trial, ignore_keys_for_eval=ignore_keys_for_eval)
        try:
            self.prepare(run)
            if self._loop_crew is None:
                raise RuntimeError(f"{type(self).__name__}.prepare must call super().prepare(run).")
            self.init_state(run)
            self._begin(run)
            while run.epoch < run.plan.epochs:
                self.run_epoch(run)
                if self.control.should_training_stop or run.epoch + 1 == run.plan.epochs:
                    break
                run.epoch, run.position = run.epoch + 1, 0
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
        if self._loop_crew is None or not self._loop_crew.weighing.active:
            return super().compute_loss(model, inputs, return_outputs, **compat.count_keyword(num_items_in_batch))
        return self._crew.weighing.compute_loss(super().compute_loss, model, inputs, return_outputs, num_items_in_batch)

    # Between the phases

    @property
    def _crew(self) -> _Crew:
        if self._loop_crew is None:
            raise RuntimeError("The phases can only run inside train(), after super().prepare(run).")
        return self._loop_crew

    def _needs_stock_loop(self) -> bool:
        reason = compat.reason_for_stock_loop(self)
        if reason is None:
            return False
        message = f"{type(self).__name__} has to run stock Trainer's loop, because {reason}"
        if skipped := overridden(self, LoopTrainer, *PHASES):
            raise RuntimeError(f"{message}. That would skip its own {', '.join(skipped)}: drop one or the other.")
        warnings.warn(f"{message}.", stacklevel=2)
        return True

    def _begin(self, run: Run) -> None:
        # An override of prepare or init_state may have replaced any of these.
        compat.ensure_scheduler(self)
        handler = self.callback_handler
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler
        handler.train_dataloader = run.dataloader
        if self.optimizer is not None and not self.is_deepspeed_enabled:  # its optimizer holds partitions
            trained = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
            self._crew.trains_outside_model = not trained <= set(map(id, run.model.parameters()))
        self.accelerator.sync_gradients = True
        compat.fire(self, "on_train_begin")
        compat.replay_finished_epochs(self, run)
        with compat.evaluation_routed(self, run, lambda: self._evaluation(run)):
            compat.evaluate_on_start(self, run)

    def _report(self, run: Run) -> None:
        ledger = self._crew.ledger
        with compat.evaluation_routed(self, run, lambda: self._evaluation(run)):
            compat.log_evaluate_save(self, run, ledger.grad_norm, ledger.rate, ledger.start_time)

    def _evaluation(self, run: Run) -> dict[str, float]:
        metrics = self.run_evaluation(run)
        if not isinstance(metrics, Mapping):
            raise TypeError(f"run_evaluation() must return the metrics as a dict, not {metrics!r:.80}.")
        return metrics

    def _recount_if_overridden(self, window: Window, *phases: str) -> None:
        # Decided by the class, not by the data, because counting may involve every rank.
        if overridden(self, LoopTrainer, *phases):
            self._crew.feed.recount(window)

    def _clean_up(self) -> None:
        compat.remove_neftune(self)
        self.is_in_train = False
