"""Where in the data a run is, and where that is once the batch size or the number of processes has changed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.trainer_utils import has_length

from looptrainer import compat
from looptrainer._checkpoint import files, manifest
from looptrainer._data.loader_parts import LoaderParts, loader_parts
from looptrainer._utils.distributed import Collectives, spans_nodes
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.plan import count_updates
from looptrainer.run import Plan

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


NO_BATCH = (
    "The training data gave no batch. Is it empty, a stream that has been read already, or "
    "shorter than one batch with dataloader_drop_last?"
)

# Checkpoints hold the keys on the right, so those stay if a field is renamed.
_STORED_AS = {
    "epoch": "epoch",
    "position": "position",
    "length": "length",
    "over": "over",
    "closed": "closed",
    "replaced": "replaced",
    "shape": "shape",
    "extra_steps": "extra_steps",
    "planned_length": "planned_length",
    "data_resized": "data_resized",
    "reader": "reader",
    "drawn": "drawn",
    "skipped_rows": "skipped_rows",
}


@dataclass(frozen=True)
class DataPosition:
    """A run's place in its data, as a checkpoint holds it.

    Attributes:
        length: The most micro-batches that the epoch may have.
        over: The epoch gets no further window.
        closed: Its `on_epoch_end` has been fired.
        replaced: An override has replaced the data.
        shape: Rows in a micro-batch of all processes, processes, and micro-batches in a window.
        extra_steps: Updates that the run has beyond what `shape` would give it, as it began with another.
        planned_length: The micro-batches in a pass when the run was set up.
        data_resized: The data has had another length, so the planned epochs may not hold the planned steps.
        reader: The reader's state. Without one, `drawn` micro-batches and `skipped_rows` rows are skipped.
    """

    epoch: int
    position: int
    length: int | None = None
    over: bool = False
    closed: bool = False
    replaced: bool = False
    shape: tuple[int, int, int] = (0, 0, 0)
    extra_steps: int = 0
    planned_length: int | None = None
    data_resized: bool = False
    reader: dict[str, Any] | None = None
    drawn: int = 0
    skipped_rows: int = 0

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_AS.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> DataPosition:
        return cls(**{name: state[key] for name, key in _STORED_AS.items() if key in state})


class PositionMapper:
    """Fits the saved place and the plan to the dataloader, before the scheduler is built for that plan.

    Attributes:
        place: Where to go on, or `None` if stock's reckoning from the step count holds.
    """

    def __init__(self, trainer: LoopTrainer, checkpoint: str | None, place: DataPosition | None) -> None:
        self._trainer, self._checkpoint = trainer, checkpoint
        self._ranks = Collectives(trainer.accelerator)
        self._log_once = OnceLogger(enabled=trainer.is_world_process_zero())
        self.place = place
        self.shape = (0, 0, 0)
        self.planned_length: int | None = None
        self.plan_may_change = checkpoint is not None or place is not None or self._ranks.count > 1

    @property
    def extra_steps(self) -> int:
        return self.place.extra_steps if self.place else 0

    @property
    def data_resized(self) -> bool:
        return self.place is not None and self.place.data_resized

    def measure(self, dataloader: Any, step: int) -> Plan | None:
        """The plan, if it is not the one that stock would make."""
        trainer, args = self._trainer, self._trainer.args
        parts, size = loader_parts(trainer, dataloader), args.gradient_accumulation_steps
        self.shape = parts.rows, args.world_size, size
        updates = trainer.loop_options.epoch_length
        own = len(dataloader) if has_length(dataloader) and updates is None else None
        batches = shortest(self._ranks, own)
        if batches == 0 and args.max_steps <= 0:
            raise ValueError(NO_BATCH)
        place = self.place or self._from_trainer_state(dataloader, step, batches)
        self.planned_length = batches
        if place is not None and batches is not None:
            # Format 1 has only the length of the epoch that it was saved in.
            before = place.planned_length or (batches if place.replaced else place.length)
            place = replace(place, data_resized=place.data_resized or before != batches)
        resized = place is not None and updates is not None and place.length != updates * place.shape[2]
        if place is not None and place.shape != self.shape:
            place = self._refitted(self._ranks.gather(place)[0] if place.shape[1] != args.world_size else place, parts)
            place = self._positioned(place, parts, batches, step)
        if place is not None and updates is not None and resized:  # the data runs on, in epochs of another length
            epoch, done = divmod(step, updates)
            place = replace(place, epoch=epoch, position=done * size, length=None, over=False, closed=False)
        if place is not None and place.data_resized and batches and args.max_steps <= 0:
            place = self._with_remaining_epochs(place, batches, step)
        self.place = place
        if batches is None or not (self.extra_steps or batches != own):
            return None
        plan = count_updates(args, batches)
        return plan if args.max_steps > 0 else replace(plan, max_steps=plan.max_steps + self.extra_steps)

    def _with_remaining_epochs(self, place: DataPosition, batches: int, step: int) -> DataPosition:
        """On much less data, all epochs together may have fewer steps than the run has made already."""
        args = self._trainer.args
        if step < count_updates(args, batches).max_steps + place.extra_steps:
            return place
        size = args.gradient_accumulation_steps
        updates_left = 0 if place.over else math.ceil(max(batches - place.position, 0) / size)
        return replace(place, extra_steps=step + updates_left - (place.epoch + 1) * math.ceil(batches / size))

    def _from_trainer_state(self, dataloader: Any, step: int, batches: int | None) -> DataPosition | None:
        """For a checkpoint that Trainer wrote with another batch size."""
        trainer, args = self._trainer, self._trainer.args
        state = manifest.read_json(Path(self._checkpoint, files.TRAINER_STATE)) if self._checkpoint else None
        if self._checkpoint is None or not state or not state.get("train_batch_size"):  # stock stores it from 4.36
            return None
        shards = len(list(Path(self._checkpoint).glob("rng_state_*.pth")))
        several_nodes = args.world_size > 1 and shards and args.world_size % shards == 0 and spans_nodes(args)
        processes = 1 if Path(self._checkpoint, "rng_state.pth").exists() else shards or args.world_size
        processes = args.world_size if several_nodes else processes  # this node may see its own files only
        if (state["train_batch_size"], processes) == (trainer._train_batch_size, args.world_size):
            return None
        rows, size = state["train_batch_size"] * processes, args.gradient_accumulation_steps
        if batches is None:
            return DataPosition(0, step * size, shape=(rows, processes, size), drawn=step * size)
        epoch, part = divmod(state["epoch"], 1)
        length = (math.floor if args.dataloader_drop_last else math.ceil)(trainer.num_examples(dataloader) / rows)
        done = round(part * length)
        return DataPosition(int(epoch), done, length, shape=(rows, processes, size), drawn=done)

    def _refitted(self, place: DataPosition, parts: LoaderParts) -> DataPosition:
        """With the batches drawn turned into rows to skip."""
        if place.shape[:2] == self.shape[:2]:
            return place
        if place.reader is None:
            done, reader = place.skipped_rows + place.drawn * place.shape[0], None
        else:
            trail = place.reader["passes"][-1]
            done = trail["skipped_rows"] + trail["drawn"] * place.reader["rows"]
            kept = {name: trail[name] for name in ("index", "start", "habits", "order", "exhausted")}
            reader = {**place.reader, "passes": [{**kept, "skipped_rows": done}]}
        reordered = parts.is_stream and (parts.workers > 1 or (self.shape[1] != place.shape[1] and not parts.in_order))
        reordered |= not parts.is_stream and compat.order_follows_batch_size(parts.source)
        if done and not place.over and (reordered or (parts.owner is None and done % parts.rows)):
            self._log_once.warn(
                f"With this dataloader, the order of the rows depends on the batch size or the number of processes. "
                f"{done} rows are skipped, but some of this pass's may be trained on twice or not at all."
            )
        if parts.owner is None:  # only whole batches can be skipped
            return replace(place, reader=None, drawn=done // parts.rows, skipped_rows=0)
        return replace(place, reader=reader, drawn=0, skipped_rows=done)

    def _positioned(self, place: DataPosition, parts: LoaderParts, batches: int | None, step: int) -> DataPosition:
        (old_rows, _, old_size), (rows, _, size), done = place.shape, self.shape, place.position
        if batches is None:  # an epoch is a number of updates
            return replace(place, position=math.ceil(done / old_size) * size, length=None, shape=self.shape)
        if place.replaced and place.length is not None:
            length, left = math.ceil(place.length * old_rows / rows), math.ceil((place.length - done) * old_rows / rows)
        elif place.shape[:2] == self.shape[:2]:
            length, left = place.length or batches, (place.length or batches) - done
        elif parts.owner is None or not done:
            length, left = batches, batches - done * old_rows // rows
        else:
            rounded = math.floor if parts.drop_last else math.ceil
            length, left = batches, rounded((len(parts.source) - place.skipped_rows) / rows)
        left = max(left, 0)
        position = max(length - left, 1) if done else 0  # position 0 would begin the epoch again
        length, updates_left = position + left, 0 if place.over else math.ceil(left / size)
        extra = step + updates_left - (place.epoch + 1) * math.ceil(batches / size)
        return replace(place, position=position, length=length, shape=self.shape, extra_steps=extra)


def shortest(ranks: Collectives, batches: int | None) -> int | None:
    """An epoch ends, for all processes, where the shortest share of the data ends."""
    return min((count for count in ranks.gather(batches) if count is not None), default=None)
