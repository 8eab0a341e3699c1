"""When processes exchange their gradients."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from torch.nn.parallel import DistributedDataParallel

from looptrainer import compat
from looptrainer._step.external_parameters import ExternalParameters
from looptrainer._step.micro_batches import MicroBatch
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.models import uncompiled
from looptrainer.run import Run

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class GradientSync:
    """DDP averages one backward pass per forward pass, of the parameters that it was built with. This does the rest."""

    def __init__(self, trainer: LoopTrainer, run: Run, external: ExternalParameters) -> None:
        self._trainer, self._run, self._external = trainer, run, external
        self._ranks = Collectives(trainer.accelerator)
        self._unknown_to_ddp = [parameter for parameter in run.model.parameters() if not parameter.requires_grad]
        self._own_backward = False

    def micro_batch(self, batch: MicroBatch) -> AbstractContextManager[None]:
        return compat.gradient_sync(self._trainer, self._run.model, last=batch.is_last)

    def note_own_backward(self) -> None:
        """A backward pass has been made that DDP may not have averaged."""
        self._own_backward = True

    def finish(self) -> None:
        """After a pass over a window."""
        self._trainer.accelerator.sync_gradients = True
        if isinstance(uncompiled(self._run.model), DistributedDataParallel):
            unfrozen = [parameter for parameter in self._unknown_to_ddp if parameter.requires_grad]
            parameters = list(self._run.model.parameters()) if self._own_backward else unfrozen
            self._ranks.average_gradients([*parameters, *self._external.trained])
        self._own_backward = False

    def finish_for_overrides(self) -> None:
        """Before clipping, as an override may have made gradients in its own way. Averaging twice does no harm."""
        if self._trainer._loop_overrides("run_epoch", "run_step", "compute_gradients"):
            self.finish()
