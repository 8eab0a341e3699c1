"""What a run says of a step that goes wrong, and of where its time went."""

import re
import sys
import types
from pathlib import Path

import pytest
import torch

from looptrainer import LoopTrainer
from looptrainer._diagnosis import bad_step
from looptrainer._metrics import time_shares
from tests.harness import stock
from tests.harness.case import Case, looping
from tests.harness.oracle import in_order
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import SAVING, given, history, resumed, same_weights
from tests.harness.tasks import TASKS, collate, word_tokenizer

TOKENIZER = {"processing_class" if stock.since("4.46") else "tokenizer": word_tokenizer}


def said(caplog):
    return [record.getMessage() for record in caplog.records if re.match(r"Step \d|The .* spikes", record.getMessage())]


def with_row(index, case=SAVING, **changes):
    rows = case.data()
    rows[index] |= changes
    return given(case, train_dataset=lambda: rows).but(num_train_epochs=1)


class Trap(torch.nn.Module):
    """It passes everything on, but for the row that has token 31 twice at its start."""

    def __init__(self, spoil):
        super().__init__()
        self.spoil, self.rows = spoil, None

    def forward(self, values):
        values = values.clone()
        values[self.rows] = self.spoil(values[self.rows])
        return values


def trapped(spoil):
    def wrap(model):
        mlp = model.model.layers[0].mlp
        mlp.act_fn.append(trap := Trap(spoil))
        model.model.embed_tokens.register_forward_pre_hook(
            lambda _, args: setattr(trap, "rows", args[0][:, :2].eq(31).all(1))
        )
        return model

    row = {"input_ids": [31, 31, 5, 6], "labels": [-100, 31, 5, 6]}
    return given(with_row(17, Case("causal", wrap=wrap), **row), **TOKENIZER)


@pytest.mark.parametrize(
    ("spoil", "place"),
    [
        (lambda values: values / 0, "the output of model.layers.0.mlp.act_fn.2 (Trap)"),
        (lambda values: (values * 0).sqrt(), "the backward pass of model.layers.0.mlp.act_fn.2 (Trap)"),
    ],
    ids=["forward", "backward"],
)
def test_the_row_and_the_module_are_named(spoil, place, caplog):
    trainer = trapped(spoil).train(LoopTrainer)
    (message,) = said(caplog)
    assert f"row 17 of the dataset. It begins in {place}" in message
    assert message.endswith("row 17: w31 w31 w5 w6")
    assert "w31" not in str(trainer.state.log_history)


def test_a_micro_batch_without_labels_is_not_blamed(caplog):
    case = trapped(lambda values: values / 0).but(subclass=in_order)
    rows = case.extras(None)["train_dataset"]
    for row in rows[12:16]:
        row["labels"] = [-100] * len(row["labels"])
    case.train(LoopTrainer)
    assert "micro-batch 2 of 3, row 17 of the dataset" in said(caplog)[0]


def test_a_failure_to_explain_does_not_end_the_run(caplog, monkeypatch):
    monkeypatch.setattr(bad_step, "_in_words", lambda *arguments: 1 / 0)
    assert trapped(lambda values: values / 0).train(LoopTrainer).state.global_step == 3
    assert "ZeroDivisionError" in said(caplog)[0]


def test_the_error_has_the_place_but_not_the_text():
    case = trapped(lambda values: values / 0).but(subclass=in_order)
    with pytest.raises(RuntimeError, match=r"at step 2\. It is in micro-batch 2 of 3, row 17 of the dataset") as caught:
        case.train(looping(nonfinite="raise"))
    assert "w31" not in str(caught.value)


def test_the_text_stays_out_of_a_console_that_a_tracker_uploads(caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "swanlab", types.ModuleType("swanlab"))
    monkeypatch.setattr(sys.modules["swanlab"], "__spec__", types.SimpleNamespace(origin=None), raising=False)
    trapped(lambda values: values / 0).train(LoopTrainer)
    assert "w31" not in caplog.text
    path = Path(re.search(r"text is in (\S+),", caplog.text)[1])
    assert "row 17: w31 w31" in path.read_text()
    assert Path("out").resolve() not in path.parents
    path.unlink()


@pytest.mark.parametrize("options", [{}, {"dataloader_num_workers": 2}, {"data_seed": 3}])
def test_the_index_holds_under_shuffling_workers_and_a_resume(options, caplog):
    case = with_row(13, x=[0, float("nan"), 0, 0]).but(num_train_epochs=2, save_steps=1, **options)
    case.train(LoopTrainer)
    resumed(case.but(output_dir="again"), "out/checkpoint-6")
    assert len(said(caplog)) == 3
    assert all("row 13 of the dataset. It is in the batch's 'x' already" in each for each in said(caplog))


