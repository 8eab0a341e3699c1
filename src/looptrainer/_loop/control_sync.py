"""One small exchange after which every process means to do the same next."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from looptrainer._loop.signals import HELD, Signals
from looptrainer._utils.distributed import Collectives

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_FLAGS = ("should_training_stop", "should_epoch_stop", "should_log", "should_evaluate", "should_save")


@dataclass(frozen=True)
class Shared:
    """What the processes learn from each other besides the flags.

    Attributes:
        signal: One that some process has received.
        writing: Some process is still writing a checkpoint.
    """

    signal: int | None
    writing: bool


class ControlSync:
    """A flag of `trainer.control` that any process has set is set on all.

    Attributes:
        update_declined: This process has made no update in the last step. The next `sync` checks that none has.
    """

    def __init__(self, trainer: LoopTrainer, signals: Signals) -> None:
        self._trainer, self._signals, self._ranks = trainer, signals, Collectives(trainer.accelerator)
        self.update_declined = False

    def sync(self, writing: bool = False) -> Shared:
        """Every process must call it, and say whether it is `writing` a checkpoint."""
        declined, self.update_declined = self.update_declined, False
        if self._ranks.count == 1:
            return Shared(self._signals.pending, writing)
        control = self._trainer.control
        own = [writing, declined, *(self._signals.pending == number for number in HELD)]
        writers, decliners, *rest = self._ranks.sum_flags([*own, *(getattr(control, name) for name in _FLAGS)])
        signal_counts, flag_counts = rest[: len(HELD)], rest[len(HELD) :]
        if 0 < decliners < self._ranks.count:
            raise RuntimeError(
                f"optimizer_step() declined update {self._trainer.state.global_step} on {decliners} of "
                f"{self._ranks.count} processes, so their weights now differ. Decide by something that all of them "
                "share, such as the window's loss."
            )
        for name, count in zip(_FLAGS, flag_counts, strict=True):
            setattr(control, name, count > 0)
        received = (number for number, count in zip(HELD, signal_counts, strict=True) if count)
        return Shared(next(received, None), writers > 0)
