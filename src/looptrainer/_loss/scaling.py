"""Scale each term of a micro-batch's loss by its own weight, in its value and in its gradient."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from looptrainer._loss.counts import MEASURED, ROWS, Count
from looptrainer._loss.probe import DOUBT, undecided
from looptrainer._loss.terms import Kind, Term

CONSTANT_KEY = "constant"
_ADDITIONS = ("AddBackward", "SubBackward")
_SCALINGS = ("MulBackward", "DivBackward", "NegBackward", "ToCopyBackward", "CloneBackward", "_DDPSinkBackward")


class Keys:
    """Names the counts and the doubtful terms of one run of a loss, so that they are recognised in the next."""

    def __init__(self) -> None:
        self._keys: dict[object, str] = {}
        self._taken: Counter[str] = Counter()

    def _numbered(self, thing: object, name: str) -> str:
        if thing not in self._keys:
            self._taken[name] += 1
            self._keys[thing] = f"{name} {self._taken[name]}"
        return self._keys[thing]

    def of_doubt(self, term: Term) -> str:
        if term.by_row:  # A loop makes any number of terms, and those that were scaled by the same lines are alike.
            return f"{DOUBT} {term.kind.name} by row {[factor.site for factor in term.factors]}"
        return self._numbered(term.origin, f"{DOUBT} {term.kind.name} {term.site}")

    def of_term(self, term: Term) -> str:
        return self._numbered(term.origin, f"{term.kind.name} {term.count.name if term.count else ''}")

    def of_count(self, term: Term) -> tuple[str, Count] | None:
        """`None` for a term that is weighted by no count."""
        if term.kind is Kind.CONSTANT:
            return CONSTANT_KEY, ROWS
        count = ROWS if term.kind is Kind.STATISTIC else term.count
        if count is None:
            return None
        if count.name in ("rows", "labels", "tokens", "micro-batches"):
            return count.name, count
        name = f"{MEASURED} {term.site}" if count.name == MEASURED else count.name
        return self._numbered(count if count.identity is None else count.identity, name), count


class _WithValue(torch.autograd.Function):
    """The value of the second tensor, and the gradient of the first."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return value.to(loss.dtype).reshape(loss.shape).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def divide(value: Any, divisor: Any) -> Any:
    """An infinite divisor is that of a mean over nothing, which is NaN and counts as 0."""
    if not torch.is_tensor(divisor):
        if divisor == math.inf:
            return value.nan_to_num() * 0 if torch.is_tensor(value) else 0
        return value if divisor == 1 else value / divisor
    divisor = divisor.to(value.device) if torch.is_tensor(value) else divisor
    return torch.where(divisor.isinf(), 0.0, value / divisor)


def weighted(loss: torch.Tensor, terms: Sequence[Term], divisors: Sequence[Any]) -> torch.Tensor:
    """`loss` with each term divided by its divisor, in its value and in its gradient."""
    if all(_same(divisor, divisors[0]) for divisor in divisors):
        return cast("torch.Tensor", divide(loss, divisors[0]))
    parts = [torch.as_tensor(divide(term.value, divisor)) for term, divisor in zip(terms, divisors, strict=True)]
    value = torch.stack([part.to(loss.device, torch.promote_types(loss.dtype, torch.float32)) for part in parts]).sum()
    if not loss.requires_grad:
        return value
    edges: dict[tuple[Any, int], Any] = {}
    for term, divisor in zip(terms, divisors, strict=True):
        if term.edge is not None and not _same(edges.setdefault(term.edge, divisor), divisor):
            raise undecided("terms that need different weights are added up where their gradients can't be told apart")
    if not edges and not _is_detached_total(loss):
        raise undecided("terms that need different weights are added up where their gradients can't be told apart")
    for (node, position), divisor in edges.items():
        _scale_input(node, position, divisor)
    return _WithValue.apply(loss, value)  # type: ignore[no-any-return,no-untyped-call,unused-ignore]


def _is_detached_total(loss: torch.Tensor) -> bool:
    """A loss that has backpropagated itself is handed on as a number of its own, which Trainer may have scaled."""
    node: Any = loss.grad_fn
    while node is not None and node.name().rstrip("01") in _SCALINGS:
        sources = [source for source, _ in node.next_functions if source is not None]
        if len(sources) != 1:
            return False
        node = sources[0]
    return node is None or (hasattr(node, "variable") and not isinstance(node.variable, torch.nn.Parameter))


def _same(first: Any, second: Any) -> bool:
    return first is second or (not torch.is_tensor(first) and not torch.is_tensor(second) and first == second)


def _scale_input(node: Any, position: int, divisor: Any) -> None:
    """The hook acts once, since a graph that is kept may be weighted again for another backward pass."""

    def scale(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        handle.remove()
        own = gradients[position]
        scaled = None if own is None else divide(own, divisor).to(own.dtype)
        return (*gradients[:position], scaled, *gradients[position + 1 :])

    handle = node.register_hook(scale)


def with_values(loss: torch.Tensor, terms: Sequence[Term]) -> Sequence[Term]:
    """A loss of one term has not recorded that term's value."""
    return terms if len(terms) > 1 else [replace(terms[0], value=loss.detach().mean())]


def is_sum_of_terms(loss: torch.Tensor) -> bool:
    """A quick look at the end of the graph, to notice that a loss which had one term has gained another."""
    node: Any = loss.grad_fn
    while node is not None and node.name().rstrip("01") in _SCALINGS + _ADDITIONS:
        sources = [source for source, _ in node.next_functions if source is not None]
        if len(sources) > 1 and node.name().rstrip("01") in _ADDITIONS:
            return True
        node = sources[0] if sources else None
    return False
