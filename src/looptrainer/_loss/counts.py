"""What a mean is taken over: rows, labels, or any number that can be computed from a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from looptrainer._utils.batches import count_labels, count_rows, has_token_labels


@dataclass(frozen=True, eq=False)
class Count:
    """The denominator of a mean.

    Attributes:
        name: It is the same in every micro-batch and on every process.
        words: What the log calls it.
        predict: Computes it from any batch without running the model, if that can be done.
        measure: Gives its value in the micro-batch that it was seen in. Without this, `predict` is known to be right.
        guarded: Gives what the loss really divided by, if it kept the count from zero.
        identity: Within a micro-batch it is equal for one count that is used several times, as by a loop over chunks.
        any_shape: `predict` has no size of one batch built in, so it is right for all if it is right for some.
    """

    name: str
    words: str
    predict: Callable[[Any], Any] | None
    measure: Callable[[], Any] | None = None
    any_shape: bool = True
    guarded: Callable[[], Any] | None = None
    identity: object = None

    def of(self, batch: Any) -> Any:
        """Its value in the batch that it was seen in."""
        if self.measure is not None:
            return self.measure()
        assert self.predict is not None
        return self.predict(batch)


def _count_tokens(batch: Any) -> torch.Tensor | int:
    tokens: torch.Tensor | int = (
        batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].numel()
    )
    return tokens


# The name of a count that has no recipe begins with this.
MEASURED = "measured"
ROWS = Count("rows", "rows", count_rows)
NOTHING = Count("nothing", "nothing", lambda batch: 0)
MICRO_BATCHES = Count("micro-batches", "micro-batches of equal weight", lambda batch: 1)
_TOKENS = Count("tokens", "tokens that are not padding", _count_tokens)
_LABELS = {shift: Count("labels", "labels", partial(count_labels, shift=shift)) for shift in (False, True)}


def _name_of(function: Any) -> str:
    """A loop over tasks makes a new function for each, and they differ only in the values that they hold."""
    held = [*getattr(function, "args", ()), *getattr(function, "keywords", {}).values()]
    function = getattr(function, "func", function)
    held += getattr(function, "__defaults__", None) or ()
    held += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    line = function.__code__.co_firstlineno if hasattr(function, "__code__") else ""
    return f"{line} {[each for each in held if isinstance(each, (int, str))]}"


def declared_count(reduction: Any, shift: bool) -> Count:
    """The count that a user has named, or has given as a function of the batch."""
    if callable(reduction):
        return Count(f"declared {_name_of(reduction)}", "the count that was declared", reduction)
    return {"rows": ROWS, "tokens": _TOKENS, "labels": _LABELS[shift]}[str(reduction)]


def usual_count(batch: Any, shift: bool) -> Count:
    """What a number is taken to be a mean over where nothing more is known."""
    return _LABELS[shift] if has_token_labels(batch) else ROWS
