"""Convert a row of any format into an `Example`: a plain text, or the turns of a chat."""

from __future__ import annotations

import datetime
import decimal
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from looptrainer.finetune._data import pictures
from looptrainer.finetune._data.json_rows import parsed
from looptrainer.finetune._data.records import MOST_TURNS, EmptyRow, Number, RowError, check_size, plain_name

CAPTION_PROMPT = "Describe this image."
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_OF = {name: role for role, names in _SPEAKERS.items() for name in names}
_PLACEHOLDER = re.compile(r"\n?<image>\n?")

Turn = dict[str, Any]


@dataclass
class Example:
    """A plain `text`, or a chat's `turns`. A turn's content is a list of parts, with one per entry of `images`."""

    text: str | None = None
    turns: list[Turn] = field(default_factory=list)
    images: list[dict[str, Any]] = field(default_factory=list)
    tools: list[Any] | None = None


def example(values: Mapping[str, Any], folder: Path) -> Example:
    """Build an example from a row's `values`, keyed by role. Pictures' paths are relative to `folder`."""
    check_size(dict(values))
    images = _listed(values.get("image"))
    if "text" in values:
        text = _needed(values, "text")
        if "image" not in values:
            return Example(text=text)
        if not images:
            raise EmptyRow("it has no picture")
        turns = [text_turn("user", CAPTION_PROMPT), text_turn("assistant", text)]
    elif "messages" in values:
        turns = _turns(values["messages"])
    else:
        turns = _pair(values, bool(images))
    if (system := _text(values.get("system"), "system")).strip() and turns and turns[0]["role"] != "system":
        turns.insert(0, text_turn("system", system))
    while turns and turns[-1]["role"] != "assistant":  # Nothing is learnt from turns after the last answer.
        turns.pop()
    if not turns or not all(_has_content(turn) for turn in turns if turn["role"] == "assistant"):
        raise EmptyRow("an answer is missing or empty")
    placed = [pictures.stored(image, folder) for image in _place(turns, images)]
    return Example(turns=turns, images=placed, tools=_plain(_listed(values.get("tools"))) or None)


def _text(value: Any, role: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, (str, int, float, decimal.Decimal, datetime.date, datetime.time)):
        raise RowError(f"the {role} is not text but {value!r:.60}. Make it text, or map another column.")
    try:
        return str(value).encode().decode()
    except UnicodeError as error:
        near = str(value)[max(error.start - 20, 0) : error.start + 20]  # type: ignore[attr-defined]
        raise RowError(
            f"the {role} has a broken character, in {near!a}. Save the file as UTF-8, or set encoding."
        ) from None


def _needed(values: Mapping[str, Any], role: str) -> str:
    if not (text := _text(values[role], role)).strip():
        raise EmptyRow(f"the {role} is empty")
    return text


def _listed(value: Any) -> list[Any]:
    """The value as a list. A string may be a list in JSON, as in a cell of a CSV file."""
    if isinstance(value, str) and re.match(r'\s*\[\s*[\]{"]', value):
        check_size(value := parsed(value))
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    return list(value) if isinstance(value, list) else [value]


def _plain(value: Any) -> Any:
    """Clean a value for a chat template: parse its numbers, and drop the nulls with which Arrow fills objects."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Number):
        return int(value) if value.lstrip("-").isdigit() and len(value) < 100 else float(value)
    return _text(value, "text") if isinstance(value, str) else value


def text_turn(role: str, text: str) -> Turn:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def _pair(values: Mapping[str, Any], has_images: bool) -> list[Turn]:
    if isinstance(values["prompt"], list):
        asked = _turns(values["prompt"])
    else:
        texts = (_text(values.get(role), role) for role in ("prompt", "context"))
        if not (prompt := "\n\n".join(text for text in texts if text.strip())) and not has_images:
            raise EmptyRow("the prompt is empty")
        asked = [text_turn("user", prompt)]
    if isinstance(values["completion"], list):
        return asked + _turns(values["completion"])
    return [*asked, text_turn("assistant", _needed(values, "completion"))]


def _turns(value: Any) -> list[Turn]:
    if len(given := _listed(value)) > MOST_TURNS:
        raise RowError(f"the chat has more than the limit of {MOST_TURNS} turns. Split it into several.")
    turns = []
    for number, each in enumerate(given, 1):
        if not isinstance(each, dict):
            raise RowError(f'turn {number} must be like {{"role": "user", "content": "..."}}, not {each!r:.60}.')
        turn = {plain_name(key): item for key, item in each.items() if item is not None}
        speaker, content = turn.pop("role", turn.pop("from", None)), turn.pop("content", turn.pop("value", None))
        if (role := _ROLE_OF.get(plain_name(str(speaker)))) is None:
            raise RowError(f"turn {number} has the role {speaker!r:.40}. Use one of {', '.join(_SPEAKERS)}.")
        if content is None and role != "assistant":
            raise RowError(f"turn {number} has no content. Add it, or remove the turn.")
        parts = [_part(part) for part in (content if isinstance(content, list) else [content])]
        turns.append({"role": role, "content": parts, **_with_arguments(_plain(turn))})
    return turns


def _with_arguments(turn: Turn) -> Turn:
    """Parse tool calls' arguments. OpenAI's format has them as JSON in a string, which a template would quote."""
    turn["tool_calls"] = _plain(_listed(turn.get("tool_calls")))
    for call in turn["tool_calls"]:
        if not isinstance(function := call.get("function", call) if isinstance(call, dict) else None, dict):
            raise RowError(f"a tool call must be an object with a function's name and arguments, not {call!r:.60}.")
        if isinstance(function.get("arguments"), str):
            check_size(arguments := parsed(function["arguments"].strip() or "{}"))
            function["arguments"] = _plain(arguments)
    return {key: value for key, value in turn.items() if value != []}


def _part(part: Any) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("image", "image_url"):
        return {
            "type": "image",
            "source": next(filter(None, map(part.get, ("image", "path", "url", "image_url"))), None),
        }
    return {"type": "text", "text": _text(part.get("text") if kind == "text" else part, "content")}


def _has_content(turn: Turn) -> bool:
    return bool(turn.get("tool_calls")) or any(part.get("text", "").strip() for part in turn["content"])


def _place(turns: list[Turn], images: list[Any]) -> list[Any]:
    """Give each of the row's pictures a part: its own, LLaVA's `<image>`, or one before the first question."""

    def parts() -> list[dict[str, Any]]:
        return [part for turn in turns for part in turn["content"] if part["type"] == "image"]

    if images and not parts():
        for turn in turns:
            turn["content"] = [piece for part in turn["content"] for piece in _around_placeholders(part["text"])]
    if images and not parts():
        first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
        first["content"][:0] = [{"type": "image"} for _ in images]
    if any(part["type"] == "image" for turn in turns if turn["role"] == "assistant" for part in turn["content"]):
        raise RowError("an assistant's turn has a picture, which can't be learnt. Move it to a user's turn.")
    sources, rest = [part.pop("source", None) for part in parts()], iter(images)
    if len(sources) == len(images):
        return images
    if sources.count(None) != len(images):
        raise RowError(f"the row has {len(images)} pictures, but its chat has places for {sources.count(None)}.")
    return [source or next(rest) for source in sources]


def _around_placeholders(text: str) -> list[dict[str, Any]]:
    first, *rest = _PLACEHOLDER.split(text)
    parts = [{"type": "text", "text": first}]
    for piece in rest:
        parts += [{"type": "image"}, {"type": "text", "text": piece}]
    return [part for part in parts if part.get("text") != "" or not rest]
