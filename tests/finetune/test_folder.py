"""What a job keeps, remembers and writes."""

import dataclasses
import json
import random
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from looptrainer.finetune import FinetuneConfig
from tests.harness import jobs
from tests.harness.jobs import command, config, finished, jsonl, same_weights, stop_at, sums, weights

FORMATS = Path(__file__).parents[1] / "formats"


def noise(count):
    dice = random.Random(0)
    return [{"question": str(index), "answer": "".join(dice.choices("abcdefgh", k=8))} for index in range(count)]


def overfitting(model, **settings):
    usual = {"method": "full", "learning_rate": 2e-2, "max_steps": 60, "eval_steps": 4, "batch_size": 14}
    return config(model, jsonl(noise(32)), **usual | settings)


def scores(seen):
    return {each.step: each.eval_loss for each in seen if each.state == "training" and each.step % 4 == 0}


def test_the_best_model_is_kept_and_written(model):
    seen = finished(overfitting(model))
    last, found = seen[-1], scores(seen)
    best = min(found, key=found.get)
    assert (last.best_step, last.best_eval_loss, last.eval_loss) == (best, found[best], found[60])
    assert best < 40
    assert f"Step {best} had the lowest evaluation loss" in last.message
    assert all(torch.equal(value, stored(f"out/checkpoint-{best}")[name]) for name, value in stored("out").items())
    assert finished(overfitting(model, keep_best=False))[-1].best_step is None
    assert all(torch.equal(value, stored("out/checkpoint-60")[name]) for name, value in stored("out").items())


def stored(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def test_a_stopped_job_keeps_its_best_model_across_the_resume(model):
    whole = finished(overfitting(model, output_dir="whole"))[-1]
    assert finished(overfitting(model), stop_at(50))[-1].best_step == whole.best_step
    assert finished(overfitting(model))[-1].best_step == whole.best_step
    assert same_weights("out", "whole")


def test_early_stopping_is_final_until_it_is_given_more_patience(model):
    first = finished(overfitting(model, early_stopping=2))[-1]
    assert (first.state, first.step, "Stopped early" in first.message) == ("completed", first.best_step + 8, True)
    assert finished(overfitting(model, early_stopping=2))[-1].step == first.step
    assert finished(overfitting(model, early_stopping=3))[-1].step > first.step
    with pytest.raises(ValueError, match="this job has none"):
        finished(config(model, jsonl(sums(5)), output_dir="few", early_stopping=1))


def test_a_model_that_got_worse_is_said_to(model, caplog):
    finished(config(model, method="full", learning_rate=3.0, max_steps=2))
    assert "Training has not lowered the evaluation loss" in caplog.text


@pytest.mark.parametrize("more_steps", [0, 2])
def test_a_score_is_of_the_data_that_is_given_now(model, more_steps):
    first, second = jsonl(sums(50)[40:], "a.jsonl"), jsonl(noise(8), "b.jsonl")
    old = finished(config(model, eval_data=first, max_steps=4))[-1].eval_loss
    seen = finished(config(model, eval_data=second, max_steps=4 + more_steps, keep_best=False))
    assert old not in [each.eval_loss for each in seen]
    fresh = config("out/merged", "rows.jsonl", eval_data=second, output_dir="fresh", max_steps=1)
    finished(config(model, eval_data=second, max_steps=None, merge=True, keep_best=False))
    assert seen[-1].eval_loss == pytest.approx(next(x.eval_loss for x in finished(fresh) if x.eval_loss), rel=1e-4)
    assert "earlier_eval_loss" in Path("out/metrics.csv").read_text()
    assert finished(config(model, evaluate=False, max_steps=None))[-1].eval_loss is None


def test_a_default_may_be_spelt_out(model):
    usual = FinetuneConfig(model=model, data=jsonl(sums(8)), output_dir="out", max_steps=2)
    finished(usual)
    spelt = {"learning_rate": 2e-4, "lora_alpha": 32.0, "max_length": 512, "warmup_ratio": 0.0, "revision": "main"}
    assert finished(dataclasses.replace(usual, **spelt))[-1].state == "completed"
    record = json.loads(Path("out/finetune.json").read_text())
    assert {name: record["settings"][name] for name in spelt} == spelt
    assert record["data"]["data"] == ["rows.jsonl"]


def test_the_length_is_remembered(model, caplog):
    finished(config(model, max_steps=3))
    assert finished(config(model, max_steps=None, merge=True))[-1].step == 3
    with pytest.raises(ValueError, match=r"a run of 3 steps, and this one would have 9.*--restart.*--extend"):
        finished(config(model, epochs=1))
    assert finished(config(model, max_steps=4))[-1].step == 4
    assert "continues a run of 3 steps to 4. Its learning rate jumps" in caplog.text
    assert finished(config(model, epochs=1, extend=True))[-1].step == 9


def test_a_restart_is_a_fresh_run_and_keeps_the_earlier_ones(model):
    finished(config(model, max_steps=2, merge=True, lora_rank=4))
    Path("out/notes.txt").write_text("mine")
    shutil.copytree("out", "before")
    with pytest.raises(ValueError, match="no known format"):
        finished(config(model, jsonl([{"a": 1}], "wrong.jsonl"), restart=True))
    assert not Path("out/earlier-1").exists()
    for folder in ("out", "out", "fresh"):
        finished(config(model, output_dir=folder, restart=True))
    assert [
        same_weights(*pair) for pair in (("out", "fresh"), ("out/earlier-1", "before"), ("out/earlier-2", "fresh"))
    ] == [True] * 3
    assert Path("out/notes.txt").exists()
    assert finished(config(model, output_dir="out/earlier-1", max_steps=3, lora_rank=4))[-1].step == 3


@pytest.mark.parametrize("merges_first", [False, True])
def test_the_adapter_and_the_merged_model_are_both_kept_and_agree(model, merges_first):
    adapter, merged = ("out/adapter", "out") if merges_first else ("out", "out/merged")
    for steps, merges in ((4, merges_first), (4, not merges_first), (6, False)):
        message = finished(config(model, max_steps=steps, merge=merges))[-1].message
    assert f"adapter is in {Path(adapter).resolve()} and the merged model is in {Path(merged).resolve()}" in message
    ids = torch.arange(8)[None]
    adapted, whole = (
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter),
        transformers.AutoModelForCausalLM.from_pretrained(merged),
    )
    torch.testing.assert_close(adapted(ids).logits, whole(ids).logits, atol=1e-4, rtol=1e-4)
    assert not Path(merged, "adapter_config.json").exists()


