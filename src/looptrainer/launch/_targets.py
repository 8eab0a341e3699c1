"""Check a node of the config against the signature of the function or class that it names."""

from __future__ import annotations

import collections.abc
import enum
import inspect
import os
import re
import sys
import types
import typing
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from importlib.metadata import packages_distributions
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object

from looptrainer import compat
from looptrainer._utils.errors import UsageError, nearest
from looptrainer.launch._tree import leaves, reference
from looptrainer.trainer import LoopTrainer

SPECIAL = ("_target_", "_args_", "_partial_", "_convert_", "_recursive_")
_NOT_TAKEN = re.compile(r"(?:unexpected keyword argument|doesn't have an?) '(\w+)'")
_NOT_THERE = re.compile(r"not a local folder|[Rr]epo id must|doesn't exist|[Cc]an't load|couldn't connect|not found")
# `from_pretrained` takes these through `**kwargs`.
_USUAL_KEYWORDS = (
    "dtype",
    "torch_dtype",
    "num_labels",
    "attn_implementation",
    "device_map",
    "trust_remote_code",
    "revision",
)
_LIKE_DEFAULT: dict[type, list[Any]] = {bool: [bool, str], int: [float], float: [float]}
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a dict"}


def locate(name: Any, key: str) -> Any:
    """Import the class or function that a `_target_` names. `key` is its place in the config, for the error."""
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{key}._target_ must be a dotted path such as torch.optim.AdamW, not {name!r:.80}.")
    try:
        with compat.hydra_logger_disabled():
            target = get_object(name)
    except Exception as error:  # Importing runs the module's code, which may raise anything.
        raise UsageError(f"{key}._target_: {name} {_why_not(name, error)}") from None
    if not callable(target):
        raise UsageError(f"{key}._target_: {name} is not a class or a function.")
    return target


def _why_not(name: str, error: Exception) -> str:
    parts = name.split(".")
    for end in range(len(parts) - 1, -1, -1):
        with suppress(Exception), compat.hydra_logger_disabled():
            known = dir(get_object(".".join(parts[:end]))) if end else [*sys.modules, *packages_distributions()]
            close = get_close_matches(parts[end], known, n=1) if parts[end] not in known else []
            if close:
                return f"is not known. Did you mean {'.'.join([*parts[:end], *close, *parts[end + 1 :]])!r}?"
            break
    return f"can't be imported ({error.__cause__ or error})."


class Signature:
    """The parameters of a function or class. A constructor with `**kwargs` has those of its bases too.

    A signature doesn't tell whether `**kwargs` is passed on or read, so such a target may be given any key, and only
    the parameters that it declares itself are type-checked. `LoopTrainer` is known to pass everything on.

    Attributes:
        inherited: The names in `parameters` that a base declares, and that `**kwargs` may or may not reach.
        takes_any_keyword: It has `**kwargs`, or its signature can't be read.
    """

    def __init__(self, target: Any) -> None:
        self.parameters: dict[str, Parameter] = {}
        self._modules: dict[str, Any] = {}
        self.inherited: set[str] = set()
        self.takes_any_keyword = True
        behind_kwargs = False
        classes = target.__mro__[:-1] if inspect.isclass(target) else ()
        inits = [vars(cls)["__init__"] for cls in classes if "__init__" in vars(cls)]
        self._required: list[str] = []
        for depth, function in enumerate(inits or [target]):
            try:
                declared = list(inspect.signature(function).parameters.values())
            except (TypeError, ValueError):
                return
            if inits:
                declared = declared[1:]  # The first is `self`.
            named = [each for each in declared if each.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)]
            self._required += [each.name for each in named if each.default is Parameter.empty and not depth]
            for each in named:
                if behind_kwargs and each.name not in self.parameters:
                    self.inherited.add(each.name)
                self.parameters.setdefault(each.name, each)
                self._modules.setdefault(each.name, inspect.getmodule(function))
            if not any(each.kind is Parameter.VAR_KEYWORD for each in declared):
                self.takes_any_keyword = behind_kwargs
                return
            if function is not LoopTrainer.__init__:
                behind_kwargs = True

    def kinds(self, name: str) -> list[Any]:
        """The members of the parameter's annotation, or else its default's type. Empty if that is not known."""
        parameter = self.parameters[name]
        hint = parameter.annotation
        if isinstance(hint, str):
            try:
                # typing.get_type_hints would fail for all parameters if one can't be evaluated.
                hint = eval(hint, dict(vars(self._modules[name])))
            except Exception:
                return []
        if hint is Parameter.empty:
            return _LIKE_DEFAULT.get(type(parameter.default), [])
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        return list(typing.get_args(hint)) if is_union else [hint]

    def check(self, node: Mapping[Any, Any], key: str, given: Collection[str] = (), partial: bool = False) -> None:
        """Raise `UsageError` for an unknown key, a wrong type or a missing key. The launcher fills in `given`."""
        named = {str(name): value for name, value in node.items() if name not in SPECIAL}
        positional = list(self.parameters)[: len(node.get("_args_") or ())]
        missing = [name for name in self._required if name not in (*named, *given, *positional)]
        for name, value in named.items():
            if name in self.inherited:
                continue
            if name in self.parameters:
                self._check_value(name, value, f"{key}.{name}")
            elif not self.takes_any_keyword or nearest(name, missing) or get_close_matches(name, SPECIAL, cutoff=0.8):
                hint = nearest(name, [*self.parameters, *SPECIAL]) or f" It takes {', '.join(self.parameters):.400}."
                raise UsageError(f"{key}.{name} is not a key of {node.get('_target_', key)}.{hint}")
        if missing and not (partial or node.get("_partial_")):
            raise UsageError(
                f"{key} lacks {', '.join(missing)}, which {node.get('_target_', key)} needs. Add that or, to pass on "
                "the function itself, `_partial_: true`."
            )

    def _check_value(self, name: str, value: Any, key: str) -> None:
        if reference(value) or (isinstance(value, dict) and "_target_" in value):
            return
        default, kinds = self.parameters[name].default, self.kinds(name)
        plain = [each for each in map(_plain, kinds) if each is not None]
        if not plain or Any in plain or value == default or any(_fits(value, kind) for kind in plain):
            return
        if value is None and (type(None) in kinds or self.parameters[name].annotation is Parameter.empty):
            return
        wanted = " or ".join(dict.fromkeys(_WORDS[kind] for kind in plain))
        hint = ""
        if isinstance(value, str) and (value[-1:].isdigit() or value.lower() in ("true", "false")):
            hint = " Write it without quotes, with a point for decimals; from the environment, use oc.decode."
        elif str in plain and value is not None and not isinstance(value, (dict, list)):
            hint = " Put it in quotes, or YAML reads it as a number or a boolean."
        raise UsageError(f"{key} must be {wanted}, not {value!r:.80}.{hint}")


