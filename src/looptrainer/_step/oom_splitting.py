"""Redo a window that ran out of memory in smaller pieces, for the same gradient."""

from __future__ import annotations

import copy
import functools
import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from looptrainer import compat
from looptrainer._metrics.aggregation import MetricRecorder
from looptrainer._step.micro_batches import Piece
from looptrainer._utils.batches import has_rows
from looptrainer._utils.logging import OnceLogger
from looptrainer.run import Run, Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


T = TypeVar("T")
Phase = TypeVar("Phase", bound=Callable[..., Any])


def rows_in(batch: Any) -> int:
    """0 unless every tensor and list has one entry per row."""
    values = batch.values() if isinstance(batch, Mapping) else ()
    lengths = {len(value) for value in values if isinstance(value, (list, tuple, Mapping)) or has_rows(value)}
    nested = any(isinstance(value, Mapping) for value in values)
    return lengths.pop() if len(lengths) == 1 and not nested else 0


def pieces_of(batch: Any, size: int) -> Iterator[Any]:
    for start in range(0, rows_in(batch), size):
        piece = copy.copy(batch)
        piece.update({key: value[start : start + size] for key, value in batch.items() if has_rows(value)})
        yield piece


def split_on_oom(compute_gradients: Phase) -> Phase:
    """With `LoopOptions.split_on_oom`, run this phase again in smaller pieces each time that memory runs out."""

    @functools.wraps(compute_gradients)
    def with_retries(self: LoopTrainer, run: Run, window: Window) -> Any:
        splitter = self._loop_parts.micro_batcher.oom_splitter
        if splitter is None:
            return compute_gradients(self, run, window)
        return splitter.run(window, functools.partial(compute_gradients, self, run, window))

    return cast("Phase", with_retries)


class OomSplitter:
    """Remembers the pieces of the last window that was split, since a replay must run the same ones.

    Attributes:
        group_size: The rows that a session's loss needs in one piece. With 0, no batch can be cut.
    """

    def __init__(
        self,
        trainer: LoopTrainer,
        parameters: Callable[[], Sequence[torch.Tensor]],
        metrics: MetricRecorder,
        log_once: OnceLogger,
    ) -> None:
        self._trainer, self._parameters = trainer, parameters
        self._metrics, self._log_once = metrics, log_once
        self._window: Window | None = None
        self._pieces: list[Piece] = []
        self._rows_in_piece, self.group_size = 0, 1

    def pieces(self, window: Window) -> list[Piece] | None:
        """`None` unless this window has run out of memory."""
        return self._pieces if window is self._window else None

    def forget(self) -> None:
        self._window, self._pieces = None, []

    def run(self, window: Window, attempt: Callable[[], T]) -> T:
        """Call `attempt`, and again with pieces half as large each time that it runs out of memory."""
        trainer, parameters = self._trainer, self._parameters()
        rows = [rows_in(batch) for batch in window.batches]
        size = self._rows_in_piece if window is self._window else max(rows)
        gradients = [None if parameter.grad is None else parameter.grad.clone() for parameter in parameters]
        while True:
            counters = compat.subclass_state(trainer, completions=False)
            try:
                with self._metrics.redirected() as recorded:
                    result = attempt()
            except RuntimeError as error:
                if not compat.is_out_of_memory(error):
                    raise
                if size <= (self.group_size or size) or not all(rows):
                    cause = "even one row at a time" if self.group_size == 1 else "and the loss needs its rows together"
                    cause = cause if all(rows) else "and these batches can't be cut by rows"
                    step = trainer.state.global_step + 1
                    raise RuntimeError(f"Memory ran out at step {step}, {cause}: {error}") from error
            else:
                self._metrics.target.merge(recorded)
                return result
            # This is outside of the handler, whose traceback holds the failed pass's tensors.
            compat.load_subclass_state(trainer, counters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = None if gradient is None else gradient.clone()
            gc.collect()
            torch.cuda.empty_cache()
            size = math.ceil(size / self.group_size / 2) * self.group_size
            self._window, self._pieces, self._rows_in_piece = window, self._split(window, size), size
            self._log_once.warn(f"A window ran out of memory, and is run again in pieces of at most {size} rows.")

    def _split(self, window: Window, size: int) -> list[Piece]:
        return [Piece(piece, index) for index, batch in enumerate(window.batches) for piece in pieces_of(batch, size)]
