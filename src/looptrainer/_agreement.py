"""One small exchange after which every process means to do the same next."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from looptrainer._ranks import Ranks
from looptrainer._signals import HELD, Signals

_FLAGS = ("should_training_stop", "should_epoch_stop", "should_log", "should_evaluate", "should_save")


@dataclass(frozen=True)
class Agreed:
    """What was agreed besides the flags.

    Attributes:
        signal: One that some process has received.
        writing: Some process is still writing a checkpoint.
    """

    signal: int | None
    writing: bool


def agree(trainer: Any, ranks: Ranks, signals: Signals, writing: bool = False, declined: bool = False) -> Agreed:
    """A flag of `trainer.control` that any process has set is set on all."""
    if ranks.count == 1:
        return Agreed(signals.pending, writing)
    control = trainer.control
    own = [writing, declined, *(signals.pending == number for number in HELD)]
    writers, decliners, *rest = ranks.tally([*own, *(getattr(control, name) for name in _FLAGS)])
    if 0 < decliners < ranks.count:
        raise RuntimeError(
            f"optimizer_step() declined update {trainer.state.global_step} on {decliners} of {ranks.count} processes, "
            "so their weights now differ. Decide by something that all of them share, such as the window's loss."
        )
    for name, count in zip(_FLAGS, rest[len(HELD) :], strict=True):
        setattr(control, name, count > 0)
    return Agreed(next((number for number, count in zip(HELD, rest, strict=False) if count), None), writers > 0)
