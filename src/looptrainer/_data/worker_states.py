"""The position of a stream that is read by workers, each of which has a copy of its own."""

from __future__ import annotations

import multiprocessing
import pickle
import queue
from collections.abc import Iterator
from typing import Any

from looptrainer._utils import codec


class WorkerStateSender:
    """In a worker: report the stream's state after each batch."""

    def __init__(self, channel: Any, source: Any) -> None:
        self._channel, self._source, self._batches = channel, source, 0

    def send(self, worker: int) -> None:
        self._channel.cancel_join_thread()  # a worker must be able to exit with reports unread
        self._batches += 1
        state = self._source.state_dict()
        if codec.can_encode(state):
            self._channel.put(pickle.dumps((worker, self._batches, state)))  # as bytes, which outlive the worker


class WorkerStateQueue:
    """Workers take turns, so the states after their nth batches are a position of the whole pass.

    A position is a dict: `states` for the workers, and the number of `batches` that each had made.
    """

    def __init__(self, dataloader: Any, unit: int, head: int, start: dict[str, Any] | None) -> None:
        """`unit` of the workers' batches make one of the pass. Each first makes `head` that are no part of it."""
        workers = dataloader.num_workers
        self.channel = (dataloader.multiprocessing_context or multiprocessing).Queue()
        self._unit, self._head = unit, head
        self._states = list(start["states"]) if start else [None] * workers
        self._batches = list(start["batches"]) if start else [0] * workers
        self._waiting: list[list[Any]] = [[] for _ in range(workers)]

    def positions(self, drawn: int) -> Iterator[tuple[int, dict[str, Any]]]:
        """Those that have become known, each with the batch that it is the start of."""
        while True:
            try:
                worker, count, state = pickle.loads(self.channel.get_nowait())  # from our own worker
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
