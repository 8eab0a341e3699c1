"""`Unpadder`: turn a window into micro-batches without padding that give the same gradient."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._step.micro_batches import Context, Piece, as_drawn
from looptrainer._unpad.architectures import has_dynamic_rope
from looptrainer._unpad.grouping import Group, by_length, divided, packed
from looptrainer._unpad.layouts import Layout
from looptrainer._unpad.optimizations import Optimizations, unsupported_reason
from looptrainer._unpad.rows import Batch, NotExact, Row, check_batch_format, find_rows
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.modules import Fingerprint
from looptrainer.run import Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


# Tokens times the hidden size, for each thread. Smaller pieces slow a CPU's products; larger ones only take memory.
_CPU_PIECE, _FEWEST_TOKENS = 3 * 2**16, 256
# Tokens times the hidden size, of the padding that costs as much as one more piece.
_PIECE_COST = {"cpu": 2**16, "other": 2**21}


@dataclass
class _Grouping:
    """How one window's rows are regrouped.

    Attributes:
        layouts: The layout for flat groups under `True`, and for padded ones under `False`.
    """

    groups: list[Group]
    layouts: dict[bool, Layout]


class Unpadder:
    """Picks the cheapest exact way to run each window, and logs its choice once."""

    def __init__(self, trainer: LoopTrainer, log_once: OnceLogger) -> None:
        self._trainer, self._log_once, self._ranks = trainer, log_once, Collectives(trainer.accelerator)
        self._unsupported: str | None = None
        self._cache: list[tuple[Fingerprint, list[Group], list[Piece]]] = []

    def check_trainer(self) -> None:
        """Check the trainer before each window and evaluation, as a loss may be assigned to it at any time."""
        self._unsupported = unsupported_reason(self._trainer)

    def forget(self) -> None:
        """Drop the cached pieces, at the end of a step."""
        self._cache = []

    @cached_property
    def _probed(self) -> Optimizations | str:
        try:
            return Optimizations(self._trainer)
        except NotExact as error:
            return str(error)

    def _optimizations(self, batches: Sequence[Any]) -> Optimizations | None:
        try:
            found = self._unsupported or self._probed
            if isinstance(found, str):
                raise NotExact(found)
            check_batch_format(batches, found.task)
        except NotExact as error:
            self._log_once.warn(f"unpad=True takes the plain path, as {error}.")
            return None
        return found

    # Training

    def pieces(self, window: Window) -> Sequence[Piece]:
        """Regroup the window's rows. Every process must call this, and all get the same number of pieces."""
        optimizations, grouping, length = self._optimizations(window.batches), None, len(window.batches)
        if optimizations is not None:
            try:
                grouping = self._grouping(optimizations, window)
            except NotExact as error:
                self._keeps_padding(optimizations, str(error))
        # This process can run as few pieces as it has groups, and as many as it has rows.
        count_range = length, length
        if grouping:
            count_range = len(grouping.groups), sum(len(group.rows) for group in grouping.groups)
        fewest, most = zip(*self._ranks.gather(count_range), strict=True)
        if optimizations is None or grouping is None or max(fewest) > min(most):
            return self.with_padding(as_drawn(window))
        groups = divided(grouping.groups, max(fewest))
        # A replay knows a micro-batch by its identity.
        for fingerprint, earlier, pieces in self._cache:
            if earlier == groups and fingerprint.matches(window.batches):
                return pieces
        pieces = self._regrouped(optimizations, window, replace(grouping, groups=groups))
        self._cache.append((Fingerprint(window.batches), groups, pieces))
        return pieces

    def with_padding(self, pieces: Sequence[Piece]) -> Sequence[Piece]:
        """The same pieces, with logits only where there is a label."""
        optimizations = self._optimizations([piece.batch for piece in pieces])
        return pieces if optimizations is None else [replace(piece, context=optimizations.applied) for piece in pieces]

    def _rows(self, optimizations: Optimizations, batches: Sequence[Batch]) -> list[Row]:
        widest = max(batch["input_ids"].shape[1] for batch in batches)
        if widest > optimizations.max_width or ("position_ids" in batches[0] and has_dynamic_rope(optimizations.model)):
            raise NotExact(
                f"the model's attention changes with a batch's width beyond {optimizations.max_width} tokens"
            )
        return find_rows(batches, optimizations.task, optimizations.model, keep_all_tokens=optimizations.is_sft)

    def _grouping(self, optimizations: Optimizations, window: Window) -> _Grouping | None:
        rows = self._rows(optimizations, window.batches)
        if sum(map(len, rows)) == sum(batch["input_ids"].numel() for batch in window.batches):
            self._log_once.info(
                f"unpad=True runs windows that have no padding as they are{_logits_clause(optimizations)}."
            )
            return None
        layouts = self._layouts(optimizations, rows)
        pools: dict[bool, list[Row]] = defaultdict(list)
        for row in rows:
            if row.labels or window.num_items is not None:  # TRL counts the tokens of a row without labels too.
                pools[True in layouts and len(row) <= optimizations.span].append(row)
        if not pools:
            raise NotExact("a window has no label")
        budget, slack = self._sizes(optimizations, window, rows)
        groups = [
            group
            for flat, pool in pools.items()
            for group in (packed(pool, budget) if flat else by_length(pool, budget, slack))
        ]
        return _Grouping(groups, layouts)

    def _layouts(self, optimizations: Optimizations, rows: Sequence[Row]) -> dict[bool, Layout]:
        """The layouts that these rows need, keyed by whether they are flat."""
        layouts, logits = {}, _logits_clause(optimizations)
        try:
            layouts[True] = optimizations.layout(True, rows)
        except NotExact as error:
            layouts[False] = optimizations.layout(False, rows)
            self._log_once.warn(f"unpad=True sorts and trims rows{logits}. It can't lay them end to end, as {error}.")
            return layouts
        self._log_once.info(f"unpad=True lays rows end to end{logits}, as trials on the model showed that to be exact.")
        if any(len(row) > optimizations.span for row in rows):
            layouts[False] = optimizations.layout(False, rows)
            self._log_once.info(
                f"unpad=True sorts and trims rows longer than the sliding window ({optimizations.span})."
            )
        return layouts

    def _sizes(self, optimizations: Optimizations, window: Window, rows: Sequence[Row]) -> tuple[int, int]:
        """The most tokens in a piece, and the most padding. No piece is larger than the largest micro-batch."""
        hidden, on_cpu = (
            optimizations.model.get_input_embeddings().weight.shape[1],
            self._trainer.args.device.type == "cpu",
        )
        budget = min(max(batch["input_ids"].numel() for batch in window.batches), optimizations.max_width)
        if on_cpu:
            budget = min(budget, max(_CPU_PIECE * torch.get_num_threads() // hidden, _FEWEST_TOKENS, *map(len, rows)))
        return budget, _PIECE_COST["cpu" if on_cpu else "other"] // hidden

    def _regrouped(self, optimizations: Optimizations, window: Window, grouping: _Grouping) -> list[Piece]:
        groups, length = grouping.groups, len(window.batches)
        pieces = []
        for number, group in enumerate(groups, 1):
            inputs, context = optimizations.builder.piece(window.batches, group.rows, grouping.layouts[group.flat])
            # The pieces are spread evenly over the drawn micro-batches, and the last piece goes with the last of those.
            index = math.ceil(number * length / len(groups)) - 1
            pieces.append(Piece(inputs, index, partial(_both, optimizations.applied, context)))
        return pieces

    def _keeps_padding(self, optimizations: Optimizations, reason: str) -> None:
        still = " It still computes logits only where there is a label." if optimizations.skips_logits else ""
        self._log_once.warn(f"unpad=True leaves the padding in, as {reason}.{still}")

    # Evaluation

    def for_loss(self, batch: Any) -> tuple[Any, Context]:
        """Unpad an evaluation batch. It stays one batch, so that all processes run the same number of passes."""
        optimizations = self._optimizations([batch])
        if optimizations is None:
            return batch, nullcontext
        try:
            rows = self._rows(optimizations, [batch])
            if max(map(len, rows)) <= optimizations.span and sum(map(len, rows)) <= optimizations.max_width:
                inputs, context = optimizations.builder.piece([batch], rows, optimizations.layout(True, rows))
                return inputs, partial(_both, optimizations.applied, context)
        except NotExact:
            pass
        return batch, optimizations.applied


def _logits_clause(optimizations: Optimizations) -> str:
    return ", and computes logits only where there is a label" if optimizations.skips_logits else ""


@contextmanager
def _both(first: Context, second: Context) -> Iterator[None]:
    with first(), second():
        yield