def test_a_folder_of_the_user_s_is_not_merged_into(model):
    finished(config(model, max_steps=1))
    jsonl([], "out/merged/config.json")
    with pytest.raises(ValueError, match="is not from this job"):
        finished(config(model, max_steps=1, merge=True))


@pytest.mark.parametrize(("stored_as", "precision"), [(torch.bfloat16, "fp32"), (torch.float32, "bf16")])
def test_a_merge_keeps_the_base_s_type_and_values(stored_as, precision):
    base = jobs.save_language_model("base")
    transformers.AutoModelForCausalLM.from_pretrained(base).to(stored_as).save_pretrained("stored")
    jobs.tokenizer().save_pretrained("stored")
    finished(config("stored", merge=True, precision=precision, max_steps=1))
    merged, name = weights("out"), "model.embed_tokens.weight"
    assert {each.dtype for each in merged.values()} == {stored_as}
    assert torch.equal(merged[name], weights("stored")[name])


@pytest.mark.parametrize("output", [[], ["--output-dir", "."]])
def test_a_job_on_the_working_folder_doesn_t_read_its_own_output(model, output):
    jsonl(sums(8))
    for steps in (2, 3):
        status, _, errors = command(model, ".", "--max-steps", steps, "--merge", *output)
        assert status == 0, errors
    assert ("Resuming from step 2" in errors, errors.count("is read as")) == (True, 1)


def test_a_run_of_format_1_keeps_its_length_and_its_held_out_rows():
    shutil.copytree(FORMATS / "finetune-1-held-out", ".", dirs_exist_ok=True)
    shutil.copytree(FORMATS / "finetune-1" / "model", "model")
    stored_run = FinetuneConfig(model="model", data="rows.jsonl", output_dir="out", lora_rank=2, learning_rate=2e-4)
    for callbacks in ([stop_at(3)], []):
        last = finished(stored_run, *callbacks)[-1]
    assert (last.state, last.step, last.best_step) == ("completed", 4, 4)
    torch.testing.assert_close(weights("out"), weights("whole"))
    assert jobs.dry_run("model", "rows.jsonl", "--output-dir", "out", "--lora-rank", 2)["rows"]["eval"] == 16


def test_a_run_of_format_1_on_wrong_rows_is_refused_with_the_reason():
    shutil.copytree(FORMATS / "finetune-1", ".", dirs_exist_ok=True)
    rows = [{**row, "label": index > 0} for index, row in enumerate(sums(8))]  # That release didn't read the label.
    with pytest.raises(
        ValueError, match=r"0\.1\.0, which began it, trained on answers that are marked as bad.*--restart"
    ):
        finished(FinetuneConfig(model="model", data=jsonl(rows), output_dir="out", lora_rank=2))


def test_a_model_without_checkpoints_is_set_aside_and_the_users_files_stay(model):
    finished(config(model, max_steps=2))
    shutil.copytree("out", "before")
    for checkpoint in Path("out").glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    mine = [Path("out", name) for name in ("vocab.jsonl", "mine.jinja", "merged/notes.txt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    finished(config(model, max_steps=3, method="full"))
    assert same_weights("out/earlier-1", "before")
    assert not Path("out/adapter_config.json").exists()
    assert [path.read_text() for path in mine] == ["mine"] * 3


@pytest.mark.parametrize("base", ["out", "out/checkpoint-2"])
def test_a_job_does_not_replace_its_own_base(model, base):
    finished(config(model, max_steps=2, method="full"))
    with pytest.raises(ValueError, match="where the job may replace it"):
        finished(config(base, restart=True))
    assert not Path("out/earlier-1").exists()


def test_a_length_below_the_runs_step_is_refused(model):
    finished(config(model, max_steps=6))
    with pytest.raises(ValueError, match="is at step 6"):
        finished(config(model, max_steps=2))


def test_a_resume_without_a_length_remembers_early_stopping(model):
    first = finished(overfitting(model, early_stopping=2))[-1]
    assert finished(overfitting(model, max_steps=None, merge=True))[-1].step == first.step < 60


@pytest.mark.parametrize("is_named_first", [False, True])
def test_a_resume_keeps_its_training_rows_when_eval_data_comes_or_goes(model, is_named_first):
    data, named = jsonl(sums(40)), {"eval_data": jsonl(noise(4), "other.jsonl")}
    first, second = (named, {}) if is_named_first else ({}, named)
    finished(config(model, data, max_steps=4, keep_best=False, output_dir="whole", **first))
    finished(config(model, data, max_steps=4, keep_best=False, **first), stop_at(2))
    finished(config(model, data, max_steps=4, keep_best=False, **second))
    assert same_weights("out", "whole")
