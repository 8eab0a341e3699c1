"""Gradients that are not finite, losses that are not, and runs with nothing to learn from."""

import math
from statistics import fmean

import pytest
import torch

from looptrainer import LoopOptions, LoopTrainer
from tests.harness.case import looping
from tests.harness.oracle import error, flat, plain_loop, sgd_case, windows_of
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import assert_resumes_exactly, given, steps_saved
from tests.harness.tasks import TASKS, Stream

CASE = sgd_case("plain")  # windows of 3, 3 and 1 batches, twice


def spoiling(batches, value=math.nan, where="loss"):
    """For `Case.wrap`: spoil these training batches, counted from 0."""

    def wrap(model):
        model.register_buffer("calls", torch.tensor(-1), persistent=False)  # A replay's calls are taken back.

        def spoil(module, args, output):
            if not module.training or module.calls.add_(1).item() not in batches:
                return None
            if where == "last bias":  # no change to the loss, or to any other gradient
                bias = module.layers[-1].bias * 1
                bias.register_hook(lambda gradient: gradient * value)
                return {"loss": output["loss"] + (bias - bias.detach()).sum()}
            return {"loss": output["loss"] * value if where == "loss" else output["loss"] + value}

        model.register_forward_hook(spoil)
        return model

    return wrap


def logged(trainer, key):
    return [entry.get(key) for entry in trainer.state.log_history if "loss" in entry]


def distance(trainer, windows):
    return error(CASE, trainer.model, plain_loop(CASE, windows)[0])


WINDOWS = windows_of(CASE)
WITHOUT_SECOND = [WINDOWS[0], *WINDOWS[2:]]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["loss", "last bias"])
def test_the_update_is_skipped_named_and_counted(where, value, caplog):
    trainer = CASE.but(wrap=spoiling({4}, value, where), max_grad_norm=1e6).train(LoopTrainer)
    assert distance(trainer, WITHOUT_SECOND) < 1e-5
    name = "layers.0.weight" if where == "loss" else "layers.3.bias"
    assert f"The gradient of {name} is not finite (NaN or inf) at step 2, so this update is skipped" in caplog.text
    assert logged(trainer, "skipped_updates") == [None, 1, 1, 1, 1, 1]
    assert trainer.state.log_history[-1]["skipped_updates"] == 1
    assert (trainer.state.global_step, trainer.lr_scheduler.last_epoch) == (6, 5)


def test_the_optimizer_s_state_is_spared():
    trainer = CASE.but(wrap=spoiling({4}), optim="adamw_torch").train(LoopTrainer)
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {5}
    assert flat(trainer.model).isfinite().all()


def test_ten_in_a_row_raise_and_nine_do_not():
    case = CASE.but(gradient_accumulation_steps=1, num_train_epochs=4)
    assert case.but(wrap=spoiling({*range(1, 10), *range(11, 20)})).train(LoopTrainer).state.global_step == 28
    with pytest.raises(RuntimeError, match=r"layers\.0\.weight is not finite .* at step 11, which makes 10 steps"):
        case.but(wrap=spoiling(range(1, 11))).train(LoopTrainer)


def test_raising_at_once():
    def drive(trainer):
        with pytest.raises(RuntimeError, match=r"layers\.3\.bias is not finite .* at step 2\."):
            trainer.train()

    trainer = CASE.but(wrap=spoiling({4}, where="last bias"), drive=drive).train(looping(nonfinite="raise"))
    assert distance(trainer, WINDOWS[:1]) < 1e-5


def test_behaving_as_stock():
    assert flat(CASE.but(wrap=spoiling({4})).train(looping(nonfinite="stock")).model).isnan().all()
    with pytest.raises(ValueError, match="nonfinite must be 'skip', 'raise' or 'stock'"):
        LoopOptions(nonfinite="ignore")


@pytest.mark.parametrize("mends", [True, False])
def test_what_counts_is_the_gradient_that_the_optimizer_would_get(mends):
    class Meddling(LoopTrainer):
        def clip_gradients(self, run):
            gradient = self.model.layers[-1].bias.grad
            if self.state.global_step == 1:
                gradient.nan_to_num_() if mends else gradient.fill_(math.nan)

    trainer = CASE.but(wrap=spoiling({4} if mends else (), where="last bias")).train(Meddling)
    assert flat(trainer.model).isfinite().all()
    assert logged(trainer, "skipped_updates")[-1] == (None if mends else 1)


def test_an_update_made_from_the_loss_alone_is_skipped_too():
    class WithoutGradients(LoopTrainer):
        def compute_gradients(self, run, window):
            self.loss = self.window_loss(run, window) * (math.nan if self.state.global_step == 1 else 1)
            return self.loss

        def optimizer_step(self, run, window):
            self.model.layers[-1].bias.data -= self.loss

    assert flat(CASE.train(WithoutGradients).model).isfinite().all()


