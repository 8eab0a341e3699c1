"""Remember which rows of the dataset each batch was made from, to name them if its step goes wrong."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from looptrainer import compat
from looptrainer._data.loader_parts import LoaderParts
from looptrainer._utils.modules import leaves


class _NotingSampler:
    """A batch sampler that also puts each batch's indices into a queue."""

    def __init__(self, sampler: Any, queue: deque[Any]) -> None:
        self._sampler, self._queue = sampler, queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self._queue.clear()
        return map(self._noted, self._sampler)

    def _noted(self, indices: Any) -> Any:
        self._queue.append(indices)
        return indices


class RowIndices:
    """A batch is known by its first tensor, which an override's copy of the batch still has."""

    def __init__(self, parts: LoaderParts) -> None:
        # torchdata's loader keeps the state of its sampler's own iterator.
        is_plain = getattr(parts.core, "in_order", True) and not hasattr(parts.core, "load_state_dict")
        self._has_indices = parts.can_skip and not parts.dispatched and is_plain
        self._queue, self._by_tensor = deque[Any](), WeakIdKeyDictionary()  # type: ignore[no-untyped-call,unused-ignore]

    def noting(self, core: Any) -> AbstractContextManager[None]:
        """Around the first fetch of a pass."""
        if not self._has_indices or core.batch_sampler is None:
            return nullcontext()
        return compat.batch_sampler_replaced(core, _NotingSampler(core.batch_sampler, self._queue))

    def attached(self, batch: Any) -> Any:
        """For each batch that the dataloader yields."""
        if self._queue:
            indices, tensor = self._queue.popleft(), next(filter(torch.is_tensor, leaves(batch)), None)
            if tensor is not None:
                self._by_tensor[tensor] = indices
        return batch

    def of(self, batch: Any) -> Sequence[Any] | None:
        found = (self._by_tensor.get(each) for each in leaves(batch) if torch.is_tensor(each))  # type: ignore[no-untyped-call,unused-ignore]
        indices = next((each for each in found if each is not None), None)
        return None if indices is None else [x.item() if hasattr(x, "item") else x for x in indices]
