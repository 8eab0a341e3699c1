"""Gather the predictions and labels of real rows from all processes, for Trainer's loop to collect.

That loop takes every list for several tensors that each have the batch's rows. But a list may have one entry per row,
as in object detection. So results with lists are kept here for `compute_metrics`, and the loop gets a placeholder.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from accelerate.utils import recursively_apply, send_to_device
from transformers.trainer_pt_utils import find_batch_size, nested_concat, nested_numpify
from transformers.trainer_utils import EvalLoopOutput

from looptrainer import compat
from looptrainer._evaluation.batches import EvaluationBatches
from looptrainer._utils.distributed import Collectives

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

# These are the names of `EvalPrediction`'s fields.
_PREDICTIONS, _LABELS = "predictions", "label_ids"


class _Part(NamedTuple):
    """What one process has returned for one batch."""

    value: Any
    rows: int


class OutputCollector:
    """Stands between one evaluation's steps and Trainer's loop."""

    def __init__(self, trainer: LoopTrainer, batches: EvaluationBatches, predicts: bool) -> None:
        self._trainer, self._batches, self._ranks = trainer, batches, Collectives(trainer.accelerator)
        self._gather_for_metrics = trainer.accelerator.gather_for_metrics
        self._preprocess, self._compute_metrics = trainer.preprocess_logits_for_metrics, trainer.compute_metrics
        self._by_batch = getattr(trainer.args, "batch_eval_metrics", False)
        self._swaps = ExitStack()
        self._keeps_all = predicts or not self._by_batch
        self._loss_is_next = False  # In every release the loop gathers a step's loss before its other outputs.
        self._kept: dict[str, list[list[_Part]]] = {}  # By field, the parts of each round.
        self._own_labels: Any = None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        with self._swaps, compat.gathering_replaced(self._trainer, self._gather):
            yield

    def inside_step(self) -> AbstractContextManager[None]:
        """A step that gathers for metrics of its own gets accelerate's function."""
        return compat.gathering_replaced(self._trainer, self._gather_for_metrics)

    # Tensors

    def _gather(self, value: Any) -> Any:
        """The loop calls this on a batch's loss, repeated to a full batch's size, and then on its other outputs."""
        is_loss, self._loss_is_next, last = self._loss_is_next, False, self._batches.last_round
        if self._ranks.count == 1:
            # XLA's processes have no group for us. Otherwise there is no filler, and only the loss is too long.
            needs_cut = is_loss or self._trainer.accelerator.num_processes > 1
            return self._gather_for_metrics(value) if needs_cut else value
        if isinstance(value, list) and getattr(self._trainer.args, "eval_use_gather_object", False):
            return [item for part in self._parts_of_round(value) for item in part.value]
        if last is not None and (is_loss or last.rows == 0):
            value = recursively_apply(lambda tensor: torch.atleast_1d(tensor)[: last.rows], value)
        return recursively_apply(self._gather_uneven, value)

    def _gather_uneven(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        lengths = self._ranks.gather(len(tensor))
        if min(lengths) == max(lengths):
            return self._trainer.accelerator.gather(tensor)  # type: ignore[no-any-return]
        padded = torch.cat([tensor, tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])])
        parts = self._trainer.accelerator.gather(padded).split(max(lengths))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    # Results with lists

    def from_step(self, loss: Any, predictions: Any, labels: Any) -> tuple[Any, Any, Any]:
        """What the loop is given of a step's results."""
        self._loss_is_next, self._own_labels = loss is not None, labels
        if _has_lists(predictions):
            kept = predictions if self._preprocess is None else self._preprocess(predictions, labels)
            predictions = self._keep(_PREDICTIONS, kept)
        if _has_lists(labels):
            labels = self._keep(_LABELS, labels)
        return loss, predictions, labels

    def _parts_of_round(self, value: Any) -> list[_Part]:
        last = self._batches.last_round
        own = None if last and last.rows == 0 else _Part(send_to_device(value, "cpu"), self._batches.rows_in_batch)
        return [part for part in self._ranks.gather(own) if part is not None]

    def _keep(self, field: str, value: Any) -> torch.Tensor:
        if not self._kept:
            self._swaps.enter_context(
                compat.metric_functions_replaced(self._trainer, self._preprocessed, self._metrics_of_rows)
            )
        rounds = self._kept.setdefault(field, [])
        if not self._keeps_all:
            rounds.clear()
        rounds.append(self._parts_of_round(value))
        return torch.zeros(1, device=self._trainer.args.device)

    def _preprocessed(self, predictions: Any, labels: Any) -> Any:
        assert self._preprocess is not None
        return predictions if _PREDICTIONS in self._kept else self._preprocess(predictions, self._own_labels)

    def _metrics_of_rows(self, prediction: Any, **options: Any) -> Any:
        assert self._compute_metrics is not None
        device = self._trainer.args.device
        latest = {field: send_to_device(_joined(rounds[-1]), device) for field, rounds in self._kept.items()}
        fields = latest if self._by_batch else self._all_rows()
        return self._compute_metrics(compat.prediction_with(prediction, fields), **options)

    def _all_rows(self) -> dict[str, Any]:
        concatenates = getattr(self._trainer.args, "eval_do_concat_batches", True)
        fields = {
            field: _joined([part for parts in rounds for part in parts]) if concatenates else list(map(_joined, rounds))
            for field, rounds in self._kept.items()
        }
        return {field: recursively_apply(nested_numpify, value) for field, value in fields.items()}

    def completed(self, output: EvalLoopOutput) -> EvalLoopOutput:
        """The loop's output with the rows in place of the placeholders."""
        fields = self._all_rows()
        return output._replace(**{name: rows for name, rows in fields.items() if getattr(output, name) is not None})


def _has_lists(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, tuple) and any(isinstance(each, list) for each in value))


def _has_an_entry_per_row(parts: list[_Part]) -> bool:
    """Otherwise each entry has all the rows, as with one for each task. That is assumed where both would fit."""
    if any(len(value) != rows for value, rows in parts):
        return False
    sizes = {rows for _, rows in parts}
    return len(sizes) > 1 or any(find_batch_size(entry) not in sizes for value, _ in parts for entry in value)


def _joined(parts: list[_Part]) -> Any:
    """Join the values of several batches, so that their rows follow each other."""
    first = parts[0].value
    if isinstance(first, list) and _has_an_entry_per_row(parts):
        return [entry for part in parts for entry in part.value]
    if isinstance(first, (list, tuple)):
        columns = ([_Part(value[index], rows) for value, rows in parts] for index in range(len(first)))
        return type(first)(map(_joined, columns))
    return reduce(nested_concat, (part.value for part in parts))
