"""What `auto_find_batch_size` may do when memory runs out in the middle of a run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from looptrainer import compat


class Retry:
    """Stock enters the loop again after any error that reads like a lack of memory. One worded otherwise ends it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._first_step: int = trainer.state.global_step
        self._in_training = False

    def enter(self, training: bool) -> None:
        """Whether what follows loads batches and computes gradients, or is a callback that may need their memory."""
        self._in_training = training

    @contextmanager
    def update(self) -> Iterator[None]:
        """Around the optimizer's step. Its state is allocated in the first, mostly before any weight has moved."""
        trainer = self._trainer
        first = trainer.args.auto_find_batch_size and not compat.optimizer_state(trainer)
        versions = self._versions() if first else None
        self._in_training = False
        try:
            yield
        except RuntimeError:
            if versions is not None and versions == self._versions():
                compat.optimizer_state(trainer).clear()
                self._in_training = True
            raise

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._trainer.model.parameters()]

    def carries_on(self, error: Exception) -> bool:
        """Whether the next attempt has updates of this one to keep. Raises if there must be no next attempt."""
        trainer = self._trainer
        if not (trainer.args.auto_find_batch_size and compat.is_out_of_memory(error)):
            return False
        step = trainer.state.global_step
        if not self._in_training:
            cause = "outside of the forward and backward passes, where a smaller training batch doesn't help"
            fix = "If it was in an evaluation, lower per_device_eval_batch_size"
        elif step == self._first_step:
            return False
        elif trainer.args.world_size > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            cause = "and a distributed run can't change its batch size midway"
            fix = "Resume from the last checkpoint with a smaller one, and auto_find_batch_size off"
        else:
            return True
        raise RuntimeError(f"Memory ran out after step {step}, {cause}. {fix}.") from error
