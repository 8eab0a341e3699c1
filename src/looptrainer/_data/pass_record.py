"""Records a pass over the data, so that a resumed run can replay it up to the same batch."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from looptrainer._utils.modules import leaves
from looptrainer._utils.rng_tracker import States

# Fetching an iterator's first batch also draws its seeds and prefetches the second. If loading is random, a partial
# replay therefore begins this many batches back, so that the last batch and the one after it get their original draws.
_REPLAYED_IF_RANDOM = 3
_MAX_RNG_SNAPSHOTS = 1000
# Checkpoints hold the keys on the right, so those stay if a field is renamed.
_STORED_AS = {
    "index": "index",
    "start_rng": "start",
    "sampler_attributes": "habits",
    "skipped_rows": "skipped_rows",
    "order": "order",
    "drawn": "drawn",
    "exhausted": "exhausted",
    "loading_is_random": "random",
    "recent_rng": "recent",
    "rng_snapshots": "marks",
    "stream_states": "anchors",
    "digest": "digest",
}


@dataclass
class PassRecord:
    """What is needed to replay one pass over a dataloader.

    Attributes:
        index: The epoch number that was given to the data's `set_epoch`.
        start_rng, sampler_attributes: The generators' states, and the samplers' attributes, before the first batch.
        skipped_rows: Rows left out at the start, as they were trained on with another batch size.
        order: What else the sampler's order came from, where that may change with the batch size or the processes.
        drawn: The number of batches yielded so far.
        exhausted: The iterator has raised `StopIteration`.
        loading_is_random: Loading has drawn from a generator since the first batch.
        recent_rng: The state of every generator before each of the last two batches, by the batch's index.
        rng_snapshots: By batch, the states that a replay must set, because training drew from a generator that
            loading uses too. It becomes `None` when there are too many to keep.
        stream_states: A stream's `state_dict` at the start of some batches, by the batch's index.
        digest: The checksum of the last batch, which a replay is checked against.
    """

    index: int
    start_rng: States
    sampler_attributes: States
    skipped_rows: int = 0
    order: dict[str, int | None] | None = None
    drawn: int = 0
    exhausted: bool = False
    loading_is_random: bool = False
    recent_rng: dict[int, States] = field(default_factory=dict)
    rng_snapshots: dict[int, States] | None = field(default_factory=dict)
    stream_states: dict[int, Any] = field(default_factory=dict)
    digest: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_AS.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> PassRecord:
        return cls(**{name: state[key] for name, key in _STORED_AS.items() if key in state})

    @property
    def min_replayed(self) -> int:
        """How many batches a partial replay must read again, at the least."""
        return _REPLAYED_IF_RANDOM if self.loading_is_random else 1

    def generators_before(self, batch: int) -> States:
        """The generator states that a replay must set before it fetches this batch."""
        return self.recent_rng.get(batch) or (self.rng_snapshots or {}).get(batch, {})

    def record_fetch(self, before: States, after: States, replayed: States) -> None:
        """Record the generators' states before and after a fetch.

        `replayed` holds the states that a replay, which does no training, would have by now. It is updated in place.
        """
        batch = self.drawn
        self.recent_rng = {index: states for index, states in self.recent_rng.items() if index == batch - 1}
        self.recent_rng[batch] = before
        if before == after:
            return
        self.loading_is_random |= batch > 0
        for name, state in after.items():
            if name in before and before[name] != state:
                if self.rng_snapshots is not None and replayed.get(name) != before[name]:
                    self.rng_snapshots.setdefault(batch, {})[name] = before[name]
                replayed[name] = state
        if self.rng_snapshots is not None and len(self.rng_snapshots) > _MAX_RNG_SNAPSHOTS:
            self.rng_snapshots = None

    def add_stream_state(self, batch: int, state: Any) -> None:
        """Keep the stream's state at the start of `batch`, and drop the older ones that no replay will use."""
        usable = [index for index in self.stream_states if index <= self.drawn - _REPLAYED_IF_RANDOM]
        self.stream_states = {
            index: old for index, old in self.stream_states.items() if index >= max(usable, default=0)
        }
        self.stream_states[batch] = state


class BatchChecksum:
    """Holds a batch until a save asks for its checksum, which spares other steps a copy from the device."""

    def __init__(self, batch: Any) -> None:
        self._batch = copy.copy(batch) if isinstance(batch, Mapping) else batch
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        return [leaf._version for leaf in leaves(self._batch) if torch.is_tensor(leaf) and not leaf.is_inference()]

    def digest(self) -> int | None:
        """The CRC-32 of the batch's values, or `None` if training has changed the batch in place."""
        if self._read_versions() != self._versions:
            return None
        checksum = 0
        for leaf in leaves(self._batch):
            if torch.is_tensor(leaf) and leaf.layout is torch.strided and not leaf.is_nested and leaf.numel():
                flat = leaf.detach().reshape(-1).cpu().clone(memory_format=torch.contiguous_format)
                checksum = zlib.crc32(flat.view(torch.uint8).numpy().tobytes(), checksum)
            elif isinstance(leaf, (str, int, float)) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"):
                raw = leaf.tobytes() if isinstance(leaf, np.ndarray) else ascii(leaf).encode()
                checksum = zlib.crc32(raw, checksum)
        return checksum
