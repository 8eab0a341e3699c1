"""fp16's loss scale: remove it from every gradient exactly once, whichever optimizers and overrides a step has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from looptrainer import compat
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.optimizers import parameters_of, scales_loss

if TYPE_CHECKING:
    from looptrainer.run import Run, Window
    from looptrainer.trainer import LoopTrainer

Phase = TypeVar("Phase", bound=Callable[..., torch.Tensor])


def with_loss_scale(compute_gradients: Phase) -> Phase:
    """Under fp16, a pass that is made from `clip_gradients` or `optimizer_step` leaves true gradients."""

    @functools.wraps(compute_gradients)
    def unscaling(self: LoopTrainer, run: Run, window: Window) -> torch.Tensor:
        scale, one_pass = self._loop_parts.loss_scale, functools.partial(compute_gradients, self, run, window)
        return scale.late_pass(one_pass) if scale.is_removed else one_pass()

    return cast("Phase", unscaling)


class LossScale:
    """Drives accelerate's gradient scaler. It does nothing in a run without one.

    The scaler unscales one optimizer's gradients at a time, and accelerate updates it after each optimizer's step.
    That leaves other gradients scaled, or unscales them twice. So during a step the scaler's methods are those of
    this class, which keeps count by parameter. An override may call any of them as often as it likes.

    Attributes:
        is_removed: The step is past `compute_gradients`, so that all gradients are true ones.
    """

    def __init__(self, trainer: LoopTrainer, parameters: Callable[[], Sequence[torch.Tensor]]) -> None:
        self._trainer, self._trained, self._ranks = trainer, parameters, Collectives(trainer.accelerator)
        self._scope = ExitStack()
        self._scaler: Any = None  # It is set during a step, and `_original` then has the methods that it came with.
        self._original = SimpleNamespace()
        self._unscaled: dict[int, torch.Tensor] = {}
        self._groups: list[SimpleNamespace] = []
        self._has_scaled = self.is_removed = False

    def begin_step(self, has_scaled: bool = False) -> None:
        """A session's gradients are from before the step, and so it says that it `has_scaled` them."""
        self.end_step()
        if scales_loss(self._trainer):
            self._scaler, self._has_scaled = self._trainer.accelerator.scaler, has_scaled
            methods: dict[str, Any] = {
                "scale": self._scale,
                "get_scale": lambda: 1.0 if self.is_removed else self._original.get_scale(),
                "unscale_": lambda optimizer: self._unscale(parameters_of(optimizer)),
                "step": self._step,
                "update": lambda new_scale=None: None if new_scale is None else self._original.update(new_scale),
            }
            self._original = SimpleNamespace(**{name: getattr(self._scaler, name) for name in methods})
            self._scope.enter_context(compat.scaler_replaced(self._scaler, methods))

    def end_step(self) -> None:
        """Let the scaler grow or shrink its scale. This also tidies up after an error."""
        if self._scaler is not None:
            self._scope.close()
            if compat.scaler_findings(self._scaler):
                self._scaler.update()
            self._scaler, self._unscaled, self._groups, self.is_removed = None, {}, [], False

    def removed(self) -> AbstractContextManager[None]:
        """Around the second half of a step."""
        return nullcontext() if self._scaler is None else self._removed()

    @contextmanager
    def _removed(self) -> Iterator[None]:
        try:
            self._unscale(self._parameters())
            self.is_removed = True
            yield
        finally:
            self.end_step()

    def overflow(self) -> torch.Tensor | None:
        """Above zero if a scaled gradient of this step was not finite, or `None` if none was scaled."""
        findings = [] if self._scaler is None else compat.scaler_findings(self._scaler)
        return torch.stack([each.to(self._trainer.args.device) for each in findings]).sum() if findings else None

    def is_exhausted(self) -> bool:
        """Whether the scale is too low to be what makes a gradient overflow."""
        return bool(self._original.get_scale() <= 1)

    def late_pass(self, one_pass: Callable[[], torch.Tensor]) -> torch.Tensor:
        """It is too late to skip the update, so a pass that overflows is made again without the scale."""
        parameters = self._parameters()
        earlier = [parameter.grad for parameter in parameters]
        for is_scaled in (True, False):
            for parameter in parameters:
                parameter.grad = None
            self.is_removed = not is_scaled
            loss = one_pass()
            overflowed = self._ranks.any(any(self._unscale(parameters)))
            self.is_removed = True
            if not overflowed:
                break
        for parameter, gradient in zip(parameters, earlier, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        return loss

    def _parameters(self) -> list[torch.Tensor]:
        """Those of the model, and of every optimizer that the trainer or accelerate holds."""
        trainer = self._trainer
        held = [each for each in vars(trainer).values() if isinstance(each, torch.optim.Optimizer)]
        optimized = [each for optimizer in (*held, *compat.optimizers(trainer)) for each in parameters_of(optimizer)]
        # The scaler refuses gradients in half precision, which is only right for those that an optimizer applies.
        others = [each for each in self._trained() if each.dtype != torch.float16]
        return list({id(each): each for each in (*optimized, *others)}.values())

    def _scale(self, loss: Any) -> Any:
        if self.is_removed:
            return loss
        for parameter in self._unscaled.values():  # An override has unscaled these, and now adds to them.
            if parameter.grad is not None:
                parameter.grad = self._original.scale(parameter.grad)
        self._has_scaled, self._unscaled = True, {}
        return self._original.scale(loss)

    def _unscale(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the scaler's flags for an overflow. Gradients that no backward pass has made, as MeZO's, are true."""
        scaled = {id(each): each for each in parameters if id(each) not in self._unscaled}
        self._unscaled |= scaled
        if not (self._has_scaled and scaled):
            return []
        # The scaler knows an optimizer by its id, so each stand-in is kept until the step ends.
        self._groups.append(SimpleNamespace(param_groups=[{"params": list(scaled.values())}]))
        self._original.unscale_(self._groups[-1])
        return compat.scaler_findings(self._scaler, self._groups[-1])

    def _step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        overflowed = any(self._unscale(parameters_of(optimizer)))
        if overflowed or (not self.is_removed and self.overflow()):
            return None
        return optimizer.step(*args, **kwargs)
