"""A run's position in its data, and how it carries over when a resumed run batches the data differently.

A checkpoint holds a `DataPosition`, which counts micro-batches. If the batch size, the number of processes, the
accumulation and the data's length are unchanged, it is used as it is. Otherwise `PositionMapper`:

1. turns the micro-batches that were read into a number of rows to skip;
2. works out how many micro-batches of the new size are left in the epoch;
3. corrects the planned number of steps, since the steps already made covered another amount of data.
"""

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
    "epoch_rng": "epoch_rng",
    "first_batch": "first_batch",
}


@dataclass(frozen=True)
class DataPosition:
    """A run's position in its data, as a checkpoint holds it.

    Attributes:
        position: The micro-batches of this epoch that have been trained on or dropped.
        length: The most micro-batches that the epoch may have.
        over: The epoch gets no further window.
        closed: Its `on_epoch_end` has been fired.
        replaced: An override has replaced the data.
        shape: Rows in a micro-batch of all processes, processes, and micro-batches in a window.
        extra_steps: Updates to add to the plan that `shape` gives, because the run began with another shape.
        planned_length: The micro-batches in a pass when the run was set up.
        data_resized: The data has had another length, so the planned epochs may not hold the planned steps.
        reader: The `ResumableLoader`'s state. Without one, `drawn` micro-batches and `skipped_rows` rows are skipped.
        epoch_rng: For a rewritten `windows`, the generators from before its first window. They seed its shuffle.
        first_batch: For that too, a checksum of the epoch's first batch, to notice a resume that starts there again.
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
    epoch_rng: dict[str, Any] | None = None
    first_batch: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_AS.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> DataPosition:
        return cls(**{name: state[key] for name, key in _STORED_AS.items() if key in state})


class PositionMapper:
    """Adapts the saved position and the plan to the dataloader, before the scheduler is built for that plan.

    Attributes:
        start: Where to resume, or `None` to derive that from the step count, as Trainer does.
    """

    def __init__(self, trainer: LoopTrainer, checkpoint: str | None, saved: DataPosition | None) -> None:
        self._trainer, self._checkpoint = trainer, checkpoint
        self._ranks = Collectives(trainer.accelerator)
        self._log_once = OnceLogger(enabled=trainer.is_world_process_zero())
        self.start = saved
        self.shape = (0, 0, 0)
        self.planned_length: int | None = None
        self.plan_may_change = checkpoint is not None or saved is not None or self._ranks.count > 1

    @property
    def extra_steps(self) -> int:
        return self.start.extra_steps if self.start else 0

    @property
    def data_resized(self) -> bool:
        return self.start is not None and self.start.data_resized

    def measure(self, dataloader: Any, step: int) -> Plan | None:
        """Adapt `start` to this dataloader. Return the plan if it differs from the one that Trainer would make."""
        trainer, args = self._trainer, self._trainer.args
        parts = loader_parts(trainer, dataloader)
        accumulation = args.gradient_accumulation_steps
        self.shape = parts.rows, args.world_size, accumulation
        updates = trainer.loop_options.epoch_length
        local_batches = len(dataloader) if has_length(dataloader) and updates is None else None
        batches = shortest(self._ranks, local_batches)
        if batches == 0 and args.max_steps <= 0:
            raise ValueError(NO_BATCH)
        saved = self.start or self._from_trainer_state(dataloader, step, batches)
        self.planned_length = batches
        if saved is not None and batches is not None:
            # Format 1 has only the length of the epoch that it was saved in.
            before = saved.planned_length or (batches if saved.replaced else saved.length)
            saved = replace(saved, data_resized=saved.data_resized or before != batches)
        epoch_length_changed = saved is not None and updates is not None and saved.length != updates * saved.shape[2]
        if saved is not None and saved.shape != self.shape:
            if saved.shape[1] != args.world_size:  # The processes have changed, so all take the main one's position.
                saved = self._ranks.gather(saved)[0]
            saved = self._with_rows_to_skip(saved, parts)
            saved = self._with_new_shape(saved, parts, batches, step)
        # The data runs on from where it was, in epochs of another length.
        if saved is not None and updates is not None and epoch_length_changed:
            epoch, done = divmod(step, updates)
            saved = replace(saved, epoch=epoch, position=done * accumulation, length=None, over=False, closed=False)
        if saved is not None and saved.data_resized and batches and args.max_steps <= 0:
            saved = self._with_remaining_epochs(saved, batches, step)
        self.start = saved
        if batches is None or not (self.extra_steps or batches != local_batches):
            return None
        plan = count_updates(args, batches)
        return plan if args.max_steps > 0 else replace(plan, max_steps=plan.max_steps + self.extra_steps)

    def _with_remaining_epochs(self, saved: DataPosition, batches: int, step: int) -> DataPosition:
        """Extend the plan if the data has shrunk so much that all epochs have fewer steps than were made already."""
        args = self._trainer.args
        if step < count_updates(args, batches).max_steps + saved.extra_steps:
            return saved
        accumulation = args.gradient_accumulation_steps
        updates_left = 0 if saved.over else math.ceil(max(batches - saved.position, 0) / accumulation)
        return replace(saved, extra_steps=step + updates_left - (saved.epoch + 1) * math.ceil(batches / accumulation))

    def _from_trainer_state(self, dataloader: Any, step: int, batches: int | None) -> DataPosition | None:
        """Derive a position from a checkpoint that Trainer wrote with another batch size or number of processes."""
        trainer, args = self._trainer, self._trainer.args
        state = manifest.read_json(Path(self._checkpoint, files.TRAINER_STATE)) if self._checkpoint else None
        # Trainer stores the batch size from 4.36.
        if self._checkpoint is None or not state or not state.get("train_batch_size"):
            return None
        # Trainer doesn't store the number of processes, but each of them writes one RNG file.
        shards = len(list(Path(self._checkpoint).glob("rng_state_*.pth")))
        several_nodes = args.world_size > 1 and shards and args.world_size % shards == 0 and spans_nodes(args)
        processes = 1 if Path(self._checkpoint, "rng_state.pth").exists() else shards or args.world_size
        processes = args.world_size if several_nodes else processes  # This node may see only its own files.
        if (state["train_batch_size"], processes) == (trainer._train_batch_size, args.world_size):
            return None
        rows, accumulation = state["train_batch_size"] * processes, args.gradient_accumulation_steps
        if batches is None:
            return DataPosition(
                0, step * accumulation, shape=(rows, processes, accumulation), drawn=step * accumulation
            )
        epoch, part = divmod(state["epoch"], 1)
        length = (math.floor if args.dataloader_drop_last else math.ceil)(trainer.num_examples(dataloader) / rows)
        done = round(part * length)
        return DataPosition(int(epoch), done, length, shape=(rows, processes, accumulation), drawn=done)

    def _with_rows_to_skip(self, saved: DataPosition, parts: LoaderParts) -> DataPosition:
        """Turn the batches that were read into rows to skip, if the batch size or the number of processes changed."""
        if saved.shape[:2] == self.shape[:2]:
            return saved
        if saved.reader is None:
            done = saved.skipped_rows + saved.drawn * saved.shape[0]
            reader = None
        else:
            record = saved.reader["passes"][-1]
            done = record["skipped_rows"] + record["drawn"] * saved.reader["rows"]
            # These are stored keys (see `pass_record._STORED_AS`). The others count batches of the old size.
            kept = {name: record[name] for name in ("index", "start", "habits", "order", "exhausted")}
            reader = {**saved.reader, "passes": [{**kept, "skipped_rows": done}]}
        reordered = parts.is_stream and (parts.workers > 1 or (self.shape[1] != saved.shape[1] and not parts.in_order))
        reordered |= not parts.is_stream and compat.order_follows_batch_size(parts.source)
        if done and not saved.over and (reordered or (parts.owner is None and done % parts.rows)):
            self._log_once.warn(
                f"With this dataloader, the order of the rows depends on the batch size or the number of processes. "
                f"{done} rows are skipped, but some of this pass's may be trained on twice or not at all."
            )
        if parts.owner is None:  # This dataloader can skip batches, but not single rows.
            return replace(saved, reader=None, drawn=done // parts.rows, skipped_rows=0)
        return replace(saved, reader=reader, drawn=0, skipped_rows=done)

    def _with_new_shape(self, saved: DataPosition, parts: LoaderParts, batches: int | None, step: int) -> DataPosition:
        """Express the position and the epoch's length in micro-batches of the new size, and correct the plan."""
        old_rows, _, old_accumulation = saved.shape
        rows, _, accumulation = self.shape
        done = saved.position
        if batches is None:  # Without a length, an epoch is a number of updates.
            return replace(
                saved, position=math.ceil(done / old_accumulation) * accumulation, length=None, shape=self.shape
            )
        if saved.replaced and saved.length is not None:
            length = math.ceil(saved.length * old_rows / rows)
            left = math.ceil((saved.length - done) * old_rows / rows)
        elif saved.shape[:2] == self.shape[:2]:
            length = saved.length or batches
            left = length - done
        elif parts.owner is None or not done:
            length = batches
            left = batches - done * old_rows // rows
        else:
            rounded = math.floor if parts.drop_last else math.ceil
            length = batches
            left = rounded((len(parts.source) - saved.skipped_rows) / rows)
        left = max(left, 0)
        position = max(length - left, 1) if done else 0  # Position 0 would begin the epoch again.
        length = position + left
        updates_left = 0 if saved.over else math.ceil(left / accumulation)
        extra = step + updates_left - (saved.epoch + 1) * math.ceil(batches / accumulation)
        return replace(saved, position=position, length=length, shape=self.shape, extra_steps=extra)


def shortest(ranks: Collectives, batches: int | None) -> int | None:
    """The fewest batches that any process has. An epoch ends there for all of them."""
    return min((count for count in ranks.gather(batches) if count is not None), default=None)
