"""Show a job's progress in the terminal: one live line, or plain lines where the output is a file."""

from __future__ import annotations

import datetime
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from looptrainer._utils.errors import printable
from looptrainer._utils.logging import logger
from looptrainer.finetune._progress import FinetuneProgress

_SECONDS_PER_LINE = 10


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds))).removeprefix("0:")


def _figures(progress: FinetuneProgress) -> str:
    parts = [f"{progress.step}/{progress.total_steps}"]
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.3f}")
    if progress.eval_loss is not None:
        parts.append(f"eval {progress.eval_loss:.3f}")
    if progress.tokens_per_second is not None:
        parts.append(f"{progress.tokens_per_second:,.0f} tok/s")
    if progress.eta is not None:
        parts.append(f"ETA {_clock(progress.eta)}")
    return "  ".join(parts)


class TerminalDisplay(logging.Handler):
    """Writes progress and log records to standard error. Of several processes, only the first is `enabled`."""

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.console = Console(stderr=True, quiet=not enabled, highlight=False)
        self._spinner, self._last = Spinner("line", style="cyan"), FinetuneProgress(message="Starting")
        self._next_line = 0.0

    def say(self, message: str, style: str = "") -> None:
        self.console.print(Text(printable(message), style), soft_wrap=True)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self.say(self.format(record), "yellow")
        elif not record.getMessage().startswith("unpad=True"):  # Unpadding is the default, so its success is no news.
            self.say(self.format(record))

    def update(self, progress: FinetuneProgress) -> None:
        last, self._last = self._last, progress
        if progress.state != "training":
            return
        if last.state != "training" and progress.step:
            self.say(progress.message)
        elif progress.eval_loss != last.eval_loss:
            self.say(f"Step {progress.step}: evaluation loss {progress.eval_loss:.4f}")
        elif not self.console.is_terminal and progress.step > last.step and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_PER_LINE
            self.say(_figures(progress))

    def _line(self) -> Table:
        progress, line = self._last, Table.grid(padding=(0, 1))
        message = Text(printable(progress.message), no_wrap=True, overflow="ellipsis")
        if progress.total_steps is None:
            line.add_row(self._spinner, message)
            return line
        figures = _figures(progress)
        message.truncate(max(self.console.width - len(figures) - 14, 1), overflow="ellipsis")
        width = max(min(self.console.width - len(figures) - max(len(message), 10) - 5, 40), 1)
        bar = ProgressBar(progress.total_steps, progress.step, width, complete_style="cyan")
        line.add_row(self._spinner, bar, Text(figures, no_wrap=True), message)
        return line

    @contextmanager
    def showing(self) -> Iterator[None]:
        level, propagates = logger.level, logger.propagate
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            if not self.console.is_terminal or self.console.quiet:
                yield
                return
            with Live(console=self.console, get_renderable=self._line, transient=True, redirect_stdout=False):
                yield
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)
            logger.propagate = propagates

    def conclude(self, progress: FinetuneProgress, restarted: bool) -> None:
        if progress.step:
            self.say(f"{_figures(progress).partition('  ETA')[0]}  in {_clock(progress.elapsed)}")
        again = f"\nRun the same command{' without --restart' * restarted} to go on."
        again = again if progress.state == "stopped" and progress.step > 0 else ""
        self.say(progress.message + again, "green" if progress.state == "completed" else "")
