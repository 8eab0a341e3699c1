"""What the installed `training_step` and `compute_loss` do to a loss on its way to `backward`.

Each `since(V)` here guards the releases before V, and is unneeded once V is the oldest supported.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from looptrainer._compat.features import FEATURES, since
from looptrainer._compat.patching import patch_attr
from looptrainer._compat.signatures import lacking
from looptrainer._compat.swaps import compute_loss_replaced

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def count_argument(num_items: Any) -> tuple[Any, ...]:
    """What follows `model, inputs` in a call of `training_step`."""
    return (num_items,) if FEATURES.item_count else ()


def count_keyword(num_items: Any) -> dict[str, Any]:
    """The keyword that gives `compute_loss` the window's label count."""
    return {"num_items_in_batch": num_items} if FEATURES.item_count else {}


def declared_scaling(trainer: LoopTrainer) -> bool | None:
    """The subclass's own word on whether its loss is a share of the window. Trainer reads it from 5.19."""
    declared: bool | None = getattr(trainer, "loss_is_scaled_for_ga", None)
    return declared


def has_loss_function(trainer: LoopTrainer) -> bool:
    # Not always a callable: TRL puts a string there to switch Trainer's division off.
    return getattr(trainer, "compute_loss_func", None) is not None  # present from 4.46


def model_gets_count(trainer: LoopTrainer, num_items: Any) -> bool:
    return num_items is not None and bool(getattr(trainer, "model_accepts_loss_kwargs", False))  # from 4.46


def loss_is_share(trainer: LoopTrainer, num_items: Any) -> bool:
    """Whether `compute_loss` is to return its share of the window's loss, rather than a micro-batch's mean."""
    if (declared := declared_scaling(trainer)) is not None:
        return declared
    if has_loss_function(trainer):
        # Before 4.48.1 the function may get no count, and then can only return a mean.
        return num_items is not None or since("4.48.1")
    return model_gets_count(trainer, num_items)


def trainer_divisors(trainer: LoopTrainer, num_items: Any, length: int) -> tuple[int, int, int]:
    """What Trainer's `training_step` does to a loss.

    Before `accelerator.backward` it multiplies by the first and divides by the second. What it returns
    has been divided by the third.
    """
    steps: int = trainer.args.gradient_accumulation_steps
    if not FEATURES.item_count:
        return 1, 1, steps
    if not since("4.46.2"):
        return steps, 1, 1
    if not since("4.48"):
        return 1, 1, steps if num_items is None else 1
    if not since("4.48.1"):
        divides = num_items is None
    elif not since("4.53"):
        divides = not (trainer.model_accepts_loss_kwargs or has_loss_function(trainer))
    elif not since("5.19"):
        divides = not (model_gets_count(trainer, num_items) or has_loss_function(trainer))
    else:
        divides = not loss_is_share(trainer, num_items)
    divisor = (length if FEATURES.divides_by_window_length else steps) if divides else 1
    return 1, divisor, divisor


def rank_factor(trainer: LoopTrainer) -> int:
    """What Trainer's `compute_loss` multiplies a share by, when the count is summed over all devices."""
    if not getattr(trainer.args, "average_tokens_across_devices", False):  # from 4.46.2
        return 1
    if since("4.57") and trainer.args.n_gpu > 1:
        return int(trainer.args.n_gpu)
    return int(trainer.accelerator.num_processes // (trainer.get_tp_size() if since("5.10") else 1))


def counts_over_ranks(trainer: LoopTrainer) -> bool:
    return rank_factor(trainer) > 1 and trainer.accelerator.num_processes > 1


def smoother_lacks_count(trainer: LoopTrainer) -> bool:
    return trainer.label_smoother is not None and not FEATURES.item_count_reaches_smoother


def count_delivered(
    trainer: LoopTrainer, num_items: Any, window_length: int, report: Callable[[str], None]
) -> AbstractContextManager[None]:
    """Hand `compute_loss` the count on the two releases whose `training_step` forgets to."""
    mean_will_do = trainer.args.gradient_accumulation_steps == 1 and window_length == 1 and rank_factor(trainer) == 1
    if FEATURES.item_count_reaches_loss or mean_will_do or not model_gets_count(trainer, num_items):
        return nullcontext()
    report("Trainer does not give the model the window's label count on this release")
    compute_loss = trainer.compute_loss

    def with_count(*args: Any, **kwargs: Any) -> Any:
        return compute_loss(*args, **{"num_items_in_batch": num_items, **kwargs})

    return compute_loss_replaced(trainer, with_count)


def _step_knows_count(trainer: LoopTrainer) -> bool:
    """Whether `training_step` was written for 4.46 or later."""
    return FEATURES.item_count and "num_items_in_batch" not in lacking(trainer, "training_step")


def own_backward_divisor(trainer: LoopTrainer, accelerate_divisor: float, length: int) -> float:
    """What `accelerator.backward` divides by for a `training_step` that calls it itself.

    One that takes the label count was written against the installed release, so it gets that release's divisor.
    Before 4.46 dividing was accelerate's job alone, and a short window can be given its true length.
    """
    return accelerate_divisor if _step_knows_count(trainer) else length


def own_backward_fault(trainer: LoopTrainer, accelerate_divisor: float, length: int) -> str | None:
    """What is amiss for such a `training_step` if it follows the installed release's example."""
    if (length == 1 and accelerate_divisor == 1) or not _step_knows_count(trainer):
        return None
    if since("4.48") and accelerate_divisor != 1:
        return (
            f"on this release accelerator.backward divides its loss by {accelerate_divisor}, so it must not divide too"
        )
    if since("4.46.2") and not since("4.48"):
        return "on this release accelerator.backward does not divide for accumulation, so a mean loss is too large"
    return None


def own_backward_log_factor(trainer: LoopTrainer, length: int) -> Fraction:
    """Before 4.46 a `training_step` returns its loss over the configured accumulation, short window or not."""
    return Fraction(1) if _step_knows_count(trainer) else Fraction(trainer.args.gradient_accumulation_steps, length)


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


def backward_scaled(accelerator: Any, factor: float) -> AbstractContextManager[None]:
    """Have `accelerator.backward` multiply its loss, as `training_step` has no hook between the two."""
    if factor == 1:
        return nullcontext()
    backward = accelerator.backward
    return patch_attr(accelerator, "backward", lambda loss, **options: backward(loss * factor, **options))


def backward(trainer: LoopTrainer, loss: Any, retain_graph: bool) -> None:
    """Backpropagate a loss that is already at its weight."""
    with backward_divisor(trainer, 1):
        trainer.accelerator.backward(loss, **({"retain_graph": True} if retain_graph else {}))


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
