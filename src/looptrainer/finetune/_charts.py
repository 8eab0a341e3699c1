"""Write a job's `metrics.csv` and `loss.png` from the trainer's log history."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from looptrainer._utils import disk
from looptrainer.finetune._best import EARLIER_LOSS

_COLUMNS = "step", "epoch", "loss", "eval_loss", "learning_rate", "grad_norm", "tokens"
_SMOOTHED_FROM = 40


def _rows(history: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Merge the log entries into one row for each step that has a loss."""
    rows: dict[int, dict[str, Any]] = {}
    for entry in history:
        if entry.keys() & {"loss", "eval_loss", EARLIER_LOSS}:
            rows.setdefault(entry["step"], {}).update({k: entry[k] for k in (*_COLUMNS, EARLIER_LOSS) if k in entry})
    return list(rows.values())


def write_table(history: Iterable[Mapping[str, Any]], folder: Path) -> None:
    rows = _rows(history)
    columns = [*_COLUMNS, *([EARLIER_LOSS] if any(EARLIER_LOSS in row for row in rows) else [])]
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    disk.write_atomically(folder / "metrics.csv", text.getvalue())


def draw_curve(history: Sequence[Mapping[str, Any]], title: str, folder: Path) -> None:
    # pyplot is not thread-safe, so the figure is made directly.
    rows, figure = _rows(history), Figure((8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Loss")
    steps, losses = ([row[key] for row in rows if "loss" in row] for key in ("step", "loss"))
    if len(steps) < _SMOOTHED_FROM:
        axes.plot(steps, losses, ".-", color="tab:blue", label="Training")
    else:
        width = len(steps) // 15
        smooth = [np.convolve(values, np.ones(width) / width, "valid") for values in (steps, losses)]
        axes.plot(steps, losses, color="tab:blue", alpha=0.25, linewidth=1, label="Training")
        axes.plot(*smooth, color="tab:blue", label=f"Training, mean of {width}")
    if scores := [(row["step"], row["eval_loss"]) for row in rows if "eval_loss" in row]:
        label = f"Evaluation: {scores[0][1]:.3f}"
        if len(scores) > 1:
            label += f" to {scores[-1][1]:.3f}"
        axes.plot(*zip(*scores, strict=True), "o-", color="tab:orange", label=label)
        step, lowest = min(scores[1:] or scores, key=lambda score: score[1])
        if step != scores[-1][0]:
            axes.plot(step, lowest, "*", color="tab:red", markersize=14, label=f"Lowest: {lowest:.3f} at step {step}")
    axes.set_title(title, loc="left", parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(partial := folder / ".loss.png.partial", format="png", dpi=120)
    disk.replace(partial, folder / "loss.png")
