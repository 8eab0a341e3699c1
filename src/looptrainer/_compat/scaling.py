"""What the installed `training_step` and `compute_loss` do to a loss on its way to `backward`.

Each `since(V)` here guards the releases before V, and is unneeded once V is the oldest supported.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from looptrainer._compat.features import FEATURES, since
from looptrainer._compat.trl import defined_by

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def count_argument(num_items: Any) -> tuple[Any, ...]:
    """What follows `model, inputs` in a call of `training_step`."""
    return (num_items,) if FEATURES.item_count else ()


def count_keyword(num_items: Any) -> dict[str, Any]:
    """The keyword that gives `compute_loss` the window's label count."""
    return {"num_items_in_batch": num_items} if FEATURES.item_count else {}


def declared_scaling(trainer: LoopTrainer) -> bool | None:
    """The subclass's own word on whether its loss is a share of the window. Trainer reads it from 5.19.

    TRL's `False` is left out. It only keeps Trainer from adding up means, and doesn't ask for equal weights.
    """
    if isinstance(getattr(trainer, "compute_loss_func", None), str):  # That is how TRL says `True` before 5.19.
        return True
    declared: bool | None = getattr(trainer, "loss_is_scaled_for_ga", None)
    return None if declared is False and defined_by(trainer, "loss_is_scaled_for_ga", "trl") else declared


def has_loss_function(trainer: LoopTrainer) -> bool:
    return getattr(trainer, "compute_loss_func", None) is not None


def model_gets_count(trainer: LoopTrainer, num_items: Any) -> bool:
    return num_items is not None and bool(getattr(trainer, "model_accepts_loss_kwargs", False))


def loss_is_share(trainer: LoopTrainer, num_items: Any) -> bool:
    """Whether `compute_loss` is to return its share of the window's loss, rather than a micro-batch's mean."""
    if (declared := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
        return bool(declared)
    if has_loss_function(trainer):
        # Before 4.48.1 the function may get no count, and then can only return a mean.
        return num_items is not None or since("4.48.1")
    return model_gets_count(trainer, num_items)


def training_step_factor(trainer: LoopTrainer, num_items: Any, length: int | None = None) -> float:
    """What Trainer's `training_step` multiplies a loss by before it gives it to `accelerator.backward`."""
    steps = int(trainer.args.gradient_accumulation_steps)
    if not since("4.48"):
        return steps if FEATURES.item_count and not since("4.46.2") else 1
    if not since("4.48.1"):
        divides = num_items is None
    elif not since("4.53"):
        divides = not (trainer.model_accepts_loss_kwargs or has_loss_function(trainer))
    elif not since("5.19"):
        divides = not (model_gets_count(trainer, num_items) or has_loss_function(trainer))
    else:
        divides = not loss_is_share(trainer, num_items)
    length = int(trainer.current_gradient_accumulation_steps) if length is None else length
    return 1 / (length if FEATURES.divides_by_window_length else steps) if divides else 1


def trainers_weight(trainer: LoopTrainer, num_items: Any, length: int, accelerate_divisor: float) -> float:
    """What Trainer's own loop would multiply the model's loss by."""
    ranks = rank_factor(trainer) if model_gets_count(trainer, num_items) else 1
    return training_step_factor(trainer, num_items, length) * ranks / accelerate_divisor


def data_parallel_size(trainer: LoopTrainer) -> int:
    """The processes that have different rows."""
    return int(trainer.accelerator.num_processes // (trainer.get_tp_size() if since("5.10") else 1))


def rank_factor(trainer: LoopTrainer) -> int:
    """What Trainer's `compute_loss` multiplies a share by, when the count is summed over all devices."""
    if not getattr(trainer.args, "average_tokens_across_devices", False):
        return 1
    if since("4.57") and trainer.args.n_gpu > 1:
        return int(trainer.args.n_gpu)
    return data_parallel_size(trainer)


def own_step_divisor(accelerate_divisor: float, length: int) -> float:
    """What `accelerator.backward` divides by for a library's `training_step` that calls it itself.

    Before 4.46 dividing was accelerate's job alone, and a short window can be given its true length.
    """
    return accelerate_divisor if FEATURES.item_count else length


def own_step_log_factor(trainer: LoopTrainer, length: int) -> float:
    """Before 4.46 a `training_step` returns its loss over the configured accumulation, short window or not."""
    return 1 if FEATURES.item_count else trainer.args.gradient_accumulation_steps / length


def backward_divisor(trainer: LoopTrainer, divisor: float) -> AbstractContextManager[None]:
    """Make `accelerator.backward` divide by `divisor`."""
    before = trainer.accelerator.gradient_accumulation_steps
    return nullcontext() if before == divisor else _dividing(trainer.accelerator, divisor, before)


@contextmanager
def _dividing(accelerator: Any, divisor: float, before: float) -> Iterator[None]:
    accelerator.gradient_accumulation_steps = divisor
    try:
        yield
    finally:
        accelerator.gradient_accumulation_steps = before


def mean_loss(trainer: LoopTrainer, model: Any, inputs: Any) -> Any:
    """The micro-batch's own mean, from `compute_loss`."""
    loss = trainer.compute_loss(model, inputs, **count_keyword(None))
    scaled_anyway = not since("4.49") and getattr(trainer, "model_accepts_loss_kwargs", False)
    return loss / rank_factor(trainer) if scaled_anyway else loss


def short_window_fault(has_length: bool) -> str | None:
    """What Trainer would do wrong with a short last window, apart from its weight."""
    if has_length and not FEATURES.updates_rounded_up:
        return "Trainer leaves an epoch's short last window out of its count of updates"
    if not has_length and not FEATURES.stream_tail_applied:
        return "Trainer lets the short last window of a stream leak into the next update"
    return None