def test_a_stream_s_row_is_named_by_its_place(caplog):
    from tests.harness.tasks import Stream

    rows = SAVING.data()
    rows[6]["labels"] = float("inf")
    given(SAVING, train_dataset=lambda: Stream(rows)).but(max_steps=3).train(LoopTrainer)
    assert "Step 2 " in said(caplog)[0]
    assert "row 2 of that batch. It is in the batch's 'labels'" in said(caplog)[0]


def test_an_override_is_suspected_if_the_loss_is_finite(caplog):
    class Spoils(LoopTrainer):
        def compute_gradients(self, run, window):
            loss = super().compute_gradients(run, window)
            self.model.layers[0].bias.grad /= self.state.global_step != 1
            return loss

    Case().train(Spoils)
    assert "A replay of the loss was finite, so look in compute_gradients" in said(caplog)[0]


SPIKE = with_row(
    70, Case(rows=96, subclass=in_order).but(gradient_accumulation_steps=2, per_device_train_batch_size=3), labels=300.0
)


def test_a_spike_is_explained_and_the_run_stays_exact(caplog, monkeypatch):
    def without_replay():
        with monkeypatch.context() as patch:
            patch.setattr(bad_step, "explain", lambda *step: "")
            return case.train(Counting)

    class Counting(LoopTrainer):
        calls = 0

        def extra_losses(self, inputs, outputs):
            self.calls += 1
            return {"noise": outputs["logits"].square().mean() * torch.rand(()) / self.calls}

    case = SPIKE
    explained, plain = case.train(Counting), without_replay()
    (message,) = said(caplog)
    assert message.startswith("The loss spikes at step 12, to ")
    assert "micro-batch 2 of 2, row 70 of the dataset. It is in the batch's 'labels' already" in message
    assert same_weights(explained, plain)
    assert history(explained) == history(plain)
    assert explained.calls == plain.calls


def test_on_two_processes_the_one_with_the_row_tells():
    def work(rank):
        logging.getLogger("looptrainer").addHandler(handler := logging.handlers.BufferingHandler(99))
        case = with_row(93, SPIKE.but(per_device_train_batch_size=2), labels=300.0)
        explained = case.train(LoopTrainer)
        bad_step.explain = lambda *step: ""
        return same_weights(explained, case.train(LoopTrainer)), said(types.SimpleNamespace(records=handler.buffer))

    import logging.handlers

    (first_is_exact, (message,)), second = on_two_ranks(work)
    assert first_is_exact
    assert second == (True, [])
    assert "micro-batch 2 of 2 on process 0, row 93 of the dataset" in message


def test_a_run_replays_three_windows_at_most_and_a_healthy_one_none():
    def forward_passes(case):
        calls = []

        def wrap(model):
            model.layers.register_forward_hook(lambda *_, note=calls.append: note(1))
            return model

        case.but(wrap=wrap, num_train_epochs=6, save_strategy="no").train(LoopTrainer)
        return len(calls)

    assert forward_passes(SAVING) == 36
    assert forward_passes(with_row(3, labels=float("nan"))) == 36 + 3


def test_a_replay_that_fails_does_not_end_the_run(caplog, monkeypatch):
    monkeypatch.setattr("looptrainer._diagnosis.replay.recorded", lambda *args: torch.empty(2**60))
    assert SPIKE.train(LoopTrainer).state.global_step == 16
    assert "a replay failed with RuntimeError" in said(caplog)[0]


@pytest.mark.parametrize(
    ("slow", "share", "advice"),
    [
        ("collate", "waiting for data", "dataloader_num_workers"),
        ("compute_gradients", "forward and backward", "unpad=True"),
        ("optimizer_step", "optimizer", "adamw_torch_fused"),
        ("run_evaluation", "evaluation", "max_eval_batches"),
        ("save_model", "saving", "background_save=True"),
    ],
)
def test_the_last_line_says_where_the_time_went(slow, share, advice, caplog, monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(time_shares, "time", clock)

    def slowed(function):
        def call(*args, **kwargs):
            clock.now += 100
            return function(*args, **kwargs)

        return call

    rows = [{"input_ids": [5] * size, "labels": [5] * size} for size in [2, 2, 2, 10] * 2]
    case = given(
        Case("causal", subclass=in_order), train_dataset=lambda: rows, eval_dataset=lambda: TASKS["causal"].rows(1)
    )
    case = case.but(optim="adamw_torch", save_strategy="epoch", eval_strategy="epoch" if slow != "collate" else "no")
    if slow == "collate":
        given(case, data_collator=lambda: slowed(collate)).train(LoopTrainer)
    else:
        case.but(drive=lambda trainer: (setattr(trainer, slow, slowed(getattr(trainer, slow))), trainer.train())).train(
            LoopTrainer
        )
    (line,) = [record.getMessage() for record in caplog.records if "Where the time went" in record.getMessage()]
    assert f"{share} 100%" in line
    assert "Padding was 60% of the tokens." in line
    assert advice in line.partition("To be faster")[2]
    assert ";" not in line
