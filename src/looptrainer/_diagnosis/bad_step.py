"""Find the micro-batch, the rows and the module behind a loss or a gradient that is not finite, or that spikes."""

from __future__ import annotations

import math
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from looptrainer import compat
from looptrainer._diagnosis import text
from looptrainer._diagnosis.replay import Replayed, replay, why_not_replayed
from looptrainer._diagnosis.report import listed
from looptrainer._step.bad_steps import Symptom
from looptrainer._utils.batches import count_rows
from looptrainer._utils.errors import printable
from looptrainer._utils.logging import logger
from looptrainer._utils.rng import RNGState

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_OUTLIER, _MOST_TEXTS = 10, 3
_OWN_PHASES = "run_step", "compute_gradients", "training_step", "clip_gradients"
_UPLOAD_THE_CONSOLE = "comet_ml", "clearml", "neptune", "neptune_scale", "swanlab"


class _Certainty(IntEnum):
    NOTHING_FOUND, REPLAY_FAILED, FOUND = range(3)


class _Finding(NamedTuple):
    """One process's. That of the highest `rank` is told, with the `starts` of its rows."""

    rank: tuple[_Certainty, float]
    place: str
    starts: Sequence[str] = ()


@dataclass(frozen=True)
class _Cause:
    """`rows` are positions in the micro-batch. Of the processes' causes, the one of most `weight` is told."""

    position: int
    rows: Sequence[int]
    place: str
    weight: float = 0


def _not_finite(position: int, replayed: Replayed) -> _Cause | None:
    if all(map(math.isfinite, (replayed.loss, *replayed.norms.values()))):
        return None
    count = count_rows(replayed.batch)
    bad = [event for event in replayed.events if not event.sizes.isfinite().all()]
    by_row = next((event.sizes for event in bad if len(event.sizes) == count), torch.full([count], math.nan))
    rows = (~by_row.isfinite()).nonzero()[:, 0].tolist()
    for key, value in replayed.batch.items() if isinstance(replayed.batch, Mapping) else ():
        has_rows = torch.is_tensor(value) and value.ndim and len(value) == count and "mask" not in key
        if has_rows and (own := (~value.isfinite()).reshape(count, -1).any(1)).any():
            later = f", and reaches {bad[0].place}" if bad else ""
            return _Cause(position, own.nonzero()[:, 0].tolist(), f"It is in the batch's {key!r} already{later}.")
    if bad and (bad[0].kind == "output" or math.isfinite(replayed.loss)):
        return _Cause(position, rows, f"It begins in {bad[0].place}.")
    if not math.isfinite(replayed.loss):
        return _Cause(position, rows, "It begins in the loss: every module's output is finite.")
    name = next(name for name, norm in reversed(replayed.norms.items()) if not math.isfinite(norm))
    return _Cause(position, rows, f"It begins in the gradient of {name}.")


def _spike(window: Sequence[Replayed], symptom: Symptom) -> _Cause:
    weights = [
        each.loss if symptom == "loss" or not each.norms else math.hypot(*each.norms.values()) for each in window
    ]
    position = max(range(len(window)), key=weights.__getitem__)
    replayed, count = window[position], count_rows(window[position].batch)
    by_row = [event for event in replayed.events if len(event.sizes) == count and 0 < event.sizes.max() < math.inf]
    gradients = [event for event in by_row if event.kind != "output"] or by_row
    shares = sum((event.sizes / event.sizes.max() for event in gradients), torch.zeros(count))
    rows = [row for row in shares.argsort(descending=True).tolist() if shares[row] >= shares.max() / 2]
    for key, value in replayed.batch.items() if isinstance(replayed.batch, Mapping) else ():
        if torch.is_tensor(value) and value.is_floating_point() and value.shape[:1] == (count,) and "mask" not in key:
            sizes = torch.cat(
                [x.batch[key].reshape(len(x.batch[key]), -1).abs().amax(1) for x in window if key in x.batch]
            )
            if value[rows[0]].abs().max() > _OUTLIER * sizes.median() > 0:
                place = f"It is in the batch's {key!r} already, which is far larger than that of other rows."
                return _Cause(position, rows, place, weights[position])
    usual = defaultdict[str, list[float]](list)
    for number, each in enumerate(window):
        for event in each.events:
            if len(event.sizes) == count_rows(each.batch):
                found = enumerate(event.sizes.tolist())
                usual[event.place] += [size for row, size in found if size and not (number == position and row in rows)]
    for event in by_row:
        if others := usual[event.place]:
            ratio = float(event.sizes[rows[0]] / torch.tensor(others).median())
            if ratio > _OUTLIER:
                place = f"It begins in {event.place}, which is {ratio:,.0f} times that of other rows."
                return _Cause(position, rows, place, weights[position])
    largest = (
        f"The largest gradient is that of {max(replayed.norms, key=replayed.norms.__getitem__)}. "
        if replayed.norms
        else ""
    )
    place = f"{largest}No module's values stand out from other rows', so the learning rate may be too high."
    return _Cause(position, rows, place, weights[position])


