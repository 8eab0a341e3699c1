"""Choose the examples that are held out for evaluation."""

from __future__ import annotations

import random

import numpy as np

from looptrainer.finetune._data.store import ExampleStore

FEWEST_ROWS = 32
_SHARE, _USUAL_LEAST, _MOST = 0.05, 16, 128
# A small set gives up no more than an eighth of its rows, or a quarter with their duplicates.
_SMALL_SHARE, _SHARE_WITH_DUPLICATES = 1 / 8, 1 / 4


def hold_out(whole: ExampleStore, seed: int) -> tuple[ExampleStore, ExampleStore]:
    """The training and the evaluation examples. A held-out example's duplicates are in neither."""
    _, first, group_of, sizes = np.unique(
        whole.index["group"], return_index=True, return_inverse=True, return_counts=True
    )
    groups = np.argsort(first)
    count = min(max(round(_SHARE * len(groups)), min(_USUAL_LEAST, int(_SMALL_SHARE * len(groups)))), _MOST)
    chosen, room = [], _SHARE_WITH_DUPLICATES * len(whole)
    for group in groups[random.Random(seed).sample(range(len(groups)), count)]:
        if sizes[group] <= room:
            chosen.append(group)
            room -= sizes[group]
    is_held = np.isin(group_of, chosen)
    # The examples of one chat share its group, and are all evaluated. Of copies, only the first is.
    is_evaluated = np.zeros(len(whole), bool)
    is_evaluated[np.unique(whole.index["hash"], return_index=True)[1]] = True
    return whole.select(~is_held), whole.select(is_held & is_evaluated)


def hold_out_as_format_1(whole: ExampleStore, seed: int) -> tuple[ExampleStore, ExampleStore]:
    """A run whose `finetune.json` began in format 1 must go on with these rows."""
    count = min(max(round(_SHARE * len(whole)), _USUAL_LEAST), _MOST)
    is_held = np.isin(np.arange(len(whole)), random.Random(seed).sample(range(len(whole)), count))
    return whole.select(~is_held), whole.select(is_held)
