"""Count each micro-batch of a step exactly once, however often `compute_gradients` runs it, or if it never does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from looptrainer import compat
from looptrainer._metrics.throughput import Throughput
from looptrainer._step.parameters import ParameterCache
from looptrainer._utils.callbacks import listens
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer.run import Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class MicroBatchCounter:
    """Adds up tokens and FLOPs, at the moments at which Trainer does.

    Attributes:
        finished: How many of the step's micro-batches have been counted.
    """

    def __init__(
        self, trainer: LoopTrainer, parameters: ParameterCache, throughput: Throughput, log_once: OnceLogger
    ) -> None:
        self._trainer, self._parameters, self._throughput, self._log_once = trainer, parameters, throughput, log_once
        self._ranks = Collectives(trainer.accelerator)
        self._batches: list[Any] = []
        self._tokens_before: dict[str, int] = {}
        self._may_interrupt = False
        self.finished = 0

    @property
    def total(self) -> int:
        return len(self._batches)

    def allow_interruptions(self) -> None:
        """Processes can leave a window together only if they talk after each micro-batch, so they do if one might."""
        heard = self._ranks.any(any(listens(self._trainer, event) for event in ("on_step_begin", "on_substep_end")))
        # DeepSpeed's partial gradient can't be cleared, so there a window is always finished.
        self._may_interrupt = (heard or self._ranks.count == 1) and not compat.engine_updates(self._trainer)

    def is_asked_to_stop(self) -> bool:
        """Every process must call it."""
        control = self._trainer.control
        return self._may_interrupt and self._ranks.any(control.should_epoch_stop or control.should_training_stop)

    def begin_step(self, window: Window) -> None:
        self._batches, self.finished = window.batches, 0
        self._tokens_before = compat.tokens_seen(self._trainer.state)
        self.begin_micro_batch()

    def begin_micro_batch(self) -> None:
        compat.count_tokens_before(self._trainer, self._batches[self.finished], self._log_once.warn)

    def finish_micro_batch(self) -> None:
        batch = self._batches[self.finished]
        self.finished += 1
        self._trainer.current_flos += self._parameters.floating_point_ops(batch)
        compat.count_tokens_after(self._trainer, batch)

    def end_step(self) -> None:
        self._throughput.count(self._batches[: self.finished])
        self._batches = []

    def take_back(self) -> None:
        """The step in progress, if there is one, will be run again."""
        if self._batches:
            vars(self._trainer.state).update(self._tokens_before)
