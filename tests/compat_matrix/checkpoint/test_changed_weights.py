"""Weights that a checkpoint usually leaves out are saved once training has changed them."""

import os
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import Trainer

from looptrainer import LoopTrainer
from looptrainer._checkpoint import validation
from looptrainer._utils import tensors
from tests.harness import stock
from tests.harness.case import isolated, looping
from tests.harness.ranks import on_ranks
from tests.harness.runs import SAVING, Steps, crashed, given, same_weights, scored
from tests.harness.sessions import fed, opened
from tests.harness.tasks import collate, with_lora

LORA = SAVING.but(task="causal", wrap=with_lora, max_steps=6, learning_rate=0.05, dropout=0.0)


def moving_frozen(base=LoopTrainer, at=2):
    """Like ReLoRA's merge, it writes through `.data`, which leaves no trace in the tensor's version."""

    class Moves(base):
        def optimizer_step(self, run, window):
            super().optimizer_step(run, window)
            if self.state.global_step == at:
                frozen = [each for each in self.model.parameters() if not each.requires_grad and each.ndim == 2]
                frozen[1].data[1, 1] += 0.5

    return Moves


def from_step(case, step, base):
    """With the same frozen weights as the first run began with."""
    return case.but(output_dir="again", drive=lambda trainer: trainer.train(f"out/checkpoint-{step}")).train(base)


def adapter_keys(folder):
    return set(peft.utils.load_peft_weights(folder))


def freezing_the_body(model):
    model.model.requires_grad_(False)
    return model


OMITTING = pytest.mark.parametrize(
    ("case", "base"),
    [(LORA, LoopTrainer), (LORA.but(wrap=freezing_the_body), looping(save_trainable_only=True))],
    ids=["adapter", "save_trainable_only"],
)


@OMITTING
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_moved_frozen_weight_is_resumed(case, base, ranks):
    def work(rank):
        uninterrupted = case.train(moving_frozen(base))
        return [same_weights(from_step(case, step, moving_frozen(base)), uninterrupted) for step in (2, 4)]

    assert on_ranks(ranks, work) == [[True, True]] * ranks


@OMITTING
@pytest.mark.parametrize("best", [2, 4])
def test_the_best_model_has_the_frozen_weights_of_its_own_step(case, base, best):
    steps, scores = Steps(), [1 if step == best else 9 for step in range(1, 7)]
    assert steps.held_by(given(scored(case, scores), callbacks=lambda: [steps]).train(moving_frozen(base))) == best


def test_without_memory_for_the_first_values_that_is_an_error_which_loses_nothing(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=0))
    steps = Steps()

    def drive(trainer):
        with pytest.raises(RuntimeError, match=r"checkpoint-2 can't be loaded into this model: .* has changed since"):
            trainer.train()

    case = given(scored(LORA, [9, 1, 9, 9, 9, 9]), callbacks=lambda: [steps]).but(drive=drive, save_total_limit=1)
    assert steps.held_by(case.train(moving_frozen())) == 6
    assert sorted(os.listdir("out")) == ["checkpoint-2", "checkpoint-6"]


