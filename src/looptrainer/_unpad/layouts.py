"""Build a micro-batch from unpadded rows: concatenated into one flat row, or padded to the longest of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from looptrainer import compat
from looptrainer._step.micro_batches import Context
from looptrainer._unpad.architectures import Task, configurations, padding_token
from looptrainer._unpad.attention import PerExampleAttention, flash_keywords
from looptrainer._unpad.rows import Batch, Positions, Row, flat, trimmed


@dataclass(frozen=True)
class Layout:
    """How rows are arranged in a micro-batch.

    Attributes:
        flat: The rows are concatenated into one, and not padded.
        positions: How their `position_ids` are numbered.
        kernel: A variable-length attention kernel for the whole flat row, if one can be used.
    """

    flat: bool
    positions: Positions
    kernel: Callable[..., Any] | None = None


class BatchBuilder:
    """Builds one model's inputs from rows, in a given layout."""

    def __init__(self, model: Any, task: Task) -> None:
        self._model, self._task = model, task
        self._configs = configurations(model)
        self.padding = padding_token(model) or 0

    def piece(self, batches: Sequence[Batch], rows: Sequence[Row], layout: Layout) -> tuple[dict[str, Any], Context]:
        """Return the model's inputs, and the context manager that its passes must run in."""
        no_cache: dict[str, Any] = {"use_cache": False} if self._task == "next token" else {}
        if not layout.flat:
            return trimmed(batches, rows, layout.positions, self._task, self.padding) | no_cache, nullcontext
        inputs = flat(batches, rows, layout.positions) | no_cache
        if keywords := flash_keywords(self._model.config, list(map(len, rows)), inputs["input_ids"].device):
            return inputs | keywords, nullcontext
        return inputs, partial(compat.attention_replaced, self._configs, PerExampleAttention(rows, layout.kernel))
