"""Follow tensors that still have the batch's rows, up to the operation that reduces them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from looptrainer._loss.counts import MEASURED, ROWS, Count
from looptrainer._loss.operations import Operation
from looptrainer._loss.terms import Kind, PerRow, Reduced, Tag, Term, count_from
from looptrainer._utils.batches import IGNORED, count_rows

_CLASS_LOSSES = ("cross_entropy", "nll_loss")
_CONTRACTIONS = ("dot", "einsum", "matmul", "inner", "tensordot", "trace", "count_nonzero")
# Only these keep a division by a count that was made earlier. A sum with another tensor, for one, does not.
_LINEAR = frozenset(
    [
        "mul",
        "div",
        "neg",
        "sum",
        "mean",
        "view",
        "reshape",
        "flatten",
        "squeeze",
        "unsqueeze",
        "expand",
        "expand_as",
        "contiguous",
        "to",
        "float",
        "type_as",
        "clone",
        "detach",
        "getitem",
        "split",
        "chunk",
        "unbind",
        "cat",
        "stack",
        "masked_fill",
        "where",
        "transpose",
    ]
)


def from_rows(op: Operation, divisor: Term | None) -> Tag:
    """The result's tag, where an input is `PerRow`. `divisor` is for a division of that input by a count."""
    inputs = [(tensor, tag) for tensor, tag in op.inputs if isinstance(tag, PerRow)]
    if op.name in _LINEAR and divisor is None:
        divisor = next((tag.divisor for _, tag in inputs if tag.divisor), None)
    if op.name in ("add", "sub") and len(inputs) == 2 and _have_one_divisor(*(tag for _, tag in inputs)):
        divisor = inputs[0][1].divisor
    if all(tag.row is not None for _, tag in inputs):
        return _from_single_rows(op, inputs, divisor)
    first, tag = next((tensor, tag) for tensor, tag in inputs if tag.row is None)
    if (row := _selected_row(op, first)) is not None:
        return PerRow(op.batch, divisor=divisor, row=row)
    if (term := _reduction(op, first, tag)) is not None:
        if tag.plus is not None and term.kind is Kind.MEAN and op.result.ndim == 0:
            return Reduced(_with_added_terms(op, term, *tag.plus), op.batch)
        as_count = _mean_as_count(op, first, tag) if op.name == "mean" else None
        return Reduced((divided(term, divisor) if divisor else term,), op.batch, op.recipe(), as_count)
    return PerRow(op.batch, op.recipe(), _length(op, inputs), divisor)


def _mean_as_count(op: Operation, source: torch.Tensor, tag: PerRow) -> Term | None:
    """`(x * m).mean() / m.mean()` is a mean over the sum of `m`."""
    if op.result.requires_grad or op.result.ndim or tag.count is not None:
        return None
    mean, size = op.result.detach(), source.numel()
    return Term(Kind.STATISTIC, count_from(tag.recipe and tag.recipe.then("sum", torch.sum), lambda: mean * size))


def _have_one_divisor(first: PerRow, second: PerRow) -> bool:
    meanings = [
        tag.divisor and (tag.divisor.kind, tag.divisor.count and tag.divisor.count.name) for tag in (first, second)
    ]
    return meanings[0] == meanings[1]


def _with_added_terms(op: Operation, mean: Term, added: tuple[Term, ...], edge: Any) -> tuple[Term, ...]:
    """The mean of `loss + per_row` is `loss` plus the mean of `per_row`."""
    return replace(mean, value=op.result.detach() - sum(term.value for term in added), edge=edge), *added


def divided(term: Term, divisor: Term) -> Term:
    """`divisor` has the kind and the count that a sum gets when it is divided by it."""
    if term.kind is Kind.CONSTANT and not term.has_gradient:  # It is the zero that a total has started from.
        return term
    if divisor.kind in (Kind.SHARE, Kind.WEIGHTED) and term.kind is not Kind.CONSTANT:
        return replace(term, kind=divisor.kind, count=None)
    by_mean = divisor.kind is Kind.STATISTIC and divisor.count is not None
    if (term.kind is Kind.MEAN and term.count is ROWS) if by_mean else term.kind in (Kind.SUM, Kind.HIDDEN):
        return replace(term, kind=Kind.MEAN, count=divisor.count or ROWS, factors=())
    return replace(term, kind=Kind.STATISTIC, count=None)


