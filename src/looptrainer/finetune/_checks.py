"""Check that the installed packages can run a config, before anything is loaded."""

from __future__ import annotations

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
    if config.load_in_4bit:
        require("load_in_4bit", "it with pip", "bitsandbytes")
    for tracker in config.report_to:
        require(f"Reporting to {tracker}", "it with pip", tracker)
