"""`FinetuneJob`: a fine-tuning in a thread."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from looptrainer._utils.errors import require_extra
from looptrainer.finetune._config import FinetuneConfig, output_folder, without_secrets
from looptrainer.finetune._progress import GLANCE, FinetuneProgress, Halt, Line

Callback = TypeVar("Callback", bound=Callable[[FinetuneProgress], object])
# Jobs share the process's random generators and accelerate's state, so they take turns.
_TURN = threading.Lock()


class FinetuneJob:
    """Fine-tunes in the background. If `output_dir` has a checkpoint of the same job, it goes on from there.

        with FinetuneJob(FinetuneConfig(model=name, data="rows.jsonl", output_dir="out")) as job:
            job.on_progress(print)
            job.start()
            job.wait()

    Leaving the block stops a job that still runs, with a save, and waits until its memory is free.
    """

    def __init__(self, config: FinetuneConfig) -> None:
        if not isinstance(config, FinetuneConfig):
            raise TypeError(f"FinetuneJob takes a FinetuneConfig, not a {type(config).__name__}.")
        require_extra("finetune")
        self._work = import_module("looptrainer.finetune._work")  # torch and TRL, which the config doesn't need
        self._config, self._output_dir = config, output_folder(config)
        self._callbacks: list[Callable[[FinetuneProgress], object]] = []
        self._line, self._starting = Line(self._callbacks), threading.Lock()
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._error_seen = False

    @property
    def output_dir(self) -> Path:
        """Where the model is written."""
        return self._output_dir

    @property
    def progress(self) -> FinetuneProgress:
        """The latest snapshot."""
        return self._line.progress

    def on_progress(self, callback: Callback) -> Callback:
        """Call `callback(progress)` with each new snapshot, in the job's thread. Its errors are only logged."""
        if not callable(callback):
            raise TypeError(f"on_progress() takes a function, not {callback!r:.80}.")
        self._callbacks.append(callback)
        return callback

    def start(self) -> FinetuneJob:
        """Begin or resume, and return at once. Raises if the job is running."""
        if self._in_own_thread:
            raise RuntimeError("This job is running, so its own callback can't start it.")
        with self._starting:
            if self.progress.state in ("loading", "training"):
                raise RuntimeError("This job is running. Call wait(), or stop() and wait(), before another start().")
            if self._thread is not None:
                self._thread.join()  # for the last callbacks
            line = Line(self._callbacks)
            line.progress = FinetuneProgress(state="loading", message="Starting")
            self._line, self._ended, self._error, self._error_seen = line, threading.Event(), None, False
            self._thread = threading.Thread(target=self._run, args=(line, self._ended), name="looptrainer job")
            self._thread.start()
        return self

    def stop(self, save: bool = True) -> None:
        """Ask the job to end, and return at once; `wait()` waits for that.

        With `save` it finishes the step, then writes a checkpoint and the model. Without, it writes neither.
        """
        self._line.ask("stopped" if save else "cancelled")

    def wait(self, timeout: float | None = None) -> FinetuneProgress:
        """The last snapshot, once the job has ended. Raises what made it fail, or `TimeoutError`."""
        if self._thread is None:
            raise RuntimeError("This job has not been started. Call start() first.")
        if self._in_own_thread:
            raise RuntimeError("A job's own callback can't wait for it.")
        if not self._ended.wait(timeout):
            raise TimeoutError(f"The job is still {self.progress.state} after {timeout} seconds.")
        if self._error is not None:
            self._error_seen = True
            raise self._error
        return self.progress

    def __enter__(self) -> FinetuneJob:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.stop()
        if self._thread is not None and not self._in_own_thread:
            self._ended.wait()
            if error is None and not self._error_seen:  # or a failure would pass in silence
                self.wait()

    @property
    def _in_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _run(self, line: Line, ended: threading.Event) -> None:
        try:
            line.publish(**self._outcome(line))
        finally:
            ended.set()

    def _outcome(self, line: Line) -> dict[str, Any]:
        mine = False
        try:
            if not (mine := _TURN.acquire(blocking=False)):
                line.publish(message="Waiting for another job in this process to end")
            while not mine:
                line.check()
                mine = _TURN.acquire(timeout=GLANCE)
            outcome: dict[str, Any] = self._work.run(self._config, self._output_dir, line)
        except Halt:
            outcome = {"state": line.request, "message": f"{str(line.request).capitalize()}; nothing was written"}
        except BaseException as error:
            shown = without_secrets(self._config, "".join(traceback.format_exception(error)))
            self._error = self._harmless(error)
            outcome = {"state": "failed", "message": without_secrets(self._config, str(error)), "error": shown}
        if mine:
            try:
                self._work.free_memory()
            finally:
                _TURN.release()
        return {"eta": None, **outcome}

    def _harmless(self, error: BaseException) -> BaseException:
        """With its traceback, but without the frames' variables, which hold the model; and without tokens."""
        seen, chain = set(), [error]
        while chain:
            if id(link := chain.pop()) not in seen:
                seen.add(id(link))
                if link.__traceback__ is not None:  # clearing a frame would leave its closure
                    link.__traceback__ = import_module("tblib").Traceback(link.__traceback__).as_traceback()
                link.args = tuple(without_secrets(self._config, a) if isinstance(a, str) else a for a in link.args)
                chain += filter(None, (link.__cause__, link.__context__))
        return error
