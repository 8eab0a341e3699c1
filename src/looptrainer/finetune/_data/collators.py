"""Collate stored examples into batches: of text, with pictures, or by the user's collator."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._data import pictures

IGNORED = -100
Rows = Sequence[Mapping[str, Any]]


def _padded(lists: Sequence[Sequence[int]], fill: int) -> torch.Tensor:
    return pad_sequence([torch.tensor(each) for each in lists], batch_first=True, padding_value=fill)


def last_answer(labels: Sequence[int]) -> slice:
    """The last unbroken run of trained tokens."""
    end = max(index for index, label in enumerate(labels) if label != IGNORED) + 1
    return slice(max(index for index in range(end) if labels[index] == IGNORED) + 1, end)


def text_batch(rows: Rows, padding: int) -> dict[str, torch.Tensor]:
    batch = {
        key: _padded([row[key] for row in rows], fill) for key, fill in (("input_ids", padding), ("labels", IGNORED))
    }
    if "seq_lengths" not in rows[0]:
        return {**batch, "attention_mask": _padded([[1] * len(row["input_ids"]) for row in rows], 0)}
    # With no mask, transformers keeps packed examples apart by where their positions start again.
    positions = [[position for length in row["seq_lengths"] for position in range(length)] for row in rows]
    return {**batch, "position_ids": _padded(positions, 0)}


def preference_batch(rows: Rows, padding: int) -> Any:
    """By TRL's collators. KTO estimates its divergence on each prompt with its neighbour's answer."""
    from trl.trainer import dpo_trainer, kto_trainer  # TRL is slow to import, and a dry run doesn't need it.

    prompts = [row["input_ids"][: row["labels"].count(IGNORED)] for row in rows]
    answers = [row["input_ids"][len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]
    collator: Any = kto_trainer.DataCollatorForUnpairedPreference
    columns = {
        "completion_ids": answers,
        "KL_completion_ids": answers[-1:] + answers[:-1],
        "label": [row["good"] for row in rows],
    }
    if rows[0]["rejected"]:
        collator = dpo_trainer.DataCollatorForPreference
        columns = {"chosen_ids": answers, "rejected_ids": [row["rejected"] for row in rows]}
    examples = [
        {"prompt_ids": prompt, **{key: values[n] for key, values in columns.items()}}
        for n, prompt in enumerate(prompts)
    ]
    return collator(pad_token_id=padding)(examples)


def real_tokens(batch: Mapping[str, Any]) -> int:
    if "attention_mask" in batch:
        return int(batch["attention_mask"].count_nonzero())
    if "position_ids" in batch:  # Position 0 is padding, or an example's first token, which a 1 follows.
        return int(batch["position_ids"].count_nonzero() + batch["position_ids"].eq(1).sum())
    return int(batch["input_ids"].numel())


def processed(processor: Any, texts: list[str], images: list[list[Any]]) -> dict[str, Any]:
    """Run the processor on texts and their images, as its own `apply_chat_template` would."""
    start = tokenizer_of(processor).bos_token
    options = {"add_special_tokens": False} if start and texts[0].startswith(start) else {}
    given = images if any(images) else None
    return dict(processor(text=texts, images=given, padding=True, padding_side="right", return_tensors="pt", **options))


def picture_batch(rows: Rows, processor: Any, longest: int) -> dict[str, Any]:
    """Collate rows with pictures. The processor expands each into many tokens, so the labels are realigned."""
    images = [list(map(pictures.decoded, row["images"])) for row in rows]
    batch = processed(processor, [row["text"] for row in rows], images)
    shape, labels = batch["input_ids"].shape, torch.full_like(batch["input_ids"], IGNORED)
    for row, expanded, moved in zip(rows, batch["input_ids"].tolist(), labels, strict=True):
        matcher = SequenceMatcher(None, row["input_ids"], expanded[:longest], autojunk=False)
        for old, new, size in matcher.get_matching_blocks():
            moved[new : new + size] = torch.tensor(row["labels"][old : old + size], dtype=moved.dtype)
        if moved.ne(IGNORED).sum() != sum(label != IGNORED for label in row["labels"]):
            raise RuntimeError(
                f"The processor changed the answer's tokens in {row['text']!r:.200}. Give a data_collator."
            )
    by_token = (key for key, value in batch.items() if torch.is_tensor(value) and value.shape[:2] == shape)
    return {**batch, **{key: batch[key][:, :longest] for key in by_token}, "labels": labels[:, :longest]}


def custom_batch(rows: Rows, collator: Callable[[list[dict[str, Any]]], Any]) -> Any:
    examples = []
    for row in rows:
        messages, tools = json.loads(row["chat"])
        chat = {"messages": messages, "tools": tools, "images": list(map(pictures.decoded, row["images"]))}
        examples.append({**chat, **{key: row[key] for key in ("text", "input_ids", "labels")}})
    batch = collator(examples)
    if not isinstance(batch, Mapping) or not {"input_ids", "attention_mask", "labels"} <= batch.keys():
        raise TypeError(f"data_collator must return input_ids, attention_mask and labels, not {batch!r:.80}.")
    return batch
