"""Nothing good is deleted and nothing bad is kept: the run folder, its lock, and file systems that can do less."""

import errno
import fcntl
import itertools
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from looptrainer import LoopTrainer
from looptrainer._checkpoint import files, manifest
from tests.harness import stock
from tests.harness.callbacks import calling
from tests.harness.case import isolated, looping
from tests.harness.ranks import forked, on_ranks, on_two_ranks
from tests.harness.runs import (
    SAVING,
    Steps,
    crashed,
    given,
    resumed,
    same_weights,
    scored,
    steps_saved,
    weights_file,
)
from tests.harness.sessions import fed, opened

SIX = SAVING.but(max_steps=6)


def on_each_save(action):
    class OnSave(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            action(Path(args.output_dir, f"checkpoint-{state.global_step}"))

    return lambda: [OnSave()]


# The best checkpoint


@stock.needs("4.42", "_evaluate")
@pytest.mark.parametrize("name", ["reward", "loss"])
def test_the_best_goes_by_what_an_override_of_evaluate_returns(name):
    class Rewarded(LoopTrainer):
        def _evaluate(self, *args, **kwargs):
            return {**super()._evaluate(*args, **kwargs), f"eval_{name}": abs(self.state.global_step - 2.0)}

    steps = Steps()
    case = scored(SIX, [0] * 6).but(metric_for_best_model=name, save_total_limit=1)
    assert steps.held_by(given(case, callbacks=lambda: [steps]).train(Rewarded)) == 2
    assert steps_saved() == [2]


@pytest.mark.parametrize("at_once", [False, True])
def test_the_best_needs_only_its_weights(at_once):
    def prune(newest):
        for folder in Path("out").glob("checkpoint-*"):
            for path in folder.iterdir() if at_once or folder != newest else ():
                if path.name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
                    path.unlink()

    steps = Steps()
    case = given(scored(SIX, [9, 1, 8, 7, 6, 5]), callbacks=lambda: [steps, *on_each_save(prune)()])
    assert steps.held_by(case.but(save_total_limit=1).train(LoopTrainer)) == 2
    assert steps_saved() == [2]


def test_a_checkpoint_whose_optimizer_a_callback_deleted_is_not_resumed_without_it():
    crashed(given(SIX, callbacks=on_each_save(lambda folder: (folder / "optimizer.pt").unlink())), 2)
    with pytest.raises(ValueError, match=r"optimizer\.pt is missing"):
        resumed(SIX)


# Damage


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("half")], ids=["deleted", "rewritten"])
def test_a_kill_inside_on_save_leaves_a_checkpoint_to_resume(harm):
    def edit_and_die(folder):
        if folder.name == "checkpoint-4":
            for name in ("training_args.bin", "config.json"):
                harm(folder / name)
            os.kill(os.getpid(), signal.SIGKILL)

    case = SIX.but(task="causal", save_total_limit=1)
    assert forked(given(case, callbacks=on_each_save(edit_and_die)).train, LoopTrainer) == -signal.SIGKILL
    assert same_weights(resumed(case), case.but(output_dir="whole").train(LoopTrainer))


def with_large_tensor(model):
    model.register_buffer("ballast", torch.rand(2**20))
    return model


@pytest.mark.parametrize("background", [False, True])
def test_one_flipped_bit_is_noticed_wherever_it_lies(background):
    case = SIX.but(wrap=with_large_tensor)
    crashed(case, 2, looping(background_save=background))
    path = weights_file("out/checkpoint-2")
    contents = path.read_bytes()
    for offset in (70_000, 2**20, 3_333_333, len(contents) - 1):
        path.write_bytes(contents[:offset] + bytes([contents[offset] ^ 1]) + contents[offset + 1 :])
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            resumed(case)


def test_a_large_file_is_checked_by_the_sum_that_format_1_has():
    case = SIX.but(wrap=with_large_tensor)
    uninterrupted, folder = case.train(LoopTrainer), Path("out/checkpoint-4")
    manifest.Manifest(2, 1, {}, format=1).listing(folder).write(folder / files.MANIFEST)
    assert "added" not in json.loads((folder / files.MANIFEST).read_text())
    assert same_weights(resumed(case, folder), uninterrupted)


def test_a_checkpoint_that_lost_its_manifest_keeps_its_place_in_the_order():
    crashed(SAVING, 6)
    Path("out/checkpoint-2", files.MANIFEST).unlink()
    steps = Steps()
    resumed(given(SAVING, callbacks=lambda: [steps]))
    assert min(steps.weights) == 7


# The user's files

EXPORTS = ("model-7b.gguf", "model.pt", "model_4bit.safetensors", "optimizer.notes.txt", "scores/dev.json")


def put(folder, names=EXPORTS):
    for name in names:
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text("the user's")


