"""`FinetuneProgress`, and the channel between a job's thread and the rest of the program."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from looptrainer._utils.logging import logger

State = Literal["ready", "loading", "training", "completed", "stopped", "cancelled", "failed"]
Request = Literal["stopped", "cancelled"]
T = TypeVar("T")
POLL_SECONDS = 0.1  # A waiting thread looks for a stop request this often.


@dataclass(frozen=True, kw_only=True)
class FinetuneProgress:
    """A snapshot of a job's progress. A figure that is not known yet is `None`.

    Attributes:
        state: `ready` before `start()`; then `loading` and `training`; at last `completed`, `stopped`,
            `cancelled` or `failed`.
        message: What the job is doing, or how it ended.
        step, total_steps, epoch: Updates made and planned, and passes over the data. A resume counts on.
        loss, learning_rate, grad_norm: Their values at the last logged step.
        tokens: The tokens trained on so far, on all processes, without padding.
        tokens_per_second: The mean rate since this run's first step began.
        eval_loss: The loss of the last evaluation.
        best_step, best_eval_loss: At the end, the step and the loss of the written model if it was chosen by that loss.
        elapsed: Seconds since `start()`, and those that led to the checkpoint that was resumed.
        eta: Seconds to the last step, at this run's pace or, until its first step, the resumed one's.
        error: The traceback of a failure.
    """

    state: State = "ready"
    message: str = "Not started"
    step: int = 0
    total_steps: int | None = None
    epoch: float = 0.0
    loss: float | None = None
    learning_rate: float | None = None
    grad_norm: float | None = None
    tokens: int = 0
    tokens_per_second: float | None = None
    eval_loss: float | None = None
    best_step: int | None = None
    best_eval_loss: float | None = None
    elapsed: float = 0.0
    eta: float | None = None
    error: str | None = None


class StopRequested(BaseException):
    """Unwinds the job's thread after a request to stop. Not an `Exception`, which libraries would catch."""


class ProgressChannel:
    """Carries progress out of the job's thread, and stop requests into it.

    It takes no lock, so a signal handler may use it.

    Attributes:
        previous_seconds: The time spent before the checkpoint that was resumed.
    """

    def __init__(self, callbacks: list[Callable[[FinetuneProgress], object]]) -> None:
        self._callbacks, self._began = callbacks, time.monotonic()
        self._requests: set[Request] = set()
        self._failed: set[int] = set()
        self.progress, self.previous_seconds = FinetuneProgress(), 0.0

    @property
    def elapsed(self) -> float:
        return self.previous_seconds + time.monotonic() - self._began

    @property
    def request(self) -> Request | None:
        if "cancelled" in self._requests:
            return "cancelled"
        return "stopped" if self._requests else None

    def request_stop(self, request: Request) -> None:
        self._requests.add(request)

    def check(self) -> None:
        """Raise `StopRequested` if a stop has been requested."""
        if self._requests:
            raise StopRequested

    def publish(self, **changes: Any) -> None:
        self.progress = progress = replace(self.progress, **changes, elapsed=self.elapsed)
        for callback in list(self._callbacks):
            try:
                callback(progress)
            except BaseException:  # Even sys.exit() is no reason to lose a run.
                if id(callback) not in self._failed:
                    self._failed.add(id(callback))
                    logger.exception("A progress callback raised. The job goes on, and reports no more of its errors.")

    def download(self, fetch: Callable[[], T]) -> T:
        """Return `fetch()`, which runs in another thread. A download can't be interrupted, so a stop abandons it."""
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(fetch())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=work, name="looptrainer download", daemon=True).start()
        while not wait([outcome], POLL_SECONDS).done:
            self.check()
        return outcome.result()
