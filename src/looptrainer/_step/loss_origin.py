"""Tell which micro-batch a loss came from, when a phase runs the model itself."""

from __future__ import annotations

from collections import deque
from contextlib import AbstractContextManager
from typing import Any

import torch

from looptrainer import compat
from looptrainer._utils.modules import leaves
from looptrainer.run import Window

_MARK = "looptrainer.batch"


def _storages(value: Any) -> set[int]:
    tensors = (leaf for leaf in leaves(value) if torch.is_tensor(leaf) and leaf.layout is torch.strided)
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def marking_outputs(model: torch.nn.Module, window: Window) -> AbstractContextManager[None]:
    """Note in the autograd graph which of the window's batches each forward pass ran on."""

    def mark(inputs: Any, outputs: Any) -> None:
        given = _storages(inputs)
        sources = [index for index, batch in enumerate(window.batches) if given & _storages(batch)]
        for leaf in leaves(outputs):
            if torch.is_tensor(leaf) and leaf.grad_fn is not None:
                metadata: Any = leaf.grad_fn.metadata
                metadata[_MARK] = sources[0] if len(sources) == 1 else None

    return compat.outputs_observed(model, mark)


def origin(loss: torch.Tensor, window: Window) -> Any:
    """The one batch that `loss` was computed from."""
    queue: deque[Any] = deque([loss.grad_fn])
    visited, sources = {None}, set()
    while queue:
        if (node := queue.popleft()) not in visited:
            visited.add(node)
            if _MARK in node.metadata:
                sources.add(node.metadata[_MARK])
            else:
                queue.extend(source for source, _ in node.next_functions)
    if len(sources) != 1 or None in sources:
        raise RuntimeError(
            "backward() takes the mean loss of one micro-batch and weighs it by that batch's labels, but it can't "
            "tell which batch this loss is from. Name it: self.backward(loss, batch). For a loss over the whole "
            "window, call self.accelerator.backward(loss)."
        )
    return window.batches[sources.pop()]
