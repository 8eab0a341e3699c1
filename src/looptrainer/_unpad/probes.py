"""Test each optimization on the model itself, with a few made-up tokens, before it is used on real data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.nn.functional import cross_entropy

from looptrainer import compat
from looptrainer._step.micro_batches import Context
from looptrainer._unpad.architectures import Task
from looptrainer._unpad.head import Head
from looptrainer._unpad.layouts import BatchBuilder, Layout
from looptrainer._unpad.lora import can_fuse, lora_layers, matches_peft
from looptrainer._unpad.rows import IGNORED, Batch, NotExact, Positions, Row
from looptrainer._utils.models import core_model
from looptrainer._utils.modules import evaluating
from looptrainer._utils.rng import fork_rng

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


# A window's most demanding padding. "left_labelled" is left padding with a label on the first real token.
PaddingSide = Literal["right", "left", "left_labelled"]
RowSlice = tuple[int, slice]

_WIDTH, _LENGTHS, _PROBED_ROW = 9, (6, 4, 3), 1
_SMALL, _HUGE, _COUNT = 2.0**-20, 2.0**40, 1000


def _relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    return float((got.double() - expected.double()).norm() / expected.double().norm())


class ModelProbes:
    """Runs the tests. None changes the model, its gradients or the RNG state, or involves another process."""

    def __init__(self, trainer: LoopTrainer, task: Task, builder: BatchBuilder) -> None:
        self._trainer, self._task, self._builder = trainer, task, builder
        self._model = core_model(trainer)
        self._embedding = self._model.get_input_embeddings()
        self._device = trainer.args.device

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with evaluating(self._trainer.model), fork_rng(self._device), torch.enable_grad():
                yield
        except NotExact:
            raise
        except Exception as error:  # A model's own code may raise anything.
            if compat.is_out_of_memory(error):
                raise
            raise NotExact(f"a trial of it failed ({type(error).__name__}: {str(error).strip():.120})") from None

    def _call(self, **inputs: Any) -> Any:
        with self._trainer.compute_loss_context_manager():
            return self._trainer.model(**inputs, return_dict=True)

    def _noise(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=torch.Generator().manual_seed(0))

    def _tokens(self, *shape: int) -> torch.Tensor:
        choices = [token for token in range(min(len(self._embedding.weight), 1000)) if token != self._builder.padding]
        choices = choices[len(choices) // 4 :]  # Special tokens come first, and are avoided.
        return torch.tensor(choices)[(self._noise(*shape) * len(choices)).long()].to(self._device)

    # The loss

    def head(self) -> Head:
        """Describe the output layer. Raises `NotExact` unless the loss is plain next-token cross-entropy."""
        with self._running():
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
            if not outputs.loss.requires_grad and _relative_error(outputs.logits[:, :-1].flatten(0, 1), logits) <= 1e-5:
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
            values = (self._noise(*real.shape) * 16 - 8).to(real.device)
            values[0, -1, :2] = torch.tensor([_SMALL, _HUGE])  # The last position predicts nothing.
            given.append(values)
            return values.clone()

        with compat.forward_replaced(module, fake_head):
            outputs = self._call(**inputs)
        if len(given) != 1 or given[0].shape[:-1] != inputs["labels"].shape or given[0].shape != outputs.logits.shape:
            raise NotExact("the model's logits don't come from one call of its output layer")
        return given[0], outputs

    def lora_layers(self) -> list[Any]:
        """The LoRA layers that may be fused. They all run the same code, so only one is tested."""
        layers = [layer for layer in lora_layers(self._model) if can_fuse(layer)]
        if layers:
            with suppress(NotExact), self._running(), self._trainer.compute_loss_context_manager():
                return layers if matches_peft(layers[0], self._tolerance) else []
        return []

    # The layouts

    def layout(self, flat: bool, side: PaddingSide, longest: int) -> Layout:
        """The way of laying out rows that gives the padded batch's logits. Raises if none does."""
        batch, rows = self._sample(side, longest)
        with self._running():
            slices = [(row.index, slice(row.start, row.end)) for row in rows]
            expected = self._logits(batch, nullcontext, slices, rows, "the model's output depends on padding")
        rules: Sequence[Positions] = ("restart",) if side == "right" else ("columns", "restart")
        if flat and (kernel := compat.variable_length_kernel(self._device)):
            with suppress(NotExact):
                return self._closest_layout([Layout(flat, rule, kernel) for rule in rules], batch, rows, expected)
        return self._closest_layout([Layout(flat, rule) for rule in rules], batch, rows, expected)

    def _closest_layout(self, layouts: list[Layout], batch: Batch, rows: list[Row], expected: torch.Tensor) -> Layout:
        found, errors, tolerance = {}, [], self._tolerance
        for layout in layouts:
            try:
                with self._running():
                    found[layout] = _relative_error(self._laid_out(batch, rows, layout), expected)
            except NotExact as error:
                errors.append(error)
        exact = {layout: distance for layout, distance in found.items() if distance <= tolerance}
        if not exact:
            raise NotExact("it changes the model's output") if found else errors[0]
        # Rounding must not decide, or a resumed run could choose otherwise.
        return next(layout for layout in exact if exact[layout] <= max(3 * min(exact.values()), tolerance / 10))

    @cached_property
    def _tolerance(self) -> float:
        halves = (parameter.element_size() < 4 for parameter in self._model.parameters())
        if self._trainer.args.bf16 or self._trainer.args.fp16 or any(halves):
            return 5e-2
        return 1e-4 if self._device.type == "cpu" else 5e-3  # A GPU may multiply in TF32.

    def _sample(self, side: PaddingSide, longest: int) -> tuple[dict[str, torch.Tensor], list[Row]]:
        ids = self._tokens(len(_LENGTHS), _WIDTH)
        mask, rows = torch.zeros_like(ids), []
        for index, length in enumerate(min(length, longest) for length in _LENGTHS):
            start = 0 if side == "right" or not index else _WIDTH - length
            starts_on_padding = side == "left_labelled" and start > 0
            mask[index, start : start + length] = 1
            rows.append(Row(0, index, start - starts_on_padding, start + length, starts_on_padding=starts_on_padding))
        ids = ids.masked_fill(mask == 0, self._builder.padding)
        return {"input_ids": ids, "attention_mask": mask, "labels": ids}, rows

    def _laid_out(self, batch: Batch, rows: list[Row], layout: Layout) -> torch.Tensor:
        inputs, context = self._builder.piece([batch], rows, layout)
        ends = accumulate(map(len, rows))
        slices = [
            (0, slice(end - len(row), end)) if layout.flat else (row.index, slice(0, len(row)))
            for row, end in zip(rows, ends, strict=True)
        ]
        leak = "the model mixes neighbouring tokens" if layout.flat else "the model's output depends on padding"
        return self._logits(inputs, context, slices, rows, leak)

    def _logits(
        self, inputs: Any, context: Context, slices: list[RowSlice], rows: list[Row], leak: str
    ) -> torch.Tensor:
        """The rows' logits. Raises `NotExact(leak)` if the probed row depends on a token that it must not see.

        That is told by the gradient, which is exactly zero or not. A comparison would let a faint leak pass.
        """
        embedded: list[torch.Tensor] = []
        inputs = {key: value for key, value in inputs.items() if key != "labels"}
        with (
            context(),
            compat.forward_replaced(self._embedding, partial(self._embed, self._embedding.forward, embedded)),
        ):
            logits = self._call(**inputs).logits.float()
            index, columns = slices[_PROBED_ROW]
            # A causal model must not see ahead either, as the tokens after the last label are dropped.
            visible = (
                index,
                slice(columns.start + rows[_PROBED_ROW].starts_on_padding, columns.stop - (self._task == "next token")),
            )
            probed = logits[index] if self._task == "row" else logits[visible]
            (gradient,) = torch.autograd.grad(probed, embedded[0], self._noise(*probed.shape).to(probed.device))
        reached = gradient.ne(0).any(-1).reshape(inputs["input_ids"].shape)
        if not reached[visible].any():
            raise NotExact("a trial of it showed no gradient")
        reached[visible] = False
        if reached.any():
            raise NotExact(leak)
        return (
            logits.detach() if self._task == "row" else torch.cat([logits.detach()[row_slice] for row_slice in slices])
        )

    @staticmethod
    def _embed(embed: Callable[..., Any], embedded: list[torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        embedded.append(embed(*args, **kwargs).detach().requires_grad_())
        return embedded[-1].clone()
