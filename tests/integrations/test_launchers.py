"""A job that a real launcher starts, loses a process of, and starts again."""

from pathlib import Path

import pytest

from tests.harness.launchers import LAUNCHERS, launch
from tests.harness.runs import steps_saved

JOB = Path(__file__).with_name("job.py")


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_kill_and_resume(launcher):
    first = launch(launcher, JOB, KILL_AT="4")
    assert (first.returncode != 0, steps_saved()) == (True, [4]), first.stderr
    second = launch(launcher, JOB)
    assert (second.returncode, steps_saved()) == (0, [6]), second.stderr
