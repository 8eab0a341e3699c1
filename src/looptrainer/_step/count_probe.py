"""Find out whether a loss really uses the label count that it is given.

Trainer assumes so of every model whose `forward` has `**kwargs`. Many of them (BERT and T5 from
transformers 5 on) drop the count and return a mean, which Trainer then adds up undivided.
"""

from __future__ import annotations

import copy
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from looptrainer._utils.modules import evaluating
from looptrainer._utils.rng import fork_rng

_LAST_OPERATIONS = 64  # a loss is normalised at the very end
# What may stand between that division and the result. Beyond them, a division by the same number
# (a temperature, or attention's scale) would be chance.
_ARITHMETIC = re.compile(r"(Div|Mul|Add|Sub|Neg|Sum|Mean|Where|Clone|ToCopy)Backward\d")


def _last_operations(loss: torch.Tensor, through: re.Pattern[str] | None = None) -> Iterator[Any]:
    def breadth_first() -> Iterator[Any]:
        queue = deque([loss.grad_fn])
        while queue:
            if (node := queue.popleft()) is not None:
                yield node
                if through is None or through.fullmatch(node.name()):
                    queue.extend(source for source, _ in node.next_functions)

    return islice(breadth_first(), _LAST_OPERATIONS)


def built_from(loss: torch.Tensor, part: torch.Tensor | None) -> bool:
    return part is not None and any(node is part.grad_fn for node in _last_operations(loss))


def divided_by(loss: torch.Tensor, count: torch.Tensor | int) -> bool:
    """Whether autograd recorded a division by the count. Free, but it misses other ways of using it."""
    value = torch.as_tensor(count).flatten()[0].item()
    divisors = (node._saved_other for node in _last_operations(loss, _ARITHMETIC) if node.name() == "DivBackward0")
    return any(torch.is_tensor(divisor) and divisor.numel() == 1 and divisor.item() == value for divisor in divisors)


def depends_on(loss_of: Callable[..., Any], model: Any, inputs: Any, device: torch.device) -> bool | None:
    """Whether `loss_of(model, inputs, count)` changes with the count; `None` if this batch can't tell.

    Costs two forward passes, made as an evaluation would make them so that they leave no trace.
    """
    losses = []
    try:
        for count in (1, 2**20):
            with evaluating(model), fork_rng(device):
                losses.append(loss_of(model, copy.copy(inputs), torch.tensor(count, device=device)).float().mean())
    except Exception:  # it may have no loss of its own, or none outside training
        return True  # as Trainer assumes
    if not losses[1].isfinite() or losses[0] == 0:  # a batch with no labels
        return None
    return not torch.isclose(losses[0], losses[1], rtol=1e-3, atol=0)
