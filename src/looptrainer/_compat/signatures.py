"""Let an override of one of Trainer's methods keep the signature of the release that it was written for.

A call is fitted twice. On the way in, a wrapper on the subclass holds back the arguments that the override doesn't
take. On the way out, `LoopTrainer`'s method of that name puts them back, and gives Trainer what it takes.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from transformers import Trainer

from looptrainer._compat.patching import patch_attr

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


# Each method's parameters over all supported releases, in order. Those that some release lacks are in _CHANGING.
_PARAMETERS = {
    "training_step": ("model", "inputs", "num_items_in_batch"),
    "compute_loss": ("model", "inputs", "return_outputs", "num_items_in_batch"),
    "log": ("logs", "start_time"),
    "get_batch_samples": ("epoch_iterator", "num_batches", "device"),
    "create_optimizer": ("model",),
    "_get_train_sampler": ("train_dataset",),
    "_save_checkpoint": ("model", "trial", "metrics"),
    "_maybe_log_save_evaluate": (
        *("tr_loss", "grad_norm", "model", "trial", "epoch", "ignore_keys_for_eval", "start_time", "learning_rate"),
    ),
}
_CHANGING = {
    "training_step": {"num_items_in_batch"},  # It is there from 4.46.
    "compute_loss": {"num_items_in_batch"},  # It is there from 4.46.
    "log": {"start_time"},  # It is there from 4.47.
    "get_batch_samples": {"device"},  # It is there from 4.50.
    "create_optimizer": {"model"},  # It is there from 5.0.
    "_get_train_sampler": {"train_dataset"},  # It is there from 4.52.
    "_save_checkpoint": {"metrics"},  # It is gone from 4.47.
    "_maybe_log_save_evaluate": {"grad_norm", "start_time", "learning_rate"},  # They came in 4.38, 4.47 and 4.51.
}
_INSTALLED = {name: inspect.signature(getattr(Trainer, name)) for name in _PARAMETERS if hasattr(Trainer, name)}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)

Arguments = dict[str, Any]


def _in_order(method: str, count: int) -> tuple[str, ...]:
    """The names of that many positional arguments. `grad_norm` is the only one that was not added at the end."""
    before_grad_norm = method == "_maybe_log_save_evaluate" and count == 5
    return tuple(name for name in _PARAMETERS[method] if not (before_grad_norm and name == "grad_norm"))[:count]


def _by_name(method: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
    count = len(args) + sum(name in _PARAMETERS[method] and name not in _CHANGING[method] for name in kwargs)
    return {**dict(zip(_in_order(method, count), args, strict=False)), **kwargs}


def _default(trainer: LoopTrainer, name: str) -> Any:
    return trainer.args.device if name == "device" else None


def withheld(trainer: LoopTrainer, method: str) -> Arguments:
    """The arguments that an override of this method, which is running now, could not be given."""
    arguments: Arguments = vars(trainer).get(f"_loop_withheld_from_{method}", {})
    return arguments


# From Trainer to an override


def accept_other_signatures(cls: type, base: type) -> None:
    """Wrap those methods of `cls`, a new subclass of `base` (LoopTrainer), that Trainer's calls would not fit."""
    for method in _INSTALLED:
        owners = [each for each in cls.__mro__[: cls.__mro__.index(base)] if method in vars(each)]
        overrides = [vars(owner)[method] for owner in owners]
        # An override that takes `*args` hands its arguments on, so the call must fit the next one.
        strict = next((each for each in overrides if not _takes_anything(method, each)), None)
        is_new = inspect.isfunction(strict) and not any(
            hasattr(each, "_loop_lacks") for each in overrides[: overrides.index(strict) + 1]
        )
        if is_new and inspect.isfunction(overrides[0]) and (wrapper := _fitted(cls, method, overrides[0], strict)):
            setattr(cls, method, wrapper)


