"""`LoopOptions`, on every release."""

import csv
import itertools
import json
import math
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import TrainerCallback

from looptrainer import LoopOptions, LoopTrainer
from tests.harness import stock
from tests.harness.case import Case
from tests.harness.differential import observe, read_folder
from tests.harness.oracle import chunks, error, flat, plain_loop, sgd_case
from tests.harness.ranks import on_ranks
from tests.harness.tasks import TASKS, Stream, collate, with_lora, word_tokenizer

SAVING = {"save_strategy": "steps", "save_steps": 1}
BEST = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True, "greater_is_better": True}


def having(**options):
    return type("Having", (LoopTrainer,), {"loop_options": LoopOptions(**options)})


def resuming(case, checkpoint=True):
    return case.but(drive=lambda trainer: trainer.train(checkpoint))


def test_the_argument_wins_over_the_class_attribute():
    case = Case(extras=lambda _: {"loop_options": LoopOptions(epoch_length=1)})
    assert case.train(having(epoch_length=5)).state.global_step == 2


class Clock(TrainerCallback):
    """An update takes an hour."""

    hours = 0

    def on_step_begin(self, args, state, control, **kwargs):
        self.hours += args.process_index == 0  # the other process's clock stands still

    def run(self, case, trainer):
        real = time.monotonic
        with mock.patch("time.monotonic", side_effect=lambda: real() + 3600 * self.hours):
            return case.but(extras=lambda _: {"callbacks": [self]}).train(trainer)


@pytest.mark.parametrize(("hours", "options", "ranks"), [(2, {}, 1), (3, BEST, 1), (4, BEST, 1), (2, {}, 2)])
def test_max_seconds_stops_saves_and_resumes_exactly(hours, options, ranks):
    case = sgd_case("plain", dropout=0.2, rows=26 * ranks, save_total_limit=1, **options)

    def work(rank):
        whole = case.but(output_dir="whole").train(LoopTrainer)
        assert Clock().run(case, having(max_seconds=hours * 3600 - 100)).state.global_step == hours
        if ranks > 1:
            torch.distributed.barrier()
        assert Path(f"out/checkpoint-{hours}/optimizer.pt").exists()
        resumed = resuming(case).train(LoopTrainer)
        losses = [
            [entry.get("eval_loss") or entry.get("loss") for entry in t.state.log_history] for t in (whole, resumed)
        ]
        return torch.equal(flat(resumed.model), flat(whole.model)) and losses[0] == losses[1]

    assert all(on_ranks(ranks, work))


class Endless(Stream):
    def __iter__(self):
        return itertools.cycle(self.rows)


@pytest.mark.parametrize("data", ["list", "stream", "endless"])
def test_epoch_length(data):
    case = sgd_case("causal", rows=28, stream=data == "stream", num_train_epochs=2.5, **SAVING)
    if data == "endless":
        case = case.but(extras=lambda _: {"train_dataset": Endless(TASKS["causal"].rows(28))})
    outcome = observe(case.but(eval_strategy="epoch"), having(epoch_length=2))
    windows = chunks(chunks(case.data(), 4) * 3, 3)[:5]
    assert error(case, outcome.trainer.model, plain_loop(case, windows)[0]) < 1e-5
    assert [entry["step"] for entry in outcome.trainer.state.log_history if "eval_loss" in entry] == [2, 4, 5]
    assert (outcome.trainer.state.epoch, outcome.trainer.args.max_steps) == (2.5, -1)

    case = case.but(dropout=0.2, lr_scheduler_type="linear", num_train_epochs=5)
    whole = case.train(having(epoch_length=2))
    assert whole.lr_scheduler.get_last_lr()[0] == 0 < whole.lr_scheduler.lr_lambdas[0](9)
    for step in (1, 2, 3, 7):  # 7 windows end a pass over the data
        resumed = resuming(case.but(output_dir="again"), f"out/checkpoint-{step}").train(having(epoch_length=2))
        assert torch.equal(flat(resumed.model), flat(whole.model)), step


@stock.needs("4.38", "an order that follows from the seed and the epoch")
def test_epoch_length_reshuffles_each_pass_as_epochs_do():
    case = Case(options={"gradient_accumulation_steps": 1, "max_steps": 14})
    assert torch.equal(flat(case.train(having(epoch_length=3)).model), flat(case.train(LoopTrainer).model))


@pytest.mark.parametrize("also_stocks", [False, stock.since("4.42")])
def test_eval_on_start(also_stocks):
    case = Case(options={"eval_on_start": True} if also_stocks else {})
    history = case.train(having(eval_on_start=True)).state.log_history
    assert [entry["step"] for entry in history if "eval_loss" in entry] == [0]


@pytest.mark.parametrize(("stream", "ranks"), [(False, 1), (True, 1), (False, 2)])
def test_max_eval_batches(stream, ranks):
    rows = TASKS["plain"].rows(23, seed=2)

    def evaluated(data, trainer):
        extras = {"eval_dataset": data, "compute_metrics": lambda result: {"rows": len(result.predictions)}}
        case = Case(options={"per_device_eval_batch_size": 3}, extras=lambda _: extras)
        metrics, predictions = observe(case.but(drive=lambda t: (t.evaluate(), t.predict(data))), trainer).output
        return metrics["eval_loss"], metrics["eval_rows"], len(predictions.predictions)

    def work(rank):
        assert evaluated(rows, having(max_eval_batches=99))[1] == 23
        return evaluated(Stream(rows) if stream else rows, having(max_eval_batches=2)), evaluated(
            rows[: 6 * ranks], LoopTrainer
        )

    for capped, first_rows in on_ranks(ranks, work):
        assert capped == (*first_rows[:2], 23)


