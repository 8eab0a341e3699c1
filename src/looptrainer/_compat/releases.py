"""Which releases are installed, supported and tested. Imports neither torch nor transformers."""

import json
import sys
import warnings
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.version import Version

OLDEST = "4.33"
_CORE = ("transformers", "accelerate", "torch")


def installed(package: str) -> str | None:
    """The version of a package; that of the loaded module wins, as a checkout may have no metadata."""
    if loaded := getattr(sys.modules.get(package), "__version__", None):
        return str(loaded)
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def number(version: str) -> tuple[int, ...]:
    """Major, minor and patch, so that 5.3.0.dev0 and 2.0.0.post4+cpu compare as their releases."""
    return (*Version(version).release, 0, 0)[:3]


@cache
def _load(name: str) -> Any:
    return json.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def newest_tested() -> str:
    return str(max((cell["transformers"] for cell in _load("cells.json").values()), key=number))


def check_installed_release() -> None:
    """Refuse a transformers below the range; warn, once, about one above it."""
    if version := installed("transformers"):
        _check(version)


@cache
def _check(version: str) -> None:
    newest = newest_tested()
    if number(version) < number(OLDEST):
        raise ImportError(
            f"looptrainer supports transformers {OLDEST} to {newest}, but {version} is installed. "
            f"Upgrade with: pip install 'transformers>={OLDEST}'"
        )
    if number(version) > number(newest):
        warnings.warn(
            f"transformers {version} is newer than {newest}, the newest that looptrainer was tested with. "
            "Run `looptrainer doctor` to check it against Trainer.",
            stacklevel=4,
        )


def coverage() -> str:
    """How far the installed combination was tested: "combination", "release" (transformers alone) or "no"."""
    here = {package: number(installed(package) or "0") for package in _CORE}
    tested = [entry for entry in _load("results.json").values() if not entry["failed"]]
    same_release = [entry for entry in tested if number(entry["transformers"]) == here["transformers"]]
    if any(all(number(entry[package]) == here[package] for package in _CORE) for entry in same_release):
        return "combination"
    return "release" if same_release else "no"
