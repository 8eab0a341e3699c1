"""Differences between releases in how samplers are seeded, and in how dataloaders start and resume."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import RandomSampler
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from looptrainer._compat.patching import patch_attr
from looptrainer._utils.seeded_sampler import SeededSampler

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def before_loaders_prepared(trainer: LoopTrainer, adapt: Callable[[Any], None]) -> AbstractContextManager[None]:
    """A getter builds a dataloader and has accelerate shard it in one go. `adapt` may change it in between."""
    prepare = trainer.accelerator.prepare_data_loader

    def adapt_and_prepare(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(dataloader, "_is_accelerate_prepared", False):
            adapt(dataloader)
        return prepare(dataloader, *args, **kwargs)

    return patch_attr(trainer.accelerator, "prepare_data_loader", adapt_and_prepare)


def change_loader(dataloader: Any, **attributes: Any) -> None:
    """torch refuses to have these assigned, though it only reads them when a pass begins."""
    if "multiprocessing_context" in attributes:  # This one is a property.
        dataloader.multiprocessing_context = attributes.pop("multiprocessing_context")
    vars(dataloader).update(attributes)


def seed_replaced(args: Any, seed: int) -> AbstractContextManager[None]:
    """TRL and sentence-transformers seed their samplers with `args.seed`."""
    return patch_attr(args, "seed", seed)


def shards_itself(batch_sampler: Any) -> bool:
    """Whether it is the one of `train_sampling_strategy="batch_rebalance"`, which Trainer must recognise later."""
    return type(batch_sampler).__name__ == "BatchRebalanceSampler"


def order_of(sampler: Any) -> dict[str, int | None] | None:
    """The settings that decide a sampler's order and may differ in a resumed run, or `None` if unknown.

    Some releases of accelerate seed a random sampler by the epoch on one process, but not on several.
    """
    sampler = sampler.sampler if isinstance(sampler, SeededSampler) else sampler
    if isinstance(sampler, LengthGroupedSampler):
        return {"batch_size": sampler.batch_size}
    if type(sampler).__name__ == "SeedableRandomSampler" and hasattr(sampler, "initial_seed"):
        return {"seed": sampler.initial_seed + sampler.epoch}
    return {"seed": None} if type(sampler) is RandomSampler else None


def order_follows_batch_size(sampler: Any) -> bool:
    """Whether the order depends on the batch size in a way that `in_saved_order` can't undo, as in TRL's GRPO."""
    return hasattr(sampler, "batch_size") and order_of(sampler) is None


def in_saved_order(sampler: Any, saved: dict[str, int | None] | None) -> Any:
    """The sampler, or a stand-in for it that gives the order that `order_of` described."""
    current = order_of(sampler)
    if current is None or saved is None or current == saved or current.keys() != saved.keys():
        return sampler
    if isinstance(sampler, SeededSampler):
        return sampler.around(in_saved_order(sampler.sampler, saved))
    if "batch_size" in saved:
        sampler = copy.copy(sampler)
        sampler.batch_size = saved["batch_size"]
        return sampler
    generator = None if saved["seed"] is None else torch.Generator().manual_seed(saved["seed"])
    return RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples, generator)


def forget_position(stream: Any) -> None:
    """Clear a loaded position, at which a stream of `datasets` would begin later passes too."""
    if getattr(stream, "_starting_state_dict", None) is not None:
        stream._starting_state_dict = None


def overrides_resumed_dataloader(trainer: LoopTrainer) -> bool:
    """Whether a subclass overrides `get_resumed_dataloader` (from 5.25), and so skips trained batches itself."""
    method = getattr(trainer, "get_resumed_dataloader", None)
    return getattr(method, "__func__", method) is not getattr(Trainer, "get_resumed_dataloader", None)


def first_batch(dataloader: Any, batches: Iterator[Any]) -> list[Any]:
    """A list of the first batch, or an empty list if there is none.

    accelerate's dispatcher fails on empty data, in one of several ways.
    """
    try:
        first = list(islice(batches, 1))
    except (TypeError, ValueError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        in_accelerate = all(frame.f_globals["__name__"].startswith("accelerate.") for frame in frames[1:])
        if in_accelerate and getattr(dataloader, "_stop_iteration", False) and frames[1].f_locals.get("batch") is None:
            dataloader.gradient_state._remove_dataloader(dataloader)
            return []
        raise
    # Early releases yield `None` for empty data. If a collator returned the `None`, `current_batch` is set.
    frame = getattr(batches, "gi_frame", None) if issubclass(type(dataloader), DataLoaderShard) else None
    return [] if frame is not None and first[0] is None and "current_batch" not in frame.f_locals else first
