"""Each recipe runs as a script, is short, and stands in the docs as it is."""

import ast
import re
import runpy

import pytest

from tests.harness.case import isolated
from tests.harness.oracle import RATE, flat, sgd_case
from tools.cells import ROOT

RECIPES = sorted(path for path in (ROOT / "examples").glob("*.py") if path.stem not in ("quickstart", "toy"))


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
