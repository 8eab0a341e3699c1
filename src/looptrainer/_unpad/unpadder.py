"""`Unpadder`: run a window so that each distinct token is computed once, with the same gradient.

Under any loss, each backbone lays out the rows of its own calls (`backbone.py`), and the loss is watched for reading
padding (`padding_reads.py`). Where the loss is the model's, the window's rows are regrouped first (`regrouping.py`),
and logits are computed only where there is a label (`head.py`).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._loss.hooks import LossHooks
from looptrainer._step.micro_batches import Context, Piece, as_drawn
from looptrainer._unpad.architectures import updates_in_backward
from looptrainer._unpad.grouping import Group, divided
from looptrainer._unpad.head import labelled_states
from looptrainer._unpad.host import on_host
from looptrainer._unpad.layouts import Layout
from looptrainer._unpad.logits import real_logits
from looptrainer._unpad.lora import fused
from looptrainer._unpad.loss_probes import fusable_lora_layers
from looptrainer._unpad.messages import Messages
from looptrainer._unpad.models import Models
from looptrainer._unpad.padding_reads import DryRun, LossTraits, PaddingReads, masks_of
from looptrainer._unpad.regrouping import Regrouper, has_models_loss
from looptrainer._unpad.rows import BY_TOKEN, Batch, NotExact, Row
from looptrainer._utils.batches import Filler
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.models import core_model, uncompiled
from looptrainer._utils.modules import Fingerprint
from looptrainer.run import Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def _unsupported_reason(trainer: LoopTrainer) -> str | None:
    if compat.splits_layers(trainer) or trainer.args.n_gpu > 1:
        return "of the ways to use several devices, only DDP and FSDP are supported"
    if trainer.args.torch_compile or uncompiled(trainer.model) is not trainer.model:
        return "a compiled model would be compiled again for each new shape"
    return None


class Unpadder:
    """Picks the cheapest exact way to run each window, and logs its choice once."""

    def __init__(
        self, trainer: LoopTrainer, log_once: OnceLogger, hooks: LossHooks, dry_run: DryRun | None = None
    ) -> None:
        self._trainer, self._hooks, self._ranks = trainer, hooks, Collectives(trainer.accelerator)
        self.messages = Messages(log_once)
        self.reads = PaddingReads(trainer, hooks, dry_run, self.messages)
        self._models = Models(trainer, self.reads, self.messages)
        self._unsupported: str | None = None
        self._loss_traits = LossTraits()
        self._cache: list[tuple[Fingerprint, list[Group], list[Piece]]] = []

    def check_trainer(self) -> None:
        """Before each window and evaluation, as a loss may be assigned to the trainer at any time."""
        trainer = self._trainer
        self._unsupported = _unsupported_reason(trainer) or self._parameter_hooks
        self._loss_traits = LossTraits(
            is_models=self._hooks.loss_fn is None and has_models_loss(trainer),
            has_own_step=bool(compat.foreign_method(trainer, "training_step")) and not trainer._loop_state.evaluating,
            trl_prepares=compat.defined_by(trainer, "_prepare_inputs", "trl"),
        )
        self._unsupported = self._unsupported or self._models.find(self._hooks.loss_fn)

    def forget(self) -> None:
        """Drop the cached pieces, at the end of a step."""
        self._cache = []

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.reads.state_dict(), "timings": self._models.timings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reads.load_state_dict(state["losses"])
        self._models.timings.update(state["timings"])

    # What is tried once

    @cached_property
    def _parameter_hooks(self) -> str | None:
        has_hooks = not self._trainer.is_fsdp_enabled and updates_in_backward(self._trainer.model)
        return "a hook on the parameters acts in each backward pass" if has_hooks else None

    @cached_property
    def _lora_layers(self) -> list[Any]:
        """FSDP's weights are only whole inside their own layer's call."""
        return [] if self._trainer.is_fsdp_enabled else fusable_lora_layers(self._trainer)

    @cached_property
    def _known_loss(self) -> Regrouper | None:
        if not self._trainer.is_fsdp_enabled and (backbone := self._models.backbone_of(core_model(self._trainer))):
            with suppress(NotExact):
                return Regrouper(self._trainer, backbone)
        return None

    def _regrouper(self, batches: Sequence[Any]) -> Regrouper | None:
        """`None` unless these batches' loss is the model's own, and is known."""
        regrouper = self._known_loss if self._loss_traits.is_models and not self._unsupported else None
        if regrouper is not None and not regrouper.suits(batches):
            regrouper = None
        self.messages.regroups = regrouper is not None
        self.messages.skips_logits = regrouper is not None and regrouper.skips_logits
        return regrouper

    @property
    def _reads_only_labelled(self) -> bool:
        """A session's own losses say so."""
        return getattr(self._hooks.loss_fn, "reads_only_labelled", False)

    def rows_of(self, ids: torch.Tensor) -> Sequence[Row]:
        """Where the rows of the regrouped piece with these `input_ids` are from, if there is such a piece."""
        pairs = (pair for _, groups, pieces in self._cache for pair in zip(groups, pieces, strict=True))
        return next((group.rows for group, piece in pairs if piece.batch["input_ids"] is ids), ())

    # Training

    def needs_checks(self, window: Window) -> bool:
        """Whether this window's loss may turn out to read padding. Every process must call this."""
        self.check_trainer()
        may_skip = not (self._unsupported or self.reads.refusal or self._reads_only_labelled)
        return self._ranks.any(may_skip and self._regrouper(window.batches) is None)

    def pieces(self, window: Window) -> Sequence[Piece]:
        """Every process must call this, and all get the same number of pieces."""
        self.check_trainer()
        regrouper, plan = self._regrouper(window.batches), None
        has_filler = any(isinstance(batch, Filler) for batch in window.batches)
        if regrouper is not None and regrouper.backbone.takes_regrouped and not has_filler:
            with suppress(NotExact):  # `_context` says why.
                plan = self._plan(regrouper, window)
        # This process can run as few pieces as it has groups, and as many as it has rows.
        counts = (len(plan[0]), sum(len(group.rows) for group in plan[0])) if plan else (len(window.batches),) * 2
        fewest, most = zip(*self._ranks.gather(counts), strict=True)
        if regrouper is None or plan is None or max(fewest) > min(most):
            return self._with_contexts(as_drawn(window))
        groups, layouts = divided(plan[0], max(fewest)), plan[1]
        # A replay knows a micro-batch by its identity.
        for fingerprint, earlier, pieces in self._cache:
            if earlier == groups and fingerprint.matches(window.batches):
                return pieces
        batches, pieces = _on_host(window.batches), []
        for number, group in enumerate(groups, 1):
            # The pieces are spread evenly over the drawn micro-batches, and the last piece goes with the last of those.
            index = math.ceil(number * len(batches) / len(groups)) - 1
            context = partial(
                self._under_models_loss, regrouper, self._lora_layers, layouts[group.flat], regrouped=True
            )
            pieces.append(Piece(regrouper.piece(batches, group, layouts[group.flat]), index, context))
        self._cache.append((Fingerprint(window.batches), groups, pieces))
        return pieces

    def _plan(self, regrouper: Regrouper, window: Window) -> tuple[list[Group], dict[bool, Layout]] | None:
        """`None` if regrouping is not worth it."""
        batches, backbone = _on_host(window.batches), regrouper.backbone
        # TRL counts the tokens of a row without labels too, but a piece of such rows has no mean.
        rows = [row for row in regrouper.rows(batches) if row.labels or window.num_items is not None]
        layouts = backbone.layouts(rows)
        groups, padded = regrouper.groups(batches, rows, layouts), sum(batch["input_ids"].numel() for batch in batches)
        backbone.time_once({key: value for key, value in batches[0].items() if key in BY_TOKEN})
        if not backbone.is_worth(tokens := sum(group.tokens for group in groups), padded):
            self.messages.has_nothing_to_skip()
            return None
        for flat in {group.flat for group in groups}:
            self.messages.saves(flat, tokens, padded, "window")
        return groups, layouts

    def in_given_pieces(self, pieces: Sequence[Piece]) -> Sequence[Piece]:
        """The same pieces, each of which skips what it can by itself."""
        self.check_trainer()
        return self._with_contexts(pieces)

    def _with_contexts(self, pieces: Sequence[Piece]) -> Sequence[Piece]:
        context = self._context([piece.batch for piece in pieces])
        return [replace(piece, context=context) for piece in pieces]

    def for_loss(self, batch: Any) -> Context:
        """For an evaluation's batch. It stays one batch, so that all processes run the same number of passes."""
        self.check_trainer()
        return self._context([batch], entries=1)

    # The contexts that a micro-batch runs in

    def _context(self, batches: Sequence[Any], entries: int | None = None) -> Context:
        """For batches that are run as they are. After its first `entries`, it is entered by this process alone."""
        if reason := self._unsupported:
            self.messages.is_plain(reason)
            return nullcontext
        if (regrouper := self._regrouper(batches)) is not None:
            try:
                layouts = regrouper.backbone.layouts(regrouper.rows(_on_host(batches)))
            except NotExact as error:
                self.messages.leaves_padding(str(error))
                return partial(self._under_models_loss, regrouper, self._lora_layers, None)
            return partial(self._under_models_loss, regrouper, self._lora_layers, layouts.get(False) or layouts[True])
        if self._reads_only_labelled:
            on_host([batch[key] for batch in batches for key in (*BY_TOKEN, "labels") if key in batch])
            return partial(self._under_labelled_loss, self._lora_layers)
        if not self._loss_traits.is_models and not compat.numbers_nodes():
            self.reads.refuse("a newer torch is needed to see which of the model's tensors this loss reads")
        if reason := self.reads.refusal:
            self.messages.is_plain(reason)
            return nullcontext
        # These are read at once, so that no call of the model has to wait for its own.
        columns = (batch.get(key) for batch in batches if isinstance(batch, Mapping) for key in BY_TOKEN)
        on_host([*filter(torch.is_tensor, columns), *(mask for batch in batches for mask in masks_of(batch))])
        is_together = itertools.repeat(True) if entries is None else iter([True] * entries)
        return lambda: self._under_any_loss(self._lora_layers, may_try=next(is_together, False))

    @contextmanager
    def _under_models_loss(
        self, regrouper: Regrouper, lora_layers: list[Any], layout: Layout | None, regrouped: bool = False
    ) -> Iterator[None]:
        with (
            self.reads.trusted(),
            regrouper.backbone.replaced(layout, regrouped) if layout else nullcontext(),
            regrouper.loss_replaced(),
            labelled_states(core_model(self._trainer)) if compat.fuses_head(self._trainer) else nullcontext(),
            fused(lora_layers),
        ):
            yield

    @contextmanager
    def _under_labelled_loss(self, lora_layers: list[Any]) -> Iterator[None]:
        backbone = self._models.backbone_of(core_model(self._trainer))
        with self.reads.trusted(), backbone.replaced() if backbone else nullcontext(), fused(lora_layers):
            yield

    @contextmanager
    def _under_any_loss(self, lora_layers: list[Any], may_try: bool) -> Iterator[None]:
        found = self._models.found
        with ExitStack() as stack:
            for model, backbone in found:
                stack.enter_context(backbone.replaced())
                if model is not backbone.module and (head := model.get_output_embeddings()) is not None:
                    stack.enter_context(real_logits(head, backbone))
                    stack.enter_context(labelled_states(model))
            stack.enter_context(fused(lora_layers))
            roots = [backbone.root for _, backbone in found]
            stack.enter_context(self.reads.inside_loss(roots, self._loss_traits, may_try))
            yield


def _on_host(batches: Sequence[Batch]) -> list[Batch]:
    values = iter(on_host([value for batch in batches for value in batch.values()]))
    return [{key: next(values) for key in batch} for batch in batches]
