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

_NAME = "looptrainer_per_example"
# The active function for each configuration's id. On the configuration it would be copied and saved, and a
# thread-local won't do, since a GPU recomputes activations in another thread.
_ACTIVE: dict[int, Callable[..., Any]] = {}


def replaces_attention() -> bool:
    """Whether this release allows it. Earlier ones build a mask over the full row for any unknown function."""
    return FEATURES.masks_by_interface


def _dispatch(module: Any, *args: Any, **kwargs: Any) -> Any:
    return _ACTIVE[id(module.config)](module, *args, **kwargs)


@functools.cache
def _functions() -> Any:
    import_module("transformers").AttentionInterface.register(_NAME, _dispatch)
    return import_module("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS


@contextmanager
def attention_replaced(configs: Sequence[Any], attend: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, layers call `attend(original_name, module, query, key, value, mask, ...)`."""
    _functions()
    with ExitStack() as stack:
        for config in configs:
            _ACTIVE[id(config)] = functools.partial(attend, config._attn_implementation)
            stack.callback(_ACTIVE.pop, id(config), None)
            stack.enter_context(patch_attr(config, "_attn_implementation_internal", _NAME))
        yield


def attention_function(name: str | None, module: Any) -> Any:
    """The function that the layer would have called. Each model defines its own eager one."""
    if name == "sdpa":
        return _functions()[name]
    if name not in ("eager", None):
        raise RuntimeError(f"{name} can't be run example by example")
    base = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers."))
    return sys.modules[base.__module__].eager_attention_forward


@functools.cache
def variable_length_kernel(device: torch.device) -> Callable[..., Any] | None:
    """torch's causal attention over examples laid end to end, where it has one that takes a scale."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    try:
        kernel = import_module("torch.nn.attention.varlen").varlen_attn
    except ImportError:
        return None
    usable = {"scale", "window_size"} <= inspect.signature(kernel).parameters.keys()
    return functools.partial(kernel, window_size=(-1, 0)) if usable else None
