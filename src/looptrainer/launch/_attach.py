"""Give a built trainer the parts that its constructor doesn't take, by assigning methods on the instance.

A mixin can't do this job. `Launcher.build_trainer` may be overridden to return any trainer, so its class is known only
once it is built. Swapping that class afterwards would change `type(trainer)`, run its `__init_subclass__` hooks again,
and lose to any method that the trainer has assigned on itself.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from transformers.trainer_utils import has_length

from looptrainer import compat
from looptrainer._data.position import shortest
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.plan import count_updates
from looptrainer.launch._schedule import Warmup
from looptrainer.trainer import LoopTrainer


def _replace_method(trainer: LoopTrainer, name: str, function: Callable[..., Any]) -> None:
    setattr(trainer, name, function)


def use_dataloaders(trainer: LoopTrainer, train: Any, eval_loader: Any) -> None:
    """Make the trainer use these dataloaders, divided among the processes. `None` keeps the trainer's."""
    prepared, original = cache(trainer.accelerator.prepare), trainer.get_eval_dataloader

    def get_eval_dataloader(dataset: Any = None) -> Any:
        return prepared(eval_loader) if dataset is None or dataset is trainer.eval_dataset else original(dataset)

    if train is not None:
        _replace_method(trainer, "get_train_dataloader", lambda: prepared(train))
    if eval_loader is not None:
        _replace_method(trainer, "get_eval_dataloader", get_eval_dataloader)


def use_loss(trainer: LoopTrainer, loss_fn: Callable[..., Any]) -> None:
    """Make `loss_fn` the loss. A torch loss module gets the logits and labels, anything else the model and batch."""

    is_torch_loss = isinstance(loss_fn, torch.nn.modules.loss._Loss)
    if isinstance(loss_fn, torch.nn.Module):  # It may have class weights.
        loss_fn.to(trainer.args.device, torch.float32 if is_torch_loss else None)

    def of_logits(model: Any, inputs: Any) -> Any:
        labels = inputs["labels"]
        logits = model(**{key: value for key, value in inputs.items() if key != "labels"})["logits"]
        if compat.predicts_next_token(trainer):
            logits, labels = logits[:, :-1], labels[:, 1:]
        if not labels.is_floating_point() and labels.ndim < logits.ndim:
            return loss_fn(logits.flatten(0, -2).float(), labels.flatten())
        return loss_fn(logits.reshape(labels.shape).float(), labels.float())

    def loss_and_metrics(model: Any, inputs: Any) -> Any:
        result = (of_logits if is_torch_loss else loss_fn)(model, inputs)
        return result if isinstance(result, tuple) else (result, {})

    _replace_method(trainer, "loss_and_metrics", loss_and_metrics)


def use_optimizer(trainer: LoopTrainer, build: Callable[[Any], Any]) -> None:
    """Call `build(model)` when `Trainer` would build its optimizer, which under FSDP is after wrapping."""
    original = trainer.create_optimizer

    def create_optimizer(*args: Any, **kwargs: Any) -> Any:
        if trainer.optimizer is None:
            # Some releases pass the wrapped model.
            model = next((each for each in (*args, *kwargs.values()) if each is not None), trainer.model)
            trainer.optimizer = build(model)
        return original(*args, **kwargs) if trainer.optimizer is None else trainer.optimizer

    _replace_method(trainer, "create_optimizer", create_optimizer)


def use_schedule(trainer: LoopTrainer, build: Callable[[Any, int, int], Any], warmup: Warmup) -> None:
    """Call `build` when the loop creates the scheduler, as only then is the number of updates known."""
    original, get_dataloader, args = trainer.create_scheduler, trainer.get_train_dataloader, trainer.args
    per_epoch = trainer.loop_options.epoch_length

    def get_train_dataloader() -> Any:
        nonlocal per_epoch
        dataloader = get_dataloader()
        if trainer.loop_options.epoch_length is None:
            batches = shortest(Collectives(trainer.accelerator), len(dataloader) if has_length(dataloader) else None)
            per_epoch = count_updates(args, batches).updates_per_epoch
        return dataloader

    def create_scheduler(num_training_steps: int, optimizer: Any = None) -> Any:
        steps = warmup.updates(num_training_steps, per_epoch)
        steps = args.get_warmup_steps(num_training_steps) if steps is None else steps
        if trainer.lr_scheduler is None:
            trainer.lr_scheduler = build(optimizer or trainer.optimizer, num_training_steps, steps)
            trainer._created_lr_scheduler = trainer.lr_scheduler is not None
        with compat.warmup_steps_replaced(args, steps):
            return original(num_training_steps, optimizer) if trainer.lr_scheduler is None else trainer.lr_scheduler

    _replace_method(trainer, "create_scheduler", create_scheduler)
    if warmup.epochs is not None:
        _replace_method(trainer, "get_train_dataloader", get_train_dataloader)
