"""Count what a collated batch holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers.trainer_pt_utils import find_batch_size

IGNORED = -100


class Filler(dict[str, Any]):
    """A micro-batch that counts for nothing. A process with fewer than the others runs it to keep in step."""


def count_rows(batch: Any) -> int:
    if isinstance(batch, Mapping):
        for key in ("input_ids", "labels"):  # Another column, such as a picture's patches, may have other rows.
            if torch.is_tensor(batch.get(key)) and batch[key].ndim:
                return len(batch[key])
        for value in batch.values():  # A list may have a tensor for each row, whose own length is not the rows.
            if torch.is_tensor(value) and value.ndim:
                return len(value)
        if batch and all(isinstance(value, list) for value in batch.values()):
            return len(next(iter(batch.values())))
    return int(find_batch_size(batch) or (len(batch) if isinstance(batch, list) else 1))


def has_rows(value: Any) -> bool:
    """Whether a batch's value is cut when the batch is."""
    return isinstance(value, (list, tuple)) or (isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim > 0)


def count_labels(batch: Any, shift: bool) -> torch.Tensor | int:
    """The labels that are predicted, or the rows if it has no classes as labels. A causal LM's are `shift`ed."""
    labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
    if not torch.is_tensor(labels) or labels.is_floating_point():
        return count_rows(batch)
    shifts = shift and labels.ndim > 1 and "shift_labels" not in batch
    return (labels[..., 1:] if shifts else labels).ne(IGNORED).sum()


def has_token_labels(batch: Any) -> bool:
    """Whether rows can differ in their number of labels."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return torch.is_tensor(labels) and labels.ndim > 1 and not labels.is_floating_point()