def _takes_anything(method: str, override: Any) -> bool:
    if not inspect.isfunction(override):
        return False
    parameters = list(inspect.signature(override).parameters.values())
    lacks_grad_norm = method == "_maybe_log_save_evaluate" and [each.name for each in parameters[2:3]] == ["model"]
    return any(each.kind is Parameter.VAR_POSITIONAL for each in parameters) and not lacks_grad_norm


def _fitted(cls: Any, method: str, override: Callable[..., Any], strict: Any) -> Callable[..., Any] | None:
    """A wrapper of `override` whose calls fit the signature of `strict`, or `None` if Trainer's do as they are."""
    signature = inspect.signature(strict)
    parameters = list(signature.parameters.values())[1:]
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    # Trainer gives `compute_loss` its options by keyword, so there a parameter's place says nothing.
    in_order = _in_order(method, 2 if method == "compute_loss" else len(positional))
    known = {**{each.name: each for each in parameters}, **dict(zip(in_order, positional, strict=False))}
    installed = _CHANGING[method] & _INSTALLED[method].parameters.keys()
    has_kwargs = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
    lacks = frozenset(() if has_kwargs else installed - known.keys())
    requires = [
        name for name in _CHANGING[method] - installed if name in known and known[name].default is Parameter.empty
    ]
    fits = not lacks if method == "compute_loss" else installed <= {*in_order}
    if fits and not requires:
        return None
    inherited = method not in vars(cls)

    @functools.wraps(override)
    def fitted(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = getattr(super(cls, self), method) if inherited else functools.partial(override, self)
        if _binds(signature, args, kwargs) and (method != "_maybe_log_save_evaluate" or len(args) <= len(in_order)):
            return call(*args, **kwargs)  # The subclass calls its own method in its own way.
        given = {**{name: _default(self, name) for name in requires}, **_by_name(method, args, kwargs)}
        held_back = {name: given.pop(name) for name in lacks if name in given}
        leading = []
        for name in in_order:
            if name not in given:
                break
            leading.append(given.pop(name))
        with patch_attr(self, f"_loop_withheld_from_{method}", withheld(self, method) | held_back):
            result = call(*leading, **given)
        if method == "compute_loss" and held_back:  # Without the count it can only have returned a mean.
            return self._loop_weigh_mean(result, held_back["num_items_in_batch"])
        return result

    vars(fitted)["_loop_lacks"] = lacks
    return fitted


# From an override to Trainer


def named_arguments(trainer: LoopTrainer, method: str, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """Those of a call in any release's form, with what an override has held back."""
    return {**withheld(trainer, method), **_by_name(method, args, kwargs)}


def call_trainer(trainer: LoopTrainer, method: str, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """Call Trainer's own method with arguments in any release's form."""
    function = getattr(Trainer, method)
    if withheld(trainer, method) or not _trainer_takes(method, len(args), tuple(kwargs)):
        given, installed = named_arguments(trainer, method, args, kwargs), _INSTALLED[method].parameters
        required = (name for name in _CHANGING[method] & installed.keys() if installed[name].default is Parameter.empty)
        given = {name: _default(trainer, name) for name in required} | given
        args = ()
        kwargs = {name: value for name, value in given.items() if name in installed or name not in _CHANGING[method]}
    return function(trainer, *args, **kwargs)


@functools.cache
def _trainer_takes(method: str, positional: int, keywords: tuple[str, ...]) -> bool:
    return _binds(_INSTALLED[method], (None,) * positional, dict.fromkeys(keywords))


def _binds(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Arguments) -> bool:
    with suppress(TypeError):
        signature.bind(None, *args, **kwargs)
        return True
    return False


def with_any_signature(method: str) -> Any:
    """A method for `LoopTrainer` that only hands on to Trainer's."""

    def handing_on(self: LoopTrainer, *args: Any, **kwargs: Any) -> Any:
        return call_trainer(self, method, args, kwargs)

    return functools.wraps(getattr(Trainer, method))(handing_on) if method in _INSTALLED else handing_on
