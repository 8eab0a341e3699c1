"""The same rows as one batch and as two micro-batches, neither larger than a batch of the run's."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from looptrainer._diagnosis.report import NotChecked
from looptrainer._diagnosis.sample import Drawn, Sample, size_of
from looptrainer._step.oom_splitting import rows_in
from looptrainer._utils.batches import count_labels, count_rows
from looptrainer._utils.modules import leaves
from looptrainer._utils.tensors import checksums


class Division(NamedTuple):
    """`whole` has the rows of both `pieces`, of which there are `rows`."""

    whole: Any
    pieces: list[Any]
    rows: int


def _sliced(batch: Any, index: Any) -> Any:
    piece = copy.copy(batch)
    piece.update(
        {key: value[index] for key, value in batch.items() if isinstance(value, (list, tuple)) or size_of(value) > 1}
    )
    return piece


def _is_labelled(batch: Any) -> bool:
    return bool(count_labels(batch, shift=True))


def _two_single_rows(sample: Sample, has_spare_memory: bool) -> Drawn:
    """For a batch size of one: the two shortest, cut off if they would take more memory than the longest."""
    singles = sorted(
        (each for each in sample.drawn if each.rows and _is_labelled(each.batch)), key=lambda x: size_of(x.batch)
    )
    rows = [row for each in singles[:2] for row in each.rows or ()]
    if len(rows) < 2:
        raise NotChecked("No batch has two rows with labels, and none could be made.")
    try:
        batch = sample.collated(rows)
    except (RuntimeError, ValueError) as error:
        raise NotChecked(f"The collator can't put two rows in one batch ({error!s:.100}).") from error
    if has_spare_memory or size_of(batch) <= size_of(singles[-1].batch):
        return Drawn(batch, rows)
    shapes = {getattr(each, "shape", ()) for each in leaves(batch)}
    if isinstance(batch, Mapping) and "input_ids" in batch and len(shapes) == 1 and len(batch["input_ids"]) == 2:
        return Drawn(_sliced(batch, (slice(None), slice(singles[-1].batch["input_ids"].shape[1] // 2))), rows)
    raise NotChecked("Two rows in one batch would take more memory than a step. Check with a batch size of 2.")


def _divided(sample: Sample, drawn: Drawn) -> Division | None:
    """The pieces are unequal, or giving them equal weights would pass."""
    count = len(drawn.rows) if drawn.rows else rows_in(drawn.batch)
    parts = slice(max(count // 3, 1)), slice(max(count // 3, 1), None)
    if count < 2:
        return None
    if rows_in(drawn.batch) == count:
        pieces = [_sliced(drawn.batch, part) for part in parts]
    else:  # A collator may put several rows in for each, as DPO's does, or all into one.
        assert drawn.rows is not None
        first, again = (dict(enumerate(leaves(each))) for each in (drawn.batch, sample.collated(drawn.rows)))
        if checksums(first) != checksums(again):  # type: ignore[arg-type]
            raise NotChecked("The collator is random and its batches can't be cut by rows.")
        pieces = [sample.collated(drawn.rows[part]) for part in parts]
    return Division(drawn.batch, pieces, count) if all(map(_is_labelled, pieces)) else None


def divide(sample: Sample, device: torch.device) -> Division:
    """Pieces with different numbers of labels in a row are preferred: they tell a mean over rows from others."""
    drawn = sample.drawn
    if all(each.rows and len(each.rows) == 1 for each in drawn):
        drawn = [_two_single_rows(sample, has_spare_memory=device.type == "cpu")]
    found = [division for each in drawn[:8] if (division := _divided(sample, each))]
    if not found:
        raise NotChecked("No batch could be cut into two that both have labels.")

    def unevenness(division: Division) -> float:
        first, second = (int(count_labels(each, shift=True)) / count_rows(each) for each in division.pieces)
        return max(first / second, second / first)

    return max(found, key=unevenness)


def with_other_inputs(division: Division, first: bool, second: bool) -> Any:
    """The whole batch, with other inputs in the rows of either piece. Masks and labels stay, and so do all counts."""
    batch, cut = copy.copy(division.whole), count_rows(division.pieces[0])
    chosen = torch.tensor([first] * cut + [second] * (division.rows - cut))
    for key, value in division.whole.items():
        is_input = not any(word in key for word in ("label", "mask", "position", "type", "weight"))
        if is_input and torch.is_tensor(value) and value.ndim > 1 and value.any():
            mask = batch.get(key.replace("input_ids", "attention_mask")) if "input_ids" in key else None
            real = value.ne(0) if mask is None else mask.ne(0)
            other = value / 2 if value.is_floating_point() else torch.where(real, value[real].median(), value)
            batch[key] = torch.where(chosen.to(value.device).view(-1, *[1] * (value.ndim - 1)), other, value)
    return batch
