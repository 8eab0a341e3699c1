"""Adapters train as on stock, are saved, loaded as the best, and resumed exactly."""

import peft
import pytest
import torch
import transformers

from looptrainer import LoopTrainer
from tests.harness.case import Case, looping
from tests.harness.differential import compare
from tests.harness.runs import assert_resumes_exactly, scored
from tests.harness.tasks import SIZES


def lora(model):
    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj"], modules_to_save=["lm_head"])
    return peft.get_peft_model(model, config)


def prompt_tuning(model):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def qlora(_):
    sizes = {**SIZES, "hidden_size": 64, "intermediate_size": 64}  # one block of 4-bit weights per row
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained("base")
    quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.LlamaForCausalLM.from_pretrained("base", quantization_config=quantized, device_map={"": "cpu"})
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))


class AdapterCase(Case):
    def model(self):
        """The seed changes the adapter alone: a checkpoint doesn't hold the frozen weights."""
        model = Case.model(self.but(seed=0))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.01 * self.seed
        return model


WRAPS = pytest.mark.parametrize("wrap", [lora, prompt_tuning, qlora])


@WRAPS
def test_equals_stock(wrap):
    case = AdapterCase("causal", wrap=wrap).but(save_strategy="epoch", eval_strategy="epoch")
    assert compare(case.but(load_best_model_at_end=True)).output.global_step == 6


@WRAPS
@pytest.mark.parametrize("background", [False, True])
def test_resuming_is_exact(wrap, background):
    case = AdapterCase("causal", wrap=wrap).but(save_strategy="steps", save_steps=1)
    assert_resumes_exactly(case, looping(background_save=background), steps=[1, 3, 4])


@WRAPS
def test_the_best_adapter_is_loaded_and_opens_with_peft(wrap):
    def adapter(model):
        return {name: value.clone() for name, value in peft.get_peft_model_state_dict(model).items()}

    states = {}

    class Noting(LoopTrainer):
        def run_evaluation(self, run):
            states[self.state.global_step] = adapter(self.model)
            return super().run_evaluation(run)

    case = scored(AdapterCase("causal", wrap=wrap), [9, 1, 8, 7, 6, 5]).but(save_strategy="steps", save_total_limit=1)
    trainer = case.but(drive=lambda trainer: (trainer.train(), trainer.save_model("final"))).train(Noting)
    fresh = case.model()
    peft.set_peft_model_state_dict(fresh, peft.load_peft_weights("final"))
    for model in (trainer.model, fresh):
        torch.testing.assert_close(adapter(model), states[2], atol=0, rtol=0)
    assert any(not torch.equal(states[2][name], states[6][name]) for name in states[2])
