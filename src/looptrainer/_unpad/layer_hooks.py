"""Keep a user's hook from changing a layer's tensors while they are laid out, as it expects the padded shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from looptrainer import compat
from looptrainer._unpad.rows import NotExact
from looptrainer._utils.modules import leaves

_LIBRARIES = ("torch", "transformers", "accelerate", "peft")
_CHANGES = "a forward hook changes a layer's tensors, and may go by their rows or positions"


def _is_users(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0] not in _LIBRARIES


def _only_looking(hook: Callable[..., Any], module: Any, *given: Any) -> Any:
    versions = [(each, each._version) for each in leaves(given) if torch.is_tensor(each) and not each.is_inference()]
    result = hook(module, *given)
    if (result is not None and result is not given[-1]) or any(each._version != version for each, version in versions):
        raise NotExact(_CHANGES)
    return result


@contextmanager
def hooks_only_looking(layers: Sequence[torch.nn.Module], can_abort: bool) -> Iterator[None]:
    """Raises `NotExact` when such a hook changes anything. If a pass can't be aborted, it does so for any such hook."""
    with ExitStack() as stack:
        for layer in layers:
            for kind in ("_forward_pre_hooks", "_forward_hooks"):
                if (hooks := getattr(layer, kind)) and any(map(_is_users, hooks.values())):
                    if not can_abort:
                        raise NotExact("a layer has a forward hook")
                    watched = {key: partial(_only_looking, x) if _is_users(x) else x for key, x in hooks.items()}
                    stack.enter_context(compat.hooks_replaced(layer, kind, watched))
        yield
