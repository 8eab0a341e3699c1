"""Put a trainer back as it was, after it has trained."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import torch

from looptrainer._checkpoint.baseline import Baseline
from looptrainer._diagnosis.reachable import DATA, reachable
from looptrainer._loss.side_effects import Snapshot
from looptrainer._utils.rng import RNGState
from looptrainer._utils.tensors import checksums, dense_parts

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_LARGEST_DATA_STATE = 4096  # A dataset's larger tensors are its rows.
_SPARE_MEMORY = 2**31
_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


class _SavedTensor:
    """Its values are copied to main memory or, if that is short, to a file."""

    def __init__(self, tensor: torch.Tensor, spill: Path | None) -> None:
        self.tensor, self._data, self._requires_grad = tensor, tensor.data, tensor.requires_grad
        self._gradient = tensor.grad if tensor.is_leaf else None
        self._hooks = {name: set(getattr(tensor, name, None) or ()) for name in _HOOKS}
        self._values = []
        for number, part in enumerate(dense_parts(tensor)):
            if spill is None:
                self._values.append(part.to("cpu", copy=True))
            else:
                mapped = torch.from_file(f"{spill}-{number}", shared=True, size=part.numel(), dtype=part.dtype)
                self._values.append(mapped.view(part.shape).copy_(part))

    def restore_attributes(self) -> None:
        tensor = self.tensor
        if tensor.is_leaf and not tensor.is_inference():
            if tensor.data_ptr() != self._data.data_ptr():
                tensor.data = self._data
            tensor.requires_grad_(self._requires_grad)
            tensor.grad = self._gradient
        for name, earlier in self._hooks.items():  # A trial ends before the callbacks that would remove theirs.
            hooks = getattr(tensor, name, None) or {}
            for key in hooks.keys() - earlier:
                del hooks[key]

    def restore_values(self) -> None:
        for part, values in zip(dense_parts(self.tensor), self._values, strict=True):
            part.copy_(values)


class Backup:
    """It takes no memory on the device, and can be restored any number of times."""

    def __init__(self, trainer: LoopTrainer, folder: Path) -> None:
        self._trainer, self._objects, self._rng = trainer, Snapshot(), RNGState(trainer.args.device)
        self._baseline, accelerator = Baseline.find(trainer.model), trainer.accelerator
        self._control, self._flos = trainer.control, trainer.current_flos
        of_libraries: dict[str, Any] = {
            "args": trainer.args,
            "state": trainer.state,
            "control": trainer.control,
            "handler": trainer.callback_handler,
            "memory": trainer._memory_tracker,
            "accelerator": accelerator,
            "gradients": accelerator.gradient_state,
            "scaler": accelerator.scaler,
            "baseline": self._baseline,
        }
        self._tensors: dict[str, _SavedTensor] = {}
        free = psutil.virtual_memory().available - _SPARE_MEMORY
        for path, thing in reachable(
            trainer, True, **{name: vars(each) for name, each in of_libraries.items() if each}
        ):
            is_rows = path.startswith(DATA) and torch.is_tensor(thing) and thing.numel() > _LARGEST_DATA_STATE
            if not torch.is_tensor(thing):
                if not (path.startswith(DATA) and isinstance(thing, np.ndarray) and thing.size > _LARGEST_DATA_STATE):
                    self._objects.keep(thing)
            elif not is_rows and thing.layout is torch.strided and dense_parts(thing):
                free -= 2 * thing.numel() * thing.element_size()  # Half of the memory is left to the steps.
                key = str(len(self._tensors))
                self._tensors[key] = _SavedTensor(thing, None if free > 0 else folder / f"tensor-{key}")
        self._checksums = self._current_checksums()

    def _current_checksums(self) -> dict[str, int]:
        return checksums({key: saved.tensor for key, saved in self._tensors.items()})

    def restore(self) -> None:
        trainer = self._trainer
        self._objects.restore()
        trainer.control = self._control
        trainer.current_flos = self._flos
        if self._baseline is None:
            Baseline.forget(trainer.model)
        for saved in self._tensors.values():
            saved.restore_attributes()
        for key, checksum in self._current_checksums().items():
            if checksum != self._checksums[key]:
                self._tensors[key].restore_values()
        self._rng.restore()
