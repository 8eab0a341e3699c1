"""`with_loop`: make any `Trainer` subclass train with `LoopTrainer`'s loop."""

from __future__ import annotations

import copyreg
import inspect
import threading
from abc import ABCMeta
from functools import cache
from typing import Any, TypeVar, cast

from transformers import Trainer

from looptrainer.options import LoopOptions
from looptrainer.trainer import LoopTrainer

T = TypeVar("T", bound=Trainer)
_LOCK = threading.RLock()


def with_loop(cls: type[T], loop_options: LoopOptions | None = None) -> type[T]:
    """Combine a trainer class with `LoopTrainer`. The same arguments give the same class.

        trainer = with_loop(SFTTrainer)(model=model, args=args, train_dataset=data)

    Args:
        cls: `Trainer` or a subclass of it.
        loop_options: The default for the new class's `loop_options`.

    Returns:
        A subclass of `cls` with `LoopTrainer` as its last base. It takes what `cls` takes, and `loop_options`.
    """
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        shown = f"a {type(cls).__name__} object" if isinstance(cls, Trainer) else f"{cls!r:.80}"
        raise TypeError(
            f"with_loop() takes a subclass of transformers.Trainer, not {shown}. "
            "Write with_loop(SFTTrainer)(model=..., args=...)."
        )
    if not isinstance(loop_options, (LoopOptions, type(None))):
        raise TypeError(f"loop_options must be a LoopOptions, not {loop_options!r:.80}.")
    base: Any = LoopTrainer if cls is Trainer else cls
    with _LOCK:
        return cast("type[T]", _combined(base, loop_options))


@cache
def _combined(cls: Any, options: LoopOptions | None) -> type:
    if options is None and (cls is LoopTrainer or "_loop_recipe" in vars(cls)):
        return cast("type", cls)

    def __init__(self: Any, *args: Any, loop_options: LoopOptions | None = None, **kwargs: Any) -> None:
        if loop_options is not None:
            self.loop_options = loop_options
        super(combined, self).__init__(*args, **kwargs)

    __init__.__signature__ = _with_options(inspect.signature(cls.__init__))  # type: ignore[attr-defined]
    # The name stays, as model cards and loggers show it.
    body = {"__init__": __init__, "__module__": __name__, "__doc__": cls.__doc__, "_loop_recipe": (cls, options)}
    bases = (cls,) if issubclass(cls, LoopTrainer) else (cls, LoopTrainer)
    base_metaclass: Any = type(cls)
    combined: Any = _metaclass(base_metaclass)(
        cls.__name__, bases, body | ({"loop_options": options} if options else {})
    )
    return cast("type", combined)


def _with_options(signature: inspect.Signature) -> inspect.Signature:
    parameters = {name: given for name, given in signature.parameters.items() if name != "loop_options"}
    added = inspect.Parameter("loop_options", inspect.Parameter.KEYWORD_ONLY, default=None)
    return signature.replace(parameters=sorted([*parameters.values(), added], key=lambda given: given.kind))


@cache
def _metaclass(base: type) -> Any:
    """A subclass of the metaclass `base` that lets the combined classes be pickled.

    pickle finds a class by its name, unless its metaclass is registered. It derives from `ABCMeta` too, so that
    abstract classes can be mixed in.
    """
    if base in copyreg.dispatch_table:  # This function has made it already.
        return base
    bases: tuple[type, ...]
    if issubclass(base, ABCMeta):
        bases = (base,)
    elif base is type:
        bases = (ABCMeta,)
    else:
        bases = (base, ABCMeta)
    metaclass = type("Looped", bases, {})
    copyreg.pickle(metaclass, _reduce)
    return metaclass


def _reduce(cls: Any) -> Any:
    return (with_loop, cls._loop_recipe) if "_loop_recipe" in vars(cls) else cls.__qualname__
