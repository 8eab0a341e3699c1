"""Build test environments. Each torch is installed once, and shared by its cells through a .pth file."""

import os
import shutil
import subprocess
from pathlib import Path

from tools.cells import ROOT

HOME = ROOT / ".nox"
LOCKS = ROOT / "tests" / "compat_matrix" / "locks"
TEST_GROUP = ["--group", f"{ROOT / 'pyproject.toml'}:test"]
# conda-forge's CPU builds are much smaller than PyPI's Linux wheels, which bring CUDA along.
_ON_CONDA_FORGE = {"2.0.0", "2.1.2", "2.5.1", "2.8.0", "2.10.0"}


def process_environment():
    """uv goes where pip would, and bytecode is cached: without it every process recompiles torch."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    for ours, pips in (("UV_FIND_LINKS", "PIP_FIND_LINKS"), ("UV_DEFAULT_INDEX", "PIP_INDEX_URL")):
        if pips in environment:
            environment.setdefault(ours, ",".join(environment[pips].split()))
    return environment


def run(*command, **options):
    return subprocess.run([str(part) for part in command], env=process_environment(), check=True, text=True, **options)


def python_of(folder):
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _site_packages(python):
    script = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(run(python, "-c", script, capture_output=True).stdout.strip())


def torch_base(cell):
    """The interpreter that has this cell's torch. Set LOOPTRAINER_TORCH=pypi to do without micromamba."""
    python, torch = cell["python"], cell["torch"]
    conda = torch in _ON_CONDA_FORGE and shutil.which("micromamba") and os.environ.get("LOOPTRAINER_TORCH") != "pypi"
    folder = HOME / "torch" / f"{torch}-py{python}-{'conda' if conda else 'pypi'}"
    if not (folder / "ready").exists():
        print(f"Installing torch {torch} for Python {python}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        numpy = "numpy<2" if cell["numpy"].startswith("1.") else "numpy"
        if conda:
            packages = [f"python={python}", f"pytorch={torch}=cpu_generic*", numpy]
            run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, "--channel", "conda-forge", *packages)
        else:
            run("uv", "venv", "--quiet", "--no-project", "--python", python, folder)
            run("uv", "pip", "install", "--quiet", "--python", python_of(folder), f"torch=={torch}", numpy)
        (folder / "ready").touch()
    return python_of(folder)


def without_torch():
    """Options that keep a resolver from bringing in a second torch."""
    HOME.mkdir(exist_ok=True)
    (HOME / "excludes.txt").write_text("torch\n")
    return ["--excludes", HOME / "excludes.txt"]


def build(name, cell, requirements):
    """A fresh environment with the cell's torch, the given requirements and this checkout."""
    base, folder = torch_base(cell), HOME / "cells" / name
    run("uv", "venv", "--quiet", "--clear", "--no-project", "--python", base, folder)
    python = python_of(folder)
    run("uv", "pip", "install", "--quiet", "--python", python, *without_torch(), *requirements)
    run("uv", "pip", "install", "--quiet", "--python", python, "--no-deps", "--editable", ROOT)
    (_site_packages(python) / "shared_torch.pth").write_text(f"{_site_packages(base)}\n")
    return python


def lock(name, cell, requirements):
    LOCKS.mkdir(exist_ok=True)
    options = ["--quiet", "--universal", "--no-header", "--no-annotate", "--python-version", cell["python"]]
    output = ["--output-file", LOCKS / f"{name}.txt"]
    run("uv", "pip", "compile", *options, *without_torch(), *TEST_GROUP, *output, "-", input="\n".join(requirements))
