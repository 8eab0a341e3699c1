"""`looptrainer finetune`: run a job or a dry run in the terminal, and stop it on a signal."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import os
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

import datasets
import transformers
from rich.console import Console

from looptrainer._utils.distributed import is_first_process, leave_group
from looptrainer.finetune import _pipeline
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._display import TerminalDisplay
from looptrainer.finetune._job import FinetuneJob
from looptrainer.finetune._layout import EVALUATION_ROWS
from looptrainer.finetune._preview import previewed
from looptrainer.finetune._progress import POLL_SECONDS, ProgressChannel
from looptrainer.finetune._trained import evaluate
from looptrainer.finetune._trained.model import TrainedModel

_SHOWN_ANSWERS = 3
_SIGNALS = signal.SIGINT, signal.SIGTERM
_DUPLICATE_SIGNAL_SECONDS = 0.5  # A second signal this soon is the process launcher's copy of the first.


def finetune(config: FinetuneConfig, options: argparse.Namespace, json_file: TextIO | None) -> int:
    """Run the command, and return its exit status."""
    first = is_first_process()
    display = TerminalDisplay(enabled=first)
    transformers.logging.disable_progress_bar()  # They would garble the job's own progress bar.
    datasets.disable_progress_bars()
    if options.dry_run:
        return _dry_run(config, display, json_file, options.first_rows) if first else 0
    if options.check:
        return _check(config, display, json_file, prints=first)
    return _train(config, display, json_file if first else None)


def _dry_run(config: FinetuneConfig, display: TerminalDisplay, json_file: TextIO | None, first_rows: int | None) -> int:
    with ExitStack() as stack:
        with display.showing():
            preview = stack.enter_context(previewed(config, ProgressChannel([display.update]), first_rows))
        if json_file:
            preview.write_json(json_file)
        else:
            preview.show(Console(highlight=False))
    return 0


def _check(config: FinetuneConfig, display: TerminalDisplay, json_file: TextIO | None, prints: bool) -> int:
    with display.showing():
        report = _pipeline.check(config, ProgressChannel([display.update]))
    if prints and json_file:
        print(
            json.dumps({key: getattr(report, key) for key in ("ok", "problems", "not_checked", "example")}),
            file=json_file,
        )
    elif prints:
        print(report)
    leave_group()
    return 0 if report.ok else 1


def _train(config: FinetuneConfig, display: TerminalDisplay, json_file: TextIO | None) -> int:
    with display.showing(), FinetuneJob(config) as job, _stopping(job) as arrived:
        job.on_progress(display.update)
        job.start()
        told, progress = False, None
        while progress is None:
            if arrived and not told:
                told = True
                job.stop()  # The signal may have come before the start.
                display.say("Stopping, with a save. Press Ctrl-C again to quit at once.", "yellow")
            try:
                progress = job.wait(POLL_SECONDS)
            except TimeoutError:
                if job.progress.state == "failed":  # The job itself failed with a TimeoutError.
                    job.wait()
    shows_next = progress.state == "completed" and not json_file and is_first_process()
    if shows_next and int(os.environ.get("WORLD_SIZE", "1")) == 1:
        _show_answers(job.output_dir, config, display)
    display.conclude(progress, config.restart)
    if shows_next:
        folder = shlex.quote(
            os.path.relpath(job.output_dir) if job.output_dir.is_relative_to(Path.cwd()) else str(job.output_dir)
        )
        data = "" if (job.output_dir / EVALUATION_ROWS).exists() else " --data FILE"
        commands = f"chat {folder}", f"evaluate {folder}{data}", f"export {folder}"
        display.say("\n  looptrainer ".join(["Next:", *commands]))
    if json_file:  # JSON has no NaN, so it becomes null.
        figures = dataclasses.asdict(progress).items()
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in figures}
        print(json.dumps(finite), file=json_file)
    leave_group()
    return 0 if progress.state == "completed" else 128 + (arrived[0][0] if arrived else signal.SIGINT)


def _show_answers(folder: Path, config: FinetuneConfig, display: TerminalDisplay) -> None:
    """The job is done, so neither a failure nor Ctrl-C here changes how it has ended."""
    try:
        trained = TrainedModel(folder, None, config.trust_remote_code)
        if trained.has_chats and (rows := evaluate.job_rows(trained, 2 * _SHOWN_ANSWERS)):
            display.say("Some held-out rows, before and after (Ctrl-C skips this):")
            evaluate.show_answers(
                display.console, evaluate.compare(trained, rows, _SHOWN_ANSWERS, with_scores=False)["answers"]
            )
    except (Exception, KeyboardInterrupt) as error:
        display.say(f"No answers are shown ({type(error).__name__}: {error!s:.200}).", "yellow")


def after_training(name: str, options: argparse.Namespace) -> int:
    """Run `chat`, `evaluate` or `export`."""
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    trained = TrainedModel(options.folder, options.base_model, options.trust_remote_code)
    return int(import_module(f"looptrainer.finetune._trained.{name}").run(trained, options))


@contextmanager
def _stopping(job: FinetuneJob) -> Iterator[list[tuple[int, float]]]:
    """Stop the job on SIGINT or SIGTERM. Yields a list that collects each signal with its time."""
    arrived: list[tuple[int, float]] = []

    def handle(number: int, frame: Any) -> None:
        arrived.append((number, time.monotonic()))
        job.stop()
        if number == signal.SIGINT and arrived[-1][1] - arrived[0][1] > _DUPLICATE_SIGNAL_SECONDS:
            with suppress(OSError):
                os.write(2, b"\x1b[?25h\n" if os.isatty(2) else b"")  # This shows the cursor, which the bar hid.
            os._exit(128 + number)  # Like a kill, this leaves the last checkpoint complete.

    previous = {number: signal.signal(number, handle) for number in _SIGNALS}
    try:
        yield arrived
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
