"""Kill real training processes at random moments, start them again, and expect the uninterrupted run's weights."""

import itertools
import multiprocessing
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from looptrainer import LoopTrainer
from tests.harness import ranks
from tests.harness.case import isolated, looping
from tests.harness.oracle import flat
from tests.harness.runs import SAVING, Augmented, given, history, noisy_collate
from tests.harness.tasks import TASKS

FORK = multiprocessing.get_context("fork")
CASE = given(SAVING, train_dataset=lambda: Augmented(TASKS["plain"].rows(52)), data_collator=lambda: noisy_collate).but(
    gradient_accumulation_steps=2,
    max_steps=20,
    save_steps=1,
    save_total_limit=1,
    logging_steps=3,
    eval_strategy="epoch",
)


class SavedStepsCheck(TrainerCallback):
    """Checks that no step for which `on_save` was fired is ever trained again."""

    def __init__(self, saved):
        self.saved = saved

    def on_train_begin(self, args, state, control, **kwargs):
        assert state.global_step >= self.saved.value

    def on_save(self, args, state, control, **kwargs):
        self.saved.value = state.global_step


class Adding(LoopTrainer):
    """A subclass's save takes another path to its commit."""

    def _save_checkpoint(self, *args, **kwargs):
        super()._save_checkpoint(*args, **kwargs)
        Path(f"out/checkpoint-{self.state.global_step}/extra-{self.args.process_index}").write_text("whole")


def train(rank, count, rendezvous, base, started, saved):
    if count == 2:
        ranks.join(rank, rendezvous)
    with isolated():
        trainer = given(CASE, callbacks=lambda: [SavedStepsCheck(saved)]).build(base)
        started.value = 1
        try:
            trainer.train(resume_from_checkpoint=True)
        except ValueError as error:
            if "No valid checkpoint" not in str(error):
                raise
            trainer.train()
    torch.save((flat(trainer.model).tolist(), history(trainer)), f"result-{rank}")


def attempt(count, base, saved, seconds, victim):
    """Returns how long it trained, or `None` if the kill came first."""
    # A raw value has no lock that a killed process could leave held.
    rendezvous, started = tempfile.mkdtemp(dir=Path.cwd()), FORK.RawValue("i")
    processes = ranks.started(lambda rank: train(rank, count, rendezvous, base, started, saved), count)
    while not started.value and all(process.is_alive() for process in processes):
        time.sleep(0.001)
    began = time.monotonic()
    processes[victim].join(seconds)
    took = time.monotonic() - began
    processes[victim].kill()
    processes[victim].join()
    assert processes[victim].exitcode in (0, -signal.SIGKILL)
    killed = processes[victim].exitcode != 0
    for process in processes:  # A launcher ends the others a moment later.
        process.join(0.02 if killed else 60)
        process.kill()
        process.join()
    assert killed or not any(process.exitcode for process in processes)
    return None if killed else took


def results(count):
    found = [torch.load(f"result-{rank}", weights_only=False) for rank in range(count)]
    shutil.rmtree("out")
    return found


@pytest.mark.parametrize("kills", [4, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("background", [False, True], ids=["direct", "background"])
@pytest.mark.parametrize("count", [1, 2], ids=["one", "two"])
def test_sigkill_at_random_moments(count, background, kills):
    # This does the imports, so that no child spends its time on them.
    CASE.but(max_steps=1, output_dir="imports").train(looping())
    duration = attempt(count, LoopTrainer, FORK.RawValue("i"), 120, 0)
    expected, dice, done = results(count), random.Random(f"{count} {background}"), 0
    classes = itertools.cycle([LoopTrainer, Adding])
    while done < kills:
        saved = FORK.RawValue("i")
        while True:
            seconds = dice.uniform(0, duration / 3) if done < kills else 120
            if (
                attempt(
                    count, looping(next(classes), background_save=background), saved, seconds, dice.randrange(count)
                )
                is not None
            ):
                break
            done += 1
            assert seconds < 120, "the run hung"
        assert results(count) == expected
