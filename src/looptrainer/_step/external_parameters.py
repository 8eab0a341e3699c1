"""The parameters that a run trains, as far as they are not simply the model's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._checkpoint.registry import Registry
from looptrainer._utils.optimizers import parameters_of
from looptrainer.run import Run

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class ExternalParameters:
    def __init__(self, trainer: LoopTrainer, run: Run, registry: Registry) -> None:
        self._trainer, self._run, self._registry = trainer, run, registry
        self._watched: list[Any] = []
        self._outside: dict[Any, list[torch.Tensor]] = {}

    @property
    def trained(self) -> list[torch.Tensor]:
        """Those in the trainer's or a registered optimizer that the model doesn't hold."""
        return [p for parameters in self._outside.values() for p in parameters if p.requires_grad]

    def state_dict(self) -> list[torch.Tensor]:
        """Their values, which no file of Trainer's has. A loss of sentence-transformers can hold a classifier."""
        return [parameter.detach() for parameter in self._unregistered()]

    def load_state_dict(self, values: list[torch.Tensor]) -> None:
        parameters = self._unregistered()
        saved, own = ([list(each.shape) for each in tensors] for tensors in (values, parameters))
        if saved != own:
            raise ValueError(
                f"The saved run trained parameters outside the model with the shapes {saved}, and this one has {own}. "
                "Give the optimizers the same parameters, in prepare or init_state."
            )
        for parameter, value in zip(parameters, values, strict=True):
            parameter.detach().copy_(value)

    def _unregistered(self) -> list[torch.Tensor]:
        modules = [obj for obj in self._registry.objects.values() if isinstance(obj, torch.nn.Module)]
        registered = {id(parameter) for module in modules for parameter in module.parameters()}
        found = (parameter for parameters in self._outside.values() for parameter in parameters)
        return [p for p in found if id(p) not in registered and type(p) in (torch.Tensor, torch.nn.Parameter)]

    def zero_grad(self) -> None:
        for optimizer in self._outside:
            optimizer.zero_grad(set_to_none=True)

    def follow_changes(self) -> None:
        trainer = self._trainer
        registered = [obj for obj in self._registry.objects.values() if isinstance(obj, torch.optim.Optimizer)]
        # DeepSpeed's optimizer holds partitions of the model's parameters, and clears them itself.
        optimizers = registered if compat.engine_updates(trainer) else [trainer.optimizer, *registered]
        groups = [(optimizer, [len(group["params"]) for group in optimizer.param_groups]) for optimizer in optimizers]
        if groups != self._watched:
            inside = set(map(id, self._run.model.parameters()))
            outside = {each: [p for p in parameters_of(each) if id(p) not in inside] for each in optimizers}
            self._watched, self._outside = groups, {each: found for each, found in outside.items() if found}
