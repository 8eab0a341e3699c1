import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tools.cells import ROOT

SCRIPT = ROOT / "examples" / "quickstart.py"
INSTRUCTIONS = ROOT.parent / "shared" / "data" / "instructions.jsonl"
ROW = {"instruction": "Greet", "input": "Zoë\u2028", "output": "Hello"}


@pytest.fixture(scope="module")
def quickstart():
    return runpy.run_path(str(SCRIPT))


def test_the_default_text(quickstart):
    pairs = dict(quickstart["standard_library_pairs"]())
    assert len(pairs) > 300
    assert "string" in pairs["Function: shlex.quote(s)\nDocstring:"]


def test_a_file_as_windows_saves_it(quickstart):
    lines = [
        json.dumps(ROW, ensure_ascii=False),
        "",
        json.dumps({"Instruction": "Wave", "input": None, "output": "o/"}),
    ]
    Path("rows.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert quickstart["instruction_pairs"](Path("rows.jsonl")) == [
        ("Instruction: Greet\nInput: Zoë\u2028\nAnswer:", " Hello"),
        ("Instruction: Wave\nAnswer:", " o/"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Can't read rows.jsonl"),
        (json.dumps(ROW).encode("utf-16"), "Save it as UTF-8"),
        (json.dumps(ROW).encode() + b"\n{oops", "line 2 is not JSON"),
        (json.dumps([ROW]).encode(), "line 1 is not a JSON object"),
        (b'{"instruction": "a", "output": 7}', "line 1 has no text under 'output'"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(quickstart, content, message):
    if content is not None:
        Path("rows.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        quickstart["instruction_pairs"](Path("rows.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize("data", [None, INSTRUCTIONS], ids=["default", "instructions"])
def test_it_learns_what_the_same_script_learns_on_stock(data, monkeypatch):
    if data and not data.exists():
        pytest.skip("Self-Instruct's seed tasks are not beside this checkout")
    monkeypatch.delenv("OMP_NUM_THREADS")
    source = SCRIPT.read_text()
    swapped = source.replace("from looptrainer import LoopTrainer", "from transformers import Trainer")
    for name, text in {"ours": source, "stock": swapped.replace("LoopTrainer", "Trainer")}.items():
        Path(f"{name}.py").write_text(text)
        command = [sys.executable, f"{name}.py", "--output", name, *(["--data", data] if data else [])]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", printed).groups())
        print(name, before, after)
        assert after < before
    ours, stock = (load_file(f"{name}/adapter_model.safetensors") for name in ("ours", "stock"))
    assert ours.keys() == stock.keys()
    assert all(torch.equal(ours[key], stock[key]) for key in ours)
