"""Errors that the user's input has caused."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class Refusal(ValueError):
    """Its message names the cause and the fix, so the command shows no traceback."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence to append, or nothing."""
    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, list(known), n=1))


def require(purpose: str, install: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ModuleNotFoundError(f"{purpose} needs {', '.join(missing)}. Install {install}.", name=missing[0])


def require_extra() -> None:
    modules = "trl", "peft", "datasets", "PIL", "matplotlib", "rich", "jinja2", "tblib"
    require("Fine-tuning", 'looptrainer with its extra: pip install ".[finetune]" in a clone', *modules)
