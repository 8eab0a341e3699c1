"""Lets a resumed run's optimizer settings and schedule win over those that Trainer loads from the checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LambdaLR

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


Groups = list[dict[str, Any]]


def scheduled_rates(scheduler: Any) -> list[float] | None:
    """What the schedule gives for the next update, if it is a function of the step alone."""
    if not isinstance(scheduler, LambdaLR):
        return None
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=False)
    return [float(base * factor(scheduler.last_epoch)) for base, factor in pairs]


def apply_changes(trainer: LoopTrainer, declared: Groups, saved: dict[str, Any]) -> None:
    """Apply the settings that the user has changed since the saved run.

    The others keep their loaded values, which a callback or a scheduler may have set.
    """
    groups, scheduler = trainer.optimizer.param_groups, trainer.lr_scheduler
    if not len(groups) == len(declared) == len(saved["declared"]):
        return
    for index, (group, new, old) in enumerate(zip(groups, declared, saved["declared"], strict=True)):
        changed = {key: value for key, value in new.items() if key in old and old[key] != value}
        if (rate := changed.pop("lr", None)) is not None:
            group["lr"] = group["lr"] / old["lr"] * rate if old["lr"] else rate
            if "base_lrs" in vars(scheduler):
                scheduler.base_lrs[index] = rate
        group.update(changed)
    if declared != saved["declared"]:
        _update_logged_rates(trainer)


def apply_schedule(trainer: LoopTrainer, saved: dict[str, Any]) -> None:
    """Recompute the next update's learning rate, since the saved run may have had another schedule."""
    rates = scheduled_rates(trainer.lr_scheduler)
    if rates is not None and rates != saved["rates"]:
        for group, rate in zip(trainer.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        _update_logged_rates(trainer)


def _update_logged_rates(trainer: LoopTrainer) -> None:
    if "_last_lr" in vars(trainer.lr_scheduler):
        trainer.lr_scheduler._last_lr = [group["lr"] for group in trainer.optimizer.param_groups]
