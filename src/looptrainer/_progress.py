"""What a run needs, besides stock's files, to go on exactly where it was."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from looptrainer import compat
from looptrainer._checkpoint import codec, manifest, settings
from looptrainer._checkpoint.additions import Additions
from looptrainer._checkpoint.lineage import Lineage
from looptrainer._data.feed import Feed
from looptrainer._data.place import Place
from looptrainer._generators import Generators
from looptrainer._guard import Guard
from looptrainer._ledger import Ledger
from looptrainer._metrics import Metrics
from looptrainer._reports import Reports
from looptrainer._trained import Trained


@dataclass
class Origin:
    """What an attempt at training goes on from: nothing, a checkpoint, or an attempt that ran out of memory.

    Attributes:
        progress, registered, position: The sections of looptrainer's state file.
        ended: As in the manifest.
        in_memory: Puts back what stock's set-up makes anew, where there is no checkpoint to load it from.
    """

    step: int = 0
    progress: dict[str, Any] | None = None
    registered: dict[str, Any] | None = None
    position: dict[str, int] | None = None
    ended: list[Any] | None = None
    load_generators: Callable[[], None] | None = None
    in_memory: Callable[[], None] | None = None

    @classmethod
    def read(cls, trainer: Any, additions: Additions, checkpoint: str | None, ended: list[Any] | None) -> Origin:
        if checkpoint is None:
            return cls()
        step = (manifest.read_json(Path(checkpoint, manifest.STATE)) or {}).get("global_step", 0)
        progress, registered, position = (
            additions.read(trainer, checkpoint, section) for section in ("progress", "registered", "position")
        )
        return cls(step, progress, registered or {}, position, ended, lambda: trainer._load_rng_state(checkpoint))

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

    def state(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "place": vars(self.feed.place()),
            "loss": self.ledger.state(),
            "metrics": self.metrics.training.state(),
            "outside": self.trained.state(),
            "guard": self.guard.state(),
            "owed": self.reports.owed(),
            "stopped_by": self.reports.stopped_by,
            "callbacks": compat.callback_states(trainer),
            "subclass": {name: value for name, value in compat.peer_state(trainer).items() if codec.can_encode(value)},
            "scores": self.lineage.state(trainer),
            "settings": {"declared": self.handover.declared, "rates": settings.scheduled_rates(trainer.lr_scheduler)},
        }

    def in_memory(self, additions: Additions) -> Origin:
        """For another attempt in this process, whose model and optimizer are still there."""
        trainer, state, control = self.trainer, self.trainer.state, self.trainer.control
        schedule = copy.deepcopy(trainer.lr_scheduler.state_dict())
        rates = [group["lr"] for group in trainer.optimizer.param_groups]

        def put_back() -> None:
            trainer.state, trainer.control = state, control
            trainer.lr_scheduler.load_state_dict(copy.deepcopy(schedule))
            for group, rate in zip(trainer.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate

        generators = Generators(trainer.args.device)
        return Origin(
            state.global_step, self.state(), additions.registry.state(), None, None, generators.restore, put_back
        )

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
            if not trainer.is_deepspeed_enabled:
                settings.apply_changes(trainer, self.handover.declared, saved["settings"])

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
