"""Tokenize an example, and put labels on the tokens that are to be learnt."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data import pictures
from looptrainer.finetune._data.collators import IGNORED, processed
from looptrainer.finetune._data.conversations import Example
from looptrainer.finetune._data.records import EmptyRow, RowError
from looptrainer.finetune._data.template import Template, common_prefix_length

_MOST_SIZES = 10_000


@dataclass(frozen=True)
class Encoded:
    """A tokenized example. `row` is what is stored, with one placeholder per picture for the collator to expand.

    Attributes:
        length: Its tokens before the cut, pictures' included.
        needed: The least `max_length` that leaves it its pictures and something to learn.
    """

    row: dict[str, Any]
    length: int
    needed: int


class Encoder:
    """Tokenizes examples, labels them and truncates them to `longest` tokens."""

    def __init__(
        self, processor: Any, is_vision_model: bool, template: Template, config: FinetuneConfig, longest: int
    ) -> None:
        self._processor, self._tokenizer, self._is_vision_model = processor, tokenizer_of(processor), is_vision_model
        self._template, self._config, self._longest = template, config, longest
        self._image_tokens: dict[tuple[tuple[int, ...], ...], int] = {}

    def encode(self, example: Example) -> Encoded:
        if example.images and not self._is_vision_model:
            raise RowError("the row has a picture, but the model takes none. Use a vision model, or --columns image=")
        if example.images and self._config.packing:
            raise RowError("rows with pictures can't be packed. Turn packing off.")
        if example.text is None:
            text, ids, spans, needed = self._chat(example)
        else:
            text = example.text.removesuffix(self._tokenizer.eos_token) + self._tokenizer.eos_token
            ids = self._plain(text)
            spans, needed = [(0, len(ids))], 2
        image_tokens = self._count_image_tokens(example, text, ids)
        kept = ids[: max(self._longest - image_tokens, 0)]
        labels = [IGNORED] * len(kept)
        for start, end in spans:
            labels[max(start, 1) : end] = kept[max(start, 1) : end]  # Nothing predicts the first token.
        chat = [self._template.messages(example.turns), example.tools] if self._config.data_collator else [[], None]
        row = {"input_ids": kept, "labels": labels, "text": text, "chat": json.dumps(chat), "images": example.images}
        return Encoded({**row, "length": len(kept) + image_tokens}, len(ids) + image_tokens, needed + image_tokens)

    def _plain(self, text: str) -> list[int]:
        """Tokenize a plain text, with the tokenizer's BOS if it adds one. The text has its EOS already."""
        bare, whole = self._ids(text), self._tokenizer(text, verbose=False).input_ids
        start = next((index for index in range(len(whole)) if whole[index : index + len(bare)] == bare), 0)
        ids: list[int] = bare if whole[:start] == bare[:start] else whole[:start] + bare
        if len(ids) < 2:
            raise EmptyRow("the text has no token")
        return ids

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return ids

    def _chat(self, example: Example) -> tuple[str, list[int], list[tuple[int, int]], int]:
        text, answers = self._template.lay_out(example.turns, example.tools)
        ids = self._ids(text)

        def tokens_before(character: int) -> int:
            """A token across the boundary counts as after it."""
            return common_prefix_length(self._ids(text[:character]), ids)

        has_image = [any(part["type"] == "image" for part in turn["content"]) for turn in example.turns]
        last_image = max((index for index, has in enumerate(has_image) if has), default=-1)
        spans, needed = [], None
        for answer in answers:
            start = tokens_before(answer.start)
            if needed is None and answer.turn > last_image:
                needed = max(start, 1) + 1
            if needed is not None and start >= self._longest:
                break
            spans.append((start, len(ids) if answer.end == len(text) else tokens_before(answer.end)))
        if needed is None:
            raise EmptyRow("no answer is left to learn")
        if not self._config.completions_only:
            spans, needed = [(0, len(ids))], needed if example.images else 2
        return text, ids, spans, needed

    def _count_image_tokens(self, example: Example, text: str, ids: list[int]) -> int:
        """The tokens that the processor adds for the pictures. It is slow, so it is cached by their sizes."""
        if not example.images or self._config.data_collator:
            return 0
        sizes = tuple(tuple(image["size"]) for image in example.images)
        if sizes not in self._image_tokens:
            if len(self._image_tokens) > _MOST_SIZES:
                self._image_tokens.clear()
            try:
                batch = processed(self._processor, [text], [list(map(pictures.decoded, example.images))])
            except Exception as error:  # The model's own code may raise anything.
                raise RowError(f"the model's processor refuses this row ({error}). Give a data_collator.") from error
            self._image_tokens[sizes] = batch["input_ids"].shape[1] - len(ids)
        return self._image_tokens[sizes]
