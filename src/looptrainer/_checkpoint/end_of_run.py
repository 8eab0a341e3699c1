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
    """Point `best_model_checkpoint` at the best checkpoint that can be loaded, on every process."""
    ranks = Collectives(trainer.accelerator)
    matters = bool(best_tracker.saved) or trainer.args.load_best_model_at_end
    if matters and not ranks.any(not best_tracker.decides(trainer)):
        checks = trainer.is_world_process_zero()
        found = ranks.run_and_gather(lambda: best_tracker.best_loadable(trainer) if checks else None)[0]
        local_paths = (path for path in best_tracker.saved.values() if found and Path(path).name == Path(found).name)
        trainer.state.best_model_checkpoint = next(local_paths, found)  # Nodes may spell the folder differently.


def finalize_folder(
    trainer: LoopTrainer, trial: Any, best_tracker: BestCheckpointTracker, ended: list[Any] | None, locks: FolderLocks
) -> None:
    """Record that the run has ended, and delete the checkpoints that were kept only for resuming.

    With `save_total_limit=1`, the newest was kept beside the best until now.

    `ended` is as in the manifest, or `None` if the run may go on.
    """
    args, best = trainer.args, trainer.state.best_model_checkpoint
    folder = RunFolder(trainer._get_output_dir(trial))
    # If the best one is gone, what is left is all that the user has.
    if not locks.writes(folder.path) or best is None or not catalog.is_checkpoint(best):
        return
    # Unless the best model is loaded, only training again would give the final weights, so no end is recorded.
    if ended is not None and args.load_best_model_at_end:
        last = best
        if args.save_total_limit != 1 and best_tracker.saved:
            last = best_tracker.saved[max(best_tracker.saved)]
        folder.mark_end(Path(last), ended)
    if args.save_total_limit == 1:
        folder.keep_only(Path(best), compat.listed_by_subclass(trainer, str(folder.path)))
