"""`Call`: the micro-batches of one call of a session, of which every process has the same number."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._session.batching import on_device, require_rows
from looptrainer._utils.batches import IGNORED, Filler, count_labels, count_rows
from looptrainer._utils.distributed import Collectives
from looptrainer.run import Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


@dataclass
class Call:
    """The rows of one call, ready to be run.

    Attributes:
        batches: All of this process's micro-batches, in the order of their rows.
        window: Those that have a label, and fillers.
        sizes: The labels and the rows in the windows of all processes.
    """

    batches: list[Any]
    window: Window
    sizes: dict[str, float]


def make_call(trainer: LoopTrainer, make_batches: Callable[[], list[Any]], counts_labels: bool) -> Call:
    """Every process must call it. If the rows of one are bad, all raise. Trainer's own loss `counts_labels`."""
    ranks, shift = Collectives(trainer.accelerator), compat.drops_first_label(trainer)
    batches, labelled = list[Any](), list[Any]()

    def own_sizes() -> tuple[int, int, int, int]:
        batches.extend(on_device(each, trainer.args.device) for each in make_batches())
        counts = [int(count_labels(batch, shift)) for batch in batches]
        # A micro-batch without labels would have a NaN loss.
        labelled.extend(batch for batch, count in zip(batches, counts, strict=True) if count)
        return len(batches), len(labelled), sum(counts), sum(map(count_rows, labelled))

    given, lengths, labels, rows = zip(*ranks.run_and_gather(own_sizes), strict=True)
    require_rows(sum(given))
    if not any(lengths):
        raise ValueError("These rows have no label: all are -100. Are they cut off before their answers?")
    fillers = _fillers(trainer, labelled, lengths)
    window = Window([*labelled, *fillers])
    if counts_labels:
        counted = compat.fetch_window(trainer, iter([*labelled, *map(_without_labels, fillers)]), max(lengths))
        window = Window([*counted.batches[: len(labelled)], *fillers], counted.num_items)
    return Call(batches, window, {"labels": sum(labels), "rows": sum(rows)})


def _fillers(trainer: LoopTrainer, own: list[Any], lengths: tuple[int, ...]) -> list[Filler]:
    """A process that has no rows borrows a batch."""
    example = min(own, key=count_rows, default=None)
    if not all(lengths):
        is_lender = trainer.args.process_index == lengths.index(max(lengths))
        lent = Collectives(trainer.accelerator).gather(on_device(example, torch.device("cpu")) if is_lender else None)
        example = example or lent[lengths.index(max(lengths))]
    if len(set(lengths)) > 1 and not isinstance(example, Mapping):
        raise ValueError("Processes can only have unequal numbers of rows if the collator returns a dict.")
    return [Filler(on_device(example, trainer.args.device)) for _ in range(max(lengths) - len(own))]


def _without_labels(batch: Filler) -> dict[str, Any]:
    labels = {key: batch[key] for key in ("labels", "shift_labels") if torch.is_tensor(batch.get(key))}
    return {**batch, **{key: torch.full_like(value, IGNORED) for key, value in labels.items()}}
