"""Apply a function to a stream of tasks in order, on all cores once that pays."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import torch

from looptrainer._utils.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")
_SECONDS_ALONE, _MOST_WORKERS = 0.5, 16
_function: Callable[[Any], Any]  # In a worker, this is what it applies.


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the job decides what it means.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    torch.set_num_threads(1)

    def end_with_parent() -> None:
        """The pool sends SIGTERM when another worker has died. One from anyone else is meant for the job."""
        while os.getppid() == parent:
            if (sent := signal.sigtimedwait({signal.SIGTERM}, 1)) and sent.si_pid == parent:
                break
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _apply(task: Any) -> Any:
    return _function(task)


def _cores() -> int:
    """Only a forked worker starts quickly and shares the tokenizer, and only Linux forks safely."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if can_fork else 1


def in_parallel(function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
    """Only a few tasks are taken ahead, so that memory doesn't grow with their number."""
    remaining, cores, deadline = iter(tasks), _cores(), time.monotonic() + _SECONDS_ALONE
    for task in remaining:
        yield function(task)
        if cores > 1 and time.monotonic() > deadline:
            break
    else:
        return
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _start, (function, os.getpid()))
    waiting: deque[Future[R]] = deque()
    try:
        for task in remaining:
            waiting.append(pool.submit(_apply, task))
            if len(waiting) > 2 * cores:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool:
        raise UsageError("A process that tokenizes rows was killed, perhaps for lack of memory. Start again.") from None
    finally:
        pool.shutdown(cancel_futures=True)
