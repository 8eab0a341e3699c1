"""What a run needs, besides stock's files, to go on exactly where it was."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import HubStrategy

from looptrainer import compat
from looptrainer._checkpoint import codec, files, manifest, settings, state_file
from looptrainer._checkpoint.lineage import Lineage
from looptrainer._checkpoint.optimizer_state import OptimizerTracker
from looptrainer._checkpoint.registry import Registry
from looptrainer._data import attached_generators
from looptrainer._data.feed import Feed
from looptrainer._data.place import Place
from looptrainer._generators import Generators, device_states, set_device_states
from looptrainer._guard import Guard
from looptrainer._ledger import Ledger
from looptrainer._metrics import Metrics
from looptrainer._reports import Reports
from looptrainer._trained import Trained

_ADDED_IN_FORMAT_2: dict[str, Any] = {
    "optimizer": None,
    "requires_grad": {},
    "scaler": None,
    "process": None,
    "device_generators": [],
    "attached_generators": {},
}


def _devices(trainer: Any) -> list[torch.device]:
    """Those whose generators training may draw from. Trainer saves only the current one's, and never Apple's."""
    devices = [trainer.args.device, *(parameter.device for parameter in trainer.model.parameters())]
    if trainer.args.n_gpu > 1:  # DataParallel
        devices += [torch.device("cuda", index) for index in range(trainer.args.n_gpu)]
    return [device for device in dict.fromkeys(devices) if device.type not in ("cpu", "meta")]


@dataclass
class Origin:
    """What an attempt at training goes on from: nothing, a checkpoint, or an attempt that ran out of memory.

    Attributes:
        progress, registered: The sections of looptrainer's state file.
        ended: As in the manifest.
        in_memory: Puts back what stock's set-up makes anew, where there is no checkpoint to load it from.
        load_optimizer: Loads the state of an optimizer and a schedule that `init_state` has rebuilt.
    """

    step: int = 0
    progress: dict[str, Any] | None = None
    registered: dict[str, Any] | None = None
    ended: list[Any] | None = None
    load_generators: Callable[[], None] | None = None
    in_memory: Callable[[], None] | None = None
    load_optimizer: Callable[[], None] | None = None

    @classmethod
    def read(cls, trainer: Any, checkpoint: str | None, ended: list[Any] | None) -> Origin:
        if checkpoint is None:
            return cls()
        step = (manifest.read_json(Path(checkpoint, files.TRAINER_STATE)) or {}).get("global_step", 0)
        rank, device = trainer.args.process_index, trainer.args.device
        progress, registered = (state_file.read(checkpoint, name, rank, device) for name in ("progress", "registered"))
        if progress is not None:
            progress = _ADDED_IN_FORMAT_2 | progress

        def load_generators() -> None:
            trainer._load_rng_state(checkpoint)
            if progress is not None and progress["process"] == rank:  # A new process must not draw as the first does.
                set_device_states(_devices(trainer), progress["device_generators"])

        load_optimizer = partial(compat.load_optimizer, trainer, checkpoint)
        return cls(step, progress, registered or {}, ended, load_generators, load_optimizer=load_optimizer)

    @property
    def rebuilt_optimizer(self) -> Any:
        """Its layout, if the saved run had an optimizer or a schedule that the set-up doesn't make."""
        return self.progress["optimizer"] if self.progress else None

    @property
    def place(self) -> Place | None:
        return Place(**self.progress["place"]) if self.progress else None


