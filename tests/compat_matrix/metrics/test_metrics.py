"""`record_metric` in training and evaluation."""

from statistics import fmean

import pytest
import torch
from transformers import EarlyStoppingCallback

from looptrainer import LoopTrainer
from tests.harness.case import Case
from tests.harness.differential import observe
from tests.harness.oracle import sgd_case
from tests.harness.ranks import on_ranks
from tests.harness.tasks import TASKS


class Labels(LoopTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        labels = inputs["labels"]
        self.record_metric("label", labels.mean(), weight=len(labels))
        self.record_metric("rows", len(labels), reduce="sum")
        self.record_metric("largest", labels.max(), reduce="max")
        self.record_metric("nothing", torch.tensor(float("nan")), weight=torch.tensor(0))
        if self.args.process_index == 1:
            self.record_metric("second_only", 2.0)
        return super().compute_loss(model, inputs, *args, **kwargs)


@pytest.mark.parametrize("ranks", [1, 2])
def test_reduced_over_the_interval_and_the_processes(ranks):
    sizes = {"rows": 28, "per_device_train_batch_size": 2} if ranks == 2 else {}
    case = sgd_case("plain", **sizes, logging_steps=2, eval_strategy="steps", eval_steps=1)
    labels = [row["labels"] for row in case.data()]
    for history in on_ranks(ranks, lambda rank: case.train(Labels).state.log_history):
        entries = [entry for entry in history if "loss" in entry]
        for entry, seen in zip(entries, [labels[:24], labels[24:] + labels[:12], labels[12:]], strict=True):
            expected = {"label": fmean(seen), "rows": len(seen), "largest": max(seen)}
            assert {name: entry[name] for name in expected} == pytest.approx(expected, abs=1e-6)
            assert "nothing" not in entry
            assert entry.get("second_only") == (2.0 if ranks == 2 else None)


def test_each_evaluation_set_has_its_own():
    sets = {"a": TASKS["plain"].rows(11, seed=2), "b": TASKS["plain"].rows(3, seed=3)}
    outcome = observe(Case(options={"eval_strategy": "epoch"}, extras=lambda _: {"eval_dataset": sets}), Labels)
    for name, rows in sets.items():
        assert outcome.logged(f"eval_{name}_label") == pytest.approx([fmean(row["labels"] for row in rows)] * 2)
        assert outcome.logged(f"eval_{name}_rows") == [len(rows)] * 2
    assert sum(outcome.logged("rows")) == 52


def test_rows_that_only_fill_up_an_evaluation_batch_do_not_count():
    case = Case(options={"per_device_eval_batch_size": 2}, drive=lambda trainer: trainer.evaluate())
    assert on_ranks(2, lambda rank: observe(case, Labels).output["eval_rows"]) == [5, 5]


def test_in_the_progress_bar_and_in_predictions():
    case = Case(options={"disable_tqdm": False}, drive=lambda t: (t.train(), t.predict(t.eval_dataset).metrics)[1])
    outcome = observe(case, Labels)
    assert any(call[0] == "write" and "'largest'" in call[1] for call in outcome.observed["progress bar"])
    assert outcome.output["test_rows"] == 5


class Scored(LoopTrainer):
    def extra_losses(self, inputs, outputs):
        self.record_metric("distance", abs(self.state.global_step - 2))
        return {}


BY_DISTANCE = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
BY_DISTANCE |= {"metric_for_best_model": "distance", "greater_is_better": False, "load_best_model_at_end": True}


def test_picks_the_best_model_and_stops_early():
    trainer = Case(options=BY_DISTANCE, extras=lambda _: {"callbacks": [EarlyStoppingCallback(2)]}).train(Scored)
    assert (trainer.state.best_model_checkpoint, trainer.state.global_step) == ("out/checkpoint-2", 4)


def test_drives_a_plateau_scheduler():
    def extras(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.08)
        return {
            "optimizers": (optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0))
        }

    trainer = Case(options=BY_DISTANCE, extras=extras).train(Scored)
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.08 / 2**4)  # steps 3 to 6 were worse


def test_recorded_by_the_evaluation_phase_itself():
    class Judging(LoopTrainer):
        def run_evaluation(self, run):
            self.record_metric("distance", abs(self.state.global_step - 2))
            return super().run_evaluation(run)

    outcome = observe(Case(options=BY_DISTANCE), Judging)
    assert outcome.logged("eval_distance") == [1, 0, 1, 2, 3, 4]
    assert outcome.trainer.state.best_model_checkpoint == "out/checkpoint-2"
