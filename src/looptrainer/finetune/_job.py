"""`FinetuneJob`: run a fine-tuning in a background thread."""

from __future__ import annotations

import dataclasses
import threading
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from looptrainer._utils.errors import require_extra
from looptrainer.finetune._config import FinetuneConfig, output_folder, without_secrets
from looptrainer.finetune._progress import POLL_SECONDS, FinetuneProgress, ProgressChannel, StopRequested

Callback = TypeVar("Callback", bound=Callable[[FinetuneProgress], object])
# Jobs share the process's random generators and accelerate's state, so they take turns.
_JOB_LOCK = threading.Lock()


class FinetuneJob:
    """Fine-tunes in the background. If `output_dir` has a checkpoint of the same job, it goes on from there.

        with FinetuneJob(FinetuneConfig(model=name, data="rows.jsonl", output_dir="out")) as job:
            job.on_progress(print)
            job.start()
            job.wait()

    Leaving the block stops a job that still runs, with a save, and waits until its memory is free.

    Args:
        config: What to train, on which data, and how.
    """

    def __init__(self, config: FinetuneConfig) -> None:
        if not isinstance(config, FinetuneConfig):
            raise TypeError(f"FinetuneJob takes a FinetuneConfig, not a {type(config).__name__}.")
        require_extra("finetune")
        # It imports torch and TRL, which the config doesn't need.
        self._pipeline = import_module("looptrainer.finetune._pipeline")
        self._config, self._output_dir = config, output_folder(config)
        self._callbacks: list[Callable[[FinetuneProgress], object]] = []
        self._channel, self._starting = ProgressChannel(self._callbacks), threading.Lock()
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
        """The latest snapshot of the job's progress."""
        return self._channel.progress

    def on_progress(self, callback: Callback) -> Callback:
        """Register a function to call with each new snapshot.

        Args:
            callback: It is called as `callback(progress)` in the job's thread. Its errors are only logged.

        Returns:
            `callback`, so that this method can be used as a decorator.
        """
        if not callable(callback):
            raise TypeError(f"on_progress() takes a function, not {callback!r:.80}.")
        self._callbacks.append(callback)
        return callback

    def start(self) -> FinetuneJob:
        """Begin or resume, and return at once. Raises `RuntimeError` if the job is running.

        Returns:
            The job itself.
        """
        if self._in_job_thread:
            raise RuntimeError("This job is running, so its own callback can't start it.")
        with self._starting:
            if self.progress.state in ("loading", "training"):
                raise RuntimeError("This job is running. Call wait(), or stop() and wait(), before another start().")
            if self._thread is not None:
                self._thread.join()  # The last run's callbacks may still be running.
            if self.progress.step:  # It has restarted already, and now resumes.
                self._config = dataclasses.replace(self._config, restart=False)
            channel = ProgressChannel(self._callbacks)
            channel.progress = FinetuneProgress(state="loading", message="Starting")
            self._channel, self._ended, self._error, self._error_seen = channel, threading.Event(), None, False
            self._thread = threading.Thread(target=self._run, args=(channel, self._ended), name="looptrainer job")
            self._thread.start()
        return self

    def stop(self, save: bool = True) -> None:
        """Ask the job to end, and return at once. `wait()` waits until it has.

        Args:
            save: Finish the step, then write a checkpoint and the model. If false, neither is written.
        """
        self._channel.request_stop("stopped" if save else "cancelled")

    def wait(self, timeout: float | None = None) -> FinetuneProgress:
        """Wait until the job has ended. If it failed, its error is raised here.

        Args:
            timeout: The seconds after which `TimeoutError` is raised. By default there is no limit.

        Returns:
            The last snapshot of its progress.
        """
        if self._thread is None:
            raise RuntimeError("This job has not been started. Call start() first.")
        if self._in_job_thread:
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
        if self._thread is not None and not self._in_job_thread:
            self._ended.wait()
            if error is None and not self._error_seen:  # Otherwise a failure would go unnoticed.
                self.wait()

    @property
    def _in_job_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _run(self, channel: ProgressChannel, ended: threading.Event) -> None:
        try:
            channel.publish(**self._outcome(channel))
        finally:
            ended.set()

    def _outcome(self, channel: ProgressChannel) -> dict[str, Any]:
        has_lock = False
        try:
            if not (has_lock := _JOB_LOCK.acquire(blocking=False)):
                channel.publish(message="Waiting for another job in this process to end")
            while not has_lock:
                channel.check()
                has_lock = _JOB_LOCK.acquire(timeout=POLL_SECONDS)
            outcome: dict[str, Any] = self._pipeline.run(self._config, self._output_dir, channel)
        except StopRequested:
            outcome = {"state": channel.request, "message": f"{str(channel.request).capitalize()}; nothing was written"}
        except BaseException as error:
            shown = without_secrets(self._config, "".join(traceback.format_exception(error)))
            self._error = self._sanitized(error)
            outcome = {"state": "failed", "message": without_secrets(self._config, str(error)), "error": shown}
        if has_lock:
            try:
                import_module("looptrainer.finetune._model").free_memory()
            finally:
                _JOB_LOCK.release()
        return {"eta": None, **outcome}

    def _sanitized(self, error: BaseException) -> BaseException:
        """Strip the error of secrets, and its traceback of the frames' variables, which hold the model."""
        seen, chain = set(), [error]
        while chain:
            if id(link := chain.pop()) not in seen:
                seen.add(id(link))
                if link.__traceback__ is not None:  # Clearing the frames is not enough, as their closures would stay.
                    link.__traceback__ = import_module("tblib").Traceback(link.__traceback__).as_traceback()
                link.args = tuple(without_secrets(self._config, a) if isinstance(a, str) else a for a in link.args)
                chain += filter(None, (link.__cause__, link.__context__))
        return error