@dataclass
class Progress:
    """Gathers the state of the run's collaborators, and hands it back to them."""

    trainer: Any
    handover: compat.Handover
    feed: Feed
    ledger: Ledger
    guard: Guard
    reports: Reports
    metrics: Metrics
    lineage: Lineage
    trained: Trained
    optimizers: OptimizerTracker

    def state(self) -> dict[str, Any]:
        trainer, args, scaler = self.trainer, self.trainer.args, self.trainer.accelerator.scaler
        uploaded = args.push_to_hub and args.hub_strategy in (HubStrategy.CHECKPOINT, HubStrategy.ALL_CHECKPOINTS)
        subclass = compat.peer_state(trainer, completions=not uploaded)
        return {
            "place": vars(self.feed.place()),
            "loss": self.ledger.state(),
            "metrics": self.metrics.training.state(),
            "outside": self.trained.state(),
            "guard": self.guard.state(),
            "owed": self.reports.owed(),
            "stopped_by": self.reports.stopped_by,
            "callbacks": compat.callback_states(trainer),
            "subclass": {name: value for name, value in subclass.items() if codec.can_encode(value)},
            "scores": self.lineage.state(trainer),
            "settings": {"declared": self.handover.declared, "rates": settings.scheduled_rates(trainer.lr_scheduler)},
            "optimizer": self.optimizers.layout(),
            "requires_grad": self.optimizers.switched_parameters(),
            "scaler": None if scaler is None else scaler.state_dict(),
            "process": args.process_index,
            "device_generators": device_states(_devices(trainer)),
            "attached_generators": attached_generators.of(trainer).own_states(),
        }

    def in_memory(self, registry: Registry) -> Origin:
        """For another attempt in this process, whose model and optimizer are still there."""
        trainer, state, control = self.trainer, self.trainer.state, self.trainer.control
        progress = self.state()
        progress["owed"]["should_save"] = control.should_save
        schedule = copy.deepcopy(trainer.lr_scheduler.state_dict())
        rates = [group["lr"] for group in trainer.optimizer.param_groups]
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

        generators = Generators(trainer.args.device)
        return Origin(state.global_step, progress, registry.state(), None, generators.restore, put_back, load_optimizer)

    def load(self, origin: Origin, checkpoint: str | None) -> None:
        """In `init_state`. The arguments of this run win over those stored."""
        trainer, saved = self.trainer, origin.progress
        if origin.load_generators is None:
            return
        compat.apply_arguments(trainer)
        compat.admit_new_callbacks(trainer)
        if checkpoint is not None:
            self.lineage.inherit(trainer, checkpoint, saved["scores"] if saved else {})
        self.guard.load(saved and saved["guard"])
        if saved is not None:
            self.ledger.load(saved["loss"])
            self.metrics.training.load(saved["metrics"])
            compat.restore_callbacks(trainer, saved["callbacks"])
            compat.load_peer_state(trainer, saved["subclass"], saved["place"]["shape"] == self.feed.shape)
            if saved["scaler"] and trainer.accelerator.scaler is not None:  # Trainer does this from 4.49 only.
                trainer.accelerator.scaler.load_state_dict(saved["scaler"])
            if not trainer.is_deepspeed_enabled and origin.rebuilt_optimizer is None:
                settings.apply_changes(trainer, self.handover.declared, saved["settings"])
                settings.apply_schedule(trainer, saved["settings"])

    def load_after_init_state(self, origin: Origin, checkpoint: str | None) -> None:
        """The state of what an override of `init_state` may have built."""
        trainer, saved = self.trainer, origin.progress
        if saved is None:
            return
        self.optimizers.switch_parameters(saved["requires_grad"])
        if origin.rebuilt_optimizer is not None and origin.load_optimizer is not None:
            self.optimizers.require_rebuilt(origin.rebuilt_optimizer, checkpoint or "The run that ran out of memory")
            origin.load_optimizer()
            settings.apply_schedule(trainer, saved["settings"])
        if saved["process"] == trainer.args.process_index:
            attached_generators.of(trainer).set(saved["attached_generators"])
        self.trained.update()
        self.trained.zero_outside()
        self.trained.load(saved["outside"])

    def go_on(self, origin: Origin) -> str | None:
        """Just before the first epoch: do what the saved run still owed. Returns why it is finished, if it is."""
        trainer, saved = self.trainer, origin.progress
        step, max_steps = trainer.state.global_step, trainer.state.max_steps
        self.feed.restore_generators = origin.load_generators
        if origin.load_generators is None:
            return None
        if origin.ended is not None and self._still_ended(origin.ended):
            self.feed.forgo_epoch_end()
            return f"it ended at step {origin.ended[0]}. To go on, give it more steps or patience, or name a checkpoint"
        if saved is not None:
            # The callbacks have since seen this run begin, and perhaps evaluate.
            if trainer.control.should_training_stop or compat.evaluates_on_start(trainer):
                compat.restore_callbacks(trainer, saved["callbacks"])
                trainer.control.should_training_stop = False
            origin.load_generators()
            self.reports.pay(saved["owed"])
            self.feed.restore_generators = Generators(trainer.args.device).restore
            if compat.would_stop_again(trainer, saved["stopped_by"]):
                self.reports.stopped_by = saved["stopped_by"]
            if self.reports.stopped_by or trainer.control.should_training_stop:
                return f"a callback stopped it early, at step {step}. To go on, remove it or give it more patience"
        if step >= max_steps:
            return f"it has made its {max_steps} steps. To go on, raise max_steps or num_train_epochs"
        return None

    def ended(self, origin: Origin) -> list[Any] | None:
        """For the manifest, at the end of a run; `None` if it was merely interrupted."""
        state = self.trainer.state
        if origin.ended is not None and self._still_ended(origin.ended):
            return origin.ended
        over = state.global_step >= state.max_steps or self.reports.stopped_by
        return [state.global_step, self.reports.stopped_by] if over else None

    def _still_ended(self, ended: list[Any]) -> bool:
        step, stopped_by = ended
        return bool(step >= self.trainer.state.max_steps or compat.would_stop_again(self.trainer, stopped_by))