def _from_single_rows(op: Operation, inputs: list[tuple[torch.Tensor, PerRow]], divisor: Term | None) -> PerRow:
    rows = {tag.row for _, tag in inputs}
    joins = op.name == "setitem" or (
        op.name in ("stack", "cat") and (len(rows) > 1 or op.rows == 1 or len(op.argument(0, "tensors")) == 1)
    )
    if not joins:
        return PerRow(op.batch, divisor=divisor, row=inputs[0][1].row)
    length = len(op.result) if op.result.ndim else 1
    # The loop may have left rows out, so the length is measured, though it is most often the rows.
    count = Count(MEASURED, "rows", count_rows if op.name == "stack" else None, lambda: length, any_shape=False)
    return PerRow(op.batch, count=None if op.name == "setitem" else count, divisor=divisor)


def _selected_row(op: Operation, source: torch.Tensor) -> int | None:
    """`batch[i]` and `batch[i : i + 1]` take one row out, as a loop over the rows does."""
    if op.name != "getitem" or source is not op.args[0] or source.ndim == 0 or len(source) != op.rows:
        return None
    index = op.args[1][0] if isinstance(op.args[1], tuple) and op.args[1] else op.args[1]
    if type(index) is int:
        return index % op.rows
    # `batch[:n]` and `batch[n:]` are the halves of a batch of pairs, even if each has one row.
    is_one_row = (
        isinstance(index, slice) and type(index.start) is type(index.stop) is int and index.stop == index.start + 1
    )
    return index.start % op.rows if is_one_row else None


def _reduction(op: Operation, source: torch.Tensor, tag: PerRow) -> Term | None:
    """The term that the operation makes, if it reduces over the batch."""
    how = op.kwargs.get("reduction", op.name)
    if op.result.ndim and not (how in ("sum", "mean") and _reduces_rows(op, source, tag)):
        return None
    count = tag.count or ROWS
    if how == "nanmean":
        numbers = source.detach().isnan().logical_not().sum()
        return Term(Kind.MEAN, count_from(None, lambda: numbers))
    if how in ("mean", "batchmean"):
        return Term(Kind.MEAN, _class_count(op) or count)
    if how == "sum" or op.name in _CONTRACTIONS:
        return Term(Kind.SUM, sizes=((source.numel(), count), (math.prod(source.shape[:1]), count)))
    return Term(Kind.STATISTIC)


def _reduces_rows(op: Operation, source: torch.Tensor, tag: PerRow) -> bool:
    dims = op.argument(1, "dim", "axis") if op.name in ("sum", "mean") else ()
    dims = range(source.ndim) if dims is None else dims if isinstance(dims, (tuple, list)) else [dims]
    rows_come_first = tag.count is not None or (source.ndim > 0 and len(source) % op.rows == 0)
    return rows_come_first and any(dim in (0, -source.ndim) for dim in dims)


def _class_count(op: Operation) -> Count | None:
    """A cross-entropy's mean is over its targets that are not ignored, each at its class's weight."""
    target = op.argument(1, "target")
    if op.name not in _CLASS_LOSSES or target.is_floating_point():
        return None
    weight, ignored = op.argument(2, "weight"), op.kwargs.get("ignore_index", IGNORED)

    def total(targets: torch.Tensor) -> torch.Tensor:
        counted = targets.ne(ignored)
        if weight is None:
            return counted.sum()
        weights: torch.Tensor = weight.detach().float().to(targets.device)[targets * counted]
        return (weights * counted).sum()

    tag = op.tag(target)
    # Weights that come from the batch, such as its own class frequencies, differ in the next one.
    recipe = tag.recipe if isinstance(tag, PerRow) and op.tag(weight) is None else None
    count = count_from(recipe and recipe.then("targets", total, (id(weight), ignored)), lambda: total(target))
    return replace(count, words="labels" if weight is None else "labels, by their class weights") if recipe else count


def _length(op: Operation, inputs: list[tuple[torch.Tensor, PerRow]]) -> Count | None:
    """What the result's length is, if a mask has selected its elements."""
    source = op.argument(0, "input")
    masks = [(tensor, tag) for tensor, tag in inputs if tensor is not source and tensor.dtype is torch.bool]
    if op.name in ("nonzero", "argwhere") or (op.name == "where" and len(op.args) == 1):
        masks = inputs[:1]
    elif op.name not in ("getitem", "masked_select"):
        masks = []
    if masks:
        mask, tag = masks[0]
        return count_from(tag.recipe and tag.recipe.then("selected", torch.count_nonzero), mask.count_nonzero)
    candidates: Any = inputs[:1] if op.name == "setitem" else inputs
    for tensor, tag in candidates:
        same_length = tensor.shape[:1] == op.result.shape[:1] or tensor.numel() == op.result.numel()
        if tag.count is not None and same_length and (op.name != "setitem" or tensor is op.result):
            return tag.count  # type: ignore[no-any-return]
    if op.name in ("cat", "getitem", "unique") and any(tag.count for _, tag in inputs) and op.result.ndim:
        length = len(op.result)
        return count_from(None, lambda: length)
    return None
