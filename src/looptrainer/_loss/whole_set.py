"""The loss of a whole evaluation set as one batch, and likewise its metrics.

Each batch is traced as in training. No gradient is waiting, so no count has to be predicted: a mean's sum and its count
are added up over all batches and processes, and divided at the end.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from looptrainer import compat
from looptrainer._loss.counts import Count, usual_count
from looptrainer._loss.declarations import ROW_MEAN, is_models_loss
from looptrainer._loss.hooks import HookContext, LossHooks
from looptrainer._loss.probe import DECLARE, HiddenTerms, Undecided
from looptrainer._loss.reader import Reading, TermReader
from looptrainer._loss.scaling import CONSTANT_KEY, Keys, with_values
from looptrainer._loss.skipping import SkippedModules, tag_outputs
from looptrainer._loss.terms import Kind, Term
from looptrainer._loss.totals import are_recognisable, read_numbers
from looptrainer._loss.trace import Trace, declared_term, untraced
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_SUMS, _WHOLE = "sums", "whole"
_LOSS = "loss"  # No metric can have this name.


class _Tally(NamedTuple):
    """What one process has of the terms that share a count.

    Attributes:
        total: Their sum over all items.
        counts: The count in each batch. A sum that is divided by nothing has none.
    """

    total: float
    counts: list[float]


class _Figure:
    """One number for the whole set. If any batch's terms are unknown, it goes by the batches' whole values."""

    def __init__(self) -> None:
        self._values: dict[str, list[tuple[Any, Any]]] = defaultdict(list)  # Each is with what it was divided by.
        self._counts: dict[str, list[Any]] = defaultdict(list)
        self._has_terms = True

    def add(self, value: torch.Tensor, terms: Sequence[Term] | None, whole: Term, batch: Any) -> None:
        """`whole` is what `value` is taken for without its `terms`."""
        self._has_terms &= terms is not None
        keys, numbers = Keys(), {}
        for term in terms or ():
            key, count = keys.of_count(term) or (_SUMS, None)
            numbers[key] = self._add_value(key, term.value, count, batch)
        numbers[_WHOLE] = self._add_value(_WHOLE, value.detach().mean(), whole.count, batch)
        for key, number in numbers.items():  # Terms that share a count add it once.
            if number is not None:
                self._counts[key].append(number)

    def _add_value(self, key: str, value: Any, count: Count | None, batch: Any) -> Any:
        """Returns the count's value in this batch, or `None` for a sum."""
        if count is None:
            self._values[key].append((value, 1))
            return None
        number = count.of(batch)
        self._values[key].append((value, count.guarded() if count.guarded else number))
        return number

    def tallies(self) -> tuple[bool, dict[str, _Tally]]:
        """This reads the numbers from the device."""
        found = {}
        for key, pairs in self._values.items():
            values, divisors = (read_numbers(each) for each in zip(*pairs, strict=True))
            # A mean over nothing is NaN, and adds nothing.
            total = sum(value * divisor for value, divisor in zip(values, divisors, strict=True) if divisor)
            found[key] = _Tally(total, read_numbers(self._counts[key]))
        return self._has_terms, found


def _combined(processes: Sequence[tuple[bool, dict[str, _Tally]]], copies: int) -> float:
    """`copies` processes have had the same rows, as they do under tensor parallelism."""
    totals: dict[str, float] = defaultdict(float)
    counts: dict[str, list[float]] = defaultdict(list)
    for key, tally in (item for _, tallies in processes for item in tallies.items()):
        totals[key] += tally.total
        counts[key] += tally.counts
    by_terms = all(has_terms for has_terms, _ in processes) and are_recognisable(counts)
    keys = [key for key in totals if (key != _WHOLE) == by_terms]
    has_no_item = [key for key in keys if counts[key] and not sum(counts[key]) and not totals[key]]
    if has_no_item and set(keys) <= {*has_no_item, CONSTANT_KEY}:
        return math.nan
    # A sum has no count. A mean whose count is 0 in the whole set was divided by its guard, and is like a sum.
    return sum(totals[key] / (sum(counts[key]) or copies) for key in keys)


