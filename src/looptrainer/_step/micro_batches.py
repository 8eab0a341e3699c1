"""The micro-batches that a window is run in: those that were drawn, or pieces made from their rows."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from looptrainer.run import Window

if TYPE_CHECKING:
    from looptrainer._step.oom_splitting import OomSplitter
    from looptrainer._unpad.unpadder import Unpadder

Context = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Piece:
    """Rows of a window that go through the model together.

    Attributes:
        batch: The model's inputs.
        index: The drawn micro-batch that it is counted with, for tokens and callbacks.
        context: Makes the context that its forward and backward passes need.
    """

    batch: Any
    index: int
    context: Context = nullcontext


@dataclass(frozen=True)
class MicroBatch:
    """One call of `training_step`.

    Attributes:
        source: The piece's batch, which is the same object each time that the window is run.
        inputs: A shallow copy of it, since a step may pop keys and be run again.
        window: All micro-batches of this pass, with the label count of the window that was drawn.
        position: Its index in that `window`.
        index, context: As for a `Piece`.
    """

    source: Any
    inputs: Any
    window: Window
    position: int
    index: int
    context: Context = nullcontext

    @property
    def is_last(self) -> bool:
        return self.position == len(self.window.batches) - 1


def as_drawn(window: Window) -> list[Piece]:
    return [Piece(batch, index) for index, batch in enumerate(window.batches)]


@dataclass
class MicroBatcher:
    """Decides which pieces a window is run in."""

    oom_splitter: OomSplitter | None
    unpadder: Unpadder | None

    def split(self, window: Window) -> list[MicroBatch]:
        """Every process must call it."""
        pieces = self._pieces(window)
        whole = Window([piece.batch for piece in pieces], window.num_items)
        return [
            MicroBatch(piece.batch, copy.copy(piece.batch), whole, position, piece.index, piece.context)
            for position, piece in enumerate(pieces)
        ]

    def _pieces(self, window: Window) -> Sequence[Piece]:
        smaller = self.oom_splitter.pieces(window) if self.oom_splitter else None
        if self.unpadder is None:
            return smaller or as_drawn(window)
        # Pieces that a lack of memory has called for are not regrouped.
        return self.unpadder.in_given_pieces(smaller) if smaller else self.unpadder.pieces(window)

    def state_dict(self) -> dict[str, Any] | None:
        """What unpad has decided by what it has met, and that a resumed run must decide alike."""
        return self.unpadder.state_dict() if self.unpadder else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if self.unpadder and state:
            self.unpadder.load_state_dict(state)

    def end_step(self) -> None:
        """Let go of the pieces that were kept for a replay."""
        for maker in (self.oom_splitter, self.unpadder):
            if maker is not None:
                maker.forget()
