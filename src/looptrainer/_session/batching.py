"""Turn the rows or the batch given to a session into micro-batches."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import recursively_apply
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithPadding, default_data_collator

from looptrainer._step.oom_splitting import pieces_of, rows_in
from looptrainer._unpad.architectures import padding_token
from looptrainer._utils.batches import IGNORED
from looptrainer._utils.models import core_model

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_FORMS = "a list of rows, as the trainer's data_collator takes them, or a collated batch (a dict of tensors)"


def is_batch(rows: Any) -> bool:
    return isinstance(rows, Mapping) and any(map(torch.is_tensor, rows.values()))


def listed(rows: Any) -> list[Any]:
    if isinstance(rows, (Mapping, str, bytes)) or not (isinstance(rows, Iterable) or "__getitem__" in dir(rows)):
        hint = " For a slice of a datasets.Dataset, use .select()." if isinstance(rows, Mapping) else ""
        raise TypeError(f"Expected {_FORMS}, not {rows!r:.80}.{hint}")
    return list(rows)


def batch_size(size: int, together: bool | int, rows: int) -> int:
    """The most rows that fit in `size` and keep each group whole, but at least one group."""
    if together is True:
        return max(rows, 1)
    if together and rows % together:
        raise ValueError(f"The rows go together in groups of {together}, but there are {rows}.")
    return max(size // together, 1) * together if together else size


def split(batch: Mapping[str, Any], size: int, together: bool | int) -> list[Any]:
    if any(torch.is_tensor(value) and value.shape[:1] == (0,) for value in batch.values()):
        raise ValueError(f"The batch has no rows. Give {_FORMS}.")
    ids, rows = batch.get("input_ids"), rows_in(batch)
    if torch.is_tensor(ids) and ids.ndim < 2:
        raise ValueError("This is one row, not a batch: its input_ids have no axis of rows. Put it in a list.")
    return list(pieces_of(dict(batch), batch_size(size, together, rows))) if rows else [dict(batch)]


def require_rows(count: int) -> None:
    if not count:
        raise ValueError(f"There are no rows. Give {_FORMS}.")


def collated(trainer: LoopTrainer, rows: Sequence[Any], size: int, all_columns: bool) -> list[Any]:
    """Trainer's default collators can't pad labels, so rows of tokens that need it are padded here."""
    collate: Any = trainer.data_collator
    if _needs_padding(collate, rows):
        collate = partial(padded, trainer)
    if not all_columns:
        collate = trainer._get_collator_with_removed_columns(collate, description="session")
    batches = (collate(rows[start : start + size]) for start in range(0, len(rows), size))
    return [dict(batch) if isinstance(batch, Mapping) else batch for batch in batches]


def _needs_padding(collator: Any, rows: Sequence[Any]) -> bool:
    """Rows of one length get the collator in any case, as they would in `train()`."""
    if not all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
        return False
    pads_inputs_only = type(collator) is DataCollatorWithPadding and torch.as_tensor(rows[0].get("labels", 0)).ndim > 0
    return (collator is default_data_collator or pads_inputs_only) and len({len(row["input_ids"]) for row in rows}) > 1


def padded(trainer: LoopTrainer, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each column that holds lists is padded on the right."""
    fills = {"input_ids": padding_token(core_model(trainer)) or 0, "labels": IGNORED, "shift_labels": IGNORED}
    masks = [torch.ones(len(row["input_ids"]), dtype=torch.long) for row in rows]
    batch: dict[str, Any] = {"attention_mask": pad_sequence(masks, batch_first=True)}
    for key in rows[0]:
        if any(key not in row for row in rows):
            raise ValueError(f"Some rows have the column {key!r}, and others don't. Give all the same columns.")
        if not isinstance(rows[0][key], str) and rows[0][key] is not None:
            values = [torch.as_tensor(row[key]).cpu() for row in rows]
            if any(each.is_floating_point() for each in values):
                values = [each if each.is_floating_point() else each.float() for each in values]
            batch[key] = pad_sequence(values, True, fills.get(key, 0)) if values[0].ndim else torch.stack(values)
    return {"labels" if key in ("label", "label_ids") else key: value for key, value in batch.items()}


def with_labels(batch: Any) -> Any:
    """A causal LM's batch without labels gets one for each of its tokens."""
    if not isinstance(batch, dict) or not torch.is_tensor(batch.get("input_ids")) or any("label" in x for x in batch):
        return batch
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    if not torch.is_tensor(mask) or mask.shape != ids.shape:
        return {**batch, "labels": ids}
    # A row's first token is predicted by nothing, also if padding comes before it.
    return {**batch, "labels": ids.masked_fill(mask.eq(0) | mask.cumsum(1).eq(1), IGNORED)}


def with_positions(trainer: LoopTrainer, batch: Any) -> Any:
    """A model with learned positions, such as GPT-2, would count the padding on a row's left."""
    mask = batch.get("attention_mask") if isinstance(batch, dict) and "position_ids" not in batch else None
    if not torch.is_tensor(mask) or mask.ndim != 2 or mask[:, 0].all():
        return batch
    model = core_model(trainer)
    length = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    tables = (x for x in model.modules() if isinstance(x, torch.nn.Embedding) and x is not model.get_input_embeddings())
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    if not (takes_positions and any(each.num_embeddings == length for each in tables)):
        return batch
    return {**batch, "position_ids": (mask.long().cumsum(1) - 1).clamp(min=0)}


def on_device(batch: Any, device: torch.device) -> Any:
    """The tensors are copied, as the caller may fill them again before the update."""
    return recursively_apply(lambda tensor: tensor.detach().to(device, copy=True), batch)
