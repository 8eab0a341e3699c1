"""Stand in for a backbone's `forward`: compute each distinct token once, and hand back the padded shape."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from looptrainer import compat
from looptrainer._loss.trace import as_rows_of, untraced
from looptrainer._unpad import architectures, speed_trial
from looptrainer._unpad.grouping import Group, by_length
from looptrainer._unpad.host import on_device, on_host
from looptrainer._unpad.layer_hooks import hooks_only_looking
from looptrainer._unpad.layout_probe import LayoutProbe
from looptrainer._unpad.layouts import Arrangement, Layout, Traits, as_tree, in_groups
from looptrainer._unpad.messages import Messages
from looptrainer._unpad.padding_reads import PaddingReads
from looptrainer._unpad.rows import BY_TOKEN, Batch, NotExact, Row, real_rows
from looptrainer._unpad.tree import Sharing
from looptrainer._unpad.trials import trying
from looptrainer._utils.modules import evaluating
from looptrainer._utils.rng import fork_rng

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_SHORTEST_PROBE = 3
_MOST_TOKENS = 0.98  # As a share of the padded batch's. To save less than that is not worth the copying.
# Any other keyword may change how tokens attend, in a way that no trial has seen.
_HARMLESS_KEYWORDS = ("num_items_in_batch", "output_hidden_states", "logits_to_keep")
_HARMLESS_VALUES = {"return_dict": True, "use_cache": False, "output_attentions": False, "output_router_logits": False}


class Timing(NamedTuple):
    """Where a backbone keeps the share of the padded tokens up to which a layout was timed to be faster."""

    shares: dict[str, float]
    name: str


class Backbone:
    """What is under the head of one model. Construction raises `NotExact` if no layout can suit it."""

    def __init__(
        self, trainer: LoopTrainer, root: Any, module: Any, reads: PaddingReads, messages: Messages, timing: Timing
    ) -> None:
        """`root` is the outermost model around `module`."""
        if reason := architectures.batch_dependence(root):
            raise NotExact(reason)
        if module.config.is_encoder_decoder or not architectures.embeds_tokens(module):
            raise NotExact(f"{type(module).__name__} is not an encoder or a decoder of tokens")
        self._trainer, self.root, self.module, self.reads, self._messages = trainer, root, module, reads, messages
        size = (
            getattr(module.get_input_embeddings(), "embedding_dim", None)
            or module.get_input_embeddings().weight.shape[1]
        )
        self.traits = Traits(architectures.configurations(module), size, architectures.padding_token(root) or 0)
        self.span, self.max_width = architectures.attention_span(module), architectures.max_regroupable_width(module)
        self._has_dropout, self._has_dynamic_rope = (
            architectures.has_dropout(module),
            architectures.has_dynamic_rope(module),
        )
        self._no_cache, self._layers = compat.without_cache(module), list(module.modules())[1:]
        self._layouts: dict[bool, Layout | str] = {}
        self._latest: tuple[torch.Tensor, int, Arrangement] | None = None
        self._timing = timing
        self.takes_regrouped = True  # Once a regrouped batch has had to run padded, no more are made.

    # What is exact

    @cached_property
    def probe(self) -> LayoutProbe:
        longest = self.span if self.span >= _SHORTEST_PROBE else self.max_width
        return LayoutProbe(self._trainer, self.root, self.module, self.traits, longest)

    def try_layouts(self) -> None:
        """Outside of any forward pass, try each layout that a call may need."""
        self._layouts[True] = flat = self._try(flat=True)
        suffices = isinstance(flat, Layout) and flat.padding_token and self.span == self.max_width == sys.maxsize
        if not suffices:
            self._layouts[False] = self._try(flat=False)

    def _try(self, flat: bool) -> Layout | str:
        if self.root is self._trainer.model and architectures.uses_neftune(self._trainer):
            return "NEFTune scales its noise by a batch's width"
        if flat and not compat.replaces_attention():
            return "that needs transformers 4.53 or later"
        if flat and self.span < _SHORTEST_PROBE:
            return "the model's sliding window is too short"
        if not flat and self._trainer.is_fsdp_enabled:
            return "under FSDP every process must make the same number of passes"
        try:
            with trying(self._trainer, self.root):
                return self.probe.layout(flat)
        except NotExact as error:
            return str(error)

    def layouts(self, rows: Sequence[Row]) -> dict[bool, Layout]:
        """Those that these rows need, by whether they are flat. Raises `NotExact` if one of them is not exact."""
        try:
            flat = self._layout(True, rows)
        except NotExact as error:
            self._messages.why_not_flat = str(error)
            return {False: self._layout(False, rows)}
        if max(map(len, rows)) <= self.span:
            return {True: flat}
        self._messages.why_not_flat = f"some are longer than the sliding window ({self.span})"
        return {True: flat, False: self._layout(False, rows)}

    def _layout(self, flat: bool, rows: Sequence[Row]) -> Layout:
        if isinstance(layout := self._layouts[flat], str):
            raise NotExact(layout)
        if not layout.left and any(row.start or row.starts_on_padding for row in rows):
            raise NotExact("the model's output depends on padding on the left")
        if not layout.padding_token and any(row.starts_on_padding for row in rows):
            raise NotExact("a row's first label is predicted from padding, so set it to -100")
        return layout

    @property
    def has_flat_layout(self) -> bool:
        return isinstance(self._layouts[True], Layout)

    def is_causal(self) -> bool:
        return self.probe.is_causal

    def check_widths(self, batches: Sequence[Batch]) -> None:
        widest = max(batch["input_ids"].shape[1] for batch in batches)
        if widest > self.max_width or ("position_ids" in batches[0] and self._has_dynamic_rope):
            raise NotExact(f"the model's attention changes with a batch's width beyond {self.max_width} tokens")

    def sharing(self, layout: Layout) -> Sharing:
        has_kernel = layout.kernel is not None and (self._trainer.args.bf16 or self._trainer.args.fp16)
        has_kernel = has_kernel or "flash" in (getattr(self.module.config, "_attn_implementation", None) or "")
        return Sharing(
            None if has_kernel else self.traits.hidden_size, not (self._has_dropout and self.module.training)
        )

    def _arranged(self, batch: Batch, layout: Layout | None = None, in_one_pass: bool = False) -> Arrangement:
        """In the given layout, or else in the best that is exact for the whole batch."""
        if layout is None:
            self.check_widths([batch])
            if not (rows := real_rows(batch, with_padding_token=False)):
                raise NotExact("a batch is all padding")
            layouts = self.layouts(rows)
            layout = layouts.get(False) or layouts[True]
        rows = real_rows(batch, layout.padding_token)
        if layout.flat:
            if max(map(len, rows)) > self.span:
                raise NotExact(f"a row is longer than the sliding window ({self.span})")
            tree = as_tree(batch, rows, layout, self.sharing(layout), self.traits.hidden_size)
            if tree.tokens > self.max_width:
                raise NotExact(f"the model's attention changes beyond {self.max_width} tokens")
            return tree
        # DDP refuses a parameter that reentrant checkpointing gives two gradients in one pass.
        if in_one_pass or (self._trainer.args.world_size > 1 and self.module.is_gradient_checkpointing):
            return in_groups(batch, [Group(tuple(rows), False, 0)], layout, self.traits)
        groups = by_length(rows, batch["input_ids"].numel(), self.traits.hidden_size, self._trainer.args.device)
        return in_groups(batch, groups, layout, self.traits)

    # What is faster

    def is_worth(self, tokens: int, padded: int) -> bool:
        return tokens <= padded * self._timing.shares.get(self._timing.name, _MOST_TOKENS)

    def time_once(self, batch: Batch, forward: Callable[..., Any] | None = None) -> None:
        """On the first batch that has something to skip. If that is slower, a later one has to skip that much more."""
        trainer, (shares, name) = self._trainer, self._timing
        # A clock must not decide a run that is to be reproducible, and FSDP's processes must make the same passes.
        may_time = not (name in shares or trainer.args.full_determinism or trainer.is_fsdp_enabled)
        if not may_time or self.module.device.type not in speed_trial.TIMED_DEVICES:
            return
        share = self._arranged(batch).tokens / batch["input_ids"].numel()
        if share > _MOST_TOKENS:
            return
        forward, device, traits = (
            forward or self.module.forward,
            self.module.get_input_embeddings().weight.device,
            self.traits,
        )
        inputs = {key: on_device(value, device) for key, value in batch.items()} | self._no_cache
        autocast = self._trainer.accelerator.autocast()
        with evaluating(self.module), fork_rng(device), autocast, compat.attention_restored(traits.configs):
            slowdown = speed_trial.slowdown(
                lambda: self._arranged(batch).run(forward, traits, device, self._no_cache),
                lambda: forward(**inputs),
                device,
            )
        shares[name] = _MOST_TOKENS if slowdown is None else share / slowdown
        if slowdown is not None:
            self._messages.is_slower(slowdown, shares[name])

    # A call

    @contextmanager
    def replaced(self, layout: Layout | None = None, regrouped: bool = False) -> Iterator[None]:
        """Around a micro-batch's forward and backward passes.

        A `layout` is given where the labels have decided it. A `regrouped` batch was made from a window's rows for that
        layout, and is laid out whatever it saves.
        """
        forward = self.module.forward
        with ExitStack() as until_end:

            def replacement(*args: Any, **kwargs: Any) -> Any:
                inputs = dict(zip(("input_ids",), args, strict=False)) | kwargs
                with untraced():
                    outputs = self._laid_out(forward, inputs, layout, regrouped, until_end) if len(args) < 2 else None
                if outputs is not None:
                    return as_rows_of(inputs["input_ids"], outputs)
                with compat.attention_restored(self.traits.configs):
                    return forward(*args, **kwargs)

            until_end.callback(setattr, self, "_latest", None)
            with compat.forward_replaced(self.module, replacement):
                yield

    def _laid_out(
        self, forward: Any, inputs: Mapping[str, Any], layout: Layout | None, regrouped: bool, until_end: ExitStack
    ) -> Any:
        """The outputs, or `None` if the call is to run as it is."""
        self._latest = None
        if not self.reads.may_skip:
            return None
        try:
            batch, options = _parsed(inputs)
            arrangement = self._arranged(batch, layout, in_one_pass=regrouped)
            if not regrouped:
                self.time_once(batch, forward)
            is_worth = regrouped or self.is_worth(arrangement.tokens, arrangement.index.numel())
            if not is_worth:
                self._messages.has_nothing_to_skip()
            if not (is_worth and self.reads.allows_this_call(bool(arrangement.is_padding.any()))):
                return None
            watched = hooks_only_looking(self._layers, can_abort=not self._trainer.is_fsdp_enabled)
            with watched, self.reads.inner.noting(makes_outputs=False):
                outputs = arrangement.run(forward, self.traits, inputs["input_ids"].device, options | self._no_cache)
            with self.reads.inner.noting(makes_outputs=True):
                outputs = arrangement.padded(outputs, partial(self._spread, arrangement, until_end))
        except NotExact as error:
            if torch.is_grad_enabled():  # Generating text makes calls that can't be laid out, as a matter of course.
                self._messages.leaves_padding(str(error))
            self.takes_regrouped &= not regrouped
            return None
        hidden = outputs["last_hidden_state"]
        self._latest = None if hidden.is_inference() else (hidden, hidden._version, arrangement)
        if not regrouped and not self.reads.is_trying:
            self._messages.saves(arrangement.is_flat, arrangement.tokens, arrangement.index.numel(), "call")
        return outputs

    def _spread(self, arrangement: Arrangement, until_end: ExitStack, states: torch.Tensor) -> torch.Tensor:
        if states.requires_grad and arrangement.is_flat:  # The backward pass may run the layers again.
            states.register_hook(lambda _: until_end.enter_context(compat.attention_replaced(self.traits.configs)))
        padded = states.index_select(0, on_device(arrangement.index.flatten(), states.device))
        return self.reads.inner.watched(self.reads.watched(padded, arrangement.is_padding))

    def tokens_of(self, states: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        """For a slice of the latest call's hidden states: each position's computed token, and which are padding."""
        if self._latest is None or not torch.is_tensor(states) or states.ndim != 3:
            return None
        hidden, version, arrangement = self._latest
        size, (row_stride, column_stride, last_stride) = hidden.shape[-1], states.stride()
        shares_memory = states.untyped_storage().data_ptr() == hidden.untyped_storage().data_ptr()
        has_whole_vectors = states.shape[-1] == size and last_stride == 1
        steps = row_stride, column_stride, int(states.storage_offset())
        if not (shares_memory and states._version == version and has_whole_vectors) or any(n % size for n in steps):
            return None
        view = states.shape[:2], (steps[0] // size, steps[1] // size), steps[2] // size
        index, is_padding = (
            each.as_strided(*view).contiguous() for each in (arrangement.index, arrangement.is_padding)
        )
        return None if is_padding.all() else (index, is_padding)


def _parsed(inputs: Mapping[str, Any]) -> tuple[Batch, dict[str, Any]]:
    """A call's by-token inputs in main memory, and its other options. Raises if any of those can't be handed on."""
    given = {key: value for key, value in inputs.items() if value is not None}
    options = {key: value for key, value in given.items() if key not in BY_TOKEN}
    for key, value in options.items():
        if key not in _HARMLESS_KEYWORDS and value is not _HARMLESS_VALUES.get(key):
            raise NotExact(f"the model is called with {key}")
    columns = {key: given[key] for key in BY_TOKEN if key in given}
    ids = columns.get("input_ids")
    if not torch.is_tensor(ids) or ids.ndim != 2 or any(getattr(x, "shape", 0) != ids.shape for x in columns.values()):
        raise NotExact("the model's inputs don't have one entry for each token")
    return dict(zip(columns, on_host(list(columns.values())), strict=True)), options
