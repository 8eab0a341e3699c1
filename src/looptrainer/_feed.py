"""The way from the dataloader to the windows of an epoch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from transformers.trainer_utils import has_length

from looptrainer import compat
from looptrainer._generators import draws_undone
from looptrainer._notices import Notices
from looptrainer.run import Run, Window


class Feed:
    """Draws windows, and keeps `run.position` and the label counts true whatever `windows` is replaced by.

    Attributes:
        epoch_over: The current epoch will get no further window, even if it has batches left.
    """

    def __init__(self, trainer: Any, run: Run, handover: compat.Handover, notices: Notices) -> None:
        self._trainer, self._run, self._handover, self._notices = trainer, run, handover, notices
        self._endless = trainer.loop_options.epoch_length is not None
        self._generators_owed = run.checkpoint is not None
        self._length = handover.epoch_length
        self._drawing = self.epoch_over = False
        self._last_count: object = None
        self._dataloader: Any = None  # the one that `_drawn` counts the batches of
        self._batches: Iterator[Any] | None = None
        self._drawn = 0
        self._saved: dict[str, int] | None = None

    @property
    def progress(self) -> float:
        """Epochs done, as `state.epoch` reports them."""
        return self._run.epoch + self._run.position / self._length

    @property
    def inside_epoch(self) -> bool:
        return not self.epoch_over and self._run.position < self._length

    def position(self) -> dict[str, int]:
        """For a checkpoint. Once data is replaced or windows are dropped, the step count no longer tells it."""
        run = self._run
        epoch, position = (run.epoch, run.position) if self.inside_epoch else (run.epoch + 1, 0)
        drawn = self._drawn if self._drawing and (self.inside_epoch or self._endless) else position
        place = {"epoch": epoch, "position": position, "drawn": drawn}
        return {**place, "length": self._length, "batch_size": self._rows_per_batch, "replaced": self._replaced}

    @property
    def _replaced(self) -> bool:
        return self._run.dataloader is not self._handover.dataloader or bool(self._saved and self._saved["replaced"])

    def start(self, saved: dict[str, int] | None) -> tuple[int, int]:
        """The epoch and position to begin at."""
        if saved is None or saved["batch_size"] != self._rows_per_batch:
            return self._handover.start
        if self._trainer.args.ignore_data_skip:
            return saved["epoch"], 0
        self._saved = saved
        return saved["epoch"], saved["position"]

    @property
    def _rows_per_batch(self) -> int:
        return int(self._trainer._train_batch_size * self._trainer.args.world_size)

    def begin(self) -> None:
        """After `init_state`, which has the last word on the position."""
        run, saved = self._run, self._saved
        self._dataloader, self._drawn = run.dataloader, run.position
        if saved is not None and (saved["epoch"], saved["position"]) == (run.epoch, run.position):
            self._drawn = saved["drawn"]
        elif self._endless and not self._trainer.args.ignore_data_skip:
            self._drawn += run.epoch * self._length
        if not self._endless:
            compat.replay_finished_epochs(self._trainer, run)

    def epochs(self) -> Iterator[int]:
        """The planned epochs, and more if `max_steps` was given and replaced data has made them shorter."""
        run, trainer = self._run, self._trainer
        if run.position == 0 or self._endless:
            self._restore_generators()
        yield from range(run.epoch, run.plan.epochs)
        moved = self._replaced
        for epoch in itertools.count(max(run.epoch, run.plan.epochs)):
            if not (moved and trainer.state.global_step < trainer.args.max_steps):
                return
            step = trainer.state.global_step
            yield epoch
            moved = trainer.state.global_step > step

    def start_epoch(self) -> None:
        run = self._run
        self._drawing = self.epoch_over = False
        if not self._endless:
            self._length = compat.start_epoch(self._trainer, run, self._handover)
            self._dataloader, self._batches = run.dataloader, None
            self._drawn = self._drawn if run.position else 0
            if run.position and self._saved is not None:  # its data may have been replaced since it began
                self._length = self._saved["length"]
            self._trainer.callback_handler.train_dataloader = run.dataloader

    def draw(self) -> Iterator[Window]:
        """The default `windows`."""
        run, size = self._run, self._trainer.args.gradient_accumulation_steps
        self._drawing = True
        if not self._endless and run.position == 0 and run.dataloader is not self._dataloader:
            self._length = compat.start_epoch(self._trainer, run, self._handover)
        while run.position < self._length:
            self._follow_dataloader()
            if self._batches is None:
                self._batches = self._cycle() if self._endless else self._rest_of_epoch()
            window = compat.fetch_window(self._trainer, self._batches, min(size, self._length - run.position))
            if not window.batches:
                return
            if len(window.batches) < size and (fault := compat.short_window_fault(has_length(run.dataloader))):
                self._notices.corrected(fault)
            run.position += len(window.batches)
            self._drawn += len(window.batches)
            self._last_count = window.num_items
            yield window

    def _follow_dataloader(self) -> None:
        """New data is read from its start, unless it is put back in the middle of a resumed epoch."""
        run = self._run
        if run.dataloader is not self._dataloader:
            resuming = self._batches is None and run.position > 0
            self._dataloader, self._batches, self._drawn = run.dataloader, None, self._drawn if resuming else 0
            self._trainer.callback_handler.train_dataloader = run.dataloader
            compat.set_epoch(run.dataloader, run.epoch)

    def _rest_of_epoch(self) -> Iterator[Any]:
        return compat.batches_after(self._trainer, self._dataloader, self._run.epoch, self._drawn)

    def _cycle(self) -> Iterator[Any]:
        """Pass after pass over the data, already advanced by the batches drawn."""
        dataloader = self._dataloader
        first, skip = divmod(self._drawn, len(dataloader) or 1) if has_length(dataloader) else (0, self._drawn)
        # The last batch skipped is really read: starting a pass draws a seed, which the saved run had drawn already.
        read = min(skip, 1) if has_length(dataloader) else skip

        def passes() -> Iterator[Any]:
            for index in itertools.count(first):
                compat.set_epoch(dataloader, index)
                empty = True
                for batch in compat.batches_after(self._trainer, dataloader, index, (skip - read) * (index == first)):
                    empty = False
                    yield batch
                if empty:
                    return

        batches = passes()
        with draws_undone(self._trainer.args.device):
            next(itertools.islice(batches, read, read), None)
        return batches

    def deal(self, windows: Callable[[Run], Iterable[Window]]) -> Iterator[Window]:
        """Check and pass on what the `windows` phase yields."""
        run, empty = self._run, self._run.position == 0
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