def held(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_they_outlast_a_second_save_of_the_step_and_then_its_rotation():
    case = given(SIX, callbacks=on_each_save(lambda folder: put(folder, ["samples/by-a-callback.txt"])))
    uninterrupted = case.but(max_steps=12, output_dir="whole").train(LoopTrainer)
    crashed(case.but(max_steps=12), 4)
    put("out/checkpoint-4")
    resumed(case.but(max_steps=12, save_total_limit=2), "out/checkpoint-2")
    assert held("out/checkpoint-4") == sorted(EXPORTS)
    assert steps_saved() == [4, 10, 12]
    shutil.rmtree("out/checkpoint-12")
    assert same_weights(resumed(case.but(max_steps=12, save_total_limit=2)), uninterrupted)
    assert steps_saved() == [4, 10, 12]


@pytest.mark.parametrize("name", ["README.md", "pytorch_model-00001-of-00001.bin", "adapter_model.safetensors"])
def test_one_with_a_name_that_trainer_uses_outlasts_later_runs(name):
    crashed(SIX, 2)
    put("out/checkpoint-2", [name])
    for steps in (6, 10):
        resumed(SIX.but(save_total_limit=1, max_steps=steps))
    assert held("out/checkpoint-2") == [name]


def test_a_second_weights_file_of_theirs_is_kept_and_not_loaded():
    uninterrupted = SIX.train(LoopTrainer)
    (other,) = {"model.safetensors", "pytorch_model.bin"} - {weights_file("out/checkpoint-4").name}
    put("out/checkpoint-4", [other])
    resumed(SIX, "out/checkpoint-2")
    assert Path("out/checkpoint-4", other).read_text() == "the user's"
    assert same_weights(resumed(SIX, "out/checkpoint-4"), uninterrupted)


# One writer


@pytest.mark.parametrize("resume", [None, "auto"])
@pytest.mark.parametrize("same_process", [False, True])
def test_a_second_trainer_is_refused_before_its_first_step(same_process, resume):
    def intrude():
        trainer = SIX.build(LoopTrainer)
        with pytest.raises(ValueError, match=rf"Another run is using .*out \(process {first}"):
            trainer.train(resume)
        assert trainer.state.global_step == 0

    codes, first = [], os.getpid()
    callback = calling("on_step_begin", 3, lambda: codes.append(intrude() or 0 if same_process else forked(intrude)))
    given(SIX, callbacks=lambda: [callback]).train(LoopTrainer)
    assert (codes, sorted(os.listdir("out"))) == ([0], ["checkpoint-2", "checkpoint-4", "checkpoint-6"])


def test_trainers_that_save_nothing_may_share_a_folder():
    quiet, inner = SIX.but(save_strategy="no"), []
    callback = calling("on_step_begin", 3, lambda: inner.append(quiet.build(LoopTrainer).train().global_step))
    given(quiet, callbacks=lambda: [callback]).train(LoopTrainer)
    assert inner == [6]


def without_locks(patch, code=errno.ENOLCK):
    def flock(*args):
        raise OSError(code, os.strerror(code))

    patch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_dead_run_s_lock_does_not_block_even_while_its_worker_lives(has_locks, monkeypatch):
    def die():
        if (worker := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        Path("worker").write_text(str(worker))
        os.kill(os.getpid(), signal.SIGKILL)

    if not has_locks:
        without_locks(monkeypatch)
    if (child := os.fork()) == 0:  # Not `forked`, which would wait for the worker too.
        try:
            given(SIX, callbacks=lambda: [calling("on_step_begin", 3, die)]).train(LoopTrainer)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    try:
        assert resumed(SIX).state.global_step == 6
    finally:
        os.kill(int(Path("worker").read_text()), signal.SIGKILL)


def test_without_locks_a_second_trainer_on_the_same_machine_is_still_refused(monkeypatch):
    without_locks(monkeypatch, errno.ENOTSUP)
    test_a_second_trainer_is_refused_before_its_first_step(same_process=False, resume=None)


def test_nodes_that_save_each_for_itself_may_share_a_folder():
    def work(rank):
        case = SAVING.but(rows=48, save_on_each_node=True, save_total_limit=1)
        uninterrupted = case.but(output_dir="whole").train(LoopTrainer)
        crashed(case, 5)
        return same_weights(resumed(case), uninterrupted)

    assert on_two_ranks(work, nodes=2) == [True, True]


# File systems that can do less


def like_a_bucket(patch, renames_files):
    def refusing(rename):
        def refuse(source, target, **options):
            if not renames_files or os.path.isdir(source):
                raise OSError(errno.ENOTSUP, "Operation not supported")
            rename(source, target, **options)

        return refuse

    def fsync(descriptor):
        raise OSError(errno.EBADF, "Bad file descriptor")

    for name in ("rename", "replace"):
        patch.setattr(os, name, refusing(getattr(os, name)))
    patch.setattr(os, "fsync", fsync)
    without_locks(patch, errno.ENOSYS)


@pytest.mark.skipif(stock.between("4.36", "4.39"), reason="Trainer itself renames on these releases")
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("renames_files", [True, False])
def test_a_bucket_mount(renames_files, background, monkeypatch):
    case, base = (
        scored(SIX, [9, 1, 8, 7, 6, 5]).but(save_total_limit=3),
        looping(background_save=background, eval_csv="e.csv"),
    )
    uninterrupted = case.but(output_dir="whole").train(base)
    like_a_bucket(monkeypatch, renames_files)
    crashed(case, 2, base)
    put("out/checkpoint-2")
    crashed(case, 4, base)  # It saves steps 1 and 2 again.
    assert same_weights(resumed(case, base=base), uninterrupted)
    assert sorted(os.listdir("out")) == ["checkpoint-2", "checkpoint-5", "checkpoint-6"]
    assert set(EXPORTS) < set(held("out/checkpoint-2"))
    with isolated():
        session = fed(opened(SIX), [SIX.data()])
        for _ in range(2):
            session.save_state("state")
        session.export_weights("export")
        opened(SIX).load_state("state")
    assert os.listdir("export") == ["model.safetensors"]


@pytest.mark.skipif(stock.between("4.36", "4.39"), reason="Trainer itself renames on these releases")
def test_a_kill_at_any_moment_of_saving_a_step_again_without_renames(monkeypatch):
    case = SIX.but(max_steps=3, save_total_limit=1)
    uninterrupted = case.but(output_dir="whole").train(LoopTrainer)
    crashed(case.but(output_dir="first"), 2)
    like_a_bucket(monkeypatch, renames_files=False)

    def save_again(count):
        changes = itertools.count(1)

        def audit(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            if (writes or event in ("os.mkdir", "os.remove", "os.rmdir")) and next(changes) == count:
                os.kill(os.getpid(), signal.SIGKILL)

        class Again(LoopTrainer):
            def run_step(self, run, window):
                sys.addaudithook(audit)
                self._save_checkpoint(run.model, None)
                os._exit(0)

        resumed(case, base=Again)

    for count in itertools.count(1, 3):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("first", "out")
        code = forked(save_again, count)
        assert same_weights(resumed(case), uninterrupted), count
        if code == 0:
            break
    assert count > 30


@pytest.mark.parametrize(("background", "ranks"), [(False, 1), (True, 1), (True, 2)])
def test_a_full_disk_is_named_with_the_folder_and_the_last_good_checkpoint(background, ranks, monkeypatch):
    save = torch.save

    def onto_a_full_disk(state, path, *args, **kwargs):
        save(state, path, *args, **kwargs)
        if isinstance(state, dict) and "param_groups" in state and "checkpoint-4" in str(path):
            os.truncate(path, 100)
            save(state, "/dev/full")  # This raises on some releases of torch only.

    def work(rank):
        with pytest.raises(OSError, match=r"No space left .* out\. Step 4 .* checkpoint is out/checkpoint-2") as caught:
            SIX.but(save_total_limit=1).train(looping(background_save=background))
        return caught.value.errno, steps_saved()

    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    monkeypatch.setattr(torch, "save", onto_a_full_disk)
    assert on_ranks(ranks, work) == [(errno.ENOSPC, [2])] * ranks


@pytest.mark.parametrize("limit", [None, 100])
def test_a_save_reads_and_writes_no_more_when_many_checkpoints_are_kept(limit, monkeypatch):
    calls, totals = itertools.count(), {}

    def counted(function):
        return lambda *args, **kwargs: (next(calls), function(*args, **kwargs))[1]

    for name in ("stat", "lstat", "scandir"):
        monkeypatch.setattr(os, name, counted(getattr(os, name)))
    case = scored(SAVING.but(max_steps=30, save_total_limit=limit), [1] + [9] * 29)
    given(case, callbacks=on_each_save(lambda folder: totals.update({folder.name: next(calls)}))).train(LoopTrainer)
    early, late = (totals[f"checkpoint-{step + 1}"] - totals[f"checkpoint-{step}"] for step in (4, 28))
    if not stock.since("5.2") or limit is None:
        assert late <= early
    assert late <= early + 5
    assert manifest.read(Path("out/checkpoint-30")).earlier == {}


# Requeued jobs


@pytest.mark.parametrize("ranks", [1, 2])
def test_auto_starts_afresh_and_then_resumes(ranks):
    def work(rank):
        uninterrupted = SIX.but(drive=lambda trainer: trainer.train("auto"), output_dir="whole").train(LoopTrainer)
        crashed(SIX, 3)
        return same_weights(resumed(SIX, "auto"), uninterrupted), steps_saved("whole")

    assert on_ranks(ranks, work) == [(True, [2, 4, 6])] * ranks


def test_auto_never_starts_afresh_over_damaged_work():
    crashed(SIX, 2)
    os.truncate(weights_file("out/checkpoint-2"), 10)
    with pytest.raises(ValueError, match="No complete checkpoint is left"):
        resumed(SIX, "auto")
