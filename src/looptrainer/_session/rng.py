"""Keep a session's random number generators apart from those of the program around it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from transformers import set_seed

from looptrainer._utils.rng import RNGState, device_states, fork_rng, from_format_1, set_device_states
from looptrainer._utils.rng_tracker import RNGTracker

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


# The global generators are one to a process, so sessions in different threads take turns.
_RNG_LOCK = threading.RLock()


class IsolatedRNG:
    """The global generators hold the session's states during its calls, and the caller's at all other times."""

    def __init__(self, trainer: LoopTrainer) -> None:
        collator = trainer.data_collator
        self._rng = RNGTracker({"collator": collator} if "__dict__" in dir(collator) else {})
        self._device = trainer.args.device
        with _RNG_LOCK, fork_rng(self._device):
            set_seed(trainer.args.seed)
            self._state = RNGState(self._device)

    @contextmanager
    def active(self, keep_state: bool) -> Iterator[None]:
        """Use the session's RNG state in the block. It advances only if `keep_state` is set and nothing raises."""
        with _RNG_LOCK, fork_rng(self._device):
            self._state.restore()
            self._rng.search()
            before, kept = self._rng.states(), False
            try:
                yield
                if keep_state:
                    kept = True
                    self._state = RNGState(self._device)
            finally:
                if not kept:
                    self._rng.reset(before)

    def state(self) -> dict[str, Any]:
        """The RNG state to save. Call it inside `active`."""
        return {"host": self._rng.states(), "devices": device_states(self._device)}

    def load(self, state: dict[str, Any]) -> None:
        """Restore what `state` returned. Call it inside `active`."""
        self._rng.set(state["host"])
        devices = state["devices"] if "devices" in state else from_format_1(state["device"], self._device)
        set_device_states(self._device, devices)
