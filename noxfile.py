"""The project's tasks. `python dev.py --list` shows them."""

import argparse
import sys
import tempfile
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

from tools import cells, environments, support_table
from tools import drift as upstream
from tools import matrix as runner

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "tests"]

UV_SETTINGS = {key: value for key, value in environments.process_environment().items() if key.startswith("UV_")}
COMPANIONS = ["accelerate", "peft", "numpy"]
EVERYTHING = ".[finetune,launch]"
NEWEST = cells.CELLS[cells.NEWEST]
TRL = f"trl<={NEWEST['trl']}"
TESTED = [f"torch=={NEWEST['torch']}", *(f"{name}<={NEWEST[name]}" for name in ("transformers", "accelerate", "peft"))]


def install(session, *more, project="."):
    """The project with the newest tested releases that this Python can have."""
    session.install("--editable", project, *TESTED, *more, env=UV_SETTINGS)


def run(session, *command):
    session.run(*command, env={"PYTHONDONTWRITEBYTECODE": None})


@nox.session
def quickstart(session):
    """Fine-tune SmolLM2-135M with LoRA."""
    install(session)
    script = Path("examples/quickstart.py").resolve()
    session.chdir(session.invoked_from)
    run(session, "python", str(script), *session.posargs)


def run_tests(session, group, *arguments, project="."):
    install(session, TRL, *environments.TEST_GROUP, "--group", group, project=project)
    run(session, "python", "-m", "pytest", "-q", "--disable-warnings", *arguments, *session.posargs)


@nox.session
def tests(session):
    """Run the test suite on the newest tested release; add --slow for real models and the long tests."""
    run_tests(session, "companions", "-n", "auto", "--maxprocesses=4", project=EVERYTHING)


@nox.session
def finetune(session):
    """Fine-tune SmolLM2 and SmolVLM for real, which takes ten minutes on two cores."""
    run_tests(session, "companions", "tests/finetune/test_real.py", "--slow", "-s", project=".[finetune]")


@nox.session
def finetune_oldest(session):
    """Run the tests of fine-tuning jobs on the oldest releases that they support."""
    oldest = cells.pins(cells.CELLS["4.57.6"], ["transformers", "accelerate", "peft", "trl", "datasets"])
    install(session, *oldest, *environments.TEST_GROUP, "--group", "companions", project=".[finetune]")
    run(session, "python", "-m", "pytest", "-q", "--disable-warnings", "-n", "2", "tests/finetune", *session.posargs)


@nox.session(venv_backend="none")
def launch_oldest(session):
    """Run the launcher's tests in the oldest cell."""
    name, cell = next(iter(cells.CELLS.items()))
    python = environments.build(
        f"launch-{name}", cell, ["-r", environments.LOCKS / f"{name}.txt", "hydra-core==1.3.2", "chardet"]
    )
    environments.run(python, "-m", "pytest", "-q", "--disable-warnings", "-n", "2", "tests/launch", *session.posargs)


@nox.session
def docs(session):
    """Build the docs into site/, in strict mode."""
    session.install("--group", "docs", env=UV_SETTINGS)
    session.run("mkdocs", "build", "--strict")


@nox.session(venv_backend="none")
def installs(session):
    """Install the wheel, and the last commit by a git URL, into empty environments; run the docs' snippets in each."""
    with tempfile.TemporaryDirectory() as folder:
        environments.run("uv", "build", "--quiet", "--wheel", "--out-dir", folder, cells.ROOT)
        for index, source in enumerate([next(Path(folder).glob("*.whl")).as_uri(), f"git+{cells.ROOT.as_uri()}"]):
            python = environments.python_of(home := Path(folder, str(index)))
            environments.run("uv", "venv", "--quiet", "--no-project", "--python", sys.executable, home)
            add = ["uv", "pip", "install", "--quiet", "--python", python]
            environments.run(*add, f"looptrainer @ {source}", *TESTED[:3])
            environments.run(python.with_name("looptrainer"), "doctor", cwd=folder)
            environments.run(*add, f"looptrainer[finetune,launch] @ {source}", *TESTED, TRL, "pytest")
            environments.run(python, "-m", "pytest", "-q", "--disable-warnings", "tests/test_docs.py")


@nox.session
def integrations(session):
    """Run other libraries' trainers, PEFT, FSDP and DeepSpeed on the loop. DeepSpeed needs Linux and g++."""
    run_tests(session, "integrations", "-n", "2", "tests/integrations")


@nox.session
def gpu(session):
    """Run the GPU tests and benchmarks, and write a report. See `python dev.py gpu --help`."""
    install(session, TRL, *environments.TEST_GROUP, project=".[finetune]")
    run(session, "python", "tools/gpu.py", *session.posargs)


