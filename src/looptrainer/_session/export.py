"""Write a model that plain `from_pretrained` loads, from a copy, so that the one in training is not touched."""

from __future__ import annotations

import copy
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel

from looptrainer import compat
from looptrainer._session import weights
from looptrainer._utils import disk
from looptrainer._utils.adapters import merged
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.models import saves_adapter, uncompiled, unwrapped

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
    if not all(parameter.is_floating_point() or parameter.is_complex() for parameter in model.parameters()):
        raise ValueError("A quantised model can't be merged. Save its adapter with session.model.save_pretrained().")
    ranks, is_first = Collectives(trainer.accelerator), trainer.args.process_index == 0
    ranks.run_everywhere(lambda: _require_empty(folder))
    state = compat.whole_state(trainer) if trainer.is_fsdp_enabled else None

    def write() -> None:
        if is_first:
            _write(trainer, _on_cpu(model) if state is None else _rebuilt(trainer, state), folder, checkpoint)

    ranks.run_everywhere(write)


def _require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder. Export to a new one.")


def _rebuilt(trainer: LoopTrainer, state: dict[str, torch.Tensor]) -> Any:
    """A new model with the whole weights, each in its own dtype. FSDP's own modules can't be copied."""
    inner = unwrapped(trainer.model)
    core = inner.get_base_model() if saves_adapter(inner) else inner
    kind = next(cls for cls in type(core).__mro__ if not cls.__module__.startswith("torch."))
    model = kind(copy.deepcopy(core.config))
    model.generation_config = core.generation_config
    if saves_adapter(inner):
        name = compat.active_adapter(inner)
        model = import_module("peft").get_peft_model(model, copy.deepcopy(inner.peft_config[name]), adapter_name=name)
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = state[name].cpu()
    return model


def _write(trainer: LoopTrainer, model: Any, folder: Path, checkpoint: Path | None) -> None:
    if checkpoint is not None:
        weights.loader(model, checkpoint)()
    if saves_adapter(model):
        model = merged(model)
    with disk.staged_folder(folder) as staged:
        staged.mkdir()
        if isinstance(model, PreTrainedModel):
            model.save_pretrained(staged, safe_serialization=True)
        else:
            tensors = {name: value.contiguous().clone() for name, value in model.state_dict().items()}
            save_file(tensors, staged / "model.safetensors", metadata={"format": "pt"})
        if (processor := compat.processor(trainer)) is not None:
            processor.save_pretrained(staged)
