"""Stock's `evaluation_loop` with the subclass's losses, its recorded metrics and our options."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import EvalLoopOutput

from looptrainer import compat
from looptrainer._evaluation.perplexity import Perplexity
from looptrainer._metrics import Metrics
from looptrainer._notices import Notices
from looptrainer._objective import Objective, Setting
from looptrainer._ranks import Ranks
from looptrainer._shadow import shadow
from looptrainer._unpad.unpadder import Unpadder


def evaluate_set(
    trainer: Any,
    metrics: Metrics,
    hooks: list[str],
    unpadder: Unpadder | None,
    stock_loop: Callable[[], EvalLoopOutput],
    prefix: str,
) -> EvalLoopOutput:
    """The loop's own output holds the metrics, so they are logged, seen by callbacks and can pick the best model.

    `unpadder` is that of the run in progress, if there is one.
    """
    objective, prediction_step = Objective(trainer, hooks), trainer.prediction_step
    perplexity = Perplexity(trainer, metrics) if trainer.loop_options.perplexity else None
    if perplexity or not trainer.loop_options.unpad or compat.foreign_method(trainer, "prediction_step"):
        unpadder = None
    elif unpadder is None:
        unpadder = Unpadder(trainer, Notices(speaks=trainer.is_world_process_zero()))

    def step(model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        rows = find_batch_size(inputs) or 1
        tally.scale = compat.real_rows(trainer, rows) / rows
        with ExitStack() as stack:
            if hooks:  # weighed by rows, as stock weighs eval_loss
                stack.enter_context(objective.applied(Setting(lambda count: 1, lambda: rows, trains=False)))
            if "loss_and_metrics" in hooks:  # so that a loss that needs no labels is computed too
                stack.enter_context(shadow(trainer, "can_return_loss", True))
            if perplexity:
                stack.enter_context(perplexity.measuring(model, inputs, tally.scale))
            if unpadder and prediction_loss_only:
                stack.enter_context(compat.counted_as(trainer, inputs))
                inputs, around = unpadder.for_loss(inputs)
                stack.enter_context(around())
            stack.callback(setattr, tally, "scale", 1.0)
            return prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    with metrics.diverted() as tally, shadow(trainer, "prediction_step", step):
        output = stock_loop()
    ranks = Ranks(trainer.accelerator)
    recorded = tally.flush(ranks) | (perplexity.result(ranks) if perplexity else {})
    named = {f"{prefix}_{name}": value for name, value in recorded.items()}
    stock_metrics = output.metrics or {}
    return output._replace(metrics=stock_metrics | named | stock_metrics)  # stock's come first, and win
