"""Find the real tokens and labels in padded rows, and pad some of those rows anew. It all happens in main memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn.utils.rnn import pad_sequence

from looptrainer._unpad.architectures import Task, counts_rows, padding_token

IGNORED = -100
BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")

Batch = Mapping[str, Any]
# The positions that a row's tokens get when it is moved: their columns in the padded batch, or 0, 1, 2.
Positions = Literal["columns", "restart"]


class NotExact(Exception):
    """An optimization can't be shown to give the same gradient. The message says why."""


@dataclass(frozen=True)
class Row:
    """The columns `start:end` of one padded row, which are all that is computed of it.

    Attributes:
        batch, index: Its micro-batch in the window, and its row in that micro-batch.
        labels: How many terms of the model's loss it has.
        starts_on_padding: It begins with one padding token, from which its first real token is predicted.
    """

    batch: int
    index: int
    start: int
    end: int
    labels: int = 0
    starts_on_padding: bool = False

    def __len__(self) -> int:
        return self.end - self.start


def holds_only_text(batches: Sequence[Any], task: Task) -> bool:
    """Whether the batches hold tokens and their labels, and nothing that it is not known how to cut."""
    for batch in batches:
        if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= batch.keys() <= {*BY_TOKEN, "labels"}:
            return False
        if batch.keys() != batches[0].keys() or not all(map(torch.is_tensor, batch.values())):
            return False
        shape = batch["input_ids"].shape
        axes = {key: 1 if key == "labels" and task == "row" else None for key in batch}
        if len(shape) != 2 or not all(shape) or any(batch[key].shape[:n] != shape[:n] for key, n in axes.items()):
            return False
    return True


def _last(flags: torch.Tensor) -> torch.Tensor:
    """One past each row's last true column."""
    return (flags * torch.arange(1, flags.shape[1] + 1)).amax(1)


def _spans(batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Which tokens are real, and where each row's begin and end."""
    if "position_ids" in batch and "attention_mask" not in batch:
        raise NotExact("the rows are packed already")
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    real = mask.ne(0)
    end = _last(real)
    start = torch.minimum(real.shape[1] - _last(real.flip(1)), end)
    if real.sum(1).ne(end - start).any() or mask.ne(real).any():
        raise NotExact("a row's attention_mask is not one run of ones")
    return real, start, end


def real_rows(batch: Batch, with_padding_token: bool) -> list[Row]:
    """All that is not padding, and if asked the padding token before it. A row that is all padding is left out."""
    _, starts, ends = _spans(batch)
    spans = enumerate(zip(starts.tolist(), ends.tolist(), strict=True))
    return [
        Row(0, index, start - (before := with_padding_token and start > 0), end, starts_on_padding=before)
        for index, (start, end) in spans
        if start < end
    ]


def labelled_rows(batches: Sequence[Batch], task: Task, model: Any, keep_all_tokens: bool) -> list[Row]:
    """What the model's own loss depends on. Without `keep_all_tokens`, what follows the last label is left out."""
    rows = []
    for number, batch in enumerate(batches):
        ids, labels, (real, start, end) = batch["input_ids"], batch["labels"], _spans(batch)
        before = torch.zeros_like(start, dtype=torch.bool)
        if task == "row":
            marked = (~before if counts_rows(model, labels) else labels.ne(IGNORED)).reshape(len(ids), -1)
            # A decoder finds the token to classify by the padding token, and an encoder takes the first column.
            if (padding := padding_token(model)) is not None and (ids.ne(padding) & ~real).any():
                raise NotExact("the padding is not the model's pad_token_id")
        else:
            marked = labels.ne(IGNORED)
            if task == "next token":
                marked[:, 0] = False
                before = marked.gather(1, start.clamp(max=ids.shape[1] - 1)[:, None])[:, 0]
                start, end = start - before.long(), end if keep_all_tokens else _last(marked)
            if (marked & ~real).any():
                raise NotExact("padding has labels; set them to -100")
        found = zip(*(each.tolist() for each in (start, end, marked.sum(1), before)), strict=True)
        rows += [Row(number, index, *values) for index, values in enumerate(found) if values[2] or keep_all_tokens]
    if not any(row.labels for row in rows):
        raise NotExact("a window has no label")
    if not all(rows):
        raise NotExact("a row has no real token")
    return rows


def parts(batches: Sequence[Batch], rows: Sequence[Row], key: str) -> list[torch.Tensor]:
    return [batches[row.batch][key][row.index, row.start : row.end] for row in rows]


def positions_of(batches: Sequence[Batch], rows: Sequence[Row], positions: Positions) -> list[torch.Tensor]:
    """The batches' own, if they have any."""
    if "position_ids" in batches[0]:
        return parts(batches, rows, "position_ids")
    if positions == "columns":
        return [torch.arange(row.start, row.end) for row in rows]
    return [(torch.arange(len(row)) - int(row.starts_on_padding)).clamp(min=0) for row in rows]


def trimmed(
    batches: Sequence[Batch], rows: Sequence[Row], positions: Positions, task: Task | None, padding: int
) -> dict[str, torch.Tensor]:
    """The rows padded on the right, to the longest of them."""
    piece = {}
    for key in batches[0]:
        if key == "labels" and task == "row":
            piece[key] = torch.stack([batches[row.batch][key][row.index] for row in rows])
        else:
            fill = {"input_ids": padding, "labels": IGNORED}.get(key, 0)
            piece[key] = pad_sequence(parts(batches, rows, key), batch_first=True, padding_value=fill)
    if "attention_mask" not in piece:
        piece["attention_mask"] = pad_sequence([torch.ones(len(row), dtype=torch.long) for row in rows], True)
    if positions == "columns" and "position_ids" not in piece:
        piece["position_ids"] = pad_sequence(positions_of(batches, rows, positions), batch_first=True)
    return piece
