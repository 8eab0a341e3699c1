"""The collaborators of one run, and how they are wired together."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.trainer_utils import HubStrategy

from looptrainer import compat
from looptrainer._checkpoint.additions import Additions
from looptrainer._evaluation.history import History
from looptrainer._feed import Feed
from looptrainer._ledger import Ledger
from looptrainer._metrics import Metrics
from looptrainer._notices import Notices
from looptrainer._passes import Passes
from looptrainer._replay import Replay
from looptrainer._reports import Reports
from looptrainer._samples import Samples
from looptrainer._weighing import Weighing
from looptrainer.run import Run, Window

_MAY_REPLAY = ("run_step", "compute_gradients", "clip_gradients", "optimizer_step")
_MAY_MOVE_DATA = ("init_state", "run_epoch", "windows", "run_step")


@dataclass
class Residents:
    """The collaborators that outlive a run, as `evaluate()` and `register_state()` need no run.

    None of them holds the trainer, so dropping the trainer frees its memory as soon as it does on stock.
    """

    metrics: Metrics = field(default_factory=Metrics)
    additions: Additions = field(default_factory=Additions)
    history: History = field(default_factory=History)
    evaluating: bool = False


def check_options(trainer: Any, residents: Residents) -> None:
    """Refuse, before any work, options that can't be honoured."""
    options, args = trainer.loop_options, trainer.args
    if options.eval_on_start and trainer.eval_dataset is None:
        raise ValueError("LoopOptions.eval_on_start needs an eval_dataset.")
    if options.save_trainable_only and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        raise ValueError("LoopOptions.save_trainable_only can't be used with FSDP or DeepSpeed. Leave it off.")
    if options.save_trainable_only and args.push_to_hub and args.hub_strategy != HubStrategy.END:
        raise ValueError("LoopOptions.save_trainable_only would push incomplete models. Set hub_strategy='end'.")
    residents.history.check(trainer)


def _parameters(optimizer: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class Crew:
    """Kept under one name on the trainer, so that none collides with a subclass's attribute.

    Attributes:
        own: The phases, hooks and `compute_loss`, as far as the trainer overrides them.
    """

    def __init__(self, trainer: Any, run: Run, handover: compat.Handover, residents: Residents, own: list[str]) -> None:
        self._trainer, self._run, self._residents = trainer, run, residents
        self._started = time.monotonic() - handover.seconds
        self.handover, self.own = handover, own
        self.notices = Notices(speaks=trainer.is_world_process_zero())
        self.feed = Feed(trainer, run, handover, self.notices)
        self.ledger = Ledger(trainer, self.notices)
        self.weighing = Weighing(trainer, self.notices, residents.metrics)
        self.reports = Reports(trainer, run, self.ledger, residents.metrics, residents.history)
        self._replay = Replay(trainer, residents.metrics, enabled=self.overrides(*_MAY_REPLAY))
        self.passes = Passes(trainer, run, self.weighing, self._replay, own)
        options = trainer.loop_options
        self._samples = Samples(trainer, options) if options.sample_steps else None
        self._trainable_only = options.save_trainable_only and not compat.saves_adapter(trainer.model)
        self._watched_optimizers: list[Any] = []
        self._outside_optimizers: list[Any] = []
        self.needs_closure = False
        if "loss_and_metrics" in own:
            self.weighing.trust_loss()

    def overrides(self, *names: str) -> bool:
        return any(name in self.own for name in names)

    def start(self) -> tuple[int, int]:
        return self.feed.start(self._residents.additions.read(self._trainer, self._run.checkpoint, "position"))

    @contextmanager
    def training(self) -> Iterator[None]:
        """From the end of `init_state` to the end of the run."""
        trainer, run, additions = self._trainer, self._run, self._residents.additions
        # An override of prepare or init_state may have replaced any of these.
        compat.ensure_scheduler(trainer)
        handler = trainer.callback_handler
        handler.model, handler.optimizer, handler.lr_scheduler = trainer.model, trainer.optimizer, trainer.lr_scheduler
        handler.train_dataloader = run.dataloader
        self.needs_closure = compat.needs_closure(trainer.optimizer)
        self._replay.enabled |= self.needs_closure
        trainer.accelerator.sync_gradients = True
        if fault := compat.sync_fault(trainer):
            self.notices.corrected(fault)
        moves = trainer.loop_options.epoch_length is not None or self.overrides(*_MAY_MOVE_DATA)
        try:
            if run.checkpoint is not None:
                additions.registry.restore(
                    additions.read(trainer, run.checkpoint, "registered") or {}, self.notices.warn
                )
            self._note_trained()
            with additions.saved(trainer, self.feed.position if moves else lambda: None, self._trainable_only):
                compat.fire(trainer, "on_train_begin")
                self.feed.begin()
                self.reports.on_start()
                yield
        finally:
            additions.registry.forget_unclaimed()
            self._residents.metrics.reset()

    @contextmanager
    def step(self, window: Window) -> Iterator[None]:
        """From `on_step_begin` to the optimizer's step."""
        self.recount(window, "windows", "run_step")
        if self._samples:
            self._samples.check(window.batches[0])
        self.ledger.open(window)
        compat.fire(self._trainer, "on_step_begin")
        self._note_trained()
        with self.passes.step(window):
            yield

    def after_step(self, window: Window) -> None:
        trainer = self._trainer
        if self._samples and trainer.state.global_step % trainer.loop_options.sample_steps == 0:
            with self._residents.metrics.diverted():
                self._samples.write(window.batches[0], trainer._get_output_dir(self._run.trial))
        self.reports.if_due()
        if self.feed.inside_epoch and not trainer.control.should_epoch_stop:  # else the epoch's end comes first
            self.stop_if_out_of_time()

    def stop_if_out_of_time(self) -> None:
        self.reports.stop_if_out_of_time(self._started, self.notices)

    def recount(self, window: Window, *phases: str) -> None:
        # Decided by the class, not by the data, because counting may involve every process.
        if self.overrides(*phases):
            self.feed.recount(window)

    def zero_outside_model(self) -> None:
        for optimizer in self._outside_optimizers:
            optimizer.zero_grad(set_to_none=True)

    def _note_trained(self) -> None:
        trainer, additions = self._trainer, self._residents.additions
        if self._trainable_only:
            additions.frozen.note_trained(compat.uncompiled(trainer.model))
        registered = [obj for obj in additions.registry.objects.values() if isinstance(obj, torch.optim.Optimizer)]
        # DeepSpeed's optimizer holds partitions of the model's parameters, and clears them itself.
        optimizers = registered if trainer.is_deepspeed_enabled else [trainer.optimizer, *registered]
        groups = [(optimizer, len(optimizer.param_groups)) for optimizer in optimizers]
        if groups != self._watched_optimizers:
            inside = set(map(id, self._run.model.parameters()))
            outside = {
                optimizer: [p for p in _parameters(optimizer) if p.requires_grad and id(p) not in inside]
                for optimizer in optimizers
            }
            self._watched_optimizers = groups
            self._outside_optimizers = [optimizer for optimizer in optimizers if outside[optimizer]]
            self.passes.outside = [parameter for parameters in outside.values() for parameter in parameters]
