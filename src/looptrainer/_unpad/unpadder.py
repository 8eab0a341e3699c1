"""Run a window in pieces without its padding, for the same gradient."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._step.micro_batches import Context, Piece, as_drawn
from looptrainer._unpad.architectures import goes_by_position
from looptrainer._unpad.grouping import Group, by_length, divided, packed
from looptrainer._unpad.layouts import Layout
from looptrainer._unpad.rows import Batch, Inexact, Row, check_form, survey
from looptrainer._unpad.shortcuts import Shortcuts, trainer_obstacle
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
    """`weights` has, for each micro-batch, the weight of one of its labels; `None` if the loss weighs them."""

    groups: list[Group]
    layouts: dict[bool, Layout]
    weights: list[float] | None


class Unpadder:
    """Takes, for each window, the shortest way that is exact, and says once which that is.

    Attributes:
        by_label: Every label weighs the same, even where the loop would weigh micro-batches equally.
    """

    def __init__(self, trainer: LoopTrainer, log_once: OnceLogger) -> None:
        self._trainer, self._log_once, self._ranks = trainer, log_once, Collectives(trainer.accelerator)
        self.by_label = False
        self._obstacle: str | None = None
        self._made: list[tuple[Fingerprint, list[Group], list[Piece]]] = []

    def check_trainer(self) -> None:
        """Before each window and each evaluation, as a loss may be assigned to the trainer at any time."""
        self._obstacle = trainer_obstacle(self._trainer)

    def forget(self) -> None:
        """At the end of a step."""
        self._made = []

    @cached_property
    def _found(self) -> Shortcuts | str:
        try:
            return Shortcuts(self._trainer)
        except Inexact as fault:
            return str(fault)

    def _shortcuts(self, batches: Sequence[Any]) -> Shortcuts | None:
        try:
            found = self._obstacle or self._found
            if isinstance(found, str):
                raise Inexact(found)
            check_form(batches, found.task)
        except Inexact as fault:
            self._log_once.warn(f"unpad=True takes the plain path, as {fault}.")
            return None
        return found

    # Training

    def pieces(self, window: Window, adds_up: Callable[[Window], bool]) -> Sequence[Piece]:
        """Every process must call it, and gets as many pieces as the others.

        `adds_up` tells whether the losses of a window's batches are divided by its label count.
        """
        shortcuts, grouping, length = self._shortcuts(window.batches), None, len(window.batches)
        if shortcuts is not None:
            try:
                grouping = self._grouping(shortcuts, window, adds_up)
            except Inexact as fault:
                self._keeps_padding(shortcuts, str(fault))
        own = (len(grouping.groups), sum(len(g.rows) for g in grouping.groups)) if grouping else (length, length)
        fewest, most = zip(*self._ranks.gather(own), strict=True)
        if shortcuts is None or grouping is None or max(fewest) > min(most):
            return self.with_padding(as_drawn(window))
        groups = divided(grouping.groups, max(fewest))
        # A replay knows a micro-batch by its identity.
        for fingerprint, earlier, pieces in self._made:
            if earlier == groups and fingerprint.matches(window.batches):
                return pieces
        pieces = self._regrouped(shortcuts, window, replace(grouping, groups=groups))
        self._made.append((Fingerprint(window.batches), groups, pieces))
        return pieces

    def with_padding(self, pieces: Sequence[Piece]) -> Sequence[Piece]:
        """The same pieces, with logits only where there is a label."""
        shortcuts = self._shortcuts([piece.batch for piece in pieces])
        return pieces if shortcuts is None else [replace(piece, context=shortcuts.sparing) for piece in pieces]

    def _rows(self, shortcuts: Shortcuts, batches: Sequence[Batch]) -> list[Row]:
        widest = max(batch["input_ids"].shape[1] for batch in batches)
        if widest > shortcuts.steady or ("position_ids" in batches[0] and goes_by_position(shortcuts.model)):
            raise Inexact(f"the model's attention changes with a batch's width beyond {shortcuts.steady} tokens")
        return survey(batches, shortcuts.task, shortcuts.model, whole=shortcuts.is_sft)

    def _grouping(self, shortcuts: Shortcuts, window: Window, adds_up: Callable[[Window], bool]) -> _Grouping | None:
        rows = self._rows(shortcuts, window.batches)
        if sum(map(len, rows)) == sum(batch["input_ids"].numel() for batch in window.batches):
            self._log_once.info(f"unpad=True runs windows that have no padding as they are{_logits(shortcuts)}.")
            return None
        layouts = self._layouts(shortcuts, rows)
        weights = None if self._loss_adds_up(shortcuts, window, rows, adds_up) else self._weights(window, rows)
        # A piece's loss is one mean, so its labels must weigh the same.
        pools: dict[tuple[float, bool], list[Row]] = defaultdict(list)
        for row in rows:
            if weights is None or row.labels:
                pools[weights[row.batch] if weights else 1, True in layouts and len(row) <= shortcuts.span].append(row)
        budget, slack = self._sizes(shortcuts, window, rows)
        groups = [
            group
            for (_, flat), pool in pools.items()
            for group in (packed(pool, budget) if flat else by_length(pool, budget, slack))
        ]
        return _Grouping(groups, layouts, weights)

    def _layouts(self, shortcuts: Shortcuts, rows: Sequence[Row]) -> dict[bool, Layout]:
        """By whether they are flat."""
        layouts, logits = {}, _logits(shortcuts)
        try:
            layouts[True] = shortcuts.layout(True, rows)
        except Inexact as fault:
            layouts[False] = shortcuts.layout(False, rows)
            self._log_once.warn(f"unpad=True sorts and trims rows{logits}. It can't lay them end to end, as {fault}.")
            return layouts
        self._log_once.info(f"unpad=True lays rows end to end{logits}, as trials on the model showed that to be exact.")
        if any(len(row) > shortcuts.span for row in rows):
            layouts[False] = shortcuts.layout(False, rows)
            self._log_once.info(f"unpad=True sorts and trims rows longer than the sliding window ({shortcuts.span}).")
        return layouts

    def _loss_adds_up(
        self, shortcuts: Shortcuts, window: Window, rows: Sequence[Row], adds_up: Callable[[Window], bool]
    ) -> bool:
        if window.num_items is None or shortcuts.fuses_head:
            return window.num_items is not None
        if shortcuts.head is not None:
            return shortcuts.head.uses_count
        # The model may be run to find out, so it is given little.
        shortest = min((row for row in rows if row.labels), key=len)
        sample, _ = shortcuts.builder.piece(window.batches, [shortest], Layout(False, "restart"))
        return adds_up(Window([sample, sample], window.num_items))

    def _weights(self, window: Window, rows: Sequence[Row]) -> list[float]:
        if self.by_label:
            return [1 / sum(row.labels for row in rows)] * len(window.batches)
        counts: Counter[int] = Counter()
        for row in rows:
            counts[row.batch] += row.labels
        if not all(counts[index] for index in range(len(window.batches))):
            raise Inexact("a micro-batch has no label")
        return [1 / (counts[index] * len(window.batches)) for index in range(len(window.batches))]

    def _sizes(self, shortcuts: Shortcuts, window: Window, rows: Sequence[Row]) -> tuple[int, int]:
        """The most tokens in a piece, and the most padding. No piece is larger than the largest micro-batch."""
        hidden, on_cpu = shortcuts.model.get_input_embeddings().weight.shape[1], self._trainer.args.device.type == "cpu"
        budget = min(max(batch["input_ids"].numel() for batch in window.batches), shortcuts.steady)
        if on_cpu:
            budget = min(budget, max(_CPU_PIECE * torch.get_num_threads() // hidden, _FEWEST_TOKENS, *map(len, rows)))
        return budget, _PIECE_COST["cpu" if on_cpu else "other"] // hidden

    def _regrouped(self, shortcuts: Shortcuts, window: Window, grouping: _Grouping) -> list[Piece]:
        groups, weights, length = grouping.groups, grouping.weights, len(window.batches)
        pieces = []
        for number, group in enumerate(groups, 1):
            inputs, context = shortcuts.builder.piece(window.batches, group.rows, grouping.layouts[group.flat])
            # The loop gives pieces whose losses are means 1 / len(groups) each.
            factor = sum(weights[row.batch] * row.labels for row in group.rows) * len(groups) if weights else 1
            # The pieces are spread evenly over the drawn micro-batches, and the last piece goes with the last of those.
            index = math.ceil(number * length / len(groups)) - 1
            pieces.append(Piece(inputs, index, factor, partial(_both, shortcuts.sparing, context), regrouped=True))
        return pieces

    def _keeps_padding(self, shortcuts: Shortcuts, reason: str) -> None:
        still = " It still computes logits only where there is a label." if shortcuts.spares_logits else ""
        self._log_once.warn(f"unpad=True leaves the padding in, as {reason}.{still}")

    # Evaluation

    def for_loss(self, batch: Any) -> tuple[Any, Context]:
        """One batch with the same mean loss. It stays one, so all processes run as many."""
        shortcuts = self._shortcuts([batch])
        if shortcuts is None:
            return batch, nullcontext
        try:
            rows = self._rows(shortcuts, [batch])
            if max(map(len, rows)) <= shortcuts.span and sum(map(len, rows)) <= shortcuts.steady:
                inputs, around = shortcuts.builder.piece([batch], rows, shortcuts.layout(True, rows))
                return inputs, partial(_both, shortcuts.sparing, around)
        except Inexact:
            pass
        return batch, shortcuts.sparing


def _logits(shortcuts: Shortcuts) -> str:
    return ", and computes logits only where there is a label" if shortcuts.spares_logits else ""


@contextmanager
def _both(first: Context, second: Context) -> Iterator[None]:
    with first(), second():
        yield
