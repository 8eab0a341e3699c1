"""Read a traced loss's terms, and settle the doubtful ones with a probe. Each is probed once in a run."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._loss import probe
from looptrainer._loss.counts import NOTHING
from looptrainer._loss.hooks import LossHooks
from looptrainer._loss.scaling import Keys, with_values
from looptrainer._loss.side_effects import side_effects_undone, variables
from looptrainer._loss.terms import Kind, Term
from looptrainer._loss.trace import Trace
from looptrainer._utils.batches import count_labels, count_rows
from looptrainer._utils.modules import evaluating

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_NAMES_ACCUMULATION = re.compile(r"acc(um|_)|(^|_)(ga|gas)($|_)|^_?(n_|num_)?steps$", re.IGNORECASE)


@dataclass
class Reading:
    """One micro-batch while its loss is being run.

    Attributes:
        count: What it is given as `num_items_in_batch`.
        trace: `None` if the loss's term is known without one.
        can_probe: Its loss can be run again, which one that a phase has computed can't.
        rerun: In an evaluation, gives the loss of other rows in the way that this one was computed.
        has_own_step: A `training_step` is running that has not called Trainer's.
    """

    batch: Any
    position: int
    count: Any
    trace: Trace | None
    trains: bool = True
    can_probe: bool = True
    has_own_step: bool = False
    rerun: Callable[[Any], Any] | None = None
    keys: Keys = field(default_factory=Keys)
    backpropagated: list[torch.Tensor] = field(default_factory=list)
    metrics: list[tuple[str, Any, bool]] = field(default_factory=list)
    settled: dict[object, Term] = field(default_factory=dict)


class TermReader:
    """Remembers what each probe has shown.

    Attributes:
        observe: While a probe runs, this is given each loss that would be backpropagated.
    """

    def __init__(self, trainer: LoopTrainer, hooks: LossHooks, model: Callable[[], Any], shifts_labels: bool) -> None:
        self._trainer, self._hooks, self._model, self._shifts_labels = trainer, hooks, model, shifts_labels
        self._verdicts: dict[tuple[Any, str], probe.Verdict] = {}
        self.observe: Callable[[torch.Tensor], None] | None = None

    def terms(self, loss: torch.Tensor, reading: Reading, window: Sequence[Any]) -> list[Term]:
        """None of them is in doubt any more. Call it while the trace is paused."""
        trace = reading.trace
        assert trace is not None
        terms = [_with_label_count(term, trace) for term in trace.terms(loss)]
        has_read_zero = any(number == 0 for number, _ in trace.numbers_read)
        rows = count_rows(reading.batch)
        for term in terms:
            if probe.is_doubtful(term, rows, trace.numbers_read) and term.origin not in reading.settled:
                # Only the value of what was divided tells whether a count of 0 was its count.
                asked = _with_dividend(term, with_values(loss, terms)) if has_read_zero else term
                reading.settled[term.origin] = self._settle(reading.keys.of_doubt(term), asked, terms, reading, window)
        return [_as_settled(t, reading) if probe.is_doubtful(t, rows, trace.numbers_read) else t for t in terms]

    def _settle(self, key: str, term: Term, terms: Sequence[Term], reading: Reading, window: Sequence[Any]) -> Term:
        assert reading.trace is not None
        numbers_read, rows = reading.trace.numbers_read, count_rows(reading.batch)
        if term.kind is Kind.SUM and term.sizes and term.sizes[0][0] == 0:
            # The sum of an empty tensor adds nothing, neither to a sum nor to a count, and a probe would learn nothing.
            return replace(term, kind=Kind.MEAN, count=NOTHING)
        if not reading.can_probe:
            return probe.unprobed(term, numbers_read, rows)
        loss = _code_of(self._hooks.loss_fn)
        if (loss, key) not in self._verdicts:
            seen = list(_by_key(terms, Keys(), rows, numbers_read))
            # A loss over no label is 0 or NaN whatever it is.
            labelled = (each for each in (reading.batch, *window) if count_labels(each, self._shifts_labels))
            once, twice = self._observations(key, next(labelled, reading.batch), reading)
            if not all(math.isfinite(each.value) for each in once.terms.values() if each.kind is Kind.HIDDEN):
                return term  # Nothing can be told from NaN, and an update that is made from it will be skipped.
            verdict = probe.verdict(key, term, seen, once, twice, reading.batch)
            may_be_guarded = term.by_row or any(
                not torch.is_tensor(x.number) and x.number == 1 and x.power < 0 for x in term.factors
            )
            if may_be_guarded and key in once.terms and not once.terms[key].value:
                return verdict(term, numbers_read)  # A sum that is 0 has shown nothing, and is tried again.
            self._verdicts[loss, key] = verdict
        return self._verdicts[loss, key](term, numbers_read)

    def _observations(self, key: str, batch: Any, reading: Reading) -> tuple[probe.Observation, probe.Observation]:
        """On a part of the batch, or on all of it if the term is made by rows that the part has left out."""
        for whole in (False, True):
            samples = probe.sample_batches(batch, whole)
            once = self._observation(samples[0], reading)
            is_shown = key in once.terms and bool(once.terms[key].value)
            if is_shown or Kind.HIDDEN.name in key or count_rows(samples[0]) == count_rows(batch):
                break
        return once, self._observation(samples[1], reading)

    def _observation(self, batch: Any, reading: Reading) -> probe.Observation:
        """Run the loss on `batch` without gradients, dropout or compilation, and undo what else it does."""
        trainer, model, trace, keys = self._trainer, self._model(), Trace(self._shifts_labels), Keys()
        rows, found = count_rows(batch), dict[str, Term]()

        def observe(loss: torch.Tensor) -> torch.Tensor:
            with trace.paused():
                terms = with_values(loss, [_with_label_count(term, trace) for term in trace.terms(loss)])
                found.update({**_by_key(terms, keys, rows, trace.numbers_read), **found})
            return loss

        trace.add_batch(batch, None)
        trace.add_label_count(reading.count)
        trace.on_backward = self.observe = observe  # type: ignore[assignment]
        try:
            with ExitStack() as stack:
                stack.enter_context(side_effects_undone(trainer, self._hooks.loss_fn))
                was_training = trainer.model.training
                stack.enter_context(evaluating(trainer.model))
                trainer.model.training = was_training  # A loss may have a term for training only.
                for context in (compat.as_probe(trainer, rows), self._hooks.called_anew(), trace.running()):
                    stack.enter_context(context)
                if reading.rerun is not None:
                    observe(reading.rerun(copy.copy(batch)))
                elif reading.has_own_step:
                    observe(trainer.training_step(model, copy.copy(batch), *compat.count_argument(reading.count)))
                else:
                    inputs = compat.prepare_inputs_anew(trainer, copy.copy(batch))
                    with trainer.compute_loss_context_manager():
                        observe(trainer.compute_loss(model, inputs, **compat.count_keyword(reading.count)))
        except Exception as error:
            # The cause is not quoted, or a lack of memory would be answered with a smaller batch and another probe.
            cause = f"a term may be a sum or a mean, and trying it on {rows} rows raised {type(error).__name__}"
            raise probe.undecided(cause) from error
        finally:
            self.observe = None
        return probe.Observation(found, trace.numbers_read)

    def refuse_stored_accumulation(self, terms: Sequence[Term], steps: int) -> None:
        """The loss is shown one accumulation step, but it may have kept the real number somewhere else."""
        factors = (factor for term in terms if term.kind is Kind.MEAN for factor in term.factors)
        if steps == 1 or not any(
            type(each.number) is int and (each.number, each.power) == (steps, -1) for each in factors
        ):
            return
        for name, value in _with_settings(variables(self._trainer, self._hooks.loss_fn), self._trainer.args):
            if type(value) is int and value == steps and _NAMES_ACCUMULATION.search(name):
                raise probe.undecided(
                    f"it divides a mean by {steps}, which may be the accumulation steps that it has in `{name}`. "
                    "If so, drop that division, or divide by self.args.gradient_accumulation_steps."
                    " If not, declare the result"
                )


def _with_settings(named: Iterable[tuple[str, Any]], args: object) -> Iterator[tuple[str, Any]]:
    """Also what is in a config, which may be a dict or any object."""
    for name, value in named:
        yield name, value
        is_config = value is not args and not callable(value) and not name.startswith("_loop")
        if is_config and not type(value).__module__.startswith(("transformers", "accelerate")):
            settings = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            yield from ((str(key), item) for key, item in settings.items())


def _code_of(loss_fn: Any) -> Any:
    """A session's caller may make a new closure of one function for each call."""
    return getattr(getattr(loss_fn, "func", loss_fn), "__code__", type(loss_fn))


