"""Convert a row of any format into an `Example`: a plain text, or the turns of a chat."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data import cells, pictures
from looptrainer.finetune._data.formats import Format, Layout, ignored_names, is_prompt, may_hold_answer
from looptrainer.finetune._data.records import BadAnswer, EmptyRow, Record, RowError, plain_name
from looptrainer.finetune._data.turns import Turn, TurnReader, as_prompt, read_tools, text_of, text_turn, turns_in

CAPTION_PROMPT = "Describe this image."
_FEW_WORDS = 8
_SPELLS_ANSWERS = re.compile(r"""\s*\{\s*["'](text|answer_start)["']\s*:\s*(\[|array\()""")
_PLACEHOLDER = re.compile(r"\n?<image>\n?")


@dataclass
class Example:
    """A plain `text`, or a chat's `turns`. A turn's content is a list of parts, with one per entry of `images`.

    Attributes:
        continues: The text is a part of a document, and doesn't end it.
        keywords: Those for the chat template.
        left_out: What the row holds and the example doesn't, in words.
        is_good: The row's verdict on its answer, if it has one.
    """

    text: str | None = None
    continues: bool = False
    turns: list[Turn] = field(default_factory=list)
    images: list[dict[str, Any]] = field(default_factory=list)
    tools: list[Any] | None = None
    keywords: Mapping[str, Any] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)
    is_good: bool | None = None


class ExampleBuilder:
    def __init__(self, config: FinetuneConfig, keeps_bad: bool) -> None:
        self._config, self._ignored, self._keeps_bad = config, ignored_names(config), keeps_bad

    def example(self, record: Record, found: Format) -> Example:
        """Every column of the row reaches the example, is named in its `left_out`, or raises."""
        layout, example = found.layout(record.values), Example(continues=record.continues)
        values = {role: record.values[name] for role, name in layout.roles.items()}
        if "verdict" in values:
            example.is_good = self._verdict(layout.roles["verdict"], values["verdict"])
        try:
            if "text" in values and "image" not in values:
                example.text = _needed(values, "text")
            else:
                self._fill_chat(example, values, record, layout)
        except EmptyRow:
            # The answer may be in a column that has no place yet.
            answers = {name: advice for name, advice in layout.unused.items() if advice and may_hold_answer(name)}
            _account_for_unused(example, record.values, answers)
            raise
        _account_for_unused(example, record.values, layout.unused)
        return example

    def _verdict(self, column: str, verdict: Any) -> bool | None:
        if cells.is_empty(verdict):
            return None
        # A `label` of 0 or 1 may as well be a class.
        is_clear = self._keeps_bad or plain_name(column) != "label" or "verdict" in (self._config.columns or {})
        is_good = cells.truth(verdict) if is_clear or str(verdict).strip().lower() in ("true", "false") else None
        if is_good is None:
            raise RowError(
                f"the column {column!r:.40} has {verdict!r:.40}, and may say that an answer is bad. If 0 and no mean "
                f"that, give --columns verdict={column}. To learn it, give --columns completion={column}. To train on "
                f"every answer, give --ignore {column}."
            )
        if not (is_good or self._keeps_bad):
            raise BadAnswer(column)
        return is_good

    def _fill_chat(self, example: Example, values: Mapping[str, Any], record: Record, layout: Layout) -> None:
        reader, images = TurnReader(self._ignored, example.left_out), cells.listed(values.get("image"))
        if "text" in values:
            caption = _needed(values, "text")
            if not images:
                raise EmptyRow("it has no picture")
            turns = [text_turn("user", CAPTION_PROMPT), text_turn("assistant", caption)]
        elif "completion" not in values:
            turns = reader.read(values["messages"])
        else:
            asked = (
                reader.read(values["messages"])
                if "messages" in values
                else self._prompt(values, record, layout, reader)
            )
            turns = _with_answer(asked, _answer(values["completion"], layout.roles["completion"], reader, example))
        turns = self._with_system(_with_history(turns, values.get("history"), reader), values, reader, example)
        while turns and turns[-1]["role"] != "assistant":
            example.left_out.add("the turns after the last answer")
            turns.pop()
        if not turns or not all(_has_content(turn) for turn in turns if turn["role"] == "assistant"):
            raise EmptyRow("an answer is missing or empty")
        if (reasoning := cells.text(values.get("reasoning"), "reasoning")).strip() not in text_of(turns[-1]):
            both = filter(None, (turns[-1].get("reasoning_content"), reasoning))
            turns[-1]["reasoning_content"] = "\n\n".join(dict.fromkeys(both))
        example.images = [pictures.stored(image, record.folder) for image in _place(turns, images)]
        if not all(_has_content(turn) for turn in turns if turn["role"] == "user"):
            raise EmptyRow("the prompt is empty")
        example.turns, example.tools = turns, read_tools(values.get("tools")) or None
        example.keywords = _keywords(values.get("chat_template_kwargs"))

    def _prompt(self, values: Mapping[str, Any], record: Record, layout: Layout, reader: TurnReader) -> list[Turn]:
        if template := self._config.prompt_template:
            by_name = {plain_name(name): value for name, value in record.values.items()}
            pieces = (
                text + (_context(name, by_name[plain_name(name)], values["completion"]) if name else "")
                for text, name, _, _ in string.Formatter().parse(template)
            )
            return [text_turn("user", "".join(pieces))]
        given = turns_in(values["prompt"])
        turns = [text_turn("user", cells.text(values["prompt"], "prompt"))] if given is None else reader.read(given)
        last = next((turn for turn in reversed(turns) if turn["role"] == "user"), turns[-1])
        for name in layout.contexts:
            so_far, context = text_of(last), _context(name, record.values[name], values["completion"])
            # A `prompt` is often made from the `question` or the passage beside it. A word or two may recur by chance.
            may_be_quoted = is_prompt(name) or (plain_name(name) != "input" and len(context.split()) > _FEW_WORDS)
            is_repeated = may_be_quoted and context.strip() in so_far
            if context.strip() and not is_repeated:
                if not so_far.strip():
                    last["content"] = [part for part in last["content"] if part["type"] != "text"]
                last["content"].append({"type": "text", "text": f"\n\n{context}" if so_far.strip() else context})
        if given is None:
            turns = [text_turn("user", text_of(last))]
        return turns

    def _with_system(
        self, turns: list[Turn], values: Mapping[str, Any], reader: TurnReader, example: Example
    ) -> list[Turn]:
        own, given = _system_text(values.get("system"), reader), self._config.system_prompt
        first = text_of(turns[0]) if turns and turns[0]["role"] == "system" else None
        if given and (own.strip() or first or given) != given:
            example.left_out.add("system_prompt, as the row has one of its own")
        if first is None:
            system = own if own.strip() else given
            return [text_turn("system", system), *turns] if system else turns
        return turns if own.strip() in first else [text_turn("system", f"{own}\n\n{first}"), *turns[1:]]


def _system_text(value: Any, reader: TurnReader) -> str:
    """Gemini writes it as a turn, and Anthropic as a list of parts."""
    parts = value.get("parts") if isinstance(value, dict) else value
    if isinstance(parts, list):
        return text_of(reader.read([{"role": "system", "content": parts}])[0])
    return cells.text(value, "system")


def _account_for_unused(example: Example, values: Mapping[str, Any], unused: Mapping[str, str | None]) -> None:
    texts = [example.text] if example.text is not None else list(map(text_of, example.turns))
    for name, advice in unused.items():
        if cells.is_empty(value := values[name]):
            continue
        # A column may repeat a turn, as `prompt` often does beside `messages`.
        if isinstance(value, str) and any(value.strip() == text.strip() for text in texts):
            continue
        if advice is not None:
            raise RowError(f"the column {name!r:.40} changes what the row means, but has no place in it. {advice}.")
        example.left_out.add(f"the column {name!r:.40}")


def _needed(values: Mapping[str, Any], role: str) -> str:
    if not (text := cells.text(values[role], role)).strip():
        raise EmptyRow(f"the {role} is empty")
    return text


def _context(column: str, value: Any, answer: Any) -> str:
    """A column's text in the prompt. Choices are put on a line each, under their own labels or under letters."""
    if plain_name(column) not in ("choices", "options") or cells.is_empty(value):
        is_texts = isinstance(value, list) and all(isinstance(each, str) for each in value)
        return (
            "\n\n".join(cells.text(each, column) for each in value) if is_texts else cells.text_or_json(value, column)
        )
    choices = cells.listed(value)
    if len(choices) == 1 and not isinstance(choices[0], dict):
        return cells.text(choices[0], column)
    labels = [string.ascii_uppercase[index] if index < 26 else str(index + 1) for index in range(len(choices))]
    if len(choices) == 1:
        (named,) = choices
        labels, choices = (
            (named["label"], named["text"]) if named.keys() == {"label", "text"} else (named, named.values())
        )
    lines = {cells.text(label, column): cells.text(text, column) for label, text in zip(labels, choices, strict=False)}
    # The number 1 is not the text "1" among the choices.
    texts = lines.values() if type(answer) is str or not all(type(each) is str for each in choices) else ()
    if str(answer).strip().isdigit() and str(answer).strip() not in (*lines, *texts):
        raise RowError(
            f"the answer {answer!r:.20} is a position among the {column}, which may count from 0 or from 1. "
            "Give its letter or its text."
        )
    return "\n".join(f"{label}. {text}" for label, text in lines.items())


def _answer(value: Any, column: str, reader: TurnReader, example: Example) -> list[Turn]:
    if (turns := turns_in(value)) is not None:
        return reader.read(turns)
    if plain_name(column) == "answers" and isinstance(value, str) and _SPELLS_ANSWERS.match(value):
        value = cells.literal(value)
    if plain_name(column) == "answers" and isinstance(value, (dict, list)):  # SQuAD lists those that are accepted.
        accepted = cells.listed(value.get("text", value) if isinstance(value, dict) else value)
        if any(each != accepted[0] for each in accepted):
            example.left_out.add("all answers but the first")
        value = accepted[0] if accepted else None
    if cells.is_empty(value) and value != {}:
        raise EmptyRow("the completion is empty")
    return [text_turn("assistant", cells.text_or_json(value, "completion"))]


def _with_answer(asked: list[Turn], answer: list[Turn]) -> list[Turn]:
    """An answer that is a whole chat has its prompt already, as in many sets of preferences."""
    question = next((text_of(turn).strip() for turn in reversed(asked) if turn["role"] == "user"), None)
    places = [i for i, turn in enumerate(answer) if turn["role"] == "user" and text_of(turn).strip() == question]
    if not places:
        return [*as_prompt(asked), *answer]
    # A question may recur, so it is the one at the prompt's own place if there is one.
    end = (len(asked) - 1 if len(asked) - 1 in places else places[-1]) + 1
    before = max(answer[:end], asked if asked[-1]["role"] == "user" else [], key=len)
    system = asked[:1] if asked[0]["role"] == "system" and before[0]["role"] != "system" else []
    return [*system, *as_prompt(before), *answer[end:]]


def _with_history(turns: list[Turn], history: Any, reader: TurnReader) -> list[Turn]:
    """The earlier turns come after the system's. They may be turns, or pairs of a question and its answer."""
    given = []
    for each in cells.listed(history):
        is_pair = isinstance(each, (list, tuple)) and len(each) == 2
        given += (
            [{"role": "user", "content": each[0]}, {"role": "assistant", "content": each[1]}] if is_pair else [each]
        )
    if not all(isinstance(each, dict) for each in given):
        raise RowError("the history must be a list of turns, or of pairs. Change it, or give --ignore history.")
    first = int(bool(turns) and turns[0]["role"] == "system")
    return [*turns[:first], *as_prompt(reader.read(given)), *turns[first:]] if given else turns


def _keywords(value: Any) -> Mapping[str, Any]:
    if cells.is_empty(value):
        return {}
    keywords = cells.literal(value) if isinstance(value, str) else value
    if not isinstance(keywords, dict):
        raise RowError(f"chat_template_kwargs must be an object, not {value!r:.60}.")
    return dict(cells.for_template(keywords))


def _has_content(turn: Turn) -> bool:
    return bool(turn.get("tool_calls")) or any(part.get("text", "image").strip() for part in turn["content"])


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
