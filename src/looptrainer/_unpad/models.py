"""Find the models that a loss can call: the one that is trained, a reference, a teacher."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._loss.side_effects import variables
from looptrainer._unpad.backbone import Backbone, Timing
from looptrainer._unpad.messages import Messages
from looptrainer._unpad.padding_reads import PaddingReads
from looptrainer._unpad.rows import NotExact

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def _outermost_models(module: torch.nn.Module) -> Iterator[Any]:
    """Those from transformers, inside any wrappers."""
    if compat.backbone_of(module) is not None:
        yield module
    elif not compat.is_compiled(module):
        for child in module.children():
            yield from _outermost_models(child)


class Models:
    """Each is tried once, and forgotten when the loss can no longer reach it.

    Attributes:
        found: Each model from transformers that can skip padding, with its backbone.
        timings: What each backbone's speed trial has found, by its variable's name. A resumed run is given them.
    """

    def __init__(self, trainer: LoopTrainer, reads: PaddingReads, messages: Messages) -> None:
        self._trainer, self._reads, self._messages = trainer, reads, messages
        self._by_root: dict[torch.nn.Module, list[tuple[Any, Backbone]]] = {}
        self._reason = f"{type(trainer.model).__name__} has no backbone from transformers"
        self.found: list[tuple[Any, Backbone]] = []
        self.timings: dict[str, float] = {}

    def find(self, loss_fn: Any) -> str | None:
        """Look for those that this loss can reach. Returns why no model can skip padding, if none can."""
        trainer, before = self._trainer, self._by_root
        others = ((name, each) for name, each in variables(trainer, loss_fn) if isinstance(each, torch.nn.Module))
        self._by_root, self.found = {}, []
        for name, root in (("model", trainer.model), *others):
            if root not in self._by_root:
                self._by_root[root] = before[root] if root in before else list(self._tried(name, root))
                self.found += self._by_root[root]
        return None if self.found else self._reason

    def _tried(self, name: str, root: Any) -> Iterator[tuple[Any, Backbone]]:
        """A wrapper around a model that has been found already, or a part of it, adds nothing."""
        seen = {backbone.module for _, backbone in self.found}
        for number, model in enumerate(_outermost_models(root)):
            is_part = root is not self._trainer.model and model in self._trainer.model.modules()
            if (module := compat.backbone_of(model)) in seen or is_part:
                continue
            seen.add(module)
            try:
                backbone = Backbone(
                    self._trainer, root, module, self._reads, self._messages, Timing(self.timings, f"{name} {number}")
                )
            except NotExact as error:
                self._reason = str(error) if root is self._trainer.model else self._reason
                continue
            backbone.try_layouts()
            yield model, backbone

    def backbone_of(self, model: Any) -> Backbone | None:
        return next((backbone for each, backbone in self.found if each is model), None)
