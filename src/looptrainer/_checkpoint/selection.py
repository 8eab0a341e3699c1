"""Chooses the checkpoint that `train(resume_from_checkpoint=...)` resumes."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from looptrainer._checkpoint import catalog, files, validation
from looptrainer._checkpoint.catalog import Entry
from looptrainer._checkpoint.files import MANIFEST, TRAINER_STATE
from looptrainer._checkpoint.folder import RunFolder
from looptrainer._checkpoint.lock import FolderLocks
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import logger

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


AUTO = "auto"


class Choice(NamedTuple):
    """The checkpoint to resume.

    Attributes:
        path: `None` to start afresh.
        ended: As in the manifest. It is left out for a named checkpoint, which the user means to train from.
    """

    path: str | None
    ended: list[Any] | None = None


def choose(trainer: LoopTrainer, wanted: bool | str | os.PathLike[str], locks: FolderLocks) -> Choice:
    """Check the files, on the processes that write them, and give every process the same answer or error."""
    ranks, args = Collectives(trainer.accelerator), trainer.args
    folder = RunFolder(args.output_dir)
    checks = args.should_save or ranks.count == 1
    named = None if isinstance(wanted, bool) or wanted == AUTO else os.fspath(wanted)
    cut_off: list[str] = []
    # Any other folder may belong to a run that is saving right now, so that one is only read.
    if ranks.any(named is None or Path(named).parent.resolve() == folder.path.resolve()):
        writes = locks.acquire(folder.path, args, ranks)
        ranks.run_and_gather(lambda: cut_off.extend(folder.recover() if writes else ()))
    if named is not None:
        ranks.run_and_gather(lambda: _require_complete(Path(named)) if checks else None)
        return Choice(named)
    if wanted == AUTO and not any(ranks.run_and_gather(lambda: checks and catalog.has_checkpoint(folder.path))):
        return Choice(None)
    limit = None
    while True:  # Nodes with folders of their own may have got to different steps.
        found = ranks.run_and_gather(partial(_last_complete, folder.path, cut_off, limit) if checks else lambda: None)
        steps = {step for step, _ in filter(None, found)}
        if len(steps) == 1:
            step, ended = next(filter(None, found))
            return Choice(os.path.join(args.output_dir, f"checkpoint-{step}"), ended)
        limit = min(steps)


def _require_complete(path: Path) -> None:
    """Raise unless the checkpoint that the user has named can be resumed."""
    if not path.is_dir():
        raise ValueError(f"Can't find a valid checkpoint at {path}: there is no such folder.")
    if catalog.step_of(path) is None and not any((path / name).exists() for name in (MANIFEST, TRAINER_STATE)):
        if catalog.has_checkpoint(path) and not any(files.is_weights(each.name) for each in path.iterdir()):
            raise ValueError(f"{path} is not a checkpoint, but holds some. Name one, or give True for the newest.")
        return  # It is a model's folder, which some releases take.
    fault = "its save never finished" if RunFolder(path.parent).is_pending(path.name) else validation.fault(path)
    if fault is not None:
        hint = f" If you changed the files on purpose, delete {MANIFEST}." if (path / MANIFEST).exists() else ""
        raise ValueError(
            f"{path} can't be resumed: {fault}. Give resume_from_checkpoint=True for the last complete checkpoint."
            + hint
        )


def _last_complete(folder: Path, cut_off: list[str], limit: int | None) -> tuple[int, list[Any] | None]:
    """The step and `ended` of the last saved checkpoint that can be resumed, up to step `limit`."""
    entries = catalog.in_order(folder)
    skipped = dict.fromkeys(cut_off, "its save never finished")
    skipped |= {entry.path.name: validation.fault(entry.path) or "" for entry in entries if entry.unfinished}

    def newest_without(find_fault: Callable[[Path], str | None]) -> Entry | None:
        for entry in catalog.ancestry(entries):
            fault = "another node lacks it" if limit is not None and entry.step > limit else find_fault(entry.path)
            if fault is None:
                return entry
            skipped[entry.path.name] = fault
        return None

    chosen = newest_without(validation.fault)
    if chosen is None and (chosen := newest_without(validation.fault_in_needed_files)) is not None:
        logger.warning(f"In {chosen.path}, {skipped[chosen.path.name]}. A resume does without that file.")
    for entry in entries:
        if entry is chosen:
            skipped.pop(entry.path.name, None)
        elif chosen is None or entry.step > chosen.step:
            skipped.setdefault(entry.path.name, "it is from an earlier run")
    reasons = "; ".join(f"{name}: {reason}" for name, reason in skipped.items())
    if chosen is None:
        raise _no_checkpoint_error(folder, reasons, nothing_saved=all(entry.unfinished for entry in entries))
    if skipped:
        logger.warning(f"Resuming from {chosen.path}. Passed over {reasons}.")
    return chosen.step, chosen.manifest.ended if chosen.manifest else None


def _no_checkpoint_error(folder: Path, reasons: str, nothing_saved: bool) -> ValueError:
    # Scripts start afresh on Trainer's words, so those are used only when there is no work to lose.
    problem = "No valid checkpoint found" if nothing_saved else "No complete checkpoint is left"
    fix = f"To start afresh in that case, give {AUTO!r}." if nothing_saved else "Restore one, or train without it."
    detail = f"Passed over {reasons}. " if reasons else ""
    return ValueError(f"{problem} in output directory ({folder}) for resume_from_checkpoint. {detail}{fix}")
