"""Accumulation against a plain torch loop with SGD: AdamW and clipping would hide a wrong scale."""

import pytest
import torch
from torch.nn import functional
from transformers import Trainer

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.callbacks import at
from tests.harness.oracle import error, in_order, plain_loop, sgd_case, windows_of
from tests.harness.stock import needs
from tests.harness.tasks import TASKS, with_lora

SHAPES = {
    "even": ({"rows": 24}, {}),
    "short_window": ({}, {"short_window": True}),
    "stream_tail": ({"stream": True, "max_steps": 6}, {"short_window": True, "stream": True}),
}
CORRECTED = "LoopTrainer corrected the gradient"


def assert_matches_plain_loop(case, **oracle):
    trainer = case.train(LoopTrainer)
    expected, losses = plain_loop(case, **oracle)
    assert error(case, trainer.model, expected) < 1e-5
    assert [entry["loss"] for entry in trainer.state.log_history[:-1]] == pytest.approx(losses, abs=1e-4)
    return trainer


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("shape", SHAPES)
def test_ours_is_right_and_says_so_where_stock_is_not(task, shape, caplog, record_property):
    changes, kind = SHAPES[shape]
    case = sgd_case(task, **changes)
    assert_matches_plain_loop(case)
    notices = [message for message in caplog.messages if CORRECTED in message]
    assert len(notices) == len(set(notices))

    stock_is_wrong = error(case, case.train(Trainer).model, plain_loop(case)[0]) > 1e-3
    record_property(f"stock_wrong:{task}:{shape}", stock_is_wrong)
    assert stock_is_wrong == stock.wrong_gradient(task, **kind)
    assert bool(notices) == (stock_is_wrong or stock.faults_cancel(task))


def test_fewer_batches_than_one_window():
    assert_matches_plain_loop(sgd_case("plain", rows=7))


def test_lora():
    assert_matches_plain_loop(sgd_case("causal", wrap=with_lora))


def test_a_micro_batch_without_labels():
    case = sgd_case("causal", label_smoothing_factor=0.1 if stock.since("4.46") else 0.0)
    rows = case.data()
    for row in rows[:4]:
        row["labels"] = [-100] * len(row["labels"])
    trainer = case.but(extras=lambda model: {"train_dataset": rows}).train(LoopTrainer)
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def smoothed(model, batch):
    labels = batch.pop("labels")
    logits = model(**batch).logits[:, :-1].transpose(1, 2)
    return functional.cross_entropy(logits, labels[:, 1:], label_smoothing=0.1)


def test_label_smoothing(record_property):
    assert_matches_plain_loop(sgd_case("causal", label_smoothing_factor=0.1), loss=smoothed)

    case = sgd_case("causal", label_smoothing_factor=0.1, rows=22)
    stock_is_wrong = error(case, case.train(Trainer).model, plain_loop(case, loss=smoothed)[0]) > 1e-3
    record_property("stock_wrong:causal:smoothing", stock_is_wrong)
    assert stock_is_wrong == stock.wrong_gradient("causal", smoothing=True)


def test_the_schedule_spans_our_count_of_updates():
    trainer = sgd_case("plain", lr_scheduler_type="linear", logging_steps=0.5).train(LoopTrainer)
    assert (trainer.state.global_step, trainer.state.max_steps, trainer.state.epoch) == (6, 6, 2)
    assert [trainer.lr_scheduler.lr_lambdas[0](step) for step in (3, 6)] == [0.5, 0]
    assert [entry["step"] for entry in trainer.state.log_history[:-1]] == [3, 6]
    assert trainer.args.max_steps == -1


def test_a_window_abandoned_by_a_callback_leaves_no_gradient():
    case = sgd_case("plain", extras=lambda model: {"callbacks": [at("on_substep_end", 1, should_epoch_stop=True)]})
    windows = windows_of(case)
    expected, _ = plain_loop(case, [windows[0], *windows[3:]])
    assert error(case, case.train(LoopTrainer).model, expected) < 1e-5


