"""A dry run: what a job would train on, and for how long, with no weights loaded and nothing written."""

from __future__ import annotations

import json
import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from looptrainer._utils.errors import UsageError, printable
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.models import tokenizer_of
from looptrainer._utils.plan import count_updates
from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._checks import check_installation
from looptrainer.finetune._config import FinetuneConfig, output_folder
from looptrainer.finetune._data.collators import IGNORED
from looptrainer.finetune._data.prepared import PreparedData
from looptrainer.finetune._data.split_reader import counted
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
def previewed(config: FinetuneConfig, channel: ProgressChannel) -> Iterator[Preview]:
    """Prepare the data as a job would, and yield its summary. The temporary files last until the block ends."""
    check_installation(config)
    log_once = OnceLogger(enabled=True)
    with TemporaryDirectory(prefix="looptrainer-", ignore_cleanup_errors=True) as scratch:
        base, folder = PretrainedSource(config, channel), None
        try:
            folder = OutputFolder(output_folder(config), config)
        except UsageError as refusal:
            log_once.warn(f"The job would be refused. {refusal}")
        started = (folder or OutputFolder(Path(scratch), config)).started
        data = PreparedData(config, base, started, Path(scratch), channel, log_once)
        if folder is not None and folder.resumes:
            try:
                folder.check_examples(data.train.digest)
                log_once.info(f"The job would resume the run in {folder.path}.")
            except UsageError as refusal:
                log_once.warn(f"The job would be refused. {refusal}")
        yield Preview(config, base, data)


def _statistics(lengths: Counter[int]) -> dict[str, int]:
    ordered = sorted(lengths)
    below = list(accumulate(lengths[length] for length in ordered))
    shares = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
    found = {name: ordered[bisect_left(below, share * below[-1])] for name, share in shares.items()}
    return {**found, "total": sum(length * count for length, count in lengths.items())}


class Preview:
    """A dry run's examples, statistics and plan, to be shown as text or as JSON."""

    def __init__(self, config: FinetuneConfig, base: PretrainedSource, data: PreparedData) -> None:
        self._data, self._tokenizer, reader = data, tokenizer_of(base.processor), data.reader
        rows = len(data.datasets()[0]) if config.packing else len(data.train)
        processes, accumulation = int(os.environ.get("WORLD_SIZE", "1")), config.gradient_accumulation_steps
        length = SimpleNamespace(
            max_steps=config.max_steps or -1,
            num_train_epochs=config.epochs or 1,
            gradient_accumulation_steps=accumulation,
        )
        plan = count_updates(length, math.ceil(rows / config.batch_size / processes))
        self._summary: dict[str, Any] = {
            "formats": reader.formats,
            "chat_template": data.template.origin if data.has_chats else None,
            "max_length": base.max_length,
            "rows": {
                "read": reader.read,
                "train": len(data.train),
                "eval": len(data.eval or ()),
                "dropped_empty": reader.empty,
                "dropped_truncated": reader.dropped_truncated,
                "truncated": reader.truncated,
                "packed": rows if config.packing else None,
            },
            "eval_source": data.eval_origin,
            "tokens": {**_statistics(data.train.lengths), "trained": data.train.labelled},
            "plan": {
                "steps": plan.max_steps,
                "steps_per_epoch": plan.updates_per_epoch,
                "rows_per_step": config.batch_size * accumulation * processes,
                "processes": processes,
            },
        }

    def _spans(self, row: dict[str, Any]) -> Iterator[tuple[bool, str]]:
        """Yield each run of tokens as `(is_trained, text)`. The text is decoded, to show what the model gets."""
        pairs = zip(row["labels"], row["input_ids"], strict=True)
        for trained, span in groupby(pairs, lambda pair: pair[0] != IGNORED):
            yield trained, self._tokenizer.decode([token for _, token in span], clean_up_tokenization_spaces=False)

    def write_json(self, file: TextIO) -> None:
        """Write the summary and then the examples, one at a time so that they needn't fit in memory."""
        file.write(json.dumps(self._summary, indent=2).removesuffix("\n}") + ',\n  "examples": [')
        separator = ""
        for split, store in (("train", self._data.train), ("eval", self._data.eval or ())):
            for row in store:
                trained = [text for is_trained, text in self._spans(row) if is_trained]
                example = {"split": split, "text": row["text"], "trained": trained, "tokens": row["length"]}
                file.write(f"{separator}\n    {json.dumps({**example, 'images': len(row['images'])})}")
                separator = ","
        file.write("\n  ]\n}\n")

    def show(self, console: Console) -> None:
        for number, row in enumerate(islice(self._data.train, _SHOWN), 1):
            console.print(Text(f"Example {number} ({row['length']} tokens; those in [[ ]] are trained)", "bold"))
            shown = Text()
            for trained, whole in self._spans(row):
                half = _CHARACTERS // 2
                text = printable(whole if len(whole) <= _CHARACTERS else f"{whole[:half]} ... {whole[-half:]}")
                shown.append(f"[[{text}]]" if trained else text, "green" if trained else "dim")
            shown.rstrip()
            console.print(shown, end="\n\n", soft_wrap=True)
        table = Table.grid(padding=(0, 2))
        for name, value in self._in_words().items():
            table.add_row(Text(name, "bold"), Text(printable(value)))
        console.print(table)

    def _in_words(self) -> dict[str, str]:
        summary = self._summary
        rows, tokens, plan = summary["rows"], summary["tokens"], summary["plan"]
        return {
            "Format": ", ".join(summary["formats"]),
            "Chat template": _TEMPLATES[summary["chat_template"]],
            "Training": counted(rows["train"]) + (f", packed into {rows['packed']:,}" if rows["packed"] else ""),
            "Evaluation": f"{counted(rows['eval'])} ({summary['eval_source']})" if rows["eval"] else "none",
            "Dropped": f"{rows['dropped_empty']:,} empty, {rows['dropped_truncated']:,} cut off before the answer",
            "Lengths": f"{tokens['min']:,} to {tokens['max']:,} tokens, median {tokens['median']:,}, 95% within "
            f"{tokens['p95']:,}; {counted(rows['truncated'])} cut at {summary['max_length']:,}",
            "Tokens": f"{tokens['total']:,}, of which {tokens['trained']:,} are trained",
            "Plan": f"{counted(plan['steps'], 'step')} of {counted(plan['rows_per_step'])}; "
            f"{counted(plan['steps_per_epoch'], 'step')} in an epoch",
        }
