"""Check that the installed packages can run a config, before anything is loaded."""

from __future__ import annotations

import os

from transformers.training_args import OptimizerNames

from looptrainer import compat
from looptrainer._utils.errors import UsageError, nearest, require
from looptrainer.finetune._config import FinetuneConfig


def check_installation(config: FinetuneConfig) -> None:
    if not compat.runs_jobs():
        raise UsageError('Fine-tuning jobs need transformers 4.57 or later. pip install ".[finetune]" upgrades it.')
    known = [name.value for name in OptimizerNames]
    if config.optimizer not in known:
        raise UsageError(
            f"optimizer {config.optimizer!r} is not one of {', '.join(known)}.{nearest(config.optimizer, known)}"
        )
    if config.fsdp and not compat.runs_sharded_jobs():
        raise UsageError("fsdp needs transformers 5. Upgrade it.")
    if config.fsdp and int(os.environ.get("WORLD_SIZE", "1")) < 2:
        raise UsageError("fsdp needs several processes. Start the job with torchrun --nproc-per-node N -m looptrainer.")
    if config.load_in_4bit:
        require("load_in_4bit", "it with pip", "bitsandbytes")
    for tracker in config.report_to:
        require(f"Reporting to {tracker}", "it with pip", tracker)


def check_objective(objective: str) -> None:
    """Once the rows have decided it."""
    if objective != "sft" and not compat.runs_preference_jobs():
        raise UsageError(f"{objective.upper()} needs TRL 1.20 or later. Upgrade it, or give --objective sft.")