def test_a_trained_parameter_outside_the_model_is_zeroed():
    offset = torch.nn.Parameter(torch.zeros(()))

    def add_offset(model):
        model.register_forward_hook(lambda module, args, output: {"loss": output["loss"] + offset})
        return model

    def extras(model):
        return {"optimizers": (torch.optim.SGD([*model.parameters(), offset], lr=0.1), None)}

    sgd_case("plain", wrap=add_offset, extras=extras).train(LoopTrainer)
    assert offset.item() == pytest.approx(-0.6)  # six updates with a gradient of one


class Wrapper(torch.nn.Module):
    """Has **kwargs, so stock trusts it with the count. `use` decides what it does with it."""

    def __init__(self, model, use):
        super().__init__()
        self.inner, self.use = model, use

    def forward(self, x, labels, **kwargs):
        loss = self.inner(x, labels)["loss"]
        count = kwargs.get("num_items_in_batch")
        return {"loss": loss if count is None else self.use(loss, len(x), count)}


USES = {
    "divides": lambda loss, size, count: loss * size / count,
    "item": lambda loss, size, count: loss * size / int(count),
    "multiplies": lambda loss, size, count: loss * (size / float(count)),
    "ignores": lambda loss, size, count: loss,
    "ignores_but_divides_by_as_much": lambda loss, size, count: (loss.log() * 12 / 12).exp().clone(),
}


@pytest.mark.parametrize("use", USES)
def test_a_model_may_use_the_count_or_not(use):
    case = sgd_case(
        "plain", rows=28, wrap=lambda model: Wrapper(model, USES[use])
    )  # equal batches: one oracle fits all
    assert_matches_plain_loop(case)


@needs("4.43", "a torch whose compiler works with current numpy and setuptools")
def test_a_compiled_function_may_use_the_count():
    use = torch.compile(USES["divides"], backend="aot_eager", fullgraph=True)
    assert_matches_plain_loop(sgd_case("plain", rows=28, wrap=lambda model: Wrapper(model, use)))


@pytest.mark.parametrize("task", TASKS)
def test_finding_out_what_a_model_s_loss_is_takes_no_extra_pass(task):
    modes = []

    def note_passes(model):
        model.register_forward_pre_hook(lambda module, args: modes.append(module.training))
        return model

    sgd_case(task, wrap=note_passes).train(LoopTrainer)
    assert modes == [True] * 14


def own_mean_loss(declared):
    def subclass(base):
        class OwnMean(in_order(base)):
            loss_is_scaled_for_ga = declared

            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return model(**inputs)["loss"]

        return OwnMean

    return subclass


@pytest.mark.parametrize("declared", [None, False])
def test_own_mean_loss_is_averaged(declared):
    assert_matches_plain_loop(
        sgd_case("plain", wrap=lambda model: Wrapper(model, USES["divides"]), subclass=own_mean_loss(declared))
    )


@needs("4.48.1", "a release that scales a kwargs model's loss rightly")
def test_declaring_the_loss_scaled_gives_stock_weights_back():
    def declared(base):
        return type("Declared", (in_order(base),), {"loss_is_scaled_for_ga": True})

    case = sgd_case("plain", rows=24, wrap=lambda model: Wrapper(model, USES["ignores"]), subclass=declared)
    added_up = case.but(learning_rate=0.1 / 3)
    assert error(case, added_up.train(LoopTrainer).model, plain_loop(case)[0]) < 1e-5


def test_own_backward_is_right():
    def subclass(base):
        class Direct(in_order(base)):
            def training_step(self, model, inputs, *count):
                """As the installed release's own training_step does it for a plain model."""
                loss, size = model(**inputs)["loss"], self.args.gradient_accumulation_steps
                self.accelerator.backward(loss / size if stock.since("4.48") else loss)
                return loss.detach() / size

        return Direct

    assert_matches_plain_loop(sgd_case("plain", rows=22, subclass=subclass))


def test_accelerate_is_left_as_stock_set_it():
    def drive(trainer):
        before = trainer.accelerator.gradient_accumulation_steps
        trainer.train()
        assert trainer.accelerator.gradient_accumulation_steps == before

    assert sgd_case("plain", drive=drive).train(LoopTrainer).state.global_step == 6
