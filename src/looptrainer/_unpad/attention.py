"""Keep attention within each example, when several examples are concatenated into one flat row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from looptrainer import compat
from looptrainer._unpad.rows import Row


class PerExampleAttention:
    """An attention function for a flat row.

    It calls the model's usual attention function once per example, or a variable-length `kernel` once for all.
    """

    def __init__(self, rows: Sequence[Row], kernel: Callable[..., Any] | None) -> None:
        # A padding token on the left may attend to nothing, for which attention gives zeros.
        self._lengths: list[int] = []
        self._attends: list[bool] = []
        for row in rows:
            if row.starts_on_padding:
                self._lengths += [1, len(row) - 1]
                self._attends += [False, True]
            else:
                self._lengths.append(len(row))
                self._attends.append(True)
        self._kernel = kernel if all(self._attends) else None
        self._boundaries: dict[torch.device, torch.Tensor] = {}

    def __call__(
        self, name: str | None, module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **more: Any
    ) -> tuple[torch.Tensor, None]:
        total = sum(self._lengths)
        if attention_mask is not None or any((each.shape[0], each.shape[2]) != (1, total) for each in (query, key)):
            raise RuntimeError("the model's attention has a mask or keys of its own, which unpad=True can't divide")
        if (more.get("sliding_window") or total) < max(self._lengths):
            raise RuntimeError("the model has a sliding window that unpad=True didn't find in its configuration")
        if self._kernel is not None and name == "sdpa" and self._suits_kernel(query, value, more):
            return self._run_kernel(self._kernel, query, key, value, more.get("scaling")), None
        attend, outputs = compat.attention_function(name, module), []
        causal_mask = None if name == "sdpa" else self._causal_mask(query)
        examples = zip(self._attends, *(each.split(self._lengths, dim=2) for each in (query, key, value)), strict=True)
        for attends, queries, keys, values in examples:
            length = queries.shape[2]
            mask = None if causal_mask is None else causal_mask[..., :length, :length]
            output = attend(module, queries, keys, values, mask, **more)[0]
            outputs.append(output if attends else torch.zeros_like(output))
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0], None

    def _causal_mask(self, query: torch.Tensor) -> torch.Tensor:
        longest = max(self._lengths)
        return query.new_full((1, 1, longest, longest), torch.finfo(query.dtype).min).triu_(1)

    @staticmethod
    def _suits_kernel(query: torch.Tensor, value: torch.Tensor, more: dict[str, Any]) -> bool:
        size = query.shape[-1]
        plain = not more.get("dropout") and all(more.get(name) is None for name in ("softcap", "position_bias"))
        return plain and value.element_size() == 2 and size == value.shape[-1] and size <= 128 and size % 8 == 0

    def _run_kernel(self, kernel: Callable[..., Any], query: Any, key: Any, value: Any, scale: Any) -> torch.Tensor:
        if query.device not in self._boundaries:
            self._boundaries[query.device] = boundaries(self._lengths, query.device)
        bounds, longest, heads_per_key = (
            self._boundaries[query.device],
            max(self._lengths),
            query.shape[1] // key.shape[1],
        )
        # Under autocast, rotary embeddings leave queries and keys in float32.
        query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
        key, value = (each.repeat_interleave(heads_per_key, dim=1) for each in (key, value))
        output: torch.Tensor = kernel(query.contiguous(), key, value, bounds, bounds, longest, longest, scale=scale)
        return output[None]


def flash_keywords(config: Any, lengths: Sequence[int], device: torch.device) -> dict[str, Any]:
    """What tells FlashAttention where the examples of a flat row begin; nothing for any other attention."""
    if "flash" not in (config._attn_implementation or ""):
        return {}
    bounds, longest = boundaries(lengths, device), max(lengths)
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def boundaries(lengths: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
