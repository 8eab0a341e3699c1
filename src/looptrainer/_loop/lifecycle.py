"""What has to be done at the start and the end of a run and of an epoch, whichever phases are overridden."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from transformers.trainer_utils import TrainOutput

from looptrainer import compat
from looptrainer._checkpoint import end_of_run
from looptrainer._checkpoint.baseline import Baseline
from looptrainer._data.position import NO_BATCH
from looptrainer._loop import rescoring, resume
from looptrainer._loop.components import LoopComponents
from looptrainer._loop.requirements import check_overrides
from looptrainer._loop.triggers import Evaluate
from looptrainer._utils.distributed import spans_nodes
from looptrainer._utils.logging import logger

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


# The start of a run


@contextmanager
def training(trainer: LoopTrainer, loop: LoopComponents) -> Iterator[None]:
    """From the end of `init_state` to the end of the run. It tidies up after an error too."""
    state, resumed_step = trainer._loop_state, loop.resumed.step if loop.run.checkpoint else None
    follow_init_state(trainer, loop)
    _warn_of_set_up(trainer, loop)
    state.time_shares.start()
    try:
        resume.load_after_init_state(trainer, loop)
        loop.external_parameters.follow_changes()
        loop.external_parameters.zero_grad()
        with loop.checkpoints.attached(partial(resume.state_dict, trainer, loop), resumed_step):
            yield
    except Exception as error:
        if loop.preemption.has_signal:  # It will end the process before the error is shown.
            logger.exception("Training failed after a signal had arrived.")
        if loop.batch_size_retry.carries_on(error):
            loop.counter.take_back()
            state.after_oom = resume.keep_in_memory(trainer, loop)
        raise
    finally:
        loop.loss.end_step()
        loop.baseline.attach(trainer.model)  # An override may have replaced the model.
        state.registry.forget_unclaimed()
        state.metrics.reset()
        loop.loss_scale.end_step()
        loop.data.close()
        loop.preemption.release_signals()


def follow_init_state(trainer: LoopTrainer, loop: LoopComponents) -> None:
    """An override of `prepare` or `init_state` may have replaced the model, the optimizer, the data or a phase."""
    check_overrides(trainer)
    loop.optimizers.follow_changes()
    handler = trainer.callback_handler
    handler.model, handler.optimizer, handler.lr_scheduler = trainer.model, trainer.optimizer, trainer.lr_scheduler
    handler.train_dataloader = loop.run.dataloader
    trainer.accelerator.sync_gradients = True
    if trainer.loop_options.nonfinite != "stock":
        compat.enable_engine_overflow_check(trainer)


def _warn_of_set_up(trainer: LoopTrainer, loop: LoopComponents) -> None:
    if compat.has_sharding_back_end(trainer) and trainer.args.save_on_each_node and spans_nodes(trainer.args):
        loop.log_once.warn(
            "With FSDP or DeepSpeed no node's own folder holds a whole checkpoint, so this run can't be resumed "
            "from them. Save to a folder that all nodes share, without save_on_each_node."
        )
    if fault := compat.sync_fault(trainer):
        loop.log_once.corrected(fault)


def epochs(trainer: LoopTrainer, loop: LoopComponents, evaluate: Evaluate) -> Iterator[int]:
    """Do what comes before the first epoch. Then set `run.epoch` to each epoch that is left, and yield it."""
    run = loop.run
    loop.counter.allow_interruptions()
    if not loop.resumed.is_after_oom:
        rescoring.update_best_score(trainer, loop, evaluate)
        loop.triggers.evaluate_on_start(evaluate)
    loop.data.begin()  # This comes no sooner, as an evaluation may draw from the collator's own generator.
    finished = resume.catch_up(trainer, loop, evaluate)
    if finished:
        loop.log_once.warn(f"This run trains no further: {finished}.")
        trainer.control.should_training_stop = True
    loop.batch_size_retry.can_retry = True
    for epoch in loop.data.epochs(finished is not None):
        if epoch != run.epoch:
            run.epoch, run.position = epoch, 0
        yield epoch


# During a run


def follow_changes(loop: LoopComponents) -> None:
    """Before a step's first forward pass. A callback may have changed the model or the optimizers."""
    loop.optimizers.follow_changes()
    loop.parameters.current()
    loop.external_parameters.follow_changes()


def check_epoch(trainer: LoopTrainer, loop: LoopComponents) -> None:
    """At its end. Stop a run whose data has run out, and raise if nothing can have been learnt."""
    state, control = trainer.state, trainer.control
    loop.steps.check_end_of_epoch()
    if loop.data.gave_no_batch:
        if state.global_step == 0:
            raise ValueError(NO_BATCH)
        loop.log_once.warn(
            f"The training data gave no batch in epoch {loop.run.epoch}, so training stops at step "
            f"{state.global_step} of {state.max_steps}. Is it a stream that can be read only once?"
        )
        control.should_training_stop = True
        control.should_save |= trainer.args.save_strategy == "steps" and not loop.checkpoints.has_current_step
    run_ends = loop.data.gave_no_batch or state.global_step >= state.max_steps
    cut_short = control.should_training_stop or control.should_epoch_stop or trainer.loop_options.epoch_length
    if run_ends or not cut_short:
        loop.nonfinite.require_learning(run_ends)


# The end of a run


def finish_saving(loop: LoopComponents) -> None:
    """Before `finalize`, which may read the last checkpoint. Weights that are not finite raise here."""
    loop.batch_size_retry.can_retry = False
    loop.steps.check_end_of_run()
    loop.checkpoints.finish()
    if loop.nonfinite.mode != "stock":
        loop.checkpoints.require_finite_weights()


def conclude(trainer: LoopTrainer, loop: LoopComponents) -> TrainOutput:
    """Log the totals, load the best model, and delete the checkpoints that are no longer needed."""
    state, stats = trainer._loop_state, loop.stats
    if state.in_session:  # It has no checkpoints, and no data whose tokens Trainer could have counted.
        setup, steps = replace(loop.setup, tokens=None), trainer.state.global_step or None
        return compat.conclude(trainer, setup, stats.start_time, steps, loop.triggers.extra_logs())
    if trainer.is_world_process_zero():
        state.time_shares.log(trainer, stats.throughput.own_padding_share())
    end_of_run.confirm_best(trainer, state.best_tracker)
    output = compat.conclude(trainer, loop.setup, stats.start_time, stats.counted_steps, loop.triggers.extra_logs())
    if not loop.preemption.paused:  # Otherwise the checkpoint to go on from would be deleted.
        end_of_run.finalize_folder(
            trainer, loop.run.trial, state.best_tracker, resume.how_run_ended(trainer, loop), state.locks
        )
    return output


def clean_up(trainer: LoopTrainer) -> None:
    compat.remove_neftune(trainer)
    trainer.is_in_train = False


def release(trainer: LoopTrainer) -> None:
    """When `train()` or a session is over, in whatever way: leave the trainer ready for another."""
    state = trainer._loop_state
    state.ended = state.after_oom = None
    state.seeds_order = True
    state.locks.close()
    if baseline := Baseline.find(trainer.model):
        baseline.drop_originals()
    clean_up(trainer)
