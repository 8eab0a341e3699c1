"""What a run stores, and going on from that alone."""

import json
import logging
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.harness import configs
from tests.harness.callbacks import Crash
from tests.harness.configs import command, crashed, dumped, launched, part, refusal, resumed, write
from tests.harness.launchers import LAUNCHERS, launch
from tests.harness.oracle import flat
from tests.harness.ranks import on_ranks
from tools.cells import ROOT

FORMATS = ROOT / "tests" / "formats"
COSINE = {"scheduler": part("torch.optim.lr_scheduler.CosineAnnealingLR"), "warmup": {"epochs": 1}}
SHUFFLED = part(
    "torch.utils.data.DataLoader",
    dataset="${built:train_dataset}",
    batch_size=4,
    shuffle=True,
    collate_fn="${built:data_collator}",
)
SETUPS = {
    "Trainer's parts": {},
    "own parts": {"optimizer": part("torch.optim.Adam"), **COSINE},
    "dataloader": {"train_dataloader": SHUFFLED, "loss_fn": part("absolute_error", _partial_=True)},
    "endless": {"train_dataset": part("Endless"), "loop_options": {"epoch_length": 3}, **COSINE},
}


def outcome(trainer):
    return flat(trainer.model).tolist(), [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("setup", SETUPS)
def test_a_resume_is_exact(setup, ranks):
    path = write(args={"save_steps": 1}, **SETUPS[setup])
    whole = on_ranks(ranks, lambda rank: outcome(launched(path, "args.output_dir=whole")))
    for step in (1, 5):  # One step is in the warm-up, and one after it.
        on_ranks(ranks, lambda rank, step=step: crashed(path, step, f"args.output_dir=at{step}"))
    os.remove(path)
    assert on_ranks(ranks, lambda rank: outcome(resumed("at1"))) == whole
    assert on_ranks(ranks, lambda rank: outcome(resumed("at5"))) == whole


def test_the_folder_may_be_moved_and_resumed_from_elsewhere(monkeypatch):
    Path("count.txt").write_text("26")
    count = part("tests.launch.test_folder.number_in", path="count.txt")
    path = write(train_dataset=part("rows", count=count), args={"output_dir": "runs/${now:%H%M%S%f}"})
    whole = outcome(launched(path, "args.output_dir=whole"))
    crashed(path, 5)
    shutil.move(next(Path("runs").iterdir()), "elsewhere/moved")
    monkeypatch.chdir("elsewhere")
    assert outcome(resumed("moved")) == whole
    assert (Path.cwd().name, list(Path("../runs").iterdir())) == ("elsewhere", [])


def number_in(path):
    return int(Path(path).read_text())


def test_a_run_with_no_checkpoint_begins_again():
    whole = outcome(launched(write(), "args.output_dir=whole"))
    crashed("config.yaml", 1)
    crashed("config.yaml", 1)  # Nothing was saved, so the folder is free.
    assert outcome(resumed("out")) == whole


def test_an_override_that_changes_the_result_is_named(caplog):
    crashed(write(), 5)
    before = Path("out/config.yaml").read_text()
    said = refusal("--resume", "out", "args.learning_rate=0.2", "+model.dropout=0.1", "args.logging_steps=3")
    assert "args.learning_rate: 0.1 -> 0.2; model.dropout: (unset) -> 0.1." in said
    assert "own folder" in refusal("--resume", "out", "args.output_dir=other")
    assert Path("out/config.yaml").read_text() == before
    with caplog.at_level(logging.WARNING, "looptrainer"):
        assert resumed("out", "args.num_train_epochs=4", allow_changes=True).state.global_step == 12
    assert "args.num_train_epochs: 3 -> 4" in caplog.text
    assert dumped("--resume", "out")["args"]["num_train_epochs"] == 4
    assert json.loads(Path("out/launch.json").read_text())["changes"] == ["args.num_train_epochs: 3 -> 4"]


def test_harmless_overrides_are_harmless():
    whole = launched(write(), "args.output_dir=whole")
    crashed("config.yaml", 5)
    trainer = resumed("out", "args.logging_steps=4", "args.save_steps=3", "+loop_options.background_save=true")
    assert torch.equal(flat(trainer.model), flat(whole.model))


def test_other_versions_are_named(caplog):
    crashed(write(), 3)
    record = json.loads(Path("out/launch.json").read_text())
    assert record["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    Path("out/launch.json").write_text(json.dumps({**record, "versions": {"torch": "1.0"}}))
    resumed("out")
    assert "began with torch 1.0" in caplog.text
    Path("out/launch.json").write_text(json.dumps({**record, "format": 3}))
    assert "newer looptrainer" in refusal("--resume", "out")


def test_nothing_is_overwritten():
    status, out, _ = command(write())
    assert (status, "Trained for 9 of 9 steps" in out) == (0, True)
    assert "--resume" in refusal("config.yaml")
    assert "has a config.yaml that the run would overwrite" in refusal("config.yaml", "args.output_dir=.")
    assert "Did you mean" in refusal("--resume", "out/checkpoint-2")


def test_a_run_that_is_out_of_time_says_how_to_go_on():
    whole = outcome(launched(write(), "args.output_dir=whole"))
    status, out, _ = command("config.yaml", "+loop_options.max_seconds=1e-9")
    assert (status, "--resume" in out) == (0, True)
    assert outcome(resumed("out", "~loop_options.max_seconds")) == whole


SECRETS = {"MY_TOKEN": "from-the-environment", "literal": "typed-in-the-config", "look": "hf_" + "a1" * 17}


def test_secrets_are_used_but_never_stored(monkeypatch, caplog):
    monkeypatch.setenv("MY_TOKEN", SECRETS["MY_TOKEN"])
    keys = {
        "token": "${oc.env:MY_TOKEN}",
        "headers": {"X": "Bearer ${oc.env:MY_TOKEN}"},
        "api_key": SECRETS["literal"],
        "login": SECRETS["look"],
        "pad_token": "<pad>",
    }
    crashed(write(model=part("model", **keys)), 5)
    given = configs.LOADED[-1]
    assert (given["token"], given["api_key"], given["login"]) == tuple(SECRETS.values())
    resumed("out", f"model.api_key={SECRETS['literal']}")
    assert configs.LOADED[-1] == {**given, "login": None}
    assert "model.login" in caplog.text
    stored = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    stored += (yaml.safe_dump(dumped("config.yaml")) + caplog.text).encode()
    assert [secret for secret in SECRETS.values() if secret.encode() in stored] == []


def test_the_arguments_token_is_refused():
    said = refusal(write(args={"hub_token": SECRETS["literal"]}))
    assert "HF_TOKEN" in said
    assert SECRETS["literal"] not in said


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_under_a_process_launcher(launcher):
    path = write(args={"output_dir": "runs/${now:%H%M%S%f}"}, **COSINE)
    whole = on_ranks(2, lambda rank: launched(path, "args.output_dir=whole").model.state_dict())[0]
    if launcher == "torchrun":
        done = launch(launcher, "-m", "looptrainer", "run", path)
    else:
        on_ranks(2, lambda rank: crashed(path, 3))
        done = launch(launcher, "-m", "looptrainer", "run", "--resume", str(*Path("runs").iterdir()))
    assert (done.returncode, done.stdout.count("Trained for 6 of 6 steps")) == (0, 1), done.stderr
    (folder,) = Path("runs").iterdir()
    torch.testing.assert_close(configs.saved_weights(folder), dict(whole), atol=0, rtol=0)


@pytest.mark.parametrize("name", sorted(path.name for path in FORMATS.glob("launch-*")))
def test_a_stored_folder_goes_on(name):
    pytest.importorskip("transformers", minversion="5.0")  # It has a checkpoint in that release's files.
    trainer = resumed(shutil.copytree(FORMATS / name / "out", "out"))
    assert len(configs.rates(trainer)) == 5
    torch.testing.assert_close(dict(trainer.model.state_dict()), load_file(FORMATS / name / "after.safetensors"))


def as_format_1(finished):
    record = json.loads(Path("out/launch.json").read_text())
    del record["environment"]
    Path("out/launch.json").write_text(json.dumps({**record, "format": 1, "finished": finished}))


@pytest.mark.parametrize("old_format", [False, True])
@pytest.mark.parametrize("kept", [[], [2], [2, 9]], ids=["no checkpoint", "an early one", "the last"])
def test_a_finished_run_is_never_trained_again(kept, old_format):
    Path("count.txt").write_text("26")
    count = part("tests.launch.test_folder.number_in", path="count.txt")
    first = launched(write(train_dataset=part("rows", count=count), args={"save_steps": 1}))
    for step in set(range(1, 10)) - set(kept):
        shutil.rmtree(f"out/checkpoint-{step}")
    if old_format:
        as_format_1(finished=True)
    Path("count.txt").write_text("60")  # With more rows, its epochs would have more steps.
    before = configs.saved_weights("out")
    again = resumed("out")
    assert (configs.rates(again), torch.equal(flat(again.model), flat(first.model))) == ([], True)
    torch.testing.assert_close(configs.saved_weights("out"), before, atol=0, rtol=0)
    if not kept:
        assert "over its model" in refusal("--resume", "out", "args.num_train_epochs=4", "--allow-changes")


def test_a_run_of_format_1_that_was_out_of_time_is_not_finished():
    whole = outcome(launched(write(), "args.output_dir=whole"))
    launched("config.yaml", "+loop_options.max_seconds=1e-9")
    as_format_1(finished=True)
    assert outcome(resumed("out", "~loop_options.max_seconds")) == whole


def test_a_requeued_command_starts_or_goes_on(monkeypatch):
    whole = launched(write(), "args.output_dir=whole")
    with monkeypatch.context() as patch, pytest.raises(Crash):  # noqa: PT012
        patch.setenv("CRASH_AT", "5")
        command("config.yaml", "--auto-resume")
    assert "args.learning_rate: 0.1 -> 0.2" in refusal("config.yaml", "args.learning_rate=0.2", "--auto-resume")
    monkeypatch.setenv("CRASH_AT", "1")  # A run that began again would crash here.
    for _ in range(2):
        status, out, _ = command("config.yaml", "--auto-resume")
        assert (status, "Trained for 9 of 9 steps" in out) == (0, True)
    torch.testing.assert_close(configs.saved_weights("out"), dict(whole.model.state_dict()), atol=0, rtol=0)


def test_auto_resume_replaces_a_launch_that_saved_nothing():
    crashed(write(), 1)
    status, out, _ = command("config.yaml", "args.learning_rate=0.05", "--auto-resume")
    assert (status, "Trained for 9 of 9 steps" in out) == (0, True)
