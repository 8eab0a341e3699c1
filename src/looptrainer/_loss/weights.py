"""Give each micro-batch's loss the weight that makes a window add up to the same loss on one large batch.

1. The loss is run as if its micro-batch were the whole window: it is shown one accumulation step and one process.
2. A trace watches it, and finds its terms and what each is a mean over (`trace.py`, and `reader.py` if in doubt).
3. Each mean is multiplied by its count over the window's, on its way into the backward pass (`scaling.py`).
4. The window's counts had to be predicted for that. Afterwards they are checked, and the gradient is corrected if
   one was off (`totals.py`).

A model's own loss that proves to be a single term is not traced again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._loss import declarations, report
from looptrainer._loss.counts import ROWS, Count, declared_count, usual_count
from looptrainer._loss.hooks import HookContext, LossHooks
from looptrainer._loss.probe import HiddenTerms, Undecided, undecided, unprobed
from looptrainer._loss.reader import Reading, TermReader
from looptrainer._loss.scaling import is_sum_of_terms, weighted
from looptrainer._loss.skipping import SkippedModules
from looptrainer._loss.terms import Kind, Term
from looptrainer._loss.totals import Outcome, WindowTotals
from looptrainer._loss.trace import Trace, declared_term
from looptrainer._step.gradient_sync import GradientSync
from looptrainer._step.micro_batches import MicroBatch
from looptrainer._step.parameters import ParameterCache
from looptrainer._utils.batches import Filler, count_labels, count_rows
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer.run import Run, Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_WRONG_WEIGHT = "Trainer gives this model's accumulated losses the wrong weight"


def _kept(loss: torch.Tensor) -> torch.Tensor:
    """A copy, since a CUDA graph writes the next micro-batch's loss into the same memory."""
    return loss.detach().clone()


@dataclass
class Pass:
    """One pass over a window.

    Attributes:
        term: What the whole loss is, if it is not traced.
        inner: What `compute_loss` is, if the trainer has settled that. It is then run as on Trainer.
        is_users: The loss is not simply the model's.
        trainers_weight: What Trainer would multiply the model's loss by, if that is still to be compared.
        terms: Those of each loss that was weighted.
        must_repeat: It was run on an assumption that has proved wrong.
    """

    window: Window
    totals: WindowTotals
    term: Term | None
    inner: Term | None
    is_users: bool
    is_remembered: bool
    share_factor: int
    trainers_weight: float | None
    terms: list[Sequence[Term]] = field(default_factory=list)
    has_added_terms: bool = False
    must_repeat: bool = False


@dataclass(frozen=True)
class _Remembered:
    """The one term of the model's own loss, with the circumstances in which it was found."""

    term: Term
    had_count: bool
    has_added_terms: bool


