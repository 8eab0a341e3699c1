"""The rows to train on and to evaluate on, ready for the trainer."""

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
from looptrainer.finetune._base import Base
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data import collators
from looptrainer.finetune._data.intake import Intake, counted
from looptrainer.finetune._data.sources import EVAL_SPLITS, Source, Table
from looptrainer.finetune._data.store import Store
from looptrainer.finetune._data.template import Template
from looptrainer.finetune._data.tokens import Encoder
from looptrainer.finetune._progress import Line

_FEWEST, _MOST, _SHARE, _FEWEST_TO_DIVIDE = 16, 128, 0.05, 32


class Prepared:
    """Its files are in `scratch`.

    Attributes:
        intake: What became of the rows for training, those held out included.
        eval_origin: In words.
    """

    def __init__(
        self,
        config: FinetuneConfig,
        base: Base,
        now: datetime.datetime,
        scratch: Path,
        line: Line,
        log_once: OnceLogger,
    ) -> None:
        self._config, self._base, self._scratch, self._line, self._log_once = config, base, scratch, line, log_once
        self._own_collator = _resolved(config.data_collator)
        source = Source(config.data, config.subset, config, line, log_once)
        split = config.split or (source.splits[0] if len(source.splits) == 1 else "train")
        tables, named = source.tables(split), self._named(source, split)
        self.template = Template(base.processor, config, now)
        self._encoder = Encoder(base.processor, base.sees, self.template, config, base.max_length)
        self.intake = self._intake()
        self.train = self.intake.store(tables, scratch / "all")
        self.intake.account("training")
        if self.template.origin == "fallback" and self.has_chats:
            log_once.warn("The model has no chat template, so turns are headed '### User:' and '### Assistant:'.")
        self.eval: Store | None = None
        self.eval_origin = "none"
        if named:
            self._evaluate_on(named, fewest=0)
        elif config.evaluate:
            others = (name for name in EVAL_SPLITS if name in source.splits and name not in split)
            if not any(self._evaluate_on(source.tables(name), _FEWEST) for name in others):
                self._hold_out()

    @property
    def has_chats(self) -> bool:
        return self.intake.formats != ["text"]

    def _intake(self) -> Intake:
        return Intake(self._encoder, self._config, self._base.max_length, self._line, self._log_once)

    def _named(self, source: Source, trained: str) -> list[Table]:
        config = self._config
        if config.eval_data is None:
            if config.eval_split == trained:
                raise UsageError(f"eval_split is {trained!r}, which is trained on. Name another split.")
            return source.tables(config.eval_split) if config.eval_split else []
        own = Source(config.eval_data, None, config, self._line, self._log_once)
        fitting = [name for name in EVAL_SPLITS if name in own.splits and not own.is_files]
        splits = [config.eval_split] if config.eval_split else fitting[:1] or own.splits
        return [table for name in splits for table in own.tables(name)]

    def _evaluate_on(self, tables: list[Table], fewest: int) -> bool:
        intake, name = self._intake(), ", ".join(table.name for table in tables)
        store = intake.store(tables, self._scratch / "eval")
        if intake.read < fewest:
            self._log_once.warn(f"{name} is not used: it has under {fewest} rows. Name it to evaluate on it anyway.")
            return False
        intake.account("evaluation")
        self.eval, self.eval_origin = store, name
        return True

    def _hold_out(self) -> None:
        whole = self.train
        if len(whole) < _FEWEST_TO_DIVIDE:
            self._log_once.warn(f"There is no evaluation, as {counted(len(whole))} are too few to hold some out.")
            return
        count = min(max(round(_SHARE * len(whole)), _FEWEST), _MOST)
        chosen, held = set(random.Random(self._config.seed).sample(range(len(whole)), count)), []

        def rest() -> Iterator[dict[str, Any]]:
            for index, row in enumerate(whole):
                self._line.check()
                if index in chosen:
                    held.append(row)
                else:
                    yield row

        self.train = Store(self._scratch / "train", rest())
        self.eval, self.eval_origin = Store(self._scratch / "eval", held), "held out"
        whole.delete()

    def datasets(self) -> tuple[Any, Any]:
        """Rows for evaluation are never packed, so that its loss doesn't depend on that."""
        train = self.train.dataset(self._base.max_length if self._config.packing else None)
        return train, self.eval.dataset() if self.eval else None

    def collate(self, rows: collators.Rows) -> Any:
        rows = [{"images": [], **row} for row in rows]
        if self._own_collator is not None:
            return collators.custom_batch(rows, self._own_collator)
        if any(row["images"] for row in rows):
            return collators.picture_batch(rows, self._base.processor, self._base.max_length)
        return collators.text_batch(rows, tokenizer_of(self._base.processor).pad_token_id)


def _resolved(collator: Any) -> Callable[..., Any] | None:
    try:
        found = pkgutil.resolve_name(collator) if isinstance(collator, str) else collator
    except Exception as error:  # in the user's module
        raise UsageError(f"data_collator {collator!r} can't be imported ({error}). Is it on PYTHONPATH?") from error
    if found is not None and (not callable(found) or isinstance(found, type)):
        raise UsageError(
            f"data_collator must be a function or an instance that takes a list of examples, not {found!r}."
        )
    return found
