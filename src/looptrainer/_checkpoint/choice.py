"""Which checkpoint `train(resume_from_checkpoint=...)` goes on from."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from looptrainer._checkpoint import catalog, manifest
from looptrainer._checkpoint.folder import RunFolder
from looptrainer._notices import logger
from looptrainer._ranks import Ranks


class Choice(NamedTuple):
    """The checkpoint to resume.

    Attributes:
        ended: As in the manifest. Only for `True`: who names a checkpoint means to train from it.
    """

    path: str
    ended: list[Any] | None = None


def choose(trainer: Any, wanted: bool | str | os.PathLike[str]) -> Choice:
    """Check the files, on the processes that write them, and give every process the same answer or error."""
    ranks, args = Ranks(trainer.accelerator), trainer.args
    folder = RunFolder(args.output_dir)
    checks = args.should_save or ranks.count == 1
    if not isinstance(wanted, bool):
        if args.should_save and Path(wanted).parent.resolve() == folder.path.resolve():
            folder.recover()  # any other folder may belong to a run that is saving right now
        ranks.together(lambda: _require_whole(Path(wanted)) if checks else None)
        return Choice(os.fspath(wanted))
    limit = None
    while True:  # nodes with folders of their own may have got to different steps
        found = ranks.together(partial(_last_whole, folder, args.should_save, limit) if checks else lambda: None)
        steps = {step for step, _ in filter(None, found)}
        if len(steps) == 1:
            step, ended = next(filter(None, found))
            return Choice(os.path.join(args.output_dir, f"checkpoint-{step}"), ended)
        limit = min(steps)


def _require_whole(path: Path) -> None:
    if not path.is_dir():
        raise ValueError(f"Can't find a valid checkpoint at {path}: there is no such folder.")
    if catalog.step_of(path) is None and not any((path / name).exists() for name in (manifest.NAME, manifest.STATE)):
        return  # a model's folder, which some releases take
    fault = "its save never finished" if RunFolder(path.parent).is_held(path.name) else manifest.fault(path)
    if fault is not None:
        raise ValueError(
            f"{path} can't be resumed: {fault}. Give resume_from_checkpoint=True for the last whole checkpoint."
            + f" If you changed the files on purpose, delete {manifest.NAME}." * (path / manifest.NAME).exists()
        )


def _last_whole(folder: RunFolder, recovers: bool, limit: int | None) -> tuple[int, list[Any] | None]:
    passed = dict.fromkeys(folder.recover() if recovers else (), "its save never finished")
    entries = catalog.in_order(folder.path)
    passed |= {entry.path.name: manifest.fault(entry.path) or "" for entry in entries if entry.unfinished}
    chosen = None
    for entry in catalog.ancestry(entries):
        fault = "another node lacks it" if limit is not None and entry.step > limit else manifest.fault(entry.path)
        if fault is None:
            chosen = entry
            passed.pop(entry.path.name, None)
            break
        passed[entry.path.name] = fault
    for entry in entries:
        if chosen is None or entry.step > chosen.step:
            passed.setdefault(entry.path.name, "it is from an earlier run")
    reasons = "; ".join(f"{name}: {reason}" for name, reason in passed.items())
    if chosen is None:
        # Stock's words, on which scripts start afresh, are kept for when there is no work to lose.
        problem = "No valid checkpoint found" if all(e.unfinished for e in entries) else "No whole checkpoint is left"
        raise ValueError(
            f"{problem} in output directory ({folder.path}). "
            + f"Passed over {reasons}. " * bool(passed)
            + "Name a checkpoint, or train without resume_from_checkpoint."
        )
    if passed:
        logger.warning(f"Resuming from {chosen.path}. Passed over {reasons}.")
    return chosen.step, chosen.manifest.ended if chosen.manifest else None
