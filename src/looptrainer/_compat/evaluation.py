"""What Trainer's evaluation reads of its arguments and attributes, in each release."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from transformers import EvalPrediction

from looptrainer._compat.patching import patch_all, patch_attr
from looptrainer._utils.batches import count_labels

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

Swap = AbstractContextManager[None]

# These options drop rows, reorder them, or lead to another loop. No release has them all.
_FOR_EVALUATION = {
    "dataloader_drop_last": False,
    "dataloader_in_order": True,
    "group_by_length": False,
    "train_sampling_strategy": "random",
    "use_legacy_prediction_loop": False,
}


def _arguments_changed(args: Any, values: Mapping[str, Any]) -> Swap:
    return patch_all([patch_attr(args, name, value) for name, value in values.items() if hasattr(args, name)])


def evaluation_arguments(args: Any, keeps_workers: bool) -> Swap:
    """Around a dataloader's getter. It has no other input than the arguments, which it shares with training."""
    workers = {} if keeps_workers else {"dataloader_persistent_workers": False}
    return _arguments_changed(args, _FOR_EVALUATION | workers)


def has_training_options(args: Any) -> bool:
    """Whether Trainer's own evaluation would get other rows than ours, or another order."""
    differs = any(getattr(args, name, value) != value for name, value in _FOR_EVALUATION.items())
    return differs or getattr(args, "dataloader_persistent_workers", False)


def evaluation_loop_chosen(args: Any) -> Swap:
    """Before 5.0 `evaluate` and `predict` can be told to run an older loop."""
    is_legacy = getattr(args, "use_legacy_prediction_loop", False)
    return patch_attr(args, "use_legacy_prediction_loop", False) if is_legacy else nullcontext()


def full_precision_kept(args: Any) -> Swap:
    is_cast = (args.fp16_full_eval or args.bf16_full_eval) and not args.deepspeed  # DeepSpeed casts by itself.
    return _arguments_changed(args, {"fp16_full_eval": False, "bf16_full_eval": False} if is_cast else {})


def getter_replaced(trainer: LoopTrainer, name: str, getter: Callable[..., Any]) -> Swap:
    """sentence-transformers' getters, and many a user's, don't call `super()`."""
    return patch_attr(trainer, name, getter)


def shard_filled_from(shard: Any, batch_sampler: Any) -> Swap:
    """Without `even_batches` processes would make different numbers of steps, and wait for each other for good."""
    is_even = shard.batch_size is not None  # Otherwise `batch_sampler` fills the last round itself.
    return patch_all([patch_attr(shard, "batch_sampler", batch_sampler), patch_attr(shard, "even_batches", is_even)])


@contextmanager
def gathering_replaced(trainer: LoopTrainer, gather: Callable[..., Any]) -> Iterator[None]:
    """The loop gathers by `gather_function` from 4.35, and has no hook between a step and that call."""
    if not hasattr(trainer, "gather_function"):
        with patch_attr(trainer.accelerator, "gather_for_metrics", gather):
            yield
        return
    before, trainer.gather_function = trainer.gather_function, gather
    try:
        yield
    finally:
        trainer.gather_function = before  # The loop assigns it too, which would undo an outer evaluation's swap.


def metric_functions_replaced(trainer: LoopTrainer, preprocess: Any, compute_metrics: Any) -> Swap:
    """Each is replaced only if the trainer has one."""
    functions = {"preprocess_logits_for_metrics": preprocess, "compute_metrics": compute_metrics}
    return patch_all([patch_attr(trainer, name, new) for name, new in functions.items() if getattr(trainer, name)])


def prediction_with(prediction: EvalPrediction, fields: Mapping[str, Any]) -> EvalPrediction:
    """A copy in which some fields are replaced. `losses` is there from 4.46."""
    names = ("predictions", "label_ids", "inputs", "losses")
    return EvalPrediction(
        **{name: getattr(prediction, name) for name in names if hasattr(prediction, name)} | {**fields}
    )


def evaluation_count(trainer: LoopTrainer, batch: Any, shift: bool) -> Any:
    """What `prediction_step` is to give the loss as `num_items_in_batch`, which it does from 4.57.

    Call it while labels are not counted over processes.
    """
    count_items = getattr(trainer, "_get_num_items_in_batch", None)
    count = count_items([batch], trainer.args.device) if count_items and isinstance(batch, Mapping) else None
    if count is None or trainer.args.n_gpu > 1 or trainer._loop_overrides("_get_num_items_in_batch"):
        return count
    return torch.as_tensor(count_labels(batch, shift), device=trainer.args.device)


def counted_as(trainer: LoopTrainer, count: Any) -> Swap:
    """Have `prediction_step` use this count, whichever inputs it is given."""
    return nullcontext() if count is None else patch_attr(trainer, "_get_num_items_in_batch", lambda *_: count)


def generation_replaced(model: Any, generate: Callable[..., Any]) -> Swap:
    """`Seq2SeqTrainer` generates inside `prediction_step`, before it computes the loss."""
    return patch_attr(model, "generate", generate)


def callbacks_silenced(trainer: LoopTrainer) -> Swap:
    """`evaluate` can't be told to keep its metrics to itself."""
    silent = copy.copy(trainer.callback_handler)
    silent.callbacks = []
    return patch_attr(trainer, "callback_handler", silent)
