"""Keep gradients that are not finite from the weights, and a run that learns nothing from passing as a success."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from looptrainer import compat
from looptrainer._step.bad_steps import BadSteps
from looptrainer._step.buffer_backup import BufferBackup
from looptrainer._step.external_parameters import ExternalParameters
from looptrainer._step.gradient_norms import gradient_is_finite, gradient_norms
from looptrainer._step.loss_scale import LossScale
from looptrainer._step.parameters import ParameterCache
from looptrainer._utils.callbacks import listens
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer.run import Step

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_MOST_IN_A_ROW = 10
_OTHER_PRECISION = " If the model's values are too large for fp16, use bf16 or fp32."


def _read(first: torch.Tensor, *others: Any) -> list[float]:
    """Each as a number, with one wait for the device."""
    if first.device.type == "cpu":
        return [float(each.detach() if torch.is_tensor(each) else each) for each in (first, *others)]
    tensors = [each.detach().to(first.device).reshape(()) for each in (first, *others) if torch.is_tensor(each)]
    numbers = iter(torch.stack(tensors).tolist())
    return [next(numbers) if torch.is_tensor(each) else float(each) for each in (first, *others)]


def _has_labels(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return not torch.is_tensor(labels) or bool(labels.ne(-100).any())


class _Findings(NamedTuple):
    """Of one step.

    Attributes:
        labels: It had any, or an earlier one has learnt something.
        scale_too_high: Its `overflow` is only fp16's way of finding its loss scale.
    """

    bad_update: bool
    bad_loss: bool
    labels: bool
    overflow: bool
    scale_too_high: bool
    loss_spikes: bool
    norm_spikes: bool


class NonFiniteCheck:
    """Decides whether an update may be made, with one wait for the device and one exchange between processes.

    Attributes:
        mode: As `LoopOptions.nonfinite`.
        skipped: The updates skipped in this run.
        loss_is_finite: Whether the last step's loss was, on every process.
        overflowed: Whether its gradient overflowed in fp16, on any process.
    """

    def __init__(
        self,
        trainer: LoopTrainer,
        parameters: ParameterCache,
        external: ExternalParameters,
        loss_scale: LossScale,
        log_once: OnceLogger,
        require_finite_weights: Callable[[], None],
        bad_steps: BadSteps,
    ) -> None:
        self._trainer, self._parameters, self._external, self._log_once = trainer, parameters, external, log_once
        self._require_finite_weights, self._backup = require_finite_weights, BufferBackup(())
        self._ranks, self._loss_scale, self._bad_steps = Collectives(trainer.accelerator), loss_scale, bad_steps
        self._measured: list[torch.Tensor] = []
        self._norms = self._total_norm = torch.zeros(0)
        self._norm_is_for_clipping = False
        self._steps = self._in_a_row = 0
        self._saw_labels = self._learned = self.overflowed = False
        self.mode, self.skipped, self.loss_is_finite = trainer.loop_options.nonfinite, 0, True

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "in_a_row": self._in_a_row, "learned": self._learned}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """`None` is for a checkpoint of Trainer's."""
        saved = state or {"skipped": 0, "in_a_row": 0, "learned": True}
        self.skipped, self._in_a_row, self._learned = saved["skipped"], saved["in_a_row"], saved["learned"]

    @property
    def _checks_gradients(self) -> bool:
        # DeepSpeed has updated during the backward pass.
        return self.mode != "stock" and not compat.engine_updates(self._trainer)

    def begin_passes(self, has_begun: bool = False) -> None:
        """Back the buffers up, and the generators too unless an earlier call of a session `has_begun` the window."""
        if self.mode != "stock":
            self._backup = BufferBackup(self._parameters.modules_with_buffers())
            if not has_begun:
                self._bad_steps.begin_step()

    def measure_gradients(self) -> None:
        """Take each gradient's norm, without a wait for the device."""
        external = self._external.trained
        parameters = (*self._parameters.current(), *external) if self._checks_gradients else ()
        self._measured = [parameter for parameter in parameters if parameter.grad is not None]
        self._norms, as_clipping_would = gradient_norms(self._measured, self._trainer.args.device)
        self._total_norm = torch.linalg.vector_norm(self._norms)
        self._norm_is_for_clipping = as_clipping_would and not external

    @property
    def norm(self) -> torch.Tensor | None:
        """That of the last step's gradient, unless this process has only a part of it."""
        return None if compat.splits_model(self._trainer) else self._total_norm

    def pop_measured_norm(self) -> tuple[list[torch.Tensor], torch.Tensor] | None:
        """The parameters and their gradients' norm, once, unless an override may have changed the gradients since."""
        usable, self._norm_is_for_clipping = self._norm_is_for_clipping, False
        fresh = usable and not self._trainer._loop_overrides("clip_gradients")
        return (self._measured, self._total_norm) if fresh else None

    def all_finite(self, step: Step) -> bool:
        """Just before the update. If not, it warns or raises, and puts the model's buffers back."""
        is_finite = self._all_finite(step)
        # The device has just been waited for, so all of its time until here was the gradient's.
        self._trainer._loop_state.time_shares.switch("optimizer")
        return is_finite

    def _all_finite(self, step: Step) -> bool:
        trainer, overflow = self._trainer, self._loss_scale.overflow()
        if self.mode == "stock":
            self._note_overflow(overflow is not None and self._ranks.any(bool(overflow)))
            return not self.overflowed
        own, culprit = self._own_findings(step, overflow)
        found = _Findings(*map(bool, self._ranks.sum_flags(own)))
        self._note_overflow(found.overflow)
        self.loss_is_finite, self._measured = not found.bad_loss, []
        self._steps += 1
        self._saw_labels |= found.labels
        self._learned |= found.labels and not found.bad_update and not compat.engine_overflowed(trainer)
        if not found.labels:
            self._log_once.warn("A window had no label: all were -100. Is the data cut off before its answers?")
        is_fault = found.bad_update and not found.scale_too_high
        if is_fault or (found.bad_loss and found.labels):
            self._backup.restore(everything=is_fault)
            self._require_finite_weights()  # If they are the cause, no later window can do better.
        if is_fault:
            self._skip_or_raise(step, culprit)
        elif found.bad_loss and found.labels:
            self._bad_steps.explain(step, "not finite")
        elif (found.loss_spikes or found.norm_spikes) and not found.bad_update:
            self._bad_steps.explain(step, "loss" if found.loss_spikes else "gradient norm")
        if found.bad_update:
            return False
        self._in_a_row = 0
        if found.bad_loss and found.labels and trainer.args.logging_nan_inf_filter:
            self._log_once.warn("A window's loss was not finite. Such updates are left out of the logged loss.")
        return True

    def _own_findings(self, step: Step, overflow: torch.Tensor | None) -> tuple[_Findings, str | None]:
        """Those of this process, and the name of its first parameter whose gradient is not finite."""
        norm, loss, overflows = _read(self._latest_norm(), step.loss, 0 if overflow is None else overflow)
        scale_too_high = bool(overflows) and not self._loss_scale.is_exhausted()
        culprit = None if math.isfinite(norm) or scale_too_high else self._first_not_finite()
        from_loss_alone = self._checks_gradients and not self._measured  # MeZO's update is made without a gradient.
        bad_loss, bad_gradient = not math.isfinite(loss), culprit is not None or compat.engine_skipped(self._trainer)
        bad_update = bad_gradient or bool(overflows) or (from_loss_alone and bad_loss)
        labels = self._learned or (not bad_loss and loss != 0) or any(map(_has_labels, step.window.batches))
        spikes = self._bad_steps.spikes(loss, norm)
        return _Findings(bad_update, bad_loss, labels, bool(overflows), scale_too_high, *spikes), culprit

    def _note_overflow(self, on_any_process: bool) -> None:
        self.overflowed = on_any_process
        if on_any_process:
            self._loss_scale.lower()

    def _latest_norm(self) -> torch.Tensor:
        """An override or a callback may have repaired or ruined the gradients since they were measured."""
        trainer, total = self._trainer, self._total_norm
        if trainer._loop_overrides("clip_gradients") or listens(trainer, "on_pre_optimizer_step"):
            total = total + gradient_norms(self._measured, trainer.args.device)[0].norm().to(total.device)
        return total

    def require_learning(self, run_ends: bool) -> None:
        """At the end of the run, or of a whole pass over the data."""
        if self._steps and not self._learned and (run_ends or not self._saw_labels):
            cause = "every gradient was NaN or infinite" if self._saw_labels else "no batch had a label: all were -100"
            fix = "the data and the loss" if self._saw_labels else "the collator and the maximum length"
            in_fp16 = self._saw_labels and (self.overflowed or compat.engine_overflowed(self._trainer))
            more = f" fp16 may also need some more steps to lower its loss scale.{_OTHER_PRECISION}" if in_fp16 else ""
            raise ValueError(f"Nothing was learnt in {self._steps} steps, as {cause}. Check {fix}.{more}")

    def _first_not_finite(self) -> str | None:
        """A norm can overflow while every value is finite, so this looks at the values."""
        bad = [not gradient_is_finite(parameter) for parameter in self._measured]
        if not any(bad):
            return None
        before_clipping = [now and not finite for now, finite in zip(bad, self._norms.isfinite().tolist(), strict=True)]
        culprit = self._measured[before_clipping.index(True) if any(before_clipping) else bad.index(True)]
        names = (name for name, parameter in self._trainer.model.named_parameters() if parameter is culprit)
        return next(names, f"a parameter of shape {tuple(culprit.shape)} outside the model")

    def _skip_or_raise(self, step: Step, culprit: str | None) -> None:
        name = next(filter(None, self._ranks.gather(culprit)), None)
        unnamed = "The gradient" if self.overflowed or compat.engine_updates(self._trainer) else "The loss"
        cause = unnamed if name is None else f"The gradient of {name}"
        cause += f" is not finite (NaN or inf) at step {self._trainer.state.global_step + 1}"
        cause += ", even without fp16's loss scale" if self.overflowed else ""
        self._in_a_row += 1
        if self.mode == "raise" or self._in_a_row >= _MOST_IN_A_ROW:
            streak = f", which makes {self._in_a_row} steps in a row" if self.mode == "skip" else ""
            place = self._bad_steps.explain(step, "not finite", is_fatal=True)
            raise RuntimeError(
                f"{cause}{streak}. {place} The weights are those of the last good update. "
                f"Check that step's data, or lower the learning rate.{_OTHER_PRECISION if self.overflowed else ''}"
            )
        self.skipped += 1
        self._log_once.warn(f"{cause}, so this update is skipped.")
        self._bad_steps.explain(step, "not finite")
