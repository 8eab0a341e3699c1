"""The checkpoints at the end of a run: which one is loaded as the best, and which are deleted."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from looptrainer import compat
from looptrainer._checkpoint import catalog
from looptrainer._checkpoint.best import BestCheckpointTracker
from looptrainer._checkpoint.folder import RunFolder
from looptrainer._checkpoint.lock import FolderLocks
from looptrainer._utils.distributed import Collectives

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def confirm_best(trainer: LoopTrainer, best_tracker: BestCheckpointTracker) -> None:
    """Leave `best_model_checkpoint` on the best checkpoint that is whole."""
    ranks = Collectives(trainer.accelerator)
    matters = bool(best_tracker.saved) or trainer.args.load_best_model_at_end
    if matters and not ranks.any(not best_tracker.decides(trainer)):
        checks = trainer.is_world_process_zero()
        found = ranks.run_and_gather(lambda: best_tracker.best_whole(trainer) if checks else None)[0]
        own = (path for path in best_tracker.saved.values() if found and Path(path).name == Path(found).name)
        trainer.state.best_model_checkpoint = next(own, found)  # nodes may spell the folder differently


def tidy(
    trainer: LoopTrainer, trial: Any, best_tracker: BestCheckpointTracker, ended: list[Any] | None, locks: FolderLocks
) -> None:
    """With `save_total_limit=1` the newest was kept beside the best, for resuming; now it can go.

    `ended` is as in the manifest, or `None` if the run may go on.
    """
    args, best = trainer.args, trainer.state.best_model_checkpoint
    folder = RunFolder(trainer._get_output_dir(trial))
    # If the best one is gone, what is left is all that the user has.
    if not locks.writes(folder.path) or best is None or not catalog.is_checkpoint(best):
        return
    if ended is not None and args.load_best_model_at_end:  # or only training again would give the result
        last = (
            best
            if args.save_total_limit == 1 or not best_tracker.saved
            else best_tracker.saved[max(best_tracker.saved)]
        )
        folder.mark_end(Path(last), ended)
    if args.save_total_limit == 1:
        folder.keep_only(Path(best), compat.listed_by_subclass(trainer, str(folder.path)))
