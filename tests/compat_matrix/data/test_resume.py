"""Each trainer resumes the other's checkpoints."""

from pathlib import Path

import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.case import Case
from tests.harness.differential import compare
from tests.harness.oracle import flat
from tests.harness.stock import needs
from tests.harness.tasks import with_lora

SAVING = {"save_strategy": "steps", "save_steps": 1, "output_dir": "whole", "warmup_steps": 2}
ROWS = 26 if stock.since("4.57") else 22  # Before that, Trainer's resume loses the short last window.


def resuming(case, step):
    checkpoint = str(Path(f"whole/checkpoint-{step}").resolve())
    return case.but(output_dir="out", drive=lambda trainer: trainer.train(checkpoint))


@pytest.mark.parametrize(("writer", "reader"), [(Trainer, LoopTrainer), (LoopTrainer, Trainer)])
@pytest.mark.parametrize(("task", "wrap"), [("plain", Case.wrap), ("causal", Case.wrap), ("causal", with_lora)])
def test_one_resumes_the_other(writer, reader, task, wrap):
    case = Case(task, SAVING, rows=ROWS, wrap=wrap).healthy()
    uninterrupted = case.train(writer)
    for step in (1, uninterrupted.state.global_step // 2):  # Inside the first epoch, and at its end.
        resumed = resuming(case, step).train(reader)
        assert torch.equal(flat(resumed.model), flat(uninterrupted.model))
        assert resumed.state.global_step == uninterrupted.state.global_step


@pytest.mark.parametrize("options", [{}, {"ignore_data_skip": True}, {"num_train_epochs": 1, "save_steps": 1}])
@pytest.mark.parametrize("task", ["plain", "causal"])
def test_a_resumed_run_looks_like_trainer(task, options):
    case = Case(task, {**SAVING, **options, "eval_strategy": "epoch", "disable_tqdm": False}, rows=ROWS).healthy()
    case.train(Trainer)
    outcome = compare(resuming(case.but(seed=9), 1))
    assert outcome.events.count("on_step_end") == outcome.output.global_step - 1


def test_a_resumed_stream_looks_like_trainer():
    case = Case(options={**SAVING, "max_steps": 2}, stream=True, rows=40).healthy()
    case.train(Trainer)
    assert compare(resuming(case, 1)).events.count("on_step_end") == 1


@pytest.mark.parametrize("step", [1, 2, 3, 4, 5])
def test_resuming_is_exact_in_any_epoch_with_short_windows(step):
    case = Case(options=SAVING)
    uninterrupted = case.train(LoopTrainer)
    assert torch.equal(flat(resuming(case.but(seed=9), step).train(LoopTrainer).model), flat(uninterrupted.model))


def test_the_last_checkpoint_is_found():
    case = Case(options=SAVING)
    uninterrupted = case.train(LoopTrainer)
    longer = case.but(num_train_epochs=3, drive=lambda trainer: trainer.train(resume_from_checkpoint=True))
    history = longer.train(LoopTrainer).state.log_history
    assert history[:2] == uninterrupted.state.log_history[:2]
    assert history[-1]["step"] == 9


@needs("4.41", "stateful callbacks")
def test_callback_state_is_restored_as_on_trainer():
    options = {**SAVING, "eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    options |= {
        "restore_callback_states_from_checkpoint": True,
        # With a relative path, Trainer loses the best checkpoint in another working folder.
        "output_dir": str(Path("whole").resolve()),
        "num_train_epochs": 1,
        "gradient_accumulation_steps": 1,
    }
    case = Case(options={**options, "learning_rate": 0.0}, extras=lambda _: {"callbacks": [EarlyStoppingCallback(3)]})
    uninterrupted = case.train(Trainer)
    assert compare(resuming(case, 2)).output.global_step <= uninterrupted.state.global_step + (not stock.since("4.46"))
