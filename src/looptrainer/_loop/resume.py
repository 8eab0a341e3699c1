"""Gather the components' state for a checkpoint, and hand it back to them on a resume.

A resume has three moments: `load` before `init_state`, `load_after_init_state`, and `catch_up` after `on_train_begin`.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from transformers.trainer_utils import HubStrategy

from looptrainer import compat
from looptrainer._checkpoint import optimizer_settings
from looptrainer._data import attached_generators
from looptrainer._loop.components import LoopComponents
from looptrainer._loop.resume_state import ResumeState
from looptrainer._loop.triggers import Evaluate
from looptrainer._utils import codec
from looptrainer._utils.callbacks import would_stop_again
from looptrainer._utils.rng import RNGState, device_states

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def state_dict(trainer: LoopTrainer, loop: LoopComponents) -> dict[str, Any]:
    """What a run needs, besides Trainer's files, to go on exactly where it is. The keys are a stored format."""
    args, scaler, state = trainer.args, trainer.accelerator.scaler, trainer._loop_state
    uploaded = args.push_to_hub and args.hub_strategy in (HubStrategy.CHECKPOINT, HubStrategy.ALL_CHECKPOINTS)
    subclass = compat.subclass_state(trainer, completions=not uploaded)
    return {
        "place": loop.data.saved_position().state_dict(),
        "loss": loop.stats.state_dict(),
        "metrics": state.metrics.training.state(),
        "outside": loop.external_parameters.state_dict(),
        "guard": loop.nonfinite.state_dict(),
        "owed": loop.triggers.due_after_save(),
        "stopped_by": loop.triggers.stopped_by,
        "callbacks": compat.callback_states(trainer),
        "subclass": {name: value for name, value in subclass.items() if codec.can_encode(value)},
        "scores": state.best_tracker.state(trainer),
        "settings": {
            "declared": loop.setup.declared,
            "rates": optimizer_settings.scheduled_rates(trainer.lr_scheduler),
        },
        "optimizer": loop.optimizers.layout(),
        "requires_grad": loop.optimizers.switched_parameters(),
        "scaler": None if scaler is None else scaler.state_dict(),
        "process": args.process_index,
        "device_generators": device_states(args.device),
        "attached_generators": attached_generators.of(trainer).attribute_states(),
        "unpad": loop.micro_batcher.state_dict(),
        "seeded_order": state.seeds_order,
        "whole_set_scores": not state.best_tracker.is_outdated,
    }


