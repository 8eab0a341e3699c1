"""Write a model that plain `from_pretrained` loads, from a copy, so that the one in training is not touched."""

from __future__ import annotations

import copy
import tempfile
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
    ranks, is_first = Collectives(trainer.accelerator), trainer.args.process_index == 0
    ranks.any(False)  # All processes must have looked at the folder before the first writes to it.
    whole = _gathered(trainer) if trainer.is_fsdp_enabled else None
    ranks.run_and_gather(lambda: _write(trainer, whole or _on_cpu(model), folder, checkpoint) if is_first else None)


def _gathered(trainer: LoopTrainer) -> Any:
    """On the first process, a new model with the whole weights. FSDP's own modules can't be copied."""
    state = compat.whole_state(trainer)
    if trainer.args.process_index:
        return None
    inner = getattr(uncompiled(trainer.model), "_fsdp_wrapped_module", uncompiled(trainer.model))
    core = inner.get_base_model() if saves_adapter(inner) else inner
    kind = next(cls for cls in type(core).__mro__ if not cls.__module__.startswith("torch."))
    model = kind(copy.deepcopy(core.config))
    model.generation_config = core.generation_config
    if saves_adapter(inner):
        name = compat.active_adapter(inner)
        model = import_module("peft").get_peft_model(model, copy.deepcopy(inner.peft_config[name]), adapter_name=name)
    model.to(next(iter(state.values())).dtype).load_state_dict({name: state[name] for name in model.state_dict()})
    return model


def _write(trainer: LoopTrainer, model: Any, folder: Path, checkpoint: Path | None) -> None:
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
