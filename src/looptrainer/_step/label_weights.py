"""How much each micro-batch weighs in its window: by its share of the labels, or all the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size

from looptrainer import compat
from looptrainer._metrics.aggregation import MetricRecorder
from looptrainer._step.count_probe import depends_on
from looptrainer._utils.models import uncompiled
from looptrainer.run import Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def count_labels(labels: torch.Tensor, shift: bool) -> torch.Tensor:
    return (labels[..., 1:] if shift else labels).ne(-100).sum()


def count_terms(trainer: LoopTrainer, batch: Any) -> int:
    """What the batch's mean loss is a mean over: its labels, or else its rows."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not torch.is_tensor(labels) or labels.is_floating_point():
        return int(find_batch_size(labels if torch.is_tensor(labels) else batch) or 1)
    return int(count_labels(labels, shift=labels.ndim > 1 and compat.predicts_next_token(trainer)))


def weighted(mean: torch.Tensor, weight: Any) -> torch.Tensor:
    if not torch.is_tensor(weight):
        return mean if weight == 1 else mean * weight
    weight = weight.to(mean.device)
    return torch.where(weight > 0, mean * weight, 0.0)  # The mean of no labels is NaN.


class LabelWeights:
    """A loss is a *share* if it is divided by the whole window's label count, so that the shares add up to its mean."""

    def __init__(self, trainer: LoopTrainer, metrics: MetricRecorder) -> None:
        self._trainer, self._metrics = trainer, metrics
        self._model_uses_count: bool | None = None
        self._totals: dict[tuple[Window, bool], torch.Tensor] = {}

    def weight(self, window: Window, batch: Any) -> torch.Tensor | float:
        """The factor for a mean over `batch`, such that the average over processes is the window's mean."""
        trainer = self._trainer
        if self.weighs_equally(window):
            return 1 / len(window.batches)
        total = self.total(window, self._shifts).clamp(min=1)
        ranks = trainer.accelerator.num_processes if compat.counts_over_ranks(trainer) else 1
        return count_labels(batch["labels"], self._shifts).to(total.device) * int(ranks) / total

    def weighs_equally(self, window: Window) -> bool:
        """Whether this window's micro-batches weigh the same, rather than by their labels."""
        trainer, count = self._trainer, window.num_items
        alone = len(window.batches) == 1 and not compat.counts_over_ranks(trainer)
        if alone or count is None or not compat.loss_is_share(trainer, count) or "labels" not in window.batches[0]:
            return True
        if compat.declared_scaling(trainer) or compat.has_loss_function(trainer) or trainer.label_smoother is not None:
            return False
        return self.model_drops_count(window.batches[0])

    def adds_up(self, window: Window) -> bool:
        """Whether each micro-batch's loss is a share, so that the window may be split in any way."""
        shares = window.num_items is not None and compat.loss_is_share(self._trainer, window.num_items)
        return shares and ("labels" not in window.batches[0] or not self.weighs_equally(window))

    def total(self, window: Window, shift: bool) -> torch.Tensor:
        """The labels that are predicted. Trainer's own count may include a row's first, which is not."""
        if (window, shift) not in self._totals:
            trainer = self._trainer
            total = torch.stack([count_labels(batch["labels"], shift) for batch in window.batches]).sum()
            total = total.to(trainer.args.device)
            over_ranks = compat.counts_over_ranks(trainer)
            self._totals[window, shift] = trainer.accelerator.gather(total).sum() if over_ranks else total
        return self._totals[window, shift]

    def forget_totals(self) -> None:
        self._totals = {}

    def model_drops_count(self, inputs: Any, seen_in_loss: Callable[[], bool] = lambda: False) -> bool:
        """Whether the model takes the label count and returns a mean all the same. It is found out once."""
        trainer = self._trainer

        def loss_of(model: Any, inputs: Any, count: Any) -> Any:
            prepared: Any = trainer._prepare_input(inputs)
            return Trainer.compute_loss(trainer, model, prepared, **compat.count_keyword(count))

        if self._model_uses_count is None:
            model = uncompiled(trainer.model)  # Two passes are not worth compiling for.
            with self._metrics.redirected():
                self._model_uses_count = seen_in_loss() or depends_on(loss_of, model, inputs, trainer.args.device)
        return self._model_uses_count is False

    @cached_property
    def _shifts(self) -> bool:
        return compat.predicts_next_token(self._trainer)
