"""`register_state`, replacing the data, and declining an update."""

import random
from pathlib import Path

import pytest
import torch
from transformers import Trainer

from looptrainer import LoopTrainer
from tests.harness.oracle import chunks, descend, error, flat, plain_loop, sgd_case, windows_of
from tests.harness.ranks import on_ranks
from tests.harness.tasks import TASKS, collate

SAVING = {"save_strategy": "steps", "save_steps": 1}


class Notebook:
    def __init__(self):
        self.lines = []

    def state_dict(self):
        return {"lines": self.lines}

    def load_state_dict(self, state):
        self.lines = state["lines"]


def noting(when):
    class Noting(LoopTrainer):
        def __init__(self, **arguments):
            self.notes = Notebook()
            self.register_at("__init__")
            super().__init__(**arguments)

        def register_at(self, moment):
            if moment == when:
                self.register_state("notes", self.notes)

        def init_state(self, run):
            super().init_state(run)
            self.register_at("init_state")

        def optimizer_step(self, run, window):
            self.register_at("every step")
            self.notes.lines.append((self.args.process_index, self.state.global_step))
            super().optimizer_step(run, window)

    return Noting


def resuming(case, step, folder="out"):
    return case.but(output_dir="again", drive=lambda trainer: trainer.train(f"{folder}/checkpoint-{step}"))


@pytest.mark.parametrize(("when", "ranks"), [("__init__", 1), ("init_state", 1), ("every step", 1), ("init_state", 2)])
def test_restored_whenever_it_is_registered_and_per_process(when, ranks):
    case = sgd_case("plain", **SAVING, rows=26 * ranks)

    def work(rank):
        case.train(noting(when))
        if ranks > 1:
            torch.distributed.barrier()
        return resuming(case, 2).train(noting(when)).notes.lines

    assert on_ranks(ranks, work) == [[(rank, step) for step in range(6)] for rank in range(ranks)]


def test_trainer_resumes_such_a_checkpoint_and_the_other_way_round(caplog):
    case = sgd_case("plain", **SAVING, rows=22).healthy()  # Trainer's resume may lose a short window.
    uninterrupted = case.train(noting("init_state"))
    assert torch.equal(flat(resuming(case, 1).train(Trainer).model), flat(uninterrupted.model))
    assert resuming(case, 2, "again").but(output_dir="third").train(noting("init_state")).notes.lines[0] == (0, 2)
    assert "no state for 'notes'" in caplog.text


def test_state_that_nobody_claims_is_carried_on():
    case = sgd_case("plain", **SAVING)
    case.train(noting("init_state"))
    resuming(case, 2).train(LoopTrainer)
    assert [step for _, step in resuming(case, 5, "again").train(noting("init_state")).notes.lines] == [0, 1, 5]


def test_a_damaged_file_is_named():
    case = sgd_case("plain", **SAVING)
    case.train(noting("init_state"))
    file = Path("out/checkpoint-2/looptrainer_state.safetensors")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"looptrainer_state\.safetensors is damaged"):
        resuming(case, 2).train(noting("init_state"))


def test_a_reused_folder_keeps_no_stale_state():
    case = sgd_case("plain", **SAVING)
    case.train(noting("init_state"))
    case.train(LoopTrainer)
    assert [step for _, step in resuming(case, 5).train(noting("init_state")).notes.lines] == [5]


OTHER = TASKS["causal"].rows(40, seed=7)


class Switching(LoopTrainer):
    """Moves to other data for good, after the first update."""

    other = None

    def choose(self, run):
        if self.state.global_step >= 1:
            self.other = self.other or torch.utils.data.DataLoader(OTHER, 4, collate_fn=collate)
            run.dataloader = self.other

    def windows(self, run):
        self.choose(run)  # A resumed run has to switch too.
        for window in super().windows(run):
            yield window
            self.choose(run)


def test_data_replaced_between_windows():
    case = sgd_case("causal", max_steps=9, **SAVING)
    batches = chunks(OTHER, 4)
    # The first epoch keeps its length of seven batches; later ones have the new data's ten.
    windows = [windows_of(case)[0], batches[:3], batches[3:4], *chunks(batches, 3), *chunks(batches, 3)[:2]]
    uninterrupted = case.train(Switching)
    assert error(case, uninterrupted.model, plain_loop(case, windows)[0]) < 1e-5
    for step in (2, 3, 5, 8):
        assert torch.equal(flat(resuming(case, step).train(Switching).model), flat(uninterrupted.model)), step


def test_data_drawn_at_random_for_each_epoch_resumes_exactly():
    class Sampling(LoopTrainer):
        def run_epoch(self, run):
            run.dataloader = torch.utils.data.DataLoader(random.sample(OTHER, 9), 4, collate_fn=collate)
            super().run_epoch(run)

    case = sgd_case("causal", max_steps=4, dropout=0.2, **SAVING)
    uninterrupted = case.train(Sampling)
    assert uninterrupted.state.epoch == uninterrupted.state.global_step == 4
    assert torch.equal(flat(resuming(case, 3).train(Sampling).model), flat(uninterrupted.model))


class Declining(LoopTrainer):
    def optimizer_step(self, run, window):
        if self.state.global_step in (1, 2):
            return False
        return super().optimizer_step(run, window)


def test_a_declined_update_takes_no_tick_of_the_schedule():
    case = sgd_case("plain")
    trainer, windows = case.train(Declining), windows_of(case)
    assert error(case, trainer.model, plain_loop(case, [windows[0], *windows[3:]])[0]) < 1e-5
    assert (trainer.state.global_step, trainer.lr_scheduler.last_epoch) == (6, 4)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="a scaler on the CPU: from torch 2.3")
def test_own_and_declined_updates_under_fp16():
    def with_scaler(trainer):
        trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=4.0)
        trainer.train()

    class ByHand(LoopTrainer):
        def optimizer_step(self, run, window):
            descend(self.model.parameters(), [parameter.grad for parameter in self.model.parameters()])

    case = sgd_case("plain", fp16=True, drive=with_scaler)
    assert error(case, case.train(ByHand).model, plain_loop(case)[0]) < 1e-2  # The tolerance allows for half precision.
    trainer = case.but(max_grad_norm=1.0).train(Declining)
    assert (trainer.state.global_step, trainer.lr_scheduler.last_epoch) == (6, 4)
