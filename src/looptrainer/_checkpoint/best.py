"""Tracks the checkpoints that a run has saved, also before a resume, and which of them is the best."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from looptrainer import compat
from looptrainer._checkpoint import catalog, files, manifest, validation
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import logger

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class BestCheckpointTracker:
    """Keeps `best_model_checkpoint` on the best of the checkpoints that were saved.

    Trainer's `best_metric` and `best_global_step` go by all evaluations, saved or not.

    Attributes:
        runs: The run's number in each folder that it has saved to.
        saved: The path for each step that was saved.
        scores: `metric_for_best_model` for each step that was evaluated.
        is_outdated: The scores are from Trainer or from format 1, and can't be compared with ours.
    """

    def __init__(self) -> None:
        self.runs: dict[Path, int] = {}
        self.saved: dict[int, str] = {}
        self.scores: dict[int, float] = {}
        self.is_outdated = False

    def inherit(self, trainer: LoopTrainer, checkpoint: str, scores: Mapping[str, Mapping[int, float]]) -> None:
        """Take over the checkpoints and scores of the run that saved `checkpoint`, even if its folder has moved."""
        path, state = Path(checkpoint), trainer.state
        entries = catalog.in_order(path.parent)
        last = next((entry for entry in entries if entry.path.name == path.name), None)
        for entry in catalog.ancestry(entries, last) if last else ():
            self.saved[entry.step] = os.path.join(os.path.dirname(os.path.normpath(checkpoint)), entry.path.name)
        if last and last.manifest:
            self.runs[path.parent.resolve()] = last.manifest.run
        stored = manifest.read_json(path / files.TRAINER_STATE) or {}
        best = stored.get("best_model_checkpoint")
        if best and (step := catalog.step_of(best)) is not None:
            beside = self.saved.get(step)
            if os.path.isdir(best) and (beside is None or os.path.samefile(best, beside)):
                self.saved[step] = best
        if (name := best_metric_name(trainer)) is not None:
            logged = {int(each["step"]): each[name] for each in state.log_history if name in each and each.get("step")}
            self.scores = dict(scores.get(name, logged))
            if best and (step := catalog.step_of(best)) is not None and state.best_metric is not None:
                self.scores.setdefault(step, state.best_metric)
            state.best_model_checkpoint = best
            self.name_best(trainer)

    def state(self, trainer: LoopTrainer) -> dict[str, dict[int, float]]:
        name = best_metric_name(trainer)
        return {} if name is None else {name: dict(self.scores)}

    @staticmethod
    def decides(trainer: LoopTrainer) -> bool:
        """Whether this tracker sets `best_model_checkpoint`. It doesn't if the user's code has named another folder."""
        named = trainer.state.best_model_checkpoint
        users_folder = named is not None and catalog.step_of(named) is None and os.path.isdir(named)
        return best_metric_name(trainer) is not None and not users_folder

    def name_best(self, trainer: LoopTrainer, saving: int | None = None) -> None:
        """Set `best_model_checkpoint`. The checkpoint for step `saving` is not in its place yet."""
        if self.decides(trainer):
            ranked = self._ranked(trainer, self.saved)
            present = (path for path in ranked if path == self.saved.get(saving or -1) or catalog.is_checkpoint(path))
            trainer.state.best_model_checkpoint = next(present, None)

    def note_score(self, trainer: LoopTrainer, metrics: Mapping[str, Any] | None) -> None:
        """Take this step's score from `metrics`. Every process must call it, and all take the main one's."""
        if metrics is not None and (name := best_metric_name(trainer)) is not None:
            score = Collectives(trainer.accelerator).gather(float(metrics[name]) if name in metrics else None)[0]
            if score is not None:
                self.scores[trainer.state.global_step] = score
                if trainer.args.world_size > 1 and isinstance(metrics, dict):
                    metrics[name] = score

    def last_good(self) -> str:
        """A sentence for an error message, which names the newest complete checkpoint."""
        newest_first = (self.saved[step] for step in sorted(self.saved, reverse=True))
        path = next((path for path in newest_first if catalog.is_checkpoint(path)), None)
        return f"The last good checkpoint is {path}." if path else "This run has no checkpoint yet."

    def best_loadable(self, trainer: LoopTrainer) -> str | None:
        """The best checkpoint whose weights can be loaded."""
        for path in self._ranked(trainer, self.saved):
            fault = validation.fault_in_weights(Path(path)) if catalog.is_checkpoint(path) else "it is gone"
            if fault is None:
                return path
            if path == trainer.state.best_model_checkpoint:
                logger.warning(f"The best checkpoint, {path}, can't be used: {fault}. The next best takes its place.")
        return None

    def _ranked(self, trainer: LoopTrainer, paths: Mapping[int, str]) -> list[str]:
        """The paths that have a score, best first. One that a subclass has chosen comes before all others."""
        sign = -1 if trainer.args.greater_is_better else 1
        steps = [step for step in paths if not math.isnan(self.scores.get(step, math.nan))]
        steps.sort(key=lambda step: (sign * self.scores[step], step))
        subclass_choice = compat.subclass_best(trainer)
        chosen = [path for step, path in paths.items() if subclass_choice and step == catalog.step_of(subclass_choice)]
        return [*chosen, *(paths[step] for step in steps)]


def best_metric_name(trainer: LoopTrainer) -> str | None:
    name: str | None = trainer.args.metric_for_best_model
    return name if name is None or name.startswith("eval_") else f"eval_{name}"
