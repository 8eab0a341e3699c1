"""Replaces a model's attention function, through transformers' attention interface."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch

from looptrainer._compat.features import FEATURES
from looptrainer._compat.patching import patch_attr

# This names both the implementation and the keyword that brings a layer its call's function. As a keyword, the function
# reaches a layer that is recomputed in the backward pass too, however many calls the loss has made since.
ATTENTION_KEYWORD = _NAME = "looptrainer_attention"
_SETTING = "_attn_implementation_internal"
_ORIGINAL: dict[int, str | None] = {}  # By the id of each configuration whose implementation is replaced.


def replaces_attention() -> bool:
    """Whether this release allows it. Earlier ones build a mask over the full row for any unknown function."""
    return FEATURES.masks_by_interface


def _dispatch(module: Any, *args: Any, **kwargs: Any) -> Any:
    name, attend = _ORIGINAL[id(module.config)], kwargs.pop(_NAME, None)
    with patch_attr(module.config, _SETTING, name):  # FlashAttention's function looks its own name up.
        return (
            attend(name, module, *args, **kwargs)
            if attend
            else attention_function(name, module)(module, *args, **kwargs)
        )


@functools.cache
def _functions() -> Any:
    import_module("transformers").AttentionInterface.register(_NAME, _dispatch)
    return import_module("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS


@contextmanager
def attention_replaced(configs: Sequence[Any]) -> Iterator[None]:
    """Inside the block no mask is built, and layers call the function that they are given as `ATTENTION_KEYWORD`.

    It is called with the name of the model's own implementation, and then with that one's arguments.
    """
    _functions()
    with ExitStack() as stack:
        for config in configs:
            if id(config) not in _ORIGINAL:
                _ORIGINAL[id(config)] = config._attn_implementation
                stack.callback(_ORIGINAL.pop, id(config))
            stack.enter_context(patch_attr(config, _SETTING, _NAME))
        yield


@contextmanager
def attention_restored(configs: Sequence[Any]) -> Iterator[None]:
    """For an ordinary call inside `attention_replaced`."""
    with ExitStack() as stack:
        for config in configs:
            if id(config) in _ORIGINAL:
                stack.enter_context(patch_attr(config, _SETTING, _ORIGINAL[id(config)]))
        yield


def attention_function(name: str | None, module: Any) -> Any:
    """The function that the layer would have called. Each model defines its own eager one."""
    if name == "sdpa" or "flash" in (name or ""):
        return _functions()[name]
    if name not in ("eager", None):
        raise RuntimeError(f"{name} can't be run on a part of a row")
    base = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers."))
    return sys.modules[base.__module__].eager_attention_forward


@functools.cache
def variable_length_kernel(device: torch.device) -> Callable[..., Any] | None:
    """torch's causal attention over sequences laid end to end, where it has one that takes a scale."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    try:
        kernel = import_module("torch.nn.attention.varlen").varlen_attn
    except ImportError:
        return None
    usable = {"scale", "window_size"} <= inspect.signature(kernel).parameters.keys()
    return functools.partial(kernel, window_size=(-1, 0)) if usable else None
