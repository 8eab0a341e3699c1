"""`--multirun`, and what the launcher notices about data, files and sizes."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.harness import configs
from tests.harness.configs import command, crashed, launched, part, refusal, saved_weights, write
from tools.cells import ROOT

SWEEP = "--multirun", "args.learning_rate=0.1,0.02", "+args.seed=1,2"
FOLDERS = [f"args.learning_rate={rate},args.seed={seed}" for rate in (0.1, 0.02) for seed in (1, 2)]


def same(first, second):
    return all(map(torch.equal, saved_weights(first).values(), saved_weights(second).values()))


def table(out):
    return [re.split(r"\s{2,}", line) for line in out.split("\n\n")[-2].strip().splitlines()]


def test_each_run_has_a_folder_and_is_what_it_would_be_alone():
    status, out, errors = command(write(eval_dataset=part("rows", count=5)), *SWEEP)
    assert status == 0, errors
    header, *rows = table(out)
    assert header == ["args.learning_rate", "args.seed", "state", "steps", "train_loss", "eval_loss", "folder"]
    assert [row[-1] for row in rows] == FOLDERS
    launched("config.yaml", "args.learning_rate=0.02", "+args.seed=2", "args.output_dir=alone")
    assert same("alone", f"out/{FOLDERS[3]}")
    assert rows[3][5] == f"{json.loads(Path('alone/eval_results.json').read_text())['eval_loss']:.4g}"


@pytest.mark.parametrize(
    "again", [["config.yaml", SWEEP[0], SWEEP[2], SWEEP[1]], ["--resume", "out"]], ids=["repeated", "resumed"]
)
def test_a_sweep_goes_on_where_it_stopped(again, monkeypatch):
    begun = []

    def crash_in_the_second(self, args, state, control, **_):
        begun.append((Path(args.output_dir).name, state.global_step))
        if begun[-1] == (FOLDERS[1], 5) and begun.count(begun[-1]) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(configs.Fuse, "on_step_begin", crash_in_the_second)
    assert command(write(), *SWEEP)[0] == 130
    before = len(begun)
    status, out, errors = command(*again)
    assert (status, [row[2] for row in table(out)[1:]]) == (0, ["finished"] * 4), errors
    assert [each for each in begun[before:] if each[0] in FOLDERS[:2]] == [(FOLDERS[1], n) for n in range(4, 9)]
    launched("config.yaml", "+args.seed=2", "args.output_dir=alone")
    assert same("alone", f"out/{FOLDERS[1]}")


def test_a_second_sweep_into_a_folder_keeps_the_runs_of_the_first():
    assert command(write(), "-m", "+model.task=none,plain")[0] == 1
    assert command("config.yaml", "-m", "args.learning_rate=0.2,0.3")[0] == 0
    status, out, _ = command("--resume", "out")
    assert (status, table(out)[2][:3], len(table(out))) == (1, ["plain", "0.1", "finished"], 5)
    assert command("config.yaml", "-m", "args.learning_rate=0.2,0.4", "+args.seed=7")[:2] == (2, "")
    shutil.rmtree("out/model.task=none")
    status, out, _ = command("--resume", "out")
    assert (status, len(table(out))) == (0, 4)
    for folder in Path("out").glob("*=*"):
        shutil.rmtree(folder)
    assert "are gone" in refusal("--resume", "out")


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/formats/sweep-*")), ids=lambda path: path.name)
def test_a_stored_sweep_goes_on(stored):
    pytest.importorskip("transformers", minversion="5.0")  # It has that release's arguments.
    status, out, errors = command("--resume", shutil.copytree(stored / "out", "out"))
    assert (status, [row[:2] for row in table(out)[1:]]) == (0, [["1", "finished"], ["2", "finished"]]), errors
    torch.testing.assert_close(saved_weights("out/args.seed=2"), load_file(stored / "after.safetensors"))


def test_a_job_s_rows_need_a_collator():
    reader = part("looptrainer.finetune.load_examples", model="unread", data="rows.jsonl")
    assert "DataCollatorForSeq2Seq" in refusal(write(train_dataset=reader, data_collator=None))
    assert command("config.yaml", "args.per_device_train_batch_size=1", "--dump-config")[0] == 0
    collator = part("transformers.DataCollatorWithPadding", tokenizer=None)
    assert "DataCollatorForSeq2Seq" in refusal(write(train_dataset=reader, data_collator=collator))


def test_ranges_and_globs_are_swept():
    for name, count in (("few", 8), ("many", 12)):
        Path("sizes").mkdir(exist_ok=True)
        Path(f"sizes/{name}.yaml").write_text(f"# @package train_dataset\ncount: {count}\n")
    status, out, errors = command(write(), "-m", "+sizes=glob(*)", "+args.seed=range(1,3)", "--dump-config")
    assert status == 0, errors
    runs = [(each["train_dataset"]["count"], each["args"]["seed"]) for each in yaml.safe_load_all(out)]
    assert runs == [(8, 1), (8, 2), (12, 1), (12, 2)]


def test_a_failed_run_does_not_end_the_others():
    status, out, _ = command(write(), "-m", "args.learning_rate=0.1,0.2", "+model.task=none,plain")
    assert status == 1
    assert [row[2] for row in table(out)[1:]] == ["failed", "finished"] * 2


def test_a_mistake_in_any_run_is_refused_before_the_first():
    assert "learning_rate" in refusal(write(), "-m", "args.learning_rate=0.1,fast")
    assert "1 to 256" in refusal("config.yaml", "-m", "+args.seed=range(0,100000000)")
    assert not Path("out").exists()


def rows_in(path):
    return json.loads(Path(path).read_text())


def test_a_resume_notices_other_data():
    rows = configs.rows()
    Path("rows.json").write_text(json.dumps(rows))
    crashed(write(train_dataset=part(f"{__name__}.rows_in", path="rows.json")), 5)
    rows[11]["labels"] += 1
    Path("rows.json").write_text(json.dumps(rows))
    assert "data has changed" in refusal("--resume", "out")
    assert command("--resume", "out", "--allow-changes")[0] == 0


def test_a_sweep_s_table_shows_that_the_data_differs(caplog):
    Path("rows.json").write_text(json.dumps(configs.rows()))
    command(write(train_dataset=part(f"{__name__}.rows_in", path="rows.json")), "-m", "+args.seed=1,2")
    Path("rows.json").write_text(json.dumps(configs.rows(seed=2)))
    first, second, third = (row[-2] for row in table(command("config.yaml", "-m", "+args.seed=1,2,3")[1])[1:])
    assert first == second != third
    assert command("--resume", "out/args.seed=1")[0] == 0
    assert "on other training data" in caplog.text


def test_a_missing_file_and_a_wrong_keyword_name_their_keys():
    Path("rows.json").write_text("[]")
    said = refusal(write(train_dataset=part(f"{__name__}.rows_in", path="row.json")))
    assert "train_dataset.path: row.json can't be found. Did you mean 'rows.json'" in said
    configs.model("causal").save_pretrained("tiny")
    loader = "transformers.AutoModelForCausalLM.from_pretrained"
    said = refusal(write(model=part(loader, pretrained_model_name_or_path="tiny", torch_dtyp="auto")))
    assert re.search("model.torch_dtyp is not a key .* Did you mean 'torch_dtype'", said)
    said = refusal(write(model=part(loader, pretrained_model_name_or_path=f".{os.sep}tinny")))
    assert "model.pretrained_model_name_or_path" in said


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(28)), "alias"),
        ("a0: x\n" + "".join(f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in range(40)), "interpolations"),
        ("# " + "x" * 300_000, "256 KB"),
    ],
    ids=["aliases", "interpolations", "size"],
)
def test_a_config_past_the_limits_is_refused(more, words):
    Path("config.yaml").write_text(Path(write()).read_text() + more)
    assert words in refusal("config.yaml")


def test_check_writes_nothing():
    status, out, errors = command(write(callbacks=None), "--check")
    assert (status, Path("out").exists()) == (0, False), errors + out
    assert re.search("Resuming +ok", out)
