"""Every snippet of the docs runs, a page's in order. Tiny models stand in folders that have the real ones' names."""

import io
import json
import re
import shlex
import textwrap
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
import transformers
from trl import SFTConfig, SFTTrainer

import looptrainer
from looptrainer import LoopTrainer, cli
from tests.harness import jobs
from tests.harness.case import isolated
from tests.harness.oracle import flat
from tools.cells import ROOT

# The recipes are held against their scripts, which test_examples.py runs.
PAGES = [path for path in (*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))) if path.name != "recipes.md"]
SESSIONS = re.findall(r"^@nox.*?^def (\w+)\(session", (ROOT / "noxfile.py").read_text(), flags=re.M | re.S)
EXTRAS = re.findall(r"^(\w+) = \[", (ROOT / "pyproject.toml").read_text(), flags=re.M)
IN_A_PHASE = """
class Fragment(LoopTrainer):
    average = torch.nn.Linear(1, 1)

    def run_epoch(self, run):
        correct, tokens, count, rows = 3, 4, 1, data
{}
        super().run_epoch(run)
"""


def snippets(page):
    return re.findall(r"^```(python|sh|yaml)\n(.*?)^```", page.read_text(), flags=re.M | re.S)


@pytest.fixture
def _user_s_files():
    for name in ("MODEL", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        jobs.save_language_model(name, vocab_size=272)
    words, name = jobs.tokenizer(), "distilbert/distilbert-base-uncased"
    words.pad_token = words.eos_token
    words.save_pretrained(name)
    sizes = {"vocab_size": len(words), "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    transformers.DistilBertModel(transformers.DistilBertConfig(**sizes)).save_pretrained(name)
    Path("examples").symlink_to(ROOT / "examples")
    jobs.jsonl(rows := jobs.sums(20))
    jobs.jsonl([{"text": row["question"]} for row in rows], "texts.jsonl")
    jobs.jsonl([{"prompt": row["question"], "chosen": row["answer"], "rejected": "No"} for row in rows], "pairs.jsonl")
    Path("rows.csv").write_text("Frage,Antwort\n" + "".join(f"{row['question']},{row['answer']}\n" for row in rows))


def assumed():
    """What a fragment takes for granted."""
    rows = [{"input_ids": list(range(start, start + 6)), "labels": list(range(6))} for start in range(8)]
    names = {
        "model": transformers.AutoModelForCausalLM.from_pretrained("MODEL"),
        "args": SFTConfig("trained", max_steps=2, bf16=False, report_to=[], use_cpu=True, max_length=None),
        "data": datasets.Dataset.from_list(rows),
        "collator": transformers.default_data_collator,
        "SFTTrainer": SFTTrainer,
        "torch": torch,
        **{name: getattr(looptrainer, name) for name in looptrainer.__all__},
    }
    return {**names, "trainer": LoopTrainer(names["model"], names["args"], train_dataset=names["data"])}


def run_python(code):
    """A trainer that it builds or defines is trained too."""
    if code.startswith("def "):
        code = "class Fragment(LoopTrainer):\n" + textwrap.indent(code, " " * 4)
    elif code.startswith("self."):
        code = IN_A_PHASE.format(textwrap.indent(code, " " * 8))
    exec(code, names := {"__name__": "snippet", **(given := assumed())})
    kinds = [each for each in names.values() if isinstance(each, type) and each.__module__ == "snippet"]
    parts = {"model": given["model"], "args": given["args"], "train_dataset": given["data"]}
    trainers = [kind(**parts) for kind in kinds if issubclass(kind, LoopTrainer)]
    if names["trainer"] is not given["trainer"] and names["trainer"].train_dataset is given["data"]:
        trainers.append(names["trainer"])
    for trainer in trainers:
        before = flat(trainer.model)
        assert trainer.train().global_step == 2
        assert not torch.equal(flat(trainer.model), before), "It trained nothing."


def run_command(line):
    """Other tests and tasks run the installers, the tasks themselves and the process launchers."""
    words = shlex.split(line, comments=True)
    if words[:2] == ["python", "dev.py"]:
        assert words[2] in SESSIONS
    elif words[:2] == ["pip", "install"]:
        assert set(re.findall(r"\w+", words[2])) <= set(EXTRAS)
    else:
        with mock.patch("sys.stdin", io.StringIO(words[1] if words[0] == "echo" else "")):
            assert cli.main(words[words.index("looptrainer") + 1 :]) == 0


@pytest.mark.usefixtures("_user_s_files")
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_the_snippets_run(page):
    for language, code in snippets(page):
        if language == "yaml":
            Path("config.yaml").write_text(code)
            continue
        for piece in [code] if language == "python" else code.splitlines():
            with isolated():
                (run_python if language == "python" else run_command)(piece)


@pytest.mark.usefixtures("_user_s_files")
@pytest.mark.parametrize(("name", "metric"), [("classifier", "eval_accuracy"), ("causal_lm", "eval_loss")])
def test_an_example_config_takes_a_file(name, metric):
    rows = [f'"{word * 9}, {index}",{word}\n' for index in range(20) for word in "ab"]
    Path("mine.csv").write_text("text,category\n" + "".join(rows))
    faster = "args.learning_rate=0.03" if name == "classifier" else "optimizer.lr=0.03"
    with isolated():
        assert cli.main(["run", f"examples/configs/{name}.yaml", "data=mine.csv", faster, "+args.seed=0"]) == 0
    found = json.loads(Path("runs", name, "eval_results.json").read_text())[metric]
    assert found == 1 if name == "classifier" else found < 4
