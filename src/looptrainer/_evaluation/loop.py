"""Run Trainer's `evaluation_loop` on real rows only, and put the whole set's figures into its output."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer_utils import EvalLoopOutput

from looptrainer import compat
from looptrainer._data.loader_parts import loader_parts
from looptrainer._data.workers import ignoring_signals
from looptrainer._evaluation.batches import EvaluationBatches
from looptrainer._evaluation.outputs import OutputCollector
from looptrainer._evaluation.precision import model_restored
from looptrainer._loss.hooks import LossHooks
from looptrainer._loss.side_effects import side_effects_undone
from looptrainer._loss.whole_set import SetLoss
from looptrainer._metrics.perplexity import Perplexity
from looptrainer._step.micro_batches import Context
from looptrainer._unpad.unpadder import Unpadder
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.rng import fork_rng
from looptrainer._utils.rng_tracker import RNGTracker
from looptrainer._utils.seeded_sampler import seed_global_generators

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

# Trainer's loss is kept where it differs from ours by no more than float32's rounding.
_ROUNDING = 1e-6


def evaluate_set(
    trainer: LoopTrainer, loop_over: Callable[[Any], EvalLoopOutput], dataloader: Any, prefix: str, predicts: bool
) -> EvalLoopOutput:
    """Have Trainer `loop_over` the dataloader.

    What we add goes into that loop's own output, so it is logged, is seen by callbacks and can pick the best model.
    """
    state, ranks = trainer._loop_state, Collectives(trainer.accelerator)
    limit = None if predicts else trainer.loop_options.max_eval_batches  # predict() owes a result for every row.
    batches = EvaluationBatches(trainer, dataloader, limit)
    outputs, step = OutputCollector(trainer, batches, predicts), _Step(trainer, batches)

    def prediction_step(*args: Any, **kwargs: Any) -> Any:
        with outputs.inside_step():
            result = step.run(*args, **kwargs)
        return outputs.from_step(*result)

    prediction_step.plain = step.plain  # type: ignore[attr-defined]
    was_evaluating, state.evaluating = state.evaluating, True
    try:
        with (
            _randomness_isolated(trainer, dataloader, seeded=not predicts),
            model_restored(trainer),
            ignoring_signals(trainer, dataloader),
            state.metrics.redirected() as recorded,
            outputs.collecting(),
            compat.prediction_step_replaced(trainer, prediction_step),
        ):
            output = outputs.completed(loop_over(batches))
    finally:
        state.evaluating = was_evaluating
        trainer.callback_handler.eval_dataloader = dataloader
        batches.close()

    loss, figures = step.set_loss.result(ranks)
    ours = recorded.flush(ranks) | figures | (step.perplexity.result(ranks) if step.perplexity else {})
    metrics = dict(output.metrics or {})
    if loss is not None and not math.isclose(loss, metrics.get(f"{prefix}_loss", loss), rel_tol=_ROUNDING):
        metrics[f"{prefix}_loss"] = loss
    for name, value in ours.items():
        metrics.setdefault(f"{prefix}_{name}", value)  # A result of `compute_metrics` wins a clash of names.
    return output._replace(metrics=metrics, num_samples=batches.rows_seen(output.num_samples))


@contextmanager
def _randomness_isolated(trainer: LoopTrainer, dataloader: Any, seeded: bool) -> Iterator[None]:
    """Training draws the same numbers whether or not it evaluates. If `seeded`, so does every evaluation."""
    device, seed = trainer.args.device, trainer.args.seed + trainer.args.process_index
    with fork_rng(device), RNGTracker(loader_parts(trainer, dataloader).parts).undone():
        if seeded:
            seed_global_generators(seed)
            if device.type != "cpu" and hasattr(module := getattr(torch, device.type, None), "manual_seed"):
                module.manual_seed(seed)  # type: ignore[union-attr]
        yield


class _Step:
    """Stands outside of `prediction_step`, and adds each batch's loss and metrics to those of the set."""

    def __init__(self, trainer: LoopTrainer, batches: EvaluationBatches) -> None:
        self._trainer, self._batches = trainer, batches
        # `compute_metrics` may start an evaluation of its own, whose batches must not be added to the outer one's.
        self.plain = getattr(trainer.prediction_step, "plain", trainer.prediction_step)
        self._unpadder, self._metrics = _unpadder(trainer), trainer._loop_state.metrics
        self.set_loss = SetLoss(trainer, LossHooks(trainer))
        self.perplexity = Perplexity(trainer, self._metrics) if trainer.loop_options.perplexity else None

    def run(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        def call(batch: Any, loss_only: bool) -> Any:
            return self.plain(model, batch, loss_only, *args, **kwargs)

        last = self._batches.last_round
        if last is None or last.short_batch is None:
            return self._pass(model, call, inputs, prediction_loss_only, is_real=last is None or last.rows > 0)
        # A step may exchange tensors, which must have one shape on all processes. So they all run their filled batch,
        # and then all run the short one. Each keeps the pass that has its own rows.
        filled = self._pass(
            model, call, last.filled, prediction_loss_only, is_real=last.rows > 0 and not last.owns_short_batch
        )
        recorded = self._metrics.target
        with side_effects_undone(self._trainer, None), self._metrics.redirected(recorded):
            short = self._pass(
                model, call, copy.copy(last.short_batch), prediction_loss_only, is_real=last.owns_short_batch
            )
        return short if last.owns_short_batch else filled

    def _pass(self, model: Any, call: Callable[[Any, bool], Any], batch: Any, loss_only: bool, is_real: bool) -> Any:
        """A pass that is not real only keeps this process in step with the others."""
        with ExitStack() as stack:
            stack.enter_context(nullcontext() if is_real else self._metrics.redirected())
            if self.perplexity:
                stack.enter_context(self.perplexity.measuring(model, batch, is_real))
            if self._unpadder and loss_only:
                call = partial(_inside, self._unpadder.for_loss(batch), call)
            return self.set_loss.run(model, call, batch, loss_only, is_real)


def _inside(context: Context, call: Callable[..., Any], *args: Any) -> Any:
    with context():
        return call(*args)


def _unpadder(trainer: LoopTrainer) -> Unpadder | None:
    """Use the unpadder of the run in progress, if there is one, as it has made its trials already."""
    options, loop = trainer.loop_options, trainer._loop_active
    # A `prediction_step` of the user's may read the outputs at padding, where no trial of the loss would show it.
    is_known = not compat.foreign_method(trainer, "prediction_step") or compat.defined_by(
        trainer, "prediction_step", "trl"
    )
    if not options.unpad or options.perplexity or not is_known:
        return None
    unpadder = loop.micro_batcher.unpadder if loop else None
    return unpadder or Unpadder(trainer, OnceLogger(enabled=trainer.is_world_process_zero()), LossHooks(trainer))
