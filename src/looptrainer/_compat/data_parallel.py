"""Give a loss the window's label count under `torch.nn.DataParallel`, which Trainer uses on several GPUs."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._compat.models import drops_first_label
from looptrainer._compat.patching import patch_attr
from looptrainer._utils.batches import count_labels

if TYPE_CHECKING:
    from looptrainer.run import Window
    from looptrainer.trainer import LoopTrainer


def on_one_device(args: Any) -> AbstractContextManager[None]:
    """Keep Trainer from taking all GPUs. It has no option for that."""
    return patch_attr(args, "_n_gpu", min(args.n_gpu, 1))


def count_over_all_gpus(trainer: LoopTrainer, window: Window) -> Any:
    """The count as on one device. Trainer repeats it for each GPU, and may have divided it by their number."""
    if trainer._loop_overrides("get_batch_samples"):
        return window.num_items.flatten()[0] if torch.is_tensor(window.num_items) else window.num_items
    if hasattr(trainer, "_get_num_items_in_batch") and trainer._loop_overrides("_get_num_items_in_batch"):
        with patch_attr(trainer.args, "_n_gpu", 1):
            return trainer._get_num_items_in_batch(window.batches, trainer.args.device)
    shift = drops_first_label(trainer)
    return torch.as_tensor(sum(count_labels(batch, shift) for batch in window.batches), device=trainer.args.device)


def count_shared_by_gpus(trainer: LoopTrainer, model: Any) -> AbstractContextManager[None]:
    """The GPUs' losses are averaged, so each replica divides by its part of the count."""
    if not any(isinstance(each, torch.nn.DataParallel) for each in (model, getattr(model, "_orig_mod", None))):
        return nullcontext()
    forward, gpus = model.forward, trainer.args.n_gpu

    def with_part(*args: Any, **kwargs: Any) -> Any:
        if (count := kwargs.get("num_items_in_batch")) is not None:
            kwargs["num_items_in_batch"] = (count / gpus).repeat(gpus) if torch.is_tensor(count) else count / gpus
        return forward(*args, **kwargs)

    return patch_attr(model, "forward", with_part)
