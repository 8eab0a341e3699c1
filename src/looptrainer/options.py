"""`LoopOptions`: the switches that `TrainingArguments` doesn't have."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

__all__ = ["LoopOptions"]

LossReduction = Literal["rows", "labels", "tokens", "sum"] | Callable[[Any], Any]


def check_reduction(reduction: object, name: str) -> None:
    if not callable(reduction) and reduction not in ("rows", "labels", "tokens", "sum"):
        raise ValueError(
            f"{name} must be 'rows', 'labels', 'tokens', 'sum' or a function of the batch, not {reduction!r:.60}."
        )


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """The loop's switches. Give them as `LoopTrainer(..., loop_options=...)`, or as that class attribute.

    Attributes:
        max_seconds: Once `train()` has run this long, finish the update, save a checkpoint and stop.
        epoch_length: Updates in an epoch. The data runs on from one epoch to the next, and starts
            again when it ends.
        eval_on_start: Evaluate before the first update, on any release.
        max_eval_batches: Evaluate on at most this many batches per set and process.
        perplexity: Add `eval_perplexity`, from the cross-entropy averaged over all labelled tokens.
        eval_csv: Append every evaluation to this CSV file.
        save_trainable_only: Leave frozen weights out of checkpoints.
        sample_steps: Every this many updates, print generated text and append it to `_samples.jsonl`.
        sample_prompts: What to generate from. By default, the start of the update's first row.
        sample_tokens: The most tokens to generate for a sample.
        nonfinite: What a NaN or infinite gradient does. "skip" leaves the update out, and raises after ten
            in a row; "raise" raises at once; "stock" applies it.
        split_on_oom: Run a window that ran out of memory again in smaller pieces. For one process.
        background_save: Write a checkpoint's large files while training goes on.
        unpad: Skip padding and compute shared prefixes once, wherever that gives the same gradient.
        loss_reduction: What the whole loss is a mean over, in place of what the loop finds out: "rows", "labels",
            "tokens", "sum", or a function that counts a batch.
    """

    max_seconds: float | None = None
    epoch_length: int | None = None
    eval_on_start: bool = False
    max_eval_batches: int | None = None
    perplexity: bool = False
    eval_csv: str | os.PathLike[str] | None = None
    save_trainable_only: bool = False
    sample_steps: int | None = None
    sample_prompts: Sequence[str] = ()
    sample_tokens: int = 32
    nonfinite: Literal["skip", "raise", "stock"] = "skip"
    split_on_oom: bool = False
    background_save: bool = False
    unpad: bool = False
    loss_reduction: LossReduction | None = None

    def __post_init__(self) -> None:
        for name in ("epoch_length", "max_eval_batches", "sample_steps", "sample_tokens"):
            value = getattr(self, name)
            unset = value is None and name != "sample_tokens"
            self._require(name, unset or (type(value) is int and value > 0), "a whole number above 0")
        switches = ("eval_on_start", "perplexity", "save_trainable_only", "split_on_oom", "background_save", "unpad")
        for name in switches:
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("nonfinite", self.nonfinite in ("skip", "raise", "stock"), "'skip', 'raise' or 'stock'")
        if self.loss_reduction is not None:
            check_reduction(self.loss_reduction, "LoopOptions.loss_reduction")
        seconds, path, prompts = self.max_seconds, self.eval_csv, self.sample_prompts
        is_duration = isinstance(seconds, (int, float)) and not isinstance(seconds, bool) and seconds > 0
        self._require("max_seconds", seconds is None or is_duration, "a number above 0")
        self._require(
            "eval_csv", path is None or (isinstance(path, (str, os.PathLike)) and path != ""), "a file's path"
        )
        are_texts = isinstance(prompts, (list, tuple)) and all(isinstance(text, str) and text for text in prompts)
        self._require("sample_prompts", are_texts, "a list of texts, none empty")
        self._require("sample_steps", not prompts or self.sample_steps is not None, "set if sample_prompts is")
        object.__setattr__(self, "sample_prompts", tuple(prompts))

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"LoopOptions.{name} must be {wanted}, not {getattr(self, name)!r}.")
