"""Importing on releases outside the tested range."""

import os
import subprocess
import sys

import pytest

from looptrainer._compat import releases


def import_with(version, tmp_path):
    metadata = tmp_path / f"transformers-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: transformers\nVersion: {version}\n")
    script = "import looptrainer, importlib; importlib.reload(looptrainer)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-W", "always", "-c", script]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_too_old_fails_with_the_range(tmp_path):
    result = import_with("4.32.1", tmp_path)
    assert result.returncode
    assert f"supports transformers 4.33 to {releases.newest_tested()}, but 4.32.1 is installed" in result.stderr


def test_too_new_warns_once_and_imports(tmp_path):
    result = import_with("99.0.0.dev0", tmp_path)
    assert (result.returncode, result.stderr.count("is newer than")) == (0, 1)


@pytest.mark.parametrize("version", ["4.33.0", "4.33.0.dev0", "5.0.0rc1", releases.newest_tested()])
def test_the_range_imports_in_silence(version, tmp_path):
    result = import_with(version, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        (("4.33.3", "0.22.0", "2.0.0.post4"), "combination"),
        (("4.33.3", "0.22.0", "2.1.0"), "release"),
        (("4.33.1", "0.22.0", "2.0.0"), "no"),
    ],
)
def test_coverage(monkeypatch, versions, expected):
    monkeypatch.setattr(
        releases, "installed", dict(zip(["transformers", "accelerate", "torch"], versions, strict=True)).get
    )
    assert releases.coverage() == expected
