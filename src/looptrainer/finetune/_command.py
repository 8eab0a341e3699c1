"""`looptrainer finetune`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import datasets
import transformers
from rich.console import Console

from looptrainer._utils.distributed import leave_group
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._job import FinetuneJob
from looptrainer.finetune._preview import previewed
from looptrainer.finetune._progress import GLANCE, Line
from looptrainer.finetune._screen import Screen

_SIGNALS = signal.SIGINT, signal.SIGTERM
_ECHO = 0.5  # seconds within which a second signal is the launcher's copy of the first


def finetune(config: FinetuneConfig, options: argparse.Namespace) -> int:
    """Returns the exit status."""
    first = os.environ.get("RANK", "0") == "0"
    screen = Screen(enabled=first)
    transformers.logging.disable_progress_bar()  # they would tear ours
    datasets.disable_progress_bars()
    if options.dry_run:
        return _dry_run(config, screen, options.json) if first else 0
    return _train(config, screen, options.json and first)


def _dry_run(config: FinetuneConfig, screen: Screen, as_json: bool) -> int:
    with ExitStack() as stack:
        with screen.showing():
            preview = stack.enter_context(previewed(config, Line([screen.update])))
        if as_json:
            preview.write_json(sys.stdout)
        else:
            preview.show(Console(highlight=False))
    return 0


def _train(config: FinetuneConfig, screen: Screen, as_json: bool) -> int:
    with screen.showing(), FinetuneJob(config) as job, _stopping(job) as arrived:
        job.on_progress(screen.update)
        job.start()
        told, progress = False, None
        while progress is None:
            if arrived and not told:
                told = True
                job.stop()  # the signal may have come before the start
                screen.say("Stopping, with a save. Press Ctrl-C again to quit at once.", "yellow")
            try:
                progress = job.wait(GLANCE)
            except TimeoutError:
                if job.progress.state == "failed":  # of a timeout of its own
                    job.wait()
    screen.conclude(progress)
    if as_json:  # which has no NaN
        figures = dataclasses.asdict(progress).items()
        print(json.dumps({key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in figures}))
    leave_group()
    return 0 if progress.state == "completed" else 128 + (arrived[0][0] if arrived else signal.SIGINT)


@contextmanager
def _stopping(job: FinetuneJob) -> Iterator[list[tuple[int, float]]]:
    """Yields the signals that have arrived, each with its time."""
    arrived: list[tuple[int, float]] = []

    def handle(number: int, frame: Any) -> None:
        arrived.append((number, time.monotonic()))
        job.stop()
        if number == signal.SIGINT and arrived[-1][1] - arrived[0][1] > _ECHO:
            with suppress(OSError):
                os.write(2, b"\x1b[?25h\n" if os.isatty(2) else b"")  # the cursor, which the bar hid
            os._exit(128 + number)  # as a kill, which leaves the last checkpoint whole

    previous = {number: signal.signal(number, handle) for number in _SIGNALS}
    try:
        yield arrived
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
