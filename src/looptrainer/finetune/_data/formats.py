"""Tell a table's format from the names of its columns, and which role each column has in it."""

from __future__ import annotations

import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from looptrainer._utils.errors import nearest
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data.records import MOST_COLUMNS, TOO_WIDE, RowError, plain_name

Names = Mapping[str, tuple[str, ...]]
REASONING = (
    "reasoning",
    "reasoning_content",
    "thinking",
    "thought",
    "thoughts",
    "think",
    "rationale",
    "cot",
    "chain_of_thought",
    "complex_cot",
)
_PROMPTS = ("prompt", "instruction", "question", "query", "questions", "problem")
_CONTEXTS = ("input", "context", "passage", "choices", "options")
_ANSWERS = ("completion", "response", "output", "answer", "answers", "solution")
_MOST_LAYOUTS = 100
_LABELS = ("label_text", "label")
_IMAGE: Names = {"image": ("image", "images", "image_path")}
_CHAT: Names = {
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "tools": ("tools", "functions"),
    "history": ("history", "chat_history"),
    "reasoning": REASONING,
    "verdict": ("kto_tag", "label", "is_correct", "desirable"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    **_IMAGE,
}
_PAIR: Names = {"context": _CONTEXTS, **_CHAT}
# In order of preference: for each role that a format needs, and each that it may have, the columns' names.
_FORMATS: dict[str, tuple[Names, Names]] = {
    "chat": ({"messages": ("messages", "conversation", "contents")}, {**_CHAT, "completion": ()}),
    "ShareGPT": ({"messages": ("conversations",)}, {**_CHAT, "completion": ()}),
    "prompt/completion": ({"prompt": ("prompt",), "completion": _ANSWERS}, _PAIR),
    "Alpaca": ({"prompt": ("instruction",), "completion": ("output", *_ANSWERS)}, _PAIR),
    "question/answer": ({"prompt": _PROMPTS[2:], "completion": ("answer", *_ANSWERS)}, _PAIR),
    "input/output": ({"prompt": ("input",), "completion": ("output", *_ANSWERS)}, _PAIR),
    "image + text": ({**_IMAGE, "text": ("text", "caption")}, {}),
    "text + label": ({"prompt": ("text", "content", "sentence"), "completion": _LABELS}, _PAIR),
    "text": ({"text": ("text", "content")}, {}),
}
_PREFERENCES = ("chosen", "rejected", "chosen_response", "rejected_response", "response_chosen", "response_rejected")
_JUDGEMENTS = ("labels", "verdict", "correct", "accepted", "thumbs_up", "score", "rating", "reward", "weight", "train")
_GRADES = ("is_safe", "hallucination", "correctness", "helpfulness")
_PASSAGES = ("documents", "contexts", "passages", "schema", "article", "story", "paragraph")
_OPTIONS = tuple(f"{prefix}{letter}" for prefix in ("", "option_", "choice_") for letter in "abcde")
# A column with one of these names changes what a row means, so it is never left out unasked. Each is with its role.
_MEANINGFUL = {
    **{name: role for role, names in _PAIR.items() for name in names if role != "chat_template_kwargs"},
    **dict.fromkeys(("messages", "conversation", "conversations"), "messages"),
    **dict.fromkeys((*_ANSWERS, *_PREFERENCES, "target", "summary", "sentiment", "intent", "class"), "completion"),
    **dict.fromkeys((*_PROMPTS, *_PASSAGES, *_OPTIONS), "context"),
    **dict.fromkeys((*_JUDGEMENTS, *_GRADES), "verdict"),
    "instructions": "system",
    "explanation": "reasoning",
}


class Layout(NamedTuple):
    """What the columns of one row are for.

    Attributes:
        roles: The column for each role but the context.
        contexts: The columns that are appended to the prompt, in order.
        unused: All others, each with what to do about it if it changes the row's meaning.
    """

    roles: dict[str, str]
    contexts: list[str]
    unused: dict[str, str | None]


@dataclass
class Format:
    """A data format, such as Alpaca, as it was found in one table.

    Attributes:
        needed: The column of each role that every row must have.
        optional: The column names that each other role may have.
        in_template: The columns that `prompt_template` names.
        dismissed: Those that the user has ignored, or has put another column in place of.
    """

    name: str
    needed: Mapping[str, str]
    optional: Names
    in_template: Sequence[str]
    dismissed: frozenset[str]
    _layouts: dict[tuple[str, ...], Layout] = field(default_factory=dict)

    def layout(self, names: Iterable[str]) -> Layout:
        if (names := tuple(names)) not in self._layouts:
            if len(self._layouts) > _MOST_LAYOUTS:  # Every row may have keys of its own.
                self._layouts.clear()
            self._layouts[names] = self._lay_out(names)
        return self._layouts[names]

    def _lay_out(self, names: Sequence[str]) -> Layout:
        if len(names) > MOST_COLUMNS:
            raise RowError(TOO_WIDE)
        free = {plain_name(name): name for name in names}
        if twin := next((name for name in names if free[plain_name(name)] != name), None):
            raise RowError(f"this row has both {twin!r:.40} and {free[plain_name(twin)]!r:.40}. Rename one of them.")
        for name in (*self.needed.values(), *self.in_template):
            if name not in free:
                raise RowError(f"this row has no {name!r}, unlike the first. Add it, or keep a file to one format.")
        roles = {role: free[name] for role, name in self.needed.items()}
        taken = {*self.needed.values(), *self.in_template}
        contexts = [name for name in self.optional.get("context", ()) if name in free and name not in taken]
        taken.update(contexts)
        for role, known in self.optional.items():
            if role != "context" and (name := next((x for x in known if x in free and x not in taken), "")):
                roles[role] = free[name]
                taken.add(name)
        unused = {name: self._advice(name) for name in names if plain_name(name) not in taken}
        return Layout(roles, [free[name] for name in contexts], unused)

    def _advice(self, column: str) -> str | None:
        name = plain_name(column)
        if name in self.dismissed or name not in _MEANINGFUL:
            return None
        if name in _PREFERENCES:
            better = "give --columns completion=chosen" if "chosen" in name else f"give --ignore {name}"
            return f"Only DPO reads pairs of chosen and rejected. To imitate the better answers, {better}"
        role = _MEANINGFUL[name]
        if role == "context" and "messages" in self.needed:
            return f"Put it into the turns, or leave it out with --ignore {name}"
        if name in _OPTIONS:
            return f"Put it into a --prompt-template, or leave it out with --ignore {name}"
        if "text" in self.needed and role != "completion":
            return f"A plain text has no {role}. Make the row a prompt and an answer, or give --ignore {name}"
        prompt = f"prompt={self.needed['text']} " if "text" in self.needed else ""
        return f"Use it with --columns {prompt}{role}={name}, or leave it out with --ignore {name}"


def may_hold_answer(column: str) -> bool:
    return _MEANINGFUL.get(plain_name(column)) == "completion"


def is_prompt(column: str) -> bool:
    return plain_name(column) in _PROMPTS


def template_columns(template: str | None) -> list[str]:
    return [plain_name(name) for _, name, _, _ in string.Formatter().parse(template or "") if name]


def ignored_names(config: FinetuneConfig) -> frozenset[str]:
    """A role's name stands for all the columns that could have it, and so does `--columns ROLE=`."""
    roles = {role for role, name in (config.columns or {}).items() if not name}
    given = {*map(plain_name, config.ignore), *roles}
    usual = {name for role in given & _CHAT.keys() for name in _CHAT[role]}
    return frozenset(given - roles | usual | (roles & _CHAT.keys()))


def _matching(names: Iterable[str], config: FinetuneConfig) -> Format | None:
    """The first format that these columns fit, if any.

    A role goes to the column that the user has chosen for it, or else to the first of its usual names that the user
    has neither ignored nor given another role.
    """
    mapping, in_template = dict(config.columns or {}), template_columns(config.prompt_template)
    chosen = {role: (plain_name(name),) if name else () for role, name in mapping.items()}
    taken = {*(name for names in chosen.values() for name in names), *ignored_names(config)}
    present = set(map(plain_name, names))
    for title, (needs, may_have) in _FORMATS.items():
        if any(name and role not in needs and role not in may_have for role, name in mapping.items()):
            continue
        usual = {**may_have, **needs}
        names_of = {role: tuple(n for n in known if n not in taken) for role, known in usual.items()} | chosen
        # A second prompt joins the first, unless the user has chosen among them.
        prompts = () if "prompt" in chosen else tuple(name for name in _PROMPTS if name not in taken)
        contexts = chosen.get("context", tuple(name for name in _CONTEXTS if name not in taken))
        names_of["context"] = (*prompts, *contexts)
        if in_template and "prompt" not in needs:
            continue
        names_of |= {"prompt": tuple(in_template[:1]), "context": ()} if in_template else {}
        needed = {role: next((name for name in names_of[role] if name in present), "") for role in needs}
        if all(needed.values()):
            optional = {role: names_of[role] for role in may_have}
            return Format(title, needed, optional, in_template, _dismissed(config, needed))
    return None


def _dismissed(config: FinetuneConfig, needed: Mapping[str, str]) -> frozenset[str]:
    mapped = {role: plain_name(name) for role, name in (config.columns or {}).items()}
    names = {*ignored_names(config), *(name for role in mapped for name in _PAIR.get(role, ()))}
    if config.prompt_template or mapped.keys() & {"prompt", "text", "messages"}:
        names.update(_PROMPTS, _CONTEXTS if "prompt" not in mapped else ())
    if mapped.keys() & {"completion", "text"}:
        names.update(_ANSWERS)
    if not set(mapped.values()).isdisjoint(_PREFERENCES):
        names.update(_PREFERENCES, ["messages"])
    if needed.get("completion") == "label_text":
        names.add("label")
    return frozenset(names)


def fits(names: Sequence[str], config: FinetuneConfig) -> bool:
    return _matching(names, config) is not None


def known_columns(names: Sequence[str], config: FinetuneConfig) -> int:
    """How many of these columns a format would use, which tells a header from a title."""
    if (found := _matching(names, config)) is None:
        of_pairs = {*_PREFERENCES, *(plain_name((config.columns or {}).get(role, role)) for role in _PREFERENCES[:2])}
        return count if (count := len(of_pairs.intersection(map(plain_name, names)))) > 1 else 0
    usable = {*found.needed.values(), *found.in_template, *(n for known in found.optional.values() for n in known)}
    return len(usable.intersection(map(plain_name, names)))


def detect(names: Iterable[str], config: FinetuneConfig) -> Format:
    names = list(names)
    plain, listed = list(map(plain_name, names)), ", ".join(f"{name!r:.40}" for name in names[:12]) or "none"
    wanted = [
        *(config.columns or {}).items(),
        *(("prompt_template", x) for x in template_columns(config.prompt_template)),
    ]
    for role, name in wanted:
        if name and plain_name(name) not in plain:
            raise RowError(f"there is no column {name!r} for {role}. The columns are {listed}.{nearest(name, names)}")
    if (found := _matching(names, config)) is not None:
        if found.needed.get("completion") == "label_text":  # Then `label` is its number, and no verdict.
            verdicts = tuple(name for name in found.optional["verdict"] if name != "label")
            found.optional = {**found.optional, "verdict": verdicts}
        return found
    if "chosen" in plain:
        has_prompt = not set(plain).isdisjoint(_PROMPTS)
        fix = "completion=chosen" if has_prompt else "messages=chosen, or text=chosen if it is a plain text"
        raise RowError(
            f"the columns ({listed}) are of preference pairs. For DPO, every file must have pairs, and the "
            f"objective must not be sft. To imitate the better answers, give --columns {fix}."
        )
    raise RowError(
        f"the columns ({listed}) are of no known format. Say which to use, as in "
        "--columns prompt=NAME completion=NAME, text=NAME or messages=NAME."
    )
