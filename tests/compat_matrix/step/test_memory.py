"""Running out of memory: `auto_find_batch_size` and `split_on_oom`."""

import itertools
from statistics import fmean

import pytest
import torch

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.callbacks import calling
from tests.harness.case import looping
from tests.harness.oracle import error, flat, plain_loop, sgd_case
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import SAVING, given, noting_rows, numbered, resumed, same_weights, steps_saved
from tests.harness.tasks import collate

FULL = "CUDA out of memory. (simulated)"
Splitting = looping(split_on_oom=True)


def running_out(when, then=lambda model: model, backward=False):
    """For `Case.wrap`: fail when `when(rows, batches done)`, in the forward pass or late in the backward pass."""

    def wrap(model):
        done = 0

        def fail(*args):
            raise RuntimeError(FULL)

        def check(module, args, kwargs, output):
            nonlocal done
            if module.training and when(len(kwargs["labels"]), done):
                if not backward:
                    fail()
                first = next(parameter for parameter in module.parameters() if parameter.requires_grad)
                handle = first.register_hook(lambda gradient: (handle.remove(), fail()))
            else:
                done += module.training

        model.register_forward_hook(check, with_kwargs=True)
        return then(model)

    return wrap


def auto(seen, when, **options):
    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 8, "logging_steps": 100, **options}
    case = given(SAVING, train_dataset=lambda: numbered(48)).but(**options)
    return case.but(wrap=running_out(when, noting_rows(seen)), dropout=0.0)


@pytest.mark.parametrize("done", [0, 2, 6, 8], ids=["at once", "in an epoch", "between epochs", "in a later epoch"])
def test_a_smaller_batch_carries_on_with_every_row_once(done):
    seen, rates = [], []

    class Noting(LoopTrainer):
        def optimizer_step(self, run, window):
            rates.append(self.optimizer.param_groups[0]["lr"])
            super().optimizer_step(run, window)

    case = auto(seen, lambda rows, batches: rows > 5 and batches >= done, save_strategy="no")
    trainer = case.train(Noting)
    rows, steps = list(itertools.chain(*seen)), len(seen)
    assert sorted(rows[:48]) == sorted(rows[48:]) == list(range(48))
    assert [len(batch) > 5 for batch in seen] == [True] * done + [False] * (steps - done)
    assert trainer.state.global_step == trainer.state.max_steps == steps
    assert rates[done:] == pytest.approx([0.01 * (1 - step / steps) for step in range(done, steps)])

    model, losses = case.but(wrap=SAVING.wrap).model(), []
    optimizer, data = torch.optim.AdamW(model.parameters(), weight_decay=0.0), numbered(48)
    for batch, rate in zip(seen, rates, strict=True):
        optimizer.zero_grad()
        loss = model(**collate([data[index] for index in batch]))["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        losses.append(loss.item())
    torch.testing.assert_close(flat(trainer.model), flat(model))
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(fmean(losses), rel=1e-4)


def test_the_failed_window_is_trained_on_once_and_the_run_resumes():
    seen = []
    case = auto(seen, lambda rows, batches: rows > 5 and batches >= 3, gradient_accumulation_steps=2, save_steps=1)
    whole = case.train(LoopTrainer)
    del seen[2]  # the first half of the failed window, whose gradient was dropped
    assert sorted(list(itertools.chain(*seen))[:48]) == list(range(48))
    smaller = case.but(per_device_train_batch_size=len(seen[2]), output_dir="again")
    assert same_weights(resumed(smaller, "out/checkpoint-2"), whole)


@pytest.mark.parametrize("step", [0, 2])
def test_running_out_in_the_optimizer(step):
    class Failing(LoopTrainer):
        def optimizer_step(self, run, window):
            if self.state.global_step == step and len(window.batches[0]["x"]) == 8:
                self.optimizer.state[next(self.model.parameters())].setdefault("step", torch.zeros(()))
                raise RuntimeError(FULL)
            super().optimizer_step(run, window)

    case = auto([], lambda rows, batches: False)
    if step == 0:  # while making its state, before any weight has moved
        assert case.train(Failing).state.epoch == 2
    else:
        with pytest.raises(RuntimeError, match="Memory ran out after step 2, outside of the forward and backward"):
            case.train(Failing)


@pytest.mark.parametrize(("event", "step"), [("on_step_end", 1), ("on_step_end", 4), ("on_epoch_end", 6)])
def test_running_out_in_a_callback_between_steps_loses_no_row_entry_or_save(event, step):
    seen, failures = [], [RuntimeError(FULL)]

    def fail_once():
        if failures:
            raise failures.pop()

    case = auto(seen, lambda rows, batches: False, save_steps=1, logging_steps=1)
    trainer = given(case, callbacks=lambda: [calling(event, step, fail_once)]).train(LoopTrainer)
    rows, steps = list(itertools.chain(*seen)), list(range(1, len(seen) + 1))
    assert sorted(rows[:48]) == sorted(rows[48:]) == list(range(48))
    assert [len(batch) == 8 for batch in seen] == [each <= step for each in steps]
    assert [entry["step"] for entry in trainer.state.log_history if "loss" in entry] == steps == steps_saved()


def test_running_out_in_an_evaluation_does_not_start_again():
    class Failing(LoopTrainer):
        def run_evaluation(self, run):
            raise RuntimeError(FULL)

    seen = []
    with pytest.raises(RuntimeError, match="per_device_eval_batch_size"):
        auto(seen, lambda rows, batches: False, eval_strategy="epoch").train(Failing)
    assert len(seen) == 6


def test_several_processes_raise():
    def work(rank):
        with pytest.raises(RuntimeError, match="can't change its batch size midway"):
            auto([], lambda rows, batches: batches >= 2).train(LoopTrainer)
        with pytest.raises(ValueError, match="split_on_oom works on one process only"):
            SAVING.train(Splitting)

    on_two_ranks(work)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("accumulation", "most"), [(1, 3), (3, 1), (3, 3)])
