"""A save is all or nothing; and which checkpoint is resumed, kept and loaded as the best."""

import errno
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from looptrainer import LoopTrainer
from looptrainer._checkpoint import files, manifest, validation
from looptrainer._utils import disk
from tests.harness import stock
from tests.harness.callbacks import calling
from tests.harness.case import looping
from tests.harness.ranks import forked, on_two_ranks
from tests.harness.runs import (
    SAVING,
    Steps,
    await_writer,
    crashed,
    given,
    history,
    resumed,
    same_weights,
    scored,
    steps_saved,
    weights_file,
)

SHORT = SAVING.but(max_steps=6, save_total_limit=1)


class Extras(LoopTrainer):
    """Writes a file by the final path before Trainer's save and one after it, and needs both to resume."""

    files = ("before.txt", "after.txt")

    def _save_checkpoint(self, model, trial, *args, **kwargs):
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        if "before.txt" in self.files:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "before.txt").write_text("whole")
        super()._save_checkpoint(model, trial, *args, **kwargs)
        assert (folder / "trainer_state.json").exists()
        with (folder / "after.txt").open("w") as file:
            os.makedirs(folder / "more", exist_ok=True)  # A kill here finds the file still empty.
            file.write("whole")

    def init_state(self, run):
        super().init_state(run)
        if run.checkpoint:
            assert {Path(run.checkpoint, name).read_text() for name in self.files} == {"whole"}


class OnlyAfter(Extras):
    files = ("after.txt",)


class Twice(Extras):
    """Saves each checkpoint over itself."""

    def run_step(self, run, window):
        super().run_step(run, window)
        if self.state.global_step % 2 == 0:
            self._save_checkpoint(run.model, None)


def failing_at_operation(count, base, fail):
    """Train, and call `fail` at the `count`th change to the file system from step 4 on."""
    changes = itertools.count(1)

    def audit(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")) and next(changes) == count:
            fail()

    callbacks = [calling("on_step_end", 4, lambda: (await_writer(), sys.addaudithook(audit)))]
    try:
        crashed(given(SHORT, callbacks=lambda: callbacks), 4, base)
    except OSError:
        os._exit(3)
    os._exit(0 if next(changes) <= count else 4)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("base", "fail"),
    [
        (LoopTrainer, kill),
        (Twice, kill),
        (looping(OnlyAfter, background_save=True), kill),
        (Extras, full_disk),
    ],
    ids=["killed", "killed saving twice", "killed in the background", "full disk"],
)
def test_a_failure_at_any_file_operation_leaves_a_complete_checkpoint(base, fail):
    uninterrupted = SHORT.but(output_dir="whole").train(base)
    starts = []
    for count in itertools.count(1):
        shutil.rmtree("out", ignore_errors=True)
        code = forked(failing_at_operation, count, base, fail)
        assert code in ((0, -signal.SIGKILL) if fail is kill else (0, 3, 4))
        if base is LoopTrainer:  # Even Trainer's way of finding a checkpoint works.
            assert validation.fault(Path(get_last_checkpoint("out"))) is None
        steps = Steps()
        again = resumed(given(SHORT, callbacks=lambda steps=steps: [steps]), base=base)
        assert same_weights(again, uninterrupted), count
        assert history(again) == history(uninterrupted), count
        assert sorted(os.listdir("out")) == ["checkpoint-6"]
        starts.append(min(steps.weights) - 1)
        if code == 0:
            break
    assert set(starts) == {2, 4}
    assert fail is full_disk or starts == sorted(starts)  # Once a save is committed, it is never lost again.


def test_files_are_synced_before_they_count_and_the_old_checkpoint_goes_last(monkeypatch):
    synced, sync = [], disk.sync

    def noting(path):
        synced.append((path.name, steps_saved()))
        sync(path)

    monkeypatch.setattr(disk, "sync", noting)
    SHORT.but(max_steps=4).train(LoopTrainer)
    staged = {name for name, saved in synced if saved == [2]}
    assert {*os.listdir("out/checkpoint-4"), "checkpoint-4", f".{files.MANIFEST}.partial"} - {files.MANIFEST} <= staged
    assert ("out", [2, 4]) in synced


def test_a_subclass_may_write_the_whole_checkpoint_itself_or_none():
    class Own(LoopTrainer):
        def _save_checkpoint(self, *args, **kwargs):
            if self.state.global_step != 6:
                Trainer._save_checkpoint(self, *args, **kwargs)

    case = SAVING.but(max_steps=6)
    uninterrupted = case.train(Own)
    assert sorted(os.listdir("out")) == ["checkpoint-2", "checkpoint-4"]
    assert manifest.read(Path("out/checkpoint-4")).files.keys() > {"looptrainer_state.safetensors"}
    assert same_weights(resumed(case, base=Own), uninterrupted)


