"""Real models learn from real data, and what is written generates in plain transformers."""

import csv
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.harness.jobs import command, drawn, jsonl
from tests.test_docs import run_command, snippets
from tools.cells import ROOT

pytestmark = pytest.mark.slow
DATA = Path(__file__).parents[3] / "shared" / "data"
LANGUAGE, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
SHORT = "--gradient-accumulation-steps", 1, "--learning-rate", 1e-3


@pytest.fixture(autouse=True)
def _all_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(torch.multiprocessing.cpu_count())
    yield
    torch.set_num_threads(before)


def shared(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not in {DATA}; docs/benchmarks.md says where it is from")
    return DATA / name


def assert_learns(*arguments):
    status, _, errors = command(*arguments, "--output-dir", "out")
    assert status == 0, errors
    with open("out/metrics.csv") as file:
        first, *_, last = (float(row["eval_loss"]) for row in csv.DictReader(file) if row["eval_loss"])
    print(f"\n{' '.join(map(str, arguments))}: held-out loss {first:.3f} to {last:.3f}\n{errors}")
    assert last < first


def answer(model, processor, content):
    turns = [{"role": "user", "content": content}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(turns, **options)
    tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    print(repr(text := processor.decode(tokens, skip_special_tokens=True)))
    return text


@pytest.mark.parametrize(("name", "options"), [("instructions.jsonl", ()), ("gsm8k.jsonl", ("--max-steps", 8))])
def test_lora(name, options):
    assert_learns(LANGUAGE, shared(name), *options)
    model, words = (
        peft.AutoPeftModelForCausalLM.from_pretrained("out"),
        transformers.AutoTokenizer.from_pretrained("out"),
    )
    assert "Paris" in answer(model, words, "What is the capital of France?")


def test_4_bits():
    assert_learns(LANGUAGE, shared("instructions.jsonl"), "--load-in-4bit", "--merge", "--max-steps", 8, *SHORT)
    model, words = (
        transformers.AutoModelForCausalLM.from_pretrained("out"),
        transformers.AutoTokenizer.from_pretrained("out"),
    )
    assert "Paris" in answer(model, words, "What is the capital of France?")


def test_pictures():
    rows = drawn(40, size=256)
    options = (
        "--no-tune-vision",
        "--processor-options",
        "do_image_splitting=false",
        "--batch-size",
        2,
        "--max-steps",
        10,
    )
    assert_learns(VISION, jsonl(rows), "--merge", *options, *SHORT)
    model = transformers.AutoModelForImageTextToText.from_pretrained("out")
    asked = [{"type": "image", "path": rows[0]["image"]}, {"type": "text", "text": rows[0]["question"]}]
    assert "shape=" in answer(model, transformers.AutoProcessor.from_pretrained("out"), asked)


def test_the_guide(capsys):
    for language, code in snippets(ROOT / "docs/finetune-guide.md"):
        exec(code, {}) if language == "python" else list(map(run_command, code.splitlines()))
    assert "\nshipping\n" in capsys.readouterr().out
    result = json.loads(command("router", "--json", name="evaluate")[1])
    assert result["base"]["exact_match"] == 0
    assert result["tuned"]["exact_match"] > 0.8
