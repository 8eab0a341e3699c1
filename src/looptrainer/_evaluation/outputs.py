"""Gather the predictions and labels of real rows from all processes, for Trainer's loop to collect.

That loop takes every list for several tensors that each have the batch's rows. A list with one entry per row, as in
object detection, is therefore kept here. The loop gets a placeholder, and `compute_metrics` gets the rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import reduce
from itertools import chain
from typing import TYPE_CHECKING, Any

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


class OutputCollector:
    def __init__(self, trainer: LoopTrainer, batches: EvaluationBatches) -> None:
        self._trainer, self._batches, self._ranks = trainer, batches, Collectives(trainer.accelerator)
        self._gather_for_metrics = trainer.accelerator.gather_for_metrics
        self._preprocess, self._compute_metrics = trainer.preprocess_logits_for_metrics, trainer.compute_metrics
        self._by_batch = getattr(trainer.args, "batch_eval_metrics", False)
        self._swaps = ExitStack()
        self._loss_is_next = False
        self._is_per_row: dict[str, bool] = {}
        self._kept: dict[str, list[Any]] = {}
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
        if last is None and not self._batches.is_uneven:
            return self._trainer.accelerator.gather(value)
        if last is not None and (is_loss or last.rows == 0):
            value = recursively_apply(lambda tensor: torch.atleast_1d(tensor)[: last.rows], value)
        return recursively_apply(self._gather_uneven, value)

    def _gather_uneven(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        lengths = self._ranks.gather(len(tensor))
        padded = torch.cat([tensor, tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])])
        parts = self._trainer.accelerator.gather(padded).split(max(lengths))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    # Lists with one entry per row

    def from_step(self, loss: Any, predictions: Any, labels: Any) -> tuple[Any, Any, Any]:
        """What the loop is given of a step's results."""
        self._loss_is_next, self._own_labels = loss is not None, labels
        if self._has_rows_in_lists(_PREDICTIONS, predictions):
            kept = predictions if self._preprocess is None else self._preprocess(predictions, labels)
            predictions = self._keep(_PREDICTIONS, kept)
        if self._has_rows_in_lists(_LABELS, labels):
            labels = self._keep(_LABELS, labels)
        return loss, predictions, labels

    def _has_rows_in_lists(self, field: str, value: Any) -> bool:
        """The first batch decides. A list of predictions may also be of layers, each with all the batch's rows."""
        lists = [each for each in (value if isinstance(value, tuple) else [value]) if isinstance(each, list)]
        if lists and field not in self._is_per_row:
            rows = self._batches.rows_in_batch
            fitting = [each for each in lists if len(each) == rows]
            by_row = any(field == _LABELS or any(find_batch_size(item) != rows for item in each) for each in fitting)
            self._is_per_row[field] = self._ranks.any(by_row)
        return bool(lists) and self._is_per_row[field]

    def _keep(self, field: str, value: Any) -> torch.Tensor:
        if not self._kept:
            self._swaps.enter_context(
                compat.metric_functions_replaced(self._trainer, self._preprocessed, self._metrics_of_rows)
            )
        last = self._batches.last_round
        parts = self._ranks.gather(None if last and last.rows == 0 else send_to_device(value, "cpu"))
        self._kept.setdefault(field, []).append(_joined([part for part in parts if part is not None]))
        return torch.zeros(1, device=self._trainer.args.device)

    def _preprocessed(self, predictions: Any, labels: Any) -> Any:
        assert self._preprocess is not None
        return predictions if _PREDICTIONS in self._kept else self._preprocess(predictions, self._own_labels)

    def _metrics_of_rows(self, prediction: Any, **options: Any) -> Any:
        assert self._compute_metrics is not None
        device = self._trainer.args.device
        latest = {field: send_to_device(parts[-1], device) for field, parts in self._kept.items()}
        fields = latest if self._by_batch else self._all_rows()
        return self._compute_metrics(compat.prediction_with(prediction, fields), **options)

    def _all_rows(self) -> dict[str, Any]:
        concatenates = getattr(self._trainer.args, "eval_do_concat_batches", True)
        fields = {field: _joined(parts) if concatenates else parts for field, parts in self._kept.items()}
        return {field: recursively_apply(nested_numpify, value) for field, value in fields.items()}

    def completed(self, output: EvalLoopOutput) -> EvalLoopOutput:
        """The loop's output with the rows in place of the placeholders."""
        fields = self._all_rows()
        return output._replace(**{name: rows for name, rows in fields.items() if getattr(output, name) is not None})


def _joined(parts: list[Any]) -> Any:
    """Those of several batches as one."""
    if isinstance(parts[0], list):
        return list(chain.from_iterable(parts))
    if isinstance(parts[0], tuple):
        return tuple(_joined(list(each)) for each in zip(*parts, strict=True))
    return reduce(nested_concat, parts)
