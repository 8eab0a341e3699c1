"""Copies the weights and the optimizer's state, for a thread to write while training goes on."""

from __future__ import annotations

import copy
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from looptrainer._utils.modules import leaves


def in_a_thread(work: Callable[[], None]) -> Future[None]:
    """Run `work` in a new thread. An executor won't do, as it takes no work once the main thread has ended."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="looptrainer-save").start()
    return future


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)
    return dense and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _tensors(state: Any) -> list[torch.Tensor] | None:
    """The tensors in `state`, or `None` if any is of a kind that can't be copied byte for byte."""
    tensors = [leaf for leaf in leaves(state) if isinstance(leaf, torch.Tensor)]
    return tensors if all(map(_is_plain, tensors)) else None


class StagingBuffers:
    """Buffers in main memory that every save reuses, because touching new pages takes longer than the copy itself."""

    def __init__(self) -> None:
        self._in_use: list[torch.Tensor] = []
        self._spare: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._reserving: threading.Thread | None = None

    def reserve(self, states: Any) -> None:
        """Allocate the buffers for `states` in a thread, so that the first save is as quick as the rest."""
        storages = {(tensor.device, (s := tensor.untyped_storage()).data_ptr()): s for tensor in _tensors(states) or ()}
        sizes = [storage.nbytes() for storage in storages.values()]

        def fill() -> None:
            for size in sizes:
                self._spare[size].append(torch.zeros(size, dtype=torch.uint8, device="cpu"))

        self._reserving = threading.Thread(target=fill, name="looptrainer-reserve")
        self._reserving.start()

    def await_reserve(self) -> None:
        if self._reserving is not None:
            self._reserving.join()

    def recycle(self) -> None:
        """Make the buffers available again, once the last copy has been written."""
        self.await_reserve()
        self._spare.clear()
        while self._in_use:
            buffer = self._in_use.pop()
            self._spare[len(buffer)].append(buffer)

    def take(self, state: Any) -> Any:
        """Copy `state` into the buffers, keeping tied weights tied. Return `None` if it has special tensors."""
        if (tensors := _tensors(state)) is None:
            return None
        self.await_reserve()
        buffers: dict[tuple[torch.device, int], torch.Tensor] = {}
        copies: dict[int, Any] = {}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            key = tensor.device, storage.data_ptr()
            if key not in buffers:
                raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                buffers[key] = self._buffer(len(raw)).copy_(raw)
            view = torch.empty(0, dtype=tensor.dtype, device="cpu")
            copies[id(tensor)] = view.set_(
                buffers[key].untyped_storage(), int(tensor.storage_offset()), tensor.shape, tensor.stride()
            )
        return copy.deepcopy(state, copies)

    def _buffer(self, size: int) -> torch.Tensor:
        spare = self._spare[size]
        self._in_use.append(spare.pop() if spare else torch.empty(size, dtype=torch.uint8, device="cpu"))
        return self._in_use[-1]
