"""Each recipe runs as a script, is short, and stands in the docs as it is."""

import ast
import re
import runpy
import subprocess
import sys

import pytest

from tests.harness.case import isolated
from tests.harness.oracle import RATE, flat, sgd_case
from tools.cells import ROOT

RECIPES = sorted(
    path for path in (ROOT / "examples").glob("*.py") if path.stem not in ("quickstart", "grpo", "dpo", "toy")
)


def trainer_class(path):
    classes = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
    (node,) = [node for node in classes if "LoopTrainer" in map(ast.unparse, node.bases)]
    return "\n".join(path.read_text().splitlines()[node.lineno - 1 : node.end_lineno])


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_runs_and_learns(path, capsys):
    with isolated():
        runpy.run_path(str(path), run_name="__main__")
    losses = [float(value) for value in re.findall(r"'eval_loss': '?([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < losses[-3]


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_is_short_public_and_in_the_docs(path):
    source = trainer_class(path)
    assert len(source.splitlines()) <= 20
    assert not re.search(r"\._[a-z]", path.read_text())
    assert source in (ROOT / "docs" / "recipes.md").read_text()


def test_the_readme_s_override():
    swap, override = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), flags=re.S)[:2]
    names = {}
    exec(swap.splitlines()[0] + "\n" + override, names)
    case = sgd_case("plain", max_steps=1)
    moved = flat(case.train(names["SignDescent"]).model) - flat(case.model())
    assert moved.abs().tolist() == pytest.approx([RATE] * len(moved), rel=1e-4)


def test_the_session_s_page(capsys):
    snippet, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "session.md").read_text(), flags=re.S)
    with isolated():
        exec(snippet, {})
    before, after = map(float, re.search(r"^([\d.]+) ([\d.]+)$", capsys.readouterr().out, flags=re.M).groups())
    assert after < before - 1


@pytest.mark.slow
def test_reinforcement_raises_the_reward():
    printed = subprocess.run([sys.executable, ROOT / "examples" / "grpo.py"], capture_output=True, text=True)
    rewards = [float(value) for value in re.findall(r"reward ([\d.]+)", printed.stdout)]
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.1, printed.stderr


@pytest.mark.slow
def test_preferences_raise_the_margin():
    printed = subprocess.run([sys.executable, ROOT / "examples" / "dpo.py"], capture_output=True, text=True)
    margins = [float(value) for value in re.findall(r"margin (\S+)", printed.stdout)]
    assert margins[-1] > margins[0] + 0.5, printed.stderr
