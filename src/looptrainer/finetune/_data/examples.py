"""Turn data files into tokenized examples, by way of the cache."""

from __future__ import annotations

import datetime
import hashlib
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data import files
from looptrainer.finetune._data.cache import ExampleCache
from looptrainer.finetune._data.preferences import HasPairs
from looptrainer.finetune._data.sources import Source, Table
from looptrainer.finetune._data.split_reader import SplitReader
from looptrainer.finetune._data.store import ExampleStore
from looptrainer.finetune._data.summary import Summary, counted
from looptrainer.finetune._data.template import Template
from looptrainer.finetune._data.tokens import Encoder
from looptrainer.finetune._progress import ProgressChannel

# The fields of the config that decide which examples a row becomes. The template's are a part of its text.
READING = "columns", "ignore", "prompt_template", "system_prompt", "chat_template_kwargs", "encoding"
_TOKENIZING = "completions_only", "packing", "processor_options"


class ExampleReader:
    """Files that are not cached are in `scratch`. A template writes the day `started`.

    Attributes:
        objective: The config's. If that is "auto", the first rows that are read decide it.
    """

    def __init__(
        self,
        config: FinetuneConfig,
        base: PretrainedSource,
        started: datetime.datetime,
        first_rows: int | None,
        scratch: Path,
        channel: ProgressChannel,
        log_once: OnceLogger,
    ) -> None:
        self._config, self._base, self._first_rows, self._channel = config, base, first_rows, channel
        self._cache = ExampleCache(config.cache and first_rows is None, scratch, channel, log_once)
        self._started, self._log_once, self.objective = started, log_once, config.objective

    @cached_property
    def template(self) -> Template:
        return Template(self._base.processor, self._config, self._started)

    def source(self, names: Any, subset: str | None, excluded: Sequence[Any]) -> Source:
        paths = [Path(each).expanduser().resolve() for each in excluded]
        return Source(names, subset, paths, self._config, self._channel, self._log_once)

    def evaluation_tables(self, names: Any, split: str | None, excluded: Sequence[Any]) -> list[Table]:
        """All of some files, or a dataset's first split that is named as evaluation data."""
        source = self.source(names, None, excluded)
        fitting = [name for name in files.EVAL_SPLITS if name in source.splits and not source.is_files]
        return [table for name in ([split] if split else fitting[:1] or source.splits) for table in source.tables(name)]

    def read(self, tables: list[Table]) -> tuple[ExampleStore, Summary]:
        try:
            store, summary = self._read(tables)
        except HasPairs:
            self.objective = "dpo"
            self._log_once.info("These rows are preference pairs, so the objective is DPO.")
            return self._read(tables)
        if self.objective != "auto":
            return store, summary
        self.objective = "kto" if summary.bad and len(store) else "sft"
        if self.objective == "sft":
            return store, summary
        self._log_once.warn(
            f"{counted(summary.bad, 'answer')} of {summary.read:,} are marked as bad, so the objective is KTO, which "
            "learns to avoid them. To leave them out and imitate the others, give --objective sft."
        )
        return self._read(tables)

    def _read(self, tables: list[Table]) -> tuple[ExampleStore, Summary]:
        config, base = self._config, self._base
        if self.objective in ("dpo", "kto") and (config.packing or config.data_collator or not config.completions_only):
            raise UsageError(
                f"{self.objective.upper()} takes neither packing, a data_collator nor --no-completions-only. Drop "
                "that option, or give --objective sft."
            )

        def ingredients() -> list[Any]:
            self._channel.publish(message=f"Reading {tables[0].name}")
            return [self.objective, self._how_rows_are_read, *((table.name, table.identity()) for table in tables)]

        encoder = Encoder(base.processor, base.is_vision_model, self.template, config, base.max_length)
        reader = SplitReader(encoder, config, self.objective, self._channel, self._log_once)
        return self._cache.get(ingredients, partial(reader.write, tables, first_rows=self._first_rows))

    @cached_property
    def _how_rows_are_read(self) -> list[Any]:
        config, processor, tokenizer = self._config, self._base.processor, tokenizer_of(self._base.processor)
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else repr((tokenizer, tokenizer.get_vocab()))
        return [
            {name: getattr(config, name) for name in (*READING, *_TOKENIZING)},
            (self._base.max_length, bool(config.data_collator), self.template.origin, self.template.source),
            (hashlib.sha256(rules.encode()).hexdigest(), tokenizer.special_tokens_map, tokenizer("a b").input_ids),
            None if processor is tokenizer else (processor.to_dict(), processor.image_processor.to_dict()),
        ]