class SetLoss:
    """Runs the batches of one evaluation, and keeps what it needs of their losses and metrics."""

    def __init__(self, trainer: LoopTrainer, hooks: LossHooks) -> None:
        self._trainer, self._hooks = trainer, hooks
        # The model that steps are given. Its readers must not refer to this object, or a cycle would keep it alive.
        self._called = called = SimpleNamespace(model=trainer.model)
        self._shifts, self._reduction = compat.drops_first_label(trainer), trainer.loop_options.loss_reduction
        self._inner = ROW_MEAN if compat.library_averages_rows(trainer) else None
        self._reader = TermReader(trainer, hooks, lambda: called.model, self._shifts)
        self._skipped = SkippedModules(trainer, lambda: called.model)
        self._log_once = OnceLogger(enabled=trainer.is_world_process_zero())
        self._figures: dict[str, _Figure] = defaultdict(_Figure)
        # XLA would compile each batch's numbers into a graph of their own.
        cannot_trace = compat.shards_sequences(trainer) or trainer.args.device.type == "xla"
        is_settled = self._reduction is not None or (self._inner is not None and not hooks.names)
        self._traces, self._can_read = not (cannot_trace or is_settled), True

    def run(self, model: Any, step: Callable[[Any, bool], Any], batch: Any, loss_only: bool, is_real: bool) -> Any:
        """Return `step(batch, loss_only)`.

        Its loss is added to the set's if it `is_real`. It is read in any case, as a probe may need every process.
        """
        trainer, self._called.model, source = self._trainer, model, copy.copy(batch)  # The loss may pop the labels.
        trace = Trace(self._shifts) if self._traces else None
        with ExitStack() as stack:
            stack.enter_context(compat.shown_as_whole_window(trainer, 1, marks_processes=trace is not None))
            count = compat.evaluation_count(trainer, source, self._shifts) if self._inner is None else None
            stack.enter_context(compat.counted_as(trainer, count))
            stack.enter_context(self._hooks_applied())
            unweighted = stack.enter_context(trainer._loop_state.metrics.target.deferring())
            reading = Reading(source, 0, count, trace, trains=False, rerun=lambda rows: step(rows, True)[0])
            if trace is None:
                outputs = step(batch, loss_only)
            else:
                stack.enter_context(self._watching(model, trace, reading))
                with trace.running():
                    outputs = step(batch, loss_only)
            terms = None if outputs[0] is None else self._terms_of_loss(outputs[0], reading)
        if is_real and outputs[0] is not None:
            self._figures[_LOSS].add(outputs[0], terms, self._whole(source, self._reduction), source)
        for name, value in unweighted if is_real else ():
            self._add_metric(name, value, reading)
        return outputs

    @contextmanager
    def _hooks_applied(self) -> Iterator[None]:
        trainer, names = self._trainer, self._hooks.names
        context = HookContext(False, lambda name, value, _: trainer.record_metric(name, value), self._inner)
        with ExitStack() as stack:
            if names:
                stack.enter_context(self._hooks.applied(context))
            if "loss_and_metrics" in names:
                stack.enter_context(compat.loss_without_labels(trainer))
            yield

    @contextmanager
    def _watching(self, model: Any, trace: Trace, reading: Reading) -> Iterator[None]:
        trace.add_batch(reading.batch, 0)
        trace.add_label_count(reading.count)
        generate = getattr(self._trainer.model, "generate", None)

        def generate_untraced(*args: Any, **kwargs: Any) -> Any:
            with untraced():
                return generate(*args, **kwargs)  # type: ignore[misc]

        with ExitStack() as stack:
            stack.enter_context(self._skipped.skipped(trace, None))
            # Without gradients, nothing else tells what a kernel has made from a constant.
            watched = compat.outermost_eager_module(self._trainer, model)
            stack.enter_context(compat.outputs_observed(watched, lambda _, outputs: tag_outputs(trace, outputs, 0)))
            if generate is not None:
                stack.enter_context(compat.generation_replaced(self._trainer.model, generate_untraced))
            yield

    def _whole(self, batch: Any, reduction: Any) -> Term:
        if reduction is not None:
            return declared_term(reduction, self._shifts)
        return self._inner or Term(Kind.MEAN, usual_count(batch, self._shifts))

    def _terms_of_loss(self, loss: torch.Tensor, reading: Reading) -> list[Term] | None:
        if reading.trace is None or not self._can_read:
            return None
        try:
            return self._counted(loss, self._reader.terms(loss, reading, ()), reading)
        except (Undecided, HiddenTerms):
            self._can_read = False
            if not is_models_loss(self._trainer) or self._hooks.names:
                words = usual_count(reading.batch, self._shifts).words
                self._log_once.warn(
                    f"The evaluation's loss can't be traced, and is taken for a mean over {words}. {DECLARE}"
                )
            return None

    def _counted(self, value: torch.Tensor, terms: Sequence[Term], reading: Reading) -> list[Term]:
        """Each term with its value, as a sum or as a mean over a count."""
        if any(term.kind in (Kind.HIDDEN, Kind.BY_COLUMN) for term in terms):
            raise Undecided
        counted, given = [], reading.count
        for term in with_values(value, terms):
            if term.kind is Kind.SHARE:
                term = replace(term, kind=Kind.MEAN, count=Count("labels", "labels", None, lambda: given))
            if term.times_processes:  # That makes up for an average over processes, which there is none of here.
                term = replace(term, value=term.value / self._trainer.accelerator.num_processes)
            counted.append(term)
        return counted

    def _add_metric(self, name: str, value: Any, reading: Reading) -> None:
        terms = None
        if reading.trace is not None:
            value = reading.trace.source_of(value)
            with suppress(Undecided):
                unprobed = replace(reading, can_probe=False, keys=Keys())
                terms = (
                    self._counted(value, self._reader.terms(value, unprobed, ()), reading)
                    if torch.is_tensor(value)
                    else None
                )
        self._figures[name].add(torch.as_tensor(value).float(), terms, self._whole(reading.batch, None), reading.batch)

    def result(self, ranks: Collectives) -> tuple[float | None, dict[str, float]]:
        """The loss and the metrics. Every process must call it."""
        own = {name: figure.tallies() for name, figure in self._figures.items()}
        gathered, copies = ranks.gather(own), max(ranks.count // compat.data_parallel_size(self._trainer), 1)
        names = dict.fromkeys(name for each in gathered for name in each)
        figures = {name: _combined([each[name] for each in gathered if name in each], copies) for name in names}
        loss = figures.pop(_LOSS, None)
        can_gather = ranks.count == self._trainer.accelerator.num_processes  # Under XLA, Trainer's loss stays.
        return loss if can_gather else None, figures
