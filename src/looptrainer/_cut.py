"""A window as it is run, which need not be in the micro-batches that it came in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from looptrainer.run import Window

Around = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Cut:
    """The pieces of a window.

    Attributes:
        window: With the pieces as its batches.
        spans: For each micro-batch of the original, the indices of the pieces that run in its turn.
        factors: What each piece's loss is multiplied by, beyond its weight in `window`.
        arounds: For each piece, what its forward and backward passes need to be inside, if any does.
    """

    window: Window
    spans: Sequence[Sequence[int]]
    factors: Sequence[float]
    arounds: Sequence[Around] = ()

    @classmethod
    def whole(cls, window: Window) -> Cut:
        return cls(window, [[index] for index in range(len(window.batches))], [1] * len(window.batches))

    def around(self, piece: int) -> AbstractContextManager[object]:
        return self.arounds[piece]() if self.arounds else nullcontext()
