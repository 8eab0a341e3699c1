"""Starting an epoch and drawing windows from it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
import transformers.trainer
from torch.utils.data import RandomSampler
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Trainer, trainer_pt_utils
from transformers.trainer_utils import has_length

from looptrainer._compat.features import FEATURES, since
from looptrainer._compat.models import drops_first_label
from looptrainer._compat.parallel import shards_sequences
from looptrainer._compat.patching import patch_attr
from looptrainer._compat.scaling import data_parallel_size, declared_scaling, rank_factor
from looptrainer._compat.trainer_setup import TrainerSetup
from looptrainer._utils.batches import count_labels
from looptrainer._utils.seeded_sampler import seeded_samplers
from looptrainer.run import Run, Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_OVER_ALL_PROCESSES = WeakIdKeyDictionary()  # type: ignore[no-untyped-call,unused-ignore]


def replay_finished_epochs(trainer: LoopTrainer, run: Run) -> None:
    """Advance a sampler whose order depends on how often it was used rather than on the epoch."""
    if FEATURES.sampler_follows_epoch or trainer.args.ignore_data_skip:
        return
    find_sampler = getattr(trainer_pt_utils, "get_dataloader_sampler", None)  # It is there from 4.34.
    sampler = find_sampler(run.dataloader) if find_sampler else None
    for _ in range(run.epoch):
        if isinstance(sampler, RandomSampler):
            list(sampler)
        else:
            next(iter(run.dataloader), None)


def set_epoch(dataloader: Any, epoch: int) -> None:
    listeners = [dataloader]
    if FEATURES.sharded_sampler_follows_epoch:
        listeners.append(getattr(getattr(dataloader, "batch_sampler", None), "batch_sampler", None))
    listeners += seeded_samplers(dataloader)
    for listener in listeners:
        if hasattr(listener, "set_epoch"):
            listener.set_epoch(epoch)


def start_epoch(trainer: LoopTrainer, run: Run, setup: TrainerSetup) -> int:
    """Tell the data which epoch begins; return the most micro-batches that the epoch may have."""
    set_epoch(run.dataloader, run.epoch)
    if not FEATURES.no_past_index and trainer.args.past_index >= 0:
        trainer._past = None  # type: ignore[attr-defined]
    if FEATURES.phased_loop and run.dataloader is setup.dataloader:  # Trainer measures the data once
        return setup.epoch_length
    if has_length(run.dataloader):
        return len(run.dataloader)
    return int(run.plan.max_steps * trainer.args.gradient_accumulation_steps)


def without_first_batches(trainer: LoopTrainer, dataloader: Any, epoch: int, skip: int) -> Any:
    """A dataloader for one pass over the data, less its first `skip` micro-batches."""
    if FEATURES.resumed_dataloader:
        dataloader = trainer.get_resumed_dataloader(dataloader, skip)
    else:
        # Looked up now, on that module, because other libraries replace it there.
        dataloader = vars(transformers.trainer)["skip_first_batches"](dataloader, skip)
    set_epoch(dataloader, epoch)  # The new dataloader may believe that it is in epoch 0.
    return dataloader


def fetch_window(trainer: LoopTrainer, batches: Iterator[Any], size: int, is_recounted: bool = False) -> Window:
    """A window that `is_recounted` when its step begins keeps Trainer's count, as processes may not draw alike."""
    if not FEATURES.item_count:
        return Window(list(islice(batches, size)))
    window = _fetch(trainer, trainer.get_batch_samples, batches, size)
    return window if is_recounted or trainer._loop_overrides("get_batch_samples") else _with_true_count(trainer, window)


def recount(trainer: LoopTrainer, window: Window) -> None:
    """Count a window's labels again, unless a subclass has its own way of counting them."""
    if not FEATURES.item_count:
        return
    if window.num_items is None or not trainer._loop_overrides("get_batch_samples"):
        fetch = partial(Trainer.get_batch_samples, trainer)
        window.num_items = _with_true_count(
            trainer, _fetch(trainer, fetch, iter(window.batches), len(window.batches))
        ).num_items


def _with_true_count(trainer: LoopTrainer, window: Window) -> Window:
    """Trainer may count a first label that is never predicted (before 5.10), or only one process's labels."""
    if window.num_items is None:
        return window
    shift, processes = drops_first_label(trainer), trainer.accelerator.num_processes
    if shift == getattr(trainer, "_loss_shifts_labels", False) and (
        processes == 1 or processes == rank_factor(trainer)
    ):
        return window
    is_own = hasattr(trainer, "_get_num_items_in_batch") and trainer._loop_overrides("_get_num_items_in_batch")
    splits_rows = trainer.args.n_gpu > 1 or shards_sequences(trainer) or data_parallel_size(trainer) != processes
    if is_own or splits_rows or declared_scaling(trainer) is not None:
        return window
    count = torch.as_tensor(sum(count_labels(batch, shift) for batch in window.batches), device=trainer.args.device)
    window.num_items = trainer.accelerator.gather(count).sum() if processes > 1 else count
    _OVER_ALL_PROCESSES[window.num_items] = True
    return window


def share_factor(trainer: LoopTrainer, num_items: Any) -> int:
    """What a sum over this count is multiplied by, since the processes or devices that it spans are averaged."""
    is_ours = torch.is_tensor(num_items) and num_items in _OVER_ALL_PROCESSES
    return data_parallel_size(trainer) if is_ours else rank_factor(trainer)


def _fetch(trainer: LoopTrainer, fetch: Any, batches: Iterator[Any], size: int) -> Window:
    args = trainer.args
    if since("4.48") or not getattr(args, "average_tokens_across_devices", False):
        return Window(*fetch(batches, size, *((args.device,) if FEATURES.fetch_takes_device else ())))
    # Trainer sums the count over processes even when there is none, and fails. Unneeded from 4.48.
    with patch_attr(args, "average_tokens_across_devices", False):
        window = Window(*fetch(batches, size))
    if window.num_items is not None:
        own = torch.as_tensor(window.num_items, device=args.device)
        window.num_items = int(trainer.accelerator.gather(own).sum())
    return window
