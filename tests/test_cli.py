import subprocess
import sys

import pytest

from looptrainer import LoopTrainer, cli
from tests.harness.case import isolated


def test_help_does_not_load_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "looptrainer", "--help"], capture_output=True, text=True, check=True
    )
    assert "doctor" in result.stdout
    assert " torch" not in result.stderr


def doctor(capsys):
    with isolated():
        return cli.main(["doctor"]), capsys.readouterr().out


def test_doctor_in_words(capsys):
    status, text = doctor(capsys)
    assert status == 0
    assert "identical to Trainer" in text
    assert "eval_on_start" in text


def fail(self, run):
    raise AttributeError("gone upstream")


@pytest.mark.parametrize(
    ("phase", "finding"), [(lambda self, run: None, "differs from Trainer"), (fail, "AttributeError: gone upstream")]
)
def test_doctor_finds_a_broken_loop(monkeypatch, capsys, phase, finding):
    monkeypatch.setattr(LoopTrainer, "zero_gradients", phase)
    status, text = doctor(capsys)
    assert status == 1
    assert finding in text
    assert text.count("FAIL") == 4
