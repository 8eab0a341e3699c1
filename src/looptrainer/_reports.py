"""Logging, evaluating and saving when they are due, and the options that add to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from looptrainer import compat
from looptrainer._checkpoint.lineage import Lineage
from looptrainer._checkpoint.saver import Saver
from looptrainer._evaluation.history import History
from looptrainer._guard import Guard
from looptrainer._ledger import Ledger
from looptrainer._metrics import Metrics
from looptrainer._ranks import Ranks
from looptrainer._shadow import shadow
from looptrainer.run import Run


class Reports:
    """Stock's `_maybe_log_save_evaluate`, with recorded metrics in its log and `run_evaluation` as its evaluation.

    Attributes:
        stopped_by: The callbacks that may have asked to stop, if that was asked during an evaluation.
    """

    def __init__(
        self,
        trainer: Any,
        run: Run,
        ledger: Ledger,
        guard: Guard,
        saver: Saver,
        kept: tuple[Metrics, History, Lineage],
        agree: Callable[[], object],
    ) -> None:
        self._trainer, self._run, self._ledger, self._guard, self._saver = trainer, run, ledger, guard, saver
        self._metrics, self._history, self._lineage = kept
        self._agree = agree
        self._ranks = Ranks(trainer.accelerator)
        self._put_off: dict[str, bool] = {}
        self.stopped_by: list[list[Any]] = []

    @property
    def due(self) -> bool:
        control = self._trainer.control
        return bool(control.should_log or control.should_evaluate or control.should_save)

    def on_start(self) -> None:
        compat.evaluate_on_start(self._trainer, self._run, self._evaluation)

    def if_due(self) -> None:
        trainer, ledger = self._trainer, self._ledger
        if not (self.due or compat.reports_when_idle(trainer)):
            return
        log, corrections = trainer.log, ledger.before_log() if trainer.control.should_log else {}
        pending = True

        def log_with_metrics(logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal pending
            if not (pending and "loss" in logs):  # the training entry; an evaluation's follows it
                return log(logs, *args, **kwargs)
            pending = False
            logs.update({**corrections, **self.counts(), **self._metrics.training.flush(self._ranks)})
            result = log(logs, *args, **kwargs)
            self._agree()  # on_log may ask for an evaluation or a save
            return result

        with (
            shadow(trainer, "log", log_with_metrics),
            compat.evaluation_routed(trainer, self._run, self._scored_evaluation),
            self._saver.when_due(),
        ):
            compat.log_evaluate_save(trainer, self._run, ledger.grad_norm, ledger.rate, ledger.start_time)

    def counts(self) -> dict[str, float]:
        skipped = {"skipped_updates": self._guard.skipped} if self._guard.skipped else {}
        return {**skipped, **self._ledger.throughput.figures()}

    def save_now(self) -> None:
        """Ahead of an evaluation that is due, which stays due: in this run, or in the one that resumes it."""
        control = self._trainer.control
        if control.should_evaluate:
            self._put_off = {"should_evaluate": True, "should_save": control.should_save}
        control.should_evaluate, control.should_save = False, True
        try:
            self.if_due()
            self._saver.finish()
        finally:
            vars(self._trainer.control).update(self._put_off)
            self._put_off = {}

    def owed(self) -> dict[str, bool]:
        """What is due after the save being made."""
        control = self._trainer.control
        logs = control.should_log and self._ledger.has_news
        return {"should_log": logs, "should_evaluate": control.should_evaluate, "should_save": False, **self._put_off}

    def pay(self, owed: Mapping[str, bool]) -> None:
        trainer = self._trainer
        vars(trainer.control).update(owed)
        trainer.control.should_evaluate &= trainer.eval_dataset is not None
        if self.due:
            self.if_due()

    def _scored_evaluation(self) -> dict[str, float]:
        trainer = self._trainer
        stopping = trainer.control.should_training_stop
        metrics = self._evaluation()
        trainer.control.should_evaluate = False  # which is left to `evaluate`, and an override may not call that
        self._agree()
        if trainer.control.should_training_stop and not stopping:
            self.stopped_by = compat.early_stoppers(trainer)
        # A plateau scheduler, which Trainer steps before it picks the best, must see one number everywhere too.
        self._lineage.note_score(trainer, metrics)
        return metrics

    def _evaluation(self) -> dict[str, float]:
        return self._history.recorded(self._trainer, self._phase)

    def _phase(self) -> dict[str, float]:
        with self._metrics.diverted() as tally:  # what the phase records outside of any one evaluation set
            metrics = self._trainer.run_evaluation(self._run)
        if not isinstance(metrics, Mapping):
            raise TypeError(f"run_evaluation() must return the metrics as a dict, not {metrics!r:.80}.")
        recorded = {f"eval_{name}": value for name, value in tally.flush(self._ranks).items()}
        if recorded:
            self._trainer.log(dict(recorded))
        return {**metrics, **recorded}
