"""Starting, watching, stopping and resuming."""

import csv
import dataclasses
import gc
import json
import os
import random
import shutil
import signal
import sys
import threading
import traceback
import weakref
from pathlib import Path

import pytest
import torch

from looptrainer._checkpoint.lock import locked
from looptrainer.finetune import FinetuneConfig, FinetuneJob, _base
from looptrainer.finetune._data.collators import text_batch
from tests.harness import jobs
from tests.harness.jobs import config, finished, jsonl, same_weights, stop_at, sums
from tests.harness.ranks import forked, on_two_ranks

NOISY = {"lora_dropout": 0.2, "max_steps": 11, "eval_steps": 2, "warmup_ratio": 0.3}  # That is more than an epoch.


def metrics(folder):
    with Path(folder, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_progress(model):
    seen = finished(config(model, eval_steps=4, max_steps=None, epochs=1))
    assert list(dict.fromkeys(each.state for each in seen)) == ["loading", "training", "completed"]
    last, rows = seen[-1], metrics("out")
    assert (last.step, last.total_steps, last.epoch, last.eta, last.error) == (9, 9, 1, 0, None)
    assert last.tokens == jobs.dry_run(model, "rows.jsonl")["tokens"]["total"] == int(rows[-1]["tokens"])
    assert [row["step"] for row in rows if row["eval_loss"]] == ["0", "4", "8", "9"]
    for step, row in enumerate(rows[1:], 1):
        now = next(each for each in seen if each.step == step)
        assert [now.loss, now.learning_rate, now.grad_norm] == [
            float(row[key]) for key in list(row)[2:6] if key != "eval_loss"
        ]
        assert now.eval_loss == float(rows[(step - 1) // 4 * 4]["eval_loss"])
        assert min(now.tokens_per_second, now.elapsed) > 0
    assert last.eval_loss < float(rows[0]["eval_loss"])
    assert Path("out/loss.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(dataclasses.FrozenInstanceError):
        last.step = 0


@pytest.mark.parametrize("step", [1, 4, 6])
def test_a_stopped_job_resumes_exactly(model, step):
    finished(config(model, output_dir="whole", **NOISY))
    stopped = finished(config(model, **NOISY), stop_at(step))[-1]
    assert (stopped.state, stopped.step, Path(f"out/checkpoint-{step}").is_dir()) == ("stopped", step, True)
    assert not same_weights("out", "whole")
    seen = finished(config(model, **NOISY))
    assert same_weights("out", "whole")
    assert metrics("out") == metrics("whole")
    first = next(each for each in seen if each.state == "training")
    assert (first.step, first.total_steps, first.tokens, first.loss) == (step, 11, stopped.tokens, stopped.loss)
    assert min(first.eta, first.eval_loss) > 0


def test_a_job_on_a_mixture_of_experts_resumes_exactly():
    model = jobs.save_language_model("experts", "mixtral", num_local_experts=3, num_key_value_heads=2)
    settings = {"method": "full", "max_steps": 4}
    finished(config(model, output_dir="whole", **settings))
    finished(config(model, **settings), stop_at(2))
    finished(config(model, **settings))
    assert same_weights("out", "whole")


def test_the_eta_after_a_resume_goes_by_the_steps_of_this_run(model, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("looptrainer.finetune._callback.time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def etas(seconds, *callbacks):
        def collate(rows):
            now[0] += seconds / 2
            return text_batch(rows, 0)

        seen = finished(config(model, jsonl(sums(30)), data_collator=collate), *callbacks)
        return {each.step: each.eta for each in seen if each.state == "training"}

    before, after = etas(100, stop_at(3)), etas(10)
    assert after[3] == before[3] == pytest.approx(3 * 100, rel=0.4)
    assert after[5] == pytest.approx(10, rel=0.6)


def test_a_stop_during_an_evaluation_is_not_final(model):
    def stop(job, progress):
        if progress.message == "Evaluating" and progress.step:
            job.stop()

    finished(config(model, output_dir="whole", **NOISY))
    assert finished(config(model, **NOISY), stop)[-1].step == 2
    assert finished(config(model, **NOISY))[-1].state == "completed"
    assert same_weights("out", "whole")


def test_a_killed_job_resumes_exactly(model):
    def kill(job, progress):
        if progress.step == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    finished(config(model, output_dir="whole", **NOISY))
    assert forked(finished, config(model, save_steps=3, **NOISY), kill) == -signal.SIGKILL
    assert {"Resuming from step 3", "Resuming from step 4"} & {
        each.message for each in finished(config(model, **NOISY))
    }
    assert same_weights("out", "whole")
    assert metrics("out") == metrics("whole")


def test_a_cancelled_job_writes_no_model_and_keeps_its_checkpoints(model):
    last = finished(config(model, save_steps=2), stop_at(4, save=False), stop_at(4))[-1]
    assert (last.state, last.step) == ("cancelled", 4)
    assert [path.name for path in Path("out").iterdir() if path.name.startswith(("check", "adapter"))] == [
        "checkpoint-2"
    ]


@pytest.mark.parametrize("save", [True, False])
@pytest.mark.parametrize("moment", ["Loading the tok", "Reading", "Loading /", "Evaluating"])
def test_a_stop_before_the_first_step(model, moment, save):
    seen = finished(config(model), lambda job, progress: progress.message.startswith(moment) and job.stop(save))
    assert seen[-2].message.startswith(moment)
    assert (seen[-1].state, seen[-1].step) == ("stopped" if save else "cancelled", 0)
    assert not [*Path("out").glob("*.safetensors"), *Path("out").glob("checkpoint*")]


def test_a_stop_does_not_wait_for_a_download(model, monkeypatch):
    begun, over = threading.Event(), threading.Event()
    monkeypatch.setattr(_base.PretrainedSource, "_download", lambda self: begun.set() or over.wait(120))
    with FinetuneJob(config(model)) as job:
        job.start()
        assert begun.wait(60)
        job.stop()
        assert job.wait(60).state == "stopped"
    over.set()


def test_a_stop_cuts_the_loading_of_weights_short(model):
    job, made = FinetuneJob(config(model)), []
    with torch.nn.modules.module.register_module_parameter_registration_hook(lambda *_: made.append(1) or job.stop()):
        assert job.start().wait().state == "stopped"
    assert made == [1]


def test_a_second_start_is_refused_and_a_second_job_waits(model):
    reached, go_on = threading.Event(), threading.Event()
    with FinetuneJob(config(model)) as job, FinetuneJob(config(model, output_dir="other")) as other:
        job.on_progress(lambda progress: progress.step == 2 and (reached.set(), go_on.wait(120)))
        with pytest.raises(RuntimeError, match="not been started"):
            job.wait()
        job.start()
        assert reached.wait(60)
        with pytest.raises(RuntimeError, match="is running"):
            job.start()
        with pytest.raises(TimeoutError):
            other.start().wait(0.3)
        assert other.progress.message.startswith("Waiting for another job")
        job.stop()
        go_on.set()
        assert (job.wait().state, other.wait().state) == ("stopped", "completed")
        assert job.start().wait().state == "completed"
    assert same_weights("out", "other")


def test_callbacks_can_do_no_harm(model, caplog):
    harms = [
        lambda job, progress: 1 / 0,
        lambda job, progress: sys.exit(1),
        lambda job, progress: job.wait(),
        lambda job, progress: job.start(),
        lambda job, progress: (random.random(), torch.rand(1)),
    ]
    finished(config(model, output_dir="whole", **NOISY))
    assert finished(config(model, **NOISY), *harms)[-1].state == "completed"
    assert same_weights("out", "whole")
    assert caplog.text.count("A progress callback raised") == 4


def broken_collator(rows):
    raise KeyError("no batch today")


@pytest.fixture
def models(monkeypatch):
    """Weak references to the weights of those loaded."""
    found, load = [], _base.PretrainedSource.weights

    def noting(self, **options):
        model = load(self, **options)
        found.append(weakref.ref(model.get_input_embeddings().weight))
        return model

    monkeypatch.setattr(_base.PretrainedSource, "weights", noting)
    gc.disable()
    yield found
    gc.enable()


def test_a_failure_keeps_its_traceback_and_not_the_model(model, models):
    job = FinetuneJob(config(model, data_collator=broken_collator)).start()
    with pytest.raises(KeyError, match="no batch today") as caught:
        job.wait()
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "broken_collator"
    assert (job.progress.state, "in broken_collator" in job.progress.error) == ("failed", True)
    assert [each() for each in models] == [None]


def test_a_failure_does_not_pass_the_end_of_the_block_in_silence(model):
    failed = threading.Event()
    job = FinetuneJob(config(model, "none.jsonl"))
    job.on_progress(lambda progress: progress.error and failed.set())
    with pytest.raises(ValueError, match="There is no file"), job.start():
        failed.wait(60)


def test_leaving_the_block_saves_and_frees_the_model(model, models):
    training = threading.Event()
    with FinetuneJob(config(model, max_steps=100_000)) as job:
        job.on_progress(lambda progress: progress.step and training.set())
        job.start()
        assert training.wait(60)
    assert (job.progress.state, Path("out/adapter_config.json").exists()) == ("stopped", True)
    assert [each() for each in models] == [None]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def test_another_run_is_not_resumed_or_overwritten(model):
    finished(config(model, max_steps=1))
    before = contents("out")
    for changed, message in [
        (config(model, lora_rank=4), r"has a run with lora_rank 16 \(now 4\)"),
        (config(model, jsonl(sums(41), "more.jsonl")), "has a run on other examples"),
        (config(jobs.save_language_model("other", initializer_range=0.2)), "has a run with model"),
        (config(model, output_dir=model), "where the job may replace it"),
        (config(model, output_dir="other"), "that is not from a job"),
        (config("out", output_dir="next", lora_rank=4), "is an adapter, which keeps its own settings"),
    ]:
        with pytest.raises(ValueError, match=message):
            finished(changed)
    assert contents("out") == before
    Path("out/finetune.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(ValueError, match="from a newer looptrainer"):
        finished(config(model))


def test_a_folder_has_one_job_at_a_time(model):
    Path("out").mkdir()
    with locked(Path("out")), pytest.raises(ValueError, match="Another run is using"):
        finished(config(model))


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_resumes(version):
    shutil.copytree(Path(__file__).parents[1] / "formats" / f"finetune-{version}", ".", dirs_exist_ok=True)
    seen = finished(FinetuneConfig(model="model", data="rows.jsonl", output_dir="out", max_steps=4, lora_rank=2))
    assert "Resuming from step 2" in [each.message for each in seen]
    assert [row["step"] for row in metrics("out")] == ["1", "2", "3", "4"]


def test_two_processes_stop_together_and_resume_exactly(model):
    whole, parted = config(model, output_dir="whole", **NOISY), config(model, **NOISY)

    def run(rank):
        stopped = finished(parted, *[stop_at(2)] * rank)[-1]
        return stopped.state, stopped.step, finished(parted)[-1].tokens, finished(whole)[-1].tokens

    first, second = on_two_ranks(run)
    assert first == second == ("stopped", first[1], first[3], first[3])
    assert same_weights("out", "whole")


def test_a_stop_or_a_fault_on_one_process_ends_the_loading_on_both(model):
    usual = config(model)

    def run(rank):
        stopped = finished(usual, lambda job, progress: rank and progress.message.startswith("Read") and job.stop())
        with pytest.raises(ValueError, match="There is no file"):
            finished(dataclasses.replace(usual, data="none.jsonl") if rank else usual)
        return stopped[-1].state

    assert on_two_ranks(run) == ["stopped"] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 1, "max_steps": 2}, "epochs or max_steps"),
        ({"learning_rate": "1e-4"}, "learning_rate must be a number above 0, not '1e-4'"),
        ({"batch_size": True}, "batch_size must be a whole number"),
        ({"data": []}, "data must be a name or a path"),
        ({"columns": {"promt": "a"}}, "Did you mean 'prompt'"),
        ({"method": "full", "load_in_4bit": True}, "Only method 'lora' can have load_in_4bit"),
        ({"use_loftq": True}, "set load_in_4bit too"),
        ({"report_to": "mlflow"}, "report_to must be tensorboard, wandb"),
        ({"encoding": "hex"}, "encoding must be"),
        ({"hub_token": b"secret"}, r"hub_token must be a text that is not empty\.$"),
    ],
)
def test_a_wrong_config(settings, message):
    with pytest.raises(ValueError, match=message):
        FinetuneConfig(**{"model": "m", "data": "d", **settings})
