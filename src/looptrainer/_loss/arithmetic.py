"""Follow tensors that have been reduced over the batch, as they are scaled, divided and added up to a loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from looptrainer import compat
from looptrainer._loss.counts import ROWS, Count
from looptrainer._loss.operations import Operation, call_site
from looptrainer._loss.reductions import divided
from looptrainer._loss.terms import Constant, Factor, Kind, PerRow, Reduced, Tag, Term, count_from

SAME_VALUE = frozenset(
    [
        "to",
        "float",
        "double",
        "half",
        "bfloat16",
        "long",
        "int",
        "type",
        "type_as",
        "cpu",
        "cuda",
        "clone",
        "detach",
        "data",
        "contiguous",
        "view",
        "reshape",
        "flatten",
        "squeeze",
        "unsqueeze",
        "requires_grad",
        "nan_to_num",
        "tensor",
        "as_tensor",
    ]
)
_EPSILON = 1e-3


def _unless_alone(tag: Tag | None) -> Tag | None:
    return tag.alone if isinstance(tag, PerRow) and tag.alone else tag


def terms_of(tensor: Any, tag: Tag | None) -> tuple[Term, ...]:
    """Those of a tensor that is used as a loss, or as a part of one."""
    if isinstance(tag := _unless_alone(tag), Reduced):
        return tag.terms
    if not isinstance(tag, PerRow):
        return (Term(Kind.CONSTANT),)
    term = Term(Kind.MEAN, ROWS) if tag.row is None else Term(Kind.SUM, by_row=True)
    return (divided(replace(term, kind=Kind.SUM, count=None), tag.divisor) if tag.divisor else term,)


def as_divisor(tensor: Any, tag: Tag | None) -> Term | None:
    """If the tensor is a count of something in the batch, what a sum becomes when it is divided by it."""
    tag = _unless_alone(tag)
    if not isinstance(tag, Reduced) or tensor.numel() != 1 or tensor.requires_grad:
        return None
    if tag.as_count is not None:
        return tag.as_count
    if {term.kind for term in tag.terms} - {Kind.CONSTANT} != {Kind.SUM}:
        return None
    return Term(Kind.MEAN, count_from(tag.recipe, lambda: tensor.reshape(()), tag))


def as_only_row(op: Operation, tag: PerRow) -> PerRow:
    """With one row a loop's `total / count` looks like that row's own arithmetic, so it is followed as both."""
    inputs: list[tuple[torch.Tensor, Tag]] = [
        (tensor, _as_reduced(tensor, own) if isinstance(own, PerRow) else own) for tensor, own in op.inputs
    ]
    if all(tensor.numel() == 1 for tensor, _ in inputs) and op.name not in ("getitem", "unbind"):
        alone = from_reduced(replace(op, inputs=inputs))
        if isinstance(alone, Reduced) and (alone.as_count or alone.terms[0].kind is not Kind.STATISTIC):
            return replace(tag, alone=alone)
    return replace(tag, alone=_as_reduced(op.result, tag))


def from_reduced(op: Operation) -> Tag:
    """The result's tag, where the inputs have been reduced, or are single rows that are being added up."""
    first, second = op.argument(0, "input"), op.argument(1, "other")
    tag = op.tag(first)
    if op.name in ("add", "sub", "rsub"):
        return _added(op, first, second)
    if op.name == "mul":
        return _multiplied(op, first, second)
    if op.name == "div" and "rounding_mode" not in op.kwargs:
        return _divided(op, first, second)
    if op.name in ("rdiv", "reciprocal") and (divisor := as_divisor(first, tag)) and op.tag(second) is None:
        return Reduced((Term(Kind.STATISTIC),), op.batch, as_count=divisor, is_inverse=True)
    if op.name in ("stack", "cat") and op.result.numel() == len(first):
        return Reduced(_joined(op, [(item, op.tag(item), 1) for item in first], stacks=True), op.batch)
    if op.name in ("dot", "matmul", "inner") and op.result.ndim == 0:
        return _unstacked(_multiplied(op, first, op.argument(1, "tensor", "other")))
    if op.name == "setitem" and type(second) is int and first.ndim == 1 and (tag is None or _is_stacked(tag)):
        return _with_slot(op, tag, second % len(first), op.args[2])
    if op.name == "where" and sum(op.tag(each) is not None for each in op.args[1:]) == 1:  # It guards against NaN.
        return next(tag for each in op.args[1:] if (tag := op.tag(each)))
    if isinstance(tag, Reduced):
        if op.name in ("detach", "data"):  # An edge would keep the graph alive.
            terms = tuple(replace(term, edge=None, has_gradient=False) for term in tag.terms)
            return replace(tag, terms=terms, recipe=op.recipe())
        if op.name in SAME_VALUE:
            return replace(tag, recipe=op.recipe())
        if op.name == "getitem" and tag.is_stacked and type(second) is int:
            terms = tuple(replace(each, slot=None) for each in tag.terms if each.slot == second % len(first))
            return Reduced(terms, op.batch) if terms else Constant()
        if op.name == "neg":
            return _scaled(op, tag, -1, 1)
        if op.name in ("sum", "mean") and (len(tag.terms) == 1 or op.result.ndim == 0):
            return _unstacked(_scaled(op, tag, first.numel() if op.name == "mean" else 1, -1, note=False))
        if op.name in ("clamp", "max") and len(op.inputs) == 1 and (guarded := _guarded(op, first, tag)):
            return guarded
        if op.name in ("clamp", "max") and len(op.inputs) == 1 and _is_count_by_column(first, tag):
            return tag
    return _statistic(op)


