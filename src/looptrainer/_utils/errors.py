"""Errors that the user's input has caused."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from importlib.util import find_spec

_EXTRAS = {
    "finetune": ("trl", "peft", "datasets", "PIL", "matplotlib", "rich", "jinja2", "tblib", "chardet", "openpyxl"),
    "launch": ("hydra", "omegaconf", "chardet"),
}
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class UsageError(ValueError):
    """Bad input. Its message names the cause and the fix, so the command shows no traceback."""


class MissingPackage(ModuleNotFoundError):
    """An optional dependency is not installed. The command shows no traceback for this either."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence to append to a message, or an empty string if no name is close."""
    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, list(known), n=1))


def require(purpose: str, install: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise MissingPackage(f"{purpose} needs {', '.join(missing)}. Install {install}.", name=missing[0])


def require_extra(name: str) -> None:
    require(f"looptrainer.{name}", f'looptrainer with its extra: pip install ".[{name}]" in a clone', *_EXTRAS[name])


def printable(text: str) -> str:
    """Escape control characters, so that nothing in the user's files can steer the terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def exit_status(program: str, work: Callable[[], int]) -> int:
    """Run a command's `work`, and turn the errors that need no traceback into an exit status."""
    try:
        return work()
    except (UsageError, MissingPackage) as error:
        print(printable(f"{program}: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has gone, as after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