@pytest.mark.parametrize(
    ("task", "ranks", "lora"), [("causal", 1, False), ("causal", 1, True), ("causal", 2, False), ("seq2seq", 1, False)]
)
def test_perplexity_is_weighted_by_token_and_not_smoothed(task, ranks, lora):
    options = {"per_device_eval_batch_size": 2, "label_smoothing_factor": 0.3, "label_names": ["labels"]}
    case = Case(task, options, wrap=with_lora if lora else Case.wrap, drive=lambda trainer: trainer.evaluate())
    loss = case.model().eval()(**collate(TASKS[task].rows(5, seed=2))).loss.item()
    found = on_ranks(ranks, lambda rank: observe(case, having(perplexity=True)).output["eval_perplexity"])
    assert found == pytest.approx([math.exp(loss)] * ranks, rel=1e-5)


def test_perplexity_without_tokens_is_left_out(caplog):
    assert "eval_perplexity" not in observe(Case(drive=lambda t: t.evaluate()), having(perplexity=True)).output
    assert "Perplexity is left out" in caplog.text


def test_eval_csv_has_a_row_for_every_evaluation():
    rows = TASKS["plain"].rows(3)
    case = Case(options={"eval_strategy": "epoch"}, extras=lambda _: {"eval_dataset": {"a": rows, "b": rows}})
    case = case.but(drive=lambda trainer: (trainer.train(), trainer.evaluate(rows)))
    history = case.train(having(eval_csv="logs/eval.csv")).state.log_history
    with open("logs/eval.csv", newline="") as file:
        table = list(csv.DictReader(file))
    assert [(row["step"], bool(row["eval_a_loss"]), bool(row["eval_loss"])) for row in table] == [
        ("3", True, False),
        ("6", True, False),
        ("6", False, True),
    ]
    assert [float(row["eval_b_loss"]) for row in table[:2]] == [e["eval_b_loss"] for e in history if "eval_b_loss" in e]


def freeze_most(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("mlp" in name or "layers.3" in name)
    return model


@pytest.mark.parametrize("task", ["plain", "causal"])
def test_trainable_only_resumes_and_loads_the_best(task):
    case = sgd_case(task, dropout=0.2, wrap=freeze_most, learning_rate=0.01, **BEST)
    case = case.but(extras=lambda _: {"eval_dataset": TASKS[task].rows(26)})
    lean = having(save_trainable_only=True)
    whole, full = case.train(lean), case.but(output_dir="full").train(LoopTrainer)
    assert whole.state.best_model_checkpoint == "out/checkpoint-3"
    assert torch.equal(flat(whole.model), flat(full.model))
    weights = next(content for name, content in read_folder("out/checkpoint-3").items() if "model." in name)
    assert set(weights) - {name for name, _ in whole.model.named_buffers()} == {
        name for name, parameter in whole.model.named_parameters() if parameter.requires_grad
    }

    last = case.but(load_best_model_at_end=False, output_dir="last")
    assert torch.equal(flat(resuming(last, "out/checkpoint-3").train(lean).model), flat(last.train(LoopTrainer).model))
    with pytest.raises(ValueError, match="is not the one that it was trained with"):
        resuming(last.but(seed=9), "out/checkpoint-3").train(LoopTrainer)


def test_trainable_only_keeps_what_was_frozen_later_and_saves_whole_models():
    class Freezing(having(save_trainable_only=True)):
        def run_epoch(self, run):
            self.model.layers[0].requires_grad_(run.epoch == 0)
            super().run_epoch(run)

    case = sgd_case("plain", **SAVING, drive=lambda trainer: (trainer.train(), trainer.save_model("final")))
    whole = case.train(Freezing)
    resumed = resuming(case.but(output_dir="again", seed=9), "out/checkpoint-5").train(Freezing)
    assert torch.equal(flat(resumed.model), flat(whole.model))
    assert len(next(content for name, content in read_folder("final").items() if "model." in name)) == 4


@pytest.mark.parametrize(("task", "prompts"), [("causal", ()), ("causal", ["w5 w6", "w7"]), ("seq2seq", ())])
def test_samples_are_written_and_change_nothing(task, prompts, capsys):
    tokenizer = word_tokenizer()
    case = sgd_case(
        task, dropout=0.2, extras=lambda _: {"processing_class" if stock.since("4.46") else "tokenizer": tokenizer}
    )
    trainer = case.train(having(sample_steps=3, sample_prompts=prompts, sample_tokens=4))
    assert torch.equal(flat(trainer.model), flat(case.train(LoopTrainer).model))
    samples = [json.loads(line) for line in Path("out/_samples.jsonl").read_text().splitlines()]
    assert [sample["step"] for sample in samples] == sorted([3, 6] * (len(prompts) or 1))
    assert f"{samples[-1]['output']!r}" in capsys.readouterr().out
    assert 0 < len(samples[-1]["output"].split()) <= 4
    if prompts:
        assert [sample["prompt"] for sample in samples] == prompts * 2
    else:
        row = case.data()[24]  # the first of the third window
        texts = [samples[0]["prompt"], samples[0]["target"]]
        assert " ".join(texts) == tokenizer.decode(row["input_ids"] + (row["labels"] if task == "seq2seq" else []))
