"""Tokenize an example, and put labels on the tokens that are to be learnt."""

from __future__ import annotations

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data import pictures
from looptrainer.finetune._data.answers import Answer, common_prefix_length
from looptrainer.finetune._data.collators import IGNORED, processed
from looptrainer.finetune._data.conversations import Example
from looptrainer.finetune._data.records import EmptyRow, RowError
from looptrainer.finetune._data.rendering import ChatRenderer, Rendered
from looptrainer.finetune._data.template import Template
from looptrainer.finetune._data.turns import is_trained

_MOST_SIZES = 10_000


@dataclass
class Encoded:
    """What one row has become.

    Attributes:
        examples: What is stored, with one placeholder per picture for the collator to expand. A row that doesn't fit
            has none, and a long document has several.
        opening: A chat's first example, as text up to the end of its last answer. Chats that share it are duplicates.
        length: The tokens of the whole row, pictures' included.
        lost_answers: Those that don't fit.
    """

    examples: list[dict[str, Any]] = field(default_factory=list)
    opening: str | None = None
    length: int = 0
    lost_answers: int = 0


class Encoder:
    """Tokenizes examples and labels them. A text is split to fit `longest` tokens, and no answer is ever cut."""

    def __init__(
        self, processor: Any, is_vision_model: bool, template: Template, config: FinetuneConfig, longest: int
    ) -> None:
        self._processor, self._tokenizer, self._is_vision_model = processor, tokenizer_of(processor), is_vision_model
        self._template, self._config, self._longest = template, config, longest
        self._renderer = ChatRenderer(template, config)
        self._image_tokens: dict[tuple[tuple[int, ...], ...], int] = {}

    def encode(self, example: Example) -> Encoded:
        if example.images and not self._is_vision_model:
            raise RowError("the row has a picture, but the model takes none. Use a vision model, or --columns image=")
        if example.images and self._config.packing:
            raise RowError("rows with pictures can't be packed. Turn packing off.")
        if example.text is not None:
            return self._document(example, example.text)
        encoded = Encoded(lost_answers=sum(map(is_trained, example.turns)))
        for rendered in self._renderer.render(example, has_room=lambda: encoded.length <= self._longest):
            self._add_chat(rendered, encoded)
        return encoded

    def _stored(self, example: Example, text: str, ids: list[int], labels: list[int], image_tokens: int = 0) -> Any:
        labels[0] = IGNORED  # Nothing predicts the first token.
        chat = [self._template.messages(example.turns), example.tools] if self._config.data_collator else [[], None]
        row = {"input_ids": ids, "labels": labels, "text": text, "chat": json.dumps(chat), "images": example.images}
        return {**row, "length": len(ids) + image_tokens}

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return ids

    # Plain text

    def _document(self, example: Example, text: str) -> Encoded:
        end = self._tokenizer.eos_token
        if not example.continues:
            text = text.rstrip() if text.rstrip().endswith(end) else text + end
        ids = self._ids(text)
        ids = ids if ids[: len(self._beginning)] == self._beginning else self._beginning + ids
        if len(ids) < 2:
            raise EmptyRow("the text has no token")
        if len(ids) <= self._longest:
            return Encoded([self._stored(example, text, ids, list(ids))], length=len(ids))
        decode = self._tokenizer.decode
        pieces = [self._stored(example, decode(piece), piece, list(piece)) for piece in self._pieces(ids)]
        return Encoded(pieces, length=len(ids))

    @cached_property
    def _beginning(self) -> list[int]:
        """The tokens that the tokenizer puts in front of a text, such as BOS."""
        bare, whole = self._ids("a"), self._tokenizer("a").input_ids
        start = next((index for index in range(len(whole)) if whole[index : index + len(bare)] == bare), 0)
        return list(whole[:start])

    def _pieces(self, ids: list[int]) -> Iterator[list[int]]:
        """Each begins with BOS or else with the last token of the one before, so that every token is predicted once."""
        for start in range(1, len(ids), self._longest - 1):
            yield [*(self._beginning[:1] or [ids[start - 1]]), *ids[start : start + self._longest - 1]]

    # Chats

    def _add_chat(self, rendered: Rendered, encoded: Encoded) -> None:
        example, text, answers = rendered
        ids, span_of = self._tokenized(text)
        image_tokens = self._count_image_tokens(example, text, ids)
        room, spans = self._longest - image_tokens, list(map(span_of, answers))
        fitting = sum(end <= room for _, end in spans)
        encoded.length = max(encoded.length, len(ids) + image_tokens)
        # The processor expands every picture of the row, so none can be cut off.
        later = example.turns[answers[fitting - 1].turn :]
        if any(part["type"] == "image" for turn in later for part in turn["content"]):
            fitting = 0
        encoded.lost_answers -= fitting
        if not fitting:
            return
        encoded.opening = encoded.opening or text[: answers[fitting - 1].end]
        if fitting < len(answers):
            room, text = min(room, spans[fitting][0]), text[: answers[fitting].start]
        kept = ids[:room]
        labels = [IGNORED] * len(kept)
        for start, end in (
            spans[:fitting] if self._config.completions_only else self._all_but_context(rendered, span_of)
        ):
            labels[start:end] = kept[start:end]
        encoded.examples.append(self._stored(example, text, kept, labels, image_tokens))

    def _all_but_context(self, rendered: Rendered, span_of: Callable[[Answer], tuple[int, int]]) -> Sequence[Any]:
        """The prompts are trained too, but not an answer that the row has marked as not to be learnt."""
        turns = rendered.example.turns
        flipped = [{**turn, "weight": int(turn.get("weight") == 0 and "in_prompt" not in turn)} for turn in turns]
        if not any(map(is_trained, flipped)):
            return [(0, None)]
        skipped = map(span_of, self._renderer.answers(rendered.example, flipped))
        edges = [0, *(edge for span in skipped for edge in span), None]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _tokenized(self, text: str) -> tuple[list[int], Callable[[Answer], tuple[int, int]]]:
        """The tokens, and a function that gives an answer's first token and the one after its last."""
        if not self._tokenizer.is_fast:
            ids = self._ids(text)

            def tokens_before(character: int) -> int:
                return common_prefix_length(self._ids(text[:character]), ids)

            return ids, lambda answer: (tokens_before(answer.start), tokens_before(answer.end))
        (encoding,) = self._tokenizer(text, add_special_tokens=False, verbose=False).encodings
        offsets = encoding.offsets

        def span_of(answer: Answer) -> tuple[int, int]:
            first = bisect_right(offsets, answer.start, key=lambda offset: offset[1])
            return first, bisect_left(offsets, answer.end, key=lambda offset: offset[0])

        return encoding.ids, span_of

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
