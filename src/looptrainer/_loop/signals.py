"""SIGTERM and Ctrl-C, held back until the step is done and saved."""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from looptrainer import compat
from looptrainer._utils.logging import logger

HELD = (signal.SIGTERM, signal.SIGINT)


class Signals:
    """Our handlers, and the ones that they stand in for.

    Attributes:
        pending: The signal that has arrived and not been delivered.
    """

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._process: int | None = None
        self.pending: int | None = None

    def hold(self) -> None:
        """From now on. Python lets only the main thread set handlers."""
        if self._process is not None:
            return
        self._process = os.getpid()
        if threading.current_thread() is threading.main_thread():
            for number in HELD:
                if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    self._previous[number] = previous
                    signal.signal(number, self._arrived)

    def release(self) -> None:
        """Put the earlier handlers back, unless someone has set another since."""
        for number, previous in self._previous.items():
            if number not in HELD or signal.getsignal(number) == self._arrived:
                signal.signal(number, previous)
        self._previous, self._process = {}, None

    def stops_gracefully(self, number: int) -> bool:
        """With `enable_jit_checkpoint`, the user has asked for `train()` to save and return."""
        return compat.is_jit_handler(self._previous.get(number))

    def deliver(self, number: int) -> None:
        """Do what the signal would have done. If that is a handler of the user's which returns, so does this."""
        self.pending = None
        handler = self._previous.get(number, signal.getsignal(number))
        if callable(handler):
            handler(number, sys._getframe(1))
        elif handler == signal.SIG_DFL:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            if number in self._previous:
                signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
            raise SystemExit(128 + number)  # A container's first process doesn't die of a signal.

    def _arrived(self, number: int, frame: FrameType | None) -> None:
        forked = os.getpid() != self._process  # A child inherits this handler, but has no step to finish.
        if forked or (number == signal.SIGINT and self.pending is not None):
            if number in self._previous:
                self.deliver(number)
        elif self.pending is None:
            self.pending = number
            self._ignore_dying_workers()
            at_once = " Press Ctrl-C again to stop at once." if number == signal.SIGINT else ""
            with suppress(RuntimeError):  # The signal may have cut into another write.
                logger.warning(f"{signal.Signals(number).name}: finishing this step first.{at_once}")

    def _ignore_dying_workers(self) -> None:
        """torch raises, wherever the main thread is, when a dataloader's worker dies of the same signal."""
        if sys.platform != "win32" and is_worker_watch(handler := signal.getsignal(signal.SIGCHLD)):
            self._previous[signal.SIGCHLD] = handler
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def is_worker_watch(handler: Any) -> bool:
    """Whether this is the SIGCHLD handler with which torch notices that a worker has died."""
    return getattr(handler, "__module__", None) == "torch.utils.data._utils.signal_handling"
