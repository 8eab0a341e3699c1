"""What `auto_find_batch_size` may do when memory runs out in the middle of a run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from looptrainer import compat
from looptrainer._utils import tensors
from looptrainer._utils.optimizers import optimizer_state

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class BatchSizeRetry:
    """Trainer enters the loop again after any error that reads like a lack of memory. One worded otherwise ends it.

    Attributes:
        can_retry: What runs now loads batches or computes gradients, or is a callback that may need their memory. At
            those times the run's state is whole, and a smaller batch can help.
    """

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainer = trainer
        self._first_step: int = trainer.state.global_step
        self.can_retry = False

    @contextmanager
    def around_update(self) -> Iterator[None]:
        """Around the optimizer's step. Its state is allocated in the first, mostly before any weight has moved."""
        trainer = self._trainer
        first = trainer.args.auto_find_batch_size and not optimizer_state(trainer)
        before = self._checksums() if first else None
        self.can_retry = False
        try:
            yield
        except RuntimeError:
            if before is not None:
                optimizer_state(trainer).clear()  # This frees the memory that the comparison needs.
                self.can_retry = before == self._checksums()
            raise

    def _checksums(self) -> dict[str, int]:
        """Fused and quantised optimizers write to the weights without counting a new version of them."""
        return tensors.checksums({name: p for name, p in self._trainer.model.named_parameters() if p.requires_grad})

    def carries_on(self, error: Exception) -> bool:
        """Whether the next attempt has updates of this one to keep. Raises if there must be no next attempt."""
        trainer = self._trainer
        if not (trainer.args.auto_find_batch_size and compat.is_out_of_memory(error)):
            return False
        step = trainer.state.global_step
        if not self.can_retry:
            cause = "outside of the forward and backward passes, where a smaller training batch doesn't help"
            fix = "If it was in an evaluation, lower per_device_eval_batch_size"
        elif step == self._first_step:
            return False
        elif trainer.args.world_size > 1 or compat.has_sharding_back_end(trainer):
            cause = "and a distributed run can't change its batch size midway"
            fix = "Resume from the last checkpoint with a smaller one, and auto_find_batch_size off"
        else:
            return True
        raise RuntimeError(f"Memory ran out after step {step}, {cause}. {fix}.") from error
