"""Find the real tokens and labels in a window's padded rows, and build new batches from only those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import torch
from torch.nn.utils.rnn import pad_sequence

from looptrainer._unpad.architectures import Task, counts_rows, padding_token

IGNORED = -100
_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")

Batch = Mapping[str, Any]
# The positions that a new batch gives its tokens: their columns in the padded batch, or 0, 1, 2 in each example.
Positions = Literal["columns", "restart"]


class NotExact(Exception):
    """An optimization can't be shown to give the same gradient. The message says why."""


@dataclass(frozen=True)
class Row:
    """The columns `start:end` of one padded row, which are all that its loss depends on.

    Attributes:
        batch, index: Its micro-batch in the window, and its row in that micro-batch.
        labels: How many terms of the loss it has.
        starts_on_padding: It begins with one padding token, from which its first label is predicted.
    """

    batch: int
    index: int
    start: int
    end: int
    labels: int = 0
    starts_on_padding: bool = False

    def __len__(self) -> int:
        return self.end - self.start


def check_batch_format(batches: Sequence[Any], task: Task) -> None:
    """Raises unless the batches hold text and its labels, and nothing else."""
    for batch in batches:
        if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= batch.keys():
            raise NotExact("a batch has no input_ids or no labels")
        if unknown := sorted((batch.keys() - {*_BY_TOKEN, "labels"}) | (batch.keys() ^ batches[0].keys())):
            raise NotExact(f"it is not known how to cut a batch's {unknown[0]!r}")
        shape = batch["input_ids"].shape if torch.is_tensor(batch["input_ids"]) else ()
        for key, value in batch.items():
            axes = 1 if key == "labels" and task == "row" else None
            if len(shape) != 2 or not all(shape) or not torch.is_tensor(value) or value.shape[:axes] != shape[:axes]:
                raise NotExact(f"a batch's {key!r} is not a tensor with an entry for each {'row' if axes else 'token'}")


def _last(flags: torch.Tensor) -> torch.Tensor:
    """One past each row's last true column."""
    return (flags * torch.arange(1, flags.shape[1] + 1, device=flags.device)).amax(1)


def _measure(batch: Batch, task: Task, model: Any, keep_all_tokens: bool) -> torch.Tensor:
    """For each row: its `start`, `end`, `labels` and `starts_on_padding`, then a flag for each of `_ROW_ERRORS`."""
    ids, labels = batch["input_ids"], batch["labels"]
    mask = batch.get("attention_mask", torch.ones_like(ids))
    real = mask.ne(0)
    start, end = ids.shape[1] - _last(real.flip(1)), _last(real)
    bad_mask = real.sum(1).ne(end - start) | mask.ne(real).any(1)
    starts_on_padding = labelled_padding = wrong_pad_token = torch.zeros_like(bad_mask)
    if task == "row":
        marked = (torch.ones_like(bad_mask) if counts_rows(model, labels) else labels.ne(IGNORED)).reshape(len(ids), -1)
        if (padding := padding_token(model)) is not None:  # A decoder finds the token to classify by the padding token.
            wrong_pad_token = (ids.ne(padding) & ~real).any(1)
    else:
        marked = labels.ne(IGNORED)
        if task == "next token":
            marked[:, 0] = False
            starts_on_padding = marked.gather(1, start.clamp(max=ids.shape[1] - 1)[:, None])[:, 0]
            start = start - starts_on_padding.long()
            if not keep_all_tokens:
                end = _last(marked)
        labelled_padding = (marked & ~real).any(1)
    flags = starts_on_padding, bad_mask, labelled_padding, wrong_pad_token
    return torch.stack([start, end, marked.sum(1), *(flag.long() for flag in flags)], 1)


_ROW_ERRORS = (
    "a row's attention_mask is not one run of ones",
    "padding has labels; set them to -100",
    "the padding is not the model's pad_token_id",
)


def find_rows(batches: Sequence[Batch], task: Task, model: Any, keep_all_tokens: bool) -> list[Row]:
    """Locate each row's tokens, with one read from the device.

    Unless `keep_all_tokens` is set, tokens that no label depends on are left out as well as the padding.
    """
    if "position_ids" in batches[0] and "attention_mask" not in batches[0]:
        raise NotExact("the rows are packed already")
    measures = iter(torch.cat([_measure(batch, task, model, keep_all_tokens) for batch in batches]).tolist())
    rows = []
    for number, batch in enumerate(batches):
        for index in range(len(batch["input_ids"])):
            start, end, labels, starts_on_padding, *errors = next(measures)
            if any(errors):
                raise NotExact(_ROW_ERRORS[errors.index(1)])
            if labels or keep_all_tokens:
                rows.append(Row(number, index, start, end, labels, bool(starts_on_padding)))
    if not any(row.labels for row in rows):
        raise NotExact("a window has no label")
    return rows


def _parts(batches: Sequence[Batch], rows: Sequence[Row], key: str) -> list[torch.Tensor]:
    return [batches[row.batch][key][row.index, row.start : row.end] for row in rows]


def _positions(rows: Sequence[Row], positions: Positions) -> list[torch.Tensor]:
    if positions == "columns":
        return [torch.arange(row.start, row.end) for row in rows]
    return [(torch.arange(len(row)) - int(row.starts_on_padding)).clamp(min=0) for row in rows]


def flat(batches: Sequence[Batch], rows: Sequence[Row], positions: Positions) -> dict[str, Any]:
    """One row with the examples end to end."""
    piece = {key: torch.cat(_parts(batches, rows, key))[None] for key in batches[0] if key != "attention_mask"}
    if "position_ids" not in piece:
        piece["position_ids"] = torch.cat(_positions(rows, positions))[None].to(piece["input_ids"].device)
    # Otherwise an example's first label would be predicted from the example before it.
    piece["labels"][0, [0, *accumulate(map(len, rows[:-1]))]] = IGNORED
    return piece


def trimmed(
    batches: Sequence[Batch], rows: Sequence[Row], positions: Positions, task: Task, padding: int
) -> dict[str, Any]:
    """The rows padded on the right, to the longest of them."""
    piece: dict[str, Any] = {}
    for key in batches[0]:
        if key == "labels" and task == "row":
            piece[key] = torch.stack([batches[row.batch][key][row.index] for row in rows])
        else:
            fill = {"input_ids": padding, "labels": IGNORED}.get(key, 0)
            piece[key] = pad_sequence(_parts(batches, rows, key), batch_first=True, padding_value=fill)
    device = piece["input_ids"].device
    if "attention_mask" not in piece:
        piece["attention_mask"] = pad_sequence([torch.ones(len(row)) for row in rows], True).to(device, torch.long)
    if positions == "columns" and "position_ids" not in piece:
        piece["position_ids"] = pad_sequence(_positions(rows, positions), batch_first=True).to(device)
    return piece
