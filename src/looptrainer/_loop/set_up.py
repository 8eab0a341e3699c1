"""The body of `prepare`: have Trainer set a run up, and build the loop's components around the result."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._checkpoint import model_state
from looptrainer._checkpoint.baseline import Baseline
from looptrainer._checkpoint.best import BestCheckpointTracker
from looptrainer._checkpoint.manager import CheckpointManager
from looptrainer._checkpoint.optimizer_state import OptimizerTracker
from looptrainer._data.order import training_loader
from looptrainer._data.position import PositionMapper
from looptrainer._data.windows import WindowIterator
from looptrainer._loop.batch_size_retry import BatchSizeRetry
from looptrainer._loop.components import LoopComponents
from looptrainer._loop.control_sync import ControlSync
from looptrainer._loop.preemption import PreemptionHandler
from looptrainer._loop.requirements import check_options, check_overrides
from looptrainer._loop.resume_state import ResumeState
from looptrainer._loop.signals import Signals
from looptrainer._loop.subclass_checks import PHASES
from looptrainer._loop.triggers import Triggers
from looptrainer._loss.hooks import LossHooks
from looptrainer._loss.passes import LossScaler
from looptrainer._loss.weights import LossWeights
from looptrainer._metrics.samples import Samples
from looptrainer._metrics.training_stats import TrainingStats
from looptrainer._step.bad_steps import BadSteps
from looptrainer._step.counter import MicroBatchCounter
from looptrainer._step.external_parameters import ExternalParameters
from looptrainer._step.gradient_sync import GradientSync
from looptrainer._step.loss_scale import LossScale
from looptrainer._step.micro_batches import MicroBatcher
from looptrainer._step.nonfinite import NonFiniteCheck
from looptrainer._step.oom_splitting import OomSplitter
from looptrainer._step.parameters import ParameterCache
from looptrainer._step.replay import Replay
from looptrainer._step.tracker import StepTracker
from looptrainer._unpad.unpadder import Unpadder
from looptrainer._utils.callbacks import has_user_callbacks
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.models import uncompiled
from looptrainer.run import Run

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def set_up(trainer: LoopTrainer, run: Run, trainer_loop: Callable[..., Any]) -> LoopComponents:
    """Also fills in `run`. `trainer_loop` is Trainer's own `_inner_training_loop`."""
    check_options(trainer)
    check_overrides(trainer)
    started, state, args = time.monotonic(), trainer._loop_state, trainer.args
    if not state.in_session and (args.save_strategy != "no" or trainer.loop_options.max_seconds is not None):
        state.locks.acquire(trainer._get_output_dir(run.trial), args, Collectives(trainer.accelerator))

    resumed = state.after_oom or ResumeState.read(trainer, run.checkpoint, state.ended)
    mapper = PositionMapper(trainer, run.checkpoint, resumed.position)
    # DDP and DeepSpeed send the first process's weights to the others, which is not a change that training has made.
    broadcasts = (args.world_size > 1 or compat.engine_updates(trainer)) and not compat.shards_weights(trainer)
    state.seeds_order = resumed.has("seeded_order")
    with (
        _new_baseline(trainer).around_set_up(uncompiled(trainer.model)) if broadcasts else nullcontext(),
        compat.getter_replaced(
            trainer, "get_train_dataloader", partial(training_loader, trainer, trainer.get_train_dataloader)
        ),
    ):
        setup = compat.prepare(
            trainer,
            trainer_loop,
            run,
            measure=partial(mapper.measure, step=resumed.step),
            replans=mapper.plan_may_change,
            loads_optimizer=resumed.rebuilt_optimizer is None,
        )
    baseline = _new_baseline(trainer)
    if run.checkpoint is not None and compat.engine_loads_weights(trainer):
        model_state.load_after_engine(trainer, Path(run.checkpoint), baseline)
    if resumed.in_memory is None:
        state.best_tracker = BestCheckpointTracker()
    else:
        resumed.in_memory()
    return _build(trainer, run, setup, resumed, mapper, baseline, started)


def _build(
    trainer: LoopTrainer,
    run: Run,
    setup: compat.TrainerSetup,
    resumed: ResumeState,
    mapper: PositionMapper,
    baseline: Baseline,
    started: float,
) -> LoopComponents:
    state, options = trainer._loop_state, trainer.loop_options
    metrics, log_once, signals = state.metrics, OnceLogger(enabled=trainer.is_world_process_zero()), Signals()
    data, stats = WindowIterator(trainer, run, setup, mapper, log_once), TrainingStats(trainer)
    parameters, external = ParameterCache(trainer, run), ExternalParameters(trainer, run, state.registry)
    hooks, gradient_sync = LossHooks(trainer), GradientSync(trainer, run, external)
    weights = LossWeights(trainer, run, hooks, gradient_sync, parameters, log_once)

    def trained() -> list[torch.Tensor]:
        return [*parameters.current(), *external.trained]

    subclass_saves = bool(trainer._loop_overrides("_save_checkpoint"))
    checkpoints = CheckpointManager(trainer, baseline, state.registry, state.best_tracker, state.locks, subclass_saves)
    loss_scale = LossScale(trainer, trained)
    nonfinite = NonFiniteCheck(
        trainer,
        parameters,
        external,
        loss_scale,
        log_once,
        checkpoints.require_finite_weights,
        BadSteps(trainer, _explain),
    )
    control_sync = ControlSync(trainer, signals)
    triggers = Triggers(trainer, run, stats, nonfinite, checkpoints, control_sync)
    oom_splitter = OomSplitter(trainer, trained, metrics, log_once)
    return LoopComponents(
        run=run,
        setup=setup,
        resumed=resumed,
        ranks=Collectives(trainer.accelerator),
        log_once=log_once,
        data=data,
        steps=StepTracker(trainer, run),
        micro_batcher=MicroBatcher(
            oom_splitter if options.split_on_oom else None,
            Unpadder(trainer, log_once, hooks, weights.dry_run) if options.unpad else None,
        ),
        counter=MicroBatchCounter(trainer, parameters, stats.throughput, log_once),
        loss=LossScaler(trainer, run, weights, hooks, trained, log_once),
        loss_hooks=hooks,
        replay=Replay(trainer, metrics),
        gradient_sync=gradient_sync,
        parameters=parameters,
        external_parameters=external,
        loss_scale=loss_scale,
        nonfinite=nonfinite,
        optimizers=OptimizerTracker(trainer),
        stats=stats,
        control_sync=control_sync,
        triggers=triggers,
        checkpoints=checkpoints,
        baseline=baseline,
        preemption=PreemptionHandler(trainer, data, triggers, checkpoints, control_sync, signals, log_once, started),
        samples=Samples(trainer, run, metrics, every=None if state.in_session else options.sample_steps),
        batch_size_retry=BatchSizeRetry(trainer),
    )


def _explain(*step: Any) -> str:
    from looptrainer._diagnosis.bad_step import explain  # A healthy run doesn't import it.

    return explain(*step)


def take_baseline(trainer: LoopTrainer) -> Baseline:
    """That of the run in progress. Outside of one, take it before a checkpoint is loaded or an update is made."""
    return trainer._loop_active.baseline if trainer._loop_active else _new_baseline(trainer)


def _new_baseline(trainer: LoopTrainer) -> Baseline:
    baseline = Baseline.take(trainer)
    if trainer.args.load_best_model_at_end:
        may_change = bool(trainer._loop_overrides(*PHASES)) or has_user_callbacks(trainer)
        local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", trainer.args.world_size))
        baseline.keep_originals(uncompiled(trainer.model), may_change, local_processes)
    return baseline
