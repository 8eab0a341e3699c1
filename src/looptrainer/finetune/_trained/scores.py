"""Score one model on tokenized examples, and have it answer them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._data import collators
from looptrainer.finetune._data.collators import IGNORED, last_answer
from looptrainer.finetune._trained.generation import generate, room_after

Row = Mapping[str, Any]
_PROMPTS_AT_ONCE = 8


class Scorer:
    def __init__(self, model: Any, processor: Any, longest: int) -> None:
        self._model, self._processor, self._longest = model, processor, longest
        self._tokenizer = tokenizer_of(processor)

    def _batch(self, row: Row) -> dict[str, Any]:
        if row["images"]:
            return collators.picture_batch([row], self._processor, self._longest)
        return collators.text_batch([row], self._tokenizer.pad_token_id)

    @torch.no_grad()
    def losses(self, row: Row) -> torch.Tensor:
        """Of each trained token. One row is run at a time, so there is no padding and few logits."""
        batch = {key: x.to(self._model.device) if torch.is_tensor(x) else x for key, x in self._batch(row).items()}
        targets = batch.pop("labels")[0, 1:]
        logits = self._model(**batch, use_cache=False).logits[0, :-1]
        trained = targets.ne(IGNORED).to(logits.device)
        return cross_entropy(logits[trained].float(), targets.to(logits.device)[trained], reduction="none").cpu()

    def answers(self, rows: Sequence[Row], most_tokens: int) -> list[str]:
        """To each row's last question. Rows with pictures are run alone."""
        found: dict[int, str] = {}
        order = sorted(range(len(rows)), key=lambda number: last_answer(rows[number]["labels"]).start)
        texts = [number for number in order if not rows[number]["images"]]
        groups = [texts[start : start + _PROMPTS_AT_ONCE] for start in range(0, len(texts), _PROMPTS_AT_ONCE)]
        for group in (*groups, *([number] for number in order if rows[number]["images"])):
            inputs = self._prompts([rows[number] for number in group])
            tokens = generate(self._model, inputs, room_after(self._model, inputs["input_ids"].shape[1], most_tokens))
            found.update(zip(group, map(self.text, tokens.tolist()), strict=True))
        return [found[number] for number in range(len(rows))]

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)).strip()

    def _prompts(self, rows: Sequence[Row]) -> dict[str, Any]:
        if rows[0]["images"]:
            batch = self._batch(rows[0])
            shape, end = batch["input_ids"].shape, last_answer(batch.pop("labels")[0].tolist()).start
            return {key: x[:, :end] if torch.is_tensor(x) and x.shape[:2] == shape else x for key, x in batch.items()}
        backwards = [torch.tensor(row["input_ids"][: last_answer(row["labels"]).start]).flip(0) for row in rows]
        ids = pad_sequence(backwards, batch_first=True, padding_value=self._tokenizer.pad_token_id)
        mask = pad_sequence(list(map(torch.ones_like, backwards)), batch_first=True)
        return {"input_ids": ids.flip(1), "attention_mask": mask.flip(1)}
