"""Keep gradients that are not finite from the weights, and a run that learns nothing from passing as a success."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from looptrainer import compat
from looptrainer._buffers import BufferBackup
from looptrainer._ledger import Ledger
from looptrainer._notices import Notices
from looptrainer._ranks import Ranks
from looptrainer.run import Window

_MOST_IN_A_ROW = 10

Measured = tuple[Sequence[torch.Tensor], torch.Tensor]  # parameters, and the norm of their gradients


def _has_labels(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return not torch.is_tensor(labels) or bool(labels.ne(-100).any())


class Guard:
    """Decides, with one wait for the device and one exchange between processes, whether an update may be made.

    Attributes:
        skipped: Updates skipped in this run.
    """

    def __init__(
        self, trainer: Any, ledger: Ledger, notices: Notices, own: Sequence[str], check_weights: Callable[[], None]
    ) -> None:
        self._check_weights, self._backup = check_weights, BufferBackup(())
        self._trainer, self._ledger, self._notices, self._own = trainer, ledger, notices, own
        self._ranks = Ranks(trainer.accelerator)
        self._mode = trainer.loop_options.nonfinite
        self._parameters: list[torch.Tensor] = []
        self._device = trainer.args.device
        self._norms = self._norm = torch.zeros(0)
        self._steps = self._in_a_row = self.skipped = 0
        self._labelled = self._learned = False

    def be_strict(self) -> None:
        """Raise at the first gradient that is not finite, whatever the options say."""
        self._mode = "raise"

    def state(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "in_a_row": self._in_a_row, "learned": self._learned}

    def load(self, state: Mapping[str, Any] | None) -> None:
        """`None` for a checkpoint that doesn't say."""
        saved = state or {"skipped": 0, "in_a_row": 0, "learned": True}
        self.skipped, self._in_a_row, self._learned = saved["skipped"], saved["in_a_row"], saved["learned"]

    @property
    def _checks_gradients(self) -> bool:
        # fp16's scaler skips inside the optimizer's step, and DeepSpeed has updated during the backward pass.
        scaler_skips = compat.scales_loss(self._trainer) and "optimizer_step" not in self._own
        return self._mode != "stock" and not scaler_skips and not self._trainer.is_deepspeed_enabled

    def back_up(self, modules: Sequence[torch.nn.Module]) -> None:
        """Before a window's first forward pass."""
        if self._mode != "stock":
            self._backup = BufferBackup(modules)

    def inspect(self, inside: Sequence[torch.Tensor], outside: Sequence[torch.Tensor]) -> Measured | None:
        """Before clipping, which spreads one parameter's NaN to all. Returns what clipping can use, if anything."""
        parameters = (*inside, *outside) if self._checks_gradients else ()
        self._parameters = [parameter for parameter in parameters if parameter.grad is not None]
        self._norms, as_clipping = compat.gradient_norms(self._parameters, self._device)
        self._norm = torch.linalg.vector_norm(self._norms)
        return (self._parameters, self._norm) if as_clipping and not outside else None

    def admits(self, window: Window) -> bool:
        """Just before the update, as an override or a callback may have mended or spoilt the gradients."""
        if self._mode == "stock":
            self._ledger.book(finite=True)
            return True
        trainer, total = self._trainer, self._norm
        if "clip_gradients" in self._own or compat.listens(trainer, "on_pre_optimizer_step"):
            total = total + compat.gradient_norms(self._parameters, self._device)[0].norm().to(total.device)
        # Only the first read waits for the device.
        norm, loss = total.item(), self._ledger.loss.item()
        bad = None if math.isfinite(norm) else self._first_bad()
        no_gradient = self._checks_gradients and not self._parameters  # the update may be made from the loss itself
        labelled = self._learned or (math.isfinite(loss) and loss != 0) or any(map(_has_labels, window.batches))
        engine = compat.engine_verdict(trainer)
        if engine == "applied":
            raise RuntimeError(
                f"The gradient is not finite (NaN or inf) at step {trainer.state.global_step + 1}, and DeepSpeed has "
                "applied it. Resume from the last checkpoint, with ZeRO and a DeepSpeed that skips such updates."
            )
        spoilt = bad is not None or engine is not None or (no_gradient and not math.isfinite(loss))
        any_spoilt, any_lost, any_labelled = map(bool, self._ranks.tally([spoilt, not math.isfinite(loss), labelled]))
        self._ledger.book(finite=not any_lost)
        self._steps += 1
        self._labelled |= any_labelled
        self._learned |= any_labelled and (not any_spoilt or compat.scales_loss(trainer))
        if not any_labelled:
            self._notices.warn("A window had no label: all were -100. Is the data cut off before its answers?")
        if any_spoilt or (any_lost and any_labelled):
            self._backup.restore(everything=any_spoilt and not compat.scales_loss(trainer))
            self._check_weights()  # If they are the cause, no later window can do better.
        if any_spoilt:
            self._refuse(bad)
        else:
            self._in_a_row = 0
            if any_lost and any_labelled and trainer.args.logging_nan_inf_filter:
                self._notices.warn("A window's loss was not finite. Such updates are left out of the logged loss.")
        self._parameters = []
        return not any_spoilt

    def require_learning(self, run_ends: bool) -> None:
        """At the end of the run, or of a whole pass over the data."""
        if self._steps and not self._learned and (run_ends or not self._labelled):
            cause = "every gradient was NaN or infinite" if self._labelled else "no batch had a label: all were -100"
            fix = "the data and the loss" if self._labelled else "the collator and the maximum length"
            raise ValueError(f"Nothing was learnt in {self._steps} steps, as {cause}. Check {fix}.")

    def _first_bad(self) -> str | None:
        """A norm can overflow while every value is finite, so this looks at the values."""
        bad = [not compat.gradient_is_finite(parameter) for parameter in self._parameters]
        if not any(bad):
            return None
        at_first = [now and not was for now, was in zip(bad, self._norms.isfinite().tolist(), strict=True)]
        culprit = self._parameters[at_first.index(True) if any(at_first) else bad.index(True)]
        names = (name for name, parameter in self._trainer.model.named_parameters() if parameter is culprit)
        return next(names, f"a parameter of shape {tuple(culprit.shape)} outside the model")

    def _refuse(self, bad: str | None) -> None:
        if compat.scales_loss(self._trainer):  # an overflow is the scaler's way of finding its scale
            return
        name = next(filter(None, self._ranks.collect(bad)), None)
        unnamed = "The gradient" if self._trainer.is_deepspeed_enabled else "The loss"
        cause = unnamed if name is None else f"The gradient of {name}"
        cause += f" is not finite (NaN or inf) at step {self._trainer.state.global_step + 1}"
        self._in_a_row += 1
        if self._mode == "raise" or self._in_a_row >= _MOST_IN_A_ROW:
            streak = f", which makes {self._in_a_row} steps in a row" * (self._mode == "skip")
            raise RuntimeError(
                f"{cause}{streak}. The weights are those of the last good update. "
                "Check that step's data, or lower the learning rate."
            )
        self.skipped += 1
        self._notices.warn(f"{cause}, so this update is skipped.")
