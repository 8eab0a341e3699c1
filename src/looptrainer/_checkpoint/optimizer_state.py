"""Tracks changes that a run makes to its optimizer or schedule, which Trainer's set-up would not repeat."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from looptrainer import compat
from looptrainer._utils.models import uncompiled
from looptrainer._utils.optimizers import bare_optimizer

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


Layout = dict[str, Any]


def _groups(trainer: LoopTrainer) -> list[list[str | list[int]]]:
    """Each parameter by its name, or by its shape if it is outside the model."""
    names = {id(parameter): name for name, parameter in uncompiled(trainer.model).named_parameters()}
    return [[names.get(id(p), list(p.shape)) for p in group["params"]] for group in trainer.optimizer.param_groups]


def _sizes(trainer: LoopTrainer) -> list[int]:
    return [len(group["params"]) for group in trainer.optimizer.param_groups]


def _require_own_schedule(trainer: LoopTrainer) -> None:
    """A schedule that is left on the old optimizer would be logged, and would set no rate."""
    scheduled = getattr(trainer.lr_scheduler, "optimizer", trainer.optimizer).param_groups[0]
    if any(group is scheduled for group in trainer.optimizer.param_groups):
        return
    if not compat.has_constant_schedule(trainer):
        raise RuntimeError(
            "self.optimizer was replaced, but self.lr_scheduler still belongs to the old one. Replace it too, or set "
            "it to None for a constant rate. For the schedule of your arguments, set it to None and then call "
            "self.create_scheduler(run.plan.max_steps)."
        )
    trainer.lr_scheduler = None
    compat.ensure_scheduler(trainer)


class OptimizerTracker:
    """Compares the optimizer and the schedule with those that Trainer's set-up made.

    Construct it right after that set-up. It keeps no replaced optimizer alive, as its state is large.
    """

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainer, self._current = trainer, trainer.optimizer
        self._first_optimizer = weakref.ref(bare_optimizer(trainer.optimizer))
        self._first_scheduler = weakref.ref(trainer.lr_scheduler)
        self._first_sizes = _sizes(trainer)
        self._first_trained = self._trained()
        self._rebuilt_before = False

    def follow_changes(self) -> None:
        """Catch up with an override or a callback that has replaced the optimizer or removed the scheduler."""
        trainer = self._trainer
        compat.ensure_scheduler(trainer)
        if trainer.optimizer is not self._current:
            compat.adopt_optimizer(trainer, self._current)
            self._current = trainer.optimizer
            _require_own_schedule(trainer)

    def _trained(self) -> dict[str, bool]:
        return {name: p.requires_grad for name, p in uncompiled(self._trainer.model).named_parameters()}

    def _replaced(self) -> dict[str, bool]:
        return {
            "optimizer": bare_optimizer(self._trainer.optimizer) is not self._first_optimizer(),
            "schedule": self._trainer.lr_scheduler is not self._first_scheduler(),
        }

    def _layout(self) -> Layout:
        trainer = self._trainer
        kinds = [type(bare_optimizer(trainer.optimizer)).__name__, type(trainer.lr_scheduler).__name__]
        return {"replaced": self._replaced(), "classes": kinds, "groups": _groups(trainer)}

    def layout(self) -> Layout | None:
        """Describe the optimizer and the schedule for a checkpoint, or return `None` if neither was rebuilt."""
        rebuilt = self._rebuilt_before or any(self._replaced().values()) or _sizes(self._trainer) != self._first_sizes
        return self._layout() if rebuilt else None

    def require_rebuilt(self, saved: Layout, source: str) -> None:
        """Raise unless `init_state` has rebuilt what the saved run had. Call it before the saved state is loaded."""
        current = self._layout()
        missed = [name for name, replaced in saved["replaced"].items() if replaced and not current["replaced"][name]]
        if missed:
            difference = f"replaced its {' and its '.join(missed)}"
        elif current["classes"] != saved["classes"]:
            difference = f"changed to {' with '.join(saved['classes'])} (here: {' with '.join(current['classes'])})"
        elif current["groups"] != saved["groups"]:
            sizes = [list(map(len, layout["groups"])) for layout in (saved, current)]
            difference = f"changed its optimizer's parameters (groups of {sizes[0]}; here of {sizes[1]})"
        else:
            self._rebuilt_before = True
            return
        raise ValueError(
            f"{source} can't be resumed as it is: that run had {difference}. Do the same in an override of "
            "init_state, after super().init_state(run), going by self.state.global_step. The saved state is then "
            "loaded into what you have built."
        )

    def switched_parameters(self) -> dict[str, bool]:
        """The `requires_grad` of each parameter that the run has frozen or unfrozen."""
        return {name: now for name, now in self._trained().items() if now != self._first_trained.get(name, now)}

    def switch_parameters(self, saved: dict[str, bool]) -> None:
        for name, parameter in uncompiled(self._trainer.model).named_parameters():
            if name in saved:
                parameter.requires_grad_(saved[name])
                # After a retry in the same process it is switched already, and must still be reported as switched.
                self._first_trained[name] = not saved[name]
