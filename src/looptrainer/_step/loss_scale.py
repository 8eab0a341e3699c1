"""fp16's loss scale: remove it from every gradient exactly once, whichever optimizers and overrides a step has."""

from __future__ import annotations

import functools
from collections import defaultdict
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

T = TypeVar("T")
Phase = TypeVar("Phase", bound=Callable[..., torch.Tensor])
_MOST_OPTIMIZERS = 64


def with_loss_scale(compute_gradients: Phase) -> Phase:
    """Under fp16, this phase's backward passes are scaled, and the gradients that it leaves are true ones."""

    @functools.wraps(compute_gradients)
    def unscaling(self: LoopTrainer, run: Run, window: Window) -> torch.Tensor:
        scale, one_pass = self._loop_parts.loss_scale, functools.partial(compute_gradients, self, run, window)
        return scale.late_pass(one_pass) if scale.is_updating else scale.unscaled_after(one_pass)

    return cast("Phase", unscaling)


class LossScale:
    """Drives accelerate's gradient scaler, so that `.grad` is the true gradient whenever a phase of the user's runs.

    The scaler unscales one optimizer's gradients at a time, and accelerate updates it after each optimizer's step.
    That leaves other gradients scaled, or unscales them twice. So during a step the scaler's methods are those of
    this class, which keeps count by parameter. An override may call any of them as often as it likes.

    In a run without a scaler, this does nothing.

    Attributes:
        is_updating: The step is in its second half, where it is too late to skip the update for a new overflow.
    """

    def __init__(self, trainer: LoopTrainer, parameters: Callable[[], Sequence[torch.Tensor]]) -> None:
        self._trainer, self._trained, self._ranks = trainer, parameters, Collectives(trainer.accelerator)
        self._scope = ExitStack()
        self._scaler: Any = None  # It is set during a step, and `_original` then has the methods that it came with.
        self._original = SimpleNamespace()
        self._unscaled: dict[int, torch.Tensor] = {}  # The parameters whose gradients are true ones.
        self._groups: list[SimpleNamespace] = []
        self._has_scaled = self._in_pass = self._scales_late_pass = self._overflowed_on_host = self.is_updating = False

    def begin_step(self, has_scaled: bool = False) -> None:
        """A session's gradients are from before the step, and so it says that it `has_scaled` them."""
        self.end_step()
        if not scales_loss(self._trainer):
            return
        accelerator = self._trainer.accelerator
        self._scaler, self._has_scaled = accelerator.scaler, has_scaled
        self._unscaled = {} if has_scaled else {id(each): each for each in self._parameters()}
        methods: dict[str, Any] = {
            "scale": self._scale,
            "get_scale": lambda: 1.0 if self._unscaled else self._original.get_scale(),
            "state_dict": lambda: self._original.state_dict() | {"scale": self._original.get_scale()},
            "unscale_": lambda optimizer: self._unscale([*self._parameters(), *parameters_of(optimizer)]),
            "step": self._step,
            "update": lambda new_scale=None: None if new_scale is None else self._original.update(new_scale),
        }
        self._original = SimpleNamespace(**{name: getattr(self._scaler, name) for name in methods})
        self._scope.enter_context(compat.scaler_replaced(self._scaler, methods))
        backward = functools.partial(self.unscaled_after, accelerator.backward)
        self._scope.enter_context(compat.backward_replaced(accelerator, backward))
        for optimizer in self._held_optimizers():
            if hasattr(optimizer, "_optimizer_step_pre_hooks") and optimizer is not self._trainer.optimizer:
                self._scope.callback(optimizer.register_step_pre_hook(self._drop_overflow).remove)

    def end_step(self) -> None:
        """Let the scaler grow or shrink its scale. This also tidies up after an error."""
        if self._scaler is not None:
            self._scope.close()
            if compat.scaler_findings(self._scaler):
                self._scaler.update()
            self._scaler, self._unscaled, self._groups = None, {}, []
            self._scales_late_pass = self._overflowed_on_host = self.is_updating = False

    def unscaled_after(self, work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call what may make backward passes. Inside the outermost such call, the gradients stay scaled."""
        if self._scaler is None or self._in_pass:
            return work(*args, **kwargs)
        self._in_pass = True
        try:
            result = work(*args, **kwargs)
        finally:
            self._in_pass = False
        self._unscale(self._parameters())
        return result

    def updating(self) -> AbstractContextManager[None]:
        """Around the second half of a step."""
        return nullcontext() if self._scaler is None else self._updating()

    @contextmanager
    def _updating(self) -> Iterator[None]:
        try:
            self._unscale(self._parameters())
            self.is_updating = True
            yield
        finally:
            self.end_step()
        if self._trainer._loop_overrides("run_epoch", "run_step"):  # It may go on to train something else.
            self.begin_step()

    def overflow(self) -> torch.Tensor | None:
        """Above zero if a scaled gradient of this step was not finite, or `None` if none was scaled."""
        findings = [] if self._scaler is None else compat.scaler_findings(self._scaler)
        if not findings:
            return None
        return torch.stack([each.to(self._trainer.args.device) for each in findings]).sum() + self._overflowed_on_host

    def lower(self) -> None:
        """Have the scale lowered when the step ends. An overflow on any process must do that on all."""
        for finding in compat.scaler_findings(self._scaler)[:1]:
            finding.fill_(1)

    def is_exhausted(self) -> bool:
        """Whether the scale is too low to be what makes a gradient overflow."""
        return bool(self._original.get_scale() <= 1)

    def late_pass(self, one_pass: Callable[[], torch.Tensor]) -> torch.Tensor:
        """It is too late to skip the update, so a pass that overflows is made again without the scale."""
        parameters = self._parameters()
        earlier = [parameter.grad for parameter in parameters]
        for is_scaled in (True, False):
            self._scales_late_pass = is_scaled
            for parameter in parameters:
                parameter.grad = None
            findings = len(compat.scaler_findings(self._scaler))
            loss = self.unscaled_after(one_pass)
            if not self._ranks.any(any(compat.scaler_findings(self._scaler)[findings:])):
                break
            self.lower()
        self._scales_late_pass = False
        for parameter, gradient in zip(parameters, earlier, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        return loss

    def _held_optimizers(self) -> list[Any]:
        """The trainer's attributes, and those in a small list or dict of its."""
        found: list[Any] = []
        for value in vars(self._trainer).values():
            is_small = isinstance(value, (dict, list, tuple)) and len(value) <= _MOST_OPTIMIZERS
            found += (value.values() if isinstance(value, dict) else value) if is_small else [value]
        found += self._trainer._loop_state.registry.objects.values()
        return list({id(each): each for each in found if isinstance(each, torch.optim.Optimizer)}.values())

    def _parameters(self) -> list[torch.Tensor]:
        """Those of the model, and of every optimizer that the trainer or accelerate holds."""
        optimizers = *self._held_optimizers(), *compat.optimizers(self._trainer)
        optimized = [each for optimizer in optimizers for each in parameters_of(optimizer)]
        # The scaler refuses gradients in half precision, which is only right for those that an optimizer applies.
        others = [each for each in self._trained() if each.dtype != torch.float16]
        return list({id(each): each for each in (*optimized, *others)}.values())

    def _scale(self, loss: Any) -> Any:
        if self.is_updating and not self._scales_late_pass:
            return loss
        if gradients := [each.grad for each in self._unscaled.values() if each.grad is not None]:
            scale = self._original.get_scale()  # They are about to be added to.
            for gradient in gradients:
                gradient.detach().mul_(scale)
        self._has_scaled, self._unscaled = True, {}
        return self._original.scale(loss)

    def _unscale(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the scaler's flags for an overflow. Gradients that no backward pass has made, as MeZO's, are true."""
        scaled = {id(each): each for each in parameters if id(each) not in self._unscaled}
        self._unscaled |= scaled
        if not (self._has_scaled and scaled):
            return []
        # The scaler's kernel can't take sharded and plain tensors together.
        kinds: dict[Any, list[torch.Tensor]] = defaultdict(list)
        for parameter in scaled.values():
            if self._is_on_host(parameter):
                self._unscale_on_host(parameter.grad)
            else:
                kinds[getattr(parameter, "device_mesh", None)].append(parameter)
        # It knows an optimizer by its id, so each stand-in is kept until the step ends.
        groups = [SimpleNamespace(param_groups=[{"params": each}]) for each in kinds.values()]
        self._groups += groups
        for group in groups:
            self._original.unscale_(group)
        return [finding for group in groups for finding in compat.scaler_findings(self._scaler, group)]

    def _is_on_host(self, parameter: torch.Tensor) -> bool:
        """The scaler would read its scale for such a gradient before that has arrived. FSDP's scaler waits for it."""
        trainer = self._trainer
        return parameter.device.type == "cpu" != trainer.args.device.type and not trainer.is_fsdp_enabled

    def _unscale_on_host(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._overflowed_on_host |= not gradient.div_(self._original.get_scale()).sum().isfinite()

    def _step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        overflowed = any(self._unscale(parameters_of(optimizer)))
        if overflowed or (not self.is_updating and self.overflow()):
            return None
        return optimizer.step(*args, **kwargs)

    def _drop_overflow(self, optimizer: Any, *_: Any) -> None:
        """Before an optimizer is stepped without the scaler, outside of `optimizer_step`."""
        if not self.is_updating and self.overflow():
            optimizer.zero_grad(set_to_none=True)
