"""The matrix's cells and the sweep's results, which ship in the package for `looptrainer doctor`."""

import json
from pathlib import Path

from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "src" / "looptrainer" / "_compat"
RESULTS = DATA / "results.json"
CELLS = json.loads((DATA / "cells.json").read_text())
NEWEST = max((cell["transformers"] for cell in CELLS.values()), key=Version)

_LAST_4X_MINOR = 57
# Patch releases that behave unlike the last one of their minor, or mark where that behaviour begins.
_PATCHES = ["4.46.2", "4.48.1", "5.5.3", "5.27.0"]


def sweep_releases():
    """The last patch of every minor release, as `4.40.*`, and the patches that differ."""
    first, last = Version(min((cell["transformers"] for cell in CELLS.values()), key=Version)), Version(NEWEST)
    minors = [f"4.{minor}.*" for minor in range(first.minor, _LAST_4X_MINOR + 1)]
    return [*minors, *(f"5.{minor}.*" for minor in range(last.minor + 1)), *_PATCHES]


def nearest_cell(release):
    """The cell whose torch, accelerate and peft should suit `release`: the last one that is not newer."""
    wanted = Version(release.replace("*", "999"))
    plain = [cell for name, cell in CELLS.items() if name == cell["transformers"]]
    older = [cell for cell in plain if Version(cell["transformers"]) <= wanted]
    return older[-1] if older else plain[0]


def pins(cell, packages):
    return [*(f"{package}=={cell[package]}" for package in packages), *cell.get("also", [])]


def read_table(path):
    return json.loads(path.read_text())


def update_table(path, name, entry):
    """Store one entry in a JSON file that has an entry per line, in order of release."""
    table = {**read_table(path), name: entry}
    names = sorted(table, key=lambda name: (Version(name.split("-")[0]), name))
    path.write_text("{\n" + ",\n".join(f"  {json.dumps(name)}: {json.dumps(table[name])}" for name in names) + "\n}\n")
