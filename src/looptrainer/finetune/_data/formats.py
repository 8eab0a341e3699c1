"""Tell a table's format from the names of its columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from looptrainer._utils.errors import nearest
from looptrainer.finetune._data.records import RowError, plain_name

Names = Mapping[str, tuple[str, ...]]
_ANSWERS = ("completion", "response", "output", "answer")
_IMAGE: Names = {"image": ("image", "images", "image_path")}
_CHAT: Names = {"system": ("system", "system_prompt"), "tools": ("tools",), **_IMAGE}
_PAIR: Names = {"context": ("input", "context"), **_CHAT}
# In order of preference: for each role that a format needs, and each that it may have, the columns' names.
_FORMATS: dict[str, tuple[Names, Names]] = {
    "chat": ({"messages": ("messages", "conversation")}, _CHAT),
    "ShareGPT": ({"messages": ("conversations",)}, _CHAT),
    "prompt/completion": ({"prompt": ("prompt",), "completion": _ANSWERS}, _PAIR),
    "Alpaca": ({"prompt": ("instruction",), "completion": ("output", *_ANSWERS)}, _PAIR),
    "question/answer": ({"prompt": ("question", "query"), "completion": ("answer", *_ANSWERS)}, _PAIR),
    "input/output": ({"prompt": ("input",), "completion": ("output", *_ANSWERS)}, _PAIR),
    "image + text": ({**_IMAGE, "text": ("text", "caption")}, {}),
    "text": ({"text": ("text", "content")}, {}),
}


@dataclass(frozen=True)
class Format:
    """A data format, such as Alpaca, as it was found in one table.

    Attributes:
        needed: The column of each role that every row must have.
        optional: The column names that each other role may have.
    """

    name: str
    needed: Mapping[str, str]
    optional: Names

    def columns(self, names: Iterable[str]) -> dict[str, str]:
        """For each role that these columns fill, the column."""
        by_plain = {plain_name(name): name for name in names}
        found = {role: by_plain[name] for role, name in self.needed.items() if name in by_plain}
        for role, known in self.optional.items():
            if name := next((each for each in known if each in by_plain and each not in self.needed.values()), None):
                found[role] = by_plain[name]
        return found

    def by_role(self, values: Mapping[str, Any]) -> dict[str, Any]:
        columns = self.columns(values)
        if missing := [name for role, name in self.needed.items() if role not in columns]:
            raise RowError(f"this row has no {missing[0]!r}, unlike the first. Add it, or keep a file to one format.")
        return {role: values[name] for role, name in columns.items()}


def _matching(names: Iterable[str], mapping: Mapping[str, str]) -> Format | None:
    """The first format that these columns fit, if any. A role that `mapping` gives an empty name is not used."""
    present = set(map(plain_name, names))
    chosen = {role: (plain_name(name),) if name else () for role, name in mapping.items()}
    taken = {name for names in chosen.values() for name in names}
    for title, (needs, may_have) in _FORMATS.items():
        if any(name and role not in needs and role not in may_have for role, name in mapping.items()):
            continue
        free = {role: tuple(n for n in known if n not in taken) for role, known in {**needs, **may_have}.items()}
        names_of = free | chosen
        needed = {role: next((name for name in names_of[role] if name in present), "") for role in needs}
        if all(needed.values()):
            return Format(title, needed, {role: names_of[role] for role in may_have})
    return None


def known_columns(names: Iterable[str], mapping: Mapping[str, str]) -> int:
    names = list(names)
    return len(found.columns(names)) if (found := _matching(names, mapping)) else 0


def detect(names: Iterable[str], mapping: Mapping[str, str]) -> Format:
    names = list(names)
    plain, listed = list(map(plain_name, names)), ", ".join(f"{name!r:.40}" for name in names[:12]) or "none"
    found = _matching(names, mapping)
    for role, name in mapping.items():
        if name and plain_name(name) not in plain:
            raise RowError(f"there is no column {name!r} for {role}. The columns are {listed}.{nearest(name, names)}")
    if found is None:
        raise RowError(
            f"the columns ({listed}) are of no known format. Say which to use, as in "
            "--columns prompt=NAME completion=NAME, text=NAME or messages=NAME."
        )
    return found
