"""Divide rows into groups, each of which becomes one forward pass."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from looptrainer._unpad.rows import Row

# Tokens times the hidden size, of the padding that costs as much as one more pass.
_PASS_COST = {"cpu": 2**16, "other": 2**21}
# A row keeps its own copy of a shared prefix's keys and values, which is this share of what a token takes in memory.
_KEYS_AND_VALUES = 1 / 8
# A pass ends with one hidden state for each padded position. This many take far less than a computed token does.
_PADDED_PER_TOKEN = 4


@dataclass(frozen=True)
class Group:
    """The rows of one forward pass. They are laid out as a prefix tree if `flat`, and otherwise padded.

    Attributes:
        tokens: Those that the pass computes.
    """

    rows: tuple[Row, ...]
    flat: bool
    tokens: int


def _fits_padded(rows: Sequence[Row], budget: int) -> bool:
    return len(rows) * max(map(len, rows), default=0) <= _PADDED_PER_TOKEN * budget


def _subtrees(ordered: Iterable[tuple[Row, int]], budget: int) -> list[tuple[Group, float]]:
    """Neighbours that share a prefix stay together while they fit. Each group is with its memory, in tokens."""
    found: list[tuple[Group, float]] = []
    for row, common in ordered:
        more = len(row) - common + common * _KEYS_AND_VALUES
        if common and found[-1][1] + more <= budget and _fits_padded([*found[-1][0].rows, row], budget):
            group, memory = found[-1]
            found[-1] = Group((*group.rows, row), True, group.tokens + len(row) - common), memory + more
        else:
            found.append((Group((row,), True, len(row)), len(row)))
    return found


def packed(ordered: Iterable[tuple[Row, int]], budget: int, preferred: int) -> list[Group]:
    """Few flat groups of similar size, from rows in tree order, each with the tokens that it shares with the last.

    A group stays within `preferred` tokens, or within `budget` if that keeps a prefix from being computed again.
    """
    subtrees = sorted(_subtrees(ordered, budget), key=lambda each: each[1], reverse=True)
    large, small = [each for each, size in subtrees if size > preferred], [x for x in subtrees if x[1] <= preferred]
    for count in itertools.count(int(-(-sum(size for _, size in small) // preferred))):
        bins: list[list[Group]] = [[] for _ in range(count)]
        sizes = [(0.0, index) for index in range(count)]
        for group, size in small:
            filled, emptiest = sizes[0]
            bins[emptiest].append(group)
            heapq.heapreplace(sizes, (filled + size, emptiest))
        rows = ([row for group in groups for row in group.rows] for groups in bins)
        if all(size <= preferred for size, _ in sizes) and all(_fits_padded(each, budget) for each in rows):
            break
    return large + [
        Group(tuple(row for each in groups for row in each.rows), True, sum(each.tokens for each in groups))
        for groups in filter(None, bins)
    ]


def by_length(rows: Sequence[Row], budget: int, hidden_size: int, device: torch.device) -> list[Group]:
    """Groups of similar rows, each with at most `budget` tokens once padded, and no more padding than a pass costs."""
    slack = _PASS_COST["cpu" if device.type == "cpu" else "other"] // hidden_size
    groups: list[list[Row]] = []
    width = padding = 0
    for row in sorted(rows, key=len, reverse=True):
        padding += width - len(row)
        if not groups or padding > slack or width * (len(groups[-1]) + 1) > budget:
            groups.append([])
            width, padding = len(row), 0
        groups[-1].append(row)
    return [Group(tuple(group), False, len(group) * len(group[0])) for group in groups]


def divided(groups: Sequence[Group], count: int) -> list[Group]:
    """The same rows in `count` groups, which must be no fewer than the groups and no more than the rows."""
    groups = list(groups)
    while len(groups) < count:
        index = max(range(len(groups)), key=lambda each: len(groups[each].rows))
        group, half = groups[index], len(groups[index].rows) // 2
        groups[index : index + 1] = replace(group, rows=group.rows[:half]), replace(group, rows=group.rows[half:])
    return groups
