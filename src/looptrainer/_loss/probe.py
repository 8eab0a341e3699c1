"""Decide what a term is where its trace leaves a doubt, by running the loss on some rows and on those rows twice.

A trace can't tell `losses.sum() / 2` from `losses.sum() / len(losses)` in a batch of two, and it can't see into a
kernel. With each row doubled, a sum doubles and a mean stays as it is.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from looptrainer._loss.counts import MEASURED, ROWS, Count
from looptrainer._loss.terms import Factor, Kind, Term, product
from looptrainer._utils.batches import count_rows, has_token_labels

NumbersRead = Sequence[tuple[float, Term]]
DOUBT = "doubt"  # The key of a doubtful term begins with this.
# How much a sum and a mean grow when each row is doubled. The ranges allow for a loss that draws random numbers.
_AS_A_SUM, _AS_A_MEAN = (1.6, 2.4), (0.7, 1.3)
_EPSILON = 1e-3
DECLARE = (
    'Declare it where it is computed: loss = looptrainer.declare_reduction(loss, "labels"), or "rows", "tokens" or '
    '"sum". For a model\'s own loss, give the trainer LoopOptions(loss_reduction="labels").'
)


class Undecided(RuntimeError):
    """A term's weight can't be established."""


def undecided(cause: str) -> Undecided:
    return Undecided(f"The loss can't be weighted for gradient accumulation, as {cause}. {DECLARE}")


def _plain(factors: Sequence[Factor]) -> list[tuple[float, int]]:
    """Those that are Python numbers, with their powers."""
    return [(factor.number, factor.power) for factor in factors if not torch.is_tensor(factor.number)]


def is_doubtful(term: Term, rows: int, numbers_read: NumbersRead) -> bool:
    if term.is_declared or term.kind not in (Kind.SUM, Kind.MEAN, Kind.HIDDEN):
        return False
    if term.kind is not Kind.MEAN:
        return True
    # A mean that is multiplied by its own count is a sum, and a loop over one row divides by 1.
    counts = {rows, *(number for number, _ in numbers_read)}
    numbers = _plain(term.factors)
    by_count = any(type(number) is int and number in counts and (power > 0 or number == 1) for number, power in numbers)
    return by_count or bool(numbers and any(meaning.kind is Kind.SHARE for _, meaning in numbers_read))


def divided_by_label_count(term: Term, numbers_read: NumbersRead) -> bool:
    """Whether it was divided by `num_items_in_batch` as a Python number."""
    counts = [number for number, meaning in numbers_read if meaning.kind is Kind.SHARE]
    return any(power < 0 and number in counts for number, power in _plain(term.factors))


def as_mean(term: Term, factors: Sequence[Factor], numbers_read: NumbersRead) -> Term:
    """For a sum with `factors` that go with the batch. What they divide it by is the mean's count."""
    first = factors[0]
    used = 1 / abs(product(factors))
    # A loop over rows may divide each of them, or their total. It is one count wherever it is the same number.
    identity = first.count.identity if first.count else (first.site, used) if term.by_row else first
    count = Count(f"{MEASURED} {first.site}", f"the number that divides it in {first.site}", None, lambda: used, False)
    if first.count is not None and len(factors) == 1:
        count = replace(count, measure=first.count.measure)
    elif known := _known_divisor(term, factors, numbers_read):
        number, source = known
        predict = source.predict and _times(source.predict, used / number if number else 1)
        count = replace(count, words=source.words, predict=predict, measure=lambda: used if number else 0)
    elif first.equals_rows and len(factors) == 1:
        count = replace(count, words="rows", predict=count_rows)
    return replace(term, kind=Kind.MEAN, count=replace(count, guarded=lambda: used, identity=identity))


def _times(predict: Callable[[Any], Any], factor: Any) -> Callable[[Any], Any]:
    return lambda batch: predict(batch) * factor


def _known_divisor(term: Term, factors: Sequence[Factor], numbers_read: NumbersRead) -> tuple[float, Count] | None:
    divisors = [number if power < 0 else 1 / number for number, power in _plain(factors)]
    read = [(number, meaning.count) for number, meaning in numbers_read if meaning.count is not None]
    for number, count in sorted(read, key=lambda each: each[0] != 0):
        # A count of 0 is guarded by max(count, 1) or by an epsilon, and the sum over it is 0.
        guards = (number,) if number else (0, 1) if term.value is None or not term.value else ()
        if any(math.isclose(divisor, each, abs_tol=_EPSILON) for divisor in divisors for each in guards):
            return number, count
    sizes = [(size, count) for size, count in term.sizes if size in divisors]
    return sizes[0] if sizes and sizes[0][1] is not ROWS else None


@dataclass
class Observation:
    """The terms of one run of the loss, by their keys, each with its value."""

    terms: dict[str, Term]
    numbers_read: NumbersRead


def sample_batches(batch: Any, whole: bool) -> tuple[Any, Any]:
    """Some of the batch's rows, and those rows twice. Unless it is `whole`, they need no more memory than the batch."""
    if not isinstance(batch, (Mapping, list)):
        raise undecided("a term may be a sum or a mean, and batches that are not dicts can't be tried on fewer rows")
    rows = count_rows(batch)
    kept = rows if rows < 4 or whole else rows // 4 * 2

    def cut(value: Any, times: int) -> Any:
        if isinstance(value, Mapping):
            columns: Any = copy.copy(value)
            columns.update({key: cut(item, times) for key, item in value.items()})
            return columns
        if torch.is_tensor(value) and value.ndim:
            return (
                torch.cat([value[:kept] if len(value) == rows else value] * times) if len(value) % rows == 0 else value
            )
        return list(value[:kept]) * times if isinstance(value, (list, tuple)) and len(value) == rows else value

    columns = batch.values() if isinstance(batch, Mapping) else ()
    if any(torch.is_tensor(value) and value.ndim and len(value) != rows for value in columns):
        kept = rows  # A column with several entries per row can only be repeated whole.
    return cut(batch, 1), cut(batch, 2)


