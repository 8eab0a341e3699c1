"""Compute a causal LM's loss from its labelled positions only, in chunks, so that the full logits never exist."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutput

from looptrainer import compat
from looptrainer._loss.trace import declare_reduction, untraced
from looptrainer._unpad.rows import IGNORED

_LOGITS_AT_ONCE = {"cpu": 2**24, "other": 2**27}


@dataclass(frozen=True)
class Head:
    """A model's output layer, and what the model does between that and its loss.

    Attributes:
        width: Logits per position.
        scale: The factor by which the model multiplies its logits.
        cap: The limit of the tanh soft-capping that follows, if there is any.
        uses_count: The summed loss is divided by `num_items_in_batch`, where that is given.
    """

    module: torch.nn.Module
    width: int
    scale: float
    cap: float | None
    uses_count: bool = False

    def finish(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits if logits.dtype == torch.float64 else logits.float()
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


class _WithGradients(torch.autograd.Function):
    """Attaches gradients that are computed already to a scalar, for autograd to pass on to `sources`."""

    @staticmethod
    def forward(context: Any, value: torch.Tensor, gradients: Sequence[Any], *sources: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, factor: torch.Tensor) -> tuple[Any, ...]:
        return None, None, *(each if each is None else each * factor.to(each.device) for each in context.saved_tensors)


def _chunk_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The summed cross-entropy. `logits` is overwritten with its gradient, so no second such tensor is needed."""
    targets = targets.to(logits.device)[:, None]
    target_logits = logits.sub_(logits.amax(1, keepdim=True)).gather(1, targets)
    totals = logits.exp_().sum(1, keepdim=True)
    logits.div_(totals).scatter_add_(1, targets, torch.full_like(target_logits, -1))
    return (totals.log() - target_logits).sum()


def summed_loss(head: Head, project: Callable[..., Any], hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The summed cross-entropy of `hidden` against `targets`, computed in chunks.

    Each chunk is backpropagated through the head at once, so its logits are neither kept nor computed twice.
    """
    trains = torch.is_grad_enabled()
    parameters = [parameter for parameter in head.module.parameters() if parameter.requires_grad and trains]
    most = _LOGITS_AT_ONCE["cpu" if hidden.device.type == "cpu" else "other"]
    count = min(-(-len(hidden) * head.width // most), len(hidden))
    losses, hidden_grads = [], []
    parameter_grads: list[torch.Tensor | None] = [None] * len(parameters)
    for chunk, wanted in zip(hidden.detach().tensor_split(count), targets.tensor_split(count), strict=True):
        logits = head.finish(project(chunk.requires_grad_(trains)[None]).squeeze(0))
        losses.append(_chunk_loss(logits.detach(), wanted))
        if trains:
            first, *rest = torch.autograd.grad(logits, [chunk, *parameters], logits.detach(), allow_unused=True)
            hidden_grads.append(first)
            parameter_grads = [
                new if old is None else old.add_(new) for old, new in zip(parameter_grads, rest, strict=True)
            ]
            del rest
        del logits
    total = torch.stack(losses).sum()
    if not trains:
        return total
    attach: Callable[..., torch.Tensor] = _WithGradients.apply
    return attach(total, [torch.cat(hidden_grads), *parameter_grads], hidden, *parameters)


def _labelled(labels: Any) -> tuple[tuple[torch.Tensor, ...], torch.Tensor] | None:
    """The positions that predict a label, and those labels."""
    if labels is None:
        return None
    where = labels[:, 1:].ne(IGNORED).nonzero(as_tuple=True)
    return (where, labels[:, 1:][where]) if len(where[0]) else None


def _picked(hidden: torch.Tensor, labels: torch.Tensor, where: tuple[torch.Tensor, ...]) -> torch.Tensor:
    if hidden.shape[:-1] != labels.shape:
        raise RuntimeError(f"unpad=True found hidden states of shape {tuple(hidden.shape)} for {tuple(labels.shape)}.")
    return hidden.flatten(0, 1).index_select(0, (where[0] * labels.shape[1] + where[1]).to(hidden.device))


def labelled_loss(model: Any, head: Head) -> AbstractContextManager[None]:
    """Patch the model so that, given labels, it returns the chunked loss and no logits.

    Its own `forward` still runs, and the loss is made in its call of the head, where autocast is on.
    """
    forward, project = model.forward, head.module.forward

    @functools.wraps(forward)
    def patched_forward(*args: Any, **kwargs: Any) -> Any:
        if (found := _labelled(kwargs.get("labels"))) is None:
            return forward(*args, **kwargs)
        labels, count, (where, targets) = kwargs.pop("labels"), kwargs.pop("num_items_in_batch", None), found
        sums = []

        def score(hidden: torch.Tensor) -> torch.Tensor:
            with untraced():
                sums.append(summed_loss(head, project, _picked(hidden, labels, where), targets))
            return hidden.new_zeros(len(hidden), 1, head.width)

        with compat.forward_replaced(head.module, score):
            outputs = forward(*args, **kwargs)
        if len(sums) != 1 or (isinstance(outputs, Mapping) and torch.is_tensor(outputs.get("aux_loss"))):
            raise RuntimeError("The model's head or loss has changed since unpad=True tried it. Leave it off.")
        if not head.uses_count or count is None:
            return CausalLMOutput(loss=declare_reduction(sums[0] / len(targets), "labels"))
        divisor = count.to(sums[0].device) if torch.is_tensor(count) else count
        return CausalLMOutput(loss=declare_reduction(sums[0], "sum") / divisor)

    return compat.forward_replaced(model, patched_forward)


def labelled_states(model: Any) -> AbstractContextManager[None]:
    """Patch the model so that TRL's fused head, which is chunked already, gets the labelled positions only."""
    forward, backbone = model.forward, model.base_model
    states_of = backbone.forward

    @functools.wraps(forward)
    def patched_forward(*args: Any, **kwargs: Any) -> Any:
        if backbone is model or not kwargs.get("fused_lm_head") or (found := _labelled(kwargs.get("labels"))) is None:
            return forward(*args, **kwargs)
        labels, (where, targets) = kwargs["labels"], found

        def backbone_forward(*args: Any, **kwargs: Any) -> Any:
            outputs = states_of(*args, **kwargs)
            outputs.last_hidden_state = _picked(outputs.last_hidden_state, labels, where)[None]
            return outputs

        with compat.forward_replaced(backbone, backbone_forward):
            return forward(*args, **kwargs, shift_labels=targets[None])

    return compat.forward_replaced(model, patched_forward)
