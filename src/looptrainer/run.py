"""What the phases hand to each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.utils.data import DataLoader

__all__ = ["Plan", "Run", "Step", "Window"]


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
        num_items: The labels that are predicted, on all processes. The loss gets it as `num_items_in_batch`. It is
            `None` where Trainer gives none.
    """

    batches: list[Any]
    num_items: Tensor | int | None = None


@dataclass(eq=False, kw_only=True)
class Step:
    """The record of one step. `begin_step` makes it, and `apply_gradients` fills in all but the loss.

    Attributes:
        window: The step's micro-batches.
        loss: The window's loss, as `compute_gradients` returned it. From `apply_gradients` on it is a detached tensor.
        grad_norm: What `clip_gradients` returned.
        learning_rate: The rate of this update. If it is set before `apply_gradients`, it is used for this update in
            place of the schedule's.
        updated: Whether the weights were updated. They are not if a gradient was not finite, or if `optimizer_step`
            returned `False`.
        interrupted: A callback stopped the epoch between two micro-batches, so the step is dropped and not counted.
    """

    window: Window
    loss: Tensor | float | None = None
    grad_norm: Tensor | None = None
    learning_rate: float | None = None
    updated: bool = False
    interrupted: bool = False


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
        step: The record of the step in progress, or else of the last one. `None` before the first.
    """

    checkpoint: str | None = None
    trial: Any = None
    ignore_keys_for_eval: list[str] | None = None
    model: nn.Module = field(init=False, repr=False)
    dataloader: DataLoader[Any] = field(init=False, repr=False)
    plan: Plan = field(init=False, repr=False)
    epoch: int = 0
    position: int = 0
    step: Step | None = field(default=None, init=False, repr=False)
