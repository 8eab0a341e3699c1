"""Attributes of one object that are replaced for the length of a block. Each says why there is no other way.

`LoopTrainer` comes last among a class's bases, so its own methods run inside every subclass's. Where the loop has to
be outside of an override, which may never call `super()`, it can only replace the method on the instance.

The swaps that steer Trainer's set-up and its saving are in `trainer_setup.py` and `saving.py`.
"""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._compat.patching import patch_attr

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


Swap = AbstractContextManager[None]
Function = Callable[..., Any]


# The trainer


def compute_loss_replaced(trainer: LoopTrainer, function: Function) -> Swap:
    """The loss hooks add to what the outermost `compute_loss` returns, and TRL's don't call `super()`."""
    return patch_attr(trainer, "compute_loss", function)


def label_smoother_replaced(trainer: LoopTrainer, function: Function) -> Swap:
    """`compute_loss` shifts the labels only for the class names that it knows, and has no hook before the smoother."""
    return patch_attr(trainer, "label_smoother", function)


def prepare_inputs_replaced(trainer: LoopTrainer, function: Function) -> Swap:
    """GRPO generates in its own `_prepare_inputs`, which a replay must not run again."""
    return patch_attr(trainer, "_prepare_inputs", function)


def input_copies_noted(trainer: LoopTrainer, note: Callable[[Any, Any], None]) -> AbstractContextManager[None]:
    """Call `note(copy, original)` when Trainer copies an input, as it does to move it to a device such as `cpu:0`."""
    prepare = trainer._prepare_input

    def prepare_and_note(data: Any) -> Any:
        if (prepared := prepare(data)) is not data:
            note(prepared, data)
        return prepared

    vars(prepare_and_note)["only_observes"] = "_prepare_input" not in vars(trainer)  # `foreign_method` reads this.
    return patch_attr(trainer, "_prepare_input", prepare_and_note)


def prediction_step_replaced(trainer: LoopTrainer, function: Function) -> Swap:
    """Trainer's evaluation loop has no event before a batch, and Seq2SeqTrainer and TRL have steps of their own."""
    return patch_attr(trainer, "prediction_step", function)


def loss_without_labels(trainer: LoopTrainer) -> Swap:
    """`prediction_step` only asks for the loss of a batch without labels if this attribute says that there is one."""
    return patch_attr(trainer, "can_return_loss", True)


def backward_replaced(accelerator: Any, function: Function) -> Swap:
    """`training_step` has no hook between the loss and its backward pass, and an override may make that pass itself."""
    return patch_attr(accelerator, "backward", function)


def own_backward_replaced(trainer: LoopTrainer, function: Function) -> Swap:
    """A loss may call `self.backward`, which counts it towards the step. A diagnosis must leave the step alone."""
    return patch_attr(trainer, "backward", function)


def log_replaced(trainer: LoopTrainer, function: Function) -> Swap:
    """Trainer builds the training entry and logs it in one go, and a subclass's `log` must see the whole entry."""
    return patch_attr(trainer, "log", function)


def train_begin_replaced(trainer: LoopTrainer, function: Function) -> Swap:
    """This event is the first sign of a loop that is not ours. A callback for it would show in the trainer's list."""
    return patch_attr(trainer.callback_handler, "on_train_begin", function)


def warmup_steps_replaced(args: Any, steps: int) -> Swap:
    """`create_scheduler` asks the arguments for the warm-up, and takes no number from its caller."""
    return patch_attr(args, "get_warmup_steps", lambda total: steps)


# The model


def forward_replaced(module: torch.nn.Module, forward: Function, like: Function | None = None) -> Swap:
    """A hook can change what goes into a module and what comes out, but can't keep its own code from running."""
    return patch_attr(module, "forward", forward if like is None else functools.wraps(like)(forward))


def outputs_observed(model: torch.nn.Module, observe: Callable[[Any, Any], None]) -> Swap:
    """Call `observe((args, kwargs), outputs)` after each forward pass. A hook would be traced by `torch.compile`."""
    forward = model.forward

    @functools.wraps(forward)
    def observed(*args: Any, **kwargs: Any) -> Any:
        outputs = forward(*args, **kwargs)
        observe((args, kwargs), outputs)
        return outputs

    return forward_replaced(model, observed)


def hooks_replaced(module: torch.nn.Module, kind: str, hooks: dict[int, Function]) -> Swap:
    """A further hook would see what the others have left, but not whether they have changed it."""
    return patch_attr(module, kind, hooks)


def weight_replaced(module: torch.nn.Module, weight: torch.Tensor) -> Swap:
    """For a trial. Writing to the real weight and back would count as a change of it."""
    return patch_attr(module, "_parameters", {**module._parameters, "weight": torch.nn.Parameter(weight)})


def next_train_call_skipped(model: torch.nn.Module) -> Swap:
    """`training_step` begins with `model.train()`, which takes 8 ms on a 32-layer model with LoRA."""

    def skip_once(*args: Any, **kwargs: Any) -> Any:
        del vars(model)["train"]
        return model.train(*args, **kwargs) if args or kwargs else model

    return patch_attr(model, "train", skip_once)


def size_remembered(trainer: LoopTrainer) -> Callable[[], Swap]:
    """`floating_point_ops` counts the parameters for each micro-batch, which takes 7 ms on 32 layers with LoRA.

    This returns a function that makes the swap, and all of its swaps share one count.
    """
    count = getattr(trainer.model, "num_parameters", None)
    if not inspect.ismethod(count) or "num_parameters" in vars(count.__self__):
        return nullcontext
    # A wrapper hands on its model's method, so the owner may not be `trainer.model`.
    return functools.partial(patch_attr, count.__self__, "num_parameters", functools.cache(count))


# The dataloader. It is the user's, of any class, so a changed one can't be built.


@contextmanager
def workers_started_with(dataloader: Any, start: Function, collate: Function | None = None) -> Iterator[None]:
    """These two functions are the only code of ours that can get into a worker. It copies them when it starts."""
    with (
        patch_attr(dataloader, "worker_init_fn", start),
        nullcontext() if collate is None else patch_attr(dataloader, "collate_fn", collate),
    ):
        yield


def source_replaced(owner: Any, attribute: str, rows: Any) -> Swap:
    """A dataloader can skip whole batches only. Skipping rows needs another sampler or stream under it."""
    return patch_attr(owner, attribute, rows)


def batch_sampler_replaced(dataloader: Any, sampler: Any) -> Swap:
    """Only the batch sampler knows a batch's indices, and a dataloader hands them to nobody but its dataset."""
    return patch_attr(dataloader, "batch_sampler", sampler)


def worker_seed_not_drawn(dataloader: Any) -> Swap:
    """Persistent workers draw their seed in the first pass only, but a resumed pass starts them again."""
    return patch_attr(dataloader, "generator", torch.Generator())


# Hydra


def hydra_logger_disabled() -> Swap:
    """Hydra logs the error that it raises, and has no option against that."""
    return patch_attr(logging.getLogger("hydra.utils"), "disabled", True)


def hydra_config_set(singleton: Any, config: Any) -> Swap:
    """`${hydra:...}` reads this object, whose own setter can't be undone."""
    return patch_attr(singleton, "cfg", config)
