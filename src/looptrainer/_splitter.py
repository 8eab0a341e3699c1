"""Redo a window that ran out of memory in smaller pieces, for the same gradient."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from looptrainer import compat
from looptrainer._cut import Cut
from looptrainer._metrics import Metrics
from looptrainer._notices import Notices
from looptrainer._weighing import Weighing, terms
from looptrainer.run import Window

T = TypeVar("T")


def rows_in(batch: Any) -> int:
    """0 unless every tensor and list has one entry per row."""
    values = batch.values() if isinstance(batch, Mapping) else ()
    lengths = {len(value) for value in values if isinstance(value, (list, tuple, Mapping)) or _has_rows(value)}
    nested = any(isinstance(value, Mapping) for value in values)
    return lengths.pop() if len(lengths) == 1 and not nested else 0


def _has_rows(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or (torch.is_tensor(value) and value.ndim > 0)


def pieces_of(batch: Any, size: int) -> Iterator[Any]:
    for start in range(0, rows_in(batch), size):
        piece = copy.copy(batch)
        piece.update({key: value[start : start + size] for key, value in batch.items() if _has_rows(value)})
        yield piece


class Splitter:
    def __init__(self, trainer: Any, weighing: Weighing, metrics: Metrics, notices: Notices) -> None:
        self._trainer, self._weighing, self._metrics, self._notices = trainer, weighing, metrics, notices
        self._last: tuple[Window, Cut, int] | None = None  # a replay must be cut as the first pass was

    def forget(self) -> None:
        self._last = None

    def run(self, window: Window, parameters: Sequence[torch.Tensor], attempt: Callable[[Cut | None], T]) -> T:
        """`attempt` with no cut, and then with pieces half as large each time that it runs out of memory."""
        rows = [rows_in(batch) for batch in window.batches]
        _, cut, size = self._last if self._last and self._last[0] is window else (None, None, max(rows))
        before = [None if parameter.grad is None else parameter.grad.clone() for parameter in parameters]
        while True:
            uncount = compat.counters_noted(self._trainer)
            try:
                with self._metrics.diverted() as tally:
                    result = attempt(cut)
            except RuntimeError as error:
                if not compat.is_out_of_memory(error):
                    raise
                if size <= 1 or not all(rows):
                    cause = "even one row at a time" if all(rows) else "and these batches can't be cut by rows"
                    raise RuntimeError(f"Memory ran out at step {self._step}, {cause}: {error}") from error
            else:
                self._metrics.target.merge(tally)
                return result
            # Outside the handler, whose traceback holds the failed pass's tensors.
            uncount()
            for parameter, gradient in zip(parameters, before, strict=True):
                parameter.grad = None if gradient is None else gradient.clone()
            gc.collect()
            torch.cuda.empty_cache()
            size = (size + 1) // 2
            cut = self._cut(window, size)
            self._last = window, cut, size
            self._notices.warn(f"A window ran out of memory, and is run again in pieces of at most {size} rows.")

    @property
    def _step(self) -> int:
        return int(self._trainer.state.global_step + 1)

    def _cut(self, window: Window, size: int) -> Cut:
        groups = [list(pieces_of(batch, size)) for batch in window.batches]
        trial = Window([piece for group in groups for piece in group], window.num_items)
        adds_up = self._weighing.adds_up(trial)
        pieces: list[Any] = []
        spans, shares = [], []
        for group in groups:
            counts = [terms(self._trainer, piece) for piece in group]
            # The mean over no label is NaN.
            kept = [(piece, count) for piece, count in zip(group, counts, strict=True) if count] or [(group[0], 0)]
            spans.append(range(len(pieces), len(pieces) + len(kept)))
            pieces += [piece for piece, _ in kept]
            shares += [count / max(sum(counts), 1) / len(groups) for _, count in kept]
        # Pieces that weigh the same get 1 / len(pieces) from the loop.
        return Cut(Window(pieces, window.num_items), spans, [1 if adds_up else s * len(pieces) for s in shares])
