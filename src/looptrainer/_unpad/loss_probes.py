"""Try the model's own loss, its output layer and its LoRA layers on a few made-up tokens."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import cross_entropy, pad

from looptrainer import compat
from looptrainer._unpad.architectures import padding_token
from looptrainer._unpad.head import Head, summed_loss
from looptrainer._unpad.lora import can_fuse, lora_layers, matches_peft
from looptrainer._unpad.rows import IGNORED, NotExact
from looptrainer._unpad.trials import made_up_tokens, noise, relative_error, tolerance, trying
from looptrainer._utils.models import core_model

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_SMALL, _HUGE, _COUNT = 2.0**-20, 2.0**40, 1000


def fusable_lora_layers(trainer: LoopTrainer) -> list[Any]:
    """They all run the same code, so only one is tried."""
    if layers := [layer for layer in lora_layers(trainer.model) if can_fuse(layer)]:
        with suppress(NotExact), trying(trainer, trainer.model), trainer.accelerator.autocast():
            return layers if matches_peft(layers[0], tolerance(trainer, trainer.model)) else []
    return []


class LossProbe:
    """None of its trials changes the model, its gradients or the random generators, or involves another process."""

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainer, self._model, self._device = trainer, core_model(trainer), trainer.args.device
        self._padding = padding_token(self._model) or 0

    def _call(self, **inputs: Any) -> Any:
        with self._trainer.compute_loss_context_manager():
            return self._trainer.model(**inputs, return_dict=True)

    def _tokens(self, *shape: int) -> torch.Tensor:
        return made_up_tokens(self._model, self._padding, *shape).to(self._device)

    def require_any_width(self) -> None:
        """Raises if the head of a classifier or a masked LM reads padding, as a mean over all columns does."""
        ids = self._tokens(2, 4)
        with trying(self._trainer, self._trainer.model), torch.no_grad():
            narrow, wide = (
                self._call(
                    input_ids=pad(ids, (0, more), value=self._padding),
                    attention_mask=pad(torch.ones_like(ids), (0, more)),
                ).logits
                for more in (1, 5)
            )
        narrow, wide = (each[:, :4] if each.ndim == 3 else each for each in (narrow, wide))
        if not relative_error(wide, narrow) <= tolerance(self._trainer, self._model):
            raise NotExact("the model's output depends on padding")

    def head(self) -> Head:
        """Describe the output layer. Raises `NotExact` unless the loss is plain next-token cross-entropy."""
        with trying(self._trainer, self._trainer.model):
            module, ids = self._model.get_output_embeddings(), self._tokens(2, 4)
            labels = ids.clone()
            labels[:, 0] = labels[0, 2] = IGNORED
            count = torch.tensor(_COUNT, device=self._device)
            counted = {"num_items_in_batch": count} if compat.model_gets_count(self._trainer, count) else {}
            given, outputs = self._with_given_logits(module, input_ids=ids, labels=labels, **counted)
            small, huge = outputs.logits[0, -1, :2].tolist()
            scale = small / _SMALL
            head = Head(module, given.shape[-1], scale, huge if huge < scale * _HUGE / 2 else None)
            logits, targets = head.finish(given[:, :-1]).flatten(0, 1), labels[:, 1:].flatten()
            total = cross_entropy(logits, targets.to(logits.device), reduction="sum").item()
            if not outputs.loss.requires_grad and relative_error(outputs.logits[:, :-1].flatten(0, 1), logits) <= 1e-5:
                rounding = 1e-2 if outputs.loss.element_size() == 2 else 1e-5  # The loss may be in half precision.
                for divisor in (_COUNT, targets.ne(IGNORED).sum().item()):
                    if math.isclose(outputs.loss.item(), total / divisor, rel_tol=rounding):
                        return replace(head, uses_count=divisor == _COUNT)
        raise NotExact("the model's loss is not just the cross-entropy of each next token")

    def _with_given_logits(self, module: Any, **inputs: Any) -> tuple[torch.Tensor, Any]:
        """Put known numbers in place of the head's output, to see what the model makes of them."""
        project, given = module.forward, []

        def fake_head(hidden: torch.Tensor) -> torch.Tensor:
            real = project(hidden)
            values = (noise(*real.shape) * 16 - 8).to(real.device)
            values[0, -1, :2] = torch.tensor([_SMALL, _HUGE])  # The last position predicts nothing.
            given.append(values)
            return values.clone()

        with compat.forward_replaced(module, fake_head):
            outputs = self._call(**inputs)
        if len(given) != 1 or given[0].shape[:-1] != inputs["labels"].shape or given[0].shape != outputs.logits.shape:
            raise NotExact("the model's logits don't come from one call of its output layer")
        return given[0], outputs

    def require_right_chunks(self, head: Head) -> None:
        """Raises unless the chunked loss has the plain one's value and gradient, on this device."""
        weight = self._model.get_input_embeddings().weight
        width = getattr(head.module, "in_features", weight.shape[1])
        device = next(head.module.parameters(), weight).device
        hidden, targets = (noise(3, width) - 0.5).to(device, weight.dtype).requires_grad_(), self._tokens(3).to(device)
        with trying(self._trainer, self._trainer.model), self._trainer.accelerator.autocast():
            plain = cross_entropy(head.finish(head.module(hidden[None])[0]), targets, reduction="sum")
            losses = summed_loss(head, head.module.forward, hidden, targets, 1)[0], plain
            gradients = [torch.autograd.grad(loss, hidden)[0] for loss in losses]
        if not all(relative_error(*pair) <= tolerance(self._trainer, self._model) for pair in (losses, gradients)):
            raise NotExact("a trial of the chunked loss gave another gradient")
