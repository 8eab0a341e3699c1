"""The CSV file with a row for every evaluation."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from looptrainer._utils import disk
from looptrainer._utils.logging import logger

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_FIRST = ["step", "epoch"]


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = value if isinstance(value, (int, float)) or value is None else str(value)
    return f"'{text}" if isinstance(text, str) and text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _read(path: Path) -> list[list[str]]:
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        rows = [row for row in csv.reader(io.StringIO(text, newline=""), strict=True) if any(row)]
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"eval_csv can't be added to: {path} is unreadable ({error}). Name another file.") from error
    if rows and (rows[0][:2] != _FIRST or any(len(row) > len(rows[0]) for row in rows)):
        raise ValueError(
            f"eval_csv can't be added to: {path} is not a comma-separated table whose first line starts with "
            "'step,epoch'. Name another file."
        )
    return rows


def _append(path: Path, values: Mapping[str, Any]) -> None:
    header, *rows = _read(path) or [_FIRST]
    cells = {_cell(name): _cell(value) for name, value in values.items()}
    header = [*header, *(name for name in cells if name not in header)]
    rows = [header, *(row + [""] * (len(header) - len(row)) for row in rows), [cells.get(name, "") for name in header]]
    # Written anew, as a new metric adds a column; and beside the file, so that a crash loses nothing.
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    disk.replace(partial, path)


def _file(trainer: LoopTrainer) -> Path | None:
    name = trainer.loop_options.eval_csv
    return Path(name).resolve() if name is not None and trainer.is_world_process_zero() else None


class EvalCsv:
    def __init__(self) -> None:
        self._open = False

    def check(self, trainer: LoopTrainer) -> None:
        """Raise if the file can't be added to."""
        if path := _file(trainer):
            _read(path)
            path.parent.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Evaluations inside the block add no row."""
        self._open = True
        try:
            yield
        finally:
            self._open = False

    def recorded(self, trainer: LoopTrainer, evaluate: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Evaluate and add a row. Evaluations inside this one, of its several sets, add none of their own."""
        if self._open:
            return evaluate()
        if not trainer.is_in_train:  # A run has checked at its start.
            self.check(trainer)
        with self.paused():
            metrics = evaluate()
        if path := _file(trainer):
            try:
                _append(path, {**metrics, "step": trainer.state.global_step, "epoch": trainer.state.epoch or 0})
            except (OSError, ValueError) as error:  # It may be open in a spreadsheet. The run goes on.
                logger.warning(f"This evaluation was not added to {path}: {error}")
        return metrics