def _with_label_count(term: Term, trace: Trace) -> Term:
    is_share = term.kind in (Kind.SUM, Kind.HIDDEN) and probe.divided_by_label_count(term, trace.numbers_read)
    return replace(term, kind=Kind.SHARE) if is_share else term


def _with_dividend(term: Term, terms: Sequence[Term]) -> Term:
    """Its value becomes that of all the terms that were divided together with it, as a loop's chunks are."""
    divisions = [factor for factor in term.factors if factor.power < 0]
    together = (each for each in terms if any(factor in each.factors for factor in divisions))
    return replace(term, value=sum(abs(each.value) for each in together))


def _as_settled(term: Term, reading: Reading) -> Term:
    settled = reading.settled[term.origin]
    return replace(term, kind=settled.kind, count=settled.count)


def _by_key(terms: Sequence[Term], keys: Keys, rows: int, numbers_read: probe.NumbersRead) -> dict[str, Term]:
    def key(term: Term) -> str:
        if probe.is_doubtful(term, rows, numbers_read):
            return keys.of_doubt(term)
        return keys.of_term(term)

    found: dict[str, Term] = {}
    for term in terms:
        first = found.setdefault(name := key(term), term)
        if first is not term and term.by_row and first.value is not None:
            found[name] = replace(first, value=first.value + term.value)
    return found
