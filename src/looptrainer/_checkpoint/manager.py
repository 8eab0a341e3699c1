"""Runs Trainer's `_save_checkpoint`, and whatever subclasses add to it, as one transaction.

The manager sits on both sides of a subclass's overrides: `attached` wraps the outermost `_save_checkpoint`, and `write`
is the innermost. A save goes through these steps:

1. `_transaction` waits for the previous save, locks the run folder and begins a new checkpoint.
2. `write` has Trainer write into a staging folder, and adds looptrainer's state. If a subclass saves files too, the
   folder then moves to its final path, still marked as pending. Several nodes write there from the start.
3. `_complete` syncs the files, writes the manifest, commits the checkpoint, and only then deletes old ones. With
   `background_save` it runs in a thread, and first writes the copied weights and optimizer state.
4. `finish` does what needs a complete checkpoint: the push to the Hub, and a background save's `on_save`.

An error before the commit rolls the save back. `folder.py` has the file operations.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from looptrainer import compat
from looptrainer._checkpoint import manifest, state_file
from looptrainer._checkpoint.background import StagingBuffers, in_a_thread
from looptrainer._checkpoint.baseline import Baseline
from looptrainer._checkpoint.best import BestCheckpointTracker
from looptrainer._checkpoint.folder import RunFolder
from looptrainer._checkpoint.lock import FolderLocks
from looptrainer._checkpoint.manifest import Manifest
from looptrainer._checkpoint.model_state import ModelState
from looptrainer._checkpoint.registry import Registry
from looptrainer._utils import disk
from looptrainer._utils.callbacks import listens
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import logger
from looptrainer._utils.models import uncompiled

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


@dataclass
class _Save:
    """The state of one save in progress.

    Attributes:
        path: The checkpoint's path as Trainer spells it.
        holds_lock: This process holds the run folder's lock, and so is the one that changes the folder.
        users_files: The user's files that it has taken over from an earlier checkpoint of the same step.
        staged: It is being written in the staging folder, not at its final path.
        pending: Its manifest, without the list of files. Only the lock's holder has one.
        written: looptrainer's state has been written.
        push: Trainer has asked to push it to the Hub.
        jobs: The writes that are left to the background thread, each to be called with the checkpoint's folder.
        state: A copy of the trainer's state, if `on_save` has to wait for those.
    """

    folder: RunFolder
    step: int
    path: str
    holds_lock: bool
    model: ModelState
    users_files: list[str] = field(default_factory=list)
    staged: bool = False
    pending: Manifest | None = None
    written: bool = False
    push: bool = False
    jobs: list[Callable[[Path], None]] = field(default_factory=list)
    writer: Future[None] | None = None
    state: Any = None

    @property
    def name(self) -> str:
        return Path(self.path).name

    @property
    def current_path(self) -> Path:
        """The folder that it is being written in at the moment."""
        return (self.folder.staging if self.staged else self.folder.path) / self.name


class CheckpointManager:
    """Saves a run's checkpoints. Every process makes the same calls.

    Attributes:
        saves_begun: How often a checkpoint has been asked for.
    """

    def __init__(
        self,
        trainer: LoopTrainer,
        baseline: Baseline,
        registry: Registry,
        best_tracker: BestCheckpointTracker,
        locks: FolderLocks,
        subclass_saves: bool,
    ) -> None:
        self._trainer = trainer
        self._baseline = baseline
        self._registry = registry
        self._best_tracker = best_tracker
        self._locks = locks
        self._folders: dict[str, RunFolder] = {}
        self._subclass_saves = subclass_saves
        self._ranks = Collectives(trainer.accelerator)
        self._buffers = StagingBuffers()
        self._may_defer = self._buffers_reserved = self._skipped = False
        self._open: _Save | None = None  # `_save_checkpoint` is running for this save.
        self._last: _Save | None = None
        self._unfinished: _Save | None = None  # `finish` has yet to run for this save.
        self._progress: Callable[[], dict[str, Any] | None] = lambda: None
        self._last_step: int | None = None
        self.saves_begun = 0

    @classmethod
    @contextmanager
    def for_one_save(
        cls, trainer: LoopTrainer, registry: Registry, best_tracker: BestCheckpointTracker
    ) -> Iterator[CheckpointManager]:
        """A manager for a call of `_save_checkpoint` outside a run."""
        with closing(FolderLocks()) as locks:
            yield cls(trainer, Baseline.take(trainer), registry, best_tracker, locks, subclass_saves=False)

    @cached_property
    def _several_nodes(self) -> bool:
        """Whether the run spans nodes. Those don't stage, as a shared file system may show a rename late."""
        return sum(self._ranks.gather(self._trainer.is_local_process_zero())) > 1

    @property
    def in_flight(self) -> bool:
        return self._unfinished is not None

    @property
    def writing(self) -> bool:
        save = self._unfinished
        return save is not None and save.writer is not None and not save.writer.done()

    @property
    def has_current_step(self) -> bool:
        return bool(self._last_step == self._trainer.state.global_step)

    def is_writing_to(self, folder: str | Path) -> bool:
        return self._open is not None and Path(folder).name == self._open.name

    def require_finite_weights(self) -> None:
        """Raise if a weight has become NaN or inf. Every process must call it."""
        if name := self._first_not_finite():
            self.finish()
            step = self._trainer.state.global_step
            raise RuntimeError(
                f"The model's {name} is not finite (NaN or inf) after step {step}, so these weights are of no use and "
                f"have not been saved. {self._best_tracker.last_good()} Lower the learning rate; and if the "
                "weights are in float16, load them in float32 or bfloat16."
            )

    def _first_not_finite(self) -> str | None:
        local = self._baseline.first_not_finite(uncompiled(self._trainer.model))
        return next(filter(None, self._ranks.gather(local)), None)

    def _should_skip(self) -> bool:
        """Whether to skip this save, since weights that are not finite would rotate a good checkpoint out."""
        if self._trainer.loop_options.nonfinite != "stock":
            self.require_finite_weights()
        elif name := self._first_not_finite():
            logger.warning(f"Step {self._trainer.state.global_step} is not saved, as {name} is not finite.")
            return True
        return False

    @contextmanager
    def attached(self, progress: Callable[[], dict[str, Any]], resumed_step: int | None) -> Iterator[None]:
        """Wrap the outermost `_save_checkpoint` for the length of a run, and wait for any writer at its end.

        `progress` gives what a resume needs besides Trainer's files.
        """
        self._progress, self._last_step = progress, resumed_step
        save_checkpoint = self._trainer._save_checkpoint

        def outermost(model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
            self.saves_begun += 1
            with self._trainer._loop_state.time_shares.during("saving"):
                self._skipped = self._open is None and self._should_skip()
                if self._skipped:
                    return None
                with self._transaction(trial):
                    return save_checkpoint(model, trial, *args, **kwargs)

        try:
            with compat.save_checkpoint_replaced(self._trainer, outermost), compat.weights_on_each_node(self._trainer):
                try:
                    yield
                finally:
                    if self._unfinished is not None and self._unfinished.writer is not None:
                        wait([self._unfinished.writer])
        finally:
            self._buffers.await_reserve()
            self._buffers = StagingBuffers()
            self._progress = lambda: None  # The run's function would keep the trainer alive.

    def reserve_buffers(self) -> None:
        """Allocate the buffers for background saves. Call it after an update, when the optimizer has its state."""
        if not self._buffers_reserved and self._trainer.loop_options.background_save:
            self._buffers.reserve(compat.deferred_states(self._trainer))
        self._buffers_reserved = True

    @contextmanager
    def when_due(self) -> Iterator[None]:
        """Allow a background save inside the block, and hold `on_save` back until the checkpoint is complete.

        It goes around Trainer's routine that saves and then fires `on_save`. No other caller expects a background save.
        """
        trainer = self._trainer
        on_save = trainer.callback_handler.on_save

        def on_save_when_complete(args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
            if self._unfinished is not None and not self._skipped:
                self._unfinished.state = copy.copy(state)
                self._unfinished.state.log_history = list(state.log_history)
            elif not self._skipped:
                return self._fire_on_save(self._last, partial(on_save, args, state, control, **kwargs))
            control.should_save = False
            return control

        self._may_defer = trainer.loop_options.background_save
        try:
            with compat.on_save_replaced(trainer, on_save_when_complete):
                yield
        finally:
            self._may_defer = False

    def write(self, trainer_save: Callable[[], Any], trial: Any) -> Any:
        """Run Trainer's save as the innermost `_save_checkpoint`. Subclasses then find the folder at its final path."""
        trainer = self._trainer
        with self._transaction(trial) as save:
            # Where a folder can't be renamed, staging it would mean writing it twice.
            save.staged = not self._several_nodes and not self._ranks.any(not save.folder.can_rename)
            if not save.staged:
                self._on_lock_holder(save, lambda: save.folder.create_in_place(save.name, self._pending(save)))
            staging = str(save.folder.staging) if save.staged else None
            name_best = partial(self._best_tracker.name_best, trainer, saving=save.step)
            deferred = compat.large_files_deferred(trainer, save.current_path, self._buffers.take, save.jobs)
            defers = self._may_defer and save.holds_lock
            with compat.save_redirected(trainer, staging, name_best), deferred if defers else nullcontext():
                result = trainer_save()
            name_best()
            self._write_extra_state(save)
            if self._subclass_saves:
                self._synchronise(save)
                self._on_lock_holder(save, lambda: self._publish(save, complete=False))
                save.staged = False
            return result

    @contextmanager
    def _transaction(self, trial: Any) -> Iterator[_Save]:
        """Begin a save, and complete it after the block. A nested call for the same path joins the open save."""
        trainer, best_tracker = self._trainer, self._best_tracker
        step, run_dir = trainer.state.global_step, trainer._get_output_dir(trial=trial)
        path = os.path.join(run_dir, f"checkpoint-{step}")
        if self._open is not None and self._open.path == path:
            yield self._open
            return
        self.finish()
        folder = self._folders.setdefault(run_dir, RunFolder(run_dir))
        holds_lock = self._locks.acquire(run_dir, trainer.args, self._ranks)
        save = _Save(folder, step, path, holds_lock, ModelState(trainer, self._baseline))
        with self._rollback_on_error(save):
            self._on_lock_holder(save, partial(self._begin, save, self._subclass_saves or self._several_nodes))
            best_tracker.saved[step], self._last_step = save.path, step
            with ExitStack() as stack:
                stack.callback(setattr, self, "_open", self._open)
                self._open = save
                stack.enter_context(compat.push_replaced(trainer, lambda _: setattr(save, "push", True)))
                stack.enter_context(compat.rotation_withheld(trainer))
                stack.enter_context(save.model.frozen_left_out())
                yield save
            # A subclass may write all of the checkpoint itself, or decide to write none.
            if not save.written and any(self._ranks.run_and_gather(save.current_path.is_dir)):
                self._write_extra_state(save)
            self._synchronise(save)
        self._last = self._unfinished = save
        best = trainer.state.best_model_checkpoint
        if not self._may_defer:
            self.finish(partial(self._complete, save, best))
        elif save.holds_lock:
            save.writer = in_a_thread(partial(self._complete, save, best))

    def finish(self, complete: Callable[[], None] | None = None) -> None:
        """Wait for the save in flight, raise its error, and do what had to wait for a complete checkpoint."""
        trainer, save = self._trainer, self._unfinished
        if save is None:
            return
        if save.writer is not None:
            # Wait outside the rollback, so that a second Ctrl-C doesn't delete the folder under the writer.
            with trainer._loop_state.time_shares.during("saving"):
                wait([save.writer])
            complete = save.writer.result
        self._unfinished = None
        with self._rollback_on_error(save):
            self._on_lock_holder(save, complete or (lambda: None))
        self._buffers.recycle()
        if save.written and not self._rotates_at_once:
            self._on_lock_holder(save, partial(self._rotate, save, trainer.state.best_model_checkpoint))
        if save.push:
            trainer._push_from_checkpoint(save.path)
        if save.state is not None:
            trainer.control = self._fire_on_save(save, partial(compat.fire_late_save, trainer, save.state))

    def _begin(self, save: _Save, in_place: bool) -> None:
        runs, folder = self._best_tracker.runs, save.folder.path.resolve()
        save.pending = save.folder.begin(save.name, runs.get(folder))
        runs[folder] = save.pending.run
        if in_place:
            save.folder.mark_pending(save.name, save.pending)

    def _write_extra_state(self, save: _Save) -> None:
        """Write what looptrainer adds to Trainer's files."""
        if save.holds_lock and save.current_path.is_dir():
            save.model.complete_adapters(save.current_path)
        sections = {"progress": self._progress(), "registered": self._registry.state(), **save.model.sections()}
        state_file.write(save.current_path, self._trainer.args.process_index, sections)
        save.written = True

    def _synchronise(self, save: _Save) -> None:
        """Wait for every process's files. A node can only sync what it wrote itself."""
        self._ranks.run_and_gather(lambda: None)
        if self._several_nodes:
            syncs = self._trainer.is_local_process_zero() and save.current_path.is_dir()
            self._ranks.run_and_gather(lambda: disk.sync_tree(save.current_path) if syncs else None)

    def _publish(self, save: _Save, complete: bool) -> None:
        save.folder.publish(save.name, self._pending(save), complete)

    @staticmethod
    def _pending(save: _Save) -> Manifest:
        assert save.pending is not None, "only a process that has begun the save has one"
        return save.pending

    def _complete(self, save: _Save, best: str | None) -> None:
        """Finish writing and commit. This may run on the writer's thread, so it involves no other process."""
        while save.jobs:
            save.jobs.pop(0)(save.current_path)
        self._publish(save, complete=True)
        save.users_files = save.folder.commit(save.name)
        if save.written and self._rotates_at_once:
            self._rotate(save, best)

    @cached_property
    def _rotates_at_once(self) -> bool:
        """Whether `_complete` rotates. If not, `finish` does, on the main thread and once all nodes have saved."""
        return not self._several_nodes and not compat.overrides_rotation(self._trainer)

    def _rotate(self, save: _Save, best: str | None) -> None:
        if compat.overrides_rotation(self._trainer):
            compat.run_overridden_rotation(self._trainer, str(save.folder.path))
        else:
            save.folder.rotate(self._trainer.args.save_total_limit, [save.path, *filter(None, [best])])

    def _fire_on_save(self, save: _Save | None, on_save: Callable[[], Any]) -> Any:
        """Fire `on_save`, and bring the manifest up to date with what the callbacks have done to the files."""
        if save is None or not self._ranks.any(listens(self._trainer, "on_save")):
            return on_save()
        folder = Path(save.path)
        before = manifest.stamps(folder) if save.holds_lock else {}
        try:
            control = on_save()
            self._ranks.any(False)  # The other processes' callbacks may still be writing.
            return control
        finally:
            if save.holds_lock:
                manifest.refresh(folder, before, save.users_files)

    def _on_lock_holder(self, save: _Save, action: Callable[[], None]) -> None:
        """Run `action` on the lock's holder. The other processes wait for it, and raise if it fails."""
        self._ranks.run_and_gather(action if save.holds_lock else lambda: None)

    @contextmanager
    def _rollback_on_error(self, save: _Save) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if save.holds_lock:
                with suppress(OSError):  # If this fails, the next save or resume does the rollback.
                    save.folder.recover()
            self._best_tracker.name_best(self._trainer)
            if disk.is_full(error):
                consequence = (
                    f"Step {save.step} could not be saved. {self._best_tracker.last_good()} Free space and resume."
                )
                raise disk.full_disk_error(save.folder.path, consequence) from error
            raise
