"""Prepare a job's training and evaluation sets, and their collator."""

from __future__ import annotations

import datetime
import pkgutil
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data import collators
from looptrainer.finetune._data.sources import EVAL_SPLITS, Source, Table
from looptrainer.finetune._data.split_reader import SplitReader, counted
from looptrainer.finetune._data.store import ExampleStore
from looptrainer.finetune._data.template import Template
from looptrainer.finetune._data.tokens import Encoder
from looptrainer.finetune._progress import ProgressChannel

_MIN_EVAL_ROWS, _MAX_EVAL_ROWS, _EVAL_SHARE, _MIN_ROWS_TO_HOLD_OUT = 16, 128, 0.05, 32


class PreparedData:
    """The tokenized training and evaluation sets, whose files are in `scratch`.

    Attributes:
        reader: The reader of the training split. Its counts include the rows that were then held out.
        eval_origin: Where the evaluation rows came from, in words.
    """

    def __init__(
        self,
        config: FinetuneConfig,
        base: PretrainedSource,
        now: datetime.datetime,
        scratch: Path,
        channel: ProgressChannel,
        log_once: OnceLogger,
    ) -> None:
        self._config, self._base, self._scratch, self._channel, self._log_once = (
            config,
            base,
            scratch,
            channel,
            log_once,
        )
        self._custom_collator = _resolved(config.data_collator)
        source = Source(config.data, config.subset, config, channel, log_once)
        split = config.split or (source.splits[0] if len(source.splits) == 1 else "train")
        tables, named = source.tables(split), self._named(source, split)
        self.template = Template(base.processor, config, now)
        self._encoder = Encoder(base.processor, base.is_vision_model, self.template, config, base.max_length)
        self.reader = self._new_reader()
        self.train = self.reader.store(tables, scratch / "all")
        self.reader.report_dropped("training")
        if self.template.origin == "fallback" and self.has_chats:
            log_once.warn("The model has no chat template, so turns are headed '### User:' and '### Assistant:'.")
        self.eval: ExampleStore | None = None
        self.eval_origin = "none"
        if named:
            self._evaluate_on(named, fewest=0)
        elif config.evaluate:
            others = (name for name in EVAL_SPLITS if name in source.splits and name not in split)
            if not any(self._evaluate_on(source.tables(name), _MIN_EVAL_ROWS) for name in others):
                self._hold_out()

    @property
    def has_chats(self) -> bool:
        return self.reader.formats != ["text"]

    def _new_reader(self) -> SplitReader:
        return SplitReader(self._encoder, self._config, self._base.max_length, self._channel, self._log_once)

    def _named(self, source: Source, trained: str) -> list[Table]:
        config = self._config
        if config.eval_data is None:
            if config.eval_split == trained:
                raise UsageError(f"eval_split is {trained!r}, which is trained on. Name another split.")
            return source.tables(config.eval_split) if config.eval_split else []
        eval_source = Source(config.eval_data, None, config, self._channel, self._log_once)
        fitting = [name for name in EVAL_SPLITS if name in eval_source.splits and not eval_source.is_files]
        splits = [config.eval_split] if config.eval_split else fitting[:1] or eval_source.splits
        return [table for name in splits for table in eval_source.tables(name)]

    def _evaluate_on(self, tables: list[Table], fewest: int) -> bool:
        reader, name = self._new_reader(), ", ".join(table.name for table in tables)
        store = reader.store(tables, self._scratch / "eval")
        if reader.read < fewest:
            self._log_once.warn(f"{name} is not used: it has under {fewest} rows. Name it to evaluate on it anyway.")
            return False
        reader.report_dropped("evaluation")
        self.eval, self.eval_origin = store, name
        return True

    def _hold_out(self) -> None:
        whole = self.train
        if len(whole) < _MIN_ROWS_TO_HOLD_OUT:
            self._log_once.warn(f"There is no evaluation, as {counted(len(whole))} are too few to hold some out.")
            return
        count = min(max(round(_EVAL_SHARE * len(whole)), _MIN_EVAL_ROWS), _MAX_EVAL_ROWS)
        chosen, held = set(random.Random(self._config.seed).sample(range(len(whole)), count)), []

        def rest() -> Iterator[dict[str, Any]]:
            for index, row in enumerate(whole):
                self._channel.check()
                if index in chosen:
                    held.append(row)
                else:
                    yield row

        self.train = ExampleStore(self._scratch / "train", rest())
        self.eval, self.eval_origin = ExampleStore(self._scratch / "eval", held), "held out"
        whole.delete()

    def datasets(self) -> tuple[Any, Any]:
        """The training and the evaluation dataset. The second is never packed, so its loss is the same either way."""
        train = self.train.dataset(self._base.max_length if self._config.packing else None)
        return train, self.eval.dataset() if self.eval else None

    def collate(self, rows: collators.Rows) -> Any:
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
