"""Decide which optimizations (skipped logits, fused LoRA, each layout) are exact for a trainer and its model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from looptrainer import compat
from looptrainer._unpad.architectures import (
    Task,
    attention_span,
    batch_dependence,
    has_recurrent_state,
    max_regroupable_width,
    task_of,
    updates_in_backward,
    uses_neftune,
)
from looptrainer._unpad.head import labelled_loss, labelled_states
from looptrainer._unpad.layouts import BatchBuilder, Layout
from looptrainer._unpad.lora import fused
from looptrainer._unpad.probes import ModelProbes, PaddingSide
from looptrainer._unpad.rows import NotExact, Row
from looptrainer._utils.models import core_model, uncompiled

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_METHODS_THAT_READ_THE_BATCH = ("training_step", "compute_loss", "loss_and_metrics", "extra_losses", "_prepare_inputs")
_SHORTEST_PROBE = 3


def unsupported_reason(trainer: LoopTrainer) -> str | None:
    """Why the trainer rules out every optimization, if it does. Call it before the loop patches any method."""
    if method := compat.foreign_method(trainer, *_METHODS_THAT_READ_THE_BATCH, "_prepare_input"):
        return f"{method} may depend on a micro-batch's rows or logits"
    if compat.has_loss_function(trainer) or trainer.label_smoother is not None:
        return "compute_loss_func and label smoothing need every logit"
    if compat.declared_scaling(trainer) is not None or trainer.loop_options.loss_reduction is not None:
        return "the trainer declares how its loss is scaled (loss_is_scaled_for_ga or loss_reduction)"
    if compat.splits_model(trainer) or trainer.args.n_gpu > 1:
        return "of the ways to use several devices, only DDP is supported"
    if trainer.args.torch_compile or uncompiled(trainer.model) is not trainer.model:
        return "a compiled model would be compiled again for each new shape"
    return None


class Optimizations:
    """The optimizations that are exact for one model. Construction raises `NotExact` if there is none.

    Each layout is probed when a window first needs it.

    Attributes:
        head: The output layer, if the model is a causal LM.
        span: The longest example that may lie in a flat row.
        max_width: The widest batch whose rows may be regrouped.
    """

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainer = trainer
        self.model = model = core_model(trainer)
        task = task_of(trainer)
        if task is None:
            raise NotExact(f"{type(model).__name__} is not a causal LM, masked LM or classifier whose loss is known")
        if updates_in_backward(model):
            raise NotExact("a hook on the parameters acts in each backward pass")
        if reason := batch_dependence(trainer):
            raise NotExact(reason)
        self.task: Task = task
        self.builder = BatchBuilder(model, task)
        self._probes = ModelProbes(trainer, task, self.builder)
        self.head = self._probes.head() if task == "next token" else None
        self._lora_layers = self._probes.lora_layers()
        self._layouts: dict[tuple[bool, PaddingSide], Layout | str] = {}
        self.is_sft, self.fuses_head = compat.is_sft(trainer), compat.fuses_head(trainer)
        self.span, self.max_width = attention_span(model), max_regroupable_width(model)

    @property
    def skips_logits(self) -> bool:
        return self.head is not None and (self.fuses_head or not self.is_sft)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Skip unlabelled logits and fuse LoRA layers inside the block. Both hold for any layout."""
        with self._skipping_logits(), fused(self._lora_layers):
            yield

    def _skipping_logits(self) -> AbstractContextManager[None]:
        if self.head is None or not self.skips_logits:
            return nullcontext()
        return labelled_states(self.model) if self.fuses_head else labelled_loss(self.model, self.head)

    def layout(self, flat: bool, rows: Sequence[Row]) -> Layout:
        """The flat or padded layout that is exact for these rows. Raises `NotExact` if there is none."""
        side: PaddingSide = "right"
        if any(row.starts_on_padding for row in rows):
            side = "left_labelled"
        elif any(row.start for row in rows):
            side = "left"
        if (flat, side) not in self._layouts:
            try:
                self._layouts[flat, side] = self._try(flat, side)
            except NotExact as error:
                self._layouts[flat, side] = str(error)
        if isinstance(found := self._layouts[flat, side], str):
            raise NotExact(found)
        return found

    def _try(self, flat: bool, side: PaddingSide) -> Layout:
        if uses_neftune(self._trainer):
            raise NotExact("NEFTune scales its noise by a batch's width")
        if flat and self.task != "next token":
            raise NotExact("the model is not a causal LM")
        if flat and not compat.replaces_attention():
            raise NotExact("that needs transformers 4.53 or later")
        if flat and self.span < _SHORTEST_PROBE:
            raise NotExact("the model's sliding window is too short")
        if flat and side == "left_labelled" and self.is_sft:
            raise NotExact("TRL would count the padding before a first label as a token")
        if side != "right" and has_recurrent_state(self.model):
            raise NotExact("padding on the left can seep into the model's convolutions or state")
        try:
            return self._probes.layout(flat, side, self.span if flat else self.max_width)
        except NotExact as error:
            if side != "left_labelled":
                raise
            raise NotExact(f"{error}; a row's first label is predicted from padding, so set it to -100") from None