def _is_stacked(tag: Tag) -> bool:
    return isinstance(tag, Reduced) and tag.is_stacked


def _unstacked(tag: Reduced) -> Reduced:
    return replace(tag, terms=tuple(replace(term, slot=None) for term in tag.terms)) if tag.is_stacked else tag


def _with_slot(op: Operation, vector: Tag | None, slot: int, value: Any) -> Reduced:
    """`losses[slot] = value`. It may have been changed in place inside the vector, where no hook is called."""
    edge = (op.result.grad_fn, 1) if torch.is_tensor(value) and value.requires_grad else None
    own = _joined(op, [(value, op.tag(value), 1)])
    added = [replace(term, slot=slot, edge=edge if term.has_gradient else None) for term in own]
    others = [term for term in vector.terms if term.slot != slot] if isinstance(vector, Reduced) else []
    return Reduced((*others, *added), op.batch)


def _is_count_by_column(tensor: Any, tag: Tag | None) -> bool:
    is_sum = isinstance(tag, Reduced) and not tag.is_stacked and tag.terms[0].kind is Kind.SUM
    return is_sum and tensor.numel() > 1 and not tensor.requires_grad


def _statistic(op: Operation) -> Reduced:
    return Reduced((Term(Kind.STATISTIC),), op.batch)


def _guarded(op: Operation, count: torch.Tensor, tag: Reduced) -> Reduced | None:
    """A count is kept from zero by a clamp or an epsilon. The window's total is of the counts before that."""
    divisor = as_divisor(count if op.first_before is None else op.first_before, tag)
    return None if divisor is None else replace(tag, as_count=guarded_by(divisor, op.result), recipe=None)


def guarded_by(divisor: Term, used: torch.Tensor) -> Term:
    """The window is divided by the true counts, and the micro-batch has been divided by `used`."""
    if divisor.kind is not Kind.MEAN or divisor.count is None:
        return divisor
    return replace(divisor, count=replace(divisor.count, guarded=lambda: used.reshape(())))


def added_to_rows(op: Operation, tag: PerRow) -> PerRow:
    """A loss has been added to each element of a tensor that still has its rows."""
    parts = [
        (each, op.tag(each), 1 if position == 0 or op.name == "add" else -1) for position, each in enumerate(op.args)
    ]
    scalars = [position for position, (each, own, _) in enumerate(parts) if isinstance(own, Reduced) and each.ndim == 0]
    if len(parts) != 2 or len(scalars) != 1 or op.in_place or op.kwargs:
        return tag
    (position,), node = scalars, op.result.grad_fn
    terms = _joined(op, [parts[position]], first_position=position)
    return replace(tag, plus=(terms, (node, 1 - position) if parts[1 - position][0].requires_grad else None))


def _added(op: Operation, first: Any, second: Any) -> Reduced:
    tags = op.tag(first), op.tag(second)
    if isinstance(tags[0], Reduced) and isinstance(second, (int, float)) and op.name == "add":
        guarded = _guarded(op, first, tags[0]) if 0 < second <= _EPSILON and not first.requires_grad else None
        if guarded or second == 0 or _is_count_by_column(first, tags[0]):
            return guarded or replace(tags[0], recipe=op.recipe())
    alpha = op.kwargs.get("alpha", 1)
    signs = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[op.name]
    before = first if op.first_before is None else op.first_before
    terms = _joined(op, [(before, tags[0], signs[0]), (second, tags[1], signs[1])])
    if _is_one_sum(terms):
        return Reduced((replace(terms[0], value=None, edge=None),), op.batch, op.recipe())
    return Reduced(terms, op.batch, op.recipe()) if op.result.numel() == 1 else _statistic(op)


def _is_one_sum(terms: Sequence[Term]) -> bool:
    """The sums over the rows or the chunks of a loop are one sum, however many turns the loop has made."""
    first = terms[0]
    plain = all(term.kind is Kind.SUM and not term.factors for term in terms)
    return plain and all((term.by_row, term.is_declared) == (first.by_row, first.is_declared) for term in terms)


