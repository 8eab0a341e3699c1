"""A model's modules and parameters, listed once instead of walked several times in each step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer.run import Run

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_IS_TRAINING, _BUFFERS = attrgetter("training"), attrgetter("_buffers")


class ParameterCache:
    """Of `run.model`. Seeing that nothing was added, removed or replaced costs far less than a walk."""

    def __init__(self, trainer: LoopTrainer, run: Run) -> None:
        self._trainer, self._run = trainer, run
        self._walk()

    def _contents(self) -> Iterator[object]:
        """The model comes last, so that a longer or shorter list differs somewhere."""
        return chain(*self._views, (self._run.model,))

    def _walk(self) -> None:
        model = self._run.model
        self._modules, self._parameters = list(model.modules()), list(model.parameters())
        holders = [holder for module in self._modules for holder in (module._modules, module._parameters)]
        self._can_tell = all(isinstance(holder, dict) for holder in holders)  # TorchScript's are not.
        self._views = [holder.values() for holder in holders if holder] if self._can_tell else []
        self._empty = [holder for holder in holders if not holder]
        self._known = list(self._contents())
        self._size_remembered = compat.size_remembered(self._trainer)
        self._trains_plainly = all(map(compat.trains_plainly, self._modules))

    def current(self) -> list[torch.nn.Parameter]:
        """The parameters as they are now. The other methods go by the last call of this one."""
        if not self._can_tell or any(self._empty) or not all(map(is_, self._contents(), self._known)):
            self._walk()
        return self._parameters

    def modules_with_buffers(self) -> list[torch.nn.Module]:
        return list(filter(_BUFFERS, self._modules))

    def zero_grad(self) -> None:
        """As `run.model.zero_grad()`."""
        model = self._run.model
        if "zero_grad" in vars(model) or type(model).zero_grad is not torch.nn.Module.zero_grad:
            model.zero_grad()
            return
        for parameter in self.current():
            parameter.grad = None

    def training_mode_assumed(self) -> AbstractContextManager[None]:
        """Around Trainer's `training_step`, whose `model.train()` is skipped if it would change nothing."""
        model = self._run.model
        is_training = self._trains_plainly and "train" not in vars(model) and all(map(_IS_TRAINING, self._modules))
        return compat.next_train_call_skipped(model) if is_training else nullcontext()

    def floating_point_ops(self, inputs: Any) -> float:
        """The trainer's own figure, for which the model's size is counted only once."""
        with self._size_remembered():
            return float(self._trainer.floating_point_ops(inputs))
