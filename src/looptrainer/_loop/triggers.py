"""Log, evaluate and save when `trainer.control` says that it is due."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from looptrainer import compat
from looptrainer._checkpoint.manager import CheckpointManager
from looptrainer._loop.control_sync import ControlSync
from looptrainer._metrics.training_stats import TrainingStats
from looptrainer._step.nonfinite import NonFiniteCheck
from looptrainer._utils.callbacks import early_stoppers
from looptrainer._utils.distributed import Collectives
from looptrainer.run import Run

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


Metrics = dict[str, float]
Evaluate = Callable[[], Metrics]


class Triggers:
    """Runs Trainer's `_maybe_log_save_evaluate`, with recorded metrics in its log and the caller's evaluation.

    Attributes:
        pending: A step or an epoch has ended, and what is due after it has not been done.
        only_logs: A session's owner calls for evaluations and saves itself.
        stopped_by: The callbacks that may have asked to stop, if that was asked during an evaluation.
    """

    def __init__(
        self,
        trainer: LoopTrainer,
        run: Run,
        stats: TrainingStats,
        nonfinite: NonFiniteCheck,
        checkpoints: CheckpointManager,
        control_sync: ControlSync,
    ) -> None:
        self._trainer, self._run, self._stats, self._nonfinite = trainer, run, stats, nonfinite
        self._checkpoints, self._control_sync = checkpoints, control_sync
        self._state, self._ranks = trainer._loop_state, Collectives(trainer.accelerator)
        self._logging = False
        self._put_off: dict[str, bool] = {}
        self.pending = self.only_logs = False
        self.stopped_by: list[list[Any]] = []

    @property
    def _due(self) -> bool:
        control = self._trainer.control
        return bool(control.should_log or control.should_evaluate or control.should_save)

    def run_due(self, evaluate: Evaluate) -> bool:
        """After a step or an epoch. Returns whether anything was due."""
        if self.only_logs:
            self._trainer.control.should_evaluate = self._trainer.control.should_save = False
        else:
            self._checkpoints.reserve_buffers()
        due = self._due
        if due or compat.reports_when_idle(self._trainer):
            self._log_evaluate_save(evaluate)
        return due

    def evaluate_on_start(self, evaluate: Evaluate) -> None:
        if compat.evaluates_on_start(self._trainer):
            compat.evaluate_on_start(self._trainer, self._run, partial(self._evaluation, evaluate))

    def save_now(self) -> None:
        """Ahead of an evaluation that is due, which stays due: in this run, or in the one that resumes it."""
        self._put_off_evaluation()
        try:
            self._log_evaluate_save(evaluate=None)
            self._checkpoints.finish()
        finally:
            vars(self._trainer.control).update(self._put_off)
            self._put_off = {}

    def _put_off_evaluation(self) -> None:
        control = self._trainer.control
        if control.should_evaluate and not self._put_off:
            self._put_off = {"should_evaluate": True, "should_save": control.should_save}
        control.should_evaluate, control.should_save = False, True

    def due_after_save(self) -> dict[str, bool]:
        """For the checkpoint that is being written: the flags that a run which resumes it must act on first."""
        control = self._trainer.control
        logs = control.should_log and self._stats.has_unlogged_steps
        return {"should_log": logs, "should_evaluate": control.should_evaluate, "should_save": False, **self._put_off}

    def run_due_after_resume(self, flags: Mapping[str, bool], evaluate: Evaluate) -> None:
        trainer = self._trainer
        vars(trainer.control).update(flags)
        trainer.control.should_evaluate &= trainer.eval_dataset is not None
        if self._due:
            self._log_evaluate_save(evaluate)

    def extra_logs(self) -> Metrics:
        """What the loop adds to each training entry, and to the run's totals."""
        skipped = {"skipped_updates": self._nonfinite.skipped} if self._nonfinite.skipped else {}
        return {**skipped, **self._stats.throughput.figures()}

    def _log_evaluate_save(self, evaluate: Evaluate | None) -> None:
        trainer, stats, checkpoints = self._trainer, self._stats, self._checkpoints
        saves_at_evaluation: int | None = None

        def is_due() -> bool:
            """A call of `evaluate` from a log, from a save or from their callbacks is not the one that is due."""
            # An override of `_evaluate` may evaluate several times. Those calls are over once the save has begun.
            is_further_call = saves_at_evaluation == checkpoints.saves_begun
            return evaluate is not None and not self._logging and (trainer.control.should_evaluate or is_further_call)

        def due_evaluation(*args: Any, **kwargs: Any) -> Metrics:
            nonlocal saves_at_evaluation
            assert evaluate is not None
            saves_at_evaluation = checkpoints.saves_begun
            return self._scored_evaluation(evaluate, *args, **kwargs)

        with (
            compat.log_replaced(trainer, self._log_with_metrics(puts_off_evaluation=evaluate is None)),
            compat.evaluation_routed(trainer, due_evaluation, is_due),
            checkpoints.when_due(),
        ):
            compat.log_evaluate_save(trainer, self._run, stats.grad_norm, stats.learning_rate, stats.start_time)

    def _log_with_metrics(self, puts_off_evaluation: bool) -> Callable[..., Any]:
        """A `log` that adds to the first entry with a loss, which is the training entry."""
        log, corrections = self._trainer.log, self._stats.before_log() if self._trainer.control.should_log else {}
        entry_is_logged = False

        def log_with_metrics(logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal entry_is_logged
            is_entry = "loss" in logs and not entry_is_logged
            if is_entry:
                entry_is_logged = True
                logs.update({**corrections, **self.extra_logs(), **self._state.metrics.training.flush(self._ranks)})
            was_logging, self._logging = self._logging, True
            try:
                result = log(logs, *args, **kwargs)
            finally:
                self._logging = was_logging
            if is_entry:
                self._control_sync.sync()  # on_log may have asked for an evaluation or a save.
                if puts_off_evaluation:
                    self._put_off_evaluation()
            return result

        return log_with_metrics

    def _scored_evaluation(self, evaluate: Evaluate, /, *args: Any, **kwargs: Any) -> Metrics:
        trainer = self._trainer
        was_stopping = trainer.control.should_training_stop
        metrics = self._evaluation(evaluate, *args, **kwargs)
        trainer.control.should_evaluate = False  # Trainer leaves this to `evaluate`, which an override may not call.
        self._control_sync.sync()
        if trainer.control.should_training_stop and not was_stopping:
            self.stopped_by = early_stoppers(trainer)
        # A plateau scheduler, which Trainer steps before it picks the best, must see one number everywhere too.
        self._state.best_tracker.note_score(trainer, metrics)
        return metrics

    def _evaluation(self, evaluate: Evaluate, /, *args: Any, **kwargs: Any) -> Metrics:
        """`args` and `kwargs` are those of the call of `trainer.evaluate` that this stands in for."""
        self._state.evaluate_arguments = args, kwargs
        try:
            with self._state.time_shares.during("evaluation"):
                return self._state.eval_csv.recorded(self._trainer, partial(self._with_recorded_metrics, evaluate))
        finally:
            self._state.evaluate_arguments = None

    def _with_recorded_metrics(self, evaluate: Evaluate) -> Metrics:
        """Add what the phase records outside of any one evaluation set."""
        with self._state.metrics.redirected() as aggregator:
            metrics = evaluate()
        if not isinstance(metrics, Mapping):
            raise TypeError(f"run_evaluation() must return the metrics as a dict, not {metrics!r:.80}.")
        recorded = {f"eval_{name}": value for name, value in aggregator.flush(self._ranks).items()}
        if recorded:
            self._trainer.log(dict(recorded))
        return {**metrics, **recorded}
