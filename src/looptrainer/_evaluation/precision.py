"""Undo what Trainer does to a model that it evaluates outside of training."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from looptrainer import compat

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


@contextmanager
def model_restored(trainer: LoopTrainer) -> Iterator[None]:
    """`bf16_full_eval` and `fp16_full_eval` round the model in place. Meanwhile its own values wait on the CPU."""
    args, model, wrapped = trainer.args, trainer.model, trainer.model_wrapped
    if trainer.is_in_train or compat.splits_model(trainer):
        # A sharded model is wrapped inside the block, after which its tensors are not those that could be kept here.
        with compat.full_precision_kept(args):
            yield
        return
    half = torch.float16 if args.fp16_full_eval else torch.bfloat16 if args.bf16_full_eval else None

    def is_cast(tensor: torch.Tensor | None) -> bool:
        return half is not None and tensor is not None and tensor.is_floating_point() and tensor.dtype != half

    parameters = [(each, each.data.cpu(), each.grad) for each in model.parameters() if is_cast(each)]
    for parameter, _, _ in parameters:
        parameter.grad = None
    buffers = [
        (module, name, each.cpu())
        for module in model.modules()
        for name, each in module._buffers.items()
        if is_cast(each)
    ]
    try:
        yield
    finally:
        for parameter, values, gradient in parameters:
            parameter.data = values.to(parameter.device)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        for module, name, values in buffers:
            module._buffers[name] = values.to(module._buffers[name].device)
        # A later train() would take a model that was compiled here for one that has been wrapped for training.
        trainer.model_wrapped = wrapped
