"""A device without float64, a model that lies on two devices, and the simulated device's own refusals."""

import pytest
import torch
from ema import Ema
from sam import Sam

from looptrainer import LoopTrainer
from looptrainer._utils.distributed import Collectives
from tests.harness.architectures import messages, path_of
from tests.harness.case import Case, isolated, looping
from tests.harness.oracle import error, plain_loop, sgd_case
from tests.harness.runs import assert_resumes_exactly
from tests.harness.sessions import calls_of, fed, opened
from tests.harness.simulated_device import meter
from tests.simulated.test_costs import ExtraLoss, OwnLoss

SAVING = {"save_strategy": "steps", "save_steps": 2}


def test_the_device_refuses_a_misplaced_tensor():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="sim") + torch.ones(2)


@pytest.fixture
def _as_on_mps(monkeypatch):
    monkeypatch.setattr(meter, "has_float64", False)
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2, device="sim").double()


@pytest.mark.usefixtures("_as_on_mps")
@pytest.mark.parametrize("base", [LoopTrainer, OwnLoss, ExtraLoss, Sam, looping(perplexity=True)])
def test_nothing_needs_float64(base):
    case = Case("causal").but(**SAVING, max_steps=4, include_num_input_tokens_seen=True)
    evaluating = {} if base is OwnLoss else {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    assert_resumes_exactly(case.but(**evaluating), base, steps=[2])


@pytest.mark.usefixtures("_as_on_mps")
def test_nor_does_unpad_or_a_session():
    case = sgd_case("causal")
    with isolated(), messages() as said:
        session = fed(opened(case, looping(unpad=True)), calls_of(case), call_size=8)
    assert path_of(said) == "flat"
    assert error(case, session.model, plain_loop(case)[0]) < 1e-4


def spread(model):
    """As `device_map` leaves a model: its last layers and its loss are on another device, here the CPU."""
    layers = (model.model.norm, model.lm_head)
    model.to("sim")
    for layer in layers:
        layer.cpu().register_forward_pre_hook(lambda _, args: (args[0].cpu(),))
    model.hf_device_map = {"model.layers": 0, "model.norm": 1, "lm_head": 1}
    return model


@pytest.mark.parametrize("base", [LoopTrainer, ExtraLoss, looping(unpad=True)], ids=["plain", "extra loss", "unpad"])
def test_a_model_on_two_devices_gets_the_right_gradient(base):
    case = sgd_case("causal", max_grad_norm=100.0, eval_strategy="epoch")
    trainer = case.but(wrap=spread).train(base)
    assert {parameter.device.type for parameter in trainer.model.parameters()} == {"sim", "cpu"}
    assert error(case, trainer.model, case.train(base).model) < 1e-4


@pytest.mark.parametrize("base", [Sam, Ema, looping(background_save=True)], ids=["sam", "ema", "background"])
def test_and_resumes_exactly(base):
    assert_resumes_exactly(Case("causal", wrap=spread).but(**SAVING), base, steps=[2])


def test_a_gradient_on_the_cpu_is_averaged_on_the_device(monkeypatch):
    def all_reduce(tensor):
        assert tensor.device.type == "sim", "NCCL takes no other"
        tensor.mul_(3)

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    ranks, parameter = Collectives(Case().build(LoopTrainer).accelerator), torch.zeros(2, requires_grad=True)
    ranks.count, parameter.grad = 2, torch.ones(2)
    ranks.average_gradients([parameter])
    assert parameter.grad.tolist() == [1.5, 1.5]


def test_a_gradient_on_the_cpu_loses_fp16_s_scale_too():
    class Shifted(LoopTrainer):
        def init_state(self, run):
            self.shift = torch.zeros((), requires_grad=True)
            self.second = torch.optim.SGD([self.shift], lr=1.0)

        def extra_losses(self, inputs, outputs):
            return {"shift": (3 * self.shift).to("sim")}

        def optimizer_step(self, run, window):
            self.second.step()

    case = sgd_case("plain", max_steps=1)
    with isolated():
        trainer = case.build(Shifted)
        trainer.accelerator.scaler = torch.amp.GradScaler("sim", init_scale=64.0)
        trainer.train()
    assert trainer.shift.item() == pytest.approx(-3)
