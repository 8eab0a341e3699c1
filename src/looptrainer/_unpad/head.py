"""Compute a causal LM's loss from its labelled positions only, in chunks, so that the full logits never exist."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.modeling_outputs import CausalLMOutput

from looptrainer import compat
from looptrainer._loss.terms import Kind, Term
from looptrainer._loss.trace import as_rows_of, declare_reduction, declare_term, untraced
from looptrainer._unpad.host import on_device, on_host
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


@dataclass
class LabelledOutput(CausalLMOutput):
    """It has no logits, but the log-probability of each label, row after row and without gradients."""

    logprobs: torch.Tensor | None = None


def chunk_count(positions: torch.Tensor, width: int) -> int:
    """How many chunks these positions' logits are computed in."""
    most = _LOGITS_AT_ONCE["cpu" if positions.device.type == "cpu" else "other"]
    return min(-(-len(positions) * width // most), len(positions))


class _WithGradients(torch.autograd.Function):
    """Attaches the gradients of `seed` times a scalar to that scalar, for autograd to pass on to `sources`."""

    @staticmethod
    def forward(context: Any, value: torch.Tensor, seed: Any, gradients: Sequence[Any], *sources: Any) -> torch.Tensor:
        context.seed = seed
        context.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, factor: torch.Tensor) -> tuple[Any, ...]:
        def scaled(gradient: torch.Tensor) -> Any:
            # The factor may be beyond half precision's range, and a GPU would round it to that before multiplying.
            wide = gradient.float() if gradient.dtype == torch.float16 else gradient
            return (wide * (factor / context.seed).to(gradient.device)).to(gradient.dtype)

        return None, None, None, *(None if each is None else scaled(each) for each in context.saved_tensors)


def _chunk_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Each row's cross-entropy. `logits` is overwritten with its gradient, so no second such tensor is needed."""
    targets = targets.to(logits.device)[:, None]
    target_logits = logits.sub_(logits.amax(1, keepdim=True)).gather(1, targets)
    totals = logits.exp_().sum(1, keepdim=True)
    logits.div_(totals).scatter_add_(1, targets, torch.full_like(target_logits, -1))
    return totals.log() - target_logits


def summed_loss(
    head: Head, project: Callable[..., Any], hidden: torch.Tensor, targets: torch.Tensor, seed: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed cross-entropy of `hidden` against `targets`, computed in chunks; and each target's log-probability.

    Each chunk is backpropagated through the head at once, so its logits are neither kept nor computed twice. In fp16
    that pass must have the size that the real one would have, or no loss scale could keep it from overflowing. So it is
    made for `seed` times the loss, which should be about what the loss will be multiplied by.
    """
    trains = torch.is_grad_enabled()
    parameters = [parameter for parameter in head.module.parameters() if parameter.requires_grad and trains]
    count = chunk_count(hidden, head.width)
    losses, hidden_grads = [], []
    parameter_grads: list[torch.Tensor | None] = [None] * len(parameters)
    for chunk, wanted in zip(hidden.detach().tensor_split(count), targets.tensor_split(count), strict=True):
        logits = head.finish(project(chunk.requires_grad_(trains)[None]).squeeze(0))
        losses.append(_chunk_loss(logits.detach(), wanted))
        if trains:
            outer = logits.detach().mul_(seed.to(logits.device)) if torch.is_tensor(seed) else logits.detach()
            first, *rest = torch.autograd.grad(logits, [chunk, *parameters], outer, allow_unused=True)
            hidden_grads.append(first)
            parameter_grads = [
                new if old is None else old.add_(new) for old, new in zip(parameter_grads, rest, strict=True)
            ]
            del rest, outer
        del logits
    total, logprobs = torch.stack([each.sum() for each in losses]).sum(), -torch.cat(losses)[:, 0]
    if not trains:
        return total, logprobs
    attach: Callable[..., torch.Tensor] = _WithGradients.apply
    return attach(total, seed, [torch.cat(hidden_grads), *parameter_grads], hidden, *parameters), logprobs


def _labelled(labels: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The flat positions that predict a label, and those labels. Both are in main memory."""
    if not torch.is_tensor(labels) or labels.ndim != 2:
        return None
    following = pad(on_host([labels])[0][:, 1:], (0, 1), value=IGNORED).flatten()
    where = following.ne(IGNORED).nonzero()[:, 0]
    return (where, following[where]) if len(where) else None


def _picked(hidden: torch.Tensor, labels: torch.Tensor, where: torch.Tensor) -> torch.Tensor:
    if hidden.shape[:-1] != labels.shape:
        raise RuntimeError(f"unpad=True found hidden states of shape {tuple(hidden.shape)} for {tuple(labels.shape)}.")
    return hidden.flatten(0, 1).index_select(0, on_device(where, hidden.device))


def _seed(scaler: Any, hidden: torch.Tensor, divisor: Any) -> Any:
    """The loss scale over the label count, in fp16. Any other precision has range enough, and takes 1."""
    if not torch.is_grad_enabled() or (scaler is None and hidden.dtype != torch.float16):
        return 1
    weight = torch.ones((), device=hidden.device) / (divisor.to(hidden.device) if torch.is_tensor(divisor) else divisor)
    return weight if scaler is None else scaler.scale(weight)


def labelled_loss(model: Any, head: Head, scaler: Any) -> AbstractContextManager[None]:
    """Patch the model so that, given labels, it returns the chunked loss and no logits.

    Its own `forward` still runs, and the loss is made in its call of the head, where autocast is on.
    """
    forward, project = model.forward, head.module.forward

    @functools.wraps(forward)
    def patched_forward(*args: Any, **kwargs: Any) -> Any:
        with untraced():
            found = _labelled(kwargs.get("labels"))
        if found is None:
            return forward(*args, **kwargs)
        labels, count, (where, targets) = kwargs.pop("labels"), kwargs.pop("num_items_in_batch", None), found
        sums = []

        def score(hidden: torch.Tensor) -> torch.Tensor:
            with untraced():
                seed = _seed(scaler, hidden, count if head.uses_count and count is not None else len(targets))
                picked, wanted = _picked(hidden, labels, where), on_device(targets, hidden.device)
                sums.append(summed_loss(head, project, picked, wanted, seed))
            return hidden.new_zeros(len(hidden), 1, head.width)

        with compat.forward_replaced(head.module, score):
            outputs = forward(*args, **kwargs)
        if len(sums) != 1 or (isinstance(outputs, Mapping) and torch.is_tensor(outputs.get("aux_loss"))):
            raise RuntimeError("The model's head or loss has changed since unpad=True tried it. Leave it off.")
        total, logprobs = sums[0]
        if not head.uses_count or count is None:
            return LabelledOutput(loss=declare_reduction(total / len(targets), "labels"), logprobs=logprobs)
        divisor = count.to(total.device) if torch.is_tensor(count) else count
        return LabelledOutput(loss=declare_reduction(total, "sum") / divisor, logprobs=logprobs)

    return compat.forward_replaced(model, patched_forward)


def labelled_states(model: Any) -> AbstractContextManager[None]:
    """Patch the model so that TRL's fused head, which is chunked already, scores the labelled positions only.

    On a GPU it does that by itself.
    """
    forward, backbone = model.forward, model.base_model

    @functools.wraps(forward)
    def patched_forward(*args: Any, **kwargs: Any) -> Any:
        labels: Any = kwargs.get("labels")
        with untraced():
            applies = compat.is_fused_call(kwargs) and backbone is not model and labels.device.type == "cpu"
            found = _labelled(labels) if applies else None
        if found is None:
            return forward(*args, **kwargs)
        states_of, (where, targets) = backbone.forward, found

        def backbone_forward(*args: Any, **kwargs: Any) -> Any:
            outputs = states_of(*args, **kwargs)
            outputs.last_hidden_state = _picked(outputs.last_hidden_state, labels, where)[None]
            return outputs

        def padded(scores: torch.Tensor) -> Any:
            zeros = scores.new_zeros(labels.numel(), *scores.shape[2:])
            return zeros.index_copy(0, where, scores[0]).unflatten(0, labels.shape)[:, :-1]

        with untraced(), compat.forward_replaced(backbone, backbone_forward):
            outputs = forward(*args, **kwargs, shift_labels=targets[None])
            by_token = {name: padded(each) for name, each in outputs.items() if torch.is_tensor(each) and each.ndim}
        for name, scores in by_token.items():
            outputs[name] = as_rows_of(labels, scores)
        outputs["label_mask"] = labels[:, 1:] != IGNORED
        if kwargs.get("num_items_in_batch") is None:
            declare_reduction(outputs.loss, "labels")
        else:
            declare_term(outputs.loss, Term(Kind.SHARE))
        return outputs

    return compat.forward_replaced(model, patched_forward)
