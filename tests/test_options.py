"""Options that can't be honoured are refused before any work."""

from pathlib import Path

import pytest

from looptrainer import LoopOptions, LoopTrainer
from tests.harness.callbacks import CrashAt
from tests.harness.case import Case
from tests.harness.tasks import word_tokenizer


@pytest.mark.parametrize(
    "options",
    [
        {"max_seconds": 0},
        {"max_seconds": "1h"},
        {"max_seconds": float("nan")},
        {"epoch_length": 2.5},
        {"max_eval_batches": True},
        {"perplexity": "no"},
        {"eval_csv": True},
        {"sample_tokens": None},
        {"sample_prompts": "one text", "sample_steps": 1},
    ],
)
def test_bad_values(options):
    with pytest.raises(ValueError, match=rf"LoopOptions\.{next(iter(options))} must be"):
        LoopOptions(**options)


def test_prompts_need_an_interval():
    with pytest.raises(ValueError, match="sample_steps must be set"):
        LoopOptions(sample_prompts=["a"])


@pytest.mark.parametrize(
    ("options", "parts", "message"),
    [
        ({"max_seconds": 5}, {}, "must be a LoopOptions"),
        (LoopOptions(eval_on_start=True), {"eval_dataset": None}, "needs an eval_dataset"),
        (LoopOptions(sample_steps=1), {}, "needs a tokenizer"),
        (LoopOptions(sample_steps=1), {"processing_class": word_tokenizer()}, "a model that generates"),
        (LoopOptions(eval_csv="mine.csv"), {}, "not a comma-separated table"),
        (LoopOptions(eval_csv="."), {}, "is unreadable"),
    ],
)
def test_refused_before_the_first_step(options, parts, message):
    Path("mine.csv").write_text("name,price\n")
    case = Case(extras=lambda _: {"loop_options": options, "callbacks": [CrashAt(0)], **parts})
    with pytest.raises((ValueError, TypeError), match=message):
        case.train(LoopTrainer)
    assert Path("mine.csv").read_text() == "name,price\n"


def test_text_stays_text_in_the_csv():
    Path("eval.csv").write_bytes("step,epoch,note\r\n1,0.5,007\r\n".encode("utf-8-sig"))
    extras = {"loop_options": LoopOptions(eval_csv="eval.csv")}
    extras["compute_metrics"] = lambda _: {"text": '=1+1,"a"\nb', "negative": -1.5}
    Case(extras=lambda _: extras, drive=lambda trainer: trainer.evaluate()).train(LoopTrainer)
    text = Path("eval.csv").read_text()
    assert "1,0.5,007," in text
    assert '"\'=1+1,""a""\nb",-1.5' in text


def test_a_csv_spoilt_during_the_run_does_not_end_it(caplog):
    class Spoiling(LoopTrainer):
        loop_options = LoopOptions(eval_csv="eval.csv")

        def run_epoch(self, run):
            Path("eval.csv").write_text("step;epoch\n")
            super().run_epoch(run)

    assert Case(options={"eval_strategy": "epoch"}).train(Spoiling).state.epoch == 2
    assert "was not added to" in caplog.text
