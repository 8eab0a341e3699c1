"""The parts of a dataloader, under accelerate's wrappers."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_INNER = ("sampler", "dataset", "data_collator", "transform")


@dataclass(frozen=True)
class LoaderParts:
    """A dataloader, taken apart.

    Attributes:
        core: The torch dataloader that does the work, or the object itself if it is something else.
        source: A stream, or else the sampler: what gives the order of the rows.
        owner, slot: Where `source` is held, if rows can be taken out of it before they are batched.
        parts: The user's objects, by names that don't depend on the number of processes.
        rows: Rows in one micro-batch of all processes together.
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
    core, processes = getattr(dataloader, "base_dataloader", dataloader), trainer.accelerator.num_processes
    if not isinstance(core, DataLoader):
        return LoaderParts(core, core, None, "", named_parts("dataset", core), trainer._train_batch_size * processes)
    is_stream = isinstance(core.dataset, IterableDataset)
    # accelerate's adapter disguises its class.
    dispatched, prepared = (issubclass(type(dataloader), kind) for kind in (DataLoaderDispatcher, DataLoaderShard))
    batcher: Any = core.sampler if isinstance(core.sampler, BatchSampler) else core.batch_sampler
    shard = next((x for x in (batcher, core.dataset) if isinstance(x, (BatchSamplerShard, IterableDatasetShard))), None)
    batcher = batcher.batch_sampler if isinstance(batcher, BatchSamplerShard) else batcher
    holder: Any = core.dataset if isinstance(core.dataset, IterableDatasetShard) else core
    sampler = core.sampler if batcher is None else getattr(batcher, "sampler", None)
    parts = {"loader": core, **named_parts("batch_sampler", batcher, depth=1)}
    for name, part in (("sampler", sampler), ("dataset", holder.dataset), ("collator", core.collate_fn)):
        parts.update(named_parts(name, part))
    size = getattr(shard, "batch_size", None) or getattr(batcher, "batch_size", None) or trainer._train_batch_size
    split = getattr(dataloader if shard is None else shard, "split_batches", False)
    drop_last = bool(getattr(batcher, "drop_last", False))
    by_rows = batcher is not None and (is_stream or type(batcher).__iter__ is BatchSampler.__iter__)
    return LoaderParts(
        core,
        holder.dataset if is_stream else sampler,
        (holder if is_stream else batcher) if by_rows else None,
        "dataset" if is_stream else "sampler",
        parts,
        size * (1 if split else processes if shard is None else shard.num_processes),
        is_stream=is_stream,
        can_skip=not is_stream and batcher is not None,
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
    """An object, and those that it wraps under the usual names."""
    if not hasattr(part, "__dict__") or not depth:
        return {}
    found = {name: part}
    for inner in _INNER:
        found |= named_parts(f"{name}.{inner}", vars(part).get(inner), depth - 1)
    return found


def _is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def position_keeper(parts: LoaderParts) -> Any:
    """What can tell a stream's position and go back to it. Of dataloaders, only torchdata's can."""
    if not (parts.is_stream and _is_stateful(parts.source)):
        return None
    if parts.workers:
        return parts.core if _is_stateful(parts.core) else None
    return parts.source


def workers_hold_position(parts: LoaderParts) -> bool:
    """Whether a stream has a state, but only in its copies in workers that are started for each pass."""
    in_workers = parts.is_stream and parts.workers > 0 and not parts.persistent and parts.owner is not None
    return in_workers and _is_stateful(parts.source) and not _is_stateful(parts.core)


def starts_afresh(keeper: Any) -> bool:
    """Whether a pass owes nothing to the passes before it, once `forget_position` has been called."""
    datasets = sys.modules.get("datasets")
    return isinstance(keeper, DataLoader) or (datasets is not None and isinstance(keeper, datasets.IterableDataset))
