"""Choose the chat template, and render a chat with it."""

from __future__ import annotations

import datetime
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from looptrainer._utils.errors import UsageError, nearest
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data.records import RowError
from looptrainer.finetune._data.turns import Turn, text_turn

MARK = "\U000f0a11"  # This is a private-use character, which real text doesn't have.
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
        self.source = str(self._dated or template)
        self._keywords = dict(config.chat_template_kwargs or {})
        self._reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"} - {
            "documents"
        }
        if unknown := [name for name in self._keywords if not self.reads(name)]:
            known = set(re.findall(r"\w+", self.source))
            raise UsageError(
                f"The chat template has no keyword {unknown[0]!r}.{nearest(unknown[0], known - self._reserved)}"
            )
        added = sorted(filter(str.strip, self._tokenizer.get_added_vocab()), key=len, reverse=True)
        self.closing = re.compile(rf"\s*({'|'.join(map(re.escape, [*added, self._tokenizer.eos_token]))})")
        # A processor that has been saved and loaded has its tokenizer's template as its own.
        self._in_parts = self._in_parts and (self.origin != "model" or self._takes_parts())

    def _takes_parts(self) -> bool:
        try:
            return "'type'" not in self._apply([text_turn("user", "Hello")], None, {}, prompt=True)
        except RowError:
            return False

    @property
    def eos_token(self) -> str:
        return str(self._tokenizer.eos_token)

    def reads(self, keyword: str) -> bool:
        """Whether the template has this variable. An argument of `apply_chat_template` is none."""
        return keyword not in self._reserved and re.search(rf"\b{re.escape(keyword)}\b", self.source) is not None

    def messages(self, turns: Sequence[Turn]) -> list[Turn]:
        """The turns as this template takes them."""
        turns = [self._with_reasoning(turn) if "reasoning_content" in turn else turn for turn in turns]
        if self._in_parts:
            return list(turns)
        return [{**turn, "content": "".join(part.get("text", "<image>") for part in turn["content"])} for turn in turns]

    def _with_reasoning(self, turn: Turn) -> Turn:
        turn = dict(turn)
        reasoning = turn.pop("reasoning_content")
        if self._reasoning_key is not None:
            return {**turn, self._reasoning_key: reasoning}
        thought = {"type": "text", "text": f"<think>\n{reasoning.strip()}\n</think>\n\n"}
        return {**turn, "content": [thought, *turn["content"]]}

    @cached_property
    def _reasoning_key(self) -> str | None:
        """The key under which the template takes a turn's reasoning, if it takes any."""
        question, answer = self.messages([text_turn("user", "?"), text_turn("assistant", "!")])
        for key in ("reasoning_content", "thinking", "reasoning", "thought"):
            with suppress(RowError):
                if MARK in self._apply([question, {**answer, key: MARK}], None, {}, prompt=False):
                    return key
        return None

    def render(self, turns: Sequence[Turn], tools: Any, keywords: Mapping[str, Any], prompt: bool = False) -> str:
        """A row's own `keywords` win over those of the job."""
        return self._apply(self.messages(turns), tools, keywords, prompt)

    def _apply(self, messages: list[Turn], tools: Any, keywords: Mapping[str, Any], prompt: bool) -> str:
        try:
            text: str = self._processor.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                chat_template=self._dated,
                **{**self._keywords, **keywords},
            )
        except Exception as error:  # A template raises whatever its author chose.
            raise RowError(f"the chat template refuses this row ({error}). Change the row, or chat_template.") from None
        return text

    @cached_property
    def closing_token(self) -> str | None:
        """The token with which the template ends the assistant's last turn, if it has one."""
        text = self.render([text_turn("user", "?"), text_turn("assistant", MARK)], None, {})
        if MARK not in text:
            raise RowError("the chat template leaves out the assistant's turn. Give another as chat_template.")
        return found[1] if (found := self.closing.search(text, text.rfind(MARK))) else None
