"""Say in the log, once, how the loss is weighted."""

from __future__ import annotations

from collections.abc import Sequence

from looptrainer._loss.counts import NOTHING
from looptrainer._loss.terms import Kind, Term


def _in_words(term: Term) -> str:
    return f"a mean over {term.count.words}" if term.kind is Kind.MEAN and term.count else term.kind.value


def description(terms: Sequence[Term]) -> str:
    parts = list(
        dict.fromkeys(_in_words(term) for term in terms if term.kind is not Kind.CONSTANT and term.count is not NOTHING)
    )
    if len(parts) > 1:
        return f"The loss has terms that are weighted one by one: {'; '.join(parts)}."
    return f"The loss is {parts[0] if parts else Kind.CONSTANT.value}. Its micro-batches are weighted accordingly."
