"""Trainer's `evaluation_loop` with the subclass's losses, its recorded metrics and our options."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import EvalLoopOutput

from looptrainer import compat
from looptrainer._data.evaluation_batches import first_batches, real_rows
from looptrainer._data.workers import ignoring_signals
from looptrainer._loss.hooks import HookContext, LossHooks
from looptrainer._metrics.perplexity import Perplexity
from looptrainer._unpad.unpadder import Unpadder
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def evaluate_set(
    trainer: LoopTrainer, loop_over: Callable[[Any], EvalLoopOutput], dataloader: Any, prefix: str, predicts: bool
) -> EvalLoopOutput:
    """Have Trainer `loop_over` the dataloader.

    What we add goes into that loop's own output, so it is logged, is seen by callbacks and can pick the best model.
    """
    state, options = trainer._loop_state, trainer.loop_options
    hooks, unpadder, prediction_step = LossHooks(trainer), _unpadder(trainer), trainer.prediction_step
    perplexity = Perplexity(trainer, state.metrics) if options.perplexity else None

    def step(model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        rows = find_batch_size(inputs) or 1
        recorded.scale = real_rows(trainer, rows) / rows
        with ExitStack() as stack:
            if hooks.names:  # Their metrics are weighted by rows, as Trainer weights eval_loss.
                stack.enter_context(
                    hooks.applied(HookContext(False, lambda name, value, _: trainer.record_metric(name, value, rows)))
                )
            if "loss_and_metrics" in hooks.names:
                stack.enter_context(compat.loss_without_labels(trainer))
            if perplexity:
                stack.enter_context(perplexity.measuring(model, inputs, recorded.scale))
            if unpadder and prediction_loss_only:
                stack.enter_context(compat.counted_as(trainer, inputs))
                inputs, context = unpadder.for_loss(inputs)
                stack.enter_context(context())
            stack.callback(setattr, recorded, "scale", 1.0)
            return prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    was_evaluating, state.evaluating = state.evaluating, True
    try:
        with (
            ignoring_signals(trainer, dataloader),
            state.metrics.redirected() as recorded,
            compat.prediction_step_replaced(trainer, step),
        ):
            # predict() owes a result for every row.
            output = loop_over(dataloader if predicts else first_batches(trainer, dataloader, options.max_eval_batches))
    finally:
        state.evaluating = was_evaluating
    ranks = Collectives(trainer.accelerator)
    ours = recorded.flush(ranks) | (perplexity.result(ranks) if perplexity else {})
    named, trainers = {f"{prefix}_{name}": value for name, value in ours.items()}, output.metrics or {}
    return output._replace(metrics=trainers | named | trainers)  # Trainer's come first, and win a clash of names.


def _unpadder(trainer: LoopTrainer) -> Unpadder | None:
    """That of the run in progress, if there is one, as it has made its trials already."""
    options, loop = trainer.loop_options, trainer._loop_active
    if not options.unpad or options.perplexity or compat.foreign_method(trainer, "prediction_step"):
        return None
    unpadder = loop.micro_batcher.unpadder if loop else None
    unpadder = unpadder or Unpadder(trainer, OnceLogger(enabled=trainer.is_world_process_zero()))
    unpadder.check_trainer()
    return unpadder
