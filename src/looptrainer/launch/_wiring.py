"""Hand a trainer the parts that its constructor doesn't take. Each stands in for one of its methods."""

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


def use_dataloaders(trainer: Any, train: Any, held_out: Any) -> None:
    prepared, stock_eval = cache(trainer.accelerator.prepare), trainer.get_eval_dataloader

    def get_eval_dataloader(dataset: Any = None) -> Any:
        return prepared(held_out) if dataset is None or dataset is trainer.eval_dataset else stock_eval(dataset)

    if train is not None:
        trainer.get_train_dataloader = lambda: prepared(train)
    if held_out is not None:
        trainer.get_eval_dataloader = get_eval_dataloader


def use_loss(trainer: Any, loss_fn: Callable[..., Any]) -> None:
    """One of torch's own losses is given the logits and the labels, and anything else the model and the batch."""

    is_torch_s = isinstance(loss_fn, torch.nn.modules.loss._Loss)
    if isinstance(loss_fn, torch.nn.Module):  # it may have weights for the classes
        loss_fn.to(trainer.args.device, torch.float32 if is_torch_s else None)

    def of_logits(model: Any, inputs: Any) -> Any:
        labels = inputs["labels"]
        logits = model(**{key: value for key, value in inputs.items() if key != "labels"})["logits"]
        if compat.predicts_next_token(trainer):
            logits, labels = logits[:, :-1], labels[:, 1:]
        if not labels.is_floating_point() and labels.ndim < logits.ndim:
            return loss_fn(logits.flatten(0, -2).float(), labels.flatten())
        return loss_fn(logits.reshape(labels.shape).float(), labels.float())

    def loss_and_metrics(model: Any, inputs: Any) -> Any:
        result = (of_logits if is_torch_s else loss_fn)(model, inputs)
        return result if isinstance(result, tuple) else (result, {})

    trainer.loss_and_metrics = loss_and_metrics


def use_optimizer(trainer: Any, build: Callable[[Any], Any]) -> None:
    """Built when stock would build its own, which under FSDP is after the model is wrapped."""
    stock = trainer.create_optimizer

    def create_optimizer(*args: Any, **kwargs: Any) -> Any:
        if trainer.optimizer is None:
            trainer.optimizer = build(next((m for m in (*args, *kwargs.values()) if m is not None), trainer.model))
        return stock(*args, **kwargs) if trainer.optimizer is None else trainer.optimizer

    trainer.create_optimizer = create_optimizer


def use_schedule(trainer: Any, build: Callable[[Any, int, int], Any], warmup: Warmup) -> None:
    """The loop calls `create_scheduler` with its own count of updates, once it has the dataloader."""
    stock, get_dataloader, args = trainer.create_scheduler, trainer.get_train_dataloader, trainer.args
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
            return stock(num_training_steps, optimizer) if trainer.lr_scheduler is None else trainer.lr_scheduler

    trainer.create_scheduler = create_scheduler
    if warmup.epochs is not None:
        trainer.get_train_dataloader = get_train_dataloader
