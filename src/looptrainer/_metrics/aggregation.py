"""Metrics that are added up on the device, and read once per log entry."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import torch

from looptrainer._utils.distributed import Collectives

Reduction = Literal["mean", "sum", "max"]
_TAKEN = {"loss", "grad_norm", "learning_rate", "epoch", "step", "num_input_tokens_seen", "runtime"}


def _number(value: Any, role: str) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().reshape(()).to(torch.promote_types(value.dtype, torch.float32), copy=True)
    if isinstance(value, Real):
        return float(value)
    shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else f"{value!r:.60}"
    raise TypeError(f"The {role} must be one number, not {shown}. Reduce it first, with .mean() for example.")


def _larger(first: Any, second: Any) -> Any:
    if torch.is_tensor(first) or torch.is_tensor(second):
        return torch.where(first >= second, first, second)
    return max(first, second)


@dataclass
class _Entry:
    reduce: Reduction
    value: Any
    weight: Any


class MetricAggregator:
    """Metrics by name."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._deferred: list[tuple[str, Any]] | None = None

    @contextmanager
    def deferring(self) -> Iterator[list[tuple[str, Any]]]:
        """Means that are given no weight inside the block go to the list that it yields, to be weighted there."""
        before, self._deferred = self._deferred, []
        try:
            yield self._deferred
        finally:
            self._deferred = before

    def add(self, name: str, value: Any, weight: Any, reduce: Reduction) -> None:
        if not isinstance(name, str) or not name or name in _TAKEN or name.startswith("eval_"):
            raise ValueError(
                f"A metric can't be called {name!r}: pick a name that Trainer doesn't log, without 'eval_'."
            )
        if reduce not in ("mean", "sum", "max"):
            raise ValueError(f"reduce must be 'mean', 'sum' or 'max', not {reduce!r}.")
        given, value = value, _number(value, f"value of {name!r}")
        if weight is None and reduce == "mean" and self._deferred is not None:
            self._deferred.append((name, value if torch.is_tensor(value) else given))
            return
        weight = _number(1 if weight is None else weight, f"weight of {name!r}")
        if reduce != "max":  # The mean of nothing is NaN, and has no weight.
            value = (
                torch.where(weight != 0, value * weight, 0.0) if torch.is_tensor(weight) else weight and value * weight
            )
        self._put(name, _Entry(reduce, value, weight))

    def merge(self, other: MetricAggregator) -> None:
        for name, entry in other._entries.items():
            self._put(name, entry)

    def _put(self, name: str, new: _Entry) -> None:
        old = self._entries.setdefault(name, new)
        if old.reduce != new.reduce:
            raise ValueError(f"{name!r} was recorded with reduce={old.reduce!r} and {new.reduce!r}. Use two names.")
        if old is not new:
            value = _larger(old.value, new.value) if new.reduce == "max" else old.value + new.value
            self._entries[name] = _Entry(new.reduce, value, old.weight + new.weight)

    def state(self) -> dict[str, tuple[Any, ...]]:
        return {name: (entry.reduce, entry.value, entry.weight) for name, entry in self._entries.items()}

    def load(self, state: Mapping[str, tuple[Any, ...]]) -> None:
        self._entries = {name: _Entry(*fields) for name, fields in state.items()}

    def flush(self, ranks: Collectives) -> dict[str, float]:
        """The results over all processes, each of which must call this. They need not hold the same names."""
        own = {name: (entry.reduce, float(entry.value), float(entry.weight)) for name, entry in self._entries.items()}
        self._entries = {}
        whole = MetricAggregator()
        for entries in ranks.gather(own):
            for name, fields in entries.items():
                whole._put(name, _Entry(*fields))
        return {
            name: entry.value / entry.weight if entry.reduce == "mean" else entry.value
            for name, entry in whole._entries.items()
            if entry.weight or entry.reduce != "mean"
        }


class MetricRecorder:
    """Where `record_metric` writes: to `training`, unless it is diverted."""

    def __init__(self) -> None:
        self.training = self.target = MetricAggregator()

    def reset(self) -> None:
        self.training = self.target = MetricAggregator()

    @contextmanager
    def redirected(self, tally: MetricAggregator | None = None) -> Iterator[MetricAggregator]:
        """Record into `tally`, or into a new one that may be thrown away."""
        before, self.target = self.target, tally or MetricAggregator()
        try:
            yield self.target
        finally:
            self.target = before
