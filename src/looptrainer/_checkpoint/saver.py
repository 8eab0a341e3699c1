"""Stock's `_save_checkpoint`, and whatever subclasses add to it, as one transaction."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from looptrainer import compat
from looptrainer._checkpoint import disk, manifest
from looptrainer._checkpoint.additions import Additions
from looptrainer._checkpoint.background import Copies
from looptrainer._checkpoint.folder import RunFolder
from looptrainer._checkpoint.lineage import Lineage
from looptrainer._checkpoint.manifest import Manifest
from looptrainer._ranks import Ranks
from looptrainer._shadow import shadow


@dataclass
class _Save:
    """One checkpoint on its way to the disk.

    Attributes:
        path: The checkpoint's path as stock spells it.
        staged: It is being written in the staging folder, not in its place.
        jobs: The writes that were put off, each to be called with the checkpoint's folder.
        state: A copy of the trainer's state, if `on_save` has to wait for those.
    """

    folder: RunFolder
    step: int
    path: str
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
    def where(self) -> Path:
        return (self.folder.staging if self.staged else self.folder.path) / self.name


def _in_a_thread(work: Callable[[], None]) -> Future[None]:
    """Not by an executor, which takes no work once the main thread has ended."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="looptrainer-save").start()
    return future


class Saver:
    """Every process makes the same calls. Those with `args.should_save` change the run folder.

    Attributes:
        last_step: That of the last checkpoint begun.
    """

    def __init__(self, trainer: Any, additions: Additions, lineage: Lineage, subclass_saves: bool) -> None:
        self._trainer, self._additions, self._lineage = trainer, additions, lineage
        self._subclass_saves = subclass_saves
        self._ranks = Ranks(trainer.accelerator)
        self._copies = Copies()
        self._may_defer = self._ready = False
        self._open: _Save | None = None
        self._last: _Save | None = None
        self._unfinished: _Save | None = None
        self._progress: Callable[[], dict[str, Any] | None] = lambda: None
        self.last_step: int | None = None

    @cached_property
    def _several_nodes(self) -> bool:
        """A shared file system may show a rename to the others late, so these write in place."""
        return sum(self._ranks.collect(self._trainer.is_local_process_zero())) > 1

    @property
    def in_flight(self) -> bool:
        return self._unfinished is not None

    @property
    def writing(self) -> bool:
        save = self._unfinished
        return save is not None and save.writer is not None and not save.writer.done()

    @contextmanager
    def attached(self, progress: Callable[[], dict[str, Any]], resumed_step: int | None) -> Iterator[None]:
        """For a run: stand outside of all overrides of `_save_checkpoint`, and leave no writer behind.

        `progress` gives what a resume needs besides stock's files.
        """
        self._progress, self.last_step = progress, resumed_step
        save_checkpoint = self._trainer._save_checkpoint

        def outermost(model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
            with self._transaction(trial):
                return save_checkpoint(model, trial, *args, **kwargs)

        try:
            with shadow(self._trainer, "_save_checkpoint", outermost), compat.weights_on_each_node(self._trainer):
                try:
                    yield
                finally:
                    if self._unfinished is not None and self._unfinished.writer is not None:
                        wait([self._unfinished.writer])
        finally:
            self._copies.await_reserve()
            self._copies, self._progress = Copies(), lambda: None  # which would keep the trainer alive

    def make_ready(self) -> None:
        """After an update, when the optimizer has its state."""
        if not self._ready and self._trainer.loop_options.background_save:
            self._copies.reserve(compat.deferred_states(self._trainer))
        self._ready = True

    @contextmanager
    def when_due(self) -> Iterator[None]:
        """Around stock's routine that saves and then fires `on_save`. No other caller expects a background save."""
        trainer = self._trainer
        on_save = trainer.callback_handler.on_save

        def once_whole(args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
            if self._unfinished is None:
                return self._announce(self._last, partial(on_save, args, state, control, **kwargs))
            self._unfinished.state = copy.copy(state)
            self._unfinished.state.log_history = list(state.log_history)
            control.should_save = False
            return control

        with (
            shadow(trainer.callback_handler, "on_save", once_whole),
            shadow(self, "_may_defer", trainer.loop_options.background_save),
        ):
            yield

    def write(self, stock_save: Callable[[], Any], trial: Any) -> Any:
        """The innermost `_save_checkpoint`: when it returns, subclasses find the folder in its place."""
        trainer = self._trainer
        with self._transaction(trial) as save:
            save.staged = not self._several_nodes
            if not save.staged:
                self._lead(lambda: save.folder.occupy(save.name, self._pending(save)))
            staging = str(save.folder.staging) if save.staged else None
            name_best = partial(self._lineage.name_best, trainer, saving=save.step)
            deferred = compat.large_files_deferred(trainer, save.where, self._copies.take, save.jobs)
            with compat.save_redirected(trainer, staging, name_best), deferred if self._may_defer else nullcontext():
                result = stock_save()
            name_best()
            self._write_additions(save)
            if self._subclass_saves:
                self._synchronise(save)
                self._lead(lambda: self._publish(save, complete=not save.jobs))
                save.staged = False
            return result

    @contextmanager
    def _transaction(self, trial: Any) -> Iterator[_Save]:
        trainer, lineage = self._trainer, self._lineage
        step, run_dir = trainer.state.global_step, trainer._get_output_dir(trial=trial)
        save = _Save(RunFolder(run_dir), step, os.path.join(run_dir, f"checkpoint-{step}"))
        if self._open is not None and self._open.path == save.path:
            yield self._open
            return
        self.finish()
        with self._undone_on_error(save):
            self._lead(partial(self._begin, save, self._subclass_saves or self._several_nodes))
            lineage.saved[step], self.last_step = save.path, step
            with ExitStack() as stack:
                stack.enter_context(shadow(self, "_open", save))
                stack.enter_context(shadow(trainer, "_push_from_checkpoint", lambda _: setattr(save, "push", True)))
                stack.enter_context(compat.rotation_withheld(trainer))
                stack.enter_context(self._additions.frozen_left_out(trainer))
                yield save
            # A subclass may write the whole checkpoint itself, or decide to write none.
            if not save.written and any(self._ranks.together(save.where.is_dir)):
                self._write_additions(save)
            self._synchronise(save)
        self._last = self._unfinished = save
        best = trainer.state.best_model_checkpoint
        if not self._may_defer:
            self.finish(partial(self._complete, save, best))
        elif trainer.args.should_save:
            save.writer = _in_a_thread(partial(self._complete, save, best))

    def finish(self, complete: Callable[[], None] | None = None) -> None:
        """Wait for the save in flight, raise its error, and do what had to wait for a whole checkpoint."""
        trainer, save = self._trainer, self._unfinished
        if save is None:
            return
        if save.writer is not None:
            wait([save.writer])  # a second Ctrl-C here must leave the writer its folder
            complete = save.writer.result
        self._unfinished = None
        with self._undone_on_error(save):
            self._lead(complete or (lambda: None))
        self._copies.recycle()
        if save.written and not self._rotates_at_once:
            self._lead(partial(self._rotate, save, trainer.state.best_model_checkpoint))
        if save.push:
            trainer._push_from_checkpoint(save.path)
        if save.state is not None:
            trainer.control = self._announce(save, partial(compat.fire_late_save, trainer, save.state))

    def _begin(self, save: _Save, in_place: bool) -> None:
        runs, folder = self._lineage.runs, save.folder.path.resolve()
        save.pending = save.folder.begin(save.name, runs.get(folder))
        runs[folder] = save.pending.run
        if in_place:
            save.folder.hold(save.name, save.pending)

    def _write_additions(self, save: _Save) -> None:
        self._additions.write(self._trainer, save.where, self._progress())
        save.written = True

    def _synchronise(self, save: _Save) -> None:
        """Wait for every process's files. A node can only sync what it wrote itself."""
        self._ranks.together(lambda: None)
        if self._several_nodes:
            syncs = self._trainer.is_local_process_zero() and save.where.is_dir()
            self._ranks.together(lambda: disk.sync_tree(save.where) if syncs else None)

    def _publish(self, save: _Save, complete: bool) -> None:
        save.folder.publish(save.name, self._pending(save), complete)

    @staticmethod
    def _pending(save: _Save) -> Manifest:
        assert save.pending is not None, "only a process that has begun the save has one"
        return save.pending

    def _complete(self, save: _Save, best: str | None) -> None:
        """May run on the writer's thread, so it involves no other process."""
        while save.jobs:
            save.jobs.pop(0)(save.where)
        self._publish(save, complete=True)
        save.folder.commit(save.name)
        if save.written and self._rotates_at_once:
            self._rotate(save, best)

    @cached_property
    def _rotates_at_once(self) -> bool:
        """Otherwise only when all nodes have the new checkpoint, and on the main thread."""
        return not self._several_nodes and not compat.has_own_rotation(self._trainer)

    def _rotate(self, save: _Save, best: str | None) -> None:
        if compat.has_own_rotation(self._trainer):
            compat.rotate_own(self._trainer, str(save.folder.path))
        else:
            save.folder.rotate(self._trainer.args.save_total_limit, [save.path, *filter(None, [best])])

    def _announce(self, save: _Save | None, on_save: Callable[[], Any]) -> Any:
        try:
            return on_save()
        finally:
            if save is not None and self._trainer.args.should_save and compat.listens(self._trainer, "on_save"):
                manifest.refresh(Path(save.path))

    def _lead(self, action: Callable[[], None]) -> None:
        self._ranks.together(action if self._trainer.args.should_save else lambda: None)

    @contextmanager
    def _undone_on_error(self, save: _Save) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._trainer.args.should_save:
                with suppress(OSError):  # the next save or resume does it, then
                    save.folder.recover()
            self._lineage.name_best(self._trainer)
            raise
