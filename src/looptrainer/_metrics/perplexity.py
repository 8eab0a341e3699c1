"""Perplexity from the logits, so that label smoothing, extra losses and batch sizes don't change it."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._metrics.aggregation import MetricAggregator, MetricRecorder
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_IGNORED = -100


def _logits(outputs: Any, labels: torch.Tensor) -> torch.Tensor | None:
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
    fits = torch.is_tensor(logits) and logits.ndim == 3 and len(logits) == len(labels)
    return logits if fits and logits is not None and logits.shape[1] >= labels.shape[1] else None


class Perplexity:
    def __init__(self, trainer: LoopTrainer, metrics: MetricRecorder) -> None:
        self._trainer, self._metrics, self._tally = trainer, metrics, MetricAggregator()
        self._log_once = OnceLogger(enabled=trainer.is_world_process_zero())

    @contextmanager
    def measuring(self, model: Any, inputs: Any, is_real: bool) -> Iterator[None]:
        """Around one evaluation batch. Its own forward pass is used, if it makes just one."""
        labels, passes = inputs.get("labels"), list[Any]()
        original = copy.copy(inputs)
        with compat.outputs_observed(model, lambda _, outputs: passes.append(None if passes else outputs)):
            yield
        logits = None
        if torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point():
            logits = _logits(passes[0], labels) if len(passes) == 1 else None
            if logits is None:
                prepared: Any = self._trainer._prepare_input(original)
                with torch.no_grad(), self._metrics.redirected(), self._trainer.compute_loss_context_manager():
                    logits = _logits(model(**prepared), labels)
        if logits is None:
            self._log_once.warn("Perplexity is left out: it needs `labels` and `logits` for each token of a batch.")
        elif is_real:
            self._add(logits[:, -labels.shape[1] :], labels.to(logits.device))  # This skips a soft prompt.

    def _add(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        if compat.predicts_next_token(self._trainer):
            logits, labels = logits[:, :-1], labels[:, 1:]
        for row, targets in zip(logits, labels, strict=True):  # One row's float32 copy is small.
            loss = torch.nn.functional.cross_entropy(row.float(), targets, ignore_index=_IGNORED)
            self._tally.add("cross_entropy", loss, targets.ne(_IGNORED).sum(), "mean")

    def result(self, ranks: Collectives) -> dict[str, float]:
        loss = self._tally.flush(ranks).get("cross_entropy")
        return {} if loss is None else {"perplexity": math.inf if loss > 700 else math.exp(loss)}
