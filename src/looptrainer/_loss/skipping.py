"""Keep a trace out of the parts of a model that make no term of the loss, since they have most of its operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch

from looptrainer import compat
from looptrainer._loss.side_effects import variables
from looptrainer._loss.terms import Kind, PerRow, Reduced, Term
from looptrainer._loss.trace import Trace, tensors_in

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class SkippedModules:
    """A backbone from transformers is never traced. Any other block is, until a call has shown that it needn't be."""

    def __init__(self, trainer: LoopTrainer, model: Callable[[], Any]) -> None:
        self._trainer, self._called_model = trainer, model
        self._model: object = None
        self._skips: WeakKeyDictionary[torch.nn.Module, bool | None] = WeakKeyDictionary()  # A teacher may be dropped.

    @contextmanager
    def skipped(self, trace: Trace, loss_fn: Any) -> Iterator[None]:
        if self._model is not self._called_model():
            self._model, self._skips = self._called_model(), WeakKeyDictionary(self._find(loss_fn))
        with ExitStack() as stack:
            for module, skips in self._skips.items():
                if skips is not False:
                    forward = self._wrapped(module, trace)
                    stack.enter_context(compat.forward_replaced(module, forward, like=module.forward))
            yield

    def _find(self, loss_fn: Any) -> dict[torch.nn.Module, bool | None]:
        """Those of the model, and of any other that the loss can reach, such as a teacher."""
        trainer, found = self._trainer, dict[torch.nn.Module, bool | None]()
        untraceable = compat.untraceable_module(trainer, self._called_model())
        trained = set(self._called_model().modules())
        others = (each for _, each in variables(trainer, loss_fn) if isinstance(each, torch.nn.Module))
        for model in {*(each for each in others if each not in trained), *([] if untraceable else [trainer.model])}:
            found |= _blocks(model)
        return found | dict.fromkeys(untraceable, True)

    def _wrapped(self, module: torch.nn.Module, trace: Trace) -> Any:
        forward = module.forward

        def skipping(*args: Any, **kwargs: Any) -> Any:
            if trace.is_paused or self._skips[module] is False:
                return forward(*args, **kwargs)
            if self._skips[module] is None:
                reductions, outputs = trace.reductions, forward(*args, **kwargs)
                tags = [trace.tag(tensor) for tensor in tensors_in(outputs)]
                is_plain = all(isinstance(tag, PerRow) and tag == PerRow(tag.batch) for tag in tags)
                self._skips[module] = is_plain and trace.reductions == reductions
                return outputs
            with trace.paused():
                outputs = forward(*args, **kwargs)
                tag_outputs(trace, outputs, trace.batch_of((args, kwargs)))
            return outputs

        return skipping


def _blocks(model: torch.nn.Module) -> dict[torch.nn.Module, bool | None]:
    if compat.is_compiled(model):
        return {}
    if (backbone := compat.backbone_of(model)) is not None:
        return {backbone: True}
    found: dict[torch.nn.Module, bool | None] = {}
    for child in model.children():
        is_container = isinstance(child, (torch.nn.ModuleList, torch.nn.ModuleDict))
        if is_container or any(compat.backbone_of(each) is not None for each in child.modules()):
            found |= _blocks(child)
        elif next(child.children(), None) is not None and not compat.is_compiled(child):
            found[child] = None
    return found


def tag_outputs(trace: Trace, outputs: Any, batch: int | None) -> None:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else None  # Under DataParallel it is a vector.
    for tensor in tensors_in(outputs):
        if trace.tag(tensor) is None:
            is_reduced = tensor is loss or tensor.ndim == 0
            trace.set(tensor, Reduced((Term(Kind.HIDDEN),), batch) if is_reduced else PerRow(batch))
