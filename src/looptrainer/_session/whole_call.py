"""A loss of all the log-probabilities of a call, in two passes as in GradCache.

The first pass has no gradients. The loss is then differentiated with respect to its results, and the second pass
backpropagates those slopes through the model, one micro-batch at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._session.calls import Call
from looptrainer._session.columns import PREFIX, predicted
from looptrainer._utils.distributed import Collectives

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

WholeLoss = Callable[[list[Any], list[torch.Tensor]], Any]


def _differentiated(
    loss_fn: WholeLoss, rows: list[Any], logprobs: list[torch.Tensor]
) -> tuple[float, Mapping[str, Any], list[torch.Tensor]]:
    with torch.enable_grad():
        leaves = [each.clone().requires_grad_() for each in logprobs]
        result = loss_fn(rows, list(leaves))
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not (torch.is_tensor(loss) and loss.numel() == 1 and isinstance(metrics, Mapping)):
            raise TypeError(f"loss_fn must return one number as a tensor, or that and a dict, not {result!r:.80}.")
        if not math.isfinite(value := float(loss.detach())):
            raise RuntimeError(f"The loss of these rows is {value}. Check them, the loss and the learning rate.")
        if not loss.requires_grad or _has_other_sources(loss, leaves):
            raise ValueError(
                "The loss must get its gradient from the log-probabilities that loss_fn is given, and from no other "
                "tensor. Look for .item() or .detach(). For a loss with parameters of its own, use forward_backward."
            )
        slopes = torch.autograd.grad(loss, leaves, allow_unused=True)
    return value, metrics, [torch.zeros_like(x) if s is None else s for x, s in zip(logprobs, slopes, strict=True)]


def _has_other_sources(loss: torch.Tensor, leaves: Sequence[torch.Tensor]) -> bool:
    """Their gradients would be lost."""
    own, waiting, seen = set(map(id, leaves)), [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and id(node.variable) not in own:
                return True
            waiting += [source for source, _ in node.next_functions]
    return loss.grad_fn is None


def linearise(
    trainer: LoopTrainer, call: Call, rows: list[Any], logprobs: list[torch.Tensor], loss_fn: WholeLoss, reduction: str
) -> dict[str, float]:
    """Put the columns that `Linearised` reads into the call's batches, and return the loss's metrics.

    Every process gives `loss_fn` the rows of all, in the order of the processes.
    """
    ranks, rank = Collectives(trainer.accelerator), trainer.args.process_index
    parts = ranks.gather((rows, logprobs))
    found: list[Any] = []

    def differentiate() -> None:
        value, metrics, slopes = _differentiated(loss_fn, *([x for part in parts for x in part[n]] for n in (0, 1)))
        found.extend((value, {name: float(torch.as_tensor(each).detach()) for name, each in metrics.items()}, slopes))

    ranks.run_and_gather(differentiate)
    value, metrics, slopes = found
    own, count = iter(slopes[sum(len(part[0]) for part in parts[:rank]) :]), call.sizes.get(reduction, 1)
    for batch in call.batches:
        counted = predicted(batch["labels"])
        flat = torch.cat([next(own) for _ in range(len(counted))]).to(counted.device) * count
        batch[PREFIX + "slope"] = flat.new_zeros(counted.shape).masked_scatter_(counted, flat)
        batch[PREFIX + "value"] = counted * (value * count / call.sizes["labels"])
    return dict(metrics)