def _joined(
    op: Operation, parts: Sequence[tuple[Any, Tag | None, float]], first_position: int = 0, stacks: bool = False
) -> tuple[Term, ...]:
    """The terms of all `parts`, each with its value and with the place where its gradient can be scaled."""
    node, terms = op.result.grad_fn, []
    for position, (operand, tag, sign) in enumerate(parts, first_position):
        own = terms_of(operand, tag)
        is_tensor = isinstance(operand, torch.Tensor)
        edge = (node, position) if node is not None and is_tensor and operand.requires_grad else None
        if len(own) == 1:
            value = operand.detach().sum() if is_tensor else operand
            own = (replace(own[0], value=value, edge=edge, has_gradient=edge is not None),)
        for term in own:
            changes: dict[str, Any] = {"slot": position} if stacks else {}
            changes |= {} if sign == 1 else {"value": term.value * sign}
            changes |= {"edge": edge} if term.edge is None and term.has_gradient else {}
            terms.append(replace(term, **changes) if changes else term)
    return tuple(terms)


def _scaled(
    op: Operation, tag: Reduced, factor: Any, power: int, note: bool = True, count: Count | None = None
) -> Reduced:
    """`factor` is not known to depend on the batch."""
    is_tensor = isinstance(factor, torch.Tensor)
    is_learned = is_tensor and factor.requires_grad
    is_vector = is_tensor and factor.numel() > 1
    if is_vector and len(tag.terms) > 1 and not tag.is_stacked:
        return _statistic(op)
    terms, site = [], call_site() if note else ""
    shared = Factor(
        factor.detach().flatten()[0] if is_tensor else factor, power, site, count, not is_tensor and factor == op.rows
    )
    for term in tag.terms:
        own = factor.detach().flatten()[term.slot] if is_vector and tag.is_stacked else shared.number
        changes: dict[str, Any] = {}
        if len(tag.terms) > 1 or tag.is_stacked:
            changes["value"] = term.value * own if power > 0 else term.value / own
        if is_learned and not tag.is_stacked:
            changes["edge"] = None  # The factor's own gradient is the sum of the terms, which must be weighted alike.
        if compat.is_process_count(factor):
            changes["times_processes"] = power > 0
        elif not is_tensor and factor == 0:
            changes |= {"kind": Kind.CONSTANT, "count": None}
        elif note and not (is_learned or is_vector or compat.is_accumulation_count(factor)):
            changes["factors"] = (*term.factors, shared)
        terms.append(replace(term, **changes))
    is_count = tag.as_count is not None
    return replace(tag, terms=tuple(terms), batch=op.batch, recipe=None if is_count else op.recipe())


def _is_constant(tag: Tag | None) -> bool:
    return tag is None or isinstance(tag, Constant) or all(each.kind is Kind.CONSTANT for each in terms_of(None, tag))


def _as_reduced(tensor: Any, tag: Tag | None) -> Reduced:
    tag = _unless_alone(tag)
    return tag if isinstance(tag, Reduced) else Reduced(terms_of(tensor, tag))


def _multiplied(op: Operation, first: Any, second: Any) -> Reduced:
    for loss, other in ((first, second), (second, first)):
        tag, other_tag = op.tag(loss), op.tag(other)
        if not isinstance(tag, Reduced) or _is_constant(tag):
            continue
        if _is_constant(other_tag):
            return _scaled(op, tag, other, 1)
        if not isinstance(other_tag, Reduced) or other.requires_grad or other.numel() != 1:
            continue
        if other_tag.is_inverse and other_tag.as_count is not None:
            return _over(op, tag, other, 1, other_tag.as_count)
        kind = other_tag.terms[0].kind
        if kind in (Kind.SUM, Kind.SHARE) and all(term.kind in (Kind.MEAN, Kind.HIDDEN) for term in tag.terms):
            scaled = _scaled(op, tag, other, 1, note=False)  # A mean times its count is a sum again.
            return replace(scaled, terms=tuple(replace(each, kind=kind, count=None) for each in scaled.terms))
    return _statistic(op)


def _divided(op: Operation, first: Any, second: Any) -> Tag:
    tag, divisor_tag = _as_reduced(first, op.tag(first)), op.tag(second)
    if _is_constant(divisor_tag):
        return _scaled(op, tag, second, -1)
    divisor = as_divisor(second, divisor_tag)
    if divisor is not None and _is_constant(tag):
        return Reduced((Term(Kind.STATISTIC),), op.batch, as_count=divisor, is_inverse=True)
    if divisor is None:
        by_column = _is_count_by_column(second, divisor_tag) and tag.terms[0].kind is Kind.SUM
        return Reduced((Term(Kind.BY_COLUMN),), op.batch) if by_column else _statistic(op)
    if all(term.by_row or term.kind is Kind.CONSTANT for term in (*tag.terms, *terms_of(second, divisor_tag))):
        return _scaled(op, tag, second, -1, count=divisor.count)  # It may count one row, or all. A probe will tell.
    return _over(op, tag, second, -1, divisor)


def _over(op: Operation, tag: Reduced, factor: torch.Tensor, power: int, divisor: Term) -> Reduced:
    scaled = _scaled(op, tag, factor, power, note=False)
    return Reduced(tuple(divided(term, divisor) for term in scaled.terms), op.batch)