Verdict = Callable[[Term, NumbersRead], Term]


def verdict(key: str, term: Term, seen: Sequence[str], once: Observation, twice: Observation, batch: Any) -> Verdict:
    """How to read the doubtful `term` in this and every later micro-batch. `seen` has the keys of the real run."""
    if key in once.terms and key in twice.terms:
        return _by_growth(once.terms[key], twice.terms[key], batch)
    # The probe has seen other terms in its place: those inside compiled code, or those of a loop over several rows.
    inner = {name: each for name, each in twice.terms.items() if name not in seen and each.kind is not Kind.CONSTANT}
    if term.kind is Kind.MEAN and not any(each.by_row and each.kind is Kind.SUM for each in inner.values()):
        return lambda term, _: term  # Its factor was a constant that happened to equal its rows.
    found = []
    for name, each in inner.items():
        if name.startswith(DOUBT) and name in once.terms:
            each = _by_growth(once.terms[name], each, batch)(each, twice.numbers_read)
        elif each.kind is Kind.SUM and each.factors:
            each = as_mean(each, each.factors, twice.numbers_read)
        found.append(_predicted_only(each))
    readings = {(each.kind, each.count and each.count.name) for each in found}
    if not found and term.kind is not Kind.HIDDEN:  # The term only exists where there are gradients.
        return lambda term, numbers_read: unprobed(term, numbers_read, count_rows(batch))
    if len(readings) != 1:
        raise HiddenTerms({each.kind for each in found})
    return lambda term, _: replace(term, kind=found[0].kind, count=found[0].count)


class HiddenTerms(Exception):
    """Terms that need different weights were added up where their gradients can't be scaled one by one."""

    def __init__(self, kinds: set[Kind]) -> None:
        self.kinds = kinds


def _predicted_only(term: Term) -> Term:
    """The real run can't measure a count that it doesn't see."""
    if term.kind is Kind.STATISTIC:
        return replace(term, kind=Kind.MEAN, count=ROWS)
    if term.count is None or term.count.measure is None:
        return term
    if term.count.name.startswith(f"{MEASURED} ") and term.count.predict in (
        None,
        count_rows,
    ):  # It is divided by a number.
        return replace(term, count=ROWS)
    if term.count.predict is None or not term.count.any_shape:
        raise undecided("it is computed where it can't be seen, and is a mean over a count that can't be predicted")
    return replace(term, count=replace(term.count, measure=None, guarded=None))


def _by_growth(once: Term, twice: Term, batch: Any) -> Verdict:
    ratio = abs(float(product(twice.factors)) / float(product(once.factors)))
    if once.kind is Kind.MEAN:
        return lambda term, read: _as_sum(term, read) if ratio > 1.5 else term
    if ratio < 0.999:
        changed = [float(a.number) != float(b.number) for a, b in zip(once.factors, twice.factors, strict=False)]
        return lambda term, read: _as_mean_by(term, changed, read)
    growth = float(twice.value) / float(once.value) if float(once.value) else math.nan
    is_level = _AS_A_MEAN[0] < growth < _AS_A_MEAN[1]
    if math.isnan(growth) and once.kind is Kind.SUM:  # An empty mask tells nothing, but its count has been read.
        return lambda term, read: (
            as_mean(term, term.factors, read) if _known_divisor(term, term.factors, read) else term
        )
    if _AS_A_SUM[0] < growth < _AS_A_SUM[1]:
        return _as_sum
    if once.kind is Kind.HIDDEN and (math.isnan(growth) or (is_level and has_token_labels(batch))):
        raise undecided("it is computed where it can't be seen, and may be a mean over labels or over rows")
    if is_level:
        return lambda term, _: replace(term, kind=Kind.MEAN, count=ROWS)
    return lambda term, _: replace(term, kind=Kind.STATISTIC, count=None)


def _as_mean_by(term: Term, changed: Sequence[bool], numbers_read: NumbersRead) -> Term:
    """`changed` has, for each factor, whether it did so when the rows were doubled."""
    factors = [factor for factor, goes_with_batch in zip(term.factors, changed, strict=False) if goes_with_batch]
    return as_mean(term, factors, numbers_read) if factors else replace(term, kind=Kind.MEAN, count=ROWS)


def _as_sum(term: Term, numbers_read: NumbersRead) -> Term:
    return replace(term, kind=Kind.SUM, count=None)


def unprobed(term: Term, numbers_read: NumbersRead, rows: int) -> Term:
    """For a loss that a phase has computed, which can't be run again."""
    if term.kind is not Kind.SUM or not (term.factors or term.by_row):
        return term
    for factor in term.factors:
        by_size = any(power < 0 and number in (rows, *dict(term.sizes)) for number, power in _plain([factor]))
        if by_size or factor.count is not None or _known_divisor(term, [factor], numbers_read):
            return as_mean(term, [factor], numbers_read)
    raise undecided("a sum in it is scaled by a number that may or may not go with the batch")
