"""What a session's call weighs beside the other calls before the same update.

The later calls are not known when one is run, so the pending gradient can only be scaled as a whole. That is exact if
all terms of the loss go by one *basis*: the labels, the rows, or nothing, as a sum does.
"""

from __future__ import annotations

import math

from looptrainer._loss.passes import LastPass
from looptrainer._loss.scaling import CONSTANT_KEY
from looptrainer._loss.terms import Kind

BASES = ("labels", "rows", "sum")


def counts_of(last: LastPass | None) -> frozenset[str]:
    return frozenset(last.outcome.totals if last and last.outcome else ()) - {CONSTANT_KEY}


def possible_bases(last: LastPass | None, sizes: dict[str, float]) -> list[str]:
    """Those that fit the pass that a call has made."""
    if last is None or not last.is_exact:
        return []
    done, outcome, _ = last
    kinds = {term.kind for terms in done.terms for term in terms} - {Kind.CONSTANT}
    if Kind.SUM in kinds:
        return ["sum"] if kinds == {Kind.SUM} else []
    if outcome is None:  # The loss was declared, and so was not traced.
        name = done.term.count.name if done.term and done.term.count else "labels"
        return [name] if name in sizes else []
    totals = [total for key, total in outcome.totals.items() if key != CONSTANT_KEY]
    if Kind.SHARE in kinds:
        totals.append(float(done.window.num_items or 0))
    return [basis for basis, size in sizes.items() if all(math.isclose(total, size) for total in totals)]
