"""The windows of each epoch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from transformers.trainer_utils import has_length

from looptrainer import compat
from looptrainer._data.place import Place, Placing, shortest
from looptrainer._data.reader import Reader
from looptrainer._generators import draws_undone
from looptrainer._notices import Notices
from looptrainer._ranks import Ranks
from looptrainer.run import Run, Window


class Feed:
    """Draws windows, and keeps `run.position` and the label counts true whatever `windows` is replaced by.

    Attributes:
        restore_generators: Owed after a resume, once the epoch's start has drawn what it draws.
        ran_dry: A whole pass gave no batch.
    """

    def __init__(self, trainer: Any, run: Run, handover: compat.Handover, placing: Placing, notices: Notices) -> None:
        self._trainer, self._run, self._handover, self._notices = trainer, run, handover, notices
        self._placing, self._ranks = placing, Ranks(trainer.accelerator)
        self._endless = trainer.loop_options.epoch_length is not None
        self._length = handover.epoch_length
        self._drawing = self._finished = self._over = self._closed = self._replaced_before = False
        self._last_count: object = None
        self._reader = Reader(trainer, handover.dataloader, ends_together=not self._endless)
        self._batches: Iterator[Any] | None = None
        self._resumed: Place | None = None  # until its data has been opened
        self._epoch: int | None = None
        self._settled = 0
        self.restore_generators: Callable[[], None] | None = None
        self.ran_dry = False

    @property
    def progress(self) -> float:
        """Epochs done, as `state.epoch` reports them."""
        return self._run.epoch + self._run.position / self._length

    @property
    def inside_epoch(self) -> bool:
        return not self._over and self._run.position < self._length

    @property
    def shape(self) -> tuple[int, int, int]:
        return self._placing.shape

    @property
    def _replaced(self) -> bool:
        return self._replaced_before or self._run.dataloader is not self._handover.dataloader

    # The place in the data

    def place(self) -> Place:
        """For a checkpoint. A window that has been drawn but not trained on is left to the resumed run."""
        run, placing = self._run, self._placing
        cut_short = self._over or (self._trainer.control.should_epoch_stop and self._settled > 0)
        length = self._length if self._endless or has_length(run.dataloader) else None  # else it is from max_steps
        over = cut_short or (length is not None and self._settled >= length)
        where = Place(run.epoch, self._settled, length, over, self._closed, self._replaced, placing.shape)
        if self._epoch not in (None, run.epoch):  # an override saves before the epoch has begun
            where = replace(where, position=0, over=False, closed=False)
        where = replace(
            where,
            extra_steps=placing.extra_steps,
            planned_length=placing.planned_length,
            data_resized=placing.data_resized,
        )
        if (waiting := self._resumed) is not None:
            return replace(where, reader=waiting.reader, drawn=waiting.drawn, skipped_rows=waiting.skipped_rows)
        reader = self._reader.state()
        return replace(where, reader=reader, drawn=self._settled if reader is None else 0)

    def start(self) -> tuple[int, int]:
        """The epoch and position to begin at."""
        place = self._placing.place
        if place is None:
            return self._handover.start
        if place.over and place.closed:
            return place.epoch + 1, 0
        return place.epoch, 0 if self._trainer.args.ignore_data_skip and not place.over else place.position

    def begin(self) -> None:
        """After `init_state`, which has the last word on the position."""
        run, place, skips = self._run, self._placing.place, not self._trainer.args.ignore_data_skip
        self._settled = run.position
        if place is not None and self.start() == (run.epoch, run.position):
            self._replaced_before = place.replaced
            if run.position:
                self._over, self._closed, self._length = place.over, place.closed, place.length or self._length
            self._resumed = place if skips else None
            if skips and place.reader is not None and not place.replaced:
                self._reader.load(place.reader)
        elif run.position or (self._endless and skips):
            drawn = run.position + run.epoch * self._length * (self._endless and skips)
            self._resumed = Place(run.epoch, run.position, drawn=drawn)
        if not self._endless and self._reader.index is None:
            compat.replay_finished_epochs(self._trainer, run)

    def settle(self) -> None:
        """Every window drawn so far has been trained on, or dropped for good."""
        self._settled = self._run.position
        self._reader.settle()

    def close(self) -> None:
        """Let the dataloader's workers go."""
        self._batches = self.restore_generators = None

    # Epochs

    def epochs(self, finished: bool) -> Iterator[int]:
        """The planned epochs, and more if a change of data has left steps to make."""
        run, trainer = self._run, self._trainer
        if run.position == 0 or (self._endless and not (self._resumed and self._resumed.reader)):
            self._restore()
        if finished:
            if run.position and self._placing.place is not None and not self._closed:
                self._finished = True
                yield run.epoch  # whose end is still owed
            return
        yield from range(run.epoch, run.plan.epochs)
        moved = self._replaced or self._placing.extra_steps != 0 or self._placing.data_resized
        # A run of so many epochs ends with them, unless its schedule was planned for data that it didn't all have.
        last_step = trainer.state.max_steps if self._placing.data_resized else trainer.args.max_steps
        for epoch in itertools.count(max(run.epoch + (self._epoch == run.epoch), run.plan.epochs)):
            if not (moved and trainer.state.global_step < last_step):
                return
            step, resumed = trainer.state.global_step, self._epoch is None
            yield epoch
            moved = trainer.state.global_step > step or resumed

    def start_epoch(self) -> None:
        run = self._run
        resuming = self._epoch is None and run.position > 0
        self._epoch, self._drawing, self._closed = run.epoch, False, False
        self._over, self._settled = self._over and resuming, run.position
        if not self._endless:
            saved = self._placing.place.length if resuming and self._placing.place and self._resumed else None
            self._measure()
            self._length = saved or self._length  # its data may have been replaced since it began
            self._batches = None
            if not resuming:
                self._follow_dataloader()
                self._resumed = None

    def end_epoch(self, stopping: bool) -> None:
        """If the run is `stopping`, a resumed one goes on inside this epoch."""
        self._closed = True
        if not stopping:
            self._over = True
            self.settle()

    def forgo_epoch_end(self) -> None:
        self._closed = True

    def _measure(self) -> None:
        run = self._run
        self._length = compat.start_epoch(self._trainer, run, self._handover)
        self._length = shortest(self._ranks, self._length) or 0
        self._trainer.callback_handler.train_dataloader = run.dataloader

    # Windows

    def draw(self) -> Iterator[Window]:
        """The default `windows`."""
        run, size = self._run, self._trainer.args.gradient_accumulation_steps
        if self._epoch != run.epoch:  # a `run_epoch` of the user's own
            self.start_epoch()
        self._drawing = True
        if not self._endless and run.position == 0 and run.dataloader is not self._reader.dataloader:
            self._measure()
        while run.position < self._length and not self._over:
            self._follow_dataloader()
            if self._batches is None:
                self._batches = self._cycle() if self._endless else self._first_pass(run.epoch)
            window = compat.fetch_window(self._trainer, self._batches, min(size, self._length - run.position))
            if not window.batches:
                return
            if len(window.batches) < size and (fault := compat.short_window_fault(has_length(run.dataloader))):
                self._notices.corrected(fault)
            run.position += len(window.batches)
            self._last_count = window.num_items
            yield window

    def _follow_dataloader(self) -> None:
        """New data is read from its start, unless it is put back in the middle of a resumed epoch."""
        run = self._run
        if run.dataloader is not self._reader.dataloader:
            self._reader, self._batches = Reader(self._trainer, run.dataloader, not self._endless), None
            self._trainer.callback_handler.train_dataloader = run.dataloader
            compat.set_epoch(run.dataloader, run.epoch)

    def _first_pass(self, index: int) -> Iterator[Any]:
        place, self._resumed, reader = self._resumed, None, self._reader
        if place is None:
            return reader.open(index)
        if place.reader is None:
            return reader.open(index, place.drawn, place.skipped_rows)
        if reader.index is None:
            reader.load(place.reader)
        self._restore()
        if compat.skips_in_own_way(self._trainer):
            return reader.open(index, place.reader["passes"][-1]["drawn"])
        return reader.resume()

    def _cycle(self) -> Iterator[Any]:
        """Pass after pass over the data, from where the saved run was."""
        reader, place = self._reader, self._resumed
        first = read = 0
        if place is not None and place.reader is not None:
            first = place.reader["passes"][-1]["index"]
        elif place is not None:
            sized = has_length(reader.dataloader)
            first, skip = divmod(place.drawn, len(reader.dataloader) or 1) if sized else (0, place.drawn)
            # The last batch skipped is really read: starting a pass draws a seed, which the saved run had drawn.
            read = min(skip, 1) if sized else skip
            self._resumed = replace(place, drawn=skip - read)

        def passes() -> Iterator[Any]:
            for index in itertools.count(first):
                compat.set_epoch(reader.dataloader, index)
                empty = self._resumed is None
                for batch in self._first_pass(index):
                    empty = False
                    yield batch
                if empty:
                    return

        batches = passes()
        with draws_undone(self._trainer.args.device):
            next(itertools.islice(batches, read, read), None)
        return batches

    def deal(self, windows: Callable[[Run], Iterable[Window]], own: bool) -> Iterator[Window]:
        """Check and pass on what the `windows` phase yields. The user's `own` may end sooner on one process."""
        run, empty = self._run, self._run.position == 0
        for window in () if self._over or self._finished else windows(run):
            if not isinstance(window, Window) or not window.batches:
                raise TypeError(f"windows() must yield Window objects with at least one batch, not {window!r:.80}.")
            if own and self._ranks.any(False):
                break
            if not self._drawing:
                run.position += len(window.batches)
                self._resumed = None
            # Inside an epoch, the saved state dates from after the sampler drew its seed.
            self._restore()
            empty = False
            yield window
        else:
            if own:
                self._ranks.any(True)
        self._restore()
        self.ran_dry = empty and (run.position == 0 or not has_length(run.dataloader))

    def recount(self, window: Window) -> None:
        """Count the labels of a window that an override may have changed. A count it set itself stands."""
        if window.num_items is None or window.num_items is self._last_count:
            compat.recount(self._trainer, window)
            self._last_count = window.num_items

    def _restore(self) -> None:
        restore, self.restore_generators = self.restore_generators, None
        if restore is not None:
            restore()
