"""`Pending`: what a session has accumulated since its last optimizer update."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from looptrainer._loss.hooks import LossFunction
from looptrainer._session.call_weights import BASES
from looptrainer._step.replay import Draws
from looptrainer._utils.batches import Filler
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
        sizes: The labels and the rows of all the calls.
        bases: What the calls can be weighted by, the one in use first. If there is none, they go by labels for now.
        counts: The names of what the last call's terms were means over.
        calls: How many calls have added a gradient.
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
    sizes: dict[str, float] = field(default_factory=dict)
    bases: list[str] = field(default_factory=lambda: list(BASES))
    counts: frozenset[str] | None = None
    calls: int = 0

    @property
    def must_be_run_whole(self) -> bool:
        """Whether only a pass over all the calls' batches can give the exact gradient."""
        return self.calls > 1 and not self.bases and self.has_one_loss

    def scale_for(self, sizes: Mapping[str, float]) -> float:
        """The factor for the gradient of a call of this size, beside the pending one."""
        if not self.calls or self.bases == ["sum"]:
            return 1.0
        basis = self.bases[0] if self.bases else "labels"
        return sizes[basis] / self.sizes[basis] * (self.weight / self.unit)

    def add_weight(self, sizes: Mapping[str, float], scale: float, bases: list[str], counts: frozenset[str]) -> None:
        """After that call, whose loss fits these `bases`."""
        if self.has_one_loss and self.counts not in (None, counts):
            bases = []  # A term that only some calls have is a mean over those calls alone.
        self.counts = counts
        if not self.calls:
            self.unit = self.weight = sizes["labels"]
            self.bases = bases
        else:
            used = self.bases[0] if self.bases else None
            self.weight += 0 if used == "sum" else scale * self.unit
            self.bases = [basis for basis in self.bases if basis in bases and self._agree(basis, used, sizes)]
        self.sizes = {name: size + self.sizes.get(name, 0) for name, size in sizes.items()}
        self.calls += 1

    def _agree(self, basis: str, used: str | None, sizes: Mapping[str, float]) -> bool:
        """Whether `basis` would have given the call the factor that it got."""
        return used is not None and (
            basis == used or sizes[basis] * self.sizes[used] == sizes[used] * self.sizes[basis]
        )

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
            "fillers": [number for number, each in enumerate(self.batches) if isinstance(each, Filler)],
            "num_items": self.num_items,
            "losses": self.losses,
            "unit": self.unit,
            "weight": self.weight,
            "draws": [[each.state_dict() for each in draws] for draws in self.draws],
            "sizes": self.sizes,
            "bases": self.bases,
            "calls": self.calls,
            "has_one_loss": self.has_one_loss and self.loss_fn is None,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], device: torch.device) -> Pending:
        """The inverse of `state_dict`. Format 1 has only the first five keys, and weighted its calls by labels."""
        draws = [[RNGState.from_state_dict(each, device) for each in saved] for saved in state.get("draws", ())]
        return cls(
            batches=[Filler(x) if n in state.get("fillers", ()) else x for n, x in enumerate(state["batches"])],
            num_items=state["num_items"],
            losses=state["losses"],
            unit=state["unit"],
            weight=state["weight"],
            draws=draws,
            has_one_loss=state.get("has_one_loss", True),
            sizes=state.get("sizes", {"labels": state["weight"]}),
            bases=state.get("bases", ["labels"]),
            calls=state.get("calls", int(bool(state["losses"]))),
        )
