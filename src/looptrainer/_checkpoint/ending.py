"""The checkpoints at the end of a run: which one is loaded as the best, and which are deleted."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from looptrainer import compat
from looptrainer._checkpoint.folder import RunFolder
from looptrainer._checkpoint.lineage import Lineage
from looptrainer._ranks import Ranks


def confirm_best(trainer: Any, lineage: Lineage) -> None:
    """Leave `best_model_checkpoint` on the best checkpoint that is whole."""
    ranks = Ranks(trainer.accelerator)
    if not ranks.any(not lineage.decides(trainer)):
        checks = trainer.is_world_process_zero()
        found = ranks.together(lambda: lineage.best_whole(trainer) if checks else None)[0]
        own = (path for path in lineage.saved.values() if found and Path(path).name == Path(found).name)
        trainer.state.best_model_checkpoint = next(own, found)  # nodes may spell the folder differently


def keep_only_best(trainer: Any, trial: Any, ended: list[int] | None) -> None:
    """With `save_total_limit=1` the newest was kept beside the best, for resuming; now it can go.

    `ended` is what the resumed checkpoint said of an earlier end.
    """
    args, state = trainer.args, trainer.state
    best = state.best_model_checkpoint
    # If the best one is gone, what is left is all that the user has.
    if args.save_total_limit == 1 and args.should_save and best is not None and Path(best).is_dir():
        if args.load_best_model_at_end and (ended is None or state.max_steps > ended[1]):
            ended = [state.global_step, state.max_steps]
        folder = trainer._get_output_dir(trial)
        RunFolder(folder).keep_only(Path(best), ended, compat.listed_by_subclass(trainer, folder))
