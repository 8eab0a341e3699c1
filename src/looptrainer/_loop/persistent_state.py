"""What a trainer keeps from one run to the next."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from looptrainer._checkpoint.best import BestCheckpointTracker
from looptrainer._checkpoint.lock import FolderLocks
from looptrainer._checkpoint.registry import Registry
from looptrainer._loop.resume_state import ResumeState
from looptrainer._metrics.aggregation import MetricRecorder
from looptrainer._metrics.eval_csv import EvalCsv
from looptrainer._metrics.time_shares import TimeShares


@dataclass
class PersistentState:
    """The collaborators that outlive a run, as `evaluate()` and `register_state()` need no run.

    Outside of `train()` none of them holds the trainer, so dropping it frees its memory as soon as on Trainer.

    Attributes:
        evaluating: An evaluation loop is running.
        evaluate_arguments: While `run_evaluation` runs, those that Trainer's routine gave to `evaluate`.
        kept_for_workers: By name, the evaluation set that Trainer's kept dataloader was built for.
        seeds_order: `data_seed` is applied to the sampler, which it is not in a run that was saved without that.
        ended: From the manifest of the checkpoint that `train()` has chosen.
        after_oom: What an attempt that ran out of memory leaves to the next.
        reached: Inside `train()`, whether it has got to our loop.
        in_session: A `TrainingSession` has the trainer.
    """

    metrics: MetricRecorder = field(default_factory=MetricRecorder)
    registry: Registry = field(default_factory=Registry)
    locks: FolderLocks = field(default_factory=FolderLocks)
    eval_csv: EvalCsv = field(default_factory=EvalCsv)
    best_tracker: BestCheckpointTracker = field(default_factory=BestCheckpointTracker)
    time_shares: TimeShares = field(default_factory=TimeShares)
    evaluating: bool = False
    evaluate_arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    kept_for_workers: dict[str | None, tuple[Any, ...]] = field(default_factory=dict)
    seeds_order: bool = True
    ended: list[Any] | None = None
    after_oom: ResumeState | None = None
    reached: bool | None = None
    in_session: bool = False
