"""Values that are not finite stay out of buffers and checkpoints, and never pass for a result."""

import math
import os

import pytest
import torch

from looptrainer import LoopTrainer
from tests.harness.case import isolated, looping
from tests.harness.oracle import sgd_case
from tests.harness.ranks import on_ranks
from tests.harness.runs import SAVING, given, steps_saved
from tests.harness.sessions import fed, opened


class Average(torch.nn.Module):
    """Assigns a new buffer in each pass, where BatchNorm writes in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, x):
        self.mean = x.detach().mean(0) if self.mean is None else 0.5 * (self.mean + x.detach().mean(0))
        return x - self.mean


@pytest.mark.parametrize("bad", [0, 5])
@pytest.mark.parametrize("column", ["x", "labels"])
@pytest.mark.parametrize("layer", [lambda: torch.nn.BatchNorm1d(16), Average], ids=["BatchNorm", "assigned"])
def test_a_skipped_update_leaves_the_buffers_as_if_its_window_had_not_been_there(layer, column, bad):
    def wrap(model):
        model.layers.insert(1, layer())
        return model

    case = sgd_case("plain", wrap=wrap, rows=24, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    rows, start = case.data(), bad // 4 * 4
    with_bad_value = [
        {**row, column: [math.nan] * 4 if column == "x" else math.nan} if i == bad else row
        for i, row in enumerate(rows)
    ]
    if layer is Average and column == "labels" and bad == 0:
        pytest.skip("a buffer that the first window made, with finite values, is kept")
    got = given(case, train_dataset=lambda: with_bad_value).train(LoopTrainer)
    expected = given(case, train_dataset=lambda: rows[:start] + rows[start + 4 :]).train(LoopTrainer)
    torch.testing.assert_close(got.model.state_dict(), expected.model.state_dict(), atol=0, rtol=0)


def corrupting(step, value=math.nan, base=LoopTrainer):
    class Spoils(base):
        def optimizer_step(self, run, window):
            super().optimizer_step(run, window)
            if self.state.global_step + 1 == step and self.args.process_index == self.args.world_size - 1:
                self.model.layers[0].bias.data[0] = value  # After a tanh, inf leaves the loss and gradients finite.

    return Spoils


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("step", "value"), [(3, math.nan), (4, math.nan), (3, math.inf)])
def test_such_weights_end_the_run_and_push_out_no_checkpoint(step, value, ranks):
    def work(rank):
        words = (
            rf"layers\.0\.bias is not finite .* after step {step if value != math.inf else 4}, .* is out/checkpoint-2"
        )
        with pytest.raises(RuntimeError, match=words):
            SAVING.but(save_total_limit=1).train(corrupting(step, value, looping(background_save=ranks == 1)))
        return steps_saved()

    assert on_ranks(ranks, work) == [[2]] * ranks


def test_nor_are_they_returned_from_the_last_step_or_saved_as_the_model():
    def drive(trainer):
        with pytest.raises(RuntimeError, match=r"not finite .* after step 3, .* no checkpoint yet"):
            trainer.train()
        with pytest.raises(RuntimeError, match=r"is not finite .*, so it is not saved"):
            trainer.save_model("final")

    SAVING.but(max_steps=3, save_strategy="no", drive=drive).train(corrupting(3))
    assert not os.path.exists("final")


def test_nor_by_a_session():
    with isolated():
        session = fed(opened(SAVING, corrupting(1)), [SAVING.data()])
        for call in (session.save_state, session.export_weights, lambda folder: session.close()):
            with pytest.raises(RuntimeError, match="is not finite"):
                call("folder")
    assert not os.path.exists("folder")


def test_a_run_that_applies_everything_goes_on_without_saving_them(caplog):
    trainer = SAVING.but(save_total_limit=1).train(corrupting(3, base=looping(nonfinite="stock")))
    assert (trainer.state.global_step, steps_saved()) == (12, [2])
    assert "Step 4 is not saved" in caplog.text


def test_a_mask_of_infinities_and_a_large_sum_are_no_fault():
    def wrap(model):
        model.mask = torch.nn.Parameter(torch.tensor([0.0, -math.inf]), requires_grad=False)
        model.register_buffer("lowest", torch.zeros(1))
        model.register_buffer("large", torch.full((4,), 6e4, dtype=torch.float16))
        model.register_forward_hook(lambda *args: model.lowest.fill_(math.inf) is None or None)
        return model

    SAVING.but(wrap=wrap, max_steps=4).train(LoopTrainer)
    assert steps_saved() == [2, 4]


def test_a_buffer_that_is_never_saved_may_hold_a_nan():
    def with_diagnostic(model):
        model.register_buffer("diagnostic", torch.zeros(()), persistent=False)
        model.register_forward_hook(lambda module, *_: setattr(module, "diagnostic", torch.zeros(0).mean()))
        return model

    SAVING.but(wrap=with_diagnostic, max_steps=2).train(LoopTrainer)
    assert steps_saved() == [2]
