"""Undo what an extra call of the user's loss has changed: its counters, its queues, its buffers and TRL's metrics."""

from __future__ import annotations

import inspect
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from looptrainer import compat
from looptrainer._utils.rng import RNGState

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_DEPTH = 4
# Anything larger is taken for data, which a loss doesn't change.
_MOST_ITEMS, _MOST_VALUES = 100_000, 2**26
_LIBRARIES = ("torch", "transformers", "accelerate", "datasets", "deepspeed", "numpy", "looptrainer", "builtins")
_METHODS = ("training_step", "compute_loss", "loss_and_metrics", "extra_losses", "_prepare_inputs")
_LOOPS_OWN = {"current_flos", "control"}  # The loop changes these between two micro-batches, once.
_NOT_STATE = ("train_dataset", "eval_dataset", "_parameters", "_modules")


def _is_users(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "builtins")).partition(".")[0] not in _LIBRARIES


def _functions(trainer: LoopTrainer, loss_fn: Any) -> list[Any]:
    """The user's code that a loss runs."""
    owners = [*type(trainer).__mro__, type(trainer.model)]
    found = [vars(owner).get(name) for owner in owners for name in (*_METHODS, "forward")]
    found += [loss_fn, getattr(trainer, "compute_loss_func", None), *map(vars(trainer).get, _METHODS)]
    return [inspect.unwrap(each) for each in found if callable(each) and _is_users(inspect.unwrap(each))]


def seen_by(function: Any) -> inspect.ClosureVars:
    try:
        return inspect.getclosurevars(function)
    except ValueError:  # One of its variables has not been assigned yet.
        return inspect.ClosureVars({}, {}, {}, set())


def variables(trainer: LoopTrainer, loss_fn: Any) -> Iterator[tuple[str, Any]]:
    """The trainer's attributes, and the variables that the user's loss can see."""
    yield from vars(trainer).items()
    for cls in filter(_is_users, type(trainer).__mro__):
        yield from vars(cls).items()
    for function in filter(inspect.isfunction, _functions(trainer, loss_fn)):
        seen = seen_by(function)
        yield from {**seen.globals, **seen.nonlocals}.items()


class Snapshot:
    """Shallow copies of all that can be reached from some objects, to be put back in place."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._undo: list[Callable[[], object]] = []

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def add(self, thing: Any, depth: int = _DEPTH) -> None:
        if depth < 0 or id(thing) in self._seen or isinstance(thing, (str, int, float, ModuleType)):
            return
        self._seen.add(id(thing))
        for part in self.keep(thing):
            self.add(part, depth - 1)

    def keep(self, thing: Any) -> Iterable[Any]:
        """Copy this one object, and return what it holds."""
        if isinstance(thing, torch.Tensor):
            is_plain = compat.is_plain_tensor(thing) and thing.layout is torch.strided and not thing.is_meta
            if is_plain and not thing.requires_grad and thing.numel() <= _MOST_VALUES and all(thing.stride()):
                values = thing.clone()
                # Writing through `.data` leaves the version alone, which a graph that has saved the tensor checks.
                self._undo.append(lambda: thing.data.copy_(values) if thing.shape == values.shape else None)
            return ()
        if isinstance(thing, (dict, set, list, deque)) and len(thing) <= _MOST_ITEMS:
            items = dict(thing.items()) if isinstance(thing, dict) else list(thing)
            self._undo.append(lambda: _refill(thing, items))
            return [value for key, value in thing.items() if _is_state(key)] if isinstance(thing, dict) else list(thing)
        if isinstance(thing, np.ndarray) and thing.size <= _MOST_VALUES and thing.flags.writeable:
            self._undo.append(partial(np.copyto, thing, thing.copy()))
        elif isinstance(thing, torch.Generator):
            self._undo.append(partial(thing.set_state, thing.get_state()))
        elif type(thing) is random.Random:
            self._undo.append(partial(thing.setstate, thing.getstate()))
        elif isinstance(thing, np.random.RandomState):
            self._undo.append(partial(thing.set_state, thing.get_state()))
        elif isinstance(thing, np.random.Generator):
            self._undo.append(partial(setattr, thing.bit_generator, "state", thing.bit_generator.state))
        if isinstance(thing, CellType):
            return self._copy_cell(thing)
        if inspect.isfunction(thing):
            return self._copy_variables(thing) if _is_users(thing) else ()
        if inspect.isclass(thing):
            return self._copy_class(thing) if _is_users(thing) else ()
        is_state = isinstance(thing, torch.nn.Module) or _is_users(type(thing))
        return [vars(thing)] if is_state and hasattr(thing, "__dict__") else ()

    def _copy_class(self, cls: type) -> Iterable[Any]:
        attributes = {key: value for key, value in vars(cls).items() if _is_state(key)}
        for key, value in attributes.items():
            if type(value) in (bool, int, float, str, type(None)):
                self._undo.append(partial(setattr, cls, key, value))
        return attributes.values()

    def _copy_cell(self, cell: CellType) -> Iterable[Any]:
        try:
            contents = cell.cell_contents
        except ValueError:  # The variable has not been assigned yet.
            return ()
        self._undo.append(lambda: setattr(cell, "cell_contents", contents))
        return [contents]

    def _copy_variables(self, function: Any) -> Iterable[Any]:
        used = seen_by(function).globals
        self._undo.append(lambda: function.__globals__.update(used))
        return [*(function.__closure__ or ()), *used.values()]


def _is_state(key: Any) -> bool:
    return not isinstance(key, str) or not (key in _NOT_STATE or key.startswith(("_loop_", "__")))


def _refill(container: Any, items: Any) -> None:
    """Item by item, since a `Counter` adds in `update` and a model's output refuses it."""
    if isinstance(container, dict):
        for key in container.keys() - items.keys() - _LOOPS_OWN:
            del container[key]
        for key, value in items.items():
            if (key not in container or container[key] is not value) and key not in _LOOPS_OWN:
                container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def snapshot(trainer: LoopTrainer, loss_fn: Any) -> Callable[[], None]:
    """A function that puts back all that the loss could change from now on, the random generators included."""
    found, rng = Snapshot(), RNGState(trainer.args.device)
    for root in (vars(trainer), *_functions(trainer, loss_fn), *filter(_is_users, type(trainer).__mro__)):
        found.add(root)
    for module in trainer.model.modules():
        found.add(vars(module) if _is_users(type(module)) else module._buffers)

    def restore() -> None:
        found.restore()
        rng.restore()

    return restore


@contextmanager
def unrecorded(trainer: LoopTrainer) -> Iterator[None]:
    with trainer._loop_state.metrics.redirected(), compat.log_replaced(trainer, lambda *args, **kwargs: None):
        yield


@contextmanager
def side_effects_undone(trainer: LoopTrainer, loss_fn: Any) -> Iterator[None]:
    """Inside the block nothing is logged or recorded. What a loss writes to a file or a server can't be undone."""
    restore = snapshot(trainer, loss_fn)
    try:
        with unrecorded(trainer):
            yield
    finally:
        restore()
