"""A prefix that rows share is computed once."""

import pytest
import torch

from looptrainer import LoopTrainer, compat
from tests.compat_matrix.unpad.test_any_loss import Smoothed
from tests.harness import stock
from tests.harness.architectures import (
    counting,
    messages,
    one_update,
    padded,
    path_of,
    rows_for,
    tiny,
    tree_rows,
    unpadding_error,
    variable_length_kernel,
    with_system_prompt,
)
from tests.harness.case import Case, looping
from tests.harness.runs import assert_resumes_exactly, given

pytestmark = stock.needs("4.53", "the attention interface")
ROUNDING = 1e-5
PROMPTED = with_system_prompt(rows_for("causal", count=12, longest=8))


def distinct(rows):
    """The nodes of the rows' prefix tree."""
    return len({tuple(row["input_ids"][:end]) for row in rows for end in range(1, len(row["input_ids"]) + 1)})


@pytest.fixture
def _any_prefix(monkeypatch):
    monkeypatch.setattr("looptrainer._unpad.tree._SHORTEST_PREFIX", 1)


@pytest.mark.parametrize("seed", range(24))
def test_random_trees(seed, monkeypatch):
    """The seed also picks the loss, the side, the attention, how blocks are merged and the shortest shared prefix."""
    monkeypatch.setattr("looptrainer._unpad.attention._CALL_COST", {"cpu": [0, 2**12, 2**30][seed % 3]})
    monkeypatch.setattr("looptrainer._unpad.tree._SHORTEST_PREFIX", [1, 8][seed // 12])
    model = tiny(
        ["llama", "gpt2" if stock.since("4.57") else "qwen2"][seed % 5 == 0], attention=[None, "eager"][seed % 7 == 0]
    )
    base, side = [LoopTrainer, Smoothed][seed % 2], ["right", "left"][seed // 2 % 2]
    distance, said = unpadding_error(model, tree_rows(seed), side, base)
    assert (distance < ROUNDING, path_of(said)) == (True, "flat")


@pytest.mark.usefixtures("_any_prefix")
@pytest.mark.parametrize("side", ["right", "left"])
def test_the_model_s_loss_shares_over_the_window_and_any_other_over_the_call(side):
    model = counting(tiny("llama"))
    distance, said = unpadding_error(model, PROMPTED, side, per_device_train_batch_size=6)
    assert (distance < ROUNDING, model.computed) == (True, [distinct(PROMPTED)])
    assert f"leaves {distinct(PROMPTED)} of " in said[0]
    assert unpadding_error(model, PROMPTED, side, Smoothed, per_device_train_batch_size=6)[0] < ROUNDING
    before_each_row = sum(len(row["input_ids"]) < 28 for row in PROMPTED) * (side == "left")
    assert 0 <= sum(model.computed) - distinct(PROMPTED[:6]) - distinct(PROMPTED[6:]) <= before_each_row


def test_a_chat_that_is_cut_into_a_row_per_turn_is_computed_once():
    chat, model = list(range(2, 52)), counting(tiny("llama"))
    rows = [{"input_ids": chat[:end], "labels": [-100] * (end - 5) + chat[end - 5 : end]} for end in range(10, 51, 10)]
    assert unpadding_error(model, rows, per_device_train_batch_size=2)[0] < ROUNDING
    assert model.computed == [50]


def test_no_pass_is_larger_than_a_padded_micro_batch():
    model, rows = counting(tiny("llama")), with_system_prompt(rows_for("causal", count=16))
    assert unpadding_error(model, rows, per_device_train_batch_size=2, gradient_accumulation_steps=8)[0] < ROUNDING
    assert len(model.computed) > 2
    assert max(model.computed) <= 2 * max(len(row["input_ids"]) for row in rows)


@pytest.mark.parametrize("kind", ["rows", "tokens"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_decoder_that_classifies(kind, side):
    model, rows = counting(tiny("llama", kind)), tree_rows(1, kind)
    distance, said = unpadding_error(model, rows, side)
    assert (distance < ROUNDING, path_of(said)) == (True, "flat")
    assert side == "left" or sum(model.computed) < sum(len(row["input_ids"]) for row in rows)


def test_rows_whose_positions_differ_share_nothing():
    def collate(rows):
        batch = padded("right")(rows)
        return batch | {
            "position_ids": torch.arange(batch["labels"].shape[1]) * torch.arange(1, len(rows) + 1)[:, None]
        }

    class Stretched(LoopTrainer):
        def __init__(self, **arguments):
            super().__init__(**arguments | {"data_collator": collate})

    model = counting(tiny("llama", max_position_embeddings=256))
    assert unpadding_error(model, PROMPTED[:4], base=Stretched)[0] < ROUNDING
    assert sum(model.computed) >= sum(len(row["input_ids"]) for row in PROMPTED[:4])


@pytest.mark.parametrize("base", [LoopTrainer, Smoothed])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(base, reentrant):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    distance, said = unpadding_error(tiny("llama"), PROMPTED, base=base, **options)
    assert (distance < ROUNDING, path_of(said)) == (True, "flat")


@pytest.mark.parametrize("base", [LoopTrainer, Smoothed])
@pytest.mark.parametrize("aligns_right", [True, False])
def test_a_variable_length_kernel_is_called_once_a_layer_and_only_if_it_is_right(monkeypatch, base, aligns_right):
    calls, model = [], counting(tiny("llama"))
    kernel = variable_length_kernel(calls, aligns_right)
    monkeypatch.setattr(compat, "variable_length_kernel", lambda device: kernel)
    distance, said = unpadding_error(model, PROMPTED, "left", base, bf16=True)
    assert (distance < 2e-2, path_of(said)) == (True, "flat")
    assert (calls[-2:] == [model.computed[-1]] * 2) == aligns_right


def test_flash_attention_is_given_the_boundaries_of_queries_and_keys(monkeypatch):
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    calls = []

    def flash(module, query, key, value, mask, **more):
        assert module.config._attn_implementation == "flash_stand_in"
        if "cu_seq_lens_q" not in more:
            return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, mask, **more)
        bounds = [more[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
        key, value = (each.repeat_interleave(2, dim=1) for each in (key, value))
        states = (each[0].transpose(0, 1).bfloat16() for each in (query, key, value))
        return variable_length_kernel(calls)(*states, *bounds, more["scaling"])[None], None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_stand_in", flash)
    monkeypatch.setitem(
        ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "flash_stand_in", ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    )
    model = counting(tiny("llama"))
    model.config._attn_implementation_internal = "flash_stand_in"
    distance, said = unpadding_error(model, PROMPTED, bf16=True)
    assert (distance < 2e-2, path_of(said), calls[-1]) == (True, "flat", model.computed[-1])


def test_under_dropout_a_repeated_row_gets_masks_of_its_own():
    """R-Drop and SimCSE compare two passes of one row."""
    differences = []

    class Twice(looping(unpad=True)):
        def loss_and_metrics(self, model, inputs):
            outputs = model(**{key: torch.cat([value, value]) for key, value in inputs.items()})
            first, second = (each[inputs["attention_mask"].bool()] for each in outputs.logits.chunk(2))
            differences.extend([(first - second).abs().amax(1)] * torch.is_grad_enabled())
            return outputs.loss, {}

    model = counting(tiny("llama"))
    model.model.layers[0].mlp.act_fn = torch.nn.Dropout(0.5)
    one_update(Twice, model, PROMPTED[:4])
    assert differences[0].gt(0).all()
    assert sum(model.computed) < sum(len(row["input_ids"]) for row in PROMPTED[:4])


@pytest.mark.parametrize("base", [LoopTrainer, Smoothed])
def test_a_resume_with_dropout_is_exact(base):
    case = Case("causal").but(save_strategy="steps", save_steps=2)
    rows = [{key: [7] * 12 + values for key, values in row.items()} for row in case.data()]
    with messages() as said:
        assert_resumes_exactly(given(case, train_dataset=lambda: rows), looping(base, unpad=True))
    assert path_of(said) == "flat"


def test_a_long_row_is_not_padded_with_many_short_ones():
    shapes, model = [], tiny("llama")
    model.model.register_forward_hook(
        lambda module, args, output: shapes.extend([output[0].shape[:2]] * module.training)
    )
    rows = [{"input_ids": [5] * 60, "labels": [5] * 60}, *rows_for("causal", count=63, longest=3)]
    assert unpadding_error(model, rows, per_device_train_batch_size=2, gradient_accumulation_steps=32)[0] < ROUNDING
    assert max(shape.numel() for shape in shapes) <= 4 * 2 * 60


def test_an_evaluated_row_without_labels_may_be_longer_than_the_sliding_window():
    rows = [*rows_for("causal", count=3, longest=8), {"input_ids": [5] * 30, "labels": [-100] * 30}]
    case = Case(
        "causal", wrap=lambda _: tiny("mistral", sliding_window=16), drive=lambda trainer: trainer.evaluate(rows)
    )
    plain, ours = (case.train(looping(unpad=unpad)).state.log_history[-1]["eval_loss"] for unpad in (False, True))
    assert ours == pytest.approx(plain, rel=ROUNDING)
