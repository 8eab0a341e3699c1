"""No value that a config takes from the environment is written to the run's folder."""

import copy
import dataclasses
import pickle
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers

from tests.harness import configs
from tests.harness.configs import crashed, dumped, launched, part, refusal, resumed, write
from tests.harness.oracle import flat
from tests.harness.tasks import SIZES, word_tokenizer

NAMES = "PGPASSWORD", "DB_PASS", "GH_PAT", "SIGNED_URL", "ANYTHING"


@dataclasses.dataclass
class Arguments(transformers.TrainingArguments):
    model_init_kwargs: dict = dataclasses.field(default_factory=dict)


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    for name in NAMES:
        monkeypatch.setenv(name, f"made-up-{name}")


def leaks(*texts):
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    return [(text, str(path)) for text in texts or ["made-up"] for path in files if text.encode() in path.read_bytes()]


def test_under_any_name_and_by_any_route(monkeypatch):
    monkeypatch.setenv("SHORT", "q7z")
    monkeypatch.setenv("JSON", "{user: made-up-user}")
    keys = {
        "dsn": "user=me password=${oc.env:PGPASSWORD}",
        "pw": "${vault.pw}",
        "repository": "https://${oc.env:GH_PAT}@example.invalid/${name}",
        "nested": [{"options": "${vault}"}, "${..pw}"],
        "short": "pin-${oc.env:SHORT}",
        "decoded": "${oc.decode:${oc.env:JSON}}",
        "typed": "made-up-GH_PAT",
    }
    args = {"_target_": "tests.launch.test_private_values.Arguments", "run_name": "${oc.env:ANYTHING}"}
    args["model_init_kwargs"] = {"files": ["${oc.env:SIGNED_URL}"], "pin": "pin-${oc.env:SHORT}"}
    crashed(write(args=args, model=part("model", **keys), vault={"pw": "${oc.env:DB_PASS}"}, name="rows"), 3)
    first = configs.LOADED[-1]
    assert first["nested"] == [{"options": {"pw": "made-up-DB_PASS"}}, "made-up-DB_PASS"]
    trainer = resumed("out")
    assert configs.LOADED[-1] == first
    assert leaks("made-up", "pin-q7z") == []
    assert "made-up" not in str(dumped("config.yaml")) + trainer.args.to_json_string()
    for args in (trainer.args, copy.copy(trainer.args), copy.deepcopy(trainer.args)):
        assert args.model_init_kwargs == {"files": ["made-up-SIGNED_URL"], "pin": "pin-q7z"}
    stored = pickle.loads(pickle.dumps(trainer.args))
    assert (type(stored).__qualname__, stored.run_name, stored.learning_rate) == ("Arguments", "<withheld>", 0.1)


def test_a_number_is_read_again_and_must_be_the_same(monkeypatch):
    monkeypatch.setenv("RATE", "0.0123")
    path = write(args={"learning_rate": "${oc.decode:${oc.env:RATE,0.5}}"})
    whole = launched(path, "args.output_dir=whole")
    crashed(path, 3)
    assert "0.0123" not in Path("out/config.yaml").read_text() + Path("out/launch.json").read_text()
    monkeypatch.setenv("RATE", "0.2")
    assert "$RATE has another value" in refusal("--resume", "out")
    monkeypatch.delenv("RATE")
    assert "'RATE' not found" in refusal("--resume", "out")
    monkeypatch.setenv("RATE", "0.0123")
    assert torch.equal(flat(resumed("out").model), flat(whole.model))


def test_a_changed_text_is_refused_unless_it_may_be_a_secret(monkeypatch):
    monkeypatch.setenv("SCHEDULE", "cosine")
    crashed(write(args={"lr_scheduler_type": "${oc.env:SCHEDULE}"}, model=part("model", pw="${oc.env:DB_PASS}")), 3)
    monkeypatch.setenv("DB_PASS", "made-up-again")
    monkeypatch.setenv("SCHEDULE", "constant")
    assert "result: $SCHEDULE has another value." in refusal("--resume", "out")


def test_a_typed_text_that_happens_to_hold_a_variable_s_value_stays(monkeypatch):
    monkeypatch.setenv("JOB", "finetune")
    config = dumped(write(args={"run_name": "${oc.env:JOB}"}, model=part("model", rows="data/finetune.jsonl")))
    assert config["model"]["rows"] == "data/finetune.jsonl"


def test_a_default_is_no_value_from_the_environment():
    assert dumped(write(args={"run_name": "${oc.env:NOT_SET,first}"}))["args"]["run_name"] == "first"


def tokenizer(**keywords):
    word_tokenizer().save_pretrained("words")
    return transformers.PreTrainedTokenizerFast.from_pretrained("words", **keywords)


def llama(**keywords):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **keywords))


def test_the_model_s_and_the_tokenizer_s_files(monkeypatch):
    monkeypatch.setenv("ACTIVATION", "gelu")
    parts = {
        "model": part("tests.launch.test_private_values.llama", hidden_act="${oc.env:ACTIVATION}"),
        "tokenizer": part("tests.launch.test_private_values.tokenizer", proxy_login="${oc.env:DB_PASS}"),
        "train_dataset": part("rows", task="causal"),
    }
    launched(write(**parts))
    assert Path("out/tokenizer_config.json").exists()
    assert leaks() == []
    with pytest.raises(ValueError, match=r"model's login .* would be saved in its config\.json"):
        launched("config.yaml", "+model.login=${oc.env:DB_PASS}", "args.output_dir=other")
    with suppress(ValueError):  # From 5.0 the tokenizer makes it a special token, and the launch is refused.
        launched("config.yaml", "+tokenizer.my_token=${oc.env:DB_PASS}", "args.output_dir=out/third")
    assert leaks() == []
