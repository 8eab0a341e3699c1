"""Between two updates: where processes agree, and where a run is stopped without losing work."""

from __future__ import annotations

import time
from typing import Any

from looptrainer import compat
from looptrainer._agreement import agree
from looptrainer._checkpoint.saver import Saver
from looptrainer._data.place import NO_BATCH
from looptrainer._notices import Notices
from looptrainer._ranks import Ranks
from looptrainer._reports import Reports
from looptrainer._signals import Signals

_GO_ON = "Resume the run to go on from there."


class Boundary:
    """Crossed after each update and at the end of each epoch.

    Attributes:
        paused: The run has been stopped with a checkpoint, and is meant to be resumed.
    """

    def __init__(
        self, trainer: Any, reports: Reports, saver: Saver, signals: Signals, notices: Notices, started: float
    ) -> None:
        self._trainer, self._reports, self._saver, self._signals = trainer, reports, saver, signals
        self._notices, self._started = notices, started
        self._ranks = Ranks(trainer.accelerator)
        self.paused = False

    @property
    def _saves(self) -> bool:
        return bool(self._trainer.args.save_strategy != "no")

    @property
    def _unsaved(self) -> bool:
        return bool(self._saver.last_step != self._trainer.state.global_step)

    def cross(self, declined: bool = False) -> None:
        """Act on a signal, and do what is due."""
        if self.paused:  # the resumed run will end this epoch
            return
        self._meet(declined)
        if self.paused:
            return
        due = self._reports.due
        self._reports.if_due()
        if due:  # callbacks have run, and time has passed
            self._meet()

    def _meet(self, declined: bool = False) -> None:
        agreed = agree(self._trainer, self._ranks, self._signals, self._saver.writing, declined)
        if self._saver.in_flight and not agreed.writing:
            self._saver.finish()
            agree(self._trainer, self._ranks, self._signals)  # after on_save
        if agreed.signal is not None:
            self._on_signal(agreed.signal)

    def _on_signal(self, number: int) -> None:
        trainer = self._trainer
        graceful = self._ranks.any(self._signals.stops_gracefully(number))
        if (self._saves or graceful) and self._unsaved:
            self._reports.save_now()
        self._saver.finish()
        if not self._unsaved:
            self._notices.warn(f"Step {trainer.state.global_step} is saved. {_GO_ON}")
        if graceful:
            self._signals.pending = None
            self.paused = trainer.control.should_training_stop = True
            return
        compat.finish_push(trainer)
        self._signals.deliver(number)

    def stop_if_out_of_time(self) -> None:
        trainer, limit = self._trainer, self._trainer.loop_options.max_seconds
        if limit is None or trainer.control.should_training_stop:
            return
        if self._ranks.any(time.monotonic() - self._started >= limit):  # clocks differ between processes
            self.paused = trainer.control.should_training_stop = True
            trainer.control.should_log = False
            self._reports.save_now()
            self._notices.warn(
                f"max_seconds={limit} is up, so training stops at step {trainer.state.global_step} with a "
                f"checkpoint. {_GO_ON}"
            )

    def stop_for_lack_of_data(self, epoch: int) -> None:
        trainer, state = self._trainer, self._trainer.state
        if state.global_step == 0:
            raise ValueError(NO_BATCH)
        self._notices.warn(
            f"The training data gave no batch in epoch {epoch}, so training stops at step "
            f"{state.global_step} of {state.max_steps}. Is it a stream that can be read only once?"
        )
        trainer.control.should_training_stop = True
        trainer.control.should_save |= trainer.args.save_strategy == "steps" and self._unsaved
