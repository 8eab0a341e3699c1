"""A loss of all the log-probabilities of a call, in two passes as in GradCache.

The first pass has no gradients. The loss is then differentiated with respect to its results, and the second pass
backpropagates those slopes through the model, one micro-batch at a time.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import set_seed

from looptrainer._session.accumulation import require_finite
from looptrainer._session.calls import Call
from looptrainer._session.columns import PREFIX, predicted
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.rng import fork_rng

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

WholeLoss = Callable[[list[Any], list[torch.Tensor]], Any]


def _number(name: str, metric: Any) -> float:
    if (value := torch.as_tensor(metric).detach()).numel() != 1:
        raise TypeError(
            f"The metric {name!r} must be one number, but has the shape {tuple(value.shape)}. Take its mean."
        )
    return float(value)


def _differentiated(
    loss_fn: WholeLoss, rows: list[Any], logprobs: list[torch.Tensor]
) -> tuple[float, Mapping[str, Any], list[torch.Tensor]]:
    with torch.enable_grad():
        leaves = [each.clone().requires_grad_() for each in logprobs]
        result = loss_fn(rows, list(leaves))
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not (torch.is_tensor(loss) and loss.numel() == 1 and isinstance(metrics, Mapping)):
            raise TypeError(f"loss_fn must return one number as a tensor, or that and a dict, not {result!r:.80}.")
        require_finite(value := float(loss.detach()))
        metrics = {name: _number(name, each) for name, each in metrics.items()}
        if not loss.requires_grad or _has_other_sources(loss, leaves):
            raise ValueError(
                "The loss must get its gradient from the log-probabilities that loss_fn is given, and from no other "
                "tensor. Look for .item() or .detach(). For a loss with parameters of its own, use forward_backward."
            )
        slopes = torch.autograd.grad(loss, leaves, allow_unused=True)
    return value, metrics, [torch.zeros_like(x) if s is None else s for x, s in zip(logprobs, slopes, strict=True)]


def _has_other_sources(loss: torch.Tensor, leaves: Sequence[torch.Tensor]) -> bool:
    """Whether the loss depends on other trainable tensors, whose gradients would be lost."""
    own, waiting, seen = set(map(id, leaves)), [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and id(node.variable) not in own:
                return True
            waiting += [source for source, _ in node.next_functions]
    return loss.grad_fn is None


def linearise(
    trainer: LoopTrainer,
    call: Call,
    rows: list[Any],
    logprobs: list[torch.Tensor] | None,
    loss_fn: WholeLoss,
    reduction: str,
    seed: int,
) -> dict[str, float]:
    """Put the columns that `Linearised` reads into the call's batches, and return the loss's metrics.

    Every process gives `loss_fn` the rows of all, in the order of the processes. What it draws depends on `seed`
    alone, so that all processes get one loss and the second pass has the dropout of the first.
    """
    ranks, rank = Collectives(trainer.accelerator), trainer.args.process_index

    def require_shareable() -> None:
        if logprobs is None:
            raise ValueError("The trainer's _prepare_inputs replaces input_ids, so the rows can't be told apart.")
        if ranks.count > 1:
            pickle.dumps(rows)

    ranks.run_everywhere(require_shareable)
    parts = ranks.gather((rows, logprobs or []))
    with fork_rng(trainer.args.device):
        set_seed(seed)
        everyones = ([each for part in parts for each in part[field]] for field in (0, 1))
        value, metrics, slopes = ranks.run_everywhere(lambda: _differentiated(loss_fn, *everyones))
    own, count = iter(slopes[sum(len(part[0]) for part in parts[:rank]) :]), call.sizes.get(reduction, 1)
    for batch in call.batches:
        counted = predicted(batch["labels"])
        flat = torch.cat([next(own) for _ in range(len(counted))]).to(counted.device) * count
        batch[PREFIX + "slope"] = flat.new_zeros(counted.shape).masked_scatter_(counted, flat)
        batch[PREFIX + "value"] = counted * (value * count / call.sizes["labels"])
    return dict(metrics)
