"""The checkpoints at the end of a run: which one is loaded as the best, and which are deleted."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from looptrainer import compat
from looptrainer._checkpoint import catalog
from looptrainer._checkpoint.folder import RunFolder
from looptrainer._checkpoint.lineage import Lineage
from looptrainer._checkpoint.lock import FolderLocks
from looptrainer._ranks import Ranks


def confirm_best(trainer: Any, lineage: Lineage) -> None:
    """Leave `best_model_checkpoint` on the best checkpoint that is whole."""
    ranks = Ranks(trainer.accelerator)
    matters = bool(lineage.saved) or trainer.args.load_best_model_at_end
    if matters and not ranks.any(not lineage.decides(trainer)):
        checks = trainer.is_world_process_zero()
        found = ranks.together(lambda: lineage.best_whole(trainer) if checks else None)[0]
        own = (path for path in lineage.saved.values() if found and Path(path).name == Path(found).name)
        trainer.state.best_model_checkpoint = next(own, found)  # nodes may spell the folder differently


def tidy(trainer: Any, trial: Any, lineage: Lineage, ended: list[Any] | None, locks: FolderLocks) -> None:
    """With `save_total_limit=1` the newest was kept beside the best, for resuming; now it can go.

    `ended` is as in the manifest, or `None` if the run may go on.
    """
    args, best = trainer.args, trainer.state.best_model_checkpoint
    folder = RunFolder(trainer._get_output_dir(trial))
    # If the best one is gone, what is left is all that the user has.
    if not locks.writes(folder.path) or best is None or not catalog.is_checkpoint(best):
        return
    if ended is not None and args.load_best_model_at_end:  # or only training again would give the result
        last = best if args.save_total_limit == 1 or not lineage.saved else lineage.saved[max(lineage.saved)]
        folder.mark_end(Path(last), ended)
    if args.save_total_limit == 1:
        folder.keep_only(Path(best), compat.listed_by_subclass(trainer, str(folder.path)))