def test_callbacks_may_add_and_delete_files():
    class Editing(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if control.should_save:
                os.makedirs(f"out/checkpoint-{state.global_step}", exist_ok=True)
                Path(f"out/checkpoint-{state.global_step}/early.txt").write_text("kept")

        def on_save(self, args, state, control, **kwargs):
            assert validation.fault(Path(f"out/checkpoint-{state.global_step}")) is None
            os.remove(f"out/checkpoint-{state.global_step}/training_args.bin")

    uninterrupted = given(SAVING, callbacks=lambda: [Editing()]).train(LoopTrainer)
    assert Path("out/checkpoint-4/early.txt").read_text() == "kept"
    assert same_weights(resumed(SAVING, "out/checkpoint-4"), uninterrupted)


def test_a_save_outside_of_train():
    SAVING.but(max_steps=2, drive=lambda t: (t.train(), t._save_checkpoint(t.model, None))).train(LoopTrainer)
    assert resumed(SAVING.but(max_steps=3), "out/checkpoint-2").state.global_step == 3


# Choosing


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def blank(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    ("writer", "damage"), [*((LoopTrainer, harm) for harm in (truncate, blank, Path.unlink)), (Trainer, truncate)]
)
def test_a_damaged_checkpoint_is_refused_by_name_or_passed_over(writer, damage, caplog):
    case = SAVING.but(max_steps=6)
    uninterrupted = case.but(output_dir="whole").train(writer)
    crashed(case.but(output_dir="first"), 4, writer)
    for name in os.listdir("first/checkpoint-4"):
        if damage is Path.unlink and name in (files.MANIFEST, "training_args.bin"):
            continue
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("first", "out")
        damage(Path("out/checkpoint-4", name))
        with pytest.raises(ValueError, match=f"checkpoint-4 can't be resumed: {name} is"):
            resumed(case, "out/checkpoint-4")
        caplog.clear()
        assert same_weights(resumed(case), uninterrupted)
        assert f"checkpoint-2. Passed over checkpoint-4: {name} is" in caplog.text


def test_without_its_manifest_a_checkpoint_is_taken_as_it_is():
    uninterrupted = SAVING.train(LoopTrainer)
    for name in (files.MANIFEST, "training_args.bin"):
        Path("out/checkpoint-8", name).unlink()
    assert same_weights(resumed(SAVING, "out/checkpoint-8"), uninterrupted)


def test_trainer_s_checkpoint_without_its_optimizer_is_refused_until_the_scheduler_goes_too():
    crashed(SAVING, 2, Trainer)
    os.remove("out/checkpoint-2/optimizer.pt")
    with pytest.raises(ValueError, match=r"optimizer\.pt is missing .* delete scheduler\.pt too"):
        resumed(SAVING, "out/checkpoint-2")
    os.remove("out/checkpoint-2/scheduler.pt")
    assert resumed(SAVING, "out/checkpoint-2").lr_scheduler.last_epoch == 10


def test_a_newer_manifest_is_not_passed_over():
    crashed(SAVING, 4)
    Path("out/checkpoint-4", files.MANIFEST).write_text(json.dumps({"format": 3}))
    with pytest.raises(ValueError, match=r"has format 3.*Upgrade looptrainer"):
        resumed(SAVING)


@pytest.mark.parametrize(("checkpoint", "message"), [(True, "No valid checkpoint"), ("nowhere", "no such folder")])
def test_nothing_to_resume(checkpoint, message):
    with pytest.raises(ValueError, match=message):
        resumed(SAVING, checkpoint)


@pytest.mark.parametrize(("older", "newer"), list(itertools.product([LoopTrainer, Trainer], repeat=2)))
def test_the_run_that_saved_last_is_resumed(older, newer, caplog):
    uninterrupted = SAVING.but(output_dir="whole").train(newer)
    SAVING.but(seed=5).train(older)
    crashed(SAVING, 4, newer)
    assert same_weights(resumed(SAVING), uninterrupted)
    assert "checkpoint-12: it is from an earlier run" in caplog.text


@pytest.mark.parametrize("older", [LoopTrainer, Trainer])
def test_an_older_run_never_stands_in_for_a_damaged_one(older):
    SAVING.but(seed=5).train(older)
    crashed(SAVING.but(save_steps=5), 5)
    truncate(Path("out/checkpoint-5/optimizer.pt"))
    with pytest.raises(ValueError, match=r"No complete checkpoint is left.*checkpoint-5: optimizer\.pt is damaged"):
        resumed(SAVING)


def test_trainer_s_checkpoints_keep_their_order_when_a_copy_scrambles_the_times():
    crashed(SAVING, 6, Trainer)
    os.utime("out/checkpoint-6/trainer_state.json", (0, 0))
    steps = Steps()
    resumed(given(SAVING, callbacks=lambda: [steps]))
    assert min(steps.weights) == 7


# Rotation and the best model


@pytest.mark.parametrize("older", [LoopTrainer, Trainer])
def test_rotation_goes_by_order_of_saving_and_spares_other_folders(older):
    SAVING.but(save_steps=4).train(older)
    others = ["checkpoint-1-copy", "checkpoint-final", "my-checkpoint-3"]
    for name in others:
        Path("out", name).mkdir()
    os.utime("out/checkpoint-4", None)
    crashed(SAVING.but(save_steps=1, save_total_limit=3), 2)
    assert sorted(os.listdir("out")) == sorted([*others, "checkpoint-1", "checkpoint-2", "checkpoint-12"])


@pytest.mark.skipif(stock.since("5.2"), reason="rotation is no method from 5.2")
def test_a_subclass_s_own_rotation_runs_after_the_save():
    seen = []

    class Own(LoopTrainer):
        def _rotate_checkpoints(self, use_mtime=False, output_dir=None):
            seen.append(steps_saved(output_dir))

    SHORT.train(Own)
    assert seen == [[2], [2, 4], [2, 4, 6]]


def loaded_step(case, drive=lambda case: case.train(LoopTrainer), steps=None):
    steps = steps or Steps()
    return steps.held_by(drive(given(case, callbacks=lambda: [steps])))


SIX = SAVING.but(max_steps=6)


@pytest.mark.parametrize(("limit", "kept"), [(1, [2]), (2, [2, 6]), (3, [2, 5, 6])])
def test_the_best_is_kept_and_loaded(limit, kept):
    assert loaded_step(scored(SIX, [9, 1, 8, 7, 6, 5]).but(save_total_limit=limit)) == 2
    assert steps_saved() == kept


@pytest.mark.parametrize(
    ("scores", "best"), [([9, 8, 1, 2, 7, 9], 4), ([1, 8, 9, 4, 9, 3], 6), ([9, 2, 9, 9, 1, 9], 2)]
)
def test_the_best_of_those_saved_is_loaded(scores, best):
    SIX.but(seed=5, save_steps=1).train(LoopTrainer)  # This leaves another run's checkpoint for every step.
    assert loaded_step(scored(SIX, scores).but(save_steps=2)) == best
    assert json.loads(Path("out/checkpoint-6/trainer_state.json").read_text())["best_model_checkpoint"] == os.path.join(
        "out", f"checkpoint-{best}"
    )


@pytest.mark.parametrize("writer", [LoopTrainer, Trainer])
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_the_best_is_found_after_the_folder_has_moved(writer, move):
    case, steps = scored(SIX, [9, 1, 8, 7, 6, 5]).but(save_total_limit=2), Steps()
    crashed(given(case, callbacks=lambda: [steps]).but(output_dir="before"), 4, writer)
    move("before", "out")
    assert loaded_step(case, resumed, steps) == 2
    assert steps_saved() == [2, 6]


def test_a_damaged_best_gives_way_to_the_next_best(caplog):
    damage_best = calling("on_step_end", 6, lambda: blank(weights_file("out/checkpoint-2")))
    assert loaded_step(given(scored(SIX, [9, 1, 8, 2, 6, 5]), callbacks=lambda: [damage_best])) == 4
    assert "checkpoint-2, can't be used: " in caplog.text


# Several processes


@pytest.mark.parametrize("background", [False, True])
def test_two_nodes_with_folders_of_their_own_resume_from_the_step_that_both_have(background):
    def work(rank):
        base = looping(Extras, background_save=background)
        case = SAVING.but(save_on_each_node=True, output_dir=f"node-{rank}", rows=48, save_total_limit=2)
        uninterrupted = case.but(output_dir=f"whole-{rank}").train(base)
        crashed(case.but(save_total_limit=None), 5, base)
        assert steps_saved(f"node-{rank}") == [2, 4]
        if rank == 1:
            truncate(Path("node-1/checkpoint-4/optimizer.pt"))
        steps = Steps()
        assert same_weights(resumed(given(case, callbacks=lambda: [steps]), base=base), uninterrupted)
        return min(steps.weights), sorted(os.listdir(f"node-{rank}"))

    assert on_two_ranks(work, nodes=2) == [(3, ["checkpoint-10", "checkpoint-12"])] * 2


def test_two_nodes_that_share_a_folder_write_in_place():
    def work(rank):
        case = SAVING.but(rows=48, save_total_limit=1)
        uninterrupted = case.but(output_dir="whole").train(LoopTrainer)
        crashed(case, 5)
        return same_weights(resumed(case), uninterrupted), steps_saved()

    assert on_two_ranks(work, nodes=2) == [(True, [12])] * 2


def test_every_process_hears_of_a_refusal():
    def work(rank):
        crashed(SAVING, 2)
        if rank == 0:
            os.remove("out/checkpoint-2/rng_state_1.pth")
        torch.distributed.barrier()
        with pytest.raises(ValueError, match=r"rng_state_1\.pth is missing"):
            resumed(SAVING, "out/checkpoint-2")

    on_two_ranks(work)
