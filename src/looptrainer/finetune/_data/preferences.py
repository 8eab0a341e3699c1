"""Rows for DPO and KTO: find a pair's two columns, and cut each example into a prompt and its answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from looptrainer._utils.errors import UsageError
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data import formats
from looptrainer.finetune._data.answers import common_prefix_length
from looptrainer.finetune._data.collators import IGNORED, last_answer
from looptrainer.finetune._data.records import EmptyRow, RowError, plain_name
from looptrainer.finetune._data.tokens import Encoded
from looptrainer.finetune._data.turns import turns_in

_PAIRS = ("chosen", "rejected"), ("chosen_response", "rejected_response"), ("response_chosen", "response_rejected")


class HasPairs(UsageError):
    """Rows that were to be read as examples to imitate have turned out to be preference pairs."""


def pair_columns(names: Sequence[str], config: FinetuneConfig) -> tuple[str, str] | None:
    """Those of the chosen and the rejected answer, unless the user has given either another role or ignored it."""
    mapping = {role: plain_name(name) for role, name in (config.columns or {}).items()}
    if "chosen" in mapping or "rejected" in mapping:
        return mapping.get("chosen", "chosen"), mapping.get("rejected", "rejected")
    free = set(map(plain_name, names)) - {*mapping.values(), *formats.ignored_names(config)}
    is_chosen_by_user = not mapping.keys().isdisjoint(("completion", "text"))
    return None if is_chosen_by_user else next((pair for pair in _PAIRS if free.issuperset(pair)), None)


def pair_formats(values: Mapping[str, Any], config: FinetuneConfig) -> list[formats.Format]:
    """The row is read twice, with each column in turn as its answer."""
    if (pair := pair_columns(list(values), config)) is None:
        raise RowError("DPO needs the columns chosen and rejected. Name them with --columns chosen=NAME rejected=NAME.")
    others = {role: name for role, name in (config.columns or {}).items() if role not in ("chosen", "rejected")}

    def read_as(role: str, column: str) -> FinetuneConfig:
        return replace(config, columns={**others, role: column}, ignore=(*config.ignore, *set(pair) - {column}))

    chosen = next((value for name, value in values.items() if plain_name(name) == pair[0]), None)
    has_prompt = chosen is None or formats.fits(list(values), read_as("completion", pair[0]))
    is_whole_chat = len(turns_in(chosen) or ()) > 1 and not any(map(formats.is_prompt, values))
    role = "messages" if is_whole_chat else "completion" if has_prompt else "text"
    return [formats.detect(values, read_as(role, column)) for column in pair]


def _up_to_last_answer(encoded: Encoded) -> dict[str, Any] | None:
    """The example up to the end of the row's last answer, or `None` if that doesn't fit."""
    if not encoded.examples or encoded.lost_answers or (encoded.opening is None and len(encoded.examples) > 1):
        return None
    example = encoded.examples[-1]
    if example["images"]:
        raise RowError("DPO and KTO don't take pictures here. Give --objective sft, or --columns image=")
    end = last_answer(example["labels"]).stop
    return {**example, "input_ids": example["input_ids"][:end], "labels": example["labels"][:end]}


def _with_prompt(example: dict[str, Any], start: int, **more: Any) -> Encoded:
    """Examples with the same prompt count as duplicates, so that none of them is both trained on and held out."""
    ids = example["input_ids"]
    length = max(len(ids), start + len(more.get("rejected", ())))
    stored = {**example, "labels": [IGNORED] * start + ids[start:], "length": length, **more}
    return Encoded([stored], opening=repr(ids[:start]), length=length)


def judged(encoded: Encoded, is_good: bool | None) -> Encoded:
    """For KTO. The verdict is on the last answer."""
    if is_good is None:
        raise EmptyRow("it has no verdict")
    if (example := _up_to_last_answer(encoded)) is None:
        return Encoded(length=encoded.length)
    return _with_prompt(example, last_answer(example["labels"]).start, good=is_good)


def paired(chosen: Encoded, rejected: Encoded) -> Encoded:
    """For DPO. The prompt ends before the first answer that differs or, in plain texts, where they differ."""
    better, worse = _up_to_last_answer(chosen), _up_to_last_answer(rejected)
    if better is None or worse is None:
        return Encoded(length=max(chosen.length, rejected.length))
    if better["input_ids"] == worse["input_ids"]:
        raise EmptyRow("its two answers are the same")
    common = common_prefix_length(better["input_ids"], worse["input_ids"])
    common = min(common, len(better["input_ids"]) - 1, len(worse["input_ids"]) - 1)
    if not common:
        raise RowError(
            "the chosen and the rejected text begin differently, so the pair has no prompt. Add that column."
        )
    if IGNORED in (better["labels"][common], worse["labels"][common]):
        raise RowError("the chosen and the rejected answer follow different prompts. Give both the same one.")
    start = common if chosen.opening is None else last_answer(better["labels"][: common + 1]).start
    return _with_prompt(better, start, rejected=worse["input_ids"][start:])
