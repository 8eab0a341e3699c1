"""Where the loss is the model's own, regroup a window's rows, so that its micro-batches share prefixes too."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._unpad.architectures import Task, task_of
from looptrainer._unpad.backbone import Backbone
from looptrainer._unpad.grouping import Group, by_length, packed
from looptrainer._unpad.head import labelled_loss
from looptrainer._unpad.host import on_device, on_host
from looptrainer._unpad.layouts import Layout
from looptrainer._unpad.loss_probes import LossProbe
from looptrainer._unpad.rows import Batch, NotExact, Row, holds_only_text, labelled_rows, trimmed
from looptrainer._unpad.tree import identities, in_tree_order
from looptrainer._utils.models import core_model

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_METHODS_THAT_READ_THE_BATCH = ("training_step", "compute_loss", "loss_and_metrics", "extra_losses", "_prepare_inputs")
# Tokens times the hidden size, for each thread. Smaller pieces slow a CPU's products; larger ones only take memory.
_CPU_PIECE, _FEWEST_TOKENS = 3 * 2**16, 256


def has_models_loss(trainer: LoopTrainer) -> bool:
    """Whether nothing but the model sees a micro-batch. Call it before the loop patches any method."""
    if compat.foreign_method(trainer, *_METHODS_THAT_READ_THE_BATCH, "_prepare_input"):
        return False
    is_changed = compat.has_loss_function(trainer) or trainer.label_smoother is not None
    is_declared = compat.declared_scaling(trainer) is not None or trainer.loop_options.loss_reduction is not None
    return not (is_changed or is_declared or getattr(trainer, "aux_loss_enabled", False))


class Regrouper:
    """Construction raises `NotExact` unless the model's loss is a known mean or sum over its labels."""

    def __init__(self, trainer: LoopTrainer, backbone: Backbone) -> None:
        self._trainer, self._model, self.backbone = trainer, core_model(trainer), backbone
        if (task := task_of(trainer)) is None:
            raise NotExact("the model's loss is not known")
        self.task: Task = task
        self._is_sft, self._head, probe = compat.is_sft(trainer), None, LossProbe(trainer)
        if task != "next token":
            probe.require_any_width()
        elif not self._is_sft:
            self._head = probe.head()
            probe.require_right_chunks(self._head)
        elif compat.fuses_head(trainer) or not backbone.has_flat_layout:
            probe.head()
        else:
            raise NotExact("this TRL takes all logits, and a flat group's would be more than a micro-batch's")
        self.skips_logits = task == "next token" and (not self._is_sft or compat.fuses_head(trainer))

    def suits(self, batches: Sequence[Any]) -> bool:
        """A classifier's head may read a column that padding on the left fills, which only a check of it can show."""
        if not holds_only_text(batches, self.task):
            return False
        masks = [batch["attention_mask"] for batch in batches if self.task == "row" and "attention_mask" in batch]
        return all(mask[:, 0].all() for mask in on_host(masks))

    def loss_replaced(self) -> AbstractContextManager[None]:
        """Compute logits only where there is a label. That holds for any layout."""
        scaler = self._trainer.accelerator.scaler
        return nullcontext() if self._head is None else labelled_loss(self._model, self._head, scaler)

    def rows(self, batches: Sequence[Batch]) -> list[Row]:
        """From batches in main memory. Raises `NotExact` if their loss depends on padding."""
        self.backbone.check_widths(batches)
        keeps_all = self._is_sft or (self.task == "next token" and not self.backbone.is_causal())  # TRL counts tokens.
        return labelled_rows(batches, self.task, self._model, keeps_all)

    def groups(self, batches: Sequence[Batch], rows: Sequence[Row], layouts: dict[bool, Layout]) -> list[Group]:
        """No group takes more memory than the largest of the batches."""
        backbone, device, size = self.backbone, self._trainer.args.device, self.backbone.traits.hidden_size
        budget = preferred = min(max(batch["input_ids"].numel() for batch in batches), backbone.max_width)
        if device.type == "cpu":
            preferred = min(budget, max(_CPU_PIECE * torch.get_num_threads() // size, _FEWEST_TOKENS, *map(len, rows)))
        short = [row for row in rows if True in layouts and len(row) <= backbone.span]
        groups = by_length([row for row in rows if not short or len(row) > backbone.span], preferred, size, device)
        if short:
            order = in_tree_order(identities(batches, short, layouts[True].positions), backbone.sharing(layouts[True]))
            groups += packed(((short[number], common) for number, common in order), budget, preferred)
        return groups

    def piece(self, batches: Sequence[Batch], group: Group, layout: Layout) -> dict[str, Any]:
        """An ordinary padded batch. The backbone then lays it out."""
        moved = "restart" if not any(row.start or row.starts_on_padding for row in group.rows) else layout.positions
        batch = trimmed(batches, group.rows, moved, self.task, self.backbone.traits.padding)
        return {key: on_device(value, self._trainer.args.device) for key, value in batch.items()}
