"""LoRA layers that add their product in place, against PEFT's own."""

import pytest
import torch

from looptrainer._unpad import lora
from tests.harness import stock
from tests.harness.architectures import rows_for, tiny, unpadding_error

peft = pytest.importorskip("peft")
TARGETS = ["q_proj", "v_proj", "o_proj", "down_proj"]


def adapted(**settings):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=TARGETS, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(tiny("llama"), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # Otherwise lora_A would have no gradient.
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def first_layer(model):
    return next(module for name, module in model.named_modules() if name.endswith("q_proj"))


@pytest.fixture
def calls(monkeypatch):
    """Of the backward pass."""
    found, backward = [], lora._Lora.backward
    monkeypatch.setattr(lora._Lora, "backward", staticmethod(lambda *args: found.append(1) or backward(*args)))
    if "base_layer" not in first_layer(adapted())._modules:
        pytest.skip("this PEFT's layers are not wrappers")
    return found


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-5),
        ({"gradient_checkpointing": True}, 1e-5),
        pytest.param({"bf16": True}, 3e-2, marks=stock.LLAMA_IN_BF16),
    ],
)
def test_the_gradient_is_pefts(calls, options, tolerance):
    model = adapted()
    model.enable_input_require_grads()
    assert unpadding_error(model, rows_for("causal"), **options)[0] < tolerance
    assert calls


def test_dropout_gives_the_same_masks_and_gradients(calls):
    layer, results = first_layer(adapted(lora_dropout=0.4)).train(), []
    inputs = torch.randn(2, 5, layer.in_features, requires_grad=True)
    for layers in ([], [layer]):
        torch.manual_seed(0)
        with lora.fused(layers):
            output = layer(inputs)
        trained = [each for each in layer.parameters() if each.requires_grad]
        results.append([output, *torch.autograd.grad(output.square().sum(), [inputs, *trained])])
    torch.testing.assert_close(*results)
    assert calls == [1]


def doubled(module, args, output):
    return 2 * output


CHANGES = {
    "a hook on the base": lambda layer: layer.base_layer.register_forward_hook(doubled),
    "a hook on a factor": lambda layer: layer.lora_B["default"].register_forward_hook(doubled),
    "a base that is trained": lambda layer: layer.base_layer.requires_grad_(),
    "merged": lambda layer: layer.merge(),
    "switched off": lambda layer: layer.enable_adapters(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_layer_is_left_to_peft(calls, change):
    layer = first_layer(adapted())
    CHANGES[change](layer)
    inputs = torch.randn(2, 5, layer.in_features, requires_grad=True)
    with lora.fused([layer]):
        output = layer(inputs)
    output.sum().backward()
    assert torch.equal(output, layer(inputs))
    assert not calls


def test_dora_is_left_to_peft(calls):
    if "use_dora" not in peft.LoraConfig.__dataclass_fields__:
        pytest.skip("this PEFT has no DoRA")
    assert unpadding_error(adapted(use_dora=True), rows_for("causal"))[0] < 1e-5
    assert not calls


def test_a_peft_that_computes_something_else_is_noticed_while_the_adapter_is_still_zero(calls, monkeypatch):
    layer = first_layer(adapted())
    torch.nn.init.zeros_(layer.lora_B["default"].weight)
    assert lora.matches_peft(layer, 1e-4)
    own = type(layer).forward
    monkeypatch.setattr(type(layer), "forward", lambda self, x: 2 * own(self, x) - self.base_layer(x))
    assert not lora.matches_peft(layer, 1e-4)
