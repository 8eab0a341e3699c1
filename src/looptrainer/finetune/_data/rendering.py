"""Render an example's chat, and check the text against it, since templates leave things out without a word."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data.answers import Answer, AnswerFinder
from looptrainer.finetune._data.conversations import Example
from looptrainer.finetune._data.formats import ignored_names
from looptrainer.finetune._data.records import EmptyRow, RowError
from looptrainer.finetune._data.template import MARK, Template
from looptrainer.finetune._data.turns import Turn, is_trained, text_of, text_turn, untrained

_OWN_KEYS = {"role", "content", "tool_calls", "reasoning_content", "weight", "in_prompt", "tool_call_id"}
_OTHER_TEMPLATE = "Give a chat_template that writes it"


class Rendered(NamedTuple):
    example: Example
    text: str
    answers: list[Answer]


def _thought_and_reply(turn: Turn) -> tuple[str, str]:
    inline, closed, reply = text_of(turn).rpartition("</think>")
    return turn.get("reasoning_content") or (inline.replace("<think>", "", 1) if closed else ""), reply


def _has(text: str, part: str) -> bool:
    """Templates trim, and change line ends."""
    return part.strip() in text or "".join(part.split()) in "".join(text.split())


def _has_calls(text: str, turn: Turn) -> bool:
    """Values are escaped in many ways, so only the names of the functions and their arguments are looked for."""
    names = []
    for call in turn.get("tool_calls", ()):
        arguments = call["function"].get("arguments")
        names += [call["function"].get("name", ""), *(arguments if isinstance(arguments, dict) else ())]
    return all(name in text for name in map(str, names) if name.isascii())


class ChatRenderer:
    def __init__(self, template: Template, config: FinetuneConfig) -> None:
        self._template, self._finder = template, AnswerFinder(template)
        self._needs_reasoning = "reasoning" not in ignored_names(config)

    def render(self, example: Example, has_room: Callable[[], bool]) -> Iterator[Rendered]:
        """Yield the chat's text. What the template leaves out is added to `example.left_out`, or raises.

        Many templates keep the reasoning of the last answer only. Each earlier answer with reasoning then gets a text
        of its own, which ends with it. Those texts grow, so they are only made while `has_room`.
        """
        if not any(map(is_trained, example.turns)):
            raise EmptyRow("no answer is left to learn")
        example.left_out.update(f"the keyword {key!r:.40}" for key in example.keywords if not self._template.reads(key))
        example.keywords = {key: value for key, value in example.keywords.items() if self._template.reads(key)}
        text, answers = self._finder.find(example.turns, example.tools, example.keywords)
        complete = [answer for answer in answers if self._check_answer(example, answer, text)]
        self._check_context(example, text)
        for answer in sorted(set(answers) - set(complete)):
            if not has_room():
                break
            turns = [*untrained(example.turns[: answer.turn]), example.turns[answer.turn]]
            pictures = sum(part["type"] == "image" for turn in turns for part in turn["content"])
            shorter = replace(example, turns=turns, images=example.images[:pictures])
            own_text, own = self._finder.find(turns, example.tools, example.keywords)
            self._check_answer(shorter, own[0], own_text)
            yield Rendered(shorter, own_text, own)
        if complete:
            yield Rendered(example, text, complete)

    def answers(self, example: Example, turns: Sequence[Turn]) -> list[Answer]:
        """Those of the example's text that would be trained with the weights in `turns`."""
        return self._finder.find(turns, example.tools, example.keywords)[1]

    def _check_answer(self, example: Example, answer: Answer, text: str) -> bool:
        """Return false if its reasoning is missing and it is not the last turn. Raise or note any other loss."""
        turn, written, number = example.turns[answer.turn], text[answer.start : answer.end], answer.turn + 1
        thought, reply = _thought_and_reply(turn)
        if not _has_calls(written, turn):
            raise RowError(f"the chat template leaves out turn {number}'s call of a tool. {_OTHER_TEMPLATE}.")
        if not _has(written, thought):
            if self._needs_reasoning and number < len(example.turns):
                return False
            if self._needs_reasoning:
                raise RowError(
                    f"the chat template leaves out the reasoning in turn {number}. {_OTHER_TEMPLATE}, or train on the "
                    "answers alone with --ignore reasoning."
                )
            example.left_out.add("reasoning")
        if not _has(written, reply):
            example.left_out.add(
                "the text beside a tool call" if "tool_calls" in turn else "a part of an answer, by the chat template"
            )
        return True

    def _check_context(self, example: Example, text: str) -> None:
        turns, position = example.turns, 0
        names = (str(tool.get("function", tool).get("name", "")) for tool in example.tools or ())
        without_tools = example.tools and self._template.render(turns, None, example.keywords).rstrip("\n")
        if without_tools and (text.startswith(without_tools) or not all(name in text for name in names)):
            raise RowError(f"the chat template leaves out the list of tools. {_OTHER_TEMPLATE}, or --ignore tools.")
        written_roles = set()
        for index, turn in enumerate(turns):
            for key in turn.keys() - _OWN_KEYS - ({"name"} if turn["role"] == "tool" else set()):
                if not self._template.reads(key) or (key == "name" and str(turn[key]) not in text):
                    example.left_out.add(f"a turn's {key!r:.40}")
            if turn["role"] == "assistant":
                if not is_trained(turn) and not _has(text, _thought_and_reply(turn)[0]):
                    example.left_out.add("the reasoning of answers that are not trained")
                if not is_trained(turn) and not _has_calls(text, turn):
                    example.left_out.add("the tool calls of answers that are not trained")
                continue
            kind = turn["role"], index == 0
            if kind in written_roles:
                continue
            if (found := text.find(text_of(turn).strip(), position)) >= 0:
                position = found
            elif self._is_written(example, turns, index):  # It was escaped, or moved.
                written_roles.add(kind)
            else:
                raise RowError(
                    f"the chat template leaves out turn {index + 1}, the {turn['role']}'s. {_OTHER_TEMPLATE}."
                )

    def _is_written(self, example: Example, turns: Sequence[Turn], index: int) -> bool:
        marked = [*turns[:index], {**turns[index], **text_turn(turns[index]["role"], MARK)}, *turns[index + 1 :]]
        text = self._template.render(marked, example.tools, example.keywords)
        return MARK in text or json.dumps(MARK).strip('"') in text
