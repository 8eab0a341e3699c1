"""Jobs on pairs and verdicts, from an adapter, with new tokens, and from a config file."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml

from looptrainer import compat
from looptrainer.finetune import load_examples
from tests.harness import jobs
from tests.harness.jobs import command, config, dry_run, finished, jsonl, refusal, same_weights, stop_at, sums

PAIRS = [{"prompt": row["question"], "chosen": row["answer"], "rejected": "No idea"} for row in sums(40)]
VERDICTS = [
    {"prompt": row["prompt"], "completion": row["chosen" if index % 3 else "rejected"], "label": bool(index % 3)}
    for index, row in enumerate(PAIRS)
]
PREFERENCES = pytest.mark.skipif(not compat.runs_preference_jobs(), reason="DPO and KTO need a later TRL")


def scores(folder):
    status, out, errors = command(folder, "--json", "--show", 0, name="evaluate")
    assert status == 0, errors
    return json.loads(out)


@PREFERENCES
@pytest.mark.parametrize(
    ("rows", "objective", "method"), [(PAIRS, "dpo", "lora"), (PAIRS, "dpo", "full"), (VERDICTS, "kto", "lora")]
)
def test_preferences_are_learnt_and_a_stop_changes_nothing(model, rows, objective, method):
    settings = {"method": method, "learning_rate": 3e-3, "eval_steps": 3}
    seen = finished(config(model, jsonl(rows), output_dir="whole", **settings))
    assert json.loads(Path("whole/finetune.json").read_text())["settings"]["objective"] == objective
    losses = [each.eval_loss for each in seen if each.eval_loss is not None]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) or objective == "kto"
    assert losses[-1] < losses[0]
    assert finished(config(model, "rows.jsonl", **settings), stop_at(2))[-1].state == "stopped"
    finished(config(model, "rows.jsonl", **settings))
    assert same_weights("out", "whole")


@PREFERENCES
def test_a_dpo_step_is_plain_torch_s(model):
    rows, words = PAIRS[:4], jobs.tokenizer()
    settings = {"optimizer": "sgd", "scheduler": "constant", "max_grad_norm": 0, "max_steps": 1, "evaluate": False}
    finished(config(model, jsonl(rows), method="full", beta=0.3, **settings))
    plain = transformers.AutoModelForCausalLM.from_pretrained(model)

    def gain(row, column):
        prompt = words(f"<|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n").input_ids
        answer = words(row[column] + "<|end|>").input_ids
        logits = plain(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        total = -torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        return total - total.detach()

    margins = torch.stack([gain(row, "chosen") - gain(row, "rejected") for row in rows])
    (-torch.nn.functional.logsigmoid(0.3 * margins).mean()).backward()
    for name, parameter in plain.named_parameters():
        assert torch.allclose(jobs.weights("out")[name], parameter - 0.01 * parameter.grad, atol=1e-6), name


USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in zip(["user", *["assistant"] * 2], "QAB", strict=True)
)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"question": "Q", "Chosen": "A", "Rejected": "B"},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": "Q", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}, "rejected": "B"},
    ],
)
@PREFERENCES
def test_pairs_in_each_layout(model, row):
    report = dry_run(model, jsonl([row]))
    (example,) = report["examples"]
    assert (example["trained"], example["avoided"]) == (["A<|end|>"], "B<|end|>")
    assert "Left out" not in report["said"]


@PREFERENCES
def test_rows_that_do_not_fit_the_objective_are_refused(model):
    assert "--columns chosen=NAME" in refusal(model, jsonl(sums(3)), "--objective", "dpo")
    assert "--columns verdict=NAME" in refusal(model, jsonl(sums(3)), "--objective", "kto")
    other = {"chosen": [USER, GOOD], "rejected": [{**USER, "content": "R"}, BAD]}
    assert "different prompts" in refusal(model, jsonl([other]))


def test_a_job_goes_on_from_an_adapter_and_leaves_that_as_it_is(model):
    first = finished(config(model))[-1]
    shutil.copytree("out", "before")
    seen = finished(config("out", output_dir="next", max_steps=2, learning_rate=1e-3))
    assert next(each.eval_loss for each in seen if each.eval_loss) == pytest.approx(first.best_eval_loss, rel=1e-5)
    assert (same_weights("out", "before"), same_weights("out", "next")) == (True, False)
    assert scores("next")["base"]["loss"] == pytest.approx(scores("out")["tuned"]["loss"], rel=1e-5)
    assert json.loads(Path("next/adapter_config.json").read_text())["base_model_name_or_path"] == model
    assert "lora_rank" not in Path("next/README.md").read_text()
    finished(config(model, max_steps=9, keep_best=False))
    assert scores("next")["base"] is None


def test_a_job_keeps_its_adapter_s_system_prompt_unless_it_gives_one(model):
    finished(config(model, system_prompt="Be brief", max_steps=1))
    assert [command("out", *more, name="export")[0] for more in ([], ["--adapter"])] == [0, 0]

    def prompted(*arguments):
        return "Be brief" in json.dumps(dry_run(*arguments)["examples"])

    assert all(prompted(folder, "rows.jsonl") for folder in ("out", "out/checkpoint-1", "out-adapter", "out-merged"))
    assert not any(prompted("out", "rows.jsonl", "--system-prompt", given) for given in ("", "Other"))
    finished(config("out", output_dir="next", max_steps=1))
    assert yaml.safe_load(Path("next/finetune.yaml").read_text())["system_prompt"] == "Be brief"


def test_a_resumed_job_keeps_the_system_prompt_that_it_has(model):
    finished(config(model, method="full", max_steps=1))
    finished(config("out", output_dir="next"), stop_at(2))
    record = json.loads(Path("out/finetune.json").read_text())
    record["data"]["system_prompt"] = "Be brief"
    Path("out/finetune.json").write_text(json.dumps(record))
    assert finished(config("out", output_dir="next"))[-1].state == "completed"


def test_a_job_records_and_accepts_its_adapter_s_own_rank(model):
    finished(config(model, lora_rank=4, max_steps=1))
    finished(config("out", output_dir="next", max_steps=2), stop_at(1))
    assert yaml.safe_load(Path("next/finetune.yaml").read_text())["lora_rank"] == 4
    assert finished(config("out", output_dir="next", max_steps=2, lora_rank=4, lora_alpha=8))[-1].step == 2
    assert "goes on with lora_rank 4" in command("out", "rows.jsonl", "--max-steps", 1, "--output-dir", "third")[2]
    assert "Drop lora_rank" in refusal("out", "rows.jsonl", "--lora-rank", 8, "--dry-run")


def test_an_adapter_of_4_bit_weights_goes_on_in_4_bits():
    pytest.importorskip("bitsandbytes")
    model = jobs.save_language_model("base", hidden_size=64, intermediate_size=64)
    first = finished(config(model, load_in_4bit=True, use_loftq=True, max_steps=2))[-1]
    seen = finished(config("out", output_dir="next", max_steps=1))
    assert next(each.eval_loss for each in seen if each.eval_loss) == pytest.approx(first.best_eval_loss, rel=1e-6)
    assert "looptrainer export" in refusal("out", "rows.jsonl", "--method", "full")


def test_a_job_is_refused_if_its_adapter_s_base_has_changed():
    finished(config(jobs.save_language_model("base"), max_steps=1))
    changed = transformers.AutoModelForCausalLM.from_pretrained("base")
    changed.model.norm.weight.data += 1
    changed.save_pretrained("changed")
    shutil.copyfile("changed/model.safetensors", "base/model.safetensors")
    assert "other weights" in refusal("out", "rows.jsonl")


def test_full_training_begins_with_the_adapter_merged(model):
    first = finished(config(model))[-1]
    seen = finished(config("out", output_dir="next", method="full", max_steps=1, learning_rate=1e-4))
    assert next(each.eval_loss for each in seen if each.eval_loss) == pytest.approx(first.best_eval_loss, rel=1e-5)
    assert jobs.weights("next").keys() == jobs.weights(model).keys()
    assert not torch.equal(*(jobs.weights(each)["model.norm.weight"] for each in ("next", model)))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_new_tokens_and_embeddings_are_trained_and_kept(tied, whole):
    model = jobs.save_language_model("base", tie_word_embeddings=tied)
    data = jsonl([{"question": f"<cat> {index}", "answer": "<meow>"} for index in range(40)])
    last = finished(config(model, data, new_tokens=["<cat>", "<meow>"], tune_embeddings=whole, merge=True))[-1]
    assert len(transformers.AutoTokenizer.from_pretrained("out")("<cat><meow>").input_ids) == 2
    base, merged = map(transformers.AutoModelForCausalLM.from_pretrained, (model, "out"))
    for before, after in zip(
        *((x.get_input_embeddings(), x.get_output_embeddings()) for x in (base, merged)), strict=True
    ):
        assert torch.equal(before.weight, after.weight[:-2]) != whole
        assert (after.weight[-2] - after.weight[-1]).abs().max() > 0.01  # They began alike, as the mean of the others.
    for folder in ("out", "out/adapter"):
        assert scores(folder)["tuned"]["loss"] == pytest.approx(last.best_eval_loss, rel=1e-5)


@PREFERENCES
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_the_reference_keeps_its_embeddings(tied, whole):
    model = jobs.save_language_model("base", tie_word_embeddings=tied)
    finished(config(model, jsonl(PAIRS), new_tokens=["It is"], tune_embeddings=whole, max_steps=2))
    history = json.loads(Path("out/checkpoint-2/trainer_state.json").read_text())["log_history"]
    before, after = (entry for entry in history if "eval_loss" in entry)
    gain = after["eval_logps/chosen"] - before["eval_logps/chosen"]
    assert after["eval_rewards/chosen"] == pytest.approx(0.1 * gain, rel=1e-3)


def test_embeddings_are_not_grown_for_tokens_that_the_model_never_had():
    model = jobs.save_language_model("base")
    (words := jobs.tokenizer()).add_tokens(["<unused>"])
    words.save_pretrained(model)
    last = finished(config(model, tune_embeddings=True, max_steps=2))[-1]
    assert scores("out")["tuned"]["loss"] == pytest.approx(last.best_eval_loss, rel=1e-5)


@PREFERENCES
def test_a_vision_model_s_checkpoint_of_dpo_can_be_used(vision_model):
    finished(config(vision_model, jsonl(PAIRS), max_steps=1))
    assert scores("out/checkpoint-1")["tuned"] == scores("out")["tuned"]


def test_an_adapter_with_new_tokens_loads_in_peft(model):
    finished(config(model, new_tokens=["It is"], max_steps=2))
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained("out")
    assert loaded(input_ids=torch.tensor([[len(jobs.tokenizer())]])).logits.isfinite().all()


def test_a_config_file_is_overridden_by_flags_and_a_run_holds_one_that_repeats_it(model):
    Path("job.yaml").write_text(
        f"model: {model}\ndata: {jsonl(sums(40))}\nlearning-rate: 1e-2\nmax_steps: 9\nseed: 3\n"
    )
    status, _, errors = command("--config", "job.yaml", "--max-steps", 2, "--output-dir", "out")
    assert status == 0, errors
    assert [each for each in ("Expected", "Tuned", "looptrainer chat out") if each not in errors] == []
    saved = yaml.safe_load(Path("out/finetune.yaml").read_text())
    assert (saved["learning_rate"], saved["max_steps"], saved["seed"]) == (0.01, 2, 3)
    assert command("--config", "out/finetune.yaml", "--output-dir", "again", "--json")[0] == 0
    assert same_weights("out", "again")


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(28))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("learning_rat: 1", "Did you mean 'learning_rate'"),
        ("lr: 1", "Did you mean 'learning_rate'"),
        ("epochs: two", "epochs must be"),
        ("seed: 1\nseed: 2", "seed"),
        ("hub_token: hf_x", "doesn't belong in a file"),
        ("- a", "one option on each line"),
        ("a: [", "not valid YAML"),
        pytest.param(ALIASES, "alias", id="aliases"),
        pytest.param("# " + "x" * 300_000, "KB", id="large"),
    ],
)
def test_a_bad_config_file_is_refused(model, text, words):
    Path("job.yaml").write_text(text)
    status, _, errors = command(model, jsonl(sums(3)), "--config", "job.yaml")
    assert (status, words in errors) == (2, True), errors


def test_a_misspelt_option_gets_the_nearest(model):
    assert "Did you mean --learning-rate?" in refusal(model, "rows.jsonl", "--learning-rat=1")


def test_check_trains_nothing(model):
    status, out, errors = command(model, jsonl(sums(40)), "--check", "--json", "--output-dir", "out")
    assert (status, json.loads(out)["problems"], Path("out").exists()) == (0, [], False), errors
    assert "Accumulation" not in json.loads(out)["not_checked"]


def test_load_examples_gives_a_job_s_rows(model):
    train, held_out = (load_examples(model, jsonl(sums(40)), part) for part in ("train", "eval"))
    assert (len(train), len(held_out)) == tuple(map(dry_run(model, "rows.jsonl")["rows"].get, ("train", "eval")))
    assert jobs.tokenizer().decode([each for each in train[0]["labels"] if each != -100]).startswith("It is")
