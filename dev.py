"""Run one of the project's nox sessions on a machine that has only Python.

python dev.py quickstart [--data FILE.jsonl]
python dev.py tests
python dev.py --list
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".nox" / "bootstrap"
BIN = TOOLS / ("Scripts" if os.name == "nt" else "bin")


def main():
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"looptrainer needs Python 3.10 or newer; this is {sys.version.split()[0]}.")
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
