"""What a session's calls have left since its last update."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from looptrainer._step.loss_hooks import LossFunction
from looptrainer._step.replay import Draws
from looptrainer._utils.rng import RNGState
from looptrainer.run import Window


@dataclass
class Pending:
    """The gradients themselves are in the parameters.

    Attributes:
        losses: Those of the micro-batches. There are none where the gradients wait for the whole window.
        unit: The first call's weight. The gradients and `losses` are sums of means, each times its weight over this,
            so that a single call's are `train()`'s to the bit.
        weight: That of all the calls.
        draws: The random draws of each micro-batch, if a phase might run the window again.
        loss_fn: The last call's.
        has_one_loss: Whether `loss_fn` is that of all the calls.
    """

    batches: list[Any] = field(default_factory=list)
    num_items: Any = None
    losses: list[torch.Tensor] = field(default_factory=list)
    unit: float = 0
    weight: float = 0
    draws: list[Draws] = field(default_factory=list)
    loss_fn: LossFunction | None = None
    has_one_loss: bool = True

    def add(self, window: Window, loss_fn: LossFunction | None) -> None:
        earlier = self.num_items if self.batches else 0
        self.num_items = None if earlier is None or window.num_items is None else earlier + window.num_items
        self.has_one_loss &= not self.batches or loss_fn == self.loss_fn
        self.batches += window.batches
        self.loss_fn = loss_fn

    def state_dict(self) -> dict[str, Any]:
        """The keys are a stored format. A `loss_fn` is code, and is left behind."""
        return {
            "batches": self.batches,
            "num_items": self.num_items,
            "losses": self.losses,
            "unit": self.unit,
            "weight": self.weight,
            "draws": [[each.state_dict() for each in draws] for draws in self.draws],
            "has_one_loss": self.has_one_loss and self.loss_fn is None,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], device: torch.device) -> Pending:
        """Format 1 has neither of the last two keys."""
        draws = [[RNGState.from_state_dict(each, device) for each in saved] for saved in state.get("draws", ())]
        sums = state["losses"], state["unit"], state["weight"]
        return cls(state["batches"], state["num_items"], *sums, draws, None, state.get("has_one_loss", True))
