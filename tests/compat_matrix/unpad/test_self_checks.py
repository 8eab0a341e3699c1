"""A fast path steps aside on a device where it is wrong or slower. In fp16 its gradient obeys the loss scale."""

import pytest
import torch

from looptrainer import LoopTrainer, compat
from looptrainer._unpad import head, lora, speed_trial
from tests.compat_matrix.unpad.test_any_loss import Smoothed
from tests.harness.architectures import counting, messages, path_of, rows_for, tiny, unpadding_error
from tests.harness.case import looping
from tests.harness.devices import in_fp16, needs_scaler
from tests.harness.oracle import error, sgd_case
from tests.harness.runs import assert_resumes_exactly, given
from tests.harness.tasks import TASKS

pytestmark = pytest.mark.usefixtures("_small_pieces")
LOSSES = [LoopTrainer, *[Smoothed] * compat.numbers_nodes()]
CASE = sgd_case("causal")


def test_a_wrong_chunked_loss_is_not_used(monkeypatch):
    plain = head._chunk_loss
    monkeypatch.setattr(head, "_chunk_loss", lambda logits, targets: (plain(logits, targets), logits.mul_(2))[0])
    distance, said = unpadding_error(tiny("llama"), rows_for("causal"))
    assert distance < 1e-5
    assert "only where there is a label" not in said[0]


def test_nor_is_a_lora_layer_whose_gradient_is_wrong(monkeypatch):
    peft, plain = pytest.importorskip("peft"), lora._Lora.backward
    monkeypatch.setattr(lora._Lora, "backward", staticmethod(lambda context, gradient: plain(context, 2 * gradient)))
    model = peft.get_peft_model(tiny("llama"), peft.LoraConfig(r=2, init_lora_weights=False))
    assert unpadding_error(model, rows_for("causal"))[0] < 1e-5


@pytest.fixture
def clock(monkeypatch):
    """The seconds that the next trials take: first without padding, and then with it."""
    readings = []

    def seconds(work, device):
        work()
        return readings.pop(0)

    monkeypatch.setattr(speed_trial, "TIMED_DEVICES", ("cpu",))
    monkeypatch.setattr(speed_trial, "_seconds", seconds)
    return readings


@pytest.mark.parametrize("base", LOSSES)
@pytest.mark.parametrize(("seconds", "steps_aside"), [((1, 2), False), ((3, 1), True), ((3e-4, 1e-4), False)])
def test_a_layout_that_is_slower_steps_aside(clock, base, seconds, steps_aside):
    clock.extend(seconds)
    case = CASE.but(wrap=counting)
    with messages() as said:
        plain, ours = case.train(base), case.train(looping(base, unpad=True))
    assert error(case, ours.model, plain.model) < 1e-4
    assert not clock
    assert (ours.model.computed == plain.model.computed) == steps_aside
    assert any("3.0 times as long" in message for message in said) == steps_aside


def test_a_resumed_run_keeps_that_verdict_without_timing_again(clock):
    clock.extend([3, 1])
    assert_resumes_exactly(CASE.but(dropout=0.2, save_strategy="steps", save_steps=2), looping(unpad=True))


def test_a_reproducible_run_is_never_timed(clock):
    class Reproducible(looping(unpad=True)):
        def init_state(self, run):
            self.args.full_determinism = True

    with messages() as said:
        CASE.but(max_steps=1).train(Reproducible)
    assert path_of(said) in ("flat", "trimmed")


def test_a_padded_batch_that_does_not_fit_is_not_the_faster_one():
    def too_large():
        raise RuntimeError("CUDA out of memory.")

    if not hasattr(torch.cpu, "synchronize"):
        pytest.skip("from torch 2.1")
    assert speed_trial.slowdown(lambda: None, too_large, torch.device("cpu")) is None


def loud(model):
    """One hidden channel is large, as in real models. Summed over a chunk, its gradient is beyond fp16."""
    model.model.norm.weight.data[0], model.model.embed_tokens.weight.data[:, 0] = 400, 1
    model.lm_head.weight.data[:, 0] = 0
    return model


@needs_scaler
@pytest.mark.parametrize("base", LOSSES)
def test_in_fp16_a_lower_loss_scale_cures_the_head_s_overflow(base):
    rows = [{**row, "labels": [-100] + [5] * (len(row["labels"]) - 1)} for row in TASKS["causal"].rows(32)]
    case = CASE.but(wrap=loud, per_device_train_batch_size=32, gradient_accumulation_steps=1, learning_rate=1e-9)
    case = in_fp16(given(case.but(max_steps=5), train_dataset=lambda: rows), init_scale=2.0**12, backoff_factor=2.0**-3)
    with messages() as said:
        plain, ours = case.train(base), case.train(looping(base, unpad=True))
    assert path_of(said) in ("flat", "trimmed")
    assert ours.accelerator.scaler.get_scale() >= plain.accelerator.scaler.get_scale() > 1
    first, second = (run.model.lm_head.weight[:, 0] for run in (plain, ours))
    assert (second / second.norm() - first / first.norm()).norm() < 0.05
    assert second.norm() >= 0.95 * first.norm() > 0


def test_the_chunked_loss_rounds_little_over_a_real_vocabulary():
    """torch's own log_softmax can be a hundred times further off on a CPU."""
    logits = torch.randn(16, 49152, generator=torch.Generator().manual_seed(0)) * 2
    logits[:, 0] += 16
    exact, targets = logits.double().requires_grad_(), torch.ones(16, dtype=torch.long)
    torch.nn.functional.cross_entropy(exact, targets, reduction="sum").backward()
    head._chunk_loss(logits, targets)
    assert (logits - exact.grad).norm() < 1e-6 * exact.grad.norm()
