"""The windows of each epoch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from transformers.trainer_utils import has_length

from looptrainer import compat
from looptrainer._data.position import DataPosition, PositionMapper, shortest
from looptrainer._data.resumable_loader import ResumableLoader
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.rng import fork_rng
from looptrainer.run import Run, Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def _require_window(window: object, rule: str) -> None:
    if not isinstance(window, Window) or not window.batches:
        raise TypeError(f"{rule} Window objects with at least one batch, not {window!r:.80}.")


class WindowIterator:
    """Draws windows, and keeps `run.position` and the label counts true whatever `windows` is replaced by.

    Attributes:
        in_epoch: An epoch has begun and not ended.
        restore_rng: What sets the generators after a resume, once the epoch's start has drawn what it draws.
        checks_source: Whether a step needs a window that this object has seen pass. A session's don't.
    """

    def __init__(
        self, trainer: LoopTrainer, run: Run, setup: compat.TrainerSetup, mapper: PositionMapper, log_once: OnceLogger
    ) -> None:
        self._trainer, self._run, self._setup, self._log_once = trainer, run, setup, log_once
        self._mapper, self._ranks = mapper, Collectives(trainer.accelerator)
        self._endless = trainer.loop_options.epoch_length is not None  # The data runs on from epoch to epoch.
        self._reader = ResumableLoader(trainer, setup.dataloader, ends_together=not self._endless)
        self._batches: Iterator[Any] | None = None
        self._resumed: DataPosition | None = None  # It is kept until its data has been opened.
        self._replaced_before = False
        self._run_finished = False
        self._last_count: object = None
        self._last_tracked: Window | None = None
        self._has_source = False

        # These describe the current epoch. `DataPosition` says what `over` and `closed` mean.
        self._epoch: int | None = None
        self._length = setup.epoch_length
        self._committed = 0
        self._over = self._closed = False
        self._draws_itself = False  # The default `windows` is in use, and moves `run.position` on.
        self._is_empty = False
        self._ends: WeakKeyDictionary[Window, int] = WeakKeyDictionary()  # An override may draw windows ahead.

        self.in_epoch = False
        self.restore_rng: Callable[[], None] | None = None
        self.checks_source = True

    @property
    def epochs_done(self) -> float:
        """As `state.epoch` reports them."""
        return self._run.epoch + self._committed / self._length

    @property
    def has_more(self) -> bool:
        """Whether this epoch may have another window to train on."""
        return not (self._over or self._run_finished) and self._committed < self._length

    @property
    def ran_dry(self) -> bool:
        """At the end of an epoch: whether a whole pass has given no batch."""
        return self._is_empty and (self._run.position == 0 or not has_length(self._run.dataloader))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self._mapper.shape

    @property
    def _replaced(self) -> bool:
        return self._replaced_before or self._run.dataloader is not self._setup.dataloader

    # The place in the data

    def place(self) -> DataPosition:
        """For a checkpoint. A window that has been drawn but not trained on is left to the resumed run."""
        run, mapper = self._run, self._mapper
        cut_short = self._over or (self._trainer.control.should_epoch_stop and self._committed > 0)
        length = self._length if self._endless or has_length(run.dataloader) else None  # else it is from max_steps
        over = cut_short or (length is not None and self._committed >= length)
        where = DataPosition(run.epoch, self._committed, length, over, self._closed, self._replaced, mapper.shape)
        if self._epoch not in (None, run.epoch):  # an override saves before the epoch has begun
            where = replace(where, position=0, over=False, closed=False)
        where = replace(
            where,
            extra_steps=mapper.extra_steps,
            planned_length=mapper.planned_length,
            data_resized=mapper.data_resized,
        )
        if (waiting := self._resumed) is not None:
            return replace(where, reader=waiting.reader, drawn=waiting.drawn, skipped_rows=waiting.skipped_rows)
        if run.dataloader is not self._reader.dataloader and self._committed:
            return where  # The step has replaced the data, which will be read from its start.
        reader = self._reader.state()
        return replace(where, reader=reader, drawn=self._committed if reader is None else 0)

    def start(self) -> tuple[int, int]:
        """The epoch and position to begin at."""
        place = self._mapper.place
        if place is None:
            return self._setup.start
        if place.over and place.closed:
            return place.epoch + 1, 0
        return place.epoch, 0 if self._trainer.args.ignore_data_skip and not place.over else place.position

    def begin(self) -> None:
        """After `init_state`, which has the last word on the position."""
        run, place, skips = self._run, self._mapper.place, not self._trainer.args.ignore_data_skip
        self._committed = run.position
        if place is not None and self.start() == (run.epoch, run.position):
            self._replaced_before = place.replaced
            if run.position:
                self._over, self._closed, self._length = place.over, place.closed, place.length or self._length
            self._resumed = place if skips else None
            if skips and place.reader is not None and not place.replaced:
                self._reader.load(place.reader)
        elif run.position or (self._endless and skips):
            drawn = run.position + run.epoch * self._length * (self._endless and skips)
            self._resumed = DataPosition(run.epoch, run.position, drawn=drawn)
        if not self._endless and self._reader.index is None:
            compat.replay_finished_epochs(self._trainer, run)

    def commit(self, window: Window | None = None) -> None:
        """Every window up to this one, or else every one drawn so far, has been trained on or dropped for good."""
        position = self._run.position
        end = self._ends.get(window, position) if window else position
        self._committed = min(max(self._committed, end), position)
        self._reader.commit(ahead=position - self._committed)

    def close(self) -> None:
        """Let the dataloader's workers go."""
        self._batches = self.restore_rng = self._last_tracked = None

    # Epochs

    def epochs(self, finished: bool) -> Iterator[int]:
        """The planned epochs, and more if a change of data has left steps to make."""
        run, trainer = self._run, self._trainer
        if run.position == 0 or (self._endless and not (self._resumed and self._resumed.reader)):
            self._restore()
        if finished:
            if run.position and self._mapper.place is not None and not self._closed:
                self._run_finished = True
                yield run.epoch  # whose end is still owed
            return
        yield from range(run.epoch, run.plan.epochs)
        moved = self._replaced or self._mapper.extra_steps != 0 or self._mapper.data_resized
        # A run of so many epochs ends with them, unless its schedule was planned for data that it didn't all have.
        last_step = trainer.state.max_steps if self._mapper.data_resized else trainer.args.max_steps
        for epoch in itertools.count(max(run.epoch + (self._epoch == run.epoch), run.plan.epochs)):
            if not (moved and trainer.state.global_step < last_step):
                return
            step, resumed = trainer.state.global_step, self._epoch is None
            yield epoch
            moved = trainer.state.global_step > step or resumed

    def begin_epoch(self) -> None:
        run = self._run
        resuming = self._epoch is None and run.position > 0
        self._epoch, self.in_epoch, self._is_empty = run.epoch, True, run.position == 0
        self._draws_itself = self._closed = False
        self._ends.clear()
        self._over, self._committed = self._over and resuming, run.position
        if not self._endless:
            saved = self._mapper.place.length if resuming and self._mapper.place and self._resumed else None
            self._measure()
            self._length = saved or self._length  # its data may have been replaced since it began
            self._batches = None
            if not resuming:
                self._follow_dataloader()
                self._resumed = None

    def end_epoch(self, stopping: bool) -> None:
        """If the run is `stopping`, a resumed one goes on inside this epoch."""
        self._closed, self.in_epoch = True, False
        self._restore()
        if not stopping:
            self._over = True
            self.commit()

    def forgo_epoch_end(self) -> None:
        self._closed = True

    def _measure(self) -> None:
        run = self._run
        self._length = compat.start_epoch(self._trainer, run, self._setup)
        self._length = shortest(self._ranks, self._length) or 0
        self._trainer.callback_handler.train_dataloader = run.dataloader

    # Windows

    def next_window(self) -> Window | None:
        """For the default `windows`. It returns `None` at the end of the epoch."""
        run, size = self._run, self._trainer.args.gradient_accumulation_steps
        self._draws_itself, self._has_source = True, False
        if not self._endless and run.position == 0 and run.dataloader is not self._reader.dataloader:
            self._measure()
        if not self.has_more or run.position >= self._length:
            return None
        self._follow_dataloader()
        if self._batches is None:
            self._batches = self._cycle() if self._endless else self._first_pass(run.epoch)
        window = compat.fetch_window(self._trainer, self._batches, min(size, self._length - run.position))
        if not window.batches:
            return None
        if len(window.batches) < size and (fault := compat.short_window_fault(has_length(run.dataloader))):
            self._log_once.corrected(fault)
        run.position += len(window.batches)
        self._ends[window] = run.position
        self._last_count, self._has_source = window.num_items, True
        return window

    def _follow_dataloader(self) -> None:
        """New data is read from its start, unless it is put back in the middle of a resumed epoch."""
        run = self._run
        if run.dataloader is not self._reader.dataloader:
            self._reader, self._batches = ResumableLoader(self._trainer, run.dataloader, not self._endless), None
            self._trainer.callback_handler.train_dataloader = run.dataloader
            compat.set_epoch(run.dataloader, run.epoch)

    def _first_pass(self, index: int) -> Iterator[Any]:
        place, self._resumed, reader = self._resumed, None, self._reader
        if place is None:
            return reader.open(index)
        if place.reader is None:
            if place.replaced and not place.drawn:  # The saved run opened this data after its checkpoint.
                self._restore()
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
        with fork_rng(self._trainer.args.device):
            next(itertools.islice(batches, read, read), None)
        return batches

    def track(self, windows: Iterable[Window]) -> Iterator[Window]:
        """Pass on an epoch's windows. A user's own may end sooner on one process, and then they end there for all."""
        may_differ = bool(self._trainer._loop_overrides("run_epoch", "windows"))
        for window in () if self._over or self._run_finished else windows:
            _require_window(window, "windows() must yield")
            if may_differ and self._ranks.any(False):
                return
            if not self._draws_itself and window is not self._last_tracked:
                self._run.position += len(window.batches)
                self._resumed = None
            self._last_tracked, self._has_source, self._is_empty = window, True, False
            self._restore()  # Inside an epoch, the saved state dates from after the sampler drew its seed.
            yield window
            self._last_tracked = None
        if may_differ:
            self._ranks.any(True)

    def check_source(self, window: Window) -> None:
        """At the start of a step. The run's first must have its window from `next_window` or `track`."""
        _require_window(window, "run_step() must be given")
        if self.checks_source and not self._has_source:
            raise RuntimeError(
                f"{type(self._trainer).__name__}.run_epoch makes a step with a window that the loop has not seen pass, "
                "so it could neither stop on time nor resume in the right place. Write: "
                "for window in self.track_windows(run, your_windows)."
            )
        self.checks_source = self._is_empty = False
        self._restore()

    def recount(self, window: Window, changed_in: Sequence[str] = ()) -> None:
        """Count the labels of a window that one of these phases may have changed. A count that it set itself stands."""
        # This goes by the class and not by the data, because counting may involve every process.
        if changed_in and not self._trainer._loop_overrides(*changed_in):
            return
        if window.num_items is None or window.num_items is self._last_count:
            compat.recount(self._trainer, window)
            self._last_count = window.num_items

    def _restore(self) -> None:
        restore, self.restore_rng = self.restore_rng, None
        if restore is not None:
            restore()
