"""Watch a loss being computed, and tell which terms it is made of and what each is a mean over."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from looptrainer import compat
from looptrainer._loss import recipes
from looptrainer._loss.arithmetic import (
    SAME_VALUE,
    added_to_rows,
    as_divisor,
    as_only_row,
    from_reduced,
    guarded_by,
    terms_of,
)
from looptrainer._loss.counts import declared_count
from looptrainer._loss.operations import Operation, call_site, name_of
from looptrainer._loss.reductions import from_rows
from looptrainer._loss.terms import Constant, Kind, PerRow, Reduced, Tag, Term, count_from
from looptrainer._utils.batches import count_rows
from looptrainer.options import LossReduction, check_reduction

_CURRENT: ContextVar[Trace | None] = ContextVar("looptrainer_trace", default=None)
_CONSTANT = Constant()
_SHARE, _WEIGHTED = Term(Kind.SHARE), Term(Kind.WEIGHTED)
_RAW_OPERATORS = torch._ops.OpOverload, torch._ops.OpOverloadPacket
_ATOMS = (int, float, str, slice, type(None))
_TAKES_FORM_ONLY = ("to", "type_as", "view_as", "reshape_as", "expand_as")


def declare_reduction(loss: torch.Tensor, reduction: LossReduction | torch.Tensor) -> torch.Tensor:
    """Say what a loss, or one term of it, is a mean over. That wins over what the loop would find out.

        contrastive = declare_reduction(fused_kernel(queries, keys), "rows")

    Call it wherever the loss is computed, in a model too. Outside of training it does nothing.

    Args:
        loss: The value for one micro-batch.
        reduction: `"rows"`, `"labels"` (those that are not -100), `"tokens"` (those that are not padding) or `"sum"`.
            For any other mean give its denominator: as a tensor, or as a function of the batch.

    Returns:
        `loss` itself.
    """
    if not isinstance(reduction, torch.Tensor):
        check_reduction(reduction, "declare_reduction()'s reduction")
    if (trace := _CURRENT.get()) is not None:
        trace.declare(loss, reduction)
    return loss


def declare_term(loss: torch.Tensor, term: Term) -> None:
    if (trace := _CURRENT.get()) is not None:
        trace.declare(loss, term)


def untraced() -> AbstractContextManager[None]:
    """For code inside a loss that makes no term, or that declares its own."""
    trace = _CURRENT.get()
    return nullcontext() if trace is None else trace.paused()


def as_rows_of(source: torch.Tensor, result: Any) -> Any:
    """Say that the tensors in `result`, which were computed untraced, go by the rows of `source`."""
    if (trace := _CURRENT.get()) is not None and not trace.is_paused:
        with trace.paused():
            for tensor in tensors_in(result):
                trace.set(tensor, PerRow(trace.batch_of(source)))
    return result


class Trace(TorchFunctionMode):
    """Tags each tensor that is computed from the batch. It reads no value from the device, and keeps no tensor alive.

    Attributes:
        rows: Those of the micro-batch that is being run.
        reductions: How many tensors with a gradient have been reduced over the batch.
        numbers_read: The counts that the loss has turned into Python numbers, each with what dividing by it means.
        on_backward: Weights a loss that `Tensor.backward` is called on.
    """

    def __init__(self, shifts_labels: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._shifts_labels = shifts_labels
        self._tags: dict[int, tuple[weakref.ref[torch.Tensor], Tag]] = {}
        self._paused, self._shows_indexing = True, False
        self._compared: tuple[float, Any] | None = None
        self._sources: dict[int, tuple[float, torch.Tensor]] = {}
        self.rows = 1
        self.reductions = 0
        self.numbers_read: list[tuple[float, Term]] = []
        self.on_backward: Callable[[torch.Tensor], torch.Tensor] | None = None

    # Starting and stopping

    @contextmanager
    def running(self) -> Iterator[None]:
        token, was_paused, self._paused = _CURRENT.set(self), self._paused, False
        was_shown = self._show_indexing(compat.hides_indexing())
        try:
            with nullcontext() if compat.current_function_mode() is self else self:
                yield
        finally:
            self._paused = was_paused
            self._show_indexing(was_shown)
            _CURRENT.reset(token)

    def _show_indexing(self, shown: bool) -> bool:
        was_shown, self._shows_indexing = self._shows_indexing, shown
        for reference, _ in list(self._tags.values()) if shown != was_shown else ():
            compat.show_indexing(reference(), shown)
        return was_shown

    @contextmanager
    def paused(self) -> Iterator[None]:
        """If no other mode has been entered since, this one is left, so that the block runs at full speed."""
        was_paused, self._paused = self._paused, True
        leaves_mode = compat.current_function_mode() is self
        if leaves_mode:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call,unused-ignore]
        try:
            yield
        finally:
            if leaves_mode:
                self.__enter__()  # type: ignore[no-untyped-call,unused-ignore]
            self._paused = was_paused

    @property
    def is_empty(self) -> bool:
        return not self._tags

    @property
    def is_paused(self) -> bool:
        return self._paused

    # Tags

    def tag(self, value: Any) -> Tag | None:
        reference, tag = self._tags.get(id(value), (None, None))
        return tag if reference is not None and reference() is value else None

    def set(self, tensor: torch.Tensor, tag: Tag) -> None:
        if not isinstance(tensor, torch.nn.Parameter):
            # A tag can hold a part of the graph, so it goes when its tensor does.
            self._tags[id(tensor)] = weakref.ref(tensor, partial(self._tags.pop, id(tensor))), tag
            if self._shows_indexing:
                compat.show_indexing(tensor, True)

    def batch_of(self, value: Any) -> int | None:
        """The position of the one micro-batch that these tensors are from, if that is known."""
        tags = (self.tag(tensor) for tensor in tensors_in(value))
        batches = {tag.batch for tag in tags if isinstance(tag, (PerRow, Reduced))} - {None}
        return batches.pop() if len(batches) == 1 else None

    def add_batch(self, batch: Any, position: int | None) -> None:
        self.rows = count_rows(batch)
        for key, value in batch.items() if isinstance(batch, Mapping) else [(None, batch)]:
            for tensor in tensors_in(value):
                if tensor.ndim:
                    self.set(tensor, PerRow(position, recipes.column(key) if key and tensor is value else None))

    def add_label_count(self, count: Any) -> None:
        """Start a micro-batch, whose loss is given this `num_items_in_batch`."""
        self._compared, self._sources = None, {}
        self.numbers_read = [(count, _SHARE)] if isinstance(count, (int, float)) else []
        if isinstance(count, torch.Tensor):
            self.set(count, Reduced((Term(Kind.STATISTIC),), as_count=_SHARE))

    def declare(self, loss: torch.Tensor, reduction: Any) -> None:
        """`reduction` is as for `declare_reduction`, or a `Term`."""
        if isinstance(reduction, Term):
            term = reduction
        elif isinstance(reduction, torch.Tensor):
            with self.paused():
                traced = as_divisor(reduction, self.tag(reduction))
            term = traced or Term(Kind.MEAN, count_from(None, lambda: reduction.detach().reshape(())))
        else:
            term = declared_term(reduction, self._shifts_labels)
        self.set(loss, Reduced((replace(term, is_declared=True),), self.batch_of(loss)))

    def terms(self, loss: torch.Tensor) -> tuple[Term, ...]:
        tag = self._tag_of_input(loss)
        return (Term(Kind.HIDDEN),) if tag is None else terms_of(loss, tag)

    def source_of(self, value: Any) -> Any:
        """The tensor whose `item()` has given this very number, or else the value itself."""
        return self._sources.get(id(value), (None, value))[1]

    def _tag_of_input(self, tensor: torch.Tensor) -> Tag | None:
        tag = self.tag(tensor)
        if tag is not None or not tensor.requires_grad:
            return tag
        if tensor.grad_fn is None or isinstance(tensor._base, torch.nn.Parameter):
            return _CONSTANT
        # No traced operation has made it, so it is from a kernel, from compiled code or from a skipped module.
        has_rows = tensor.ndim > 0 and len(tensor) % self.rows == 0 and tensor.numel() > 1
        self.set(tensor, tag := PerRow() if has_rows else Reduced((Term(Kind.HIDDEN),)))
        return tag

    # Every torch function comes through here.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compat.is_compiling() or self._paused:
            return func(*args, **kwargs)
        if isinstance(func, _RAW_OPERATORS):  # Compiled code and custom kernels call these. What they make is hidden.
            return func(*args, **kwargs)
        name, in_place = name_of(func)
        if name == "backward":
            return self._backward(func, args, kwargs)
        if name == "div" and len(args) == 2:
            args = args[0], self._safe_divisor(args[1])
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        # An operation in place needs the tags, and a number's value, from before it.
        inputs = self._inputs(name, args, kwargs) if in_place else None
        if name in ("gt", "lt") and len(args) == 2 and type(args[1]) in (int, float) and 0 < args[1] <= 1:
            self._compared = (args[1], first) if as_divisor(first, self.tag(first)) else self._compared
        before = _copy(first) if in_place and first is not None and first.numel() == 1 else None
        result = func(*args, **kwargs)
        outputs = tensors_in(first if in_place else result) if name != "shape" else []
        if not outputs:
            if name in ("item", "int", "float", "index", "tolist") and isinstance(result, (int, float)):
                self._note_number(result, first)
        elif name == "copy" and in_place and (tag := self.tag(args[1])) is not None:
            self.set(args[0], tag)
        elif name == "grad":
            self._note_gradients(args[0], outputs, is_property=first is not None)
        elif not _is_fresh(name, first) and (inputs := self._inputs(name, args, kwargs) if inputs is None else inputs):
            for position, output in enumerate(outputs):
                operation = Operation(func, name, in_place, args, kwargs, output, inputs, before, self.rows)
                self._note(operation, position if isinstance(result, (tuple, list)) else None, len(outputs))
        return result

    def _inputs(self, name: str, args: Any, kwargs: Any) -> list[tuple[torch.Tensor, Tag]]:
        tensors = tensors_in(args[0] if name in _TAKES_FORM_ONLY else (args, kwargs))
        return [(tensor, tag) for tensor in tensors if (tag := self._tag_of_input(tensor)) is not None]

    def _note(self, op: Operation, position: int | None, outputs: int) -> None:
        per_row = [tag for _, tag in op.inputs if isinstance(tag, PerRow)]
        reduced = [(tensor, tag) for tensor, tag in op.inputs if isinstance(tag, Reduced)]
        tag: Tag
        if not per_row and not reduced:
            tag = _CONSTANT
        elif not per_row or _adds_up_rows(op, per_row, bool(reduced)):
            tag = from_reduced(op)
        elif any(tensor.ndim and tensor.shape == op.result.shape and op.rows > 1 for tensor, _ in reduced):
            tag = Reduced((Term(Kind.STATISTIC),), op.batch)  # The other input was reduced in a way that wasn't seen.
        else:
            tag = from_rows(op, _divisor_of_rows(op, reduced))
            if reduced and op.name in ("add", "sub") and isinstance(tag, PerRow):
                tag = added_to_rows(op, tag)
        if isinstance(tag, Reduced) and per_row:
            tag = replace(
                tag, terms=tuple(each if each.site else replace(each, site=call_site()) for each in tag.terms)
            )
        if position is not None and not isinstance(tag, Constant):
            tag = replace(tag, recipe=None)
            is_each_row = op.name in ("unbind", "split", "chunk") and outputs == op.rows == len(
                op.argument(0, "input", "tensor")
            )
            is_each_row = is_each_row and op.argument(1 if op.name == "unbind" else 2, "dim", default=0) == 0
            if is_each_row and (op.name != "chunk" or outputs > 2) and per_row and per_row[0].row is None:
                tag = PerRow(op.batch, divisor=per_row[0].divisor, row=position)
        if isinstance(tag, PerRow) and tag.row is not None and op.result.numel() == 1:
            tag = as_only_row(op, tag)
        self.reductions += isinstance(tag, Reduced) and (op.result.requires_grad or not torch.is_grad_enabled())
        self.set(op.result, tag)

    def _safe_divisor(self, divisor: Any) -> Any:
        """The mean over a micro-batch with no label is 0 / 0, whose gradient would be NaN even at a weight of 0."""
        if self._compared is not None and not isinstance(divisor, torch.Tensor) and divisor == self._compared[0]:
            # Python's max(1, count) has returned its 1, which stands for the count.
            (least, count), self._compared = self._compared, None
            divisor = count if count == least or count == 0 else divisor
        tag = self.tag(divisor)
        if not isinstance(divisor, torch.Tensor):
            return 1 if divisor == 0 and any(number == 0 for number, _ in self.numbers_read) else divisor
        meaning = as_divisor(divisor, tag)
        reduced = tag.alone if isinstance(tag, PerRow) else tag
        if meaning is None or meaning is _SHARE or not isinstance(reduced, Reduced):
            return divisor
        safe = divisor.masked_fill(divisor == 0, 1)
        is_guarded = meaning.count is not None and meaning.count.guarded is not None
        reduced = replace(reduced, as_count=meaning if is_guarded else guarded_by(meaning, safe))
        self.set(safe, replace(tag, alone=reduced) if isinstance(tag, PerRow) else reduced)
        return safe

    def _note_number(self, number: float, tensor: torch.Tensor | None) -> None:
        if type(number) is float and tensor is not None and not tensor.requires_grad:
            self._sources[id(number)] = number, tensor
        if (meaning := as_divisor(tensor, self.tag(tensor))) is not None:
            self.numbers_read.append((number, meaning))

    def _note_gradients(self, source: Any, gradients: list[torch.Tensor], is_property: bool) -> None:
        """GradCache multiplies a loss's gradient with the model's outputs, and that sum stands for the loss."""
        if is_property:
            divisor = _WEIGHTED if isinstance(self.tag(source), PerRow) else None
        else:
            term = self.terms(tensors_in(source)[0])[0]
            divisor = (
                None if term.kind is Kind.SUM else term if term.kind is Kind.SHARE else Term(Kind.MEAN, term.count)
            )
        for gradient in gradients if divisor else ():
            self.set(gradient, PerRow(self.batch_of(source), divisor=divisor))

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        loss = args[0][0] if isinstance(args[0], (tuple, list)) and len(args[0]) == 1 else args[0]
        given = [kwargs.get("gradient"), kwargs.get("grad_tensors"), *args[1:2]]
        if self.on_backward and isinstance(loss, torch.Tensor) and all(each is None for each in given):
            args = self.on_backward(loss), *args[1:]
        return func(*args, **kwargs) if torch.is_grad_enabled() or loss.requires_grad else None


def declared_term(reduction: Any, shifts_labels: bool) -> Term:
    if reduction == "sum":
        return Term(Kind.SUM, is_declared=True)
    return Term(Kind.MEAN, declared_count(reduction, shifts_labels), is_declared=True)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Those in nested dicts, lists and tuples."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
        return [tensor for item in value if not isinstance(item, _ATOMS) for tensor in tensors_in(item)]
    return tensors_in(list(value.values())) if isinstance(value, Mapping) else []


def _is_fresh(name: str, like: torch.Tensor | None) -> bool:
    """Whether the call takes no more than a device and a type from its tensor, as `zeros_like(loss)` does."""
    return name.startswith("new") or (name.endswith("_like") and like is not None and like.ndim == 0)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _adds_up_rows(op: Operation, per_row: list[PerRow], has_reduced: bool) -> bool:
    """Whether a loop over the rows is adding one row's loss to the others'."""
    rows = {tag.row for tag in per_row}
    if op.result.numel() != 1 or op.name in SAME_VALUE:
        return False
    if op.name in ("add", "sub") and None not in rows:
        return has_reduced or len(rows) > 1
    return has_reduced and op.name in ("add", "sub", "stack")


def _divisor_of_rows(op: Operation, reduced: list[tuple[torch.Tensor, Reduced]]) -> Term | None:
    """As in `(losses / mask.sum()).sum()`."""
    for tensor, tag in reduced:
        if op.name == "div" and tensor is op.argument(1, "other"):
            return as_divisor(tensor, tag)
        if op.name == "mul" and tag.is_inverse:
            return tag.as_count
    return None
