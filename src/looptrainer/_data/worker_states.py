"""Collects a stream's position from the dataloader's workers, each of which reads its own copy of the stream."""

from __future__ import annotations

import multiprocessing
import pickle
import queue
from collections.abc import Iterator
from typing import Any

from looptrainer._utils import codec


class WorkerStateSender:
    """Runs in a worker, and reports the stream's state after each batch."""

    def __init__(self, channel: Any, source: Any) -> None:
        self._channel, self._source, self._batches = channel, source, 0

    def send(self, worker: int) -> None:
        self._channel.cancel_join_thread()  # A worker must be able to exit with reports unread.
        self._batches += 1
        state = self._source.state_dict()
        if codec.can_encode(state):
            # Bytes outlive the worker, which a tensor in shared memory would not.
            self._channel.put(pickle.dumps((worker, self._batches, state)))


class WorkerStateQueue:
    """Runs in the training process, and combines the workers' reports into positions of the pass.

    Workers take turns, so their states after each one's nth batch describe one point in the pass. A position is a
    dict of the workers' `states` and the number of `batches` that each had made.
    """

    def __init__(self, dataloader: Any, unit: int, head: int, start: dict[str, Any] | None) -> None:
        """`unit` worker batches make one batch of the pass. Each worker's first `head` batches are not counted."""
        workers = dataloader.num_workers
        self.channel = (dataloader.multiprocessing_context or multiprocessing).Queue()
        self._unit, self._head = unit, head
        self._states = list(start["states"]) if start else [None] * workers
        self._batches = list(start["batches"]) if start else [0] * workers
        self._waiting: list[list[Any]] = [[] for _ in range(workers)]

    def positions(self, drawn: int) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each newly known position, with the index of the batch that starts there."""
        while True:
            try:
                # Only our own workers write to this queue.
                worker, count, state = pickle.loads(self.channel.get_nowait())
            except queue.Empty:
                break
            if count > self._head:
                self._waiting[worker].append(state)
        # Once the next round has been handed out, a worker that has reported nothing for it has run out of rows.
        while any(self._waiting) and sum(self._batches) + len(self._waiting) <= drawn * self._unit:
            for worker, states in enumerate(self._waiting):
                if states:
                    self._states[worker] = states.pop(0)
                    self._batches[worker] += 1
            batch, partial = divmod(sum(self._batches), self._unit)
            if not partial and not any(0 < count < self._unit for count in self._batches):
                yield batch, {"states": list(self._states), "batches": list(self._batches)}