@contextmanager
def mistakes_refused(target: Any, node: Any, key: str) -> Iterator[None]:
    """While the part `key` is built: name the key behind a missing file, or behind a keyword that nothing takes."""
    try:
        yield
    except Exception as raised:
        error = raised.__cause__ or raised if isinstance(raised, InstantiationException) else raised
        message = _wrong_keyword(target, node, key, error) or _wrong_file(node, key, error)
        if message is None and isinstance(error, UsageError):
            message = f"{key}: {error}" if key else str(error)
        if message is None:
            raise
        raise UsageError(message) from error


def _wrong_keyword(target: Any, node: Any, key: str, error: BaseException) -> str | None:
    """A target may pass a key on through `**kwargs`, so only what gets it in the end can refuse it."""
    found = _NOT_TAKEN.search(str(error)) if isinstance(error, (TypeError, ValueError)) else None
    paths = {
        path[: match.end()]
        for path, _ in leaves(node, key)
        if found and (match := re.search(rf"(^|\.){found[1]}(?=\.|$)", path))
    }
    known = [*(Signature(target).parameters if target else ()), *_USUAL_KEYWORDS]
    if not found or not paths or (found[1] in known and found[1] not in _USUAL_KEYWORDS):
        return None
    name = node.get("_target_") or target.__name__ if target else "its target"
    return f"{min(paths, key=len)} is not a key of {name}.{nearest(found[1], set(known) - {found[1]})}"


def _wrong_file(node: Any, key: str, error: BaseException) -> str | None:
    said = str(error).strip()
    is_missing = isinstance(error, (OSError, ValueError)) and (
        isinstance(error, FileNotFoundError) or _NOT_THERE.search(said)
    )
    if not (is_missing and key):
        return None
    texts = [
        (path, value) for path, value in leaves(node, key) if isinstance(value, str) and not path.endswith("_target_")
    ]
    named = [
        (path, value)
        for path, value in texts
        if os.path.basename(value.rstrip("/")) in said and not os.path.exists(value)
    ]
    path, value = max(named, key=lambda each: len(each[1]), default=(key, ""))
    beside = (each.name for each in Path(value).parent.glob("*")) if value else ()
    return f"{path}: {value or 'a file'} can't be found.{nearest(Path(value).name, beside)} ({said:.300})"


def _plain(kind: Any) -> Any:
    """What a YAML value must be to pass for this type: one of `_WORDS`, `Any`, or `None` if it takes an object."""
    origin = typing.get_origin(kind) or kind
    if origin in _WORDS:
        return origin
    if origin is typing.Literal or not inspect.isclass(origin) or origin in (Any, object):
        return Any
    if issubclass(origin, (str, os.PathLike)):
        return str
    if issubclass(origin, (enum.Enum, torch.dtype, torch.device)):  # Libraries also take these by name.
        return Any
    if issubclass(origin, collections.abc.Mapping):
        return dict
    return list if origin in (tuple, set, collections.abc.Sequence, collections.abc.Iterable) else None


def _fits(value: Any, kind: type) -> bool:
    return type(value) is kind or (kind is float and type(value) is int)
