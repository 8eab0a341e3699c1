"""A dry run: what a job would train on, and for how long, with no weights loaded and nothing written."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table
from rich.text import Text

from looptrainer._utils.errors import UsageError, printable
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune import _origin, _settings
from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._checks import check_installation, check_objective
from looptrainer.finetune._config import FinetuneConfig, output_folder
from looptrainer.finetune._data.collators import IGNORED
from looptrainer.finetune._data.prepared import PreparedData
from looptrainer.finetune._data.summary import counted
from looptrainer.finetune._folder import OutputFolder
from looptrainer.finetune._progress import ProgressChannel

_SHOWN, _CHARACTERS = 3, 600
_TEMPLATES = {
    "model": "the model's own",
    "file": "from the file",
    "none": "none: the texts are joined as they are",
    "fallback": "a plain one, as the model has none",
    None: "not used for plain text",
}


@contextmanager
def previewed(config: FinetuneConfig, channel: ProgressChannel, first_rows: int | None = None) -> Iterator[Preview]:
    """Prepare the data as a job would, and yield its summary. The temporary files last until the block ends."""
    config = _origin.with_model_settings(config, output_folder(config))
    check_installation(config)
    log_once = OnceLogger(enabled=True)

    @contextmanager
    def warned_of() -> Iterator[None]:
        try:
            yield
        except UsageError as refusal:
            log_once.warn(f"The job would be refused. {refusal}")

    with TemporaryDirectory(prefix="looptrainer-", ignore_cleanup_errors=True) as scratch:
        base, folder = PretrainedSource(config, channel), OutputFolder(Path(scratch), config)
        with warned_of():
            (real := OutputFolder(output_folder(config), config)).check_settings(base)
            folder = real
        data = PreparedData(config, base, folder.circumstances(first_rows), Path(scratch), channel, log_once)
        check_objective(data.objective)
        preview = Preview(folder.config, base, data, first_rows)
        if folder.resumes and first_rows is None:
            with warned_of():
                folder.check_examples(data)
                folder.check_length(preview.steps, log_once)
                log_once.info(f"The job would resume the run in {folder.path}.")
        yield preview


def _short(text: str) -> str:
    half = _CHARACTERS // 2
    return printable(text if len(text) <= _CHARACTERS else f"{text[:half]} ... {text[-half:]}")


def _statistics(lengths: NDArray[Any]) -> dict[str, int]:
    shares = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
    found = {name: int(np.quantile(lengths, share, method="inverted_cdf")) for name, share in shares.items()}
    return {**found, "total": int(lengths.sum(dtype=np.int64))}


class Preview:
    """A dry run's examples, statistics and plan, to be shown as text or as JSON."""

    def __init__(
        self, config: FinetuneConfig, base: PretrainedSource, data: PreparedData, first_rows: int | None
    ) -> None:
        self._data, self._tokenizer, counts, index = data, tokenizer_of(base.processor), data.summary, data.train.index
        rows = len(data.datasets()[0]) if config.packing else len(data.train)
        processes = int(os.environ.get("WORLD_SIZE", "1"))
        plan = _settings.plan(config, rows, processes)
        self.steps = plan.max_steps
        self._summary: dict[str, Any] = {
            "objective": data.objective,
            "formats": counts.formats,
            "chat_template": data.template.origin if data.has_chats else None,
            "max_length": base.max_length,
            "first_rows": first_rows,
            "rows": {
                "read": counts.read,
                "train": len(data.train),
                "eval": len(data.eval or ()),
                "eval_overlap": data.overlap,
                "duplicates": len(index) - len(np.unique(index["hash"])),
                "dropped_empty": counts.empty,
                "dropped_bad": counts.bad,
                "avoided": counts.avoided,
                "dropped_truncated": counts.too_long,
                "truncated": counts.shortened,
                "split": counts.split_up,
                "packed": rows if config.packing else None,
            },
            "left_out": counts.left_out,
            "eval_source": data.eval_origin,
            "tokens": {**_statistics(index["length"]), "trained": int(index["trained"].sum(dtype=np.int64))},
            "plan": {
                "steps": plan.max_steps,
                "steps_per_epoch": plan.updates_per_epoch,
                "rows_per_step": config.batch_size * config.gradient_accumulation_steps * processes,
                "processes": processes,
            },
        }

    def _spans(self, row: dict[str, Any]) -> Iterator[tuple[bool, str]]:
        """Yield each run of tokens as `(is_trained, text)`. The text is decoded, to show what the model gets."""
        pairs = zip(row["labels"], row["input_ids"], strict=True)
        for trained, span in groupby(pairs, lambda pair: pair[0] != IGNORED):
            yield trained, self._tokenizer.decode([token for _, token in span], clean_up_tokenization_spaces=False)

    def _avoided(self, row: dict[str, Any]) -> str:
        """A pair's rejected answer, or one with a bad verdict."""
        bad = [label for label in row["labels"] if label != IGNORED] if row["good"] is False else row["rejected"]
        return self._tokenizer.decode(bad, clean_up_tokenization_spaces=False) if bad else ""

    def write_json(self, file: TextIO) -> None:
        """Write the summary and then the examples, one at a time so that they needn't fit in memory."""
        file.write(json.dumps(self._summary, indent=2).removesuffix("\n}") + ',\n  "examples": [')
        separator = ""
        for split, store in (("train", self._data.train), ("eval", self._data.eval or ())):
            for row in store:
                trained = [text for is_trained, text in self._spans(row) if is_trained and row["good"] is not False]
                example = {"split": split, "text": row["text"], "trained": trained, "tokens": row["length"]}
                example |= {"avoided": avoided} if (avoided := self._avoided(row)) else {}
                file.write(f"{separator}\n    {json.dumps({**example, 'images': len(row['images'])})}")
                separator = ","
        file.write("\n  ]\n}\n")

    def show(self, console: Console) -> None:
        for number, row in enumerate(islice(self._data.train, _SHOWN), 1):
            fate, colour = ("avoided", "red") if row["good"] is False else ("trained", "green")
            console.print(Text(f"Example {number} ({row['length']} tokens; those in [[ ]] are {fate})", "bold"))
            shown = Text()
            for trained, whole in self._spans(row):
                shown.append(f"[[{_short(whole)}]]" if trained else _short(whole), colour if trained else "dim")
            if row["rejected"]:
                shown.append(f"\nand preferred to [[{_short(self._avoided(row))}]]", "red")
            shown.rstrip()
            console.print(shown, end="\n\n", soft_wrap=True)
        table = Table.grid(padding=(0, 2))
        for name, value in self._in_words().items():
            table.add_row(Text(name, "bold"), Text(printable(value)))
        console.print(table)

    def _in_words(self) -> dict[str, str]:
        summary = self._summary
        rows, tokens, plan = summary["rows"], summary["tokens"], summary["plan"]
        first = summary["first_rows"]
        return {
            **({"Read": f"only the first {counted(first)} of each file, so the job will differ"} if first else {}),
            "Format": ", ".join(summary["formats"]),
            "Objective": summary["objective"].upper()
            + (f", with {counted(rows['avoided'], 'bad answer')}" if rows["avoided"] else ""),
            "Chat template": _TEMPLATES[summary["chat_template"]],
            "Training": counted(rows["train"])
            + (f", {rows['duplicates']:,} of them duplicates" if rows["duplicates"] else "")
            + (f", packed into {rows['packed']:,}" if rows["packed"] else ""),
            "Evaluation": f"{counted(rows['eval'])} ({summary['eval_source']})" if rows["eval"] else "none",
            "Dropped": f"{rows['dropped_empty']:,} empty, {rows['dropped_bad']:,} marked as bad, "
            f"{rows['dropped_truncated']:,} longer than {summary['max_length']:,} tokens",
            "Left out": "; ".join(f"{thing} ({counted(n)})" for thing, n in islice(summary["left_out"].items(), 20))
            or "nothing",
            "Lengths": f"{tokens['min']:,} to {tokens['max']:,} tokens, median {tokens['median']:,}, 95% within "
            f"{tokens['p95']:,}; {counted(rows['split'])} split, {rows['truncated']:,} shortened",
            "Tokens": f"{tokens['total']:,}, of which {tokens['trained']:,} are trained",
            "Plan": f"{counted(plan['steps'], 'step')} of {counted(plan['rows_per_step'])}; "
            f"{counted(plan['steps_per_epoch'], 'step')} in an epoch",
        }
