"""The processes that tokenize rows."""

import os
import signal
import sys

import pytest

from looptrainer.finetune._data import workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has workers")


@pytest.fixture(autouse=True)
def _two_workers(monkeypatch):
    monkeypatch.setattr(workers, "_cores", lambda: 2)
    monkeypatch.setattr(workers, "_SECONDS_ALONE", -1)


def signalled_at_five(number):
    def work(task):
        if task == 5:
            os.kill(os.getpid(), number)
        return task

    return list(workers.in_parallel(work, range(20)))


def test_a_killed_worker_ends_the_others():
    with pytest.raises(ValueError, match="was killed"):
        signalled_at_five(signal.SIGKILL)


def test_a_signal_to_stop_is_left_to_the_job():
    assert signalled_at_five(signal.SIGTERM) == list(range(20))
