"""A drop-in `transformers.Trainer` whose training loop is a handful of public phases."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from looptrainer._compat.releases import check_installed_release

if TYPE_CHECKING:
    from looptrainer._diagnosis.report import CheckReport
    from looptrainer._loss.trace import declare_reduction
    from looptrainer._with_loop import with_loop
    from looptrainer.options import LoopOptions
    from looptrainer.run import Plan, Run, Step, Window
    from looptrainer.session import ForwardResult, Sample, TrainingSession
    from looptrainer.trainer import LoopTrainer

__all__ = [
    "CheckReport",
    "ForwardResult",
    "LoopOptions",
    "LoopTrainer",
    "Plan",
    "Run",
    "Sample",
    "Step",
    "TrainingSession",
    "Window",
    "declare_reduction",
    "with_loop",
]
__version__ = "0.2.0"

# Imported on first use, so that the command line answers without loading torch.
_HOMES = {
    "CheckReport": "_diagnosis.report",
    "ForwardResult": "session",
    "LoopOptions": "options",
    "LoopTrainer": "trainer",
    "Plan": "run",
    "Run": "run",
    "Sample": "session",
    "Step": "run",
    "TrainingSession": "session",
    "Window": "run",
    "declare_reduction": "_loss.trace",
    "with_loop": "_with_loop",
}

check_installed_release()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