def _in_words(trainer: LoopTrainer, batches: Sequence[Any], cause: _Cause) -> tuple[str, list[str]]:
    """The place, which holds nothing of the data, and the start of each row."""
    batch, args = batches[cause.position], trainer.args
    indices = trainer._loop_parts.data.indices_of(batch)
    # A collator may put several rows in for each, as DPO's does, or all into one.
    is_mapped = indices and count_rows(batch) % len(indices) == 0
    names = [indices[row % len(indices)] for row in cause.rows] if indices and is_mapped else indices or cause.rows
    labels = list(map(str, names)) if is_mapped or not indices else ["?"] * len(cause.rows)
    names = list(dict.fromkeys(map(str, names)))
    rows = f"row{'s' * (len(names) > 1)} {listed(names)} of {'the dataset' if indices else 'that batch'}"
    process = f" on process {args.process_index}" if args.world_size > 1 else ""
    place = f"It is in micro-batch {cause.position + 1} of {len(batches)}{process}, {rows}. {cause.place}"
    starts = [text.start_of(compat.tokenizer(trainer), batch, row) for row in cause.rows[:_MOST_TEXTS]]
    return place, [f"  row {name}: {start}" for name, start in zip(labels, starts, strict=False) if start]


def _own_finding(trainer: LoopTrainer, batches: Sequence[Any], symptom: Symptom, rng: RNGState | None) -> _Finding:
    if reason := why_not_replayed(trainer):
        return _Finding((_Certainty.NOTHING_FOUND, 0), f"Its cause is not known, as {reason}.")
    window = replay(trainer, batches, rng)
    cause = next(filter(None, map(_not_finite, range(len(window)), window)), None)
    if cause is None and symptom == "not finite":
        own = trainer._loop_overrides(*_OWN_PHASES)
        suspect = " or ".join(own) or ("the backward pass" if trainer.is_fsdp_enabled else "a hook or a random draw")
        return _Finding((_Certainty.NOTHING_FOUND, 0), f"A replay of the loss was finite, so look in {suspect}.")
    cause = cause or _spike(window, symptom)
    return _Finding((_Certainty.FOUND, cause.weight), *_in_words(trainer, batches, cause))


def explain(trainer: LoopTrainer, batches: Sequence[Any], symptom: Symptom, headline: str, rng: RNGState | None) -> str:
    """Log the cause, and return it without the rows' text. Every process must call it."""
    try:
        own = _own_finding(trainer, batches, symptom, rng)
    except Exception as error:  # The run must outlive any failure here, a lack of memory above all.
        place = f"Its cause is not known, as a replay failed with {type(error).__name__}."
        own = _Finding((_Certainty.REPLAY_FAILED, 0), place)
    _, place, starts = max(trainer._loop_parts.ranks.gather(own), key=lambda finding: finding.rank)
    if trainer.is_world_process_zero():
        lines = [f"{headline} {place}", *starts]
        if starts and _console_may_be_uploaded():
            lines = [f"{lines[0]} {_written(lines)}"]
        logger.warning(printable("\n".join(lines)))
    return place


def _console_may_be_uploaded() -> bool:
    has_wandb_run = getattr(sys.modules.get("wandb"), "run", None) is not None  # TRL imports it if it is installed.
    return has_wandb_run or not sys.modules.keys().isdisjoint(_UPLOAD_THE_CONSOLE)


def _written(lines: Sequence[str]) -> str:
    """The file is not in the output folder, which some trackers upload too."""
    try:
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="bad-rows-", suffix=".log", delete=False
        ) as file:
            print(printable("\n".join(lines)), file=file)
    except OSError:
        return "The rows' text is left out, as a tracker may upload this log."
    return f"The rows' text is in {file.name}, as a tracker may upload this log."
