"""`load_examples`: a job's reader, for a trainer of your own."""

from __future__ import annotations

import datetime
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from looptrainer._utils.errors import UsageError, nearest, require_extra
from looptrainer._utils.logging import OnceLogger
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._progress import ProgressChannel

# A template may write the date, and a run that is resumed on another day must get the same rows.
_DAY = datetime.datetime(2025, 1, 1)
_NOT_FOR_TOKENS = "objective", "packing", "data_collator"
_OPTIONS = [item.name for item in fields(FinetuneConfig) if item.metadata["group"] == "data"]
_OPTIONS = [name for name in _OPTIONS if name not in _NOT_FOR_TOKENS]
_OPTIONS += ["seed", "revision", "trust_remote_code", "processor_options"]


def load_examples(model: str, data: Any, part: Literal["train", "eval"] = "train", **options: Any) -> Any:
    """Read, render and tokenize data as a `FinetuneJob` does. It loads no weights.

    Args:
        model: The model whose tokenizer and chat template are used, by its name or its folder.
        data: As for `FinetuneConfig`.
        part: "eval" gives the rows that a job would evaluate on, which are never among those of "train".
        **options: `FinetuneConfig`'s options for the data and the tokenizer, such as `columns` and `max_length`.

    Returns:
        A `datasets.Dataset` with `input_ids` and `labels`, or `None` if there are no rows to evaluate on.
    """
    require_extra("finetune")
    from looptrainer.finetune._base import PretrainedSource
    from looptrainer.finetune._data.prepared import Circumstances, PreparedData
    from looptrainer.finetune._origin import with_prompt_settings

    if part not in ("train", "eval"):
        raise UsageError(f"part must be 'train' or 'eval', not {part!r}.")
    if name := min(options.keys() - _OPTIONS, default=None):
        raise UsageError(f"{name!r} is not an option of load_examples.{nearest(name, _OPTIONS)}")
    config = with_prompt_settings(FinetuneConfig(model=model, data=data, objective="sft", **options))
    channel = ProgressChannel([])
    with TemporaryDirectory(prefix="looptrainer-", ignore_cleanup_errors=True) as scratch:
        base, circumstances = PretrainedSource(config, channel), Circumstances(_DAY)
        prepared = PreparedData(config, base, circumstances, Path(scratch), channel, OnceLogger(part == "train"))
        if (store := prepared.train if part == "train" else prepared.eval) is None:
            return None
        if store.index["pictures"].any():
            raise UsageError("load_examples gives only tokens, and these rows have pictures. Use looptrainer finetune.")
        return store.dataset(in_memory=store.folder.is_relative_to(scratch)).select_columns(["input_ids", "labels"])
