"""A sampler whose order follows from one seed and the epoch, whatever else draws random numbers."""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler

from looptrainer._utils.rng import RNGState, fork_rng

_CPU = torch.device("cpu")


def seed_global_generators(seed: int) -> None:
    """Those of the devices are left alone."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


class SeededSampler:
    """Wraps a sampler or a batch sampler. While that runs, the global generators have states that are its own.

    A `RandomSampler` gets the order that Trainer gives it from 4.46, with `seed + epoch`.

    `chunk` items are drawn at a time. That is one batch, as a sampler may react to the training.
    """

    def __init__(self, sampler: Any, seed: int, chunk: int) -> None:
        self.sampler, self._seed, self._chunk, self._epoch = sampler, seed, chunk, 0

    def __getattr__(self, name: str) -> Any:
        # accelerate would give a sampler that shows a generator a new one, with a seed from the global generator.
        if name.startswith("__") or name in ("sampler", "generator"):
            raise AttributeError(name)
        return getattr(self.sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A callback may change the user's sampler, as a curriculum does."""
        if name in ("sampler", "_seed", "_chunk", "_epoch"):
            super().__setattr__(name, value)
        else:
            setattr(self.sampler, name, value)

    def __len__(self) -> int:
        return len(self.sampler)

    def around(self, sampler: Any) -> SeededSampler:
        """The same seed and epoch for another sampler."""
        other = SeededSampler(sampler, self._seed, self._chunk)
        other._epoch = self._epoch
        return other

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        sampler, epoch = self.sampler, self._epoch
        if type(sampler) is RandomSampler:
            generator = torch.Generator().manual_seed(self._seed + epoch)
            yield from RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples, generator)
        else:
            yield from self._with_own_states(self._seed + epoch)
        self._epoch = epoch + 1  # This is for a loop that never calls `set_epoch`.

    def _with_own_states(self, seed: int) -> Iterator[Any]:
        with fork_rng(_CPU):
            seed_global_generators(seed)
            items, own = iter(self.sampler), RNGState(_CPU)
        while True:
            with fork_rng(_CPU):
                own.restore()
                chunk, own = list(islice(items, self._chunk)), RNGState(_CPU)
            if not chunk:
                return
            yield from chunk


def seeded_samplers(owner: Any) -> list[SeededSampler]:
    """Those of a dataloader, under any wrappers."""
    if isinstance(owner, SeededSampler):
        return [owner]
    parts = (getattr(owner, name, None) for name in ("batch_sampler", "sampler"))
    return [found for part in parts if part is not None for found in seeded_samplers(part)]
