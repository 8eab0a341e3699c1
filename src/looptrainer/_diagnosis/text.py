"""Show a batch's rows as text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch

from looptrainer._utils.batches import IGNORED

_LONGEST_SPAN, _MOST_SPANS, _FIRST_TOKENS, _FIRST_CHARACTERS = 240, 8, 48, 100


def decoded(tokenizer: Any, ids: Sequence[int]) -> str:
    """On one line. Without a tokenizer it is the ids."""
    if not hasattr(tokenizer, "decode"):
        return "".join(f" {each}" for each in ids)
    return repr(tokenizer.decode([each for each in ids if each >= 0], clean_up_tokenization_spaces=False))[1:-1]


def real_tokens(batch: Any, row: int) -> list[int]:
    ids, mask = batch["input_ids"][row], batch.get("attention_mask")
    found: list[int] = (
        ids[mask[row].ne(0)] if torch.is_tensor(mask) and mask[row].shape == ids.shape else ids
    ).tolist()
    return found


def has_tokens(batch: Any) -> bool:
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return torch.is_tensor(ids) and ids.ndim == 2


def start_of(tokenizer: Any, batch: Any, row: int) -> str | None:
    return (
        decoded(tokenizer, real_tokens(batch, row)[:_FIRST_TOKENS]).strip()[:_FIRST_CHARACTERS]
        if has_tokens(batch)
        else None
    )


def marked(tokenizer: Any, ids: Sequence[int], labels: Sequence[int]) -> str:
    """The tokens that have a label are in `[[ ]]`."""
    spans = []
    for is_trained, pairs in groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != IGNORED):
        text = decoded(tokenizer, [token for token, _ in pairs])
        text = text if len(text) <= _LONGEST_SPAN else f"{text[: _LONGEST_SPAN // 2]} ... {text[-_LONGEST_SPAN // 2 :]}"
        spans.append(f"[[{text}]]" if is_trained else text)
    return "".join(spans[:_MOST_SPANS]).strip() + " ..." * (len(spans) > _MOST_SPANS)