@pytest.mark.parametrize("task", ["plain", "causal", "classifier", "seq2seq"])
def test_pieces_give_the_same_update_and_loss(task, accumulation, most, backward):
    case = sgd_case(task, gradient_accumulation_steps=accumulation, per_device_train_batch_size=5, rows=27)
    model, losses = plain_loop(case)
    wrap = running_out(lambda rows, batches: rows > most and batches % 5 > 0, backward=backward)
    trainer = case.but(wrap=wrap).train(Splitting)
    assert error(case, trainer.model, model) < 1e-4
    assert [entry["loss"] for entry in trainer.state.log_history[:-1]] == pytest.approx(losses, abs=2e-4)


@pytest.mark.parametrize("task", ["plain", "causal"])
def test_pieces_under_overrides(task):
    class Own(Splitting):
        def extra_losses(self, inputs, outputs):
            return {"size": next(self.model.parameters()).square().mean()}

        def compute_gradients(self, run, window):
            super().compute_gradients(run, window)
            return super().compute_gradients(run, window)  # adds to the gradient that is there

    tokens = {"include_num_input_tokens_seen": True} if stock.since("4.36") and task == "causal" else {}
    case = sgd_case(task, **tokens)
    whole = case.train(Own)
    for when in (lambda rows, batches: rows > 2, lambda rows, batches: rows > 2 and batches == 4):
        cut = case.but(wrap=running_out(when, backward=True)).train(Own)
        assert error(case, cut.model, whole.model) < 1e-4
        assert getattr(cut.state, "num_input_tokens_seen", 0) == getattr(whole.state, "num_input_tokens_seen", 0)
        for key in ("loss", "size"):
            assert cut.state.log_history[0][key] == pytest.approx(whole.state.log_history[0][key], rel=1e-3)


def test_a_piece_without_labels():
    rows = sgd_case("seq2seq").data()
    rows[1] = {**rows[1], "labels": [-100] * len(rows[1]["labels"])}
    case = given(sgd_case("seq2seq"), train_dataset=lambda: rows)
    cut = case.but(wrap=running_out(lambda rows, batches: rows > 1)).train(Splitting)
    assert error(case, cut.model, case.train(LoopTrainer).model) < 1e-4


def test_one_row_may_be_too_much():
    with pytest.raises(RuntimeError, match="Memory ran out at step 1, even one row at a time"):
        sgd_case("plain", wrap=running_out(lambda rows, batches: True)).train(Splitting)


def test_a_parameter_frozen_before_a_retry_is_frozen_in_later_checkpoints():
    class Freezes(LoopTrainer):
        def run_step(self, run, window):
            if self.state.global_step == 1:
                next(self.model.parameters()).requires_grad_(False)
            super().run_step(run, window)

    auto([], lambda rows, done: rows == 8 and done >= 3, max_steps=6).train(Freezes)
    later = resumed(auto([], lambda rows, done: False, max_steps=6), "out/checkpoint-4", base=Freezes)
    assert not next(later.model.parameters()).requires_grad
