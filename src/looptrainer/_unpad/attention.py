"""Attention over a prefix tree, in which each token sees its own row's earlier tokens and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from looptrainer import compat
from looptrainer._unpad.host import on_device
from looptrainer._unpad.tree import PrefixTree

# Pairs of a query and a key, times the hidden size, that take as long as one more call of the attention function.
_CALL_COST = {"cpu": 2**19, "other": 2**28}
_PAIRS_PER_GATHERED_KEY = 16


class Block(NamedTuple):
    """The queries `start:stop`, whose keys are those at `prefix` and then their own."""

    start: int
    stop: int
    prefix: torch.Tensor
    is_one_chain: bool = True

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_plainly_causal(self) -> bool:
        return self.is_one_chain and not len(self.prefix)

    @property
    def cost(self) -> float:
        pairs = self.size**2 / 2 if self.is_plainly_causal else self.size * (len(self.prefix) + self.size)
        return pairs + _PAIRS_PER_GATHERED_KEY * len(self.prefix)


def merged(chains: Sequence[Block], call_cost: float) -> list[Block]:
    """Neighbours are masked from each other in one call, where that wastes less than a call of their own."""
    blocks = list(chains[:1])
    for chain in chains[1:]:
        both = blocks[-1]._replace(stop=chain.stop, is_one_chain=False)
        blocks[-1:] = [both] if both.cost <= blocks[-1].cost + chain.cost + call_cost else [blocks[-1], chain]
    return blocks


class _Plan:
    """What all layers on one device need to attend block by block."""

    def __init__(self, tree: PrefixTree, blocks: Sequence[Block], device: torch.device) -> None:
        keys = [torch.cat([block.prefix, torch.arange(block.start, block.stop)]) for block in blocks]
        self._tree, self._device, self.blocks = tree, device, blocks
        self.query_sizes, self.key_sizes = [block.size for block in blocks], list(map(len, keys))
        self._keys = on_device(torch.cat(keys), device)
        self._masks: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def gathered(self, states: torch.Tensor, dim: int) -> torch.Tensor:
        """The keys or values of one block after another."""
        return states if len(self._keys) == len(self._tree) else states.index_select(dim, self._keys)

    def mask(self, number: int, dtype: torch.dtype) -> torch.Tensor:
        """It is additive, or each layer would convert it and keep its own copy for the backward pass."""
        if (number, dtype) not in self._masks:
            keys = self._keys.split(self.key_sizes)[number]
            queries = keys[-self.query_sizes[number] :, None]
            hidden = (keys > queries) | (queries >= self._ends[keys])
            mask = torch.zeros(hidden.shape, dtype=dtype, device=self._device)
            self._masks[number, dtype] = mask.masked_fill_(hidden, torch.finfo(dtype).min)[None, None]
        return self._masks[number, dtype]

    @cached_property
    def _ends(self) -> torch.Tensor:
        return on_device(self._tree.ends, self._device)

    @cached_property
    def boundaries(self) -> tuple[torch.Tensor, torch.Tensor, int, int]:
        """As a variable-length kernel takes them."""
        sizes = self.query_sizes, self.key_sizes
        queries, keys = (on_device(torch.tensor([0, *accumulate(x)], dtype=torch.int32), self._device) for x in sizes)
        return queries, keys, max(self.query_sizes), max(self.key_sizes)


class TreeAttention:
    """Stands in for a layer's attention function.

    A variable-length kernel is called once, with each chain as one of its sequences. Without a kernel, the model's own
    function is called for each of a few blocks.
    """

    def __init__(self, tree: PrefixTree, kernel: Callable[..., Any] | None, hidden_size: int | None) -> None:
        """Without a `hidden_size` to estimate their cost by, no blocks are merged."""
        self._tree, self._kernel = tree, kernel
        chains = [Block(start, stop, tree.prefix(start)) for start, stop in tree.chains]

        @cache
        def plan(device: torch.device, merges: bool) -> _Plan:
            cost = _CALL_COST["cpu" if device.type == "cpu" else "other"]
            return _Plan(tree, merged(chains, cost / hidden_size) if merges and hidden_size else chains, device)

        self._plan = plan

    def __call__(
        self, name: str | None, module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **more: Any
    ) -> tuple[torch.Tensor, None]:
        tree = self._tree
        if attention_mask is not None or any((x.shape[0], x.shape[2]) != (1, len(tree)) for x in (query, key)):
            raise RuntimeError("the model's attention has a mask or keys of its own, which unpad=True can't divide")
        if more.get("sliding_window") and more["sliding_window"] < max(map(len, tree.paths)):
            raise RuntimeError("the model has a sliding window that unpad=True didn't find in its configuration")
        if "flash" in (name or ""):
            output = self._with_flash_attention(
                compat.attention_function(name, module), module, query, key, value, more
            )
        elif self._kernel is not None and name == "sdpa" and _suits_kernel(query, value, more):
            output = self._with_kernel(self._kernel, query, key, value, more.get("scaling"))
        else:
            output = self._by_blocks(name, module, query, key, value, more)
        if tree.blind:  # They come last. Attention to nothing gives zeros.
            output = torch.cat([output[:, : tree.blind[0]], torch.zeros_like(output[:, tree.blind[0] :])], 1)
        return output, None

    def _by_blocks(self, name: str | None, module: Any, query: Any, key: Any, value: Any, more: Any) -> torch.Tensor:
        plan, attend, outputs = self._plan(query.device, True), compat.attention_function(name, module), []
        keys, values = (plan.gathered(each, 2).split(plan.key_sizes, 2) for each in (key, value))
        for number, queries in enumerate(query.split(plan.query_sizes, 2)):
            needs_mask = name != "sdpa" or not plan.blocks[number].is_plainly_causal
            mask = plan.mask(number, value.dtype) if needs_mask else None
            # A layer that has got no mask may ask for a causal one, which torch would align with the first key.
            options = more | {"is_causal": False} if needs_mask and more.get("is_causal") else more
            outputs.append(attend(module, queries, keys[number], values[number], mask, **options)[0])
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    def _with_kernel(self, kernel: Callable[..., Any], query: Any, key: Any, value: Any, scale: Any) -> torch.Tensor:
        plan, heads_per_key = self._plan(query.device, False), query.shape[1] // key.shape[1]
        # Under autocast, rotary embeddings leave queries and keys in float32.
        query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
        key, value = (plan.gathered(each, 0).repeat_interleave(heads_per_key, dim=1) for each in (key, value))
        output: torch.Tensor = kernel(query.contiguous(), key, value, *plan.boundaries, scale=scale)
        return output[None]

    def _with_flash_attention(self, attend: Any, module: Any, query: Any, key: Any, value: Any, more: Any) -> Any:
        plan = self._plan(query.device, False)
        names = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
        keywords = more | dict(zip(names, plan.boundaries, strict=True))
        return attend(module, query, plan.gathered(key, 2), plan.gathered(value, 2), None, **keywords)[0]


def _suits_kernel(query: torch.Tensor, value: torch.Tensor, more: dict[str, Any]) -> bool:
    size = query.shape[-1]
    plain = not more.get("dropout") and all(more.get(name) is None for name in ("softcap", "position_bias", "s_aux"))
    return plain and value.element_size() == 2 and size == value.shape[-1] and size <= 128 and size % 8 == 0
