"""Under FSDP, each process saves and loads its own shards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._utils import tensors
from looptrainer._utils.optimizers import parameters_of

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def local(value: Any) -> Any:
    return value.detach().to_local() if hasattr(value, "to_local") else value


def like(parameter: Any, saved: Any) -> Any:
    """A saved gradient or a piece of the optimizer's state, sharded as its parameter is if it has that shape."""
    if not (hasattr(parameter, "to_local") and torch.is_tensor(saved) and saved.shape == local(parameter).shape):
        return saved
    sharded = torch.empty_like(parameter, dtype=saved.dtype, requires_grad=False)
    local(sharded).copy_(saved)
    return sharded


def model_state(model: torch.nn.Module, skips_frozen: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The shards to save, and the digests of those that are left out."""
    named = {**dict(model.named_buffers()), **dict(model.named_parameters())}
    frozen = {name for name, each in model.named_parameters() if skips_frozen and not each.requires_grad}
    saved = {name: local(each) for name, each in named.items() if name not in frozen}
    return saved, {name: tensors.digest(local(named[name])) for name in frozen}


def load_model(model: torch.nn.Module, saved: Mapping[str, torch.Tensor]) -> None:
    named = {**dict(model.named_buffers()), **dict(model.named_parameters())}
    for name, values in saved.items():
        local(named[name]).detach().copy_(values)


def optimizer_state(trainer: LoopTrainer) -> dict[str, Any]:
    state = trainer.optimizer.state_dict()
    by_parameter = {index: {key: local(value) for key, value in own.items()} for index, own in state["state"].items()}
    return {**state, "state": by_parameter}


def sharded_optimizer_state(trainer: LoopTrainer, saved: Mapping[str, Any]) -> dict[str, Any]:
    parameters = list(parameters_of(trainer.optimizer))
    state = {i: {key: like(parameters[i], value) for key, value in own.items()} for i, own in saved["state"].items()}
    return {**saved, "state": state}
