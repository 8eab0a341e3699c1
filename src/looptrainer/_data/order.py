"""Have `data_seed` alone decide the order of the training data, whichever sampler a getter uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from looptrainer import compat
from looptrainer._utils.rng import fork_rng
from looptrainer._utils.seeded_sampler import SeededSampler, seed_global_generators, seeded_samplers

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def training_loader(trainer: LoopTrainer, getter: Callable[[], Any]) -> Any:
    """Call `getter`, which is a `get_train_dataloader`."""
    seed = trainer.args.data_seed
    if seed is None or not trainer._loop_state.seeds_order:
        return getter()
    with (
        fork_rng(torch.device("cpu")),
        compat.seed_replaced(trainer.args, seed),
        compat.before_loaders_prepared(trainer, lambda loader: _seed_sampler(loader, seed)),
    ):
        seed_global_generators(seed)  # A getter may shuffle, or draw its sampler's seed.
        loader = getter()
    # On several processes, a dataloader that accelerate has not sharded may rely on each drawing differently.
    if isinstance(loader, DataLoader) and trainer.accelerator.num_processes == 1:
        _seed_sampler(loader, seed)
    return loader


def _seed_sampler(loader: Any, seed: int) -> None:
    if isinstance(loader.dataset, IterableDataset) or seeded_samplers(loader):
        return
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if compat.shards_itself(batches):
        batches.seed = seed
    elif type(batches) is not BatchSampler:
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        compat.change_loader(getattr(loader, "base_dataloader", loader), **{slot: SeededSampler(batches, seed, 1)})
    elif not isinstance(batches.sampler, SequentialSampler):
        batches.sampler = SeededSampler(batches.sampler, seed, batches.batch_size)
