"""What a trace knows about a tensor: that it still has the batch's rows, or which terms it has been reduced to."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from looptrainer._loss.counts import MEASURED, Count
from looptrainer._loss.recipes import Recipe


class Kind(Enum):
    """How a term of one micro-batch adds up to the window's. The values are the log's words."""

    MEAN = "a mean"
    SUM = "a sum"
    SHARE = "a sum that is divided by num_items_in_batch"
    SCALED = "already scaled for accumulation"
    WEIGHTED = "already weighted by the loop"
    CONSTANT = "the same for any batch"
    STATISTIC = "a function of the whole micro-batch, which is averaged by rows and differs from one large batch's"
    BY_COLUMN = "a mean for each column, over that column's own count"
    HIDDEN = "computed where it can't be seen"


@dataclass(frozen=True, eq=False)
class Factor:
    """A number that a term has been multiplied (`power` 1) or divided (-1) by, at the line `site`.

    `count` is what the number counts, where it is a tensor that a loop has added up. `equals_rows` says that it
    is the number of the micro-batch's rows, which may be by chance.
    """

    number: Any
    power: int
    site: str
    count: Count | None = None
    equals_rows: bool = False


def product(factors: Iterable[Factor]) -> Any:
    """A factor that is 0, as a weight is that warms up, is left out."""
    result = 1.0
    for factor in factors:
        number = factor.number + (factor.number == 0)
        result = result * number if factor.power > 0 else result / number
    return result


@dataclass(frozen=True, eq=False)
class Term:
    """One of the parts that a loss is the sum of.

    Attributes:
        count: What a mean is over.
        factors: What it has been scaled by since it was reduced. A probe tells whether one goes with the batch.
        sizes: For a sum, the sizes of the tensor that was summed, each with the count that it stands for.
        by_row: It is a sum that a Python loop has made of single rows.
        times_processes: It has been multiplied by the number of processes.
        is_declared: Its kind was given, and is not to be doubted.
        value: Its part of the loss, once it has been added to another term.
        edge: The autograd node that added it, and the input that it was. Its gradient can be scaled there.
        has_gradient: If it has none, it must not take the edge of a sum that it is a part of.
        slot: Its element, while it is in a vector of terms.
        site: The line of the user's code that reduced it, by which it is recognised in another micro-batch.
        origin: It is the same object for all that is made from one reduction.
    """

    kind: Kind
    count: Count | None = None
    factors: tuple[Factor, ...] = ()
    sizes: tuple[tuple[int, Count], ...] = ()
    by_row: bool = False
    times_processes: bool = False
    is_declared: bool = False
    value: Any = None
    edge: tuple[Any, int] | None = None
    has_gradient: bool = True
    slot: int | None = None
    site: str = ""
    origin: object = field(default_factory=object)


@dataclass(frozen=True)
class PerRow:
    """A tensor that has not been reduced over the batch.

    Attributes:
        batch: The micro-batch's position in the window, if it is known and there is only one.
        recipe: How it was computed, if that took nothing but the batch's columns.
        count: What its length is, if a mask has selected its elements. Otherwise its size goes with the rows.
        divisor: A term that stands for a division which has been made before the reduction.
        row: The row that it is from, if it was taken out of the batch.
        alone: For one row's number, what it is if the loop over the rows turns out to have no other row.
        plus: Terms that have just been added to each element, and the edge by which the elements were added.
    """

    batch: int | None = None
    recipe: Recipe | None = None
    count: Count | None = None
    divisor: Term | None = None
    row: int | None = None
    alone: Reduced | None = None
    plus: tuple[tuple[Term, ...], Any] | None = None


@dataclass(frozen=True)
class Reduced:
    """A tensor that has been reduced over the batch, and is the sum of `terms`.

    Attributes:
        as_count: What dividing by it means, where that is not its own value: it was clamped, or is the label count.
        is_inverse: It is 1 over the count, so multiplying by it divides.
    """

    terms: tuple[Term, ...]
    batch: int | None = None
    recipe: Recipe | None = None
    as_count: Term | None = None
    is_inverse: bool = False

    @property
    def is_stacked(self) -> bool:
        return self.terms[0].slot is not None


class Constant:
    """A tensor that has a gradient, but is made of parameters alone."""


Tag = PerRow | Reduced | Constant


def count_from(recipe: Recipe | None, measure: Any, source: object = None) -> Count:
    """`source` is the same object wherever this very count is used again."""
    if recipe is None:
        return Count(MEASURED, "a count that only running the loss can tell", None, measure, identity=source)
    words = f"a count that it takes from {' and '.join(sorted(recipe.columns))}"
    identity = recipe.exact if recipe.any_shape else source
    return Count(recipe.outline, words, recipe.compute, measure, recipe.any_shape, identity=identity)
