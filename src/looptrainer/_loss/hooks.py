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
from looptrainer._loss.declarations import EQUAL_MEAN
from looptrainer._loss.terms import Kind, Term
from looptrainer._loss.trace import declare_term, untraced

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


HOOKS = ("loss_and_metrics", "extra_losses")
LossFunction = Callable[[torch.nn.Module, Any], Any]


@dataclass(frozen=True)
class HookContext:
    """Where the hooks are running.

    Attributes:
        trains: Whether gradients are being computed.
        record: Logs a name and a value, and is told whether that is a term of the loss.
        inner: What the trainer's own `compute_loss` returns, if that is settled and must not be traced.
        length: The micro-batches in the window.
    """

    trains: bool
    record: Callable[[str, Any, bool], None]
    inner: Term | None = None
    length: int = 1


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

    def in_step(self, context: HookContext) -> AbstractContextManager[None]:
        """Around a micro-batch of training."""
        if self.names:
            return self._required(context)
        return self.applied(context) if self._trainer._loop_overrides("compute_loss") else nullcontext()

    @contextmanager
    def _required(self, context: HookContext) -> Iterator[None]:
        calls = self._calls
        with self.applied(context):
            yield
        if self._calls == calls:
            raise RuntimeError(
                f"training_step never called compute_loss, so {' and '.join(self.names)} would be skipped. "
                "Call super().training_step or self.compute_loss in it."
            )

    @contextmanager
    def applied(self, context: HookContext) -> Iterator[None]:
        plain = self._trainer.compute_loss

        def unless_backpropagated(*args: Any, **kwargs: Any) -> Any:
            """With no hook, a subclass's own arguments and results pass through as they are."""
            backwards, loss = self.backward_calls, plain(*args, **kwargs)
            if self.backward_calls == backwards or not torch.is_tensor(loss) or loss.requires_grad:
                return loss
            return self._term("compute_loss", loss, context, backpropagated=True)

        def with_hooks(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            # By keyword, as Trainer passes them.
            kwargs.update(zip(("return_outputs", "num_items_in_batch"), args, strict=False))
            if self._inside:
                return self._inner_loss(partial(plain, model, inputs), context, kwargs)
            self._inside, self._calls, self._count = True, self._calls + 1, kwargs.get("num_items_in_batch")
            try:
                loss, outputs = self._total(plain, context, model, inputs, kwargs)
            finally:
                self._inside = False
            return (loss, outputs) if kwargs.get("return_outputs") else loss

        with compat.compute_loss_replaced(self._trainer, with_hooks if self.names else unless_backpropagated):
            yield

    @contextmanager
    def called_anew(self) -> Iterator[None]:
        """For a probe, which may begin while a hook is running and must run that hook again."""
        before, self._inside = (self._inside, self._count, self._calls, self.backward_calls), False
        try:
            yield
        finally:
            self._inside, self._count, self._calls, self.backward_calls = before

    def _inner_loss(self, plain: Callable[..., Any], context: HookContext, kwargs: dict[str, Any]) -> Any:
        """`compute_loss` for a hook, which expects a mean. GRPO's, for one, is its share of the window in any case."""
        if context.inner is None:
            return plain(**kwargs)
        if context.inner.kind is not Kind.SCALED or kwargs.get("num_items_in_batch") is not None:
            return _as_declared(partial(plain, **kwargs), context.inner)
        return _as_declared(
            partial(plain, **{**kwargs, **compat.count_keyword(self._count)}), EQUAL_MEAN, context.length
        )

    def _total(
        self, plain: Any, context: HookContext, model: Any, inputs: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        extra = "extra_losses" in self.names
        wants_outputs = extra or kwargs.get("return_outputs", False)
        original, backwards = copy.copy(inputs), self.backward_calls  # The loss may pop the labels.
        if "loss_and_metrics" in self.names:
            loss, outputs = self._whole_loss(context, model, inputs, wants_outputs)
        else:
            compute_loss = partial(plain, model, inputs, **{**kwargs, "return_outputs": True})
            if context.inner is not None:
                compute_loss = partial(_as_declared, compute_loss, context.inner)
            loss, outputs = self._with_outputs(compute_loss, model, extra and context.trains)
            if self.backward_calls > backwards and not loss.requires_grad:
                loss = self._term("compute_loss", loss, context, True)
        if extra:
            loss = loss if loss.ndim == 0 else loss.mean()
            for term in self._extra_terms(context, original, outputs):
                loss = loss + term
        return loss, {} if outputs is None else outputs

    def _with_outputs(self, compute_loss: Callable[[], Any], model: Any, for_gradients: bool) -> tuple[Any, Any]:
        """The loss and the model's outputs. Outputs of a pass without gradients are computed again with them."""
        redo = for_gradients and torch.is_grad_enabled() and compat.may_detach_outputs(self._trainer)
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
        self, context: HookContext, model: Any, inputs: Any, wants_outputs: bool
    ) -> tuple[torch.Tensor, Any]:
        first: list[Any] = []
        trains = context.trains and torch.is_grad_enabled()  # A probe has no gradients.

        def keep_first(_: Any, outputs: Any) -> None:
            if not first and (torch.is_grad_enabled() or not trains):
                first.append({"logits": outputs} if torch.is_tensor(outputs) else outputs)

        backwards = self.backward_calls
        with compat.outputs_observed(model, keep_first) if wants_outputs else nullcontext():
            result = (self.loss_fn or self._trainer.loss_and_metrics)(model, inputs)
        if self.loss_fn is not None and not isinstance(result, tuple):
            result = result, {}
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(f"loss_and_metrics() must return (loss, dict of metrics), not {result!r:.80}.")
        for name, value in result[1].items():
            context.record(name, value, False)
        return self._term("loss_and_metrics", result[0], context, self.backward_calls > backwards), next(
            iter(first), None
        )

    def _extra_terms(self, context: HookContext, inputs: Any, outputs: Any) -> Iterator[torch.Tensor]:
        if outputs is None and "loss_and_metrics" in self.names:
            raise RuntimeError(
                "extra_losses() needs outputs, but loss_and_metrics() never called the model it was given."
            )
        backwards = self.backward_calls
        terms = self._trainer.extra_losses(inputs, outputs)
        if not isinstance(terms, Mapping):
            raise TypeError(f"extra_losses() must return a dict of named losses, not {terms!r:.80}.")
        for name, value in terms.items():
            term = self._term(f"extra_losses()[{name!r}]", value, context, self.backward_calls > backwards)
            context.record(name, term, True)
            yield term

    def _term(self, source: str, value: Any, context: HookContext, backpropagated: bool) -> torch.Tensor:
        if not isinstance(value, (torch.Tensor, int, float)):
            raise TypeError(f"The loss from {source} must be a tensor, not {value!r:.60}.")
        term = torch.as_tensor(value, device=None if torch.is_tensor(value) else self._trainer.args.device)
        if term.numel() not in (1, self._trainer.args.n_gpu) or not term.numel():  # DataParallel gives one per GPU
            raise TypeError(f"The loss from {source} must be the batch's mean, but it has shape {tuple(term.shape)}.")
        term = (term if term.is_floating_point() else term.float()).mean()
        if term.requires_grad or not context.trains or not torch.is_grad_enabled():
            return term
        if not backpropagated:
            raise RuntimeError(
                f"The loss from {source} carries no gradient, so it would be logged but train nothing. Compute it "
                "from outputs that have gradients, without .item(), .detach() or no_grad; or pass it to "
                "self.backward() first. To log a value only, use record_metric()."
            )
        return term.requires_grad_().clone()  # Trainer's training_step will call backward on it, to no effect


def _as_declared(compute_loss: Callable[[], Any], term: Term, factor: int = 1) -> Any:
    with untraced():
        result = compute_loss()
        loss = (result[0] if isinstance(result, tuple) else result) * factor
    declare_term(loss, term)
    return (loss, *result[1:]) if isinstance(result, tuple) else loss
