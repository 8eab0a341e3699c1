"""Write a model that plain `from_pretrained` loads, from a copy, so that the one in training is not touched."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel

from looptrainer import compat
from looptrainer._session import weights
from looptrainer._utils import disk
from looptrainer._utils.adapters import merged
from looptrainer._utils.models import saves_adapter, uncompiled

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def _on_cpu(model: torch.nn.Module) -> Any:
    """A deep copy that takes no memory on the device."""
    copies: dict[int, Any] = {id(buffer): buffer.detach().to("cpu", copy=True) for buffer in model.buffers()}
    for parameter in model.parameters():
        copies[id(parameter)] = torch.nn.Parameter(parameter.detach().to("cpu", copy=True), parameter.requires_grad)
    for module in model.modules():  # A patched `forward`, such as accelerate's autocast, can't be copied.
        copies |= {id(forward): forward for name, forward in vars(module).items() if name.endswith("forward")}
    return copy.deepcopy(model, copies)


def export(trainer: LoopTrainer, folder: Path, checkpoint: Path | None) -> None:
    """Write the model, or `checkpoint`'s weights, to `folder`. The folder appears complete or not at all."""
    model = uncompiled(trainer.model)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder. Export to a new one.")
    if not all(parameter.is_floating_point() or parameter.is_complex() for parameter in model.parameters()):
        raise ValueError("A quantised model can't be merged. Save its adapter with session.model.save_pretrained().")
    model = _on_cpu(model)
    if checkpoint is not None:
        weights.loader(model, checkpoint)()
    if saves_adapter(model):
        model = merged(model)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        staged = Path(scratch, "model")
        staged.mkdir()
        if isinstance(model, PreTrainedModel):
            model.save_pretrained(staged, safe_serialization=True)
        else:
            tensors = {name: value.contiguous().clone() for name, value in model.state_dict().items()}
            save_file(tensors, staged / "model.safetensors", metadata={"format": "pt"})
        if (processor := compat.processor(trainer)) is not None:
            processor.save_pretrained(staged)
        disk.sync_tree(staged)
        if folder.exists():
            folder.rmdir()
        if not disk.try_rename(staged, folder):
            disk.move_into(staged, folder)
    disk.sync(folder.parent)
