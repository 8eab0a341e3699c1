"""unpad on a device. Each test says which way was taken, since a device error would end in a quiet fallback."""

import pytest
import torch

from looptrainer import LoopTrainer, compat
from tests.compat_matrix.unpad.test_any_loss import READING, LaterReadsPadding, Smoothed
from tests.gpu.test_device import PRECISIONS
from tests.harness.architectures import (
    messages,
    path_of,
    rows_for,
    tiny,
    tree_rows,
    unpadding_error,
    variable_length_kernel,
)
from tests.harness.case import Case, looping
from tests.harness.devices import DEVICE, in_fp16, needs_cuda, needs_half_precision
from tests.harness.oracle import error, sgd_case
from tests.harness.runs import assert_resumes_exactly, given
from tests.harness.tasks import with_lora

pytestmark = pytest.mark.usefixtures("_small_pieces")
LOSSES = pytest.mark.parametrize("base", [LoopTrainer, Smoothed], ids=["the model's loss", "own loss"])


def distance_at(precision, model, rows, side, base, **options):
    if precision == "fp16":
        base = in_fp16(Case(), init_scale=2.0**10).subclass(base)
    distance, said = unpadding_error(
        model, rows, side, base, **options, **{precision: True} if precision != "fp32" else {}
    )
    return distance / (1e-3 if precision == "fp32" else 3e-2), path_of(said)


@PRECISIONS
@LOSSES
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_tree_has_the_padded_gradient(side, base, precision):
    distance, way = distance_at(precision, tiny("llama"), tree_rows(3), side, base)
    assert (distance < 1, way) == (True, "flat")


@needs_half_precision
@LOSSES
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_variable_length_kernel_is_used_and_right(monkeypatch, precision, checkpointing, base):
    calls = []
    real = compat.variable_length_kernel(torch.device(DEVICE)) if DEVICE == "cuda" else variable_length_kernel([])
    if real is None:
        pytest.skip("this torch or this GPU has no such kernel")

    def kernel(query, *args, **kwargs):
        calls.append(len(query))
        return real(query, *args, **kwargs)

    monkeypatch.setattr(compat, "variable_length_kernel", lambda device: kernel)
    model = tiny("llama", hidden_size=128, head_dim=32)
    distance, way = distance_at(precision, model, tree_rows(3), "left", base, gradient_checkpointing=checkpointing)
    assert (distance < 1, way) == (True, "flat")
    assert max(calls) > 20, "it has failed its trial, which has fewer tokens"


@needs_cuda
@LOSSES
def test_so_is_flash_attention(base):
    pytest.importorskip("flash_attn")
    model = tiny("llama", attention="flash_attention_2", hidden_size=128, head_dim=32)
    distance, way = distance_at("bf16", model, tree_rows(3), "right", base)
    assert (distance < 1, way) == (True, "flat")


@PRECISIONS
def test_lora_with_checkpointing(precision):
    model = tiny("llama")
    model.enable_input_require_grads()
    model = with_lora(model)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    distance, way = distance_at(precision, model, tree_rows(3), "right", LoopTrainer, gradient_checkpointing=True)
    assert (distance < 1, way) == (True, "flat")


def test_an_encoder_is_trimmed():
    distance, way = distance_at("fp32", tiny("bert", "rows"), rows_for("rows"), "right", LoopTrainer)
    assert (distance < 1, way) == (True, "trimmed")


@pytest.mark.parametrize("base", [READING["an unmasked z-loss"], LaterReadsPadding], ids=["at once", "later"])
def test_a_loss_that_reads_padding_is_noticed(base):
    case = sgd_case("causal", max_steps=2)
    with messages() as said:
        assert error(case, case.train(looping(base, unpad=True)).model, case.train(base).model) < 1e-3
    assert "reads the model's outputs at padding" in said[-1]


@LOSSES
def test_a_resume_with_dropout_is_exact(base):
    case = Case("causal").but(save_strategy="steps", save_steps=1, max_steps=3, eval_strategy="steps", eval_steps=3)
    rows = [{key: [7] * 10 + values for key, values in row.items()} for row in case.data()]
    with messages() as said:
        assert_resumes_exactly(given(case, train_dataset=lambda: rows), looping(base, unpad=True), steps=[2])
    assert path_of(said) == "flat"


@LOSSES
def test_a_run_that_times_its_layout_is_right_whichever_way_it_goes(base, monkeypatch):
    monkeypatch.setattr("looptrainer._unpad.speed_trial.TIMED_DEVICES", (DEVICE,))
    case = sgd_case("causal", max_steps=2, full_determinism=False)
    with messages() as said:
        assert error(case, case.train(looping(base, unpad=True)).model, case.train(base).model) < 1e-3
    assert path_of(said) == "flat" or "times as long" in said[0]
