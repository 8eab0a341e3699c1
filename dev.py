"""Run one of the project's nox sessions on a machine that has only Python.

python dev.py quickstart [--data FILE.jsonl]
python dev.py tests
python dev.py gpu [PART ...]
python dev.py --list
"""

import importlib.util
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".nox" / "bootstrap"
GPU_NEEDS = ("torch", "transformers", "accelerate", "peft", "pytest")
BIN = TOOLS / ("Scripts" if os.name == "nt" else "bin")


def main():
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"looptrainer needs Python 3.10 or newer; this is {sys.version.split()[0]}.")
    if sys.argv[1:2] == ["gpu"] and all(map(importlib.util.find_spec, GPU_NEEDS)):
        # A machine with a GPU often has no network, and its own torch is the one that fits its driver.
        return subprocess.call([sys.executable, ROOT / "tools" / "gpu.py", *sys.argv[2:]])
    if not (TOOLS / "ready").exists():
        print("Installing nox and uv into .nox/bootstrap", flush=True)
        venv.create(TOOLS, clear=True, with_pip=True)
        if subprocess.call([BIN / "python", "-m", "pip", "install", "--quiet", "nox>=2025.5.1", "uv>=0.9.8"]):
            sys.exit("pip could not install nox and uv; its message is above.")
        (TOOLS / "ready").touch()
    first, *rest = sys.argv[1:] or ["--list"]
    arguments = [first, *rest] if first.startswith("-") else ["--session", first, "--", *rest]
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}"}
    return subprocess.call([BIN / "python", "-m", "nox", "--noxfile", ROOT / "noxfile.py", *arguments], env=environment)


if __name__ == "__main__":
    sys.exit(main())
