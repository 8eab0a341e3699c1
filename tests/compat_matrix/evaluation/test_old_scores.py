"""A resumed run compares its scores with none that was computed in Trainer's way."""

import pytest
import torch
from transformers import Trainer

from looptrainer import LoopTrainer
from tests.harness import losses
from tests.harness.case import Case
from tests.harness.evaluation import as_one_batch, text_batch, wide_llama
from tests.harness.oracle import flat

ROWS = losses.rows(6, seed=5)


def biased(base):
    """Stock's figure is off by chance. This one is always too good, and best at step 1."""

    class Biased(base):
        def evaluation_loop(self, *args, **kwargs):
            output = super().evaluation_loop(*args, **kwargs)
            output.metrics["eval_loss"] = self.state.global_step / 100
            return output

    return Biased


def case_of(**options):
    options |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {"load_best_model_at_end": True, "gradient_accumulation_steps": 1, "per_device_eval_batch_size": 2}
    parts = {"train_dataset": ROWS, "eval_dataset": ROWS, "data_collator": text_batch}
    return Case("causal", options, wrap=wide_llama, extras=lambda _: parts).but(per_device_train_batch_size=6)


def resumed(case, base=LoopTrainer):
    return case.but(max_steps=4, drive=lambda trainer: trainer.train("out/checkpoint-2")).train(base)


def test_a_later_checkpoint_that_is_better_wins():
    case = case_of(lr_scheduler_type="constant", save_total_limit=2)
    case.but(max_steps=2).train(biased(Trainer))
    trainer = resumed(case)
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-4")
    assert trainer.state.best_metric == pytest.approx(as_one_batch(trainer.model, text_batch(ROWS)).loss.item())
    assert [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry] == [1, 2, 3, 4]


def test_the_old_best_stays_if_it_is_better_and_training_goes_on_from_the_resumed_weights():
    class Ascending(LoopTrainer):
        def run_step(self, run, window):
            self.seen = [*getattr(self, "seen", ()), flat(self.model)]
            super().run_step(run, window)

        def loss_and_metrics(self, model, inputs):
            return model(**inputs).loss * (-5 if model.training else 1), {}

    case = case_of(lr_scheduler_type="constant", save_total_limit=3, optim="sgd", max_grad_norm=0.0)
    last = case.but(max_steps=2, load_best_model_at_end=False, metric_for_best_model="loss").train(biased(Trainer))
    trainer = resumed(case, Ascending)
    assert torch.equal(trainer.seen[0], flat(last.model))
    scores = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
    assert 1 < trainer.state.best_metric < min(scores[2:])
    assert trainer.state.best_metric == pytest.approx(as_one_batch(trainer.model, text_batch(ROWS)).loss.item())


def test_a_plateau_scheduler_forgets_its_best():
    case = case_of(lr_scheduler_type="reduce_lr_on_plateau")
    case.but(max_steps=2).train(biased(Trainer))
    trainer = resumed(case)
    assert trainer.lr_scheduler.state_dict()["best"] == pytest.approx(trainer.state.best_metric)
    assert trainer.state.best_metric > 1


def test_our_own_scores_are_kept():
    case = case_of(lr_scheduler_type="constant")
    case.but(max_steps=2).train(biased(LoopTrainer))
    assert resumed(case).state.best_metric == 0.01


def test_the_old_best_is_kept_while_no_score_is_a_number():
    class Spoilt(LoopTrainer):
        def loss_and_metrics(self, model, inputs):
            return model(**inputs).loss * (1 if model.training else torch.nan), {}

    case = case_of(save_total_limit=2)
    case.but(max_steps=2).train(biased(Trainer))
    assert resumed(case, Spoilt).state.best_model_checkpoint.endswith("checkpoint-1")
