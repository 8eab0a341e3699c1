"""`Pending`: what a session has accumulated since its last optimizer update."""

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
    """The micro-batches and losses since the last update. Their gradients are in the parameters' `.grad`.

    Attributes:
        losses: Each micro-batch's loss. It is empty when the backward passes wait for the whole window.
        unit: The first call's weight. Each call's mean loss is scaled by its weight divided by this, so that a single
            call matches `train()` bit for bit.
        weight: The sum of all the calls' weights.
        draws: The RNG states of each micro-batch, kept if a phase might run the window again.
        loss_fn: The last call's loss function.
        has_one_loss: Whether all the calls used that `loss_fn`.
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
        """The state to save, without `loss_fn`, which is code. The keys are a stored format."""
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
        """The inverse of `state_dict`. Format 1 has no `draws` and no `has_one_loss`."""
        draws = [[RNGState.from_state_dict(each, device) for each in saved] for saved in state.get("draws", ())]
        sums = state["losses"], state["unit"], state["weight"]
        return cls(state["batches"], state["num_items"], *sums, draws, None, state.get("has_one_loss", True))
