"""Put a subclass's `loss_and_metrics` and `extra_losses` in the place of `compute_loss`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from looptrainer import compat
from looptrainer._modules import watching
from looptrainer._shadow import shadow
from looptrainer._subclasses import LOSS_HOOKS

HOOKS = tuple(LOSS_HOOKS)


@dataclass(frozen=True)
class Setting:
    """What a per-batch mean is worth where it is being computed.

    Attributes:
        scale: From the label count that `compute_loss` got, the factor for a mean in its result.
        weight: The weight of the batch's metrics.
        trains: Whether gradients are being computed.
        factor: What the loop multiplies the batch's loss by afterwards, and so its metrics' weight too.
    """

    scale: Callable[[Any], Any]
    weight: Callable[[], Any]
    trains: bool
    factor: float = 1


def weighted(mean: torch.Tensor, weight: Any) -> torch.Tensor:
    if not torch.is_tensor(weight):
        return mean if weight == 1 else mean * weight
    weight = weight.to(mean.device)
    return torch.where(weight > 0, mean * weight, 0.0)  # the mean of no labels is NaN


class Objective:
    """Stands outside every `compute_loss`, since a subclass's may never call `super()`.

    Attributes:
        hooks: Which of `HOOKS` the trainer overrides.
        calls: How often it has been asked for a loss.
        backwards: How often `LoopTrainer.backward` has been called.
    """

    def __init__(self, trainer: Any, hooks: list[str]) -> None:
        self._trainer, self.hooks = trainer, hooks
        self._inside = False
        self._count: Any = None
        self.calls = self.backwards = 0

    @contextmanager
    def applied(self, setting: Setting) -> Iterator[None]:
        plain = self._trainer.compute_loss

        def unless_backpropagated(*args: Any, **kwargs: Any) -> Any:
            """With no hook, a subclass's own arguments and results pass through as they are."""
            backwards, loss = self.backwards, plain(*args, **kwargs)
            if self.backwards == backwards or not torch.is_tensor(loss) or loss.requires_grad:
                return loss
            stand_in = self._term("compute_loss", loss, setting, backpropagated=True)
            return weighted(stand_in, setting.scale(kwargs.get("num_items_in_batch")))

        def with_hooks(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            # By keyword, as stock passes them.
            kwargs.update(zip(("return_outputs", "num_items_in_batch"), args, strict=False))
            if self._inside:
                return self._inner_loss(partial(plain, model, inputs), setting, kwargs)
            self._inside, self.calls, self._count = True, self.calls + 1, kwargs.get("num_items_in_batch")
            try:
                loss, outputs = self._total(plain, setting, model, inputs, kwargs)
            finally:
                self._inside = False
            return (loss, outputs) if kwargs.get("return_outputs") else loss

        with shadow(self._trainer, "compute_loss", with_hooks if self.hooks else unless_backpropagated):
            yield

    def _inner_loss(self, plain: Callable[..., Any], setting: Setting, kwargs: dict[str, Any]) -> Any:
        """`compute_loss` for a hook, which expects a mean. GRPO's, for one, is its share of the window in any case."""
        if not compat.declared_scaling(self._trainer) or kwargs.get("num_items_in_batch") is not None:
            return plain(**kwargs)
        result, weight = plain(**{**kwargs, **compat.count_keyword(self._count)}), setting.scale(self._count)
        inverse = torch.where(weight > 0, 1 / weight, 0.0) if torch.is_tensor(weight) else 1 / weight
        if kwargs.get("return_outputs"):
            return weighted(result[0], inverse), *result[1:]
        return weighted(result, inverse)

    def _total(self, plain: Any, setting: Setting, model: Any, inputs: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        extra, count = "extra_losses" in self.hooks, kwargs.get("num_items_in_batch")
        wants_outputs = extra or kwargs.get("return_outputs", False)
        original, backwards = copy.copy(inputs), self.backwards  # the loss may pop the labels
        if "loss_and_metrics" in self.hooks:
            mean, outputs = self._whole_loss(setting, model, inputs, wants_outputs)
            loss = weighted(mean, setting.scale(count))
        else:
            loss, outputs = self._with_outputs(
                partial(plain, model, inputs, **{**kwargs, "return_outputs": True}), model, extra and setting.trains
            )
            if self.backwards > backwards and not loss.requires_grad:
                loss = weighted(self._term("compute_loss", loss, setting, True), setting.scale(count))
        if extra:
            for term in self._extra_terms(setting, original, outputs):
                loss = loss + weighted(term, setting.scale(count))
        return loss, {} if outputs is None else outputs

    def _with_outputs(self, compute_loss: Callable[[], Any], model: Any, for_gradients: bool) -> tuple[Any, Any]:
        """The loss and the model's outputs. Outputs of a pass without gradients are computed again with them."""
        redo = for_gradients and compat.may_detach_outputs(self._trainer)
        calls: list[tuple[Any, Any, Any]] = []

        def keep_if_detached(inputs: Any, outputs: Any) -> None:
            if not torch.is_grad_enabled():
                calls.append((inputs[0], inputs[1], outputs))

        try:
            with watching(model, keep_if_detached) if redo else nullcontext():
                loss, outputs = compute_loss()
        except ValueError as error:
            if "extra_losses" not in self.hooks or not compat.refuses_outputs(error):
                raise
            raise RuntimeError(
                f"extra_losses() needs the model's outputs, which {type(self._trainer).__name__} doesn't return. "
                "Override loss_and_metrics() instead, and add your term to the loss that super() gives."
            ) from error
        return loss, next((model(*args, **kwargs) for args, kwargs, given in calls if given is outputs), outputs)

    def _whole_loss(self, setting: Setting, model: Any, inputs: Any, wants_outputs: bool) -> tuple[torch.Tensor, Any]:
        first: list[Any] = []

        def keep_first(_: Any, outputs: Any) -> None:
            if not first and (torch.is_grad_enabled() or not setting.trains):
                first.append({"logits": outputs} if torch.is_tensor(outputs) else outputs)

        backwards = self.backwards
        with watching(model, keep_first) if wants_outputs else nullcontext():
            result = self._trainer.loss_and_metrics(model, inputs)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(f"loss_and_metrics() must return (loss, dict of metrics), not {result!r:.80}.")
        for name, value in result[1].items():
            self._trainer.record_metric(name, value, setting.weight() * setting.factor)
        return self._term("loss_and_metrics", result[0], setting, self.backwards > backwards), next(iter(first), None)

    def _extra_terms(self, setting: Setting, inputs: Any, outputs: Any) -> Iterator[torch.Tensor]:
        if outputs is None and "loss_and_metrics" in self.hooks:
            raise RuntimeError(
                "extra_losses() needs outputs, but loss_and_metrics() never called the model it was given."
            )
        backwards = self.backwards
        terms = self._trainer.extra_losses(inputs, outputs)
        if not isinstance(terms, Mapping):
            raise TypeError(f"extra_losses() must return a dict of named losses, not {terms!r:.80}.")
        for name, value in terms.items():
            term = self._term(f"extra_losses()[{name!r}]", value, setting, self.backwards > backwards)
            self._trainer.record_metric(name, term, setting.weight() * setting.factor)
            yield term

    def _term(self, source: str, value: Any, setting: Setting, backpropagated: bool) -> torch.Tensor:
        if not isinstance(value, (torch.Tensor, int, float)):
            raise TypeError(f"The loss from {source} must be a tensor, not {value!r:.60}.")
        term = torch.as_tensor(value, device=None if torch.is_tensor(value) else self._trainer.args.device)
        if term.numel() not in (1, self._trainer.args.n_gpu) or not term.numel():  # DataParallel gives one per GPU
            raise TypeError(f"The loss from {source} must be the batch's mean, but it has shape {tuple(term.shape)}.")
        term = (term if term.is_floating_point() else term.float()).mean()
        if term.requires_grad or not setting.trains:
            return term
        if not backpropagated:
            raise RuntimeError(
                f"The loss from {source} carries no gradient, so it would be logged but train nothing. Compute it "
                "from outputs that have gradients, without .item(), .detach() or no_grad; or pass it to "
                "self.backward() first. To log a value only, use record_metric()."
            )
        return term.requires_grad_().clone()  # stock's training_step will call backward on it, to no effect
