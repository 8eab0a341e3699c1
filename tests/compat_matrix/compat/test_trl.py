"""TRL's SFT and DPO trainers on our loop, in every cell that has TRL."""

import pytest
from transformers import Trainer

from looptrainer import LoopTrainer
from tests.harness.differential import compare, observe
from tests.harness.oracle import flat
from tests.harness.peers import TrlCase
from tests.harness.runs import assert_resumes_exactly

pytest.importorskip("trl", reason="trl is installed in the cells, not in the sweep")
KINDS = ["SFT", "DPO"]


@pytest.mark.parametrize("kind", KINDS)
def test_equals_the_plain_class(kind, caplog):
    outcome = compare(TrlCase(kind=kind).but(eval_strategy="epoch", save_strategy="epoch"))
    assert outcome.output.global_step > 0
    assert isinstance(outcome.trainer, LoopTrainer)
    assert not [record for record in caplog.records if record.name == "looptrainer"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_replay_counts_nothing_twice(kind):
    class Twice(LoopTrainer):
        def compute_gradients(self, run, window):
            self.window_loss(run, window)
            super().compute_gradients(run, window)
            self.zero_gradients(run)
            return super().compute_gradients(run, window)

    twice, once = (observe(TrlCase(kind=kind), trainer).observed for trainer in (Twice, LoopTrainer))
    assert (twice["weights"], twice["log"]) == (once["weights"], once["log"])


@pytest.mark.parametrize("kind", KINDS)
def test_resuming_is_exact_with_the_trainer_s_own_metrics(kind):
    assert_resumes_exactly(TrlCase(kind=kind).but(save_strategy="steps", save_steps=1), steps=[1, 3, 5])


def test_extra_losses_on_sft_change_the_weights():
    class Quiet(LoopTrainer):
        def extra_losses(self, inputs, outputs):
            return {"loudness": 100 * outputs.logits.square().mean()}

    case = TrlCase(dropout=0.0)
    quiet = case.train(Quiet)
    loudness = [entry["loudness"] for entry in quiet.state.log_history if "loudness" in entry]
    assert loudness[-1] < loudness[0] / 2
    assert (flat(quiet.model) - flat(case.train(Trainer).model)).abs().max() > 0.01
