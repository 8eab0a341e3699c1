"""What `generate` needs, from release to release and under FSDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._compat.features import since
from looptrainer._compat.patching import patch_attr
from looptrainer._utils.models import core_model, saves_adapter, uncompiled, unwrapped

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


@contextmanager
def generating(trainer: LoopTrainer, config: Any) -> Iterator[None]:
    """Have `generate` go by `config` alone. From 4.50 it would fill in the model's own settings."""
    model = uncompiled(trainer.model)
    inner = unwrapped(model)
    with ExitStack() as stack:
        core = inner.get_base_model() if saves_adapter(inner) else inner
        for owner in dict.fromkeys((inner, core, core_model(trainer))):
            stack.enter_context(patch_attr(owner, "generation_config", config))
        if inner is not model:  # FSDP 1 gathers the outermost weights in its `forward`, which `generate` bypasses.
            stack.enter_context(model.summon_full_params(model, recurse=False, writeback=False))
        yield


def stop_signal(ids: torch.Tensor, stops: bool) -> Any:
    """What a stopping criterion returns. From 4.39 that is a flag for each row."""
    return torch.full((len(ids),), stops, device=ids.device) if since("4.39") else stops
