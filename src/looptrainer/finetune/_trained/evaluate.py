"""`looptrainer evaluate`, and the few answers that a job ends with."""

from __future__ import annotations

import argparse
import datetime
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from looptrainer._utils.errors import UsageError, printable
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._config import as_tuple
from looptrainer.finetune._data.collators import IGNORED, last_answer
from looptrainer.finetune._data.examples import ExampleReader
from looptrainer.finetune._data.records import RowError
from looptrainer.finetune._data.store import ExampleStore
from looptrainer.finetune._data.turns import text_turn
from looptrainer.finetune._layout import EVALUATION_ROWS
from looptrainer.finetune._model import free_memory
from looptrainer.finetune._progress import ProgressChannel
from looptrainer.finetune._trained.model import TrainedModel
from looptrainer.finetune._trained.scores import Row, Scorer

_SHORT_ANSWER, _SHOWN_TOKENS, _SHOWN_CHARACTERS = 32, 48, 200
_SCORES = {
    "loss": "Loss",
    "exact_match": "Exact match",
    "prefers_chosen": "Prefers chosen",
    "bad_loss": "Loss on bad answers",
}


def job_rows(trained: TrainedModel, most: int) -> list[Row]:
    """Those that the job evaluated on, of which its folder has a copy."""
    folder = trained.run and trained.run / EVALUATION_ROWS
    try:
        return list(ExampleStore(folder).spread(most)) if folder and folder.is_dir() else []
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"{folder} is damaged ({error}). Name rows to score with --data FILE.") from None


def _rows_of_files(trained: TrainedModel, options: argparse.Namespace) -> list[Row]:
    config = replace(trained.config, ignore=[*as_tuple(trained.config.ignore), *options.ignore])
    if options.columns:
        config = replace(config, columns=dict(options.columns), prompt_template=None)
    with TemporaryDirectory(prefix="looptrainer-", ignore_cleanup_errors=True) as scratch:
        log_once, now = OnceLogger(enabled=True), datetime.datetime.now()
        reader = ExampleReader(config, trained.source, now, None, Path(scratch), ProgressChannel([]), log_once)
        store, summary = reader.read(reader.evaluation_tables(options.data, None, []))
        summary.report("evaluation", trained.source.max_length, log_once)
        return list(store.spread(options.max_rows))


def _is_chat(row: Row) -> bool:
    """A plain text has a label on all but its first token, and so no question to answer."""
    return last_answer(row["labels"]).start > 1 and row["good"] is not False


def _is_short(row: Row) -> bool:
    answer = last_answer(row["labels"])
    return bool(answer.stop - answer.start <= _SHORT_ANSWER)


def _rejected(row: Row) -> Row:
    start = last_answer(row["labels"]).start
    return {
        **row,
        "input_ids": row["input_ids"][:start] + row["rejected"],
        "labels": [IGNORED] * start + row["rejected"],
    }


def _around_question(trained: TrainedModel) -> tuple[str, str]:
    """The text that the template puts before and after every question, which is not worth showing."""
    tokenizer, system, mark = tokenizer_of(trained.source.processor), trained.config.system_prompt, "QUESTION"
    turns = [*([text_turn("system", system)] if system else []), text_turn("user", mark)]
    try:
        ids = tokenizer(trained.template.render(turns, None, {}, prompt=True), add_special_tokens=False).input_ids
    except RowError:
        return "", ""
    text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    before, _, after = text.strip().rpartition(mark)
    return before, after


def _scores(scorer: Scorer, rows: Sequence[Row]) -> dict[str, float]:
    losses = [scorer.losses(row) for row in rows]
    pairs, found = list(zip(rows, losses, strict=True)), {}
    for name, is_bad in (("loss", False), ("bad_loss", True)):
        if own := [each for row, each in pairs if (row["good"] is False) == is_bad]:
            found[name] = float(torch.cat(own).double().mean())
    if wins := [each.mean() < scorer.losses(_rejected(row)).mean() for row, each in pairs if row["rejected"]]:
        found["prefers_chosen"] = fmean(map(bool, wins))
    return found


