"""Groups the training data into windows (the micro-batches of one update), and tracks the position in each epoch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from transformers.trainer_utils import has_length

from looptrainer import compat
from looptrainer._data.pass_record import BatchChecksum
from looptrainer._data.position import DataPosition, PositionMapper, shortest
from looptrainer._data.resumable_loader import ResumableLoader
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.rng import RNGState, fork_rng
from looptrainer.run import Run, Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class _Drawn(NamedTuple):
    """Where a window ends in its epoch, and the label count that the loop gave it."""

    end: int
    num_items: object


def _require_window(window: object, rule: str) -> None:
    if not isinstance(window, Window) or not isinstance(window.batches, (list, tuple)) or not window.batches:
        raise TypeError(f"{rule} Window objects with a list of at least one batch, not {window!r:.80}.")


class WindowIterator:
    """Fetches windows, and keeps `run.position` and the label counts right even if `windows` is overridden.

    Attributes:
        in_epoch: An epoch has begun and not ended.
        restore_rng: Sets the generators to the checkpoint's states. It is called once, after the epoch's start has
            drawn its seeds.
        is_tracking: `track` is handing out this epoch's windows.
        needs_tracking: The next step's window must have come through this object. That is checked for the run's first
            step, and not at all in a session.
    """

    def __init__(
        self, trainer: LoopTrainer, run: Run, setup: compat.TrainerSetup, mapper: PositionMapper, log_once: OnceLogger
    ) -> None:
        self._trainer, self._run, self._setup, self._log_once = trainer, run, setup, log_once
        self._mapper, self._ranks = mapper, Collectives(trainer.accelerator)
        self._endless = trainer.loop_options.epoch_length is not None  # The data runs on from epoch to epoch.
        self._loader = ResumableLoader(trainer, setup.dataloader, ends_together=not self._endless)
        self._batches: Iterator[Any] | None = None
        self._resumed: DataPosition | None = None  # It is kept until its data has been opened.
        self._replaced_before = False
        self._run_finished = False
        self._last_count: object = None
        self._being_tracked: WeakSet[Window] = WeakSet()  # `track` may be applied twice, and counts each once.
        self._has_source = self._has_begun = False

        # These describe the current epoch. `DataPosition` says what `over` and `closed` mean.
        self._epoch: int | None = None
        self._length = setup.epoch_length
        self._committed = 0
        self._over = self._closed = False
        self._default_windows = False  # The default `windows` is in use, and moves `run.position` on.
        self._is_empty = False
        self._first_batch: int | None = None
        self._first_batch_is_unconfirmed = False
        self._epoch_rng: dict[str, Any] | None = None
        self._drawn: WeakKeyDictionary[Window, _Drawn] = WeakKeyDictionary()  # An override may draw windows ahead.

        self.in_epoch = False
        self.restore_rng: Callable[[], None] | None = None
        self.is_tracking = False
        self.needs_tracking = True

    @property
    def epochs_done(self) -> float:
        """The number of epochs completed, with a fraction for the current one, as `state.epoch` reports it."""
        return self._run.epoch + self._committed / self._length

    @property
    def has_more(self) -> bool:
        """Whether this epoch may have another window to train on."""
        return not (self._over or self._run_finished) and self._committed < self._length

    @property
    def gave_no_batch(self) -> bool:
        """Whether the epoch that has just ended read a pass over the data and got no batch."""
        return self._is_empty and (self._run.position == 0 or not has_length(self._run.dataloader))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self._mapper.shape

    @property
    def _replaced(self) -> bool:
        return self._replaced_before or self._run.dataloader is not self._setup.dataloader

    # The position in the data

    def saved_position(self) -> DataPosition:
        """The position to save. A window that was fetched but not trained on is left to the resumed run."""
        run, mapper = self._run, self._mapper
        cut_short = self._over or (self._trainer.control.should_epoch_stop and self._committed > 0)
        # A stream's length comes from `max_steps`, which a resumed run may change, so it is not saved.
        length = self._length if self._endless or has_length(run.dataloader) else None
        over = cut_short or (length is not None and self._committed >= length)
        current = DataPosition(run.epoch, self._committed, length, over, self._closed, self._replaced, mapper.shape)
        if self._epoch not in (None, run.epoch):  # An override is saving before the epoch has begun.
            current = replace(current, position=0, over=False, closed=False)
        current = replace(
            current,
            extra_steps=mapper.extra_steps,
            planned_length=mapper.planned_length,
            data_resized=mapper.data_resized,
            first_batch=None if self._default_windows else self._first_batch,
            epoch_rng=None if self._default_windows else self._epoch_rng,
        )
        if (waiting := self._resumed) is not None:
            return replace(current, reader=waiting.reader, drawn=waiting.drawn, skipped_rows=waiting.skipped_rows)
        if run.dataloader is not self._loader.dataloader and self._committed:
            return current  # The step has replaced the data, which will be read from its start.
        reader = self._loader.state()
        return replace(current, reader=reader, drawn=self._committed if reader is None else 0)

    def start(self) -> tuple[int, int]:
        """The epoch and position to begin at."""
        saved = self._mapper.start
        if saved is None:
            return self._setup.start
        if saved.over and saved.closed:
            return saved.epoch + 1, 0
        return saved.epoch, 0 if self._trainer.args.ignore_data_skip and not saved.over else saved.position

    def begin(self) -> None:
        """Load the position. It is called after `init_state`, which may have changed it."""
        run, saved = self._run, self._mapper.start
        skips, self._has_begun = not self._trainer.args.ignore_data_skip, True
        self._committed = run.position
        if saved is not None and self.start() == (run.epoch, run.position):
            self._replaced_before = saved.replaced
            if run.position:
                self._over, self._closed = saved.over, saved.closed
                self._length, self._epoch_rng = saved.length or self._length, saved.epoch_rng
                self._first_batch = saved.first_batch
            self._resumed = saved if skips else None
            if skips and saved.reader is not None and not saved.replaced:
                self._loader.load(saved.reader)
        elif run.position or (self._endless and skips):
            drawn = run.position
            if self._endless and skips:
                drawn += run.epoch * self._length
            self._resumed = DataPosition(run.epoch, run.position, drawn=drawn)
        if not self._endless and self._loader.index is None:
            compat.replay_finished_epochs(self._trainer, run)

    def commit(self, window: Window | None = None) -> None:
        """Mark the windows up to this one, or else all that were fetched, as trained on or dropped for good."""
        position = self._run.position
        end = self._drawn[window].end if window is not None and window in self._drawn else position
        self._committed = min(max(self._committed, end), position)
        self._loader.commit(ahead=position - self._committed)

    def indices_of(self, batch: Any) -> Sequence[Any] | None:
        """Its rows' indices in the dataset, if the loop has drawn it from one that has indices."""
        return self._loader.indices.of(batch)

    def close(self) -> None:
        """Drop the iterator, so that the dataloader's workers can exit."""
        self._batches = self.restore_rng = None

    # Epochs

    def epochs(self, finished: bool) -> Iterator[int]:
        """The planned epochs, and more if a change of data has left steps to make."""
        run, trainer = self._run, self._trainer
        if run.position == 0 or (self._endless and not (self._resumed and self._resumed.reader)):
            self._restore_rng_once()
        if finished:
            if run.position and self._mapper.start is not None and not self._closed:
                self._run_finished = True
                yield run.epoch  # Its `on_epoch_end` has not been fired yet.
            return
        yield from range(run.epoch, run.plan.epochs)
        plan_is_off = self._replaced or self._mapper.extra_steps != 0 or self._mapper.data_resized
        # A run of so many epochs ends with them, unless its schedule was planned for data that it didn't all have.
        last_step = trainer.state.max_steps if self._mapper.data_resized else trainer.args.max_steps
        for epoch in itertools.count(max(run.epoch + (self._epoch == run.epoch), run.plan.epochs)):
            if not (plan_is_off and trainer.state.global_step < last_step):
                return
            step, resumed = trainer.state.global_step, self._epoch is None
            yield epoch
            plan_is_off = trainer.state.global_step > step or resumed

    def begin_epoch(self) -> None:
        run = self._run
        if not self._has_begun:
            raise RuntimeError(
                "No epoch can begin before training has. To see a batch, use next(iter(run.dataloader))."
            )
        resuming = self._epoch is None and run.position > 0
        self._epoch = run.epoch
        self.in_epoch = True
        self._is_empty = run.position == 0
        self._default_windows = self._closed = False
        self._drawn.clear()
        self._over = self._over and resuming
        self._committed = run.position
        if not self._endless:
            saved_length = self._mapper.start.length if resuming and self._mapper.start and self._resumed else None
            self._measure()
            self._length = saved_length or self._length  # The data may have been replaced since the epoch began.
            self._batches = None
            if not resuming:
                self._follow_dataloader()
                self._resumed = None

    def end_epoch(self, stopping: bool) -> None:
        """Close the epoch. If the run is `stopping`, a resumed run will go on inside this epoch."""
        self._closed, self.in_epoch = True, False
        self._restore_rng_once()
        if not stopping:
            self._over = True
            self.commit()

    def skip_epoch_end(self) -> None:
        """Count this epoch's `on_epoch_end` as fired, so that a resume doesn't fire it."""
        self._closed = True

    def _measure(self) -> None:
        """Start the epoch, and take its length from the process with the fewest batches."""
        run = self._run
        self._length = compat.start_epoch(self._trainer, run, self._setup)
        self._length = shortest(self._ranks, self._length) or 0
        self._trainer.callback_handler.train_dataloader = run.dataloader

    # Windows

    def next_window(self) -> Window | None:
        """Fetch a window for the default `windows`, or return `None` at the end of the epoch."""
        run, size = self._run, compat.real_accumulation_steps(self._trainer)  # A thread may draw while a loss runs.
        self._default_windows, self._has_source = True, False
        if not self._endless and run.position == 0 and run.dataloader is not self._loader.dataloader:
            self._measure()
        if not self.has_more or run.position >= self._length:
            return None
        self._follow_dataloader()
        if self._batches is None:
            self._batches = self._cycle() if self._endless else self._open_pass(run.epoch)
        self._loader.begin_window(back_to_back=not self._trainer._loop_overrides("get_batch_samples"))
        is_recounted = bool(self._trainer._loop_overrides("run_epoch", "windows"))
        with self._trainer._loop_state.time_shares.during("waiting for data"):
            size_left = min(size, self._length - run.position)
            window = compat.fetch_window(self._trainer, self._batches, size_left, is_recounted)
        if not window.batches:
            return None
        if len(window.batches) < size and (fault := compat.short_window_fault(has_length(run.dataloader))):
            self._log_once.corrected(fault)
        run.position += len(window.batches)
        self._drawn[window] = _Drawn(run.position, window.num_items)
        self._last_count = window.num_items
        # An override of `windows` may end sooner on one process, and only `track` can end it for the others too.
        self._has_source = self._ranks.count == 1 or not self._trainer._loop_overrides("windows")
        return window

    def _follow_dataloader(self) -> None:
        """Switch to `run.dataloader` if an override has replaced it.

        New data is read from its start, unless it is put back in the middle of a resumed epoch.
        """
        run = self._run
        if run.dataloader is not self._loader.dataloader:
            self._loader = ResumableLoader(self._trainer, run.dataloader, ends_together=not self._endless)
            self._batches = None
            self._trainer.callback_handler.train_dataloader = run.dataloader
            compat.set_epoch(run.dataloader, run.epoch)

    def _open_pass(self, index: int) -> Iterator[Any]:
        """Open a pass over the data. The first one after a resume starts at the saved position."""
        reader = self._loader
        saved, self._resumed = self._resumed, None
        if saved is None:
            return reader.open(index)
        if saved.reader is None:
            if saved.replaced and not saved.drawn:  # The saved run opened this data after its checkpoint.
                self._restore_rng_once()
            return reader.open(index, saved.drawn, saved.skipped_rows)
        if reader.index is None:
            reader.load(saved.reader)
        self._restore_rng_once()
        if compat.overrides_resumed_dataloader(self._trainer):
            return reader.open(index, saved.reader["passes"][-1]["drawn"])
        return reader.resume()

    def _cycle(self) -> Iterator[Any]:
        """Chain passes over the data without end, from where the saved run was. This is for `epoch_length`."""
        reader, saved = self._loader, self._resumed
        first = read = 0
        if saved is not None and saved.reader is not None:
            first = saved.reader["passes"][-1]["index"]
        elif saved is not None:
            sized = has_length(reader.dataloader)
            first, skip = divmod(saved.drawn, len(reader.dataloader) or 1) if sized else (0, saved.drawn)
            # The last batch skipped is really read: starting a pass draws a seed, which the saved run had drawn.
            read = min(skip, 1) if sized else skip
            self._resumed = replace(saved, drawn=skip - read)

        def passes() -> Iterator[Any]:
            for index in itertools.count(first):
                compat.set_epoch(reader.dataloader, index)
                empty = self._resumed is None
                for batch in self._open_pass(index):
                    empty = False
                    yield batch
                if empty:
                    return

        batches = passes()
        with fork_rng(self._trainer.args.device):
            next(itertools.islice(batches, read, read), None)
        return batches

    def before_first_window(self) -> None:
        """A rewritten `windows` opens the dataloader itself, and on a resume must get the same order from it."""
        if not self._trainer._loop_overrides("run_epoch", "windows"):
            return
        device = self._trainer.args.device
        if self._run.position == 0:
            self._epoch_rng, self._first_batch = RNGState(device).state_dict(), None
        elif self._epoch_rng is not None and self.restore_rng is not None:
            RNGState.from_state_dict(self._epoch_rng, device).restore()

    def track(self, windows: Iterable[Window]) -> Iterator[Window]:
        """Yield an epoch's windows, and count them. If they run out on one process, they end there for all."""
        may_differ = bool(self._trainer._loop_overrides("run_epoch", "windows"))
        self.is_tracking, position = True, self._run.position
        try:
            for window in () if self._over or self._run_finished else self._timed(windows):
                _require_window(window, "windows() must yield")
                if may_differ and self._some_process_has_run_out(has_run_out=False):
                    return
                if not self._default_windows and window not in self._being_tracked:
                    self._count_own(window, position)
                position, self._has_source, self._is_empty = self._run.position, True, False
                self._restore_rng_once()  # Inside an epoch, the saved state dates from after the sampler drew its seed.
                yield window
                self._being_tracked.discard(window)
            if may_differ:
                self._some_process_has_run_out(has_run_out=True)
        finally:
            self.is_tracking = False

    def _timed(self, windows: Iterable[Window]) -> Iterator[Window]:
        """An override of `windows` may read the data itself."""
        shares = self._trainer._loop_state.time_shares
        shares.switch("waiting for data")
        for window in windows:
            shares.switch("other")
            yield window
            shares.switch("waiting for data")
        shares.switch("other")

    def _some_process_has_run_out(self, has_run_out: bool) -> bool:
        return self._ranks.any(has_run_out)

    def _count_own(self, window: Window, position: int) -> None:
        """Move the position on for a window that an override has made. It was at `position` after the last one."""
        run, name = self._run, type(self._trainer).__name__
        if run.position != position:
            raise RuntimeError(f"{name} changes run.position while it yields windows. Drop that: the loop keeps it.")
        is_resuming = self._resumed is not None
        if position == 0 or is_resuming or self._first_batch_is_unconfirmed:
            digest = BatchChecksum(window.batches[0]).digest()
            if is_resuming and digest is not None and digest == self._first_batch:
                raise RuntimeError(
                    f"{name} resumes its epoch with the epoch's first batch, so it would train on those rows twice. "
                    "Skip the batches that are done: itertools.islice(run.dataloader, run.position, None)."
                )
            if position == 0:
                self._first_batch = digest
            elif digest == self._first_batch:  # Data that repeats itself can't show whether it was skipped.
                self._first_batch = None
            self._first_batch_is_unconfirmed = position == 0
        run.position += len(window.batches)
        self._resumed = None
        self._drawn[window] = _Drawn(run.position, None)
        self._being_tracked.add(window)

    def check_source(self, window: Window) -> None:
        """Check a step's window. The run's first must have come from `next_window` or `track`."""
        _require_window(window, "run_step() must be given")
        if self.needs_tracking and not self._has_source:
            raise RuntimeError(
                f"{type(self._trainer).__name__}.run_epoch makes a step with a window that the loop has not seen pass, "
                "so it could neither stop on time nor resume in the right place. Write `for window in "
                "self.track_windows(run, your_windows)`, and take them from it one at a time, not as a list."
            )
        self.needs_tracking = False
        self._is_empty = False
        self._restore_rng_once()

    def recount(self, window: Window, changed_in: Sequence[str] = ()) -> None:
        """Count a window's labels again if a phase in `changed_in` is overridden. A count set by that phase is kept."""
        # This goes by the class and not by the data, because counting may involve every process.
        if changed_in and not self._trainer._loop_overrides(*changed_in):
            return
        if window in self._drawn and self._default_windows and self._trainer._loop_overrides("get_batch_samples"):
            return  # That override has counted it, or has decided not to.
        ours = (self._last_count, *(drawn.num_items for drawn in self._drawn.values()))
        if window.num_items is None or any(window.num_items is count for count in ours):
            compat.recount(self._trainer, window)
            self._last_count = window.num_items

    def _restore_rng_once(self) -> None:
        restore, self.restore_rng = self.restore_rng, None
        if restore is not None:
            restore()
