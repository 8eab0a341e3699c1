"""What the loop adds to a dataloader's worker processes."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.data import get_worker_info

from looptrainer import compat
from looptrainer._data.chance import Dice, States
from looptrainer._data.relay import Sender
from looptrainer._shadow import shadow


class Workers:
    """Learns whether workers draw random numbers. Only then does a resume have to load every row again."""

    def __init__(self) -> None:
        self._drew = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()

    @property
    def drew(self) -> bool:
        return bool(self._drew)

    def note_draws(self) -> None:
        self._drew.fill_(True)

    @contextmanager
    def starting(self, dataloader: Any, sender: Sender | None) -> Iterator[None]:
        """Workers take copies of these two functions when they start."""
        inside = _InWorker(dataloader.worker_init_fn, dataloader.collate_fn, self._drew, sender)
        start = partial(_start_shielded, os.getpid(), inside.start)
        with shadow(dataloader, "worker_init_fn", start), shadow(dataloader, "collate_fn", inside.collate):
            yield


def shielded(trainer: Any, dataloader: Any) -> AbstractContextManager[None]:
    """For an evaluation during training, whose workers have to outlive a signal too."""
    parts = compat.anatomy(trainer, dataloader) if trainer.is_in_train else None
    if parts is None or not parts.workers:
        return nullcontext()
    return shadow(parts.core, "worker_init_fn", partial(_start_shielded, os.getpid(), parts.core.worker_init_fn))


class _InWorker:
    def __init__(self, start: Any, collate: Any, drew: torch.Tensor, sender: Sender | None) -> None:
        self._start, self._collate, self._drew, self._sender = start, collate, drew, sender
        self._worker = 0
        self._dice: Dice | None = None
        self._states: States = {}

    def start(self, worker: int) -> None:
        self._worker = worker
        if self._start is not None:
            self._start(worker)
        if (info := get_worker_info()) is not None:
            self._dice = Dice({**compat.named_parts("dataset", info.dataset), **compat.named_parts("c", self._collate)})
            self._states = self._dice.states()

    def collate(self, rows: Any) -> Any:
        batch = self._collate(rows)
        if self._sender is not None:
            self._sender.send(self._worker)
        if self._dice is not None:
            self._dice.search()
            if self._dice.states() != self._states:
                self._drew.fill_(True)
                self._dice = None
        return batch


def _start_shielded(owner: int, start: Any, worker: int) -> None:
    _outlive_signals(owner)
    if start is not None:
        start(worker)


def _outlive_signals(owner: int) -> None:
    """A terminal or a cluster signals the whole job. A worker that died of it would fail the step being finished."""
    signal.signal(signal.SIGINT, lambda number, frame: None)
    if sys.platform != "linux":  # elsewhere the sender can't be told, and the owner must be able to end a worker
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def obey_owner() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != owner:
            pass
        os._exit(0)

    threading.Thread(target=obey_owner, daemon=True).start()
