"""What only a CUDA device shows. LOOPTRAINER_TEST_GPU=cpu runs the same code on the CPU, to check the tests."""

import math
import os
from functools import partial

import pytest
import torch

from looptrainer import LoopTrainer
from tests.harness.architectures import path_of, rows_for, tiny, unpadding_error
from tests.harness.case import Case, isolated, looping
from tests.harness.differential import compare
from tests.harness.oracle import error, flat, plain_loop, sgd_case
from tests.harness.runs import assert_resumes_exactly
from tests.harness.sessions import fed, opened

REHEARSAL = os.environ.get("LOOPTRAINER_TEST_GPU") == "cpu"
DEVICE = "cpu" if REHEARSAL else "cuda"
pytestmark = pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="no CUDA device")
needs_cuda = pytest.mark.skipif(REHEARSAL, reason="nothing on the CPU stands in for this")
ON_DEVICE = {"use_cpu": REHEARSAL, "full_determinism": True}
CASE = Case("causal", ON_DEVICE)
SAVING = {"save_strategy": "steps", "save_steps": 1}


def overflowing(model, calls=(3,)):
    """The fourth micro-batch's gradient is infinite."""
    count = iter(range(10**6))

    def spoil(module, args, output):
        if module.training and next(count) in calls:
            output.loss.register_hook(partial(torch.mul, other=math.inf))

    model.register_forward_hook(spoil)
    return model


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, pytest.param({"fp16": True}, marks=needs_cuda)], ids=str)
def test_equals_stock(precision):
    trainer = compare(CASE.but(**precision, eval_strategy="epoch", save_strategy="epoch")).trainer
    assert flat(trainer.model).device.type == DEVICE


def test_equals_a_plain_loop():
    case = sgd_case("causal", **ON_DEVICE)
    assert error(case, flat(case.train(LoopTrainer).model).cpu(), plain_loop(case)[0]) < 1e-3


@needs_cuda
def test_fp16_skips_an_overflow_as_stock_does():
    trainer = compare(CASE.but(fp16=True, wrap=overflowing), ignore=["weights"]).trainer
    assert trainer.accelerator.scaler.get_scale() < 2**16
    assert trainer.lr_scheduler.last_epoch < trainer.state.global_step
    assert flat(trainer.model).isfinite().all()


def test_bf16_skips_an_infinite_gradient():
    trainer = CASE.but(bf16=True, wrap=overflowing).train(LoopTrainer)
    assert trainer.state.log_history[-1]["skipped_updates"] == 1
    assert flat(trainer.model).isfinite().all()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("precision", [{}, pytest.param({"fp16": True}, marks=needs_cuda)], ids=str)
def test_the_device_s_generator_and_the_scaler_are_resumed(precision, background):
    assert_resumes_exactly(CASE.but(**SAVING, **precision), looping(background_save=background))


def test_a_replay_has_the_same_dropout():
    class Twice(LoopTrainer):
        def compute_gradients(self, run, window):
            super().compute_gradients(run, window)
            self.zero_gradients(run)
            return super().compute_gradients(run, window)

    assert torch.equal(flat(CASE.train(Twice).model), flat(CASE.train(LoopTrainer).model))


def test_torch_compile():
    def afresh(trainer):
        torch._dynamo.reset()
        return trainer.train()

    backend = {"torch_compile_backend": "eager"} if REHEARSAL else {}
    trainer = compare(CASE.but(torch_compile=True, max_steps=2, drive=afresh, **backend)).trainer
    assert hasattr(trainer.model_wrapped, "_orig_mod")


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("precision", "rounding"),
    [({}, 1e-3), ({"bf16": True}, 3e-2), pytest.param({"fp16": True}, 1e-2, marks=needs_cuda)],
)
def test_unpadding_gives_the_same_gradient(precision, rounding, side):
    """In half precision this goes through torch's variable-length attention, where there is one."""
    model = tiny("llama").to(DEVICE)
    distance, said = unpadding_error(model, rows_for("causal"), side, use_cpu=REHEARSAL, **precision)
    assert distance < rounding
    assert path_of(said) == "flat"


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, pytest.param({"fp16": True}, marks=needs_cuda)], ids=str)
def test_a_session_goes_on_with_the_device_s_generator(precision):
    case, rows = CASE.but(**precision), CASE.data()
    with isolated():
        first, second = fed(opened(case), [rows]), opened(case)
        first.forward_backward(rows[:5])
        first.save_state("state")
        second.load_state("state")
        assert torch.equal(flat(fed(first, [rows]).model), flat(fed(second, [rows]).model))
        second.export_weights("model")
