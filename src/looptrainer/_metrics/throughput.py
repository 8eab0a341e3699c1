"""How many of the tokens that a run is given are real, and how fast it gets through them."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._utils.distributed import Collectives

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class Throughput:
    """Counts on the device. The log only gets its figures in runs that ask Trainer for token counts."""

    def __init__(self, trainer: LoopTrainer, began: float) -> None:
        self._ranks, self._began = Collectives(trainer.accelerator), began
        self._input = compat.counted_input(trainer)
        self._real: torch.Tensor | int = 0
        self._all = self._real_before = 0

    def state(self) -> list[int]:
        return [int(self._real), self._all]

    def load(self, state: Sequence[int]) -> None:
        self._real_before, self._all = state
        self._real = self._real_before

    def count(self, batches: Sequence[Any]) -> None:
        for batch in batches:
            ids = batch.get(self._input or "input_ids") if isinstance(batch, Mapping) else None
            if torch.is_tensor(ids) and not ids.is_floating_point():
                mask = batch.get("attention_mask")
                masked = torch.is_tensor(mask) and mask.shape == ids.shape
                self._real = self._real + (mask.count_nonzero() if masked else ids.numel())
                self._all += ids.numel()

    def own_padding_share(self) -> float | None:
        return 1 - int(self._real) / self._all if self._all else None

    def figures(self) -> dict[str, float]:
        """Over all processes, each of which must call this."""
        if not self._input:
            return {}
        real, given, before = map(sum, zip(*self._ranks.gather([*self.state(), self._real_before]), strict=True))
        if not given:
            return {}
        speed = (real - before) / max(time.time() - self._began, 1e-9)
        return {"real_tokens_per_second": round(speed, 3), "padding_share": 1 - real / given}
