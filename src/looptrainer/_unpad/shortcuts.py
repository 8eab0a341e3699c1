"""Which shortcuts are exact for one trainer and its model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from looptrainer import compat
from looptrainer._unpad.architectures import (
    Task,
    adds_noise_by_length,
    attention_span,
    batch_dependence,
    carries_state,
    steady_length,
    task_of,
    updates_in_backward,
)
from looptrainer._unpad.head import labelled_loss, labelled_states
from looptrainer._unpad.layouts import Builder, Layout
from looptrainer._unpad.lora import fused
from looptrainer._unpad.rows import Inexact, Row
from looptrainer._unpad.trials import Side, Trials
from looptrainer._utils.models import core_model, uncompiled

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_SEE_THE_BATCH = ("training_step", "compute_loss", "loss_and_metrics", "extra_losses", "_prepare_inputs")
_SHORTEST_TRIAL = 3


def trainer_obstacle(trainer: LoopTrainer) -> str | None:
    """What in the trainer rules out every shortcut. Asked before the loop stands in for any of its methods."""
    if method := compat.foreign_method(trainer, *_SEE_THE_BATCH, "_prepare_input"):
        return f"{method} may depend on a micro-batch's rows or logits"
    if compat.has_loss_function(trainer) or trainer.label_smoother is not None:
        return "compute_loss_func and label smoothing need every logit"
    if compat.declared_scaling(trainer) is not None:
        return "the trainer scales its loss itself (loss_is_scaled_for_ga)"
    if compat.splits_model(trainer) or trainer.args.n_gpu > 1:
        return "of the ways to use several devices, only DDP is supported"
    if trainer.args.torch_compile or uncompiled(trainer.model) is not trainer.model:
        return "a compiled model would be compiled again for each new shape"
    return None


class Shortcuts:
    """Construction raises `Inexact` if there is none. Each layout is tried when a window first needs it.

    Attributes:
        head: For a causal LM.
        span: The longest example that may lie in a flat row.
        steady: The widest batch whose rows may be regrouped.
    """

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainer = trainer
        self.model = model = core_model(trainer)
        task = task_of(trainer)
        if task is None:
            raise Inexact(f"{type(model).__name__} is not a causal LM, masked LM or classifier whose loss is known")
        if updates_in_backward(model):
            raise Inexact("a hook on the parameters acts in each backward pass")
        if reason := batch_dependence(trainer):
            raise Inexact(reason)
        self.task: Task = task
        self.builder = Builder(model, task)
        self._trials = Trials(trainer, task, self.builder)
        self.head = self._trials.head() if task == "next token" else None
        self._lora_layers = self._trials.lora_layers()
        self._layouts: dict[tuple[bool, Side], Layout | str] = {}
        self.is_sft, self.fuses_head = compat.is_sft(trainer), compat.fuses_head(trainer)
        self.span, self.steady = attention_span(model), steady_length(model)

    @property
    def spares_logits(self) -> bool:
        return self.head is not None and (self.fuses_head or not self.is_sft)

    @contextmanager
    def sparing(self) -> Iterator[None]:
        """Context any pass, whatever its layout."""
        with self._sparing_logits(), fused(self._lora_layers):
            yield

    def _sparing_logits(self) -> AbstractContextManager[None]:
        if self.head is None or not self.spares_logits:
            return nullcontext()
        return labelled_states(self.model) if self.fuses_head else labelled_loss(self.model, self.head)

    def layout(self, flat: bool, rows: Sequence[Row]) -> Layout:
        """Raises `Inexact` if these rows can't be laid out so."""
        side: Side = "blind" if any(r.blind for r in rows) else "left" if any(r.start for r in rows) else "right"
        if (flat, side) not in self._layouts:
            try:
                self._layouts[flat, side] = self._try(flat, side)
            except Inexact as fault:
                self._layouts[flat, side] = str(fault)
        if isinstance(found := self._layouts[flat, side], str):
            raise Inexact(found)
        return found

    def _try(self, flat: bool, side: Side) -> Layout:
        if adds_noise_by_length(self._trainer):
            raise Inexact("NEFTune scales its noise by a batch's width")
        if flat and self.task != "next token":
            raise Inexact("the model is not a causal LM")
        if flat and not compat.replaces_attention():
            raise Inexact("that needs transformers 4.53 or later")
        if flat and self.span < _SHORTEST_TRIAL:
            raise Inexact("the model's sliding window is too short")
        if flat and side == "blind" and self.is_sft:
            raise Inexact("TRL would count the padding before a first label as a token")
        if side != "right" and carries_state(self.model):
            raise Inexact("padding on the left can seep into the model's convolutions or state")
        try:
            return self._trials.layout(flat, side, self.span if flat else self.steady)
        except Inexact as fault:
            if side != "blind":
                raise
            raise Inexact(f"{fault}; a row's first label is predicted from padding, so set it to -100") from None
