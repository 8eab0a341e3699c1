"""Reading one dataloader, in such a way that another process can go on from the same batch with the same draws."""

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
from looptrainer._data.loader_parts import loader_parts, position_keeper, starts_afresh, workers_hold_position
from looptrainer._data.pass_record import BatchChecksum, PassRecord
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
_CHEAP, _PATIENCE = 0.002, 50  # a stream's state that takes longer to copy gets a fiftieth of the time


class ResumableLoader:
    """A resume first tries a shortcut, which loads few rows, and checks the last batch against its digest.
    If that differs, it reads the pass again from the start.
    """

    def __init__(self, trainer: LoopTrainer, dataloader: Any, ends_together: bool) -> None:
        self._trainer, self.dataloader = trainer, dataloader
        self._ranks = Collectives(trainer.accelerator)
        self._parts = parts = loader_parts(trainer, dataloader)
        self._ends_together = ends_together and parts.is_stream and not parts.dispatched
        self._keeper = position_keeper(parts)
        self._remembers = self._keeper is not None and not starts_afresh(self._keeper)
        self._rng = RNGTracker(parts.parts)
        habitual = ("sampler", "batch_sampler", *(["dataset"] if parts.is_stream and self._keeper is None else []))
        self._habits = SamplerAttributes(
            {name: part for name, part in parts.parts.items() if name.split(".")[0] in habitual}
        )
        self._workers = Workers() if parts.workers else None
        self._relays = workers_hold_position(parts)
        self._worker_states: WorkerStateQueue | None = None
        self._quiet = bool(trainer.args.disable_tqdm) or not trainer.is_local_process_zero()
        self._initial = self._position() if self._remembers else None
        self._earlier: list[PassRecord] = []  # the passes that this one depends on
        self._behind = False  # and which this process has yet to read
        self._trail: PassRecord | None = None
        self._replayed: States = {}
        self._checksum: BatchChecksum | None = None
        self._next_anchor = 0.0
        self._settled = 0

    # Reading

    def open(self, index: int, skip: int = 0, skipped_rows: int = 0) -> Iterator[Any]:
        """A new pass. `skip` is for a position that no trail leads to: stock's, or one that an override set."""
        self._retire()
        if self._behind:
            with self._rng.undone():
                habits = self._habits.values()
                self._catch_up()
                self._habits.set(habits)
            compat.set_epoch(self.dataloader, index)
        trail = PassRecord(
            index, self._rng.states(), self._habits.values(), skipped_rows, compat.order_of(self._parts.source)
        )
        self._trail, self._replayed, self._settled = replace(trail, drawn=skip), dict(trail.start), skip
        if skip and (self._parts.can_skip or compat.skips_in_own_way(self._trainer)):
            yield from self._recorded(self._started(trail, skip), running=False)
        else:
            batches = self._started(trail)
            for _ in self._progress(skip):
                next(batches, _END)
            yield from self._recorded(batches, running=skip > 0)

    def commit(self, ahead: int) -> None:
        """All that has been drawn, but for the last `ahead` batches, has been trained on or dropped for good."""
        self._settled = max(self._trail.drawn - ahead, 0) if self._trail else 0

    def _recorded(self, batches: Iterator[Any], running: bool) -> Iterator[Any]:
        trail = self._trail
        assert trail is not None
        while True:
            if running and self._keeper is not None:
                self._take_anchor(trail)
            for batch_index, position in (
                self._worker_states.positions(trail.drawn) if running and self._worker_states else ()
            ):
                trail.anchor(batch_index, position)
            before = self._rng.states()
            batch = next(batches, _END)
            if not running:
                self._rng.search()
            trail.note(before, self._rng.states(), self._replayed)
            if self._ranks.any(batch is _END) if self._ends_together else batch is _END:
                trail.exhausted = True
                return
            trail.drawn, self._checksum, running = trail.drawn + 1, BatchChecksum(batch), True
            yield batch

    def _take_anchor(self, trail: PassRecord) -> None:
        began = time.monotonic()
        if began >= self._next_anchor:
            trail.anchor(trail.drawn + self._parts.ahead, self._position())
            cost = time.monotonic() - began
            self._next_anchor = began + cost * _PATIENCE * (cost > _CHEAP)

    def _position(self) -> Any:
        return copy.deepcopy(self._keeper.state_dict())

    def _started(self, trail: PassRecord, skip: int = 0, position: Any = None) -> Iterator[Any]:
        """The pass's batches. The first is loaded with the stand-ins in place."""
        parts, dataloader = self._parts, self.dataloader
        if skip:
            dataloader = compat.without_first_batches(self._trainer, dataloader, trail.index, skip)
        core = loader_parts(self._trainer, dataloader).core if skip else parts.core
        if self._relays:
            unit = self._ranks.count if parts.dispatched else 1
            self._worker_states = WorkerStateQueue(core, unit, unit * parts.padded * (position is not None), position)
        sender = WorkerStateSender(self._worker_states.channel, parts.source) if self._worker_states else None
        with (
            rows.moved(parts, trail, position, self._quiet),
            self._workers.starting(core, sender) if self._workers else nullcontext(),
            compat.worker_seed_not_drawn(core) if skip and parts.persistent and self._earlier else nullcontext(),
        ):
            batches = iter(dataloader)
            first = compat.first_batch(dataloader, batches)
        if position is not None:
            compat.forget_position(self._keeper)
        if first:
            yield first.pop()
            yield from batches

    def _retire(self) -> None:
        trail, self._trail, self._checksum = self._trail, None, None
        if trail is None:
            return
        if self._workers and self._parts.persistent:
            if self._workers.drew or (self._parts.is_stream and not starts_afresh(self._parts.source)):
                self._earlier.append(trail)
            elif not self._earlier:
                self._earlier = [replace(trail, drawn=1, exhausted=False)]
        elif self._remembers:
            self._earlier = [trail] if self._origin(trail) else [*self._earlier, trail]

    # Saving

    def state(self) -> dict[str, Any] | None:
        """As of the last `commit`."""
        if self._trail is None:
            return None
        trail = replace(self._trail, digest=self._checksum.digest()) if self._checksum else self._trail
        if trail.drawn != self._settled:
            trail = replace(trail, drawn=self._settled, exhausted=False, digest=None)
        trails = [*self._earlier, trail]
        now, *habits = self._habits.packed(self._habits.values(), *(each.sampler_attributes for each in trails))
        fields = [
            replace(each, sampler_attributes=kept).state_dict() for each, kept in zip(trails, habits, strict=True)
        ]
        initial = self._initial
        if not codec.can_encode([initial, *(each.anchors for each in trails)]):
            fields, initial = [{**each, "anchors": {}} for each in fields], None
        self._rng.search()
        state = {"passes": fields, "generators": self._rng.own_states(), "habits": now, "initial": initial}
        return {**state, "rows": self._parts.rows, "workers_drew": bool(self._workers and self._workers.drew)}

    # Resuming

    def load(self, state: dict[str, Any]) -> None:
        """Cheap: no data is read before `open` or `resume`."""
        *self._earlier, self._trail = (PassRecord.from_state_dict(fields) for fields in state["passes"])
        self._settled, self._behind = self._trail.drawn, True
        self._initial = self._initial if state["initial"] is None else state["initial"]
        self._rng.set(state["generators"])
        self._habits.set(state["habits"])
        if self._workers and state["workers_drew"]:
            self._workers.note_draws()

    @property
    def index(self) -> int | None:
        return self._trail.index if self._trail else None

    def resume(self) -> Iterator[Any]:
        """The rest of the loaded pass."""
        trail = self._trail
        assert trail is not None
        if trail.exhausted:
            return iter(())
        with self._rng.undone():
            batches = self._by_shortcut(trail) or self._from_start(trail)
            if trail.drawn == 0:  # the order has to come from the pass's own generators
                batches = chain(list(islice(batches, 1)), batches)
        return self._recorded(batches, running=trail.drawn > 0)

    def _by_shortcut(self, trail: PassRecord) -> Iterator[Any] | None:
        parts, origin = self._parts, self._origin(trail)
        if parts.dispatched:  # the others only follow
            origin = self._ranks.gather(origin)[0]
        unchecked = parts.is_stream and trail.digest is None  # a stream's state may leave something out
        if self._any(not origin or unchecked or (self._workers is not None and self._workers.drew)):
            return None
        if self._remembers:
            self._catch_up()
        batches, digest = self._read_again(trail, origin, trail.drawn)
        if self._any(trail.digest not in (None, digest)):
            self._behind = True
            return None
        self._behind = parts.persistent and not parts.is_stream  # the dataloader's own workers have not started
        return batches

    def _from_start(self, trail: PassRecord) -> Iterator[Any]:
        if self._behind:
            self._catch_up()
        batches, digest = self._read_again(trail, 0, trail.drawn)
        if trail.drawn and trail.digest not in (None, digest):
            logger.warning(
                f"Batch {trail.drawn} of this pass over the training data is not the one that the saved run had, so "
                "the resumed run won't match an uninterrupted one. Has the data, its order or its collator changed?"
            )
        return batches

    def _catch_up(self) -> None:
        """Read as much of the earlier passes as the workers' or the stream's own state depends on."""
        self._behind = False
        if self._initial is not None:
            self._keeper.load_state_dict(copy.deepcopy(self._initial))
        for trail in self._earlier:
            origin = self._origin(trail) if self._remembers else 0
            origin = self._ranks.gather(origin)[0] if self._parts.dispatched else origin
            self._read_again(trail, origin, trail.drawn + trail.exhausted)

    def _origin(self, trail: PassRecord) -> int:
        """The batch at which a shortcut can begin, or 0."""
        parts, latest = self._parts, trail.drawn - trail.run_up
        if parts.can_skip:
            return max(latest - latest % max(parts.workers, 1), 0)  # each batch goes to the worker that it went to
        anchors = trail.anchors if self._keeper is not None or self._relays else {}
        return max((index for index in anchors if index <= latest), default=0)

    def _read_again(self, trail: PassRecord, origin: int, end: int) -> tuple[Iterator[Any], int | None]:
        """Read batches `origin` to `end`; return the rest, and the digest of the last one read."""
        parts, last = self._parts, None
        compat.set_epoch(self.dataloader, trail.index)
        self._habits.set(trail.sampler_attributes)
        self._rng.reset(trail.start)
        if not origin or parts.can_skip:
            batches = self._started(trail, origin)
        else:
            follows = parts.dispatched and not self._trainer.is_world_process_zero()
            position = None if follows else copy.deepcopy(trail.anchors[origin])
            batches = self._started(trail, position=position)
            head = 0 if follows else rows.head_batches(parts, position)
            for _ in range(self._ranks.gather(head)[0] if parts.dispatched else head):
                next(batches, _END)
        for offset in self._progress(end - origin, shown=not origin):
            if offset:
                self._rng.set(trail.generators_before(origin + offset))
            last = next(batches, _END)
        return batches, None if last is _END else BatchChecksum(last).digest()

    def _any(self, flag: bool) -> bool:
        return self._ranks.any(flag) if self._parts.lockstep else flag

    def _progress(self, batches: int, shown: bool = True) -> Iterator[int]:
        if not shown or batches <= 1:
            return iter(range(batches))
        bar: Iterator[int] = tqdm(range(batches), "Reading the data up to the checkpoint", disable=self._quiet)
        return bar