@nox.session
def simulated(session):
    """Run the device tests on a simulated device, which needs this very torch."""
    session.env["LOOPTRAINER_TEST_DEVICE"] = "sim"
    session.install("--editable", ".", "torch==2.13.0", *TESTED[1:], *environments.TEST_GROUP, env=UV_SETTINGS)
    tests = "tests/gpu", "tests/simulated"
    run(session, "python", "-m", "pytest", "-q", "--disable-warnings", "-n", "2", *tests, *session.posargs)


@nox.session
def bench(session):
    """Run the speed benchmarks, or the one named after --: a file in benchmarks/, without its suffix."""
    known = sorted(path.stem for path in Path("benchmarks").glob("[!_]*.py"))
    names, arguments = session.posargs[:1] or ["overhead", "unpadding"], session.posargs[1:]
    if names[0] not in known:
        session.error(f"Name one of {', '.join(known)}, and give its options after the name.")
    install(session, TRL, project=".[finetune]")
    for name in names:
        run(session, "python", f"benchmarks/{name}.py", *arguments)


@nox.session
def lint(session):
    """Check all code with ruff, and the direction of imports with import-linter."""
    session.install("ruff==0.17.8", "import-linter==2.18", env=UV_SETTINGS)
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "src"})
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session):
    """Check the source with strict mypy."""
    install(session, "mypy==2.5.0", "types-PyYAML", TRL, project=EVERYTHING)
    session.run("mypy")


def check(session, name, python, pytest_arguments=()):
    result = runner.run_tests(python, pytest_arguments)
    session.log(f"{name}: {runner.summary(result)}")
    return result


def require(session, result):
    if not runner.acceptable(result):
        session.error(f"failed, or skipped over {runner.MOST_SKIPPED:.0%} of the tests: {runner.summary(result)}")


def cell_environment(name):
    return environments.build(name, cells.CELLS[name], ["--no-deps", "-r", environments.LOCKS / f"{name}.txt"])


def release_environment(release):
    cell = cells.nearest_cell(release)
    requirements = [f"transformers=={release}", *(f"{name}=={cell[name]}" for name in COMPANIONS)]
    return environments.build(f"release-{release.rstrip('.*')}", cell, [*requirements, *environments.TEST_GROUP])


@nox.session(venv_backend="none")
@nox.parametrize(
    "name", [nox.param(name, id=name, tags=["ci"] if cell.get("ci") else []) for name, cell in cells.CELLS.items()]
)
def matrix(session, name):
    """Run tests/compat_matrix in one locked environment."""
    require(session, check(session, name, cell_environment(name), session.posargs))


@nox.session(venv_backend="none")
def release(session):
    """Run tests/compat_matrix on the transformers release named after --."""
    if not session.posargs:
        session.error("Name a release: nox -s release -- 4.49.0")
    version, *pytest_arguments = session.posargs
    require(session, check(session, version, release_environment(version), pytest_arguments))


@nox.session(reuse_venv=False)
def latest(session):
    """Run tests/compat_matrix on the newest release of everything, with no pins."""
    session.install("--editable", ".[peft,trl]", *environments.TEST_GROUP, env=UV_SETTINGS)
    run(session, "looptrainer", "doctor")
    require(session, check(session, "latest", Path(session.bin, "python"), session.posargs))


@nox.session(venv_backend="none")
def sweep(session):
    """Run every cell and every minor release (or those named after --), and record the results."""
    failed = []
    for name in session.posargs or [*cells.CELLS, *cells.sweep_releases()]:
        key = name
        if name not in cells.CELLS:
            key = upstream.download(name)[0]
            if key in cells.CELLS:
                continue
        result = check(session, key, cell_environment(key) if key in cells.CELLS else release_environment(key))
        cells.update_table(cells.RESULTS, key, result)
        if runner.acceptable(result):
            version, source = upstream.download(result["transformers"])
            cells.update_table(upstream.HASHES, version, upstream.hashes(source))
        else:
            failed.append(key)
    support_table.write()
    if failed:
        session.error(f"failed: {', '.join(failed)}")


@nox.session(venv_backend="none")
def drift(session):
    """Say which of upstream's loop functions changed in a release (default: the newest), with the diff."""
    parser = argparse.ArgumentParser(prog="nox -s drift --")
    parser.add_argument("release", nargs="?")
    parser.add_argument("--since", help="the release to compare with (default: the nearest tested one)")
    options = parser.parse_args(session.posargs)
    version, source = upstream.download(options.release)
    tested, known = upstream.baseline(options.since or version)
    names = upstream.changed(known, source)
    if names:
        print(upstream.diff(names, upstream.download(tested)[1], source))
        session.error(f"Changed from {tested} to {version}: {', '.join(names)}")
    session.log(f"No watched function differs between {version} and the tested {tested}.")


@nox.session(venv_backend="none")
def lock(session):
    """Resolve each cell (or those named after --) into its lock file."""
    for name in session.posargs or cells.CELLS:
        cell = cells.CELLS[name]
        environments.lock(name, cell, cells.pins(cell, ["transformers", *COMPANIONS, "trl", "datasets"]))
