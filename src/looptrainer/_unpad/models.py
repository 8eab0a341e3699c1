"""Find the models that a loss can call: the one that is trained, a reference, a teacher."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._loss.side_effects import variables
from looptrainer._unpad.backbone import Backbone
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
    """Each is looked for and tried once.

    Attributes:
        found: Each model from transformers that can skip padding, with its backbone.
        saved_timings: What `timings` gave in the run that this one resumes.
    """

    def __init__(self, trainer: LoopTrainer, reads: PaddingReads, messages: Messages) -> None:
        self._trainer, self._reads, self._messages = trainer, reads, messages
        self._searched: set[Any] = set()
        self._seen: set[Any] = set()
        self._reason = f"{type(trainer.model).__name__} has no backbone from transformers"
        self.found: list[tuple[Any, Backbone]] = []
        self.saved_timings: dict[int, float] = {}

    def find(self, loss_fn: Any) -> str | None:
        """Add those that this loss can reach. Returns why no model can skip padding, if none can."""
        trainer = self._trainer
        if (search := (trainer.model, getattr(loss_fn, "__code__", type(loss_fn)))) not in self._searched:
            self._searched.add(search)
            others = (each for _, each in variables(trainer, loss_fn) if isinstance(each, torch.nn.Module))
            for root in (trainer.model, *others):
                for model in _outermost_models(root):
                    self._add(root, model)
        return None if self.found else self._reason

    def _add(self, root: Any, model: Any) -> None:
        if (module := compat.backbone_of(model)) in self._seen:
            return
        self._seen.add(module)
        try:
            backbone = Backbone(self._trainer, root, module, self._reads, self._messages)
        except NotExact as error:
            self._reason = str(error) if root is self._trainer.model else self._reason
            return
        backbone.most_tokens = self.saved_timings.get(len(self.found), backbone.most_tokens)
        backbone.try_layouts()
        self.found.append((model, backbone))

    def backbone_of(self, model: Any) -> Backbone | None:
        return next((backbone for each, backbone in self.found if each is model), None)

    def timings(self) -> dict[int, float]:
        found = ((number, backbone.most_tokens) for number, (_, backbone) in enumerate(self.found))
        return self.saved_timings | {number: share for number, share in found if share is not None}
