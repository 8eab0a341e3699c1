"""The body of `LoopTrainer.check()`: a few trials of the user's own `train()`, and five checks of what they show."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from looptrainer import compat
from looptrainer._diagnosis import gradient, steps
from looptrainer._diagnosis.accumulation import check_accumulation
from looptrainer._diagnosis.labels import Labels, Targets
from looptrainer._diagnosis.learning import check_learning
from looptrainer._diagnosis.pieces import Division, divide
from looptrainer._diagnosis.reachable import parameters
from looptrainer._diagnosis.report import CheckReport, NotChecked, Outcome
from looptrainer._diagnosis.resuming import check_resuming
from looptrainer._diagnosis.sample import Sample, held_iterator, require_rereadable
from looptrainer._diagnosis.trials import Trials
from looptrainer._diagnosis.unpadding import check_unpad
from looptrainer._utils import disk

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_NAMES = "Accumulation", "Resuming", "What learns", "Labels", "unpad"
_FAILS = "train() would fail too, unless that code needs an evaluation, of which a check makes none."


def check(trainer: LoopTrainer) -> CheckReport:
    if trainer._loop_active is not None:
        raise RuntimeError("This trainer is in train() or in a session. Call check() before that, or after it.")
    try:
        require_rereadable(trainer)
    except NotChecked as reason:
        return CheckReport(dict.fromkeys(_NAMES, Outcome(str(reason), was_checked=False)), None)
    with TemporaryDirectory(prefix="looptrainer-check-", ignore_cleanup_errors=True) as folder:
        return _Checks(trainer, Path(folder)).report()


def _described(error: Exception) -> str:
    """With the last line of the user's code that it passed, or else the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    package = str(Path(__file__).parents[1])
    own = [each for each in frames if "-packages" not in each.filename and not each.filename.startswith(package)]
    frame = ([each for each in own if "/lib/python" not in each.filename] or frames)[-1]
    return f"{type(error).__name__} in {frame.name} ({Path(frame.filename).name}, line {frame.lineno}): {error!s:.400}"


def _outcome(one_check: Callable[[], Outcome]) -> Outcome:
    try:
        return one_check()
    except NotChecked as reason:
        return Outcome(str(reason), was_checked=False)


class _Checks:
    """The checks share their trials, each of which is run once."""

    def __init__(self, trainer: LoopTrainer, folder: Path) -> None:
        self._trainer, self._trials, self._targets = trainer, Trials(trainer, folder), Targets()
        with self._trials.trial():
            self._sample = Sample(trainer)
        self._run: steps.Observed | None = None
        self._why_no_run = self._why_no_save = ""
        self._by_unpad: dict[bool, gradient.Gradient] = {}

    def report(self) -> CheckReport:
        labels = Labels(self._trainer, self._sample)
        learning = _outcome(self._learning)  # Its trial shows whether the trainer can make a step at all.
        accumulation, resuming, unpad = map(_outcome, (self._accumulation, self._resuming, self._unpad))
        outcomes = accumulation, resuming, learning, _outcome(partial(labels.check, self._targets)), unpad
        return CheckReport(dict(zip(_NAMES, outcomes, strict=True)), labels.example())

    def _learning(self) -> Outcome:
        trainer = self._trainer
        if trainer.args.world_size > 1 or compat.splits_model(trainer):
            self._why_no_run = (
                "Steps are only tried in one process, without FSDP or DeepSpeed. Check without a launcher."
            )
        elif reason := compat.reason_for_trainer_loop(trainer):
            self._why_no_run = f"This trainer runs Trainer's own loop, because {reason}."
        elif path := held_iterator(trainer):
            self._why_no_run = f"{path} is an iterator, so what a step read here would be lost. Make it in init_state."
        elif not any(each.requires_grad for each in parameters(trainer).values()):
            self._why_no_run = "Nothing is trainable."
            return Outcome(self._why_no_run, ["Every parameter is frozen. Call requires_grad_() on those to train."])
        else:
            if getattr(trainer.args, "save_only_model", False):
                self._why_no_save = "With save_only_model, checkpoints can't be resumed exactly."
            try:
                self._run = self._first_steps()
            except Exception as error:  # The user's code may raise anything.
                self._why_no_run = "Training fails."
                return Outcome(self._why_no_run, [f"{_FAILS} Mend this first: {_described(error)}"])
            if self._run.after is None:
                self._run, self._why_no_run = None, f"The run stopped before it had made {steps.STEPS} steps."
        return check_learning(self._require_run())

    def _first_steps(self) -> steps.Observed:
        observe = partial(steps.observe, self._trials, self._sample.batches_per_epoch, resumes=False)
        try:
            return observe(saves=not self._why_no_save)
        except OSError as error:
            if not disk.is_full(error):
                raise
        self._why_no_save = "The temporary folder has no room for a checkpoint. Set TMPDIR to a larger disk."
        return observe()

    def _require_run(self) -> steps.Observed:
        if self._run is None:
            raise NotChecked(self._why_no_run)
        return self._run

    def _resuming(self) -> Outcome:
        whole = self._require_run()
        if self._why_no_save:
            raise NotChecked(self._why_no_save)
        try:
            resumed = steps.observe(self._trials, self._sample.batches_per_epoch, resumes=True)
        except Exception as error:  # The user's code may raise anything.
            fix = "What a step needs must be built in init_state, on a resume too, and be given to register_state()."
            return Outcome("A resumed run fails.", [f"It raised {_described(error)} {fix}"])
        return check_resuming(self._trainer, whole, resumed)

    # The two checks of a gradient

    @cached_property
    def _division(self) -> Division:
        with self._trials.trial():  # The collator may have a state.
            return divide(self._sample, self._trainer.args.device)

    def _measure(self, batches: list[object], unpad: bool | None = None, seed: int = 0) -> gradient.Gradient:
        self._require_run()
        if compat.needs_whole_groups(self._trainer):
            raise NotChecked(
                "This trainer generates its batches during the step, so they can't be divided or repeated."
            )
        unpad = self._trainer.loop_options.unpad if unpad is None else unpad
        try:
            return gradient.measure(self._trials, batches, unpad=unpad, seed=seed, targets=self._targets)
        except NotChecked:
            raise
        except Exception as error:  # The run's own batches work, so it is these that the trainer can't take.
            raise NotChecked(f"A step on other micro-batches than the run's raised {_described(error)}") from None

    def _of_pieces(self, unpad: bool) -> gradient.Gradient:
        if unpad not in self._by_unpad:
            self._require_run()
            try:
                batches = self._division.pieces
            except NotChecked:
                batches = [self._sample.drawn[0].batch]
            self._by_unpad[unpad] = self._measure(batches, unpad)
        return self._by_unpad[unpad]

    def _accumulation(self) -> Outcome:
        accumulated = self._of_pieces(self._trainer.loop_options.unpad)
        return check_accumulation(self._trainer, self._division, accumulated, self._measure)

    def _unpad(self) -> Outcome:
        batches = [each.batch for each in self._sample.drawn]
        return check_unpad(self._trainer, self._of_pieces(False), self._of_pieces(True), batches)
