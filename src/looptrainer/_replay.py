"""Run a micro-batch again on the same prepared inputs, with the same random draws."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from looptrainer import compat
from looptrainer._generators import Generators, draws_undone
from looptrainer._metrics import Metrics, Tally
from looptrainer._modules import Fingerprint
from looptrainer._shadow import shadow


class _Prepared:
    """One call of `_prepare_inputs`. Its result stands for as long as its argument is untouched."""

    def __init__(self, inputs: Any, prepare: Any) -> None:
        self.argument = Fingerprint(inputs)
        self.result = prepare(inputs)


@dataclass
class _Record:
    batch: Any
    prepared: dict[int, _Prepared] = field(default_factory=dict)
    # For passes with and without gradients: the generators at the start, and after each preparation.
    draws: dict[bool, list[Generators]] = field(default_factory=dict)


class Replay:
    """Remembers the micro-batches of the current step.

    Attributes:
        enabled: Off where nothing could ask for a second pass, so that a plain run pays nothing.
    """

    def __init__(self, trainer: Any, metrics: Metrics, enabled: bool) -> None:
        self._trainer, self._metrics, self.enabled = trainer, metrics, enabled
        self._records: dict[tuple[int, int], _Record] = {}
        self._seen: Counter[int] = Counter()
        self._without_gradients = Tally()

    @contextmanager
    def step(self) -> Iterator[None]:
        self._records, self._without_gradients = {}, Tally()
        yield
        # The loss's metrics come from the first pass with gradients or, failing that, the first without.
        if not any(True in record.draws for record in self._records.values()):
            self._metrics.target.merge(self._without_gradients)
        self._records = {}

    def start_pass(self) -> None:
        self._seen.clear()

    def micro_batch(self, batch: Any, gradients: bool) -> AbstractContextManager[None]:
        return nullcontext() if gradients and not self.enabled else self._recorded(batch, gradients)

    @contextmanager
    def _recorded(self, batch: Any, gradients: bool) -> Iterator[None]:
        trainer = self._trainer
        self._seen[id(batch)] += 1  # one object may stand in a window twice
        record = self._records.setdefault((id(batch), self._seen[id(batch)]), _Record(batch))
        again = gradients in record.draws
        with ExitStack() as stack:
            if again:
                stack.enter_context(draws_undone(trainer.args.device))
                record.draws[gradients][0].restore()
            else:
                record.draws[gradients] = [Generators(trainer.args.device)]
            if again or not gradients:
                stack.callback(compat.counters_noted(trainer))
                stack.enter_context(self._metrics.diverted(None if again else self._without_gradients))
            stack.enter_context(shadow(trainer, "_prepare_inputs", self._preparer(record, record.draws[gradients])))
            yield

    def _preparer(self, record: _Record, draws: list[Generators]) -> Any:
        prepare, calls = self._trainer._prepare_inputs, itertools.count(1)

        def prepare_once(inputs: Any) -> Any:
            call = next(calls)
            if call not in record.prepared or not record.prepared[call].argument.matches(inputs):
                record.prepared[call] = _Prepared(inputs, prepare)
            if call < len(draws):
                draws[call].restore()  # preparing may have drawn numbers the first time
            else:
                draws.append(Generators(self._trainer.args.device))
            return copy.copy(record.prepared[call].result)

        return prepare_once
