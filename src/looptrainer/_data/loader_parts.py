"""Finds a dataloader's sampler, dataset and collator under accelerate's wrappers."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_WRAPPED_ATTRIBUTES = ("sampler", "dataset", "data_collator", "transform")


@dataclass(frozen=True)
class LoaderParts:
    """A dataloader's components, and the facts about it that a resume depends on.

    Attributes:
        core: The torch dataloader that does the work, or the object itself if it is something else.
        source: What gives the order of the rows: a stream, or else the sampler.
        owner, slot: The object and attribute that hold `source`. `owner` is `None` if single rows can't be skipped.
        parts: The user's objects, by names that don't depend on the number of processes.
        rows: Rows in one micro-batch of all processes together.
        is_stream: The data can only be iterated over, not indexed.
        can_skip: Batches can be skipped by their indices, without loading their rows.
        ahead: Batches that are loaded before they are asked for.
        dispatched: The main process reads for all.
        in_order: All processes take their rows from one sequence, however many they are.
        padded: A stream's last batch is filled up with rows from its first.
        lockstep: Starting a pass or reading a batch involves all processes.
    """

    core: Any
    source: Any
    owner: Any
    slot: str
    parts: dict[str, Any]
    rows: int
    is_stream: bool = True
    can_skip: bool = False
    drop_last: bool = False
    workers: int = 0
    persistent: bool = False
    ahead: int = 0
    dispatched: bool = False
    in_order: bool = False
    padded: bool = False
    lockstep: bool = False


def loader_parts(trainer: LoopTrainer, dataloader: Any) -> LoaderParts:
    """Take `dataloader` apart. Anything but a torch dataloader is treated as an opaque stream."""
    core = getattr(dataloader, "base_dataloader", dataloader)
    processes = trainer.accelerator.num_processes
    if not isinstance(core, DataLoader):
        return LoaderParts(core, core, None, "", named_parts("dataset", core), trainer._train_batch_size * processes)
    is_stream = isinstance(core.dataset, IterableDataset)
    # `isinstance` won't do, because accelerate's adapter overrides `__class__`.
    dispatched = issubclass(type(dataloader), DataLoaderDispatcher)
    prepared = issubclass(type(dataloader), DataLoaderShard)

    batch_sampler: Any = core.sampler if isinstance(core.sampler, BatchSampler) else core.batch_sampler
    shard = next(
        (x for x in (batch_sampler, core.dataset) if isinstance(x, (BatchSamplerShard, IterableDatasetShard))), None
    )
    batch_sampler = batch_sampler.batch_sampler if isinstance(batch_sampler, BatchSamplerShard) else batch_sampler
    holder: Any = core.dataset if isinstance(core.dataset, IterableDatasetShard) else core
    sampler = core.sampler if batch_sampler is None else getattr(batch_sampler, "sampler", None)
    parts = {"loader": core, **named_parts("batch_sampler", batch_sampler, depth=1)}
    for name, part in (("sampler", sampler), ("dataset", holder.dataset), ("collator", core.collate_fn)):
        parts.update(named_parts(name, part))

    size = getattr(shard, "batch_size", None) or getattr(batch_sampler, "batch_size", None) or trainer._train_batch_size
    split = getattr(dataloader if shard is None else shard, "split_batches", False)
    processes_reading = processes if shard is None else shard.num_processes
    drop_last = bool(getattr(batch_sampler, "drop_last", False))
    can_skip_rows = batch_sampler is not None and (is_stream or type(batch_sampler).__iter__ is BatchSampler.__iter__)
    owner = holder if is_stream else batch_sampler
    return LoaderParts(
        core=core,
        source=holder.dataset if is_stream else sampler,
        owner=owner if can_skip_rows else None,
        slot="dataset" if is_stream else "sampler",
        parts=parts,
        rows=size if split else size * processes_reading,
        is_stream=is_stream,
        can_skip=not is_stream and batch_sampler is not None,
        drop_last=drop_last,
        workers=core.num_workers,
        persistent=core.num_workers > 0 and core.persistent_workers,
        ahead=int(dispatched or prepared),
        dispatched=dispatched and processes > 1,
        in_order=processes == 1 or dispatched or shard is not None,
        padded=is_stream and processes > 1 and not drop_last and (dispatched or shard is not None),
        lockstep=processes > 1 and (dispatched or bool(getattr(dataloader, "rng_types", None))),
    )


def named_parts(name: str, part: Any, depth: int = 3) -> dict[str, Any]:
    """An object and the objects that it wraps under the usual attribute names, each by its dotted path."""
    if not hasattr(part, "__dict__") or not depth:
        return {}
    found = {name: part}
    for inner in _WRAPPED_ATTRIBUTES:
        found |= named_parts(f"{name}.{inner}", vars(part).get(inner), depth - 1)
    return found


def _is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def stateful_source(parts: LoaderParts) -> Any:
    """The object whose `state_dict` holds a stream's position. With workers, only torchdata's loader can."""
    if not (parts.is_stream and _is_stateful(parts.source)):
        return None
    if parts.workers:
        return parts.core if _is_stateful(parts.core) else None
    return parts.source


def workers_hold_position(parts: LoaderParts) -> bool:
    """Whether a stream has a state, but only in its copies in workers that are started for each pass."""
    in_workers = parts.is_stream and parts.workers > 0 and not parts.persistent and parts.owner is not None
    return in_workers and _is_stateful(parts.source) and not _is_stateful(parts.core)


def is_independent_of_earlier_passes(stateful: Any) -> bool:
    """Whether a pass is independent of the passes before it, once `forget_position` has been called."""
    datasets = sys.modules.get("datasets")
    return isinstance(stateful, DataLoader) or (datasets is not None and isinstance(stateful, datasets.IterableDataset))