class LossWeights:
    """Weights the losses of one pass over a window.

    Attributes:
        scale: A session's factor for the whole pass.
        in_session: Every pass is traced, as the session needs its counts to add it to the others.
    """

    def __init__(
        self,
        trainer: LoopTrainer,
        run: Run,
        hooks: LossHooks,
        gradient_sync: GradientSync,
        parameters: ParameterCache,
        log_once: OnceLogger,
    ) -> None:
        self._trainer, self._run, self._hooks, self._log_once = trainer, run, hooks, log_once
        self._gradient_sync, self._parameters = gradient_sync, parameters
        self._ranks = Collectives(trainer.accelerator)
        self._accelerate_divisor = trainer.accelerator.gradient_accumulation_steps
        self._shifts = compat.drops_first_label(trainer)
        self._reader = TermReader(trainer, hooks, lambda: compat.model_for_probe(trainer, run.model), self._shifts)
        self._reduction = trainer.loop_options.loss_reduction
        self._remembered: _Remembered | None = None
        self._backward = trainer.accelerator.backward
        self._skipped = SkippedModules(trainer, lambda: run.model)
        self._has_changed = False
        self._dry_run_values: list[Any] | None = None
        self._compared_lengths: set[int] = set()
        self._has_replicas = self._ranks.count > 1 or trainer.args.n_gpu > 1
        self.trace = Trace(self._shifts)
        self.current: Pass | None = None
        self.reading: Reading | None = None
        self.scale, self.in_session = 1.0, False

    @property
    def is_probing(self) -> bool:
        return self._reader.observe is not None

    # A pass

    def new_trace(self) -> None:
        """Tags last for a step, since a replay is given the tensors that the first pass has prepared."""
        if not self.trace.is_empty:
            self.trace = Trace(self._shifts)

    def new_pass(self, window: Window, known: dict[str, float] | None = None, may_remember: bool = True) -> Pass:
        trainer, count, length = self._trainer, window.num_items, len(window.batches)
        inner = declarations.trainers_own_scaling(trainer, compat.model_gets_count(trainer, count))
        if inner is declarations.EQUAL_MEAN and self.in_session:
            inner = declared_term("labels", self._shifts)  # A session's calls may be of any size.
        is_users = bool(self._hooks.names) or not declarations.is_models_loss(trainer)
        remembered = self._remembered if may_remember and not is_users else None
        if remembered is not None and remembered.had_count != (count is not None):
            remembered = None
        term: Term | None
        if self._reduction is not None:
            term, inner, remembered = declared_term(self._reduction, self._shifts), None, None
        elif inner is not None:
            term, remembered = None if self._hooks.names else inner, None
        elif length == 1 and not self.in_session and not self._has_replicas:
            term, remembered = declarations.SCALED, None
        else:
            term = remembered.term if remembered else None
        usual = {"rows": ROWS, **({"labels": declared_count("labels", self._shifts)} if self._hooks.names else {})}
        totals = WindowTotals(window.batches, self._ranks, trainer.args.device, known, usual)
        trainers_weight = None
        if length not in self._compared_lengths and not (is_users or inner or self.in_session or self._reduction):
            self._compared_lengths.add(length)
            trainers_weight = compat.trainers_weight(trainer, count, length, self._accelerate_divisor)
        if trainers_weight not in (None, 1) and term is declarations.SCALED and not trainer.loop_options.unpad:
            self._log_once.corrected(_WRONG_WEIGHT)
        share_factor = compat.share_factor(trainer, count) if self._ranks.count > 1 else 1
        return Pass(window, totals, term, inner, is_users, remembered is not None, share_factor, trainers_weight)

    def settle(self, done: Pass) -> Outcome | None:
        """After a pass, on every process. Returns what a trace has shown, if there was one on any."""
        is_traced = done.term is None or done.must_repeat
        if not (self._ranks.any(is_traced) if done.is_remembered else is_traced):
            return None
        outcome = done.totals.settle(done.must_repeat, self._can_remember(done))
        self._remembered, self._has_changed = None, self._has_changed or outcome.must_repeat
        if outcome.all_remember and not outcome.mispredicted and outcome.factor == 1:
            term = done.terms[0][0]
            term = declarations.ROW_MEAN if term.kind in (Kind.STATISTIC, Kind.CONSTANT) else term
            term = replace(term, count=term.count and replace(term.count, measure=None, guarded=None))
            self._remembered = _Remembered(term, done.window.num_items is not None, done.has_added_terms)
        if outcome.is_uneven and not done.is_users and not self.in_session and not self._trainer.loop_options.unpad:
            self._log_once.corrected("Trainer gives micro-batches with different numbers of rows or labels one weight")
        return outcome

    def _can_remember(self, done: Pass) -> bool:
        may_change = done.is_users or self.in_session or self._has_changed or self._trainer.model._forward_hooks
        if may_change or done.term is not None or any(len(terms) != 1 for terms in done.terms):
            return False
        found = {(term.kind, term.count and term.count.name) for (term,) in done.terms}
        counts = [term.count for (term,) in done.terms if term.count]
        return len(found) == 1 and all(count.predict is not None and count.any_shape for count in counts)

    # A micro-batch

    @contextmanager
    def micro_batch(self, batch: MicroBatch, trains: bool = True) -> Iterator[Any]:
        """Around the outermost `training_step` or, unless it `trains`, the outermost `compute_loss`.

        It yields what the loss is to be given as `num_items_in_batch`.
        """
        trainer, current, length = self._trainer, self.current, len(batch.window.batches)
        assert current is not None, "a pass has begun"
        count = batch.window.num_items
        is_split = trainer.args.n_gpu > 1 and count is not None and current.inner is None
        if is_split:
            count = compat.count_over_all_gpus(trainer, batch.window)
        if count is not None and self._reduction not in (None, "sum"):  # Given its own count, the loss is a mean.
            count = torch.as_tensor(count_labels(batch.source, self._shifts), device=trainer.args.device).clamp(min=1)
        trainer.current_gradient_accumulation_steps = length
        trace = self.trace if current.term is None else None
        outer, self.reading = self.reading, Reading(batch.source, batch.position, count, trace, trains, True, trains)
        try:
            with (
                nullcontext() if current.inner else compat.shown_as_whole_window(trainer, length, trace is not None),
                compat.count_shared_by_gpus(trainer, self._run.model) if is_split else nullcontext(),
                compat.backward_replaced(trainer.accelerator, self._accelerator_backward),
                trainer._loop_state.metrics.redirected() if isinstance(batch.source, Filler) else nullcontext(),
                self._hooks.in_step(HookContext(trains, self._keep_metric, current.inner, length))
                if current.is_users
                else nullcontext(),
                nullcontext() if trace is None else self._tracing(trace, batch, count),
            ):
                yield count
                self._record_metrics(self.reading)
        finally:
            self.reading = outer

    @contextmanager
    def _tracing(self, trace: Trace, batch: MicroBatch, count: Any) -> Iterator[None]:
        with trace.paused():
            trace.add_batch(batch.source, batch.position)
            trace.add_label_count(count)
        trace.on_backward = self._tensor_backward
        with self.skipping_backbones(), trace.running():
            yield
        trace.on_backward = None

    @contextmanager
    def dry_run(self) -> Iterator[list[Any]]:
        """For an extra call of the loss. What it backpropagates or returns as a metric only goes into this list."""
        self._dry_run_values = values = list[Any]()
        before, self._reader.observe = self._reader.observe, values.append
        try:
            yield values
        finally:
            self._reader.observe, self._dry_run_values = before, None

    def skipping_backbones(self) -> AbstractContextManager[None]:
        return self._skipped.skipped(self.trace, self._hooks.loss_fn)

    def part_of_window_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """Inside `micro_batch`: turn the loss that was returned into a part of the sum that is the window's loss."""
        reading, current = self.reading, self.current
        assert reading is not None
        assert current is not None
        with self._paused():
            if reading.trace is not None and reading.trace.tag(loss) is not None:
                return self.weigh(_kept(loss), reading, traced=loss)
            if not reading.trains:
                return self.weigh(loss, reading)
            if not reading.has_own_step:
                return loss.detach()
            if reading.backpropagated:
                return torch.stack(reading.backpropagated).sum()
            if current.inner is not None:
                return loss.detach() * compat.own_step_log_factor(self._trainer, len(current.window.batches))
            return self.weigh(_kept(loss), reading, term=declarations.ROW_MEAN)

    def _paused(self) -> AbstractContextManager[None]:
        reading = self.reading
        return nullcontext() if reading is None or reading.trace is None else reading.trace.paused()

    def _keep_metric(self, name: str, value: Any, is_term: bool) -> None:
        """It waits until the loss has been weighted, because that must be first to exchange counts."""
        if self._dry_run_values is not None:
            self._dry_run_values.append(value)
        elif self.reading is not None and not self.is_probing:
            self.reading.metrics.append((name, value.detach() if torch.is_tensor(value) else value, is_term))

    def metric_weight(self, value: Any) -> Any:
        """For a metric that is recorded without a weight: the number of items that it is a mean over."""
        if self.reading is None or self.is_probing:
            return 1
        with self._paused():
            return self._count_of(value, self.reading).of(self.reading.batch)

    def _count_of(self, value: Any, reading: Reading) -> Count:
        trace = reading.trace
        source = trace.source_of(value) if trace else None
        terms = trace.terms(source) if trace and torch.is_tensor(source) else ()
        if trace and len(terms) == 1:
            with suppress(Undecided):
                term = unprobed(terms[0], trace.numbers_read, count_rows(reading.batch))
                if term.kind is Kind.MEAN and term.count is not None:
                    return term.count
        return usual_count(reading.batch, self._shifts)

    def _record_metrics(self, reading: Reading) -> None:
        """Log the hooks' numbers. A term is logged at its part of the window's loss."""
        for name, value, is_term in reading.metrics:
            with self._paused():
                by_rows = is_term or self._count_of(value, reading) is ROWS
                basis = Term(Kind.MEAN, ROWS if by_rows else usual_count(reading.batch, self._shifts))
                weight = self.weigh(
                    torch.ones((), device=self._trainer.args.device), reading, term=basis, is_loss=False
                )
                is_weighted = is_term and reading.trace is not None
                part = self.weigh(value, reading, is_loss=False) / weight if is_weighted else value
                self._trainer.record_metric(name, part, weight)

    # Weighting

    def weigh(
        self,
        loss: torch.Tensor,
        reading: Reading,
        *,
        traced: torch.Tensor | None = None,
        term: Term | None = None,
        applied: float = 1,
        is_loss: bool = True,
    ) -> torch.Tensor:
        """Weight `loss`, whose terms are those of `traced` or else `term`. Trainer has `applied` a factor to it."""
        current = self.current
        assert current is not None
        if term is None and current.term is not None and current.term.count is None:  # This is the commonest case.
            divisor = applied / self._weight_without_count(current.term, current)
            if current.term.kind is not Kind.SCALED:
                self._observe(loss, [current.term], [divisor], current)
            return weighted(loss, [current.term], [math.inf if isinstance(reading.batch, Filler) else divisor])
        copied = (
            loss if term or current.term else loss.clone()
        )  # A probe runs the model again, which may write to the same memory.
        terms = [term] if term else self._terms(loss if traced is None else traced, reading, current)
        keyed = [reading.keys.of_count(each) for each in terms]
        is_counted = current.term is None or current.term.count is not None
        current.totals.add(dict(filter(None, keyed)), reading.position, exchanges=is_counted, is_loss=is_loss)
        by_key = {key: current.totals.divisor(key, count, reading.position) for key, count in filter(None, keyed)}
        if applied != self.scale:
            by_key = {key: divisor * (applied / self.scale) for key, divisor in by_key.items()}
        divisors = [
            by_key[key[0]] if key else applied / self._weight_without_count(each, current)
            for each, key in zip(terms, keyed, strict=True)
        ]
        if is_loss and any(each.kind not in (Kind.SCALED, Kind.WEIGHTED) for each in terms):
            current.totals.has_sums |= any(each.kind in (Kind.SUM, Kind.SHARE) for each in terms)
            self._observe(loss, terms, divisors, current)
        if isinstance(reading.batch, Filler):
            divisors = [math.inf] * len(terms)
        return weighted(copied if len(terms) == 1 else loss, terms, divisors)

    def _terms(self, loss: torch.Tensor, reading: Reading, current: Pass) -> Sequence[Term]:
        if current.term is not None:
            return [current.term]
        try:
            terms = self._reader.terms(loss, reading, current.window.batches)
        except HiddenTerms as hidden:
            if current.is_users or not hidden.kinds <= {Kind.SHARE, Kind.MEAN, Kind.STATISTIC} or not hidden.kinds:
                raise undecided("terms of different kinds are added up in compiled code or in a kernel") from None
            # A compiled mixture of experts: its router's term has no meaning for a whole window, so it can go along.
            self._reduction, current.must_repeat = "labels", True
            return [declarations.SCALED]
        if any(each.kind is Kind.BY_COLUMN for each in terms):
            raise undecided(
                f"a term is {Kind.BY_COLUMN.value}. Add the columns' means up in a loop to get each weighted"
            )
        if current.inner is None and len(current.terms) == 0:
            self._reader.refuse_stored_accumulation(terms, compat.real_accumulation_steps(self._trainer))
        # `backward` is documented to take a mean, so that is what a loss is that can't be seen or tried.
        labels = declared_count("labels", self._shifts)
        return [replace(each, kind=Kind.MEAN, count=labels) if each.kind is Kind.HIDDEN else each for each in terms]

    def _weight_without_count(self, term: Term, current: Pass) -> float:
        """Processes are averaged, so what is to be added up over them is multiplied by their number."""
        if term.kind in (Kind.SCALED, Kind.WEIGHTED):
            return self.scale if term.kind is Kind.SCALED else 1
        processes = compat.data_parallel_size(self._trainer) if self._ranks.count > 1 else 1
        weight = current.share_factor if term.kind is Kind.SHARE else processes
        return self.scale * (weight / self._ranks.count if term.times_processes else weight)

    def _observe(self, loss: torch.Tensor, terms: Sequence[Term], divisors: Sequence[Any], current: Pass) -> None:
        """Keep the terms, notice if a remembered loss has changed, and log or refuse what has been found."""
        trainer, is_first = self._trainer, not current.terms
        current.terms.append(terms if len(terms) == 1 else [replace(each, value=None, edge=None) for each in terms])
        if loss.requires_grad and (current.term is None or current.is_remembered):
            current.has_added_terms = is_sum_of_terms(loss)
            if current.is_remembered and self._remembered is not None:
                current.must_repeat |= current.has_added_terms != self._remembered.has_added_terms
        if current.term is not None and (not is_first or (current.is_remembered and current.trainers_weight is None)):
            return
        if compat.engine_updates(trainer) and any(each.count and each.count.predict is None for each in terms):
            raise undecided("DeepSpeed updates before a count that only running the loss can tell is known")
        if not current.is_remembered:
            is_news = current.is_users and current.term is None and current.inner is None and not self.in_session
            (self._log_once.warn if is_news else self._log_once.info)(report.description(terms))
        if current.trainers_weight is not None and not trainer.loop_options.unpad:
            length = len(current.window.batches)
            adds_up = (Kind.SHARE, Kind.SUM)
            weights = (
                1 / (divisor if each.kind in adds_up else length) for each, divisor in zip(terms, divisors, strict=True)
            )
            if any(abs(weight - current.trainers_weight) > 1e-9 for weight in weights):
                self._log_once.corrected(_WRONG_WEIGHT)

    # The ways into the backward pass

    def training_step(
        self, trainer_step: Callable[..., torch.Tensor], model: Any, inputs: Any, count: Any
    ) -> torch.Tensor:
        """Inside `micro_batch`: run Trainer's `training_step`, and return the weighted loss."""
        reading = self.reading
        assert reading is not None
        if self._reader.observe is not None:
            return trainer_step(model, inputs, *compat.count_argument(count))
        reading.has_own_step, before = False, len(reading.backpropagated)
        with self._parameters.training_mode_assumed():
            trainer_step(model, inputs, *compat.count_argument(count))
        with self._paused():
            own = reading.backpropagated[before:]
            # The last is what Trainer has backpropagated. If the loss has called `backward` itself, that was a detached
            # total, which only a trace can weight. Without one the earlier calls add up to the same.
            loss = own[-1] if reading.trace is not None or len(own) == 1 else torch.stack(own[:-1]).sum()
            if reading.trace is not None:
                reading.trace.declare(loss, declarations.WEIGHTED)
        return loss

    def _accelerator_backward(self, loss: torch.Tensor, **options: Any) -> None:
        trainer, reading, current = self._trainer, self.reading, self.current
        assert reading is not None
        assert current is not None
        if self._reader.observe is not None:
            self._reader.observe(loss)
        elif reading.has_own_step and current.inner is not None:
            # Such a step was written against the installed release, and its library knows what that does.
            divisor = compat.own_step_divisor(self._accelerate_divisor, len(current.window.batches))
            with self._paused(), compat.backward_divisor(trainer, divisor):
                self._backward(loss, **options)
        else:
            with self._paused():
                applied = 1 if reading.has_own_step else compat.training_step_factor(trainer, reading.count)
                scaled = self.weigh(loss, reading, applied=applied)
                reading.backpropagated.append(_kept(scaled))
                self._backward(compat.engine_division_undone(trainer, scaled, options), **options)

    def _tensor_backward(self, loss: torch.Tensor) -> torch.Tensor:
        assert self.reading is not None
        with self._paused():
            scaled = self.weigh(loss, self.reading)
            self.reading.backpropagated.append(_kept(scaled))
        return scaled

    def backward(self, loss: torch.Tensor, reading: Reading, retain_graph: bool) -> torch.Tensor:
        """`LoopTrainer.backward`."""
        if self._reader.observe is not None:
            self._reader.observe(loss)
            return loss.detach()
        current = self.current
        assert current is not None
        with reading.trace.paused() if reading.trace else nullcontext():
            is_mean = current.inner is not None and current.term is not None
            term = declared_term("labels", self._shifts) if is_mean else None
            scaled = self.weigh(loss, reading, term=term).reshape(())
            if reading.trains:
                reading.backpropagated.append(_kept(scaled))
                self._hooks.backward_calls += 1
                self._gradient_sync.note_own_backward()
                self._backward(scaled, **({"retain_graph": True} if retain_graph else {}))
            part = _kept(scaled)
            if reading.trace is not None:
                reading.trace.declare(part, declarations.WEIGHTED)
        return part
