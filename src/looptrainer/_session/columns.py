"""Make micro-batches for a loss of log-probabilities: tokens, labels, and a number for each label in each column."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._session import batching
from looptrainer._utils.batches import IGNORED, has_rows
from looptrainer._utils.errors import nearest

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

# In a micro-batch, the names of a loss's own columns begin with this. The other columns are the model's inputs.
PREFIX = "loss:"
_TEXT = "input_ids", "attention_mask", "labels"


def predicted(labels: torch.Tensor) -> torch.Tensor:
    """Which labels of one row or of a batch count. The first token is predicted by nothing."""
    found = labels.ne(IGNORED)
    found[..., :1] = False
    return found


def rows_of(given: Any, wanted: Collection[str] = ()) -> list[Any]:
    """A collated batch is taken apart, and loses its padding. A `wanted` column's single number goes to every row."""
    if not batching.is_batch(given):
        return batching.listed(given)
    rows = [
        {key: value[0] if has_rows(value) else value for key, value in each.items() if has_rows(value) or key in wanted}
        for each in batching.split(given, 1, False)
    ]
    if len(rows) != len(given.get("input_ids", rows)):
        raise ValueError("This batch can't be cut into rows. Give a list of rows.")
    for row in (each for each in rows if "attention_mask" in each):
        real = torch.as_tensor(row["attention_mask"]).cpu().bool().numpy()  # It can index tensors and arrays alike.
        row.update({key: value[real] for key, value in row.items() if getattr(value, "shape", None) == real.shape})
    return rows


def _checked(number: int, row: Any, vocabulary: int) -> dict[str, Any]:
    if not isinstance(row, Mapping) or "input_ids" not in row:
        raise ValueError(
            f"Row {number} must be a dict with input_ids, not {row!r:.60}. Tokenize texts; for a Sample, use its row()."
        )
    try:
        ids, labels = (torch.as_tensor(row.get(key, row["input_ids"])).cpu() for key in ("input_ids", "labels"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The input_ids and labels of row {number} must be lists of token ids ({error}).") from None
    if ids.ndim != 1 or not len(ids) or labels.shape != ids.shape or ids.is_floating_point():
        raise ValueError(f"Row {number} needs a list of input_ids, and as many labels: -100, or the token itself.")
    if outside := [x for x in (*ids.tolist(), *labels[labels != IGNORED].tolist()) if not 0 <= x < vocabulary]:
        raise ValueError(f"Row {number} has the token {outside[0]}, but the model's are 0 to {vocabulary - 1}.")
    trained = labels[:-1].ne(IGNORED)
    if trained.sum() > 2 and labels[:-1].eq(ids[1:])[trained].all() and labels[:-1].ne(ids[:-1])[trained].any():
        raise ValueError(f"The labels of row {number} are shifted already. Give each token itself as its label.")
    if "labels" not in row and "attention_mask" in row:
        labels = labels.masked_fill(torch.as_tensor(row["attention_mask"]).cpu() == 0, IGNORED)
    return {**row, "input_ids": ids.long(), "labels": labels.long()}


def _per_label(number: int, row: Mapping[str, Any], name: str, default: float | None, sums_rows: bool) -> torch.Tensor:
    counted = predicted(row["labels"])
    if row.get(name) is None and default is None:
        known = [key for key in row if key not in (*_TEXT, name)]
        raise ValueError(f"This loss needs the column {name!r}, and row {number} has none.{nearest(name, known)}")
    values = torch.as_tensor(default if row.get(name) is None else row[name]).detach().cpu().float()
    if values.shape == counted.shape:
        values = values[counted]
    elif values.numel() == 1 and name.endswith("logprobs") and counted.sum() > 1:
        if not sums_rows:
            raise ValueError(
                f"The {name} of row {number} is one number, but this loss needs one for each of its "
                f"{int(counted.sum())} labelled tokens. Take them from forward(rows).logprobs."
            )
        values = values.reshape(()) / counted.sum()  # It is the row's sum, which is how TRL stores it.
    elif values.numel() == 1:
        values = values.reshape(())
    elif values.shape != (int(counted.sum()),):
        raise ValueError(
            f"The {name} of row {number} has the shape {tuple(values.shape)}. Give one number, one for each of its "
            f"{int(counted.sum())} labelled tokens, or one for each of its {len(counted)} tokens."
        )
    if not values.isfinite().all():
        raise ValueError(f"The {name} of row {number} holds NaN or inf. Was it divided by a deviation of zero?")
    return values.expand(int(counted.sum()))


def micro_batches(
    trainer: LoopTrainer,
    rows: Sequence[Any],
    size: int,
    columns: Mapping[str, float | None],
    needs_labels: bool,
    sums_rows: bool,
) -> list[Any]:
    """`columns` has each column's default, or `None` if a row must have it. DPO `sums_rows`."""
    embedding = trainer.model.get_input_embeddings()
    vocabulary = getattr(embedding, "num_embeddings", None) or trainer.model.config.get_text_config().vocab_size
    rows = [_checked(number, row, vocabulary) for number, row in enumerate(rows)]
    counts = [int(predicted(row["labels"]).sum()) for row in rows]
    if needs_labels and 0 in counts:
        raise ValueError(f"Row {counts.index(0)} has no label, and this loss compares rows. Leave it out.")
    values = {
        name: [_per_label(*each, name, default, sums_rows) for each in enumerate(rows)]
        for name, default in columns.items()
    }
    batches = []
    for start in range(0, len(rows), size):
        part = slice(start, start + size)
        batch = _model_inputs(trainer, rows[part])
        counted = predicted(batch["labels"])
        if counted.sum(1).tolist() != counts[part]:
            raise ValueError("The trainer's collator changes the rows' labels. Use one that only pads them.")
        for name, by_row in values.items():
            batch[PREFIX + name] = torch.zeros(counted.shape).masked_scatter_(counted, torch.cat(by_row[part]))
        batches.append(batch)
    return batches


def _model_inputs(trainer: LoopTrainer, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Text is padded here. Only the trainer's collator knows what to do with other inputs, such as pictures."""
    trainer._set_signature_columns_if_needed()
    taken = {*(trainer._signature_columns or ()), "pixel_values", "images"}
    inputs = [{key: value for key, value in row.items() if key in taken or key in _TEXT} for row in rows]
    if all(row.keys() <= {*_TEXT, "position_ids", "token_type_ids"} for row in inputs):
        return batching.padded(trainer, inputs)
    as_lists = [{**row, **{key: torch.as_tensor(row[key]).tolist() for key in _TEXT if key in row}} for row in inputs]
    return dict(trainer.data_collator(as_lists))
