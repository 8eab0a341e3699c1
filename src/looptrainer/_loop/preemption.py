"""Stop a run between two steps, with a checkpoint: on SIGTERM or Ctrl-C, or when `max_seconds` is up."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from looptrainer import compat
from looptrainer._checkpoint.manager import CheckpointManager
from looptrainer._data.windows import WindowIterator
from looptrainer._loop.control_sync import ControlSync
from looptrainer._loop.signals import Signals
from looptrainer._loop.triggers import Triggers
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_GO_ON = "Resume the run to go on from there."


class PreemptionHandler:
    """Every process must make the same calls.

    Attributes:
        enabled: It is off in a session, whose owner decides when to stop.
        paused: The run has been stopped with a checkpoint, and is meant to be resumed.
    """

    def __init__(
        self,
        trainer: LoopTrainer,
        data: WindowIterator,
        triggers: Triggers,
        checkpoints: CheckpointManager,
        control_sync: ControlSync,
        signals: Signals,
        log_once: OnceLogger,
        started: float,
    ) -> None:
        self._trainer, self._data, self._triggers, self._checkpoints = trainer, data, triggers, checkpoints
        self._control_sync, self._signals, self._log_once, self._started = control_sync, signals, log_once, started
        self._ranks = Collectives(trainer.accelerator)
        self.enabled, self.paused = True, False

    @property
    def has_signal(self) -> bool:
        return self._signals.pending is not None

    def hold_signals(self) -> None:
        """From the first step on. Until then there was no work to lose."""
        if self.enabled:
            self._signals.hold()

    def release_signals(self) -> None:
        """At the end of the run. One that has arrived since the last step takes effect now."""
        self._signals.release()
        if self._signals.pending is not None:
            self._signals.deliver(self._signals.pending)

    def handle_signals(self) -> None:
        """Sync the control flags, complete a background save that has been written, and act on a signal."""
        if self.paused or not self.enabled:
            return
        shared = self._control_sync.sync(self._checkpoints.writing)
        if self._checkpoints.in_flight and not shared.writing:
            self._checkpoints.finish()
            self._control_sync.sync()  # That has fired on_save.
        if shared.signal is not None:
            self._save_and_stop(shared.signal)

    def _save_and_stop(self, signal_number: int) -> None:
        trainer, checkpoints = self._trainer, self._checkpoints
        graceful = self._ranks.any(self._signals.stops_gracefully(signal_number))
        if (trainer.args.save_strategy != "no" or graceful) and not checkpoints.has_current_step:
            self._triggers.save_now()
        checkpoints.finish()
        if checkpoints.has_current_step:
            self._log_once.warn(f"Step {trainer.state.global_step} is saved. {_GO_ON}")
        if graceful:
            self._signals.pending = None
            self.paused = trainer.control.should_training_stop = True
            return
        compat.finish_push(trainer)
        self._signals.deliver(signal_number)

    def stop_if_out_of_time(self) -> None:
        trainer, limit = self._trainer, self._trainer.loop_options.max_seconds
        if limit is None or not self.enabled or trainer.control.should_training_stop:
            return
        if self._data.in_epoch and (trainer.control.should_epoch_stop or not self._data.has_more):
            return  # The end of the epoch comes first, with its evaluation.
        if self._ranks.any(time.monotonic() - self._started >= limit):  # Clocks differ between processes.
            self.paused = trainer.control.should_training_stop = True
            trainer.control.should_log = False
            self._triggers.save_now()
            self._log_once.warn(
                f"max_seconds={limit} is up, so training stops at step {trainer.state.global_step} with a "
                f"checkpoint. {_GO_ON}"
            )
