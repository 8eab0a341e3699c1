"""A model's modules and parameters, listed once instead of walked several times in each step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch

from looptrainer import compat
from looptrainer._shadow import shadow
from looptrainer.run import Run

_IS_TRAINING, _BUFFERS = attrgetter("training"), attrgetter("_buffers")


class Inventory:
    """Of `run.model`. Seeing that nothing was added, removed or replaced costs far less than a walk."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._run = trainer, run
        self._listed()

    def _contents(self) -> Iterator[object]:
        """The model comes last, so that a longer or shorter list differs somewhere."""
        return chain(*self._views, (self._run.model,))

    def _listed(self) -> None:
        model = self._run.model
        self._modules, self._parameters = list(model.modules()), list(model.parameters())
        holders = [holder for module in self._modules for holder in (module._modules, module._parameters)]
        self._can_tell = all(isinstance(holder, dict) for holder in holders)  # TorchScript's are not
        self._views = [holder.values() for holder in holders if holder] if self._can_tell else []
        self._empty = [holder for holder in holders if not holder]
        self._known = list(self._contents())
        self._size = compat.size_remembered(self._trainer)
        self._trains_plainly = all(map(compat.trains_plainly, self._modules))

    def parameters(self) -> list[torch.nn.Parameter]:
        """As they are now. The rest of this class goes by the last call."""
        if not self._can_tell or any(self._empty) or not all(map(is_, self._contents(), self._known)):
            self._listed()
        return self._parameters

    def modules_with_buffers(self) -> list[torch.nn.Module]:
        return list(filter(_BUFFERS, self._modules))

    def zero_gradients(self, look_again: bool) -> None:
        model = self._run.model
        if "zero_grad" in vars(model) or type(model).zero_grad is not torch.nn.Module.zero_grad:
            model.zero_grad()
            return
        for parameter in self.parameters() if look_again else self._parameters:
            parameter.grad = None

    def training_assumed(self) -> AbstractContextManager[None]:
        """Around stock's `training_step`, whose first act, `model.train()`, is skipped if it would change nothing."""
        model = self._run.model
        if not (self._trains_plainly and "train" not in vars(model) and all(map(_IS_TRAINING, self._modules))):
            return nullcontext()

        def once(*args: Any, **kwargs: Any) -> Any:
            del vars(model)["train"]
            return model.train(*args, **kwargs) if args or kwargs else model

        return shadow(model, "train", once)

    def operations(self, inputs: Any) -> float:
        """The trainer's `floating_point_ops`, for which the model's size is counted only once."""
        with self._size():
            return float(self._trainer.floating_point_ops(inputs))
