"""The way from the dataloader to the windows of an epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from transformers.trainer_utils import has_length

from looptrainer import compat
from looptrainer._notices import Notices
from looptrainer.run import Run, Window


class Feed:
    """Draws windows, and keeps `run.position` and the label counts true whatever `windows` is replaced by."""

    def __init__(self, trainer: Any, run: Run, handover: compat.Handover, notices: Notices) -> None:
        self._trainer, self._run, self._handover, self._notices = trainer, run, handover, notices
        self._generators_owed = run.checkpoint is not None
        self._length = handover.epoch_length
        self._drawing = False
        self._last_count: object = None

    @property
    def progress(self) -> float:
        """Epochs done, as `state.epoch` reports them."""
        return self._run.epoch + self._run.position / self._length

    def start_epoch(self) -> None:
        self._length = compat.start_epoch(self._trainer, self._run, self._handover)
        self._drawing = False

    def draw(self) -> Iterator[Window]:
        """The default `windows`."""
        run, size = self._run, self._trainer.args.gradient_accumulation_steps
        self._drawing = True
        batches = compat.remaining_batches(self._trainer, run)
        while run.position < self._length:
            window = compat.fetch_window(self._trainer, batches, min(size, self._length - run.position))
            if not window.batches:
                return
            if len(window.batches) < size and (fault := compat.short_window_fault(has_length(run.dataloader))):
                self._notices.corrected(fault)
            run.position += len(window.batches)
            self._last_count = window.num_items
            yield window

    def deal(self, windows: Callable[[Run], Iterable[Window]]) -> Iterator[Window]:
        """Check and pass on what the `windows` phase yields."""
        run, empty = self._run, self._run.position == 0
        if run.position == 0:
            self._restore_generators()
        for window in windows(run):
            if not isinstance(window, Window) or not window.batches:
                raise TypeError(f"windows() must yield Window objects with at least one batch, not {window!r:.80}.")
            if not self._drawing:
                run.position += len(window.batches)
            # Inside an epoch, the saved state dates from after the sampler drew its seed.
            self._restore_generators()
            empty = False
            yield window
        self._restore_generators()
        if empty and (run.position == 0 or not has_length(run.dataloader)):
            self._notices.warn(
                f"The training data gave no batch in epoch {run.epoch}, so training stops at step "
                f"{self._trainer.state.global_step} of {run.plan.max_steps}. Is it a stream that can be read only once?"
            )
            self._trainer.control.should_training_stop = True

    def recount(self, window: Window) -> None:
        """Count the labels of a window that an override may have changed. A count it set itself stands."""
        if window.num_items is None or window.num_items is self._last_count:
            compat.recount(self._trainer, window)
            self._last_count = window.num_items

    def _restore_generators(self) -> None:
        if self._generators_owed:
            self._generators_owed = False
            self._trainer._load_rng_state(self._run.checkpoint)
