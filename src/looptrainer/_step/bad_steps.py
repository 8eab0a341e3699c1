"""Notice a step whose loss or gradient spikes, and have the cause of a bad step looked for a few times in a run."""

from __future__ import annotations

import math
import statistics
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from looptrainer._utils.rng import RNGState
from looptrainer.run import Step

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

Symptom = Literal["not finite", "loss", "gradient norm"]
Explain = Callable[["LoopTrainer", Sequence[Any], Symptom, str, "RNGState | None"], str]
_MOST_REPLAYS, _FEWEST_STEPS, _MOST_STEPS = 3, 8, 32


class _History:
    """A spike is `factor` times the recent median, and far beyond anything recent, so noisy values make none."""

    def __init__(self, factor: float) -> None:
        self._factor, self._values = factor, deque[float](maxlen=_MOST_STEPS)
        self.spike: tuple[float, float] | None = None  # This is the last value and the median, if that was a spike.

    def add(self, value: float) -> bool:
        was_spike, self.spike, values = self.spike is not None, None, self._values
        # A rise that lasts is one spike, and then the new level.
        if not was_spike and len(values) >= _FEWEST_STEPS and math.inf > value > (highest := max(values)):
            median = statistics.median(values)
            if value > max(self._factor * median, highest + 3 * (highest - median)) and median > 0:
                self.spike = value, median
        if math.isfinite(value) and not self.spike:
            values.append(abs(value))
        return self.spike is not None


class BadSteps:
    """A healthy step only copies the generators' states, and compares two numbers that have been read already."""

    def __init__(self, trainer: LoopTrainer, explain: Explain) -> None:
        self._trainer, self._explain = trainer, explain
        self._histories: dict[Symptom, _History] = {"loss": _History(2), "gradient norm": _History(5)}
        self._replays = Counter[str]()
        self._rng: RNGState | None = None

    def begin_step(self) -> None:
        self._rng = RNGState(self._trainer.args.device)

    def spikes(self, loss: float, norm: float) -> tuple[bool, bool]:
        return self._histories["loss"].add(loss), self._histories["gradient norm"].add(norm)

    def explain(self, step: Step, symptom: Symptom, is_fatal: bool = False) -> str:
        """Log the cause, and return it without the rows' text. Every process must call it."""
        is_spike, number = symptom != "not finite", self._trainer.state.global_step + 1
        self._replays[kind := "spike" if is_spike else symptom] += 1
        if self._replays[kind] > _MOST_REPLAYS and not is_fatal:
            return ""
        headline = f"Step {number} has a loss or a gradient that is not finite."
        if is_spike:
            spike = self._histories[symptom].spike
            figures = f", to {spike[0]:.3g} from about {spike[1]:.3g}" if spike else ""
            headline = f"The {symptom} spikes at step {number}{figures}."
        return self._explain(self._trainer, step.window.batches, symptom, headline, self._rng)
