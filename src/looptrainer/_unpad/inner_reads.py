"""Tell from a loss's graph whether it uses a tensor from inside a backbone, as it can through a forward hook.

Such a tensor has the backbone's layout, and not the padded shape that the loss expects.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from looptrainer import compat


class InnerReads:
    """Autograd numbers its nodes in the order that they are made, so a block of code makes a range of numbers."""

    def __init__(self) -> None:
        self._inside: list[range] = []
        self._outputs: list[range] = []
        self._hidden_states: list[torch.Tensor] = []

    def forget(self) -> None:
        self._inside, self._outputs, self._hidden_states = [], [], []

    def watched(self, states: torch.Tensor) -> torch.Tensor:
        """Padded hidden states are copies, which the gradient of the layers after them doesn't pass through."""
        self._hidden_states += [states] * states.requires_grad
        return states

    @contextmanager
    def noting(self, makes_outputs: bool) -> Iterator[None]:
        """Around a backbone's layers or, if it `makes_outputs`, around the code that pads their results."""
        first = compat.next_node_number()
        yield
        (self._outputs if makes_outputs else self._inside).append(range(first, compat.next_node_number()))

    def are_in(self, loss: Any) -> bool:
        """The walk ends at the backbones' outputs, so it only visits the head and the loss."""
        hidden_states, self._hidden_states = self._hidden_states, []
        if any(each._backward_hooks or each.retains_grad for each in hidden_states):
            return True
        waiting, seen = [loss.grad_fn] if torch.is_tensor(loss) and any(self._inside) else [], set()
        while waiting:
            if (node := waiting.pop()) is None or node in seen:
                continue
            seen.add(node)
            number = compat.node_number(node)
            if any(number in each for each in self._inside):
                return True
            if not any(number in each for each in self._outputs):
                waiting += [source for source, _ in node.next_functions]
        return False
