"""Try each layout on the backbone itself, on its device and at its precision, before it is used on real data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._unpad.architectures import has_recurrent_state
from looptrainer._unpad.grouping import Group
from looptrainer._unpad.layouts import Arrangement, Layout, Traits, as_tree, in_groups
from looptrainer._unpad.rows import NotExact, Row, real_rows
from looptrainer._unpad.tree import Sharing
from looptrainer._unpad.trials import made_up_tokens, noise, relative_error, tolerance, trying

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

# The first two rows share a prefix, and the last is padded on the left. Either of the first two may come second in the
# tree, so the row that is probed has the larger token after the prefix.
_WIDTH, _SPANS, _SHARED = 9, ((0, 6), (0, 5), (5, 9)), 2
_RIGHT, _LEFT = 1, 2


class _AnyPrefix(Sharing):
    def is_worth(self, prefix: int, rest: int) -> bool:
        return True


@dataclass(frozen=True)
class _Result:
    """One run of the sample, in the padded shape.

    Attributes:
        gradient: That of the probed rows' outputs, at the embedding of each computed token.
    """

    hidden: torch.Tensor
    pooled: torch.Tensor | None
    gradient: torch.Tensor


class LayoutProbe:
    """None of its trials changes the model, its gradients or the random generators."""

    def __init__(self, trainer: LoopTrainer, root: Any, backbone: Any, traits: Traits, longest: int) -> None:
        self._trainer, self._root, self._backbone, self._traits = trainer, root, backbone, traits
        self._tolerance, self._embedding = tolerance(trainer, backbone), backbone.get_input_embeddings()
        self._device = trainer.args.device if trainer.is_fsdp_enabled else self._embedding.weight.device
        self._ids = made_up_tokens(backbone, traits.padding, len(_SPANS), _WIDTH)
        self._ids[_RIGHT, :_SHARED] = self._ids[0, :_SHARED]
        after = sorted(self._ids[:2, _SHARED].tolist(), key=lambda token: token.to_bytes(8, "little"))
        self._ids[:2, _SHARED] = torch.tensor(after)
        self._spans = [(start, min(end, start + longest)) for start, end in _SPANS]

    def layout(self, flat: bool) -> Layout:
        """The layout of this kind that gives the padded batch's outputs and gradient. Raises if there is none."""
        if flat and (kernel := compat.variable_length_kernel(self._device)):
            with suppress(NotExact):
                return self._best(Layout(flat, kernel=kernel))
        return self._best(Layout(flat))

    @property
    def is_causal(self) -> bool:
        """Whether a token sees none of those after it, so that a row may be cut off after its last label."""
        return not self._plain[1].gradient[_RIGHT, self._spans[_RIGHT][1] - 1].any()

    def _best(self, layout: Layout) -> Layout:
        """Rounding must not decide between positions, or a resumed run could choose otherwise."""
        if layout.flat and not self.is_causal:
            raise NotExact("the model's tokens see those after them")
        left, expected = self._plain
        if left:
            found = []
            for each in (layout, replace(layout, positions="columns")):
                with suppress(NotExact):
                    right_error, left_error, padding_error = self._errors(each, expected, left=True)
                    found.append((left_error, replace(each, padding_token=padding_error <= self._tolerance)))
                    if left_error <= max(3 * right_error, self._tolerance / 10):
                        return found[-1][1]
            if found:
                return min(found, key=lambda each: each[0])[1]
        self._errors(layout, self._without_left_padding, left=False)
        return replace(layout, left=False, padding_token=False)

    @cached_property
    def _plain(self) -> tuple[bool, _Result]:
        """Whether the padded batch's outputs ignore padding on the left, and those outputs."""
        if not has_recurrent_state(self._backbone):
            with suppress(NotExact):
                return True, self._padded(left=True)
        return False, self._without_left_padding

    @cached_property
    def _without_left_padding(self) -> _Result:
        return self._padded(left=False)

    def _batch(self, left: bool) -> dict[str, torch.Tensor]:
        mask = torch.zeros_like(self._ids)
        for index, (start, end) in enumerate(self._spans):
            mask[index, start:end] = 1
        batch = {"input_ids": self._ids.masked_fill(mask == 0, self._traits.padding), "attention_mask": mask}
        return batch if left else {key: value[:_LEFT] for key, value in batch.items()}

    def _padded(self, left: bool) -> _Result:
        batch = self._batch(left)
        inputs = {key: value.to(self._device) for key, value in batch.items()}
        result = self._run(lambda forward, options: forward(**inputs, **options), left)
        if len(result.gradient) != batch["input_ids"].numel():
            raise NotExact("the model adds tokens of its own")
        result = replace(result, gradient=result.gradient.view(*batch["input_ids"].shape, -1))
        # A dependence is told by the gradient, which is exactly zero or not. A comparison would let a faint one pass.
        reached, allowed = result.gradient.ne(0).any(-1), batch["attention_mask"].bool()
        allowed[0] = False
        if (reached & ~allowed).any():
            raise NotExact("the model's output depends on padding")
        if not reached.any():
            raise NotExact("a trial of it showed no gradient")
        return result

    def _errors(self, layout: Layout, expected: _Result, left: bool) -> tuple[float, float, float]:
        """For the rows that are padded on the right, the one on the left, and that row's last padding token."""
        batch = self._batch(left)
        rows = real_rows(batch, with_padding_token=True)
        arrangement = self._arranged(batch, rows, layout)

        def laid_out(forward: Any, options: Any) -> Any:
            outputs = arrangement.run(forward, self._traits, self._device, options)
            return arrangement.padded(outputs, lambda states: states[arrangement.index.to(states.device)])

        got, real = self._run(laid_out, left), batch["attention_mask"].bool()
        wanted = torch.zeros_like(got.gradient).index_add_(0, arrangement.index[real], expected.gradient[real])
        if (got.gradient.ne(0).any(-1) & wanted.eq(0).all(-1)).any():
            raise NotExact("the model mixes neighbouring tokens" if layout.flat else "its output depends on padding")

        def error(part: slice) -> float:
            pairs = [(got.hidden[part][real[part]], expected.hidden[part][real[part]])]
            if got.pooled is not None and expected.pooled is not None:
                pairs.append((got.pooled[part], expected.pooled[part]))
            return max(relative_error(*pair) for pair in pairs)

        right_error, left_error = error(slice(_LEFT)), error(slice(_LEFT, None)) if left else 0.0
        errors = right_error, left_error, relative_error(got.gradient, wanted) / 10  # A gradient is rounded far more.
        if not all(each <= self._tolerance for each in errors):
            raise NotExact("it changes the model's output")
        token = _LEFT, self._spans[_LEFT][0] - 1
        return right_error, left_error, relative_error(got.hidden[token], expected.hidden[token]) if left else 0.0

    def _arranged(self, batch: Any, rows: Sequence[Row], layout: Layout) -> Arrangement:
        if layout.flat:
            # Unmerged, the sample has both kinds of block: plainly causal, and masked behind a prefix.
            return as_tree(batch, rows, layout, _AnyPrefix(), hidden_size=None)
        return in_groups(batch, [Group(tuple(rows), False, 0)], layout, self._traits)

    def _run(self, call: Callable[[Any, Any], Any], left: bool) -> _Result:
        embed, embedded = self._embedding.forward, list[torch.Tensor]()

        def embed_as_leaf(*args: Any, **kwargs: Any) -> torch.Tensor:
            embedded.append(embed(*args, **kwargs).detach().requires_grad_())
            return embedded[-1].clone()

        with trying(self._trainer, self._root), compat.forward_replaced(self._embedding, embed_as_leaf):
            outputs = self._call_backbone(call)
            hidden, pooled = outputs["last_hidden_state"], outputs.get("pooler_output")
            # The last token of each probed row is left out, to show whether the others see it.
            probed = torch.cat([hidden[i, s : e - 1] for i, (s, e) in enumerate(self._spans) if 0 < i <= 1 + left])
            weights = (noise(*probed.shape) - 0.5) * 2**-4  # They are small, so that fp16 doesn't overflow.
            (gradient,) = torch.autograd.grad(probed, embedded[0], weights.to(probed))
        pooled = None if pooled is None else pooled.detach().float().cpu()
        return _Result(hidden.detach().float().cpu(), pooled, gradient.flatten(0, -2).float().cpu())

    def _call_backbone(self, call: Callable[[Any, Any], Any]) -> Any:
        """Under FSDP its weights are only whole inside a call of the whole model."""
        forward, found = self._backbone.forward, []
        options = {"return_dict": True} | compat.without_cache(self._backbone)

        def instead(*args: Any, **kwargs: Any) -> Any:
            found.append(call(forward, options))
            return found[-1]

        with self._trainer.accelerator.autocast():
            if not self._trainer.is_fsdp_enabled:
                return instead()
            with compat.forward_replaced(self._backbone, instead):
                self._root(**{key: value.to(self._device) for key, value in self._batch(left=True).items()})
        return found[0]
