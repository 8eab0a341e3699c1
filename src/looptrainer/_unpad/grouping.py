"""Divide a window's rows into groups, each of which becomes one forward pass."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from looptrainer._unpad.rows import Row


@dataclass(frozen=True)
class Group:
    """The rows of one forward pass. They are concatenated if `flat`, and otherwise padded."""

    rows: tuple[Row, ...]
    flat: bool


def packed(rows: Sequence[Row], budget: int) -> list[Group]:
    """Pack rows into few flat groups of similar size, each within `budget` tokens. Every row must fit alone."""
    for count in itertools.count(-(-sum(map(len, rows)) // budget)):
        groups: list[list[Row]] = [[] for _ in range(count)]
        sizes = [(0, index) for index in range(count)]
        for row in sorted(rows, key=len, reverse=True):
            size, emptiest = sizes[0]
            groups[emptiest].append(row)
            heapq.heapreplace(sizes, (size + len(row), emptiest))
        if all(size <= budget for size, _ in sizes):
            break
    return [Group(tuple(group), flat=True) for group in groups if group]


def by_length(rows: Sequence[Row], budget: int, slack: int) -> list[Group]:
    """Groups of similar rows, each with at most `budget` tokens once padded, of which at most `slack` are padding."""
    groups: list[list[Row]] = []
    width = padding = 0
    for row in sorted(rows, key=len, reverse=True):
        padding += width - len(row)
        if not groups or padding > slack or width * (len(groups[-1]) + 1) > budget:
            groups.append([])
            width, padding = len(row), 0
        groups[-1].append(row)
    return [Group(tuple(group), flat=False) for group in groups]


def divided(groups: Sequence[Group], count: int) -> list[Group]:
    """The same rows in `count` groups, which must be no fewer than the groups and no more than the rows."""
    groups = list(groups)
    while len(groups) < count:
        index = max(range(len(groups)), key=lambda each: len(groups[each].rows))
        group, half = groups[index], len(groups[index].rows) // 2
        groups[index : index + 1] = replace(group, rows=group.rows[:half]), replace(group, rows=group.rows[half:])
    return groups
