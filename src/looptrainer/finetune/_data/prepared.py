"""Prepare a job's training and evaluation sets, and their collator."""

from __future__ import annotations

import datetime
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._config import FinetuneConfig, as_tuple, output_folder
from looptrainer.finetune._data import collators, files, held_out
from looptrainer.finetune._data.examples import ExampleReader
from looptrainer.finetune._data.sources import Source, Table
from looptrainer.finetune._data.store import ExampleStore
from looptrainer.finetune._data.summary import counted
from looptrainer.finetune._progress import ProgressChannel

HELD_OUT = "held out"
_FEWEST_EVAL_ROWS = 16


@dataclass(frozen=True)
class Circumstances:
    """What the examples depend on besides the config.

    Attributes:
        started: The day that a template writes.
        holds_out_as_format_1: The run began with that format's choice of held-out rows.
        has_held_out: Whether the resumed run has held rows out. It keeps to that, whatever it now evaluates on.
        first_rows: For a preview, how many rows of each table are read.
    """

    started: datetime.datetime
    holds_out_as_format_1: bool = False
    has_held_out: bool | None = None
    first_rows: int | None = None


class PreparedData:
    """The tokenized training and evaluation sets. Files that are not cached are in `scratch`.

    Attributes:
        summary: That of the training split. Its counts include the rows that were then held out.
        objective: What they are for: sft, dpo or kto.
        eval_origin: Where the evaluation rows came from, in words.
        overlap: How many evaluation examples are among the training examples too.
    """

    def __init__(
        self,
        config: FinetuneConfig,
        base: PretrainedSource,
        circumstances: Circumstances,
        scratch: Path,
        channel: ProgressChannel,
        log_once: OnceLogger,
    ) -> None:
        self._config, self._base, self._circumstances = config, base, circumstances
        self._log_once = log_once
        self._custom_collator = _resolved(config.data_collator)
        self._reader = reader = ExampleReader(
            config, base, circumstances.started, circumstances.first_rows, scratch, channel, log_once
        )
        others = [output_folder(config), *as_tuple(config.eval_data or ()), config.model]
        source = reader.source(config.data, config.subset, others)
        split = self._training_split(source)
        tables, named = source.tables(split), self._named(source, split)
        self.template, (self.train, self.summary) = reader.template, reader.read(tables)
        self.objective = reader.objective
        if self.objective == "kto" and config.batch_size < 2:
            raise UsageError("KTO compares the answers of a micro-batch. Give a batch_size of 2 or more.")
        self.summary.report("training", base.max_length, log_once)
        if self.template.origin == "fallback" and self.has_chats:
            log_once.warn("The model has no chat template, so turns are headed '### User:' and '### Assistant:'.")
        if config.system_prompt and "text" in self.summary.formats:
            log_once.warn("system_prompt is left out of plain texts, which have no turns.")
        self.eval: ExampleStore | None = None
        self.eval_origin, self.overlap = "none", 0
        self.holds_out = False
        self._choose_evaluation(source, split, named)

    @property
    def has_chats(self) -> bool:
        return not {*self.summary.formats} <= {"text", "pairs of text"}

    def _training_split(self, source: Source) -> str:
        if self._config.split or len(source.splits) > 1:
            split = self._config.split or "train"
        elif (split := source.splits[0]) != "train" and source.is_one_file:
            self._log_once.warn(f"{source.name} is named as {split} data. It is trained on, as it is the only file.")
        elif files.split_of(split) != "train":
            raise UsageError(f"{source.name} has only {split} data. To train on that anyway, give --split {split}.")
        if source.is_files and (aside := [name for name in source.splits if name not in split.split("+")]):
            names = files.listing([table.name for name in aside for table in source.tables(name)])
            everything = "+".join(source.splits)
            self._log_once.warn(f"Not trained on, by their names: {names}. To change that, give --split {everything}.")
        return split

    # Evaluation

    def _named(self, source: Source, trained: str) -> list[Table]:
        config = self._config
        if config.eval_data is None:
            if config.eval_split in trained.split("+"):
                raise UsageError(f"eval_split is {config.eval_split!r}, which is trained on. Name another split.")
            return source.tables(config.eval_split) if config.eval_split else []
        return self._reader.evaluation_tables(
            config.eval_data, config.eval_split, [output_folder(config), config.model]
        )

    def _choose_evaluation(self, source: Source, trained: str, named: list[Table]) -> None:
        has_held_out = self._circumstances.has_held_out
        if has_held_out:
            self._hold_out()
        if named:
            self._evaluate_on(named, fewest=0)
        elif not self._config.evaluate:
            self.eval, self.eval_origin = None, "none"
        else:
            others = (name for name in files.EVAL_SPLITS if name in source.splits and name not in trained.split("+"))
            if not any(self._evaluate_on(source.tables(name), _FEWEST_EVAL_ROWS) for name in others):
                if has_held_out is None:
                    self._hold_out()
                elif not has_held_out:
                    self._log_once.warn("There is no evaluation, as this run has been trained on all of its rows.")
        if self.eval is not None:
            self.overlap = int(np.isin(self.eval.index["group"], self.train.index["group"]).sum())
        if self.eval is not None and self.overlap:
            self._log_once.warn(
                f"The evaluation overlaps with the training data: {self.overlap:,} of its {counted(len(self.eval))} "
                "are trained on too, so its loss will look better than it is."
            )

    def _evaluate_on(self, tables: list[Table], fewest: int) -> bool:
        (store, summary), name = self._reader.read(tables), ", ".join(table.name for table in tables)
        if max(summary.read, len(store)) < min(fewest, self._circumstances.first_rows or fewest):
            self._log_once.warn(f"{name} is not used: it has under {fewest} rows. Name it to evaluate on it anyway.")
            return False
        summary.report("evaluation", self._base.max_length, self._log_once)
        self.eval, self.eval_origin = store, name
        return True

    def _hold_out(self) -> None:
        whole, is_format_1 = self.train, self._circumstances.holds_out_as_format_1
        if len(whole) < held_out.FEWEST_ROWS:
            self._log_once.warn(
                f"There is no evaluation, as none can be held out of only {counted(len(whole), 'example')}."
            )
            return
        train, held = (held_out.hold_out_as_format_1 if is_format_1 else held_out.hold_out)(whole, self._config.seed)
        if not len(held):
            self._log_once.warn("There is no evaluation, as too few rows differ from each other to hold some out.")
            return
        self.train, self.eval, self.eval_origin, self.holds_out = train, held, HELD_OUT, True
        copies = len(whole) - len(train) - len(held)
        duplicates = f", and {counted(copies, 'duplicate')} of those left out" if copies else ""
        self._log_once.info(f"{len(held):,} of {counted(len(whole))} are held out for evaluation{duplicates}.")

    # For the trainer

    def datasets(self) -> tuple[Any, Any]:
        """The training and the evaluation dataset. The second is never packed, so its loss is the same either way."""
        train = self.train.dataset(self._base.max_length if self._config.packing else None)
        if self.objective == "kto":  # TRL reads it in order, and the file may have all the good answers first.
            train = train.shuffle(self._config.seed, keep_in_memory=True)
        return train, self.eval.dataset() if self.eval else None

    def collate(self, rows: collators.Rows) -> Any:
        if self.objective != "sft":
            return collators.preference_batch(rows, tokenizer_of(self._base.processor).pad_token_id)
        rows = [{"images": [], **row} for row in rows]
        if self._custom_collator is not None:
            return collators.custom_batch(rows, self._custom_collator)
        if any(row["images"] for row in rows):
            return collators.picture_batch(rows, self._base.processor, self._base.max_length)
        return collators.text_batch(rows, tokenizer_of(self._base.processor).pad_token_id)


def _resolved(collator: Any) -> Callable[..., Any] | None:
    try:
        found = pkgutil.resolve_name(collator) if isinstance(collator, str) else collator
    except Exception as error:  # The user's module may raise anything.
        raise UsageError(f"data_collator {collator!r} can't be imported ({error}). Is it on PYTHONPATH?") from error
    if found is not None and (not callable(found) or isinstance(found, type)):
        raise UsageError(
            f"data_collator must be a function or an instance that takes a list of examples, not {found!r}."
        )
    return found
