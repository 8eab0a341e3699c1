"""Find all that a step could change: what the trainer, its model, its callbacks and the user's code can reach."""

from __future__ import annotations

import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import CellType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from transformers import GenerationConfig, PretrainedConfig, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from looptrainer._loss.side_effects import seen_by

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

SCALARS = (bool, int, float, str, bytes, type(None))
DATA = "train_dataset", "eval_dataset"
_LIBRARIES = {"looptrainer", "torch", "transformers", "accelerate", "peft", "trl", "sentence_transformers", "builtins"}
_INSTALLED = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_WITH_STATE = torch.nn.Module, torch.utils.data.Dataset, TrainerCallback, PretrainedConfig, GenerationConfig
MOST_ITEMS = 4096  # A larger list or dict is taken for data, and its items are left alone.
_NOT_IN_PATHS = "_modules", "_parameters", "_buffers"


@cache
def _is_installed(module: str) -> bool:
    if module == "__main__" or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return file is None or file.startswith(_INSTALLED) or "-packages" in file


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "builtins")).partition(".")[0]


class _Walk:
    """It keeps out of other libraries' objects, such as a tracker's, whose attributes can't simply be put back."""

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainers_packages = set(map(_package, type(trainer).__mro__))

    def is_users(self, code: Any) -> bool:
        package = _package(code)
        return package not in _LIBRARIES and (package in self._trainers_packages or not _is_installed(code.__module__))

    def parts(self, path: str, thing: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(thing, dict):
            # An optimizer's state has an item for each parameter, however many there are.
            if len(thing) <= MOST_ITEMS or torch.is_tensor(next(iter(thing))):
                for number, (key, value) in enumerate(thing.items()):
                    name = key if isinstance(key, (str, int)) else number
                    yield path if name in _NOT_IN_PATHS else f"{path}.{name}", value
        elif isinstance(thing, (list, tuple, deque)):
            if len(thing) <= MOST_ITEMS and not is_flat(thing):
                yield from ((f"{path}.{number}", value) for number, value in enumerate(thing))
        elif isinstance(thing, CellType):
            with suppress(ValueError):  # The variable has not been assigned yet.
                yield path, thing.cell_contents
        elif inspect.ismethod(thing) or isinstance(thing, partial):
            yield from ((path, getattr(thing, name, None)) for name in ("__func__", "__self__", "func", "args"))
        elif inspect.isfunction(thing):
            if self.is_users(thing):
                yield from zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
                yield from seen_by(thing).globals.items()
        elif inspect.isclass(thing):
            for cls in filter(self.is_users, thing.__mro__):
                yield cls.__name__, cls
                yield from ((f"{cls.__name__}.{name}", value) for name, value in vars(cls).items() if name[:2] != "__")
        elif self._has_state(thing):
            yield from ((path, vars(thing)), (path, type(thing)))

    def _has_state(self, thing: Any) -> bool:
        if torch.is_tensor(thing) or isinstance(thing, (ModuleType, CallbackHandler)) or not hasattr(thing, "__dict__"):
            return False
        is_known = isinstance(thing, (*_WITH_STATE, SimpleNamespace)) or hasattr(type(thing), "load_state_dict")
        return is_known or self.is_users(type(thing))


def is_flat(items: Any) -> bool:
    """Whether it holds only numbers or texts. Its first few items tell, as it may be a row of many tokens."""
    return all(isinstance(each, SCALARS) for each in islice(items, 16))


def reachable(trainer: LoopTrainer, with_data: bool = False, **more: Any) -> Iterator[tuple[str, Any]]:
    """Each object with its shortest path, such as `self.average.weight`. `more` are further places to start from."""
    handler, registered = trainer.callback_handler, trainer._loop_state.registry.objects
    data = {name: getattr(trainer, name) for name in DATA}
    roots = {
        "model": trainer.model,
        **(data if with_data else {}),
        "self.data_collator": trainer.data_collator,
        **{f"callback {type(each).__name__} {number}": each for number, each in enumerate(handler.callbacks, 1)},
        "self": vars(trainer),
        **{f"registered {name}": each for name, each in registered.items()},
        "class": type(trainer),
        "collator": getattr(trainer.data_collator, "__dict__", None),
        **more,
    }
    # What has been seen is held, so that its id can't be reused.
    walk, seen = _Walk(trainer), {id(each): each for each in (trainer, *(() if with_data else data.values()))}
    # The model is finished before the next root, so that a weight is named by its place there.
    for root in roots.items():
        waiting = deque([root])
        while waiting:
            path, thing = waiting.popleft()
            if isinstance(thing, SCALARS):
                yield path, thing
            elif id(thing) not in seen:
                seen[id(thing)] = thing
                yield path, thing
                waiting += walk.parts(path, thing)


def parameters(trainer: LoopTrainer) -> dict[str, torch.Tensor]:
    """The model's, and any others that the trainer holds, by their paths."""
    tensors = ((path, thing) for path, thing in reachable(trainer) if torch.is_tensor(thing))
    return {
        path.removeprefix("model."): each
        for path, each in tensors
        if isinstance(each, torch.nn.Parameter) or (each.requires_grad and each.is_leaf)
    }
