"""Render a chat with the model's template, and find the assistant's turns in that text."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress, count
from operator import ne
from pathlib import Path
from typing import Any, NamedTuple

from looptrainer._utils.errors import UsageError
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data.conversations import Turn, text_turn
from looptrainer.finetune._data.records import RowError

_MARK = "\U000f0a11"  # This is a private-use character, which real text doesn't have.
_DATE = re.compile(r"""strftime_now\((["'])([^"']*)\1\)""")
_CONTENT = (
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else image_token | default('<image>') }}{% endfor %}{% endif %}"
    "{{ eos_token if turn.role == 'assistant' else '' }}"
)
_BUILT_IN = {
    "none": "{% for turn in messages %}" + _CONTENT + "{% endfor %}",
    "fallback": "{% for turn in messages %}{{ '### ' + turn.role | capitalize + ':\\n' }}"
    + _CONTENT
    + "{{ '\\n\\n' }}{% endfor %}{{ '### Assistant:\\n' if add_generation_prompt else '' }}",
}


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The number of leading items that the two sequences share."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


class Answer(NamedTuple):
    """An assistant's turn in the text, with the token that closes it."""

    turn: int
    start: int
    end: int


class Template:
    """The chat template in use. It is set on the processor too, so that it is saved with the model.

    Attributes:
        origin: `model`, `file`, `none` or `fallback`.
    """

    def __init__(self, processor: Any, config: FinetuneConfig, now: datetime.datetime) -> None:
        self._processor, self._tokenizer = processor, tokenizer_of(processor)
        chosen, template = config.chat_template, processor.chat_template or self._tokenizer.chat_template
        if chosen:
            self.origin = "none" if chosen == "none" else "file"
        else:
            self.origin = "model" if template else "fallback"
        # A processor's template takes a turn as parts, and a tokenizer's as one text.
        self._in_parts = processor is not self._tokenizer and (self.origin != "model" or bool(processor.chat_template))
        if self.origin in _BUILT_IN:
            template = _BUILT_IN[self.origin]
            if self._tokenizer("a").input_ids[0] == self._tokenizer.bos_token_id:
                template = "{{ bos_token }}" + template
        elif chosen:
            try:
                template = Path(chosen).expanduser().read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UsageError(f"chat_template must be 'none' or a Jinja file in UTF-8: {error}") from None
        processor.chat_template = template
        # Some templates write the date, which would change the examples of a run that is resumed a day later.
        self._dated = (
            _DATE.sub(lambda call: json.dumps(now.strftime(call[2])), template) if isinstance(template, str) else None
        )
        added = sorted(filter(str.strip, self._tokenizer.get_added_vocab()), key=len, reverse=True)
        self._closing = re.compile(rf"\s*({'|'.join(map(re.escape, [*added, self._tokenizer.eos_token]))})")

    def messages(self, turns: Sequence[Turn]) -> list[Turn]:
        if self._in_parts:
            return list(turns)
        return [{**turn, "content": "".join(part.get("text", "<image>") for part in turn["content"])} for turn in turns]

    def _render(self, turns: Sequence[Turn], tools: Any, prompt: bool = False) -> str:
        try:
            text: str = self._processor.apply_chat_template(
                self.messages(turns),
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                chat_template=self._dated,
            )
        except Exception as error:  # A template raises whatever its author chose.
            raise RowError(f"the chat template refuses this row ({error}). Change the row, or chat_template.") from None
        return text

    def _marked(self, turns: Sequence[Turn], index: int, tools: Any) -> str:
        return self._render([*turns[:index], text_turn("assistant", _MARK), *turns[index + 1 :]], tools)

    @cached_property
    def closing_token(self) -> str | None:
        """The token with which the template ends the assistant's last turn, if it has one."""
        text = self._marked([text_turn("user", "?")], 1, None)
        if _MARK not in text:
            raise RowError("the chat template leaves out the assistant's turn. Give another as chat_template.")
        return found[1] if (found := self._closing.search(text, text.rfind(_MARK))) else None

    def lay_out(self, turns: Sequence[Turn], tools: Any) -> tuple[str, Iterator[Answer]]:
        """Return the rendered text and the answers in it. Without a closing token, the EOS token is appended."""
        rendered = self._render(turns, tools)
        text = rendered if self.closing_token else rendered.rstrip("\n") + self._tokenizer.eos_token
        trained = (index for index, turn in enumerate(turns) if turn["role"] == "assistant" and turn.get("weight") != 0)
        return text, (self._answer(turns, index, tools, rendered, text) for index in trained)

    def _answer(self, turns: Sequence[Turn], index: int, tools: Any, rendered: str, text: str) -> Answer:
        start, end = self._changed(turns, index, tools, rendered)
        called = (str(call.get("function", call).get("name", "")) for call in turns[index].get("tool_calls", ()))
        if start >= end or not all(name in rendered[start:end] for name in called):
            raise RowError(
                f"the chat template leaves out turn {index + 1} or its calls. Change the row, or chat_template."
            )
        # What the template puts between the prompt and the content, the model will have to write too.
        if index and text.startswith(prompt := self._render(turns[:index], tools, prompt=True)):
            start = min(start, len(prompt))
        if index < len(turns) - 1:
            # A template may write a tool's result inside the turn that called for it.
            if turns[index + 1]["role"] == "tool" and text.startswith(upto := self._render(turns[: index + 1], tools)):
                end = min(end, len(upto))
            closing = self._closing.match(text, end)
        else:
            closing = self._closing.search(text, min(end, len(text) - 1)) if self.closing_token else None
        if closing:
            end = closing.end()
        elif index == len(turns) - 1:
            end = len(text)
        return Answer(index, start, end)

    def _changed(self, turns: Sequence[Turn], index: int, tools: Any, text: str) -> tuple[int, int]:
        """Find a turn's start and end in `text`, as the part that changes when a marker replaces the turn.

        That needs no knowledge of the template, and holds for one that writes earlier turns unlike the last.
        """
        try:
            marked = self._marked(turns, index, tools)
        except RowError:  # Some templates require a tool's result to follow a call.
            before, after = self._render(turns[:index], tools, prompt=True), self._render(turns[: index + 1], tools)
            return common_prefix_length(text, before), common_prefix_length(text, after)
        return common_prefix_length(text, marked), len(text) - common_prefix_length(text[::-1], marked[::-1])
