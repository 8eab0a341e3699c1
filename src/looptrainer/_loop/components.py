"""The objects that one run of the loop works with. `set_up.py` builds them."""

from __future__ import annotations

from dataclasses import dataclass

from transformers.trainer_utils import TrainOutput

from looptrainer import compat
from looptrainer._checkpoint.baseline import Baseline
from looptrainer._checkpoint.manager import CheckpointManager
from looptrainer._checkpoint.optimizer_state import OptimizerTracker
from looptrainer._data.windows import WindowIterator
from looptrainer._loop.batch_size_retry import BatchSizeRetry
from looptrainer._loop.control_sync import ControlSync
from looptrainer._loop.preemption import PreemptionHandler
from looptrainer._loop.resume_state import ResumeState
from looptrainer._loop.triggers import Triggers
from looptrainer._loss.hooks import LossHooks
from looptrainer._loss.passes import LossScaler
from looptrainer._metrics.samples import Samples
from looptrainer._metrics.training_stats import TrainingStats
from looptrainer._step.counter import MicroBatchCounter
from looptrainer._step.external_parameters import ExternalParameters
from looptrainer._step.gradient_sync import GradientSync
from looptrainer._step.loss_scale import LossScale
from looptrainer._step.micro_batches import MicroBatcher
from looptrainer._step.nonfinite import NonFiniteCheck
from looptrainer._step.parameters import ParameterCache
from looptrainer._step.replay import Replay
from looptrainer._step.tracker import StepTracker
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer.run import Run


@dataclass(kw_only=True)
class LoopComponents:
    """Each does one job and returns. They are kept under one name so that none collides with a subclass's attribute."""

    run: Run
    setup: compat.TrainerSetup  # What Trainer's set-up has worked out.
    resumed: ResumeState  # What this attempt goes on from, which may be nothing.
    ranks: Collectives  # Exchanges between processes.
    log_once: OnceLogger  # Warnings that are given once per run.

    # The first half of a step
    data: WindowIterator  # Draws windows, and knows the position in the data.
    steps: StepTracker  # Holds the step in progress, and notices a call that a rewritten phase has left out.
    micro_batcher: MicroBatcher  # Splits a window into the batches that the model gets.
    counter: MicroBatchCounter  # Counts tokens and FLOPs.
    loss: LossScaler  # Gives each micro-batch's loss its weight in the window.
    loss_hooks: LossHooks  # Runs loss_and_metrics and extra_losses.
    replay: Replay  # Gives a second pass over a window the same inputs and dropout.
    gradient_sync: GradientSync  # Averages gradients over processes.

    # The second half
    parameters: ParameterCache  # Lists the model's parameters.
    external_parameters: ExternalParameters  # Lists those that an optimizer has and the model has not.
    loss_scale: LossScale  # Removes fp16's loss scale from the gradients.
    nonfinite: NonFiniteCheck  # Keeps NaN and inf from the weights.
    optimizers: OptimizerTracker  # Follows an optimizer or a scheduler that is replaced during the run.
    stats: TrainingStats  # Keeps the running loss, and the last norm and rate, for the log.

    # Between steps
    control_sync: ControlSync  # Makes the processes agree on `trainer.control`.
    triggers: Triggers  # Logs, evaluates and saves when that is due.
    checkpoints: CheckpointManager  # Writes a checkpoint whole or not at all.
    baseline: Baseline  # Tells which frozen weights have changed, as a checkpoint must hold those.
    preemption: PreemptionHandler  # Saves and stops on a signal, or when time is up.
    samples: Samples  # Generates text now and then.
    batch_size_retry: BatchSizeRetry  # Decides whether auto_find_batch_size may try again.

    output: TrainOutput | None = None  # What `end_training` has returned.
