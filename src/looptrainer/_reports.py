"""Logging, evaluating and saving when they are due, and the options that add to them."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from looptrainer import compat
from looptrainer._evaluation.history import History
from looptrainer._ledger import Ledger
from looptrainer._metrics import Metrics
from looptrainer._notices import Notices
from looptrainer._ranks import Ranks
from looptrainer._shadow import shadow
from looptrainer.run import Run


class Reports:
    """Stock's `_maybe_log_save_evaluate`, with recorded metrics in its log and `run_evaluation` as its evaluation.

    Attributes:
        out_of_time: `max_seconds` has stopped the run.
    """

    def __init__(self, trainer: Any, run: Run, ledger: Ledger, metrics: Metrics, history: History) -> None:
        self._trainer, self._run, self._ledger, self._metrics, self._history = trainer, run, ledger, metrics, history
        self._ranks = Ranks(trainer.accelerator)
        self.out_of_time = False

    def on_start(self) -> None:
        compat.evaluate_on_start(self._trainer, self._run, self._trainer.loop_options.eval_on_start, self._evaluation)

    def if_due(self) -> None:
        trainer, ledger = self._trainer, self._ledger
        log = trainer.log
        pending = True

        def log_with_metrics(logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal pending
            if pending and "loss" in logs:  # the training entry; an evaluation's follows it
                pending = False
                logs.update(self._metrics.training.flush(self._ranks))
            return log(logs, *args, **kwargs)

        with shadow(trainer, "log", log_with_metrics), compat.evaluation_routed(trainer, self._run, self._evaluation):
            compat.log_evaluate_save(trainer, self._run, ledger.grad_norm, ledger.rate, ledger.start_time)

    def stop_if_out_of_time(self, started: float, notices: Notices) -> None:
        trainer, limit = self._trainer, self._trainer.loop_options.max_seconds
        if limit is None or trainer.control.should_training_stop:
            return
        if self._ranks.any(time.monotonic() - started >= limit):  # clocks differ between processes
            self.out_of_time = trainer.control.should_training_stop = trainer.control.should_save = True
            trainer.control.should_log = False
            self.if_due()
            notices.warn(
                f"max_seconds={limit} is up, so training stops at step {trainer.state.global_step} with a "
                "checkpoint. Go on with train(resume_from_checkpoint=True)."
            )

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
