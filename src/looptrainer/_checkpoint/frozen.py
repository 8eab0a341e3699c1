"""Checkpoints without the frozen weights."""

from __future__ import annotations

import hashlib
from typing import Any

import torch

_SAMPLE = 1024


def _digest(parameter: torch.Tensor) -> str:
    """Of a spread of values: enough to tell another model, and quick for a large one."""
    values = parameter.detach().reshape(-1)
    sample = values[:: max(len(values) // _SAMPLE, 1)].cpu().float()
    return hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:16]


def _parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return dict(model.named_parameters(remove_duplicate=False))


class Frozen:
    """Which weights a checkpoint leaves out.

    Attributes:
        digests: Their names and digests, as of the last checkpoint written or read.
    """

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._trained: set[str] = set()

    def note_trained(self, model: torch.nn.Module) -> None:
        """A weight that was ever trained stays in checkpoints, even if it is frozen later."""
        self._trained |= {name for name, p in _parameters(model).items() if p.requires_grad}

    def select(self, model: torch.nn.Module) -> dict[str, Any]:
        """The state to save: trained weights, and buffers, which training changes too."""
        self.digests = {name: _digest(p) for name, p in _parameters(model).items() if name not in self._trained}
        return {name: value for name, value in model.state_dict().items() if name not in self.digests}

    def check(self, model: torch.nn.Module, digests: dict[str, str], checkpoint: str) -> None:
        parameters = _parameters(model)
        for name, digest in digests.items():
            if name not in parameters or _digest(parameters[name]) != digest:
                raise ValueError(
                    f"{checkpoint} holds only trained weights, and this model's frozen {name!r} is not the one that "
                    "it was trained with. Build the model from the same weights, seed and dtype as before."
                )
        self.digests = digests
        self._trained = parameters.keys() - digests.keys() if digests else set()
