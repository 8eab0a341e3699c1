"""Checks on subclasses, made when they are defined."""

from __future__ import annotations

import inspect

from transformers import Trainer

PHASES = {
    "prepare": ("run",),
    "init_state": ("run",),
    "run_epoch": ("run",),
    "windows": ("run",),
    "run_step": ("run", "window"),
    "compute_gradients": ("run", "window"),
    "clip_gradients": ("run",),
    "optimizer_step": ("run", "window"),
    "zero_gradients": ("run",),
    "run_evaluation": ("run",),
    "finalize": ("run",),
}
CALLS = {
    **dict.fromkeys(("begin_epoch", "log_evaluate_save", "end_epoch", "end_training"), ("run",)),
    "track_windows": ("run", "windows"),
    "begin_step": ("run", "window"),
    "apply_gradients": ("run", "step"),
    "end_step": ("run", "step"),
}
LOSS_HOOKS = {"loss_and_metrics": ("model", "inputs"), "extra_losses": ("inputs", "outputs")}


def check_subclass(cls: type, base: type) -> None:
    """Raise `TypeError` if `cls`, a subclass of `base` (LoopTrainer), would not work as it reads."""
    for later in cls.__mro__[cls.__mro__.index(base) + 1 :]:
        if issubclass(later, Trainer) and later not in base.__mro__:
            ours = next(parent for parent in cls.__bases__ if issubclass(parent, base))
            raise TypeError(
                f"{cls.__name__} puts {ours.__name__} before {later.__name__}, which would hide parts of "
                f"{later.__name__} from the loop. Write: class {cls.__name__}({later.__name__}, {ours.__name__})"
            )
    for name, parameters in (PHASES | CALLS | LOSS_HOOKS).items():
        if fault := _signature_fault(cls, name, parameters):
            raise TypeError(
                f"{cls.__name__}.{name} overrides a part of the loop, but {fault}. "
                f"Define it as {name}({', '.join(('self', *parameters))}), or give it another name."
            )


def _signature_fault(cls: type, name: str, parameters: tuple[str, ...]) -> str | None:
    method = getattr(cls, name)
    if not callable(method):
        return "is not a method"
    if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
        return "is async"
    if inspect.isgeneratorfunction(method) and name not in ("windows", "track_windows"):
        return "is a generator, whose body would never run"
    signature = inspect.signature(method)
    bound = isinstance(inspect.getattr_static(cls, name), (staticmethod, classmethod))
    try:
        given = signature.bind(*(() if bound else ("self",)), *parameters).arguments
    except TypeError:
        return f"its parameters are ({', '.join(signature.parameters)})"
    if any(parameter in parameters and value != parameter for parameter, value in given.items()):
        return f"its parameters ({', '.join(signature.parameters)}) are in the wrong order"
    return None