@pytest.mark.parametrize("own_save", [False, True])
def test_the_saved_adapter_fits_the_base_that_training_began_with(own_save):
    class OwnSave(LoopTrainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.save_pretrained(output_dir)

    case = LORA.but(drive=lambda trainer: (trainer.train(), trainer.save_model("final")))
    trained = case.train(moving_frozen(OwnSave if own_save else LoopTrainer)).model.eval()
    batch = collate(LORA.data())
    for folder in ("final", "out/checkpoint-6"):
        loaded = peft.PeftModel.from_pretrained(LORA.but(wrap=SAVING.wrap).model(), folder)
        assert torch.equal(loaded(**batch).logits, trained(**batch).logits)
    assert len(adapter_keys("final") - adapter_keys("out/checkpoint-2")) == 1


def test_an_adapter_that_is_trained_further_keeps_its_base_tensors():
    LORA.but(drive=lambda trainer: (trainer.train(), trainer.save_model("first"))).train(moving_frozen())
    further = LORA.but(wrap=lambda model: peft.PeftModel.from_pretrained(model, "first", is_trainable=True))
    further.but(drive=lambda trainer: (trainer.train(), trainer.save_model("second"))).train(LoopTrainer)
    assert adapter_keys("second") == adapter_keys("out/checkpoint-2") == adapter_keys("first")
    assert len([name for name in adapter_keys("second") if "lora_" not in name]) == 1


def test_save_model_leaves_the_checkpoints_beside_it_alone():
    def drive(trainer):
        trainer.train()
        trainer.save_model()
        trainer._load_from_checkpoint("out")

    trainer = LORA.but(drive=drive).train(moving_frozen())
    assert list(trainer.model.peft_config) == ["default"]
    assert [validation.fault(path) for path in Path("out").glob("checkpoint-*")] == [None] * 3


def test_an_unchanged_base_is_left_out_also_while_it_is_merged_or_cast():
    def drive(trainer):
        trainer.train()
        trainer.model.base_model.merge_adapter()
        trainer.save_model("merged")

    LORA.but(drive=drive).train(LoopTrainer)
    LORA.but(drive=lambda t: (t.train(), t.model.bfloat16(), t.save_model("cast"))).train(LoopTrainer)
    assert [name for folder in ("merged", "cast") for name in adapter_keys(folder) if "lora_" not in name] == []


def with_trained_norm(model):
    """A norm that is trained beside the adapter, and statistics that change in each forward pass."""
    layer = model.model.layers[0]
    statistics = torch.nn.BatchNorm1d(16, affine=False)
    layer.mlp.down_proj.register_forward_hook(
        lambda _, args, output: statistics(output.transpose(1, 2)).transpose(1, 2)
    )
    layer.statistics = statistics
    model = with_lora(model)
    layer.input_layernorm.requires_grad_(True)
    return model


def test_trained_weights_and_buffers_of_the_base_are_saved():
    case = LORA.but(wrap=with_trained_norm)
    uninterrupted = case.train(LoopTrainer).model.state_dict()
    torch.testing.assert_close(from_step(case, 4, LoopTrainer).model.state_dict(), uninterrupted, atol=0, rtol=0)


def test_trainer_s_checkpoint_lacks_them_and_is_refused():
    case = LORA.but(wrap=with_trained_norm)
    crashed(case, 2, Trainer)
    with pytest.raises(ValueError, match=r"it lacks .*input_layernorm\.weight"):
        from_step(case, 2, LoopTrainer)


def named_adapters(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config, adapter_name="policy")
    model.add_adapter("reference", peft.LoraConfig(r=3, target_modules=["q_proj"]))
    return model


def built_in_adapter(model):
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return model


def adapter(kind, **settings):
    return lambda model: peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", **settings))


@pytest.mark.parametrize(
    "wrap",
    [
        named_adapters,
        pytest.param(built_in_adapter, marks=stock.needs("4.38", "saving a built-in adapter")),
        adapter("LoraConfig", r=2, target_modules=["embed_tokens", "q_proj"], modules_to_save=["lm_head"]),
        adapter("IA3Config", target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        adapter("PromptEncoderConfig", num_virtual_tokens=2, encoder_hidden_size=8),
        adapter("PrefixTuningConfig", num_virtual_tokens=2, prefix_projection=True, encoder_hidden_size=8),
    ],
    ids=["named", "built in", "embeddings", "IA3", "p-tuning", "prefix"],
)
def test_kinds_of_adapter_resume_and_load_their_best(wrap):
    steps = Steps()
    case = scored(LORA.but(wrap=wrap, max_steps=4), [9, 8, 1, 7]).but(label_names=["labels"])
    uninterrupted = given(case, callbacks=lambda: [steps]).train(LoopTrainer)
    assert steps.held_by(uninterrupted) == 3
    assert same_weights(from_step(case, 2, LoopTrainer), uninterrupted)


def test_an_adapter_with_other_layers_is_refused():
    crashed(LORA, 2)
    with pytest.raises(ValueError, match=r"it lacks .*k_proj\.lora_A"):
        from_step(
            LORA.but(wrap=adapter("LoraConfig", r=2, target_modules=["q_proj", "k_proj", "v_proj"])), 2, LoopTrainer
        )
    with pytest.raises(ValueError, match=r"no place for .*v_proj\.lora_A"):
        from_step(LORA.but(wrap=adapter("LoraConfig", r=2, target_modules=["q_proj"])), 2, LoopTrainer)


def test_a_session_saves_a_moved_base():
    rows = LORA.data()
    with isolated():
        first = fed(opened(LORA, moving_frozen(at=0)), [rows[:4]])
        first.save_state("state")
        second = opened(LORA, moving_frozen(at=0))
        second.load_state("state")
        assert same_weights(fed(first, [rows[4:8]]), fed(second, [rows[4:8]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("size", [7, 4096, 70_001])
def test_the_checksum_notices_one_bit_and_a_change_of_order(dtype, size):
    tensor = (torch.arange(size + 1) % 251).to(dtype)[1:]
    flipped = tensor.clone()
    flipped.view(torch.uint8)[-2] ^= 1
    variants = {
        "flipped": flipped,
        "rolled": tensor.roll(1),
        "reversed": tensor.flip(0),
        "halves": tensor.roll(size // 2),
    }
    sums = tensors.checksums({"own": tensor, "copy": tensor.clone(), **variants})
    assert [name for name in sums if sums[name] == sums["own"]] == ["own", "copy"]
