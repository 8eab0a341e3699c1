"""The parts of a dataloader, under accelerate's wrappers."""

from __future__ import annotations

import copy
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

_INNER = ("sampler", "dataset", "data_collator", "transform")


@dataclass(frozen=True)
class Anatomy:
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


def anatomy(trainer: Any, dataloader: Any) -> Anatomy:
    core, processes = getattr(dataloader, "base_dataloader", dataloader), trainer.accelerator.num_processes
    if not isinstance(core, DataLoader):
        return Anatomy(core, core, None, "", named_parts("dataset", core), trainer._train_batch_size * processes)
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
    return Anatomy(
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


def order_of(sampler: Any) -> dict[str, int | None] | None:
    """Some releases of accelerate seed a random sampler by the epoch on one process, but not on several."""
    if isinstance(sampler, LengthGroupedSampler):
        return {"batch_size": sampler.batch_size}
    if type(sampler).__name__ == "SeedableRandomSampler" and hasattr(sampler, "initial_seed"):
        return {"seed": sampler.initial_seed + sampler.epoch}
    return {"seed": None} if type(sampler) is RandomSampler else None


def order_follows_batch_size(sampler: Any) -> bool:
    """In a way that `in_saved_order` can't undo, as that of TRL's sampler for GRPO does."""
    return hasattr(sampler, "batch_size") and order_of(sampler) is None


def in_saved_order(sampler: Any, saved: dict[str, int | None] | None) -> Any:
    """The sampler, or a stand-in for it that gives the order that `order_of` described."""
    own = order_of(sampler)
    if own is None or saved is None or own == saved or own.keys() != saved.keys():
        return sampler
    if "batch_size" in saved:
        sampler = copy.copy(sampler)
        sampler.batch_size = saved["batch_size"]
        return sampler
    generator = None if saved["seed"] is None else torch.Generator().manual_seed(saved["seed"])
    return RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples, generator)


def _is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def position_keeper(parts: Anatomy) -> Any:
    """What can tell a stream's position and go back to it. Of dataloaders, only torchdata's can."""
    if not (parts.is_stream and _is_stateful(parts.source)):
        return None
    if parts.workers:
        return parts.core if _is_stateful(parts.core) else None
    return parts.source


def workers_hold_position(parts: Anatomy) -> bool:
    """Whether a stream has a state, but only in its copies in workers that are started for each pass."""
    in_workers = parts.is_stream and parts.workers > 0 and not parts.persistent and parts.owner is not None
    return in_workers and _is_stateful(parts.source) and not _is_stateful(parts.core)


def starts_afresh(keeper: Any) -> bool:
    """Whether a pass owes nothing to the passes before it, once `forget_position` has been called."""
    datasets = sys.modules.get("datasets")
    return isinstance(keeper, DataLoader) or (datasets is not None and isinstance(keeper, datasets.IterableDataset))


def forget_position(keeper: Any) -> None:
    """A stream of `datasets` would begin later passes at the loaded position too."""
    if getattr(keeper, "_starting_state_dict", None) is not None:
        keeper._starting_state_dict = None


def skips_in_own_way(trainer: Any) -> bool:
    """Whether a subclass has taken charge of getting a resumed dataloader to its place. From 5.25."""
    method = getattr(trainer, "get_resumed_dataloader", None)
    return getattr(method, "__func__", method) is not getattr(Trainer, "get_resumed_dataloader", None)


def is_worker_watch(handler: Any) -> bool:
    """Whether this is the SIGCHLD handler with which torch notices that a worker has died."""
    return getattr(handler, "__module__", None) == "torch.utils.data._utils.signal_handling"


def first_batch(dataloader: Any, batches: Iterator[Any]) -> list[Any]:
    """In a list that is empty if there is none. accelerate's dispatcher fails on that, in one of several ways."""
    try:
        first = list(islice(batches, 1))
    except (TypeError, ValueError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        in_accelerate = all(frame.f_globals["__name__"].startswith("accelerate.") for frame in frames[1:])
        if in_accelerate and getattr(dataloader, "_stop_iteration", False) and frames[1].f_locals.get("batch") is None:
            dataloader.gradient_state._remove_dataloader(dataloader)
            return []
        raise
    # Early releases yield None for no batch at all, where a collator's None has a name.
    frame = getattr(batches, "gi_frame", None) if issubclass(type(dataloader), DataLoaderShard) else None
    return [] if frame is not None and first[0] is None and "current_batch" not in frame.f_locals else first
