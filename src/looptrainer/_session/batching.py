"""Turn the rows or the batch given to a session into a window of micro-batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import recursively_apply

from looptrainer import compat
from looptrainer._step.oom_splitting import pieces_of, rows_in
from looptrainer._utils.batches import count_labels
from looptrainer.run import Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_FORMS = "a list of rows, as the trainer's data_collator takes them, or a collated batch (a dict of tensors)"


def window_of(trainer: LoopTrainer, rows: Any, size: int, custom_loss: bool) -> tuple[Window, int]:
    """Return the window and the number of terms in its loss. With `custom_loss`, no column is removed."""
    batches = (
        _split(rows, size) if _is_batch(rows) else _collated(trainer, _listed(rows), size, all_columns=custom_loss)
    )
    # The tensors are copied, as the caller may fill them again before the update.
    batches = [recursively_apply(lambda tensor: tensor.to(trainer.args.device, copy=True), each) for each in batches]
    counts = [int(count_labels(batch, compat.drops_first_label(trainer))) for batch in batches]
    # A micro-batch without labels would have a NaN loss.
    batches = [batch for batch, count in zip(batches, counts, strict=True) if count]
    if not batches:
        raise ValueError("These rows have no label: all are -100. Are they cut off before their answers?")
    return Window(batches) if custom_loss else compat.fetch_window(trainer, iter(batches), len(batches)), sum(counts)


def _is_batch(rows: Any) -> bool:
    return isinstance(rows, Mapping) and any(map(torch.is_tensor, rows.values()))


def _split(batch: Mapping[str, Any], size: int) -> list[Any]:
    if any(torch.is_tensor(value) and value.shape[:1] == (0,) for value in batch.values()):
        raise ValueError(f"The batch has no rows. Give {_FORMS}.")
    ids = batch.get("input_ids")
    if torch.is_tensor(ids) and ids.ndim < 2:
        raise ValueError("This is one row, not a batch: its input_ids have no axis of rows. Put it in a list.")
    return list(pieces_of(dict(batch), size)) if rows_in(batch) else [dict(batch)]


def _listed(rows: Any) -> list[Any]:
    if isinstance(rows, (Mapping, str, bytes)) or not (isinstance(rows, Iterable) or "__getitem__" in dir(rows)):
        hint = " For a slice of a datasets.Dataset, use .select()." if isinstance(rows, Mapping) else ""
        raise TypeError(f"Expected {_FORMS}, not {rows!r:.80}.{hint}")
    if not (listed := list(rows)):
        raise ValueError(f"There are no rows. Give {_FORMS}.")
    return listed


def _collated(trainer: LoopTrainer, rows: list[Any], size: int, all_columns: bool) -> list[Any]:
    collate = trainer.data_collator
    if not all_columns:
        collate = trainer._get_collator_with_removed_columns(collate, description="session")
    batches = (collate(rows[start : start + size]) for start in range(0, len(rows), size))
    return [dict(batch) if isinstance(batch, Mapping) else batch for batch in batches]
