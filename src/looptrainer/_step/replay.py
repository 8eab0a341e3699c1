"""Run a micro-batch again on the same prepared inputs, with the same random draws."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from looptrainer import compat
from looptrainer._metrics.aggregation import MetricAggregator, MetricRecorder
from looptrainer._step.micro_batches import MicroBatch
from looptrainer._utils.modules import Fingerprint
from looptrainer._utils.optimizers import needs_closure
from looptrainer._utils.rng import RNGState, fork_rng

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


# The generators' states at the start of a micro-batch, and after each call of `_prepare_inputs` in it.
Draws = list[RNGState]


class _Prepared:
    """One call of `_prepare_inputs`. Its result stands for as long as its argument is untouched."""

    def __init__(self, inputs: Any, prepare: Any) -> None:
        self.argument = Fingerprint(inputs)
        self.result = prepare(inputs)


@dataclass
class _Record:
    """`draws` has those of the first pass with gradients under `True`, and of the first without under `False`."""

    batch: Any
    prepared: dict[int, _Prepared] = field(default_factory=dict)
    draws: dict[bool, Draws] = field(default_factory=dict)


class Replay:
    """Remembers the micro-batches of the current step.

    Attributes:
        enabled: It is off where nothing could ask for a second pass, so that a plain run pays nothing.
    """

    def __init__(self, trainer: LoopTrainer, metrics: MetricRecorder) -> None:
        self._trainer, self._metrics, self.enabled = trainer, metrics, False
        self._records: dict[tuple[int, int], _Record] = {}
        self._earlier: Sequence[Draws] = ()
        self._seen: Counter[int] = Counter()
        self._metrics_without_gradients = MetricAggregator()

    def begin_step(self, earlier: Sequence[Draws] = ()) -> None:
        """A session has made the step's first pass already, and gives its draws as `earlier`."""
        phases = "run_step", "compute_gradients", "clip_gradients", "optimizer_step"
        self.enabled = bool(self._trainer._loop_overrides(*phases)) or needs_closure(self._trainer.optimizer)
        self._records, self._earlier, self._metrics_without_gradients = {}, earlier, MetricAggregator()

    def end_step(self) -> None:
        """The loss's metrics come from the first pass with gradients or, failing that, from the first without."""
        if not (self._earlier or self.draws()):
            self._metrics.target.merge(self._metrics_without_gradients)
        self._records, self._earlier = {}, ()

    def draws(self) -> list[Draws]:
        """Those of the passes with gradients, in order."""
        return [record.draws[True] for record in self._records.values() if True in record.draws]

    def micro_batch(self, batch: MicroBatch, gradients: bool = True) -> AbstractContextManager[None]:
        return nullcontext() if gradients and not self.enabled else self._recorded(batch, gradients)

    def _record_of(self, batch: MicroBatch) -> _Record:
        if batch.position == 0:
            self._seen.clear()
        self._seen[id(batch.source)] += 1  # One object may stand in a window twice.
        record = self._records.setdefault((id(batch.source), self._seen[id(batch.source)]), _Record(batch.source))
        if self._earlier:
            # With unpad, the whole window may be regrouped into more pieces than its calls were.
            record.draws.setdefault(True, self._earlier[batch.position % len(self._earlier)])
        return record

    @contextmanager
    def _recorded(self, batch: MicroBatch, gradients: bool) -> Iterator[None]:
        trainer, record = self._trainer, self._record_of(batch)
        again = gradients in record.draws
        with ExitStack() as stack:
            if again:
                stack.enter_context(fork_rng(trainer.args.device))
                record.draws[gradients][0].restore()
            else:
                record.draws[gradients] = [RNGState(trainer.args.device)]
            if again or not gradients:
                stack.enter_context(compat.counters_restored(trainer))
                stack.enter_context(self._metrics.redirected(None if again else self._metrics_without_gradients))
            stack.enter_context(
                compat.prepare_inputs_replaced(trainer, self._preparer(record, record.draws[gradients]))
            )
            yield

    def _preparer(self, record: _Record, draws: Draws) -> Any:
        prepare, calls = self._trainer._prepare_inputs, itertools.count(1)

        def prepare_once(inputs: Any) -> Any:
            call = next(calls)
            if call not in record.prepared or not record.prepared[call].argument.matches(inputs):
                record.prepared[call] = _Prepared(inputs, prepare)
            if call < len(draws):
                draws[call].restore()  # Preparing may have drawn numbers the first time.
            else:
                draws.append(RNGState(self._trainer.args.device))
            return copy.copy(record.prepared[call].result)

        return prepare_once
