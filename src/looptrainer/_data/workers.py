"""Hooks in a dataloader's workers, which detect random draws, report a stream's state and ignore signals."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import get_worker_info

from looptrainer import compat
from looptrainer._data.loader_parts import loader_parts, named_parts
from looptrainer._data.worker_states import WorkerStateSender
from looptrainer._utils.rng_tracker import RNGTracker, States

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class Workers:
    """Detects whether workers draw random numbers. Only then does a resume have to load every row again."""

    def __init__(self) -> None:
        self._drew = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()

    @property
    def drew(self) -> bool:
        return bool(self._drew)

    def note_draws(self) -> None:
        self._drew.fill_(True)

    @contextmanager
    def starting(self, dataloader: Any, sender: WorkerStateSender | None) -> Iterator[None]:
        """Install the hooks in the workers that start inside this block."""
        hooks = _InWorker(dataloader.worker_init_fn, dataloader.collate_fn, self._drew, sender)
        start = partial(_start_ignoring_signals, os.getpid(), hooks.start)
        with compat.workers_started_with(dataloader, start, hooks.collate):
            yield


def ignoring_signals(trainer: LoopTrainer, dataloader: Any) -> AbstractContextManager[None]:
    """Make an evaluation's workers ignore signals during training, as the training data's workers do."""
    parts = loader_parts(trainer, dataloader) if trainer.is_in_train else None
    if parts is None or not parts.workers:
        return nullcontext()
    return compat.workers_started_with(
        parts.core, partial(_start_ignoring_signals, os.getpid(), parts.core.worker_init_fn)
    )


class _InWorker:
    """Wraps `worker_init_fn` and `collate_fn`. Each worker gets its own copy."""

    def __init__(self, start: Any, collate: Any, drew: torch.Tensor, sender: WorkerStateSender | None) -> None:
        self._start, self._collate, self._drew, self._sender = start, collate, drew, sender
        self._worker = 0
        self._rng: RNGTracker | None = None
        self._states: States = {}

    def start(self, worker: int) -> None:
        self._worker = worker
        if self._start is not None:
            self._start(worker)
        if (info := get_worker_info()) is not None:
            self._rng = RNGTracker({**named_parts("dataset", info.dataset), **named_parts("c", self._collate)})
            self._states = self._rng.states()

    def collate(self, rows: Any) -> Any:
        batch = self._collate(rows)
        if self._sender is not None:
            self._sender.send(self._worker)
        if self._rng is not None:
            self._rng.search()
            if self._rng.states() != self._states:
                self._drew.fill_(True)
                self._rng = None
        return batch


def _start_ignoring_signals(trainer_pid: int, start: Any, worker: int) -> None:
    _ignore_outside_signals(trainer_pid)
    if start is not None:
        start(worker)


def _ignore_outside_signals(trainer_pid: int) -> None:
    """Ignore signals from anyone but the training process.

    A terminal or a cluster signals the whole job, and a worker that died of that would fail the step being finished.
    """
    signal.signal(signal.SIGINT, lambda number, frame: None)
    # Other systems don't say who sent a signal, and the training process must be able to end a worker.
    if sys.platform != "linux":
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def exit_on_trainer_signal() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != trainer_pid:
            pass
        os._exit(0)

    threading.Thread(target=exit_on_trainer_signal, daemon=True).start()
