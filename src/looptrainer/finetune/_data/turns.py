"""Read a chat's turns, as OpenAI, ShareGPT, Gemini and other tools write them, into the form that templates take."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from looptrainer.finetune._data import cells
from looptrainer.finetune._data.formats import REASONING
from looptrainer.finetune._data.records import MOST_TURNS, RowError, plain_name

# A turn has a `role`, and its `content` as a list of parts. It may have `tool_calls`, `reasoning_content`, and a
# `weight` of 0 if it is not to be trained. One that is a part of the prompt has `in_prompt` too. Any other key is
# passed on to the template.
Turn = dict[str, Any]

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
}
_ROLE_OF = {name: role for role, names in _SPEAKERS.items() for name in names}
_FLAGS = ("weight", "train", "training", "trainable", "loss", "learn", "loss_weight", "loss_mask", "step_loss_mask")
# These change what is to be learnt from a turn, in a way that differs between tools.
_UNCLEAR = ("mask", "masked", "train_detail", "training_detail", "label", "kto_tag", "rejected", "rating", "reward")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_INLINE_REASONING = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_SPELLS_TURNS = re.compile(r"""\s*\[\s*\{\s*["']""")


def text_turn(role: str, text: str) -> Turn:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def text_of(turn: Turn) -> str:
    return "".join(part.get("text", "") for part in turn["content"])


def is_trained(turn: Turn) -> bool:
    return bool(turn["role"] == "assistant" and turn.get("weight") != 0)


def untrained(turns: list[Turn]) -> list[Turn]:
    return [{**turn, "weight": 0} if is_trained(turn) else turn for turn in turns]


def as_prompt(turns: list[Turn]) -> list[Turn]:
    """Their answers are then trained only if prompts are."""
    return [{**turn, "weight": 0, "in_prompt": True} if is_trained(turn) else turn for turn in turns]


def _is_turn(value: Any) -> bool:
    keys = set(map(plain_name, map(str, value))) if isinstance(value, dict) else set()
    has_body = keys & {"content", "value", "parts", "tool_calls", "function_call"}
    speakers = (item for key, item in value.items() if plain_name(str(key)) in ("role", "from")) if has_body else ()
    return any(plain_name(str(speaker)) in _ROLE_OF for speaker in speakers)


def turns_in(value: Any) -> list[Any] | None:
    """The turns that a prompt or an answer is made of, or `None` if it is a text or other data."""
    if isinstance(value, str) and _SPELLS_TURNS.match(value):
        with suppress(RowError):
            value = cells.literal(value)
    items = value if isinstance(value, list) else [value]
    return items if items and _is_turn(items[0]) else None


def read_tools(value: Any) -> list[Any]:
    """Bare functions, as ShareGPT and OpenAI's older format have them, get the wrapper that templates expect."""
    tools = cells.for_template(cells.listed(value))
    if wrong := [tool for tool in tools if not isinstance(tool, dict)]:
        raise RowError(f"a tool must be an object with a function's name and parameters, not {wrong[0]!r:.60}.")
    return [{"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools]


class TurnReader:
    """Reads the turns of one row. What it leaves out, it adds to `left_out` in words."""

    def __init__(self, ignored: Collection[str], left_out: set[str]) -> None:
        self._ignored, self._left_out = ignored, left_out

    def read(self, value: Any) -> list[Turn]:
        if len(given := cells.listed(value)) > MOST_TURNS:
            raise RowError(f"the chat has more than the limit of {MOST_TURNS} turns. Split it into several.")
        return [self._turn(each, number) for number, each in enumerate(given, 1)]

    def _turn(self, given: Any, number: int) -> Turn:
        if not isinstance(given, dict):
            raise RowError(f'turn {number} must be like {{"role": "user", "content": "..."}}, not {given!r:.60}.')
        rest = {plain_name(str(key)): item for key, item in given.items() if item is not None}
        speaker = plain_name(str(rest.pop("role", rest.pop("from", None))))
        content = next((rest.pop(key) for key in ("content", "value", "parts") if key in rest), None)
        if (role := _ROLE_OF.get(speaker)) is None:
            raise RowError(f"turn {number} has the role {speaker!r:.40}. Use one of {', '.join(_SPEAKERS)}.")
        if content is None and role != "assistant":
            raise RowError(f"turn {number} has no content. Add it, or remove the turn.")
        if speaker == "function_call":  # ShareGPT has the calls as JSON in place of the text.
            rest["tool_calls"], content = cells.literal(content) if isinstance(content, str) else content, None
        for key in [key for key in rest if key in self._ignored]:
            if not cells.is_empty(rest.pop(key)):
                self._left_out.add(f"a turn's {key!r:.40}")
        thoughts = [cells.text(rest.pop(key), "reasoning") for key in REASONING if key in rest]
        turn: Turn = {"role": role, "content": self._parts(content, thoughts)}
        if role == "assistant" and "reasoning" in self._ignored:
            self._remove_inline_reasoning(turn)
        if rest.get("channel") == "analysis":
            raise RowError(f"turn {number} is reasoning, by its channel. Make it the next answer's 'reasoning'.")
        if reasoning := "\n\n".join(dict.fromkeys(thought for thought in thoughts if thought.strip())):
            turn["reasoning_content"] = reasoning
        if calls := _calls(
            [*cells.listed(rest.pop("tool_calls", None)), *cells.listed(rest.pop("function_call", None))]
        ):
            turn["tool_calls"] = calls
        self._read_flags(turn, rest, number)
        return turn | {key: cells.for_template(item) for key, item in rest.items() if not cells.is_empty(item)}

    def _parts(self, content: Any, thoughts: list[str]) -> list[dict[str, Any]]:
        """A part that is reasoning is added to `thoughts`."""
        if not isinstance(content, list):
            return [{"type": "text", "text": cells.text_or_json(content, "content")}]
        parts = []
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else ""
            if kind in ("image", "image_url", "input_image"):
                sources = (part.get(key) for key in ("image", "path", "url", "image_url"))
                parts.append({"type": "image", "source": next(filter(None, sources), None)})
            elif kind in ("thinking", "reasoning") or (kind is None and part.get("thought") is True):
                if "reasoning" in self._ignored:
                    self._left_out.add("a turn's 'reasoning'")
                else:
                    thoughts.append(cells.text(part.get(kind or "text") or part.get("text"), "reasoning"))
            else:
                is_text = kind in _TEXT_PARTS and "text" in part
                parts.append({"type": "text", "text": cells.text(part["text"] if is_text else part, "content")})
                self._account_for_keys(part if is_text else {})
        return parts

    def _account_for_keys(self, part: dict[str, Any]) -> None:
        for key in part.keys() - {"type", "text"}:
            if cells.is_empty(part[key]) or (key in _FLAGS and cells.truth(part[key])):
                continue
            if key in (*_FLAGS, *_UNCLEAR) and key not in self._ignored:
                raise RowError(
                    f"a part of a turn has {key}={part[key]!r:.40}, but only whole turns can be left untrained. Move "
                    f"the flag to the turn, or train every part with --ignore {key}."
                )
            self._left_out.add(f"a part's {key!r:.40}")

    def _remove_inline_reasoning(self, turn: Turn) -> None:
        for part in turn["content"][:1]:
            if found := _INLINE_REASONING.match(part.get("text", "")):
                part["text"] = part["text"][found.end() :]
                self._left_out.add("reasoning")

    def _read_flags(self, turn: Turn, rest: dict[str, Any], number: int) -> None:
        for key in [key for key in rest if key in _FLAGS or key in _UNCLEAR]:
            if cells.is_empty(value := rest.pop(key)):
                continue
            if key in _UNCLEAR or (trains := cells.truth(value)) is None:
                raise RowError(
                    f'turn {number} has {key}={value!r:.40}, but a turn can only be trained or not, as by "train": '
                    f"false. Change it, or train every answer with --ignore {key}."
                )
            if turn["role"] == "assistant" and not trains:
                turn["weight"] = 0
            elif turn["role"] != "assistant" and trains:
                self._left_out.add(f"the flag {key!r} on a turn that is not the assistant's")


def _calls(given: list[Any]) -> list[Any]:
    """Calls in OpenAI's form, with their arguments parsed. A template would quote the JSON that a string holds."""
    calls = []
    for each in cells.for_template(given):
        call = cells.for_template(cells.literal(each)) if isinstance(each, str) else each
        if not isinstance(function := call.get("function", call) if isinstance(call, dict) else None, dict):
            raise RowError(f"a tool call must be an object with a function's name and arguments, not {call!r:.60}.")
        if isinstance(function.get("arguments"), str):
            function["arguments"] = cells.for_template(cells.literal(function["arguments"].strip() or "{}"))
        calls.append(call if "function" in call else {"type": "function", "function": function})
    return calls
