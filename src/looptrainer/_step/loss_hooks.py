"""Put a subclass's `loss_and_metrics` and `extra_losses` in the place of `compute_loss`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._step.label_weights import weighted

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


HOOKS = ("loss_and_metrics", "extra_losses")
LossFunction = Callable[[torch.nn.Module, Any], Any]


@dataclass(frozen=True)
class BatchWeight:
    """What a mean over one micro-batch is multiplied by.

    Attributes:
        in_loss: From the label count that `compute_loss` got, the factor for a mean in its result.
        in_window: The batch's weight in its window, which is also the weight of its metrics.
        trains: Whether gradients are being computed.
        factor: What the loop multiplies the batch's loss by afterwards, and so its metrics' weight too.
    """

    in_loss: Callable[[Any], Any]
    in_window: Callable[[], Any]
    trains: bool
    factor: float = 1


class LossHooks:
    """Stands outside every `compute_loss`, since a subclass's may never call `super()`.

    Attributes:
        loss_fn: A session's loss for one call, in place of `loss_and_metrics`.
        backward_calls: How often `LoopTrainer.backward` has been called.
    """

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainer = trainer
        self._inside = False
        self._count: Any = None
        self._calls = self.backward_calls = 0
        self.loss_fn: LossFunction | None = None

    @property
    def names(self) -> list[str]:
        """The hooks that are in use now. One may be assigned to the trainer at any time."""
        overridden = self._trainer._loop_overrides(*HOOKS)
        return overridden if self.loss_fn is None else list(dict.fromkeys(["loss_and_metrics", *overridden]))

    def in_step(self, weight: BatchWeight) -> AbstractContextManager[None]:
        """Around a micro-batch of training."""
        if self.names:
            return self._required(weight)
        return self.applied(weight) if self._trainer._loop_overrides("compute_loss") else nullcontext()

    @contextmanager
    def _required(self, weight: BatchWeight) -> Iterator[None]:
        calls = self._calls
        with self.applied(weight):
            yield
        if self._calls == calls:
            raise RuntimeError(
                f"training_step never called compute_loss, so {' and '.join(self.names)} would be skipped. "
                "Call super().training_step or self.compute_loss in it."
            )

    @contextmanager
    def applied(self, weight: BatchWeight) -> Iterator[None]:
        plain = self._trainer.compute_loss

        def unless_backpropagated(*args: Any, **kwargs: Any) -> Any:
            """With no hook, a subclass's own arguments and results pass through as they are."""
            backwards, loss = self.backward_calls, plain(*args, **kwargs)
            if self.backward_calls == backwards or not torch.is_tensor(loss) or loss.requires_grad:
                return loss
            stand_in = self._term("compute_loss", loss, weight, backpropagated=True)
            return weighted(stand_in, weight.in_loss(kwargs.get("num_items_in_batch")))

        def with_hooks(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            # By keyword, as Trainer passes them.
            kwargs.update(zip(("return_outputs", "num_items_in_batch"), args, strict=False))
            if self._inside:
                return self._inner_loss(partial(plain, model, inputs), weight, kwargs)
            self._inside, self._calls, self._count = True, self._calls + 1, kwargs.get("num_items_in_batch")
            try:
                loss, outputs = self._total(plain, weight, model, inputs, kwargs)
            finally:
                self._inside = False
            return (loss, outputs) if kwargs.get("return_outputs") else loss

        with compat.compute_loss_replaced(self._trainer, with_hooks if self.names else unless_backpropagated):
            yield

    def _inner_loss(self, plain: Callable[..., Any], weight: BatchWeight, kwargs: dict[str, Any]) -> Any:
        """`compute_loss` for a hook, which expects a mean. GRPO's, for one, is its share of the window in any case."""
        if not compat.declared_scaling(self._trainer) or kwargs.get("num_items_in_batch") is not None:
            return plain(**kwargs)
        result, share = plain(**{**kwargs, **compat.count_keyword(self._count)}), weight.in_loss(self._count)
        inverse = torch.where(share > 0, 1 / share, 0.0) if torch.is_tensor(share) else 1 / share
        if kwargs.get("return_outputs"):
            return weighted(result[0], inverse), *result[1:]
        return weighted(result, inverse)

    def _total(
        self, plain: Any, weight: BatchWeight, model: Any, inputs: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        extra, count = "extra_losses" in self.names, kwargs.get("num_items_in_batch")
        wants_outputs = extra or kwargs.get("return_outputs", False)
        original, backwards = copy.copy(inputs), self.backward_calls  # The loss may pop the labels.
        if "loss_and_metrics" in self.names:
            mean, outputs = self._whole_loss(weight, model, inputs, wants_outputs)
            loss = weighted(mean, weight.in_loss(count))
        else:
            loss, outputs = self._with_outputs(
                partial(plain, model, inputs, **{**kwargs, "return_outputs": True}), model, extra and weight.trains
            )
            if self.backward_calls > backwards and not loss.requires_grad:
                loss = weighted(self._term("compute_loss", loss, weight, True), weight.in_loss(count))
        if extra:
            for term in self._extra_terms(weight, original, outputs):
                loss = loss + weighted(term, weight.in_loss(count))
        return loss, {} if outputs is None else outputs

    def _with_outputs(self, compute_loss: Callable[[], Any], model: Any, for_gradients: bool) -> tuple[Any, Any]:
        """The loss and the model's outputs. Outputs of a pass without gradients are computed again with them."""
        redo = for_gradients and compat.may_detach_outputs(self._trainer)
        calls: list[tuple[Any, Any, Any]] = []

        def keep_if_detached(inputs: Any, outputs: Any) -> None:
            if not torch.is_grad_enabled():
                calls.append((inputs[0], inputs[1], outputs))

        try:
            with compat.outputs_observed(model, keep_if_detached) if redo else nullcontext():
                loss, outputs = compute_loss()
        except ValueError as error:
            if "extra_losses" not in self.names or not compat.refuses_outputs(error):
                raise
            raise RuntimeError(
                f"extra_losses() needs the model's outputs, which {type(self._trainer).__name__} doesn't return. "
                "Override loss_and_metrics() instead, and add your term to the loss that super() gives."
            ) from error
        return loss, next((model(*args, **kwargs) for args, kwargs, given in calls if given is outputs), outputs)

    def _whole_loss(
        self, weight: BatchWeight, model: Any, inputs: Any, wants_outputs: bool
    ) -> tuple[torch.Tensor, Any]:
        first: list[Any] = []

        def keep_first(_: Any, outputs: Any) -> None:
            if not first and (torch.is_grad_enabled() or not weight.trains):
                first.append({"logits": outputs} if torch.is_tensor(outputs) else outputs)

        backwards = self.backward_calls
        with compat.outputs_observed(model, keep_first) if wants_outputs else nullcontext():
            result = (self.loss_fn or self._trainer.loss_and_metrics)(model, inputs)
        if self.loss_fn is not None and not isinstance(result, tuple):
            result = result, {}
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(f"loss_and_metrics() must return (loss, dict of metrics), not {result!r:.80}.")
        for name, value in result[1].items():
            self._trainer.record_metric(name, value, weight.in_window() * weight.factor)
        return self._term("loss_and_metrics", result[0], weight, self.backward_calls > backwards), next(
            iter(first), None
        )

    def _extra_terms(self, weight: BatchWeight, inputs: Any, outputs: Any) -> Iterator[torch.Tensor]:
        if outputs is None and "loss_and_metrics" in self.names:
            raise RuntimeError(
                "extra_losses() needs outputs, but loss_and_metrics() never called the model it was given."
            )
        backwards = self.backward_calls
        terms = self._trainer.extra_losses(inputs, outputs)
        if not isinstance(terms, Mapping):
            raise TypeError(f"extra_losses() must return a dict of named losses, not {terms!r:.80}.")
        for name, value in terms.items():
            term = self._term(f"extra_losses()[{name!r}]", value, weight, self.backward_calls > backwards)
            self._trainer.record_metric(name, term, weight.in_window() * weight.factor)
            yield term

    def _term(self, source: str, value: Any, weight: BatchWeight, backpropagated: bool) -> torch.Tensor:
        if not isinstance(value, (torch.Tensor, int, float)):
            raise TypeError(f"The loss from {source} must be a tensor, not {value!r:.60}.")
        term = torch.as_tensor(value, device=None if torch.is_tensor(value) else self._trainer.args.device)
        if term.numel() not in (1, self._trainer.args.n_gpu) or not term.numel():  # DataParallel gives one per GPU
            raise TypeError(f"The loss from {source} must be the batch's mean, but it has shape {tuple(term.shape)}.")
        term = (term if term.is_floating_point() else term.float()).mean()
        if term.requires_grad or not weight.trains:
            return term
        if not backpropagated:
            raise RuntimeError(
                f"The loss from {source} carries no gradient, so it would be logged but train nothing. Compute it "
                "from outputs that have gradients, without .item(), .detach() or no_grad; or pass it to "
                "self.backward() first. To log a value only, use record_metric()."
            )
        return term.requires_grad_().clone()  # Trainer's training_step will call backward on it, to no effect