def test_a_huge_finite_gradient_is_not_skipped():
    trainer = CASE.but(wrap=spoiling({4}, 1e25), max_grad_norm=1.0).train(LoopTrainer)
    assert logged(trainer, "skipped_updates") == [None] * 6


@pytest.mark.parametrize("where", ["loss", "added"])
def test_a_nan_loss_is_left_out_of_means_or_logged_as_nan(where):
    losses = plain_loop(CASE, WITHOUT_SECOND if where == "loss" else WINDOWS)[1]
    losses = losses if where == "loss" else [losses[0], *losses[2:]]
    case = CASE.but(wrap=spoiling({4}, where=where))
    assert logged(case.train(LoopTrainer), "loss") == pytest.approx(
        [losses[0], math.nan, *losses[1:]], abs=1e-4, nan_ok=True
    )
    trainer = case.but(logging_steps=3).train(LoopTrainer)
    assert logged(trainer, "loss") == pytest.approx([fmean(losses[:2]), fmean(losses[2:])], abs=1e-4)
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(fmean(losses))
    assert math.isnan(logged(case.but(logging_steps=3, logging_nan_inf_filter=False).train(LoopTrainer), "loss")[0])


def test_the_counts_span_a_resume():
    rows = [{**row, "labels": math.nan} if index == 13 else row for index, row in enumerate(CASE.data())]
    case = given(CASE, train_dataset=lambda: rows).but(save_strategy="steps", save_steps=1, logging_steps=3)
    assert logged(assert_resumes_exactly(case), "skipped_updates") == [1, 2]


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="a scaler on the CPU: from torch 2.3")
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_scaler_of_fp16_keeps_its_own_skipping(by_hand):
    def with_scaler(trainer):
        trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=2**40)
        trainer.train()

    class ByHand(LoopTrainer):
        def optimizer_step(self, run, window):
            for parameter in self.model.parameters():
                parameter.data -= 0.01 * parameter.grad

    case = CASE.but(
        fp16=True, drive=with_scaler, gradient_accumulation_steps=1, wrap=spoiling(range(12), math.inf), max_steps=30
    )
    trainer = case.train(ByHand if by_hand else LoopTrainer)
    assert trainer.accelerator.scaler.get_scale() <= 2**28
    assert flat(trainer.model).isfinite().all()
    assert set(logged(trainer, "skipped_updates")) == {None}


def test_both_processes_skip_when_one_has_a_bad_gradient():
    class Spoiling(LoopTrainer):
        def clip_gradients(self, run):
            if (self.args.process_index, self.state.global_step) == (1, 1):
                self.model.layers[-1].bias.grad.fill_(math.nan)  # after the exchange, so the other has none

    def work(rank):
        trainer = CASE.but(rows=48).train(Spoiling)
        return flat(trainer.model), logged(trainer, "skipped_updates")[-1]

    (first, skipped), (second, also_skipped) = on_two_ranks(work)
    assert torch.equal(first, second)
    assert skipped == also_skipped == 1


def unlabelled(rows):
    return [{**row, "labels": [-100] * len(row["labels"])} for row in rows]


@pytest.mark.parametrize("options", [{}, {"label_smoothing_factor": 0.1}, {"max_steps": 1}])
def test_a_run_with_no_label_is_an_error(options):
    case = given(sgd_case("causal", **options), train_dataset=lambda: unlabelled(TASKS["causal"].rows(26)))
    with pytest.raises(ValueError, match=r"Nothing was learnt in [13] steps, as no batch had a label"):
        case.train(LoopTrainer)


def test_a_run_may_begin_with_many_windows_that_have_no_label():
    rows = TASKS["causal"].rows(60)
    case = sgd_case("causal", gradient_accumulation_steps=1, num_train_epochs=1)
    trainer = given(case, train_dataset=lambda: unlabelled(rows[:48]) + rows[48:]).train(LoopTrainer)
    assert error(case, trainer.model, plain_loop(case, windows_of(case.but(rows=60))[12:])[0]) < 1e-5


def test_a_run_whose_every_update_was_skipped_is_an_error():
    with pytest.raises(ValueError, match="Nothing was learnt in 6 steps, as every gradient was NaN"):
        CASE.but(wrap=spoiling(range(99))).train(LoopTrainer)


@pytest.mark.parametrize(
    "case", [CASE.but(rows=0, stream=True, max_steps=3), CASE.but(rows=3, dataloader_drop_last=True)]
)
def test_a_run_with_no_batch_is_an_error(case):
    with pytest.raises(ValueError, match="gave no batch"):
        case.train(LoopTrainer)


def test_a_stream_that_runs_dry_is_saved(caplog):
    case = CASE.but(max_steps=10, gradient_accumulation_steps=1, save_strategy="steps", save_steps=3)
    assert given(case, train_dataset=lambda: Stream(iter(CASE.data()))).train(LoopTrainer).state.global_step == 7
    assert steps_saved() == [3, 6, 7]
    assert "stops at step 7 of 10" in caplog.text
