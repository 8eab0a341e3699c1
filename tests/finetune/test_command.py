"""`looptrainer finetune` in processes of its own."""

import dataclasses
import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from looptrainer import cli
from looptrainer.finetune import FinetuneConfig
from tests.harness.jobs import command, jsonl, same_weights, sums
from tests.harness.launchers import LAUNCHERS, launch

DOCS = Path(__file__).parents[2] / "docs"
OPTIONS = [
    "--batch-size",
    "2",
    "--gradient-accumulation-steps",
    "1",
    "--lora-dropout",
    "0.1",
    "--scheduler",
    "constant",
]


def test_ctrl_c_saves_and_the_same_command_resumes(model):
    arguments = [model, jsonl(sums(40)), *OPTIONS, "--no-keep-best", "--output-dir"]
    screen, terminal = pty.openpty()
    child = subprocess.Popen(
        [sys.executable, "-m", "looptrainer", "finetune", *arguments, "out", "--max-steps", "100000"],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100"},
    )
    os.close(terminal)
    shown = b""
    try:
        while not re.search(rb"\d+/100000  loss [\d.]+  eval [\d.]+  [\d,]+ tok/s  ETA [\d:]+", shown):
            shown += os.read(screen, 4096)
        child.send_signal(signal.SIGINT)
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
        assert child.wait(60) == 130
    finally:
        child.kill()
        os.close(screen)
    assert b"Run the same command to go on" in shown
    step = int(re.search(rb"Stopped at step (\d+)", shown)[1])
    status, out, errors = command(*arguments, "out", "--max-steps", step + 3, "--json")
    assert (status, json.loads(out)["state"], f"Resuming from step {step}" in errors) == (0, "completed", True)
    assert command(*arguments, "whole", "--max-steps", step + 3)[0] == 0
    assert same_weights("out", "whole")


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_under_a_launcher(model, launcher):
    result = launch(launcher, "-m", "looptrainer", "finetune", model, jsonl(sums(41)), *OPTIONS, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["step"] == 9  # There are 36 rows, four at a time.
    assert result.stderr.count("Trained for 9 steps") == 1
    assert Path("runs", f"{Path(model).name}-rows", "adapter_config.json").exists()


def test_every_field_but_the_tokens_is_an_option_and_is_in_the_docs(capsys):
    with pytest.raises(SystemExit):
        cli.main(["finetune", "--help"])
    shown, docs = capsys.readouterr().out, "".join(map(Path.read_text, DOCS.glob("finetune*")))
    names = [item.name for item in dataclasses.fields(FinetuneConfig)]
    assert [n for n in names if f"--{n.replace('_', '-')} " not in shown.replace(",", " ").replace("\n", " ")] == [
        "model",
        "data",
        "hub_token",
        "wandb_token",
    ]
    assert [name for name in names if f"`{name}`" not in docs] == []


def test_a_wrong_option_is_refused_in_one_line(model):
    assert command(model, "a.csv", "--epochs", "0") == (
        2,
        "",
        "looptrainer finetune: epochs must be a number above 0, not 0.0.\n",
    )


def test_without_the_extra(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'needs matplotlib. Install looptrainer with its extra: pip install ".[finetune]"' in command(model, "a")[2]
