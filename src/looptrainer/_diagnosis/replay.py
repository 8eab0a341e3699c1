"""Run a window's loss again, one micro-batch at a time, and leave the run exactly as it was.

Only the loss is replayed. A phase of the user's may move the weights, and could not be undone to the bit.
"""

from __future__ import annotations

import copy
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._diagnosis.recording import Event, recorded
from looptrainer._loss.hooks import HookContext
from looptrainer._loss.side_effects import side_effects_undone
from looptrainer._unpad.architectures import updates_in_backward
from looptrainer._utils.batches import count_labels, count_rows
from looptrainer._utils.models import uncompiled
from looptrainer._utils.rng import RNGState

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


@dataclass
class Replayed:
    """One micro-batch. `norms` are those of its gradients, by their parameters' names."""

    batch: Any
    loss: float
    events: list[Event]
    norms: dict[str, float]


def why_not_replayed(trainer: LoopTrainer) -> str | None:
    if compat.splits_layers(trainer):
        return "a window can't be replayed under DeepSpeed, or under tensor or context parallelism"
    return "the window's answers would be generated again" if compat.needs_whole_groups(trainer) else None


@contextmanager
def _gradients_set_aside(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """They wait in main memory, so that the replay's take their place on the device."""
    kept = []
    try:
        for parameter in parameters:
            kept.append(None if parameter.grad is None else parameter.grad.cpu())
            parameter.grad = None
        yield
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold a failed pass's tensors, and memory may be short.
        raise
    finally:
        for parameter in parameters[: len(kept)]:
            parameter.grad = None
        for parameter, gradient in zip(parameters, kept, strict=False):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)


def _outside_model(trainer: LoopTrainer) -> list[torch.Tensor]:
    """What else the loss may give a gradient."""
    found = list(trainer._loop_parts.external_parameters.trained)
    for value in vars(trainer).values():
        found += (
            value.parameters()
            if isinstance(value, torch.nn.Module)
            else [value] * isinstance(value, torch.nn.Parameter)
        )
    return found


def replay(trainer: LoopTrainer, batches: Sequence[Any], rng: RNGState | None) -> list[Replayed]:
    """Every process must call it. `rng` is from before the window's first pass."""
    loop, model = trainer._loop_parts, uncompiled(trainer.model)
    # FSDP's backward pass would change its shards' gradients, and a parameter's hook may make an update.
    has_backward = not (trainer.is_fsdp_enabled or updates_in_backward(model))
    named = dict(model.named_parameters()) if has_backward else {}
    trained = list({id(each): each for each in (*named.values(), *_outside_model(trainer))}.values()) if named else []

    def backward(loss: torch.Tensor, *args: Any, retain_graph: bool = False, **kwargs: Any) -> torch.Tensor:
        loop.loss_hooks.backward_calls += 1
        if loss.requires_grad:
            loss.backward(retain_graph=retain_graph)  # type: ignore[no-untyped-call,unused-ignore]
        return loss.detach()

    def run(batch: Any) -> Replayed:
        with recorded(model, count_rows(batch)) as events:
            inputs = compat.prepare_inputs_anew(trainer, copy.copy(batch))
            with trainer.compute_loss_context_manager():
                called = compat.model_for_probe(trainer, loop.run.model)
                loss = trainer.compute_loss(called, inputs, **compat.count_keyword(None)).mean()
            loss = backward(loss)
        gradients = {name: each.grad for name, each in named.items() if each.grad is not None}
        norms = {
            name: float((x.coalesce().values() if x.is_sparse else x).float().norm()) for name, x in gradients.items()
        }
        for parameter in trained:
            parameter.grad = None
        # Without labels it adds nothing to a window, but its own mean is NaN. It has still had to run, as under FSDP
        # the other processes' passes wait for this one's.
        has_labels = count_labels(batch, compat.drops_first_label(trainer))
        return Replayed(batch, float(loss), events, norms) if has_labels else Replayed(batch, 0.0, [], {})

    with ExitStack() as stack:
        stack.enter_context(side_effects_undone(trainer, loop.loss_hooks.loss_fn))
        stack.enter_context(_gradients_set_aside(trained))
        stack.enter_context(compat.as_probe(trainer, trainer.args.per_device_train_batch_size))
        stack.enter_context(compat.own_backward_replaced(trainer, backward))
        stack.enter_context(compat.backward_replaced(trainer.accelerator, backward))
        stack.enter_context(loop.loss_hooks.applied(HookContext(has_backward, record=lambda *_: None)))
        stack.enter_context(torch.set_grad_enabled(has_backward))
        stack.callback(torch.clear_autocast_cache)
        stack.callback(compat.reshard, model)
        if rng is not None:
            rng.restore()
        return list(map(run, batches))
