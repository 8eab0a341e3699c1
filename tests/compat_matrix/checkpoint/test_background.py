"""`background_save`: the same files, written while training goes on."""

import json
import os
import threading
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from looptrainer import LoopTrainer
from looptrainer._checkpoint import validation
from looptrainer._checkpoint.background import StagingBuffers
from looptrainer._checkpoint.manager import CheckpointManager
from tests.harness.callbacks import calling
from tests.harness.case import looping
from tests.harness.differential import read_folder
from tests.harness.ranks import on_ranks
from tests.harness.runs import (
    SAVING,
    assert_resumes_exactly,
    await_writer,
    given,
    resumed,
    same_weights,
    scored,
    steps_saved,
)
from tests.harness.tasks import with_lora

Background = looping(background_save=True)


@pytest.fixture
def gate(monkeypatch):
    """A semaphore that each writer thread waits for."""
    permits, complete = threading.Semaphore(0), CheckpointManager._complete

    def waiting(self, *args):
        assert threading.current_thread() is threading.main_thread() or permits.acquire(timeout=30)
        complete(self, *args)

    monkeypatch.setattr(CheckpointManager, "_complete", waiting)
    return permits


class OneStepLater(TrainerCallback):
    """Lets a writer start only when the next update has changed the weights."""

    def __init__(self, gate):
        self.gate, self.announced = gate, []

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % 2 and state.global_step > 1:
            assert state.global_step - 1 not in steps_saved()
            self.gate.release()
        if state.global_step == state.max_steps:
            self.gate.release()

    def on_save(self, args, state, control, **kwargs):
        self.announced.append((state.global_step, validation.fault(Path(f"out/checkpoint-{state.global_step}"))))


@pytest.mark.parametrize(
    ("task", "wrap", "options"),
    [
        ("plain", SAVING.wrap, {}),
        ("seq2seq", SAVING.wrap, {}),  # It has tied weights.
        ("causal", with_lora, {}),
        (
            "classifier",
            lambda model: (model.bert.embeddings.requires_grad_(False), model)[1],
            {"save_trainable_only": True},
        ),
    ],
)
def test_the_same_files_although_training_has_gone_on(task, wrap, options, gate):
    case = SAVING.but(task=task, wrap=wrap, max_steps=6)
    case.train(looping(**options))
    os.rename("out", "direct")
    watcher = OneStepLater(gate)
    given(case, callbacks=lambda: [watcher]).train(looping(background_save=True, **options))
    assert read_folder("out") == read_folder("direct")
    assert watcher.announced == [(2, None), (4, None), (6, None)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_resuming_is_exact(ranks):
    on_ranks(ranks, lambda rank: assert_resumes_exactly(SAVING.but(save_steps=3), Background).state.global_step)


def test_the_best_is_loaded_and_kept():
    case = scored(SAVING.but(max_steps=6, save_total_limit=1), [9, 8, 7, 1, 6, 5])
    assert same_weights(case.train(Background), case.but(output_dir="direct").train(LoopTrainer))
    assert steps_saved() == [4]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_writer_s_error_is_raised_at_the_next_step(ranks, monkeypatch):
    case, save = SAVING.but(save_steps=3, save_total_limit=1, rows=24 * ranks), torch.save

    def failing(state, path, *args, **kwargs):
        if "checkpoint-6/optimizer" in str(path) and threading.current_thread() is not threading.main_thread():
            raise OSError("No space left on device")
        save(state, path, *args, **kwargs)

    def drive(trainer):
        trainer.add_callback(calling("on_step_begin", 6, await_writer))
        with monkeypatch.context() as patch, pytest.raises((OSError, RuntimeError), match="No space left"):  # noqa: PT012
            patch.setattr(torch, "save", failing)
            trainer.train()
        assert trainer.state.global_step in (6, 7)

    def work(rank):
        uninterrupted = case.but(output_dir="whole").train(Background)
        case.but(drive=drive).train(Background)
        assert rank or os.listdir("out") == ["checkpoint-3"]
        assert same_weights(resumed(case, base=Background), uninterrupted)

    on_ranks(ranks, work)


def test_a_subclass_s_own_way_of_saving_is_not_put_off(gate):
    class Own(Background):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            assert {"model.safetensors", "pytorch_model.bin"} & set(os.listdir(output_dir))

    given(SAVING.but(task="causal", max_steps=4), callbacks=lambda: [OneStepLater(gate)]).train(Own)
    assert steps_saved() == [2, 4]


def test_the_configuration_is_that_of_the_saved_step(gate):
    class Stamps(Background):
        def optimizer_step(self, run, window):
            super().optimizer_step(run, window)
            self.model.config.stamp = self.state.global_step + 1

    given(SAVING.but(task="causal", max_steps=4), callbacks=lambda: [OneStepLater(gate)]).train(Stamps)
    assert json.loads(Path("out/checkpoint-2/config.json").read_text())["stamp"] == 2


def test_one_copy_serves_every_save():
    copies, weight = StagingBuffers(), torch.arange(6.0).reshape(2, 3)
    first = copies.take({"weight": weight, "tied": weight.T})
    assert first["weight"].data_ptr() == first["tied"].data_ptr() != weight.data_ptr()
    copies.recycle()
    second = copies.take({"weight": weight + 1})
    assert second["weight"].data_ptr() == first["weight"].data_ptr()
    assert torch.equal(second["weight"], weight + 1)
    assert copies.take({"sparse": weight.to_sparse()}) is None
