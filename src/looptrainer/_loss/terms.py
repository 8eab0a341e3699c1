"""What a trace knows about a tensor: that it still has the batch's rows, or which terms it has been reduced to."""

from __future__ import annotations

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
    STATISTIC = "not a sum or a mean of single rows, and is averaged by rows"
    HIDDEN = "computed where it can't be seen"


@dataclass(frozen=True, eq=False)
class Term:
    """One of the parts that a loss is the sum of.

    Attributes:
        count: What a mean is over.
        factors: The constants that it has been multiplied (1) or divided (-1) by since it was reduced.
        sizes: For a sum, the sizes of the tensor that was summed, each with the count that it stands for.
        by_row: It is a sum that a Python loop has made of single rows.
        times_processes: It has been multiplied by the number of processes.
        is_declared: Its kind was given, and is not to be doubted.
        value: Its part of the loss, once it has been added to another term.
        edge: The autograd node that added it, and the input that it was. Its gradient can be scaled there.
        site: The line of the user's code that reduced it, by which it is recognised in another micro-batch.
        origin: It is the same object for all that is made from one reduction.
    """

    kind: Kind
    count: Count | None = None
    factors: tuple[tuple[Any, int], ...] = ()
    sizes: tuple[tuple[int, Count], ...] = ()
    by_row: bool = False
    times_processes: bool = False
    is_declared: bool = False
    value: Any = None
    edge: tuple[Any, int] | None = None
    site: str = ""
    origin: object = field(default_factory=object)

    @property
    def coefficient(self) -> Any:
        """The product of the factors. One that is 0, as a weight is that warms up, is left out."""
        product = 1.0
        for given, power in self.factors:
            factor = given + (given == 0)
            product = product * factor if power > 0 else product / factor
        return product


@dataclass(frozen=True)
class PerRow:
    """A tensor that has not been reduced over the batch.

    Attributes:
        batch: The micro-batch's position in the window, if it is known and there is only one.
        recipe: How it was computed, if that took nothing but the batch's columns.
        count: What its length is, if a mask has selected its elements. Otherwise its size goes with the rows.
        divisor: A term that stands for a division which has been made before the reduction.
        row: The row that it is from, if it was taken out of the batch.
        plus: Terms that have just been added to each element, and the edge by which the elements were added.
    """

    batch: int | None = None
    recipe: Recipe | None = None
    count: Count | None = None
    divisor: Term | None = None
    row: int | None = None
    plus: tuple[tuple[Term, ...], Any] | None = None


@dataclass(frozen=True)
class Reduced:
    """A tensor that has been reduced over the batch, and is the sum of `terms`.

    Attributes:
        as_count: What dividing by it means, where that is not its own value: it was clamped, or is the label count.
        is_inverse: It is 1 over the count, so multiplying by it divides.
        is_stacked: It is a vector with one term in each element.
    """

    terms: tuple[Term, ...]
    batch: int | None = None
    recipe: Recipe | None = None
    as_count: Term | None = None
    is_inverse: bool = False
    is_stacked: bool = False


class Constant:
    """A tensor that has a gradient, but is made of parameters alone."""


Tag = PerRow | Reduced | Constant


def count_from(recipe: Recipe | None, measure: Any) -> Count:
    if recipe is None:
        return Count(MEASURED, "a count that only running the loss can tell", None, measure)
    words = f"a count that it takes from {' and '.join(sorted(recipe.columns))}"
    return Count(recipe.outline, words, recipe.compute, measure, recipe.any_shape)
