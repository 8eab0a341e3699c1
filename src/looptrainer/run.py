"""What the phases hand to each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.utils.data import DataLoader

__all__ = ["Plan", "Run", "Window"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How long a run lasts, counted on one process.

    Attributes:
        max_steps: Optimizer updates in the whole run; the scheduler was built for this many.
        epochs: Passes over the data that may be started. `sys.maxsize` for data with no length.
        batches_per_epoch: Micro-batches in a pass, or `None` for data with no length.
        updates_per_epoch: Windows in a pass, a short last one included, or `None` likewise.
    """

    max_steps: int
    epochs: int
    batches_per_epoch: int | None
    updates_per_epoch: int | None


@dataclass(eq=False)
class Window:
    """The micro-batches behind one optimizer update.

    Attributes:
        batches: What the dataloader yielded, in order.
        num_items: The number of labels that the window's loss is averaged over. `None` where
            each micro-batch weighs the same.
    """

    batches: list[Any]
    num_items: Tensor | int | None = None


@dataclass(eq=False, kw_only=True)
class Run:
    """One attempt at training. The step count is not here: it is `trainer.state.global_step`.

    Attributes:
        checkpoint: The folder being resumed, or `None`.
        trial: The hyperparameter search's trial, or `None`.
        ignore_keys_for_eval: As given to `train()`.
        model: The model to call, with its DDP, FSDP, DeepSpeed or compile wrapper. Set by `prepare`.
        dataloader: The training data. Set by `prepare`.
        plan: The length of the run. Set by `prepare`.
        epoch: The index of the current epoch, from 0.
        position: Micro-batches of this epoch drawn so far, those before a resume included.
    """

    checkpoint: str | None = None
    trial: Any = None
    ignore_keys_for_eval: list[str] | None = None
    model: nn.Module = field(init=False, repr=False)
    dataloader: DataLoader[Any] = field(init=False, repr=False)
    plan: Plan = field(init=False, repr=False)
    epoch: int = 0
    position: int = 0
