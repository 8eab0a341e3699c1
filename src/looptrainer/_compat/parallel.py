"""What FSDP, and the ways of splitting a model or a sequence between processes, expect of a loop."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._compat.deepspeed import engine_updates
from looptrainer._utils.optimizers import bare_optimizer

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def shards_sequences(trainer: LoopTrainer) -> bool:
    """Context or sequence parallelism: each process gets a part of every row, cut inside the step. From 4.56."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return bool(getattr(config, "cp_enabled", False) or getattr(config, "sp_enabled", False))


def has_sharding_back_end(trainer: LoopTrainer) -> bool:
    """FSDP or DeepSpeed, which write and read checkpoints in their own way."""
    return bool(trainer.is_fsdp_enabled or engine_updates(trainer))


def splits_layers(trainer: LoopTrainer) -> bool:
    """Whether the model or its rows are split between processes in any other way than by FSDP."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    by_tensor = getattr(config, "tp_enabled", False) or (getattr(trainer.model, "tp_size", None) or 1) > 1
    by_loading = getattr(trainer, "is_distributed_loading_by_transformers", False)
    return bool(engine_updates(trainer) or by_loading or by_tensor or shards_sequences(trainer))


def splits_model(trainer: LoopTrainer) -> bool:
    """Whether processes hold parts of the model or of each row, so that a forward pass needs them all."""
    return bool(trainer.is_fsdp_enabled) or splits_layers(trainer)


def whole_state(trainer: LoopTrainer) -> dict[str, Any]:
    """Under FSDP: the model's whole state, in the first process's main memory. Every process must call it."""
    states = import_module("torch.distributed.checkpoint.state_dict")
    options = states.StateDictOptions(full_state_dict=True, cpu_offload=trainer.args.device.type != "cpu")
    return dict(states.get_model_state_dict(trainer.model, options=options))


def reshard(model: Any) -> None:
    """After a forward pass with no backward pass, FSDP 2's outermost module still holds its whole weights."""
    for module in model.modules():
        if hasattr(module, "set_requires_gradient_sync"):
            module.reshard()


def load_lost_optimizer_shards(trainer: LoopTrainer, checkpoint: str) -> None:
    """accelerate loads sharded state into the shape of a fresh optimizer's, which is empty, and so loads nothing.

    Seen with FSDP 1 in 1.16, and with FSDP 2 in 1.12.
    """
    folder = Path(checkpoint, "optimizer_0")
    if not (trainer.is_fsdp_enabled and folder.is_dir()):
        return
    optimizer = bare_optimizer(trainer.optimizer)
    if trainer.accelerator.gather(torch.tensor([len(optimizer.state)], device=trainer.args.device)).any():
        return
    shards, states = (import_module(f"torch.distributed.checkpoint{name}") for name in ("", ".state_dict"))
    state = {"optimizer": states.get_optimizer_state_dict(trainer.model, optimizer)}
    # A parameter that has never had a gradient has no state.
    shards.load(state, checkpoint_id=str(folder), planner=shards.DefaultLoadPlanner(allow_partial_load=True))
    states.set_optimizer_state_dict(trainer.model, optimizer, state["optimizer"])
