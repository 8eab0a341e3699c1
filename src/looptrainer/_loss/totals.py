"""Each count's total over a window and all processes: predicted before the backward pass, and checked afterwards."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from looptrainer._loss.counts import MEASURED, Count
from looptrainer._loss.probe import undecided
from looptrainer._utils.batches import Filler, count_rows
from looptrainer._utils.distributed import Collectives

_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Outcome:
    """What a pass over a window has shown. It is the same on all processes.

    Attributes:
        totals: The true ones, by key.
        mispredicted: The keys whose weights were computed from another total.
        factor: What corrects the gradient, or `None` if its terms would need different factors.
        is_uneven: Some count differs between micro-batches.
        must_repeat, all_remember: Whether any process has asked for the first, and whether all have for the second.
    """

    totals: dict[str, float]
    mispredicted: frozenset[str]
    factor: float | None
    is_uneven: bool
    must_repeat: bool
    all_remember: bool


class WindowTotals:
    """For one pass. A *key* names one count of the loss, in every micro-batch.

    Attributes:
        has_sums: Some term has a weight that depends on no total.
    """

    def __init__(
        self,
        batches: Sequence[Any],
        ranks: Collectives,
        device: torch.device,
        known: Mapping[str, float] | None,
        usual: Mapping[str, Count],
    ) -> None:
        """`known` has the totals that an earlier pass over the same window has measured.

        The `usual` counts are exchanged with the first loss's, for metrics and for terms that only some batches have.
        """
        self._usual = usual
        self._batches, self._ranks, self._device = batches, ranks, device
        self._used: dict[str, Any] = dict(known or {})
        self._counts: dict[str, dict[int, Any]] = {}
        self._exchanged = known is not None or ranks.count == 1
        self._of_loss: set[str] = set()  # The others only weight a metric.
        self.has_sums = False

    def add(self, counts: Mapping[str, Count], position: int, exchanges: bool, is_loss: bool) -> None:
        """Note a micro-batch's counts. If it `exchanges`, every process must make its first call together."""
        self._of_loss.update(counts if is_loss else ())
        if exchanges and not self._exchanged:
            counts = {**self._usual, **counts}
        local = {}
        for key, count in counts.items():
            seen = self._counts.setdefault(key, {})
            if count.measure is not None:
                seen[position] = self._number(count.measure())
            elif len(seen) < len(self._batches):
                assert count.predict is not None
                seen.update({index: self._number(count.predict(batch)) for index, batch in enumerate(self._batches)})
            seen.update({index: 0 for index in seen if isinstance(self._batches[index], Filler)})
            if key not in self._used:
                local[key] = (
                    sum(seen.values()) if count.measure is None else self._predicted(count, position, seen[position])
                )
        if exchanges and not self._exchanged:
            self._exchanged, shared = True, self._ranks.gather(_read(local))
            for key in {key for totals in shared for key in totals}:
                parts = [totals[key] for totals in shared if key in totals]
                self._used[key] = sum(parts) * (len(shared) / len(parts))
        else:
            self._used.update({key: total * self._ranks.count for key, total in local.items()})

    def _number(self, value: Any) -> Any:
        return value.detach().to(self._device, torch.float32).reshape(()) if torch.is_tensor(value) else value

    def _predicted(self, count: Count, position: int, own: Any) -> Any:
        """Nothing rests on this being right, since `settle` compares it with what was measured."""
        if count.predict is not None:
            others = (
                batch
                for index, batch in enumerate(self._batches)
                if index != position and not isinstance(batch, Filler)
            )
            try:
                return own + sum(self._number(count.predict(batch)) for batch in others)
            except (RuntimeError, IndexError, KeyError, TypeError, ValueError):
                pass  # The recipe has this batch's shape built in.
        rows = [count_rows(batch) for batch in self._batches]
        return (own + (own == 0)) * (sum(rows) / rows[position])

    def divisor(self, key: str, count: Count, position: int) -> Any:
        """What the micro-batch's mean is divided by, given that processes are averaged. It is infinite for no item."""
        own = self._counts[key][position] if count.guarded is None else self._number(count.guarded())
        # If the whole window has no item, one large batch would be divided by the guard too.
        share, total = own * self._ranks.count, self._used[key]
        if not torch.is_tensor(own):
            return (total if torch.is_tensor(total) else total or own) / share if own else math.inf
        # `float / tensor` would multiply by the reciprocal, which rounds twice.
        total = total if torch.is_tensor(total) else torch.full_like(own, total)
        return torch.where(own != 0, torch.where(total != 0, total, own) / share, math.inf)

    def settle(self, must_repeat: bool, can_remember: bool) -> Outcome:
        """After the pass. Every process must call it. It waits for the device once, if a count is there."""
        measured = {(key, index): count for key in self._of_loss for index, count in self._counts[key].items()}
        local = _read({**measured, **{(key, None): self._used[key] for key in self._of_loss}})
        numbers, has_sums, repeats, remember = zip(
            *self._ranks.gather((local, self.has_sums, must_repeat, can_remember)), strict=True
        )
        counts: dict[str, list[float]] = {}
        used = []
        for (key, index), number in (item for each in numbers for item in each.items()):
            if index is None:
                used.append((key, number))
            else:
                counts.setdefault(key, []).append(number)
        if not are_recognisable(counts):
            raise undecided("a loop makes a different number of means in each micro-batch, and they can't be matched")
        totals = {key: math.fsum(each) for key, each in counts.items()}
        factors = [(key, total / totals[key]) for key, total in used if totals[key]]
        wrong = frozenset(key for key, factor in factors if not math.isclose(factor, 1, rel_tol=_TOLERANCE))
        factor: float | None = 1.0
        if wrong:
            alike = all(math.isclose(other, factors[0][1], rel_tol=_TOLERANCE) for _, other in factors)
            factor = factors[0][1] if alike and factors[0][1] > 0 and not any(has_sums) else None
        is_uneven = any(min(each) != max(each) for each in counts.values())
        return Outcome(totals, wrong, None if any(repeats) else factor, is_uneven, any(repeats), all(remember))


def are_recognisable(counts: Mapping[str, list[float]]) -> bool:
    """Means without a recipe that come from one line are told apart by their order, so none may be left out."""
    for key, each in counts.items():
        name, _, number = key.rpartition(" ")
        if name.startswith(MEASURED) and number != "1" and len(each) != len(counts.get(f"{name} 1", ())):
            return False
    return True


def read_numbers(numbers: Sequence[Any]) -> list[float]:
    """Those that are tensors are read from their device at once."""
    tensors = [each.detach().float().reshape(()) for each in numbers if torch.is_tensor(each)]
    read = iter(torch.stack([each.to(tensors[0].device) for each in tensors]).tolist() if tensors else ())
    return [next(read) if torch.is_tensor(each) else each for each in numbers]


def _read(numbers: Mapping[Any, Any]) -> dict[Any, float]:
    return dict(zip(numbers, read_numbers(list(numbers.values())), strict=True))
