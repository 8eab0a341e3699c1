"""Iterates over a dataloader so that a resumed run gets the same next batch, with the same random draws.

A pass is one iteration over the dataloader. While it is read, a `PassRecord` keeps what decides its batches: the
generators' states, the samplers' attributes and, for a stream that has one, its `state_dict` from time to time. A
checkpoint holds that record and a checksum of the last batch. A resume replays the pass without training:

1. It first tries a partial replay. That skips to just before the saved batch, by index or by loading a stream's state,
   reads the few batches from there, and compares the last with the checksum.
2. If that is impossible (workers drew random numbers, or a stream has no state) or the checksum differs, it replays the
   pass from its first batch.

Persistent workers and some streams carry state from one pass into the next. For those, the earlier passes' records are
kept as well, and are replayed first.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from looptrainer import compat
from looptrainer._data import rows
from looptrainer._data.loader_parts import (
    is_independent_of_earlier_passes,
    loader_parts,
    stateful_source,
    workers_hold_position,
)
from looptrainer._data.pass_record import BatchChecksum, PassRecord
from looptrainer._data.row_indices import RowIndices
from looptrainer._data.sampler_attributes import SamplerAttributes
from looptrainer._data.worker_states import WorkerStateQueue, WorkerStateSender
from looptrainer._data.workers import Workers
from looptrainer._utils import codec
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import logger
from looptrainer._utils.rng_tracker import RNGTracker, States

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_END = object()
# If copying a stream's state takes longer than this, the next copy waits for a multiple of the time that it took.
_CHEAP_COPY_SECONDS = 0.002
_COPY_INTERVAL_FACTOR = 50


class ResumableLoader:
    """Wraps one dataloader. With `ends_together`, a stream ends on all processes when it ends on one."""

    def __init__(self, trainer: LoopTrainer, dataloader: Any, ends_together: bool) -> None:
        self._trainer, self.dataloader = trainer, dataloader
        self._ranks = Collectives(trainer.accelerator)
        self._parts = parts = loader_parts(trainer, dataloader)
        self._ends_together = ends_together and parts.is_stream and not parts.dispatched
        self._stateful = stateful_source(parts)
        self._depends_on_earlier = self._stateful is not None and not is_independent_of_earlier_passes(self._stateful)
        self._rng = RNGTracker(parts.parts)
        self._rng_after_fetch: States | None = None
        self._back_to_back = False
        with_attributes = ["sampler", "batch_sampler"]
        if parts.is_stream and self._stateful is None:
            with_attributes.append("dataset")
        self._sampler_attributes = SamplerAttributes(
            {name: part for name, part in parts.parts.items() if name.split(".")[0] in with_attributes}
        )
        self._workers = Workers() if parts.workers else None
        self._state_in_workers = workers_hold_position(parts)
        self._worker_states: WorkerStateQueue | None = None
        self._quiet = bool(trainer.args.disable_tqdm) or not trainer.is_local_process_zero()
        self._initial_stream_state = self._stream_state() if self._depends_on_earlier else None
        self._earlier_passes: list[PassRecord] = []  # The current pass depends on these.
        self._must_catch_up = False  # This process has yet to replay the earlier passes.
        self._record: PassRecord | None = None
        self._replayed_rng: States = {}
        self._checksum: BatchChecksum | None = None
        self._next_copy_time = 0.0
        self._committed = 0
        self.indices = RowIndices(parts)

    # Reading

    def open(self, index: int, skip: int = 0, skipped_rows: int = 0) -> Iterator[Any]:
        """Start a new pass, whose epoch number is `index`.

        `skip` batches are left out. That is for a position that has no record: Trainer's, or one that an override set.
        """
        self._close_pass()
        if self._must_catch_up:
            with self._rng.undone():
                attributes = self._sampler_attributes.values()
                self._catch_up()
                self._sampler_attributes.set(attributes)
            compat.set_epoch(self.dataloader, index)
        record = PassRecord(
            index,
            self._rng.states(),
            self._sampler_attributes.values(),
            skipped_rows,
            compat.order_of(self._parts.source),
        )
        self._record = replace(record, drawn=skip)
        self._replayed_rng = dict(record.start_rng)
        self._committed = skip
        if skip and (self._parts.can_skip or compat.overrides_resumed_dataloader(self._trainer)):
            yield from self._recorded(self._iterate(record, skip), running=False)
        else:
            batches = self._iterate(record)
            for _ in self._progress(skip):
                next(batches, _END)
            yield from self._recorded(batches, running=skip > 0)

    def commit(self, ahead: int) -> None:
        """Mark every batch yielded so far, but for the last `ahead`, as trained on or dropped for good."""
        self._committed = max(self._record.drawn - ahead, 0) if self._record else 0

    def begin_window(self, back_to_back: bool) -> None:
        """If nothing runs between its fetches, the generators needn't be read twice there. That takes 50 µs."""
        self._back_to_back, self._rng_after_fetch = back_to_back, None

    def _recorded(self, batches: Iterator[Any], running: bool) -> Iterator[Any]:
        """Yield `batches`, and record each fetch. `running` says that the pass's first batch has been fetched."""
        record = self._record
        assert record is not None
        self._rng_after_fetch = None
        while True:
            if running and self._stateful is not None:
                self._copy_stream_state_if_due(record)
            if running and self._worker_states:
                for batch_index, position in self._worker_states.positions(record.drawn):
                    record.add_stream_state(batch_index, position)
            before = self._rng_after_fetch if running and self._rng_after_fetch else self._rng.states()
            batch = next(batches, _END)
            if not running:
                self._rng.search()
            after = self._rng.states()
            record.record_fetch(before, after, self._replayed_rng)
            self._rng_after_fetch = after if self._back_to_back else None
            ended = batch is _END
            if self._ends_together:
                ended = self._ranks.any(ended)
            if ended:
                record.exhausted = True
                return
            record.drawn += 1
            self._checksum = BatchChecksum(batch)
            running = True
            yield batch

    def _copy_stream_state_if_due(self, record: PassRecord) -> None:
        began = time.monotonic()
        if began >= self._next_copy_time:
            record.add_stream_state(record.drawn + self._parts.ahead, self._stream_state())
            cost = time.monotonic() - began
            pause = cost * _COPY_INTERVAL_FACTOR if cost > _CHEAP_COPY_SECONDS else 0
            self._next_copy_time = began + pause

    def _stream_state(self) -> Any:
        return copy.deepcopy(self._stateful.state_dict())

    def _iterate(self, record: PassRecord, skip: int = 0, position: Any = None) -> Iterator[Any]:
        """Iterate over the dataloader, from batch `skip` or from a stream's `position`.

        A dataloader reads its sampler, its dataset and its workers' functions when it fetches the first batch, so the
        patches to those last only that long.
        """
        parts, dataloader = self._parts, self.dataloader
        if skip:
            dataloader = compat.without_first_batches(self._trainer, dataloader, record.index, skip)
        core = loader_parts(self._trainer, dataloader).core if skip else parts.core
        if self._state_in_workers:
            unit = self._ranks.count if parts.dispatched else 1
            head = unit if parts.padded and position is not None else 0
            self._worker_states = WorkerStateQueue(core, unit, head, position)
        sender = WorkerStateSender(self._worker_states.channel, parts.source) if self._worker_states else None
        with (
            rows.starting_at(parts, record, position, self._quiet),
            self.indices.noting(core),
            self._workers.starting(core, sender) if self._workers else nullcontext(),
            compat.worker_seed_not_drawn(core) if skip and parts.persistent and self._earlier_passes else nullcontext(),
        ):
            batches = iter(dataloader)
            first = compat.first_batch(dataloader, batches)
        if position is not None:
            compat.forget_position(self._stateful)
        if first:
            yield self.indices.attached(first.pop())
            yield from map(self.indices.attached, batches)

    def _close_pass(self) -> None:
        """Close the current pass, and keep as much of its record as later passes depend on."""
        record, self._record, self._checksum = self._record, None, None
        if record is None:
            return
        if self._workers and self._parts.persistent:
            if self._workers.drew or (
                self._parts.is_stream and not is_independent_of_earlier_passes(self._parts.source)
            ):
                self._earlier_passes.append(record)
            elif not self._earlier_passes:
                # Starting the workers is all that has to be replayed, and one batch does that.
                self._earlier_passes = [replace(record, drawn=1, exhausted=False)]
        elif self._depends_on_earlier:
            self._earlier_passes = [record] if self._replay_start(record) else [*self._earlier_passes, record]

    # Saving

    def state(self) -> dict[str, Any] | None:
        """The state for a checkpoint, as of the last `commit`. It is `None` before the first pass."""
        if self._record is None:
            return None
        record = replace(self._record, digest=self._checksum.digest()) if self._checksum else self._record
        if record.drawn != self._committed:
            record = replace(record, drawn=self._committed, exhausted=False, digest=None)
        records = [*self._earlier_passes, record]
        now, *attributes = self._sampler_attributes.packed(
            self._sampler_attributes.values(), *(each.sampler_attributes for each in records)
        )
        fields = [
            replace(each, sampler_attributes=kept).state_dict() for each, kept in zip(records, attributes, strict=True)
        ]
        initial = self._initial_stream_state
        if not codec.can_encode([initial, *(each.stream_states for each in records)]):
            fields, initial = [{**each, "anchors": {}} for each in fields], None
        self._rng.search()
        return {
            "passes": fields,
            "generators": self._rng.attribute_states(),
            "habits": now,  # This is the stored key for the samplers' attributes.
            "initial": initial,
            "rows": self._parts.rows,
            "workers_drew": bool(self._workers and self._workers.drew),
        }

    # Resuming

    def load(self, state: dict[str, Any]) -> None:
        """Take over a saved state. This is cheap, as no data is read before `open` or `resume`."""
        *self._earlier_passes, self._record = (PassRecord.from_state_dict(fields) for fields in state["passes"])
        self._committed, self._must_catch_up = self._record.drawn, True
        self._initial_stream_state = self._initial_stream_state if state["initial"] is None else state["initial"]
        self._rng.set(state["generators"])
        self._sampler_attributes.set(state["habits"])
        if self._workers and state["workers_drew"]:
            self._workers.note_draws()

    @property
    def index(self) -> int | None:
        return self._record.index if self._record else None

    def resume(self) -> Iterator[Any]:
        """Replay the loaded pass up to the checkpoint, and return an iterator over the rest of it."""
        record = self._record
        assert record is not None
        if record.exhausted:
            return iter(())
        with self._rng.undone():
            batches = self._replay_partially(record) or self._replay_from_start(record)
            if record.drawn == 0:  # The order must be drawn now, while the generators have the pass's saved states.
                batches = chain(list(islice(batches, 1)), batches)
        return self._recorded(batches, running=record.drawn > 0)

    def _replay_partially(self, record: PassRecord) -> Iterator[Any] | None:
        """Replay only the last few batches. Return `None` if that is impossible or gives another last batch."""
        parts, first = self._parts, self._replay_start(record)
        if parts.dispatched:  # Only the main process reads the data.
            first = self._ranks.gather(first)[0]
        unchecked = parts.is_stream and record.digest is None  # A stream's state may be incomplete.
        if self._any(not first or unchecked or (self._workers is not None and self._workers.drew)):
            return None
        if self._depends_on_earlier:
            self._catch_up()
        batches, digest = self._replay(record, first, record.drawn)
        if self._any(record.digest not in (None, digest)):
            self._must_catch_up = True
            return None
        # The batches came from a copy of the dataloader, so its persistent workers have not started yet.
        self._must_catch_up = parts.persistent and not parts.is_stream
        return batches

    def _replay_from_start(self, record: PassRecord) -> Iterator[Any]:
        if self._must_catch_up:
            self._catch_up()
        batches, digest = self._replay(record, 0, record.drawn)
        if record.drawn and record.digest not in (None, digest):
            logger.warning(
                f"Batch {record.drawn} of this pass over the training data is not the one that the saved run had, so "
                "the resumed run won't match an uninterrupted one. Has the data, its order or its collator changed?"
            )
        return batches

    def _catch_up(self) -> None:
        """Replay as much of the earlier passes as the state of the workers or of the stream depends on."""
        self._must_catch_up = False
        if self._initial_stream_state is not None:
            self._stateful.load_state_dict(copy.deepcopy(self._initial_stream_state))
        for record in self._earlier_passes:
            first = self._replay_start(record) if self._depends_on_earlier else 0
            first = self._ranks.gather(first)[0] if self._parts.dispatched else first
            self._replay(record, first, record.drawn + record.exhausted)

    def _replay_start(self, record: PassRecord) -> int:
        """The latest batch at which a partial replay can begin, or 0 if there is none."""
        parts, latest = self._parts, record.drawn - record.min_replayed
        if parts.can_skip:
            # Round down, so that each batch goes to the same worker as before.
            return max(latest - latest % max(parts.workers, 1), 0)
        stream_states = record.stream_states if self._stateful is not None or self._state_in_workers else {}
        return max((index for index in stream_states if index <= latest), default=0)

    def _replay(self, record: PassRecord, first: int, end: int) -> tuple[Iterator[Any], int | None]:
        """Replay batches `first` to `end`. Return an iterator over the rest, and the last batch's checksum."""
        parts, last = self._parts, None
        compat.set_epoch(self.dataloader, record.index)
        self._sampler_attributes.set(record.sampler_attributes)
        self._rng.reset(record.start_rng)
        if not first or parts.can_skip:
            batches = self._iterate(record, first)
        else:
            follows = parts.dispatched and not self._trainer.is_world_process_zero()
            position = None if follows else copy.deepcopy(record.stream_states[first])
            batches = self._iterate(record, position=position)
            head = 0 if follows else rows.head_batches(parts, position)
            for _ in range(self._ranks.gather(head)[0] if parts.dispatched else head):
                next(batches, _END)
        for offset in self._progress(end - first, shown=not first):
            if offset:
                self._rng.set(record.generators_before(first + offset))
            last = next(batches, _END)
        return batches, None if last is _END else BatchChecksum(last).digest()

    def _any(self, flag: bool) -> bool:
        return self._ranks.any(flag) if self._parts.lockstep else flag

    def _progress(self, batches: int, shown: bool = True) -> Iterator[int]:
        if not shown or batches <= 1:
            return iter(range(batches))
        bar: Iterator[int] = tqdm(range(batches), "Reading the data up to the checkpoint", disable=self._quiet)
        return bar