def keep_in_memory(trainer: LoopTrainer, loop: LoopComponents) -> ResumeState:
    """For another attempt in this process, whose model and optimizer are still there."""
    state, control, progress = trainer.state, trainer.control, state_dict(trainer, loop)
    progress["owed"]["should_save"] = control.should_save
    schedule = copy.deepcopy(trainer.lr_scheduler.state_dict())
    rates = [group["lr"] for group in trainer.optimizer.param_groups]
    registered = trainer._loop_state.registry.state()
    rebuilt = trainer.optimizer.state_dict() if progress["optimizer"] else None

    def load_schedule() -> None:
        trainer.lr_scheduler.load_state_dict(copy.deepcopy(schedule))
        for group, rate in zip(trainer.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def put_back() -> None:
        trainer.state, trainer.control = state, control
        if rebuilt is None:
            load_schedule()

    def load_optimizer() -> None:
        trainer.optimizer.load_state_dict(rebuilt)
        load_schedule()

    return ResumeState(
        step=state.global_step,
        progress=progress,
        read_registered=lambda _: dict(registered),
        load_rng=RNGState(trainer.args.device).restore,
        in_memory=put_back,
        load_optimizer=load_optimizer,
    )


def load(trainer: LoopTrainer, loop: LoopComponents) -> None:
    """The arguments of this run win over those that were stored."""
    resumed, saved, state = loop.resumed, loop.resumed.progress, trainer._loop_state
    if not resumed.is_resuming:
        return
    compat.apply_arguments(trainer)
    compat.admit_new_callbacks(trainer)
    if loop.run.checkpoint is not None:
        state.best_tracker.inherit(trainer, loop.run.checkpoint, saved["scores"] if saved else {})
        state.best_tracker.is_outdated = not resumed.has("whole_set_scores")
    loop.nonfinite.load_state_dict(saved and saved["guard"])
    if saved is None:  # Trainer wrote the checkpoint.
        return
    loop.stats.load_state_dict(saved["loss"])
    loop.micro_batcher.load_state_dict(saved["unpad"])
    state.metrics.training.load(saved["metrics"])
    compat.restore_callbacks(trainer, saved["callbacks"])
    compat.load_subclass_state(trainer, saved["subclass"], saved["place"]["shape"] == loop.data.shape)
    if saved["scaler"] and trainer.accelerator.scaler is not None:  # Trainer does this from 4.49 only.
        trainer.accelerator.scaler.load_state_dict(saved["scaler"])
    if not compat.engine_updates(trainer) and resumed.rebuilt_optimizer is None:
        optimizer_settings.apply_changes(trainer, loop.setup.declared, saved["settings"])
        optimizer_settings.apply_schedule(trainer, saved["settings"])


def load_after_init_state(trainer: LoopTrainer, loop: LoopComponents) -> None:
    """Load the state of what an override of `init_state` may have built."""
    resumed, saved = loop.resumed, loop.resumed.progress
    if resumed.read_registered is not None:
        registry = trainer._loop_state.registry
        registry.restore(resumed.read_registered(registry.self_placing), loop.log_once.warn)
    if saved is None:
        return
    loop.optimizers.switch_parameters(saved["requires_grad"])
    if resumed.rebuilt_optimizer is not None and resumed.load_optimizer is not None:
        source = loop.run.checkpoint or "The run that ran out of memory"
        loop.optimizers.require_rebuilt(resumed.rebuilt_optimizer, source)
        resumed.load_optimizer()
        optimizer_settings.apply_schedule(trainer, saved["settings"])
    if saved["process"] == trainer.args.process_index:
        attached_generators.of(trainer).set(saved["attached_generators"])
    loop.external_parameters.follow_changes()
    loop.external_parameters.load_state_dict(saved["outside"])
    if not resumed.is_after_oom:
        del saved["outside"]  # This copy would take device memory for the whole run.


def catch_up(trainer: LoopTrainer, loop: LoopComponents, evaluate: Evaluate) -> str | None:
    """Do what was still due when the checkpoint was written. Returns why the run is finished, if it is."""
    resumed, saved, triggers = loop.resumed, loop.resumed.progress, loop.triggers
    step, max_steps = trainer.state.global_step, trainer.state.max_steps
    loop.data.restore_rng = resumed.load_rng
    if resumed.load_rng is None:
        return None
    if resumed.ended is not None and _still_ended(trainer, resumed.ended):
        loop.data.skip_epoch_end()
        return f"it ended at step {resumed.ended[0]}. To go on, give it more steps or patience, or name a checkpoint"
    if saved is not None:
        # The callbacks have since seen this run begin, and perhaps evaluate.
        if trainer.control.should_training_stop or compat.evaluates_on_start(trainer):
            compat.restore_callbacks(trainer, saved["callbacks"])
            trainer.control.should_training_stop = False
        resumed.load_rng()
        triggers.run_due_after_resume(saved["owed"], evaluate)
        loop.data.restore_rng = RNGState(trainer.args.device).restore
        if would_stop_again(trainer, saved["stopped_by"]):
            triggers.stopped_by = saved["stopped_by"]
        if triggers.stopped_by or trainer.control.should_training_stop:
            return f"a callback stopped it early, at step {step}. To go on, remove it or give it more patience"
    if step >= max_steps:
        return f"it has made its {max_steps} steps. To go on, raise max_steps or num_train_epochs"
    return None


def how_run_ended(trainer: LoopTrainer, loop: LoopComponents) -> list[Any] | None:
    """For the manifest: the last step, and the callbacks that stopped it. `None` if it was merely interrupted."""
    state, stopped_by = trainer.state, loop.triggers.stopped_by
    if loop.resumed.ended is not None and _still_ended(trainer, loop.resumed.ended):
        return loop.resumed.ended
    return [state.global_step, stopped_by] if state.global_step >= state.max_steps or stopped_by else None


def _still_ended(trainer: LoopTrainer, ended: list[Any]) -> bool:
    step, stopped_by = ended
    return bool(step >= trainer.state.max_steps or would_stop_again(trainer, stopped_by))