def compare(trained: TrainedModel, rows: Sequence[Row], shown: int, with_scores: bool = True) -> dict[str, Any]:
    """The two models are loaded one after the other. The answers begin with `shown` evenly spread ones."""
    chats = [row for row in rows if _is_chat(row)]
    picked = range(0, len(chats), max(len(chats) // max(shown, 1), 1))[:shown]
    asked = [chats[number] for number in picked]
    asked += [row for number, row in enumerate(chats) if number not in picked and with_scores and _is_short(row)]
    opening, closing = _around_question(trained) if chats else ("", "")
    short = [number for number, row in enumerate(asked) if _is_short(row)]
    result: dict[str, Any] = {"rows": len(rows), "short_answers": len(short), "base": None, "tuned": None}
    answers: list[dict[str, str]] = [{} for _ in asked]
    for name, load in (("base", trained.load_untrained), ("tuned", trained.load)):
        if (model := load()) is None:
            continue
        scorer = Scorer(model, trained.source.processor, trained.source.max_length)
        result[name] = _scores(scorer, rows) if with_scores else {}
        for row, own, answer in zip(asked, answers, scorer.answers(asked, _SHOWN_TOKENS), strict=True):
            span = last_answer(row["labels"])
            own |= {
                "prompt": scorer.text(row["input_ids"][: span.start]).removeprefix(opening).removesuffix(closing),
                "expected": scorer.text(row["input_ids"][span]),
                name: answer,
            }
        if short and with_scores:
            result[name]["exact_match"] = fmean(answers[n][name] == answers[n]["expected"] for n in short)
        del model, scorer
        free_memory()
    return result | {"answers": answers}


def show_answers(console: Console, answers: Sequence[dict[str, str]]) -> None:
    names = [name for name in ("prompt", "expected", "base", "tuned") if answers and name in answers[0]]
    table = Table(box=box.SIMPLE_HEAD, show_lines=True, expand=True, pad_edge=False)
    for name in names:
        table.add_column(name.capitalize(), ratio=1, overflow="fold")
    for answer in answers:
        texts = [" ".join(answer[name].split()) for name in names]
        cut = [x if len(x) <= _SHOWN_CHARACTERS else f"{x[:_SHOWN_CHARACTERS]}..." for x in texts[1:]]
        question = texts[0] if len(texts[0]) <= _SHOWN_CHARACTERS // 2 else f"...{texts[0][-_SHOWN_CHARACTERS // 2 :]}"
        table.add_row(*(Text(printable(each)) for each in (question, *cut)))
    if answers:
        console.print(table)


def _show_scores(console: Console, result: dict[str, Any]) -> None:
    models = [name for name in ("base", "tuned") if result[name] is not None]
    table = Table(f"On {result['rows']:,} examples", *map(str.capitalize, models), box=box.SIMPLE_HEAD, pad_edge=False)
    for key in (key for key in _SCORES if key in result["tuned"]):
        title = _SCORES[key] + (f" ({result['short_answers']:,} short answers)" if key == "exact_match" else "")
        table.add_row(title, *(format(result[name][key], ".4f" if "loss" in key else ".1%") for name in models))
    console.print(table)
    if result["base"] is None:
        console.print(
            "The model that it began as has moved, has changed or is not known. If that was a whole model, and not an "
            "adapter, name it with --base-model."
        )
    if not result["answers"]:
        console.print(
            "No answers were generated, as these rows are trained whole or have long ones. See --data, --show."
        )


def run(trained: TrainedModel, options: argparse.Namespace) -> int:
    rows = _rows_of_files(trained, options) if options.data else job_rows(trained, options.max_rows)
    if not rows:
        raise UsageError(f"{options.folder} has no evaluation rows of its own. Name some with --data FILE.")
    result = compare(trained, rows, options.show)
    if options.json:  # JSON has no NaN, so it becomes null.
        for scores in filter(None, (result["base"], result["tuned"])):
            scores.update({key: None for key, value in scores.items() if not math.isfinite(value)})
        print(json.dumps(result, indent=2), file=options.json_file)
    else:
        show_answers(console := Console(highlight=False), result["answers"][: options.show])
        _show_scores(console, result)
    return 0
