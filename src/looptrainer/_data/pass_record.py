"""What a pass over the data leaves behind, so that it can be read again up to the same batch."""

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

# A first batch is loaded together with the seeds and with the one ahead of it. So that the last batch
# and the one ahead of that are loaded as they first were, a shortcut begins this many batches back.
RUN_UP = 3
_MOST_MARKS = 1000
# Checkpoints hold the keys on the right, so those stay if a field is renamed.
_STORED_AS = {
    "index": "index",
    "start": "start",
    "sampler_attributes": "habits",
    "skipped_rows": "skipped_rows",
    "order": "order",
    "drawn": "drawn",
    "exhausted": "exhausted",
    "random": "random",
    "recent": "recent",
    "marks": "marks",
    "anchors": "anchors",
    "digest": "digest",
}


@dataclass
class PassRecord:
    """Of one pass.

    Attributes:
        index: The epoch that the data was told.
        start, sampler_attributes: The generators, and the samplers' own state, before the first batch.
        skipped_rows: Rows left out at the start, as they were trained on with another batch size.
        order: What else the sampler's order came from, where that may change with the batch size or the processes.
        drawn: Batches handed out.
        exhausted: One more was asked for, and there was none.
        random: Loading has drawn from a generator since the first batch.
        recent: All generators before the last two batches.
        marks: Generators before an earlier batch, where both loading and training had drawn from them.
        anchors: A stream's own state at the start of a batch.
        digest: Of the last batch.
    """

    index: int
    start: States
    sampler_attributes: States
    skipped_rows: int = 0
    order: dict[str, int | None] | None = None
    drawn: int = 0
    exhausted: bool = False
    random: bool = False
    recent: dict[int, States] = field(default_factory=dict)
    marks: dict[int, States] | None = field(default_factory=dict)
    anchors: dict[int, Any] = field(default_factory=dict)
    digest: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_AS.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> PassRecord:
        return cls(**{name: state[key] for name, key in _STORED_AS.items() if key in state})

    @property
    def run_up(self) -> int:
        return RUN_UP if self.random else 1

    def generators_before(self, batch: int) -> States:
        return self.recent.get(batch) or (self.marks or {}).get(batch, {})

    def note(self, before: States, after: States, replayed: States) -> None:
        """Book a fetch. `replayed` is what the generators would be in a replay, and is kept up to date."""
        at = self.drawn
        self.recent = {index: states for index, states in self.recent.items() if index == at - 1} | {at: before}
        if before == after:
            return
        self.random |= at > 0
        for name, state in after.items():
            if name in before and before[name] != state:
                if self.marks is not None and replayed.get(name) != before[name]:
                    self.marks.setdefault(at, {})[name] = before[name]
                replayed[name] = state
        if self.marks is not None and len(self.marks) > _MOST_MARKS:
            self.marks = None

    def anchor(self, batch: int, state: Any) -> None:
        usable = [index for index in self.anchors if index <= self.drawn - RUN_UP]
        self.anchors = {index: old for index, old in self.anchors.items() if index >= max(usable, default=0)}
        self.anchors[batch] = state


class BatchChecksum:
    """Holds a batch so that its digest can wait for a save, which spares every other step a copy from the device."""

    def __init__(self, batch: Any) -> None:
        self._batch = copy.copy(batch) if isinstance(batch, Mapping) else batch
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        return [leaf._version for leaf in leaves(self._batch) if torch.is_tensor(leaf) and not leaf.is_inference()]

    def digest(self) -> int | None:
        """`None` if training has changed the batch in place."""
        if self._read_versions() != self._versions:
            return None
        checksum = 0
        for leaf in leaves(self._batch):
            if torch.is_tensor(leaf) and leaf.layout is torch.strided and not leaf.is_nested and leaf.numel():
                flat = leaf.detach().reshape(-1).cpu().clone(memory_format=torch.contiguous_format)
                checksum = zlib.crc32(flat.view(torch.uint8).numpy().tobytes(), checksum)
            elif isinstance(leaf, (str, int, float)) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"):
                checksum = zlib.crc32(
                    leaf.tobytes() if isinstance(leaf, np.ndarray) else ascii(leaf).encode(), checksum
                )
        return checksum
