"""Find the assistant's turns in a rendered chat, without knowing the template.

The chat is rendered once more with a marker in place of each answer. What lies between the markers is the same in both
texts, so the answers are what is left. Where a template doesn't allow that, each answer is replaced on its own.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import compress, count, pairwise
from operator import ne
from typing import Any, NamedTuple

from looptrainer.finetune._data.records import RowError
from looptrainer.finetune._data.template import MARK, Template
from looptrainer.finetune._data.turns import Turn, is_trained, text_of, text_turn

_MARKED = text_turn("assistant", MARK)


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The number of leading items that the two sequences share."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


class Answer(NamedTuple):
    """An assistant's turn in the text, with the token that closes it."""

    turn: int
    start: int
    end: int


class _Opening(NamedTuple):
    """How a template goes from a question to its answer.

    Attributes:
        prompt: What follows the question when the model is asked to answer.
        longest_lead: The most characters that come between that and an answer's content, such as an empty thought.
    """

    prompt: str
    longest_lead: int


class AnswerFinder:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._openings: dict[str, _Opening] = {}

    def find(self, turns: Sequence[Turn], tools: Any, keywords: Mapping[str, Any]) -> tuple[str, list[Answer]]:
        """Return the rendered text and the trained answers in it. Without a closing token, EOS is appended."""
        key = json.dumps(keywords, default=str) if keywords else ""
        if key not in self._openings:
            self._openings[key] = self._opening(keywords)
        chat = _Chat(self._template, turns, tools, keywords, self._openings[key])
        return chat.text, chat.answers()

    def _opening(self, keywords: Mapping[str, Any]) -> _Opening:
        render, question, other = self._template.render, text_turn("user", MARK), text_turn("user", "?")
        prompt = render([question], None, keywords, prompt=True).rpartition(MARK)[2]
        gaps = []
        for later in ([], [other, text_turn("assistant", "!")]):
            try:
                gaps += render([question, _MARKED, *later], None, keywords).split(MARK)[1:-1]
            except RowError:  # The template takes one exchange only.
                break
        return _Opening(prompt, max((len(gap) - common_prefix_length(gap, prompt) for gap in gaps), default=0))


class _Chat:
    def __init__(
        self, template: Template, turns: Sequence[Turn], tools: Any, keywords: Mapping[str, Any], opening: _Opening
    ) -> None:
        self._template, self._turns, self._tools, self._keywords = template, turns, tools, keywords
        self._opening = opening
        self._rendered = rendered = self._render(turns)
        self.text = rendered if template.closing_token else rendered.rstrip("\n") + template.eos_token

    def _render(self, turns: Sequence[Turn], prompt: bool = False) -> str:
        return self._template.render(turns, self._tools, self._keywords, prompt)

    def answers(self) -> list[Answer]:
        trained = [index for index, turn in enumerate(self._turns) if is_trained(turn)]
        spans = self._all_at_once(trained) or map(self._on_its_own, trained)
        return [self._widened(index, *span) for index, span in zip(trained, spans, strict=True)]

    def _all_at_once(self, trained: list[int]) -> list[tuple[int, int]] | None:
        """Each answer's start and end, or `None` if the texts between the answers are not the same without them."""
        text, lead = self._rendered, self._opening.longest_lead
        try:
            between = self._render([_MARKED if is_trained(turn) else turn for turn in self._turns]).split(MARK)
        except RowError:
            return None
        if len(between) != len(trained) + 1:
            return None
        spans, end = [], 0
        for number, (before, after) in enumerate(pairwise(between), 1):
            is_whole = text.startswith(before, end)
            shared = len(before) if is_whole else common_prefix_length(text[end : end + len(before)], before)
            start = end + shared
            if number == len(trained):
                is_whole = text.endswith(after, start)
                end = len(text) - (len(after) if is_whole else common_prefix_length(text[start:][::-1], after[::-1]))
            else:
                end = text.find(after[: max(len(after) - lead, 1)], start + 1)
            following = self._turns[trained[number - 1] + 1 : trained[number - 1] + 2]
            has_lost_result = any(turn["role"] == "tool" and text_of(turn).strip() not in after for turn in following)
            if shared < len(before) - lead or end < start or has_lost_result:
                return None
            spans.append((start, end))
        return spans

    def _on_its_own(self, index: int) -> tuple[int, int]:
        turns, text = self._turns, self._rendered
        try:
            marked = self._render([*turns[:index], _MARKED, *turns[index + 1 :]])
        except RowError:  # Some templates require a tool's result to follow a call.
            before, after = self._render(turns[:index], prompt=True), self._render(turns[: index + 1])
            return common_prefix_length(text, before), common_prefix_length(text, after)
        return common_prefix_length(text, marked), len(text) - common_prefix_length(text[::-1], marked[::-1])

    def _widened(self, index: int, start: int, end: int) -> Answer:
        """From the end of the prompt, since the model must write all that follows it, to the closing token."""
        turns, text, template = self._turns, self.text, self._template
        if start >= end:
            raise RowError(f"the chat template leaves out turn {index + 1}. Change the row, or chat_template.")
        if index:
            start = min(start, self._end_of_prompt(index, start))
        if index < len(turns) - 1:
            # A template may write a tool's result inside the turn that called for it.
            result = text_of(turns[index + 1]).strip() if turns[index + 1]["role"] == "tool" else None
            is_after = result is None or text.find(result, end, end + 2 * len(result) + 200) >= 0
            if not is_after and text.startswith(upto := self._render(turns[: index + 1])):
                end = min(end, len(upto))
            closing = template.closing.match(text, end)
        else:
            closing = template.closing.search(text, min(end, len(text) - 1)) if template.closing_token else None
        if closing:
            end = closing.end()
        elif index == len(turns) - 1:
            end = len(text)
        return Answer(index, start, end)

    def _end_of_prompt(self, index: int, start: int) -> int:
        usual, lead = self._opening
        if (found := self.text.find(usual, max(start - len(usual) - lead, 0), start)) >= 0:
            return found + len(usual)
        if self._turns[index - 1]["role"] == "user" and not self._tools:
            return start
        prompt = self._render(self._turns[:index], prompt=True)
        return len(prompt) if self.text.startswith(prompt) else start
