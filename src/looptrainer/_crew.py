"""The collaborators of one run, and how they are wired together."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import TrainOutput

from looptrainer import compat
from looptrainer._agreement import agree
from looptrainer._boundary import Boundary
from looptrainer._checkpoint import ending, model_state
from looptrainer._checkpoint.lineage import Lineage
from looptrainer._checkpoint.optimizer_state import OptimizerTracker
from looptrainer._checkpoint.saver import Saver
from looptrainer._cut import Cut
from looptrainer._data.feed import Feed
from looptrainer._data.place import Placing
from looptrainer._guard import Guard, Measured
from looptrainer._inventory import Inventory
from looptrainer._ledger import Ledger
from looptrainer._notices import Notices, logger
from looptrainer._passes import Passes
from looptrainer._progress import Origin, Progress
from looptrainer._ranks import Ranks
from looptrainer._replay import Replay
from looptrainer._reports import Reports
from looptrainer._residents import Residents, check_options, take_baseline
from looptrainer._retry import Retry
from looptrainer._samples import Samples, hide_released_file
from looptrainer._signals import Signals
from looptrainer._splitter import Splitter
from looptrainer._trained import Trained
from looptrainer._unpad.unpadder import Unpadder
from looptrainer._weighing import Weighing
from looptrainer.run import Run, Window

_MAY_REPLAY = ("run_step", "compute_gradients", "clip_gradients", "optimizer_step")


class Crew:
    """Kept under one name on the trainer, so that none collides with a subclass's attribute.

    Attributes:
        own: The phases, hooks, `compute_loss` and `_save_checkpoint`, as far as the trainer overrides them.
    """

    in_session = False

    def __init__(
        self, trainer: Any, run: Run, stock_loop: Callable[..., Any], residents: Residents, own: list[str]
    ) -> None:
        """Has stock set the run up, and fills in `run`."""
        check_options(trainer, residents, own)
        started, options, registry = time.monotonic(), trainer.loop_options, residents.registry
        self._trainer, self._run, self._residents, self.own = trainer, run, residents, own
        if not self.in_session and (trainer.args.save_strategy != "no" or options.max_seconds is not None):
            residents.locks.acquire(trainer._get_output_dir(run.trial), trainer.args, Ranks(trainer.accelerator))
        self._origin = origin = residents.carried or Origin.read(trainer, run.checkpoint, residents.ended)
        placing = Placing(trainer, run.checkpoint, origin.place)
        measure = partial(placing.measure, step=origin.step)
        wraps = (trainer.args.world_size > 1 or trainer.is_deepspeed_enabled) and not compat.shards_weights(trainer)
        with take_baseline(trainer, own).around_set_up(compat.uncompiled(trainer.model)) if wraps else nullcontext():
            self._handover = handover = compat.prepare(
                trainer, stock_loop, run, measure, placing.plan_may_change, origin.rebuilt_optimizer is None
            )
        self.baseline = take_baseline(trainer, own)
        if run.checkpoint is not None and compat.engine_loads_weights(trainer):
            model_state.load_after_engine(trainer, Path(run.checkpoint), self.baseline)
        if origin.in_memory is None:
            residents.lineage = Lineage()
        else:
            origin.in_memory()
        self.optimizers, self._optimizer = OptimizerTracker(trainer), trainer.optimizer
        metrics, lineage = residents.metrics, residents.lineage
        self._notices = notices = Notices(speaks=trainer.is_world_process_zero())
        self._signals, self.retry = Signals(), Retry(trainer)
        self.feed = Feed(trainer, run, handover, placing, notices)
        self._inventory = Inventory(trainer, run)
        self.ledger = Ledger(trainer, notices, self._inventory)
        subclass_saves = self.overrides("_save_checkpoint")
        self.saver = saver = Saver(trainer, self.baseline, registry, lineage, residents.locks, subclass_saves)
        self._guard = Guard(trainer, self.ledger, notices, own, saver.require_finite_weights)
        self.weighing = Weighing(trainer, notices, metrics, self._inventory)
        self.trained = Trained(trainer, run, registry)
        self._replay = Replay(trainer, metrics, enabled=self.overrides(*_MAY_REPLAY))
        self.passes = Passes(trainer, run, self.weighing, self._replay, self.trained, own)
        self._splitter = Splitter(trainer, self.weighing, metrics, notices) if options.split_on_oom else None
        self.unpadder = Unpadder(trainer, notices) if options.unpad else None
        agreement = partial(agree, trainer, Ranks(trainer.accelerator), self._signals)
        kept = metrics, residents.history, lineage
        self._reports = reports = Reports(trainer, run, self.ledger, self._guard, saver, kept, agreement)
        self._boundary = Boundary(trainer, reports, saver, self._signals, notices, started)
        self._progress = Progress(
            trainer,
            handover,
            self.feed,
            self.ledger,
            self._guard,
            reports,
            metrics,
            lineage,
            self.trained,
            self.optimizers,
        )
        self._samples = Samples(trainer, options) if options.sample_steps else None
        if self._samples and trainer.is_world_process_zero():
            hide_released_file(trainer._get_output_dir(run.trial))
        self._measured: Measured | None = None
        self.needs_closure = self._clips_plainly = False
        if "loss_and_metrics" in own:
            self.weighing.trust_loss()

    def overrides(self, *names: str) -> bool:
        return bool(self.own) and any(name in self.own for name in names)

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [*self._inventory.parameters(), *self.trained.outside]

    # The run

    def start(self) -> tuple[int, int]:
        """The epoch and position to begin at."""
        self._progress.load(self._origin, self._run.checkpoint)
        return self.feed.start()

    @contextmanager
    def training(self) -> Iterator[None]:
        """From the end of `init_state` to the end of the run."""
        trainer, residents, signals = self._trainer, self._residents, self._signals
        self._wire()
        self._warn_of_set_up()
        try:
            if self._origin.registered is not None:
                residents.registry.restore(dict(self._origin.registered), self._notices.warn)
            self.trained.update()
            self.trained.zero_outside()
            self._progress.load_after_init_state(self._origin, self._run.checkpoint)
            with self.saver.attached(self._progress.state, self._origin.step if self._run.checkpoint else None):
                yield
        except Exception as error:
            if signals.pending is not None:  # which will end the process before the error is shown
                logger.exception("Training failed after a signal had arrived.")
            if self.retry.carries_on(error):
                self.ledger.retract()
                residents.carried = self._progress.in_memory(residents.registry)
            raise
        finally:
            self.baseline.attach(trainer.model)  # An override may have replaced the model.
            residents.registry.forget_unclaimed()
            residents.metrics.reset()
            with suppress(AssertionError):  # a scaler that was cut off in the middle of unscaling
                compat.finish_scaler(trainer)
            self.feed.close()
            signals.release()
            if signals.pending is not None:
                signals.deliver(signals.pending)

    def _wire(self) -> None:
        """An override of `prepare` or `init_state` may have replaced any of these."""
        trainer = self._trainer
        self.follow_optimizer()
        handler = trainer.callback_handler
        handler.model, handler.optimizer, handler.lr_scheduler = trainer.model, trainer.optimizer, trainer.lr_scheduler
        handler.train_dataloader = self._run.dataloader
        self.needs_closure = compat.needs_closure(trainer.optimizer)
        self._clips_plainly = compat.clips_plainly(trainer) and not self.overrides("clip_gradients")
        self._replay.enabled |= self.needs_closure
        trainer.accelerator.sync_gradients = True
        if trainer.loop_options.nonfinite != "stock":
            compat.watch_engine(trainer)

    def follow_optimizer(self) -> None:
        trainer = self._trainer
        compat.ensure_scheduler(trainer)
        if trainer.optimizer is not self._optimizer:
            compat.adopt_optimizer(trainer, self._optimizer)
            self._optimizer, self.needs_closure = trainer.optimizer, compat.needs_closure(trainer.optimizer)
            self._replay.enabled |= self.needs_closure

    def _warn_of_set_up(self) -> None:
        trainer = self._trainer
        sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if sharded and trainer.args.save_on_each_node and compat.spans_nodes(trainer.args):
            self._notices.warn(
                "With FSDP or DeepSpeed no node's own folder holds a whole checkpoint, so this run can't be resumed "
                "from them. Save to a folder that all nodes share, without save_on_each_node."
            )
        if fault := compat.sync_fault(trainer):
            self._notices.corrected(fault)

    def epochs(self) -> Iterator[int]:
        trainer = self._trainer
        compat.fire(trainer, "on_train_begin")
        self.ledger.note_listeners()
        if self._origin.in_memory is None:
            self._reports.on_start()
        self.feed.begin()  # no sooner, as an evaluation may draw from the collator's own generator
        finished = self._progress.go_on(self._origin)
        if finished:
            self._notices.warn(f"This run trains no further: {finished}.")
            trainer.control.should_training_stop = True
        self.retry.enter(training=True)
        return self.feed.epochs(finished is not None)

    def end_epoch(self) -> None:
        trainer = self._trainer
        self.retry.enter(training=False)
        if self.feed.ran_dry:
            self._boundary.stop_for_lack_of_data(self._run.epoch)
        control = trainer.control
        run_ends = self.feed.ran_dry or trainer.state.global_step >= trainer.state.max_steps
        cut_short = control.should_training_stop or control.should_epoch_stop or trainer.loop_options.epoch_length
        if run_ends or not cut_short:
            self._guard.require_learning(run_ends)
        self.feed.end_epoch(trainer.control.should_training_stop)
        self.fire_between_steps("on_epoch_end")
        self._boundary.cross()
        self._boundary.stop_if_out_of_time()
        self.retry.enter(training=True)

    def fire_between_steps(self, event: str) -> None:
        """The run's state is whole here, so `auto_find_batch_size` can go on if a callback runs out of memory."""
        self.retry.enter(training=True)
        compat.fire(self._trainer, event)
        self.retry.enter(training=False)

    def end_training(self) -> None:
        self.retry.enter(training=False)
        self.saver.finish()
        if self._trainer.loop_options.nonfinite != "stock":
            self.saver.require_finite_weights()

    def conclude(self) -> TrainOutput:
        trainer, ledger = self._trainer, self.ledger
        ending.confirm_best(trainer, self._residents.lineage)
        counts = self._reports.counts()
        output = compat.conclude(trainer, self._handover, ledger.start_time, ledger.counted_steps, counts)
        if not self._boundary.paused:  # or the checkpoint to go on from would be deleted
            ended = self._progress.ended(self._origin)
            ending.tidy(trainer, self._run.trial, self._residents.lineage, ended, self._residents.locks)
        return output

    # A step

    @contextmanager
    def step(self, window: Window) -> Iterator[None]:
        """From `on_step_begin` to the optimizer's step."""
        self.recount(window, "windows", "run_step")
        if self._samples:
            self._samples.check(window.batches[0])
        self.ledger.open(window)
        self._begin_step()
        with self.passes.step(window):
            yield

    def _begin_step(self) -> None:
        self._signals.hold()  # no sooner: until now there was no work to lose
        compat.fire(self._trainer, "on_step_begin")
        self._take_stock()

    def _take_stock(self) -> None:
        """A callback may have changed the model or the optimizers."""
        self.follow_optimizer()
        self._inventory.parameters()
        self._guard.back_up(self._inventory.modules_with_buffers())
        self.trained.update()

    def recount(self, window: Window, *phases: str) -> None:
        # Decided by the class, not by the data, because counting may involve every process.
        if self.overrides(*phases):
            self.feed.recount(window)

    def accumulate(self, window: Window) -> list[torch.Tensor]:
        def attempt(split: Cut | None = None) -> list[torch.Tensor]:
            return self.passes.accumulate(window, self.ledger, self.cut(window, split))

        if self._splitter is None:
            return attempt()
        return self._splitter.run(window, self.parameters, attempt)

    def cut(self, window: Window, split: Cut | None = None) -> Cut:
        """The pieces to run. Those that a lack of memory has called for (`split`) stand."""
        if self.unpadder is None:
            return split or Cut.whole(window)
        return self.unpadder.as_it_is(split) if split else self.unpadder.cut(window, self.weighing.adds_up)

    def abandon(self) -> None:
        self.ledger.book(finite=True)
        agree(self._trainer, Ranks(self._trainer.accelerator), self._signals)

    def before_clipping(self) -> None:
        if self.overrides("compute_gradients"):
            self.passes.average_gradients()
        self._measured = self._guard.inspect(self._inventory.parameters(), self.trained.outside)

    def clip(self) -> torch.Tensor | float | None:
        """With the guard's norm, unless an override may have changed the gradients since that was taken."""
        trainer, measured, self._measured = self._trainer, self._measured, None
        if measured is None or not self._clips_plainly:
            return compat.clip_gradients(trainer, self._run.model, unscale=self.overrides("optimizer_step"))
        return compat.clip_measured(trainer, *measured)

    def zero_gradients(self) -> None:
        just_listed = not (self.own or self.ledger.abandoned or self.in_session)  # for the guard
        self._inventory.zero_gradients(look_again=not just_listed)
        self.trained.zero_outside()

    def update(self, window: Window) -> bool:
        """Call `optimizer_step`, unless the gradients would spoil the weights. Returns whether it updated."""
        updated = self._guard.admits(window)
        if updated:
            with self.retry.update():
                updated = self._trainer.optimizer_step(self._run, window) is not False
        compat.finish_scaler(self._trainer)
        self.retry.enter(training=False)
        self.feed.settle()
        return updated

    def _forget_pieces(self) -> None:
        if self._splitter:
            self._splitter.forget()
        if self.unpadder:
            self.unpadder.forget()

    def after_step(self, window: Window, updated: bool) -> None:
        trainer = self._trainer
        self._forget_pieces()
        if self._samples and trainer.state.global_step % trainer.loop_options.sample_steps == 0:
            with self._residents.metrics.diverted():
                self._samples.write(window.batches[0], trainer._get_output_dir(self._run.trial))
        self.saver.make_ready()
        self._boundary.cross(declined=not updated)
        if self.feed.inside_epoch and not trainer.control.should_epoch_stop:  # else the epoch's end comes first
            self._boundary.stop_if_out_of_time()
        self.retry.enter(training=True)
