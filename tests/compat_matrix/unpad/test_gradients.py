"""The unpadded path's gradient, on many architectures. Each test also says which way must have been taken."""

from functools import partial

import pytest
import torch

from tests.harness import stock
from tests.harness.architectures import messages, one_update, path_of, rows_for, tiny, unpadding_error
from tests.harness.case import looping
from tests.harness.oracle import error, plain_loop, sgd_case

pytestmark = pytest.mark.usefixtures("_small_pieces")
ROUNDING = 1e-5
FLAT = "flat" if stock.since("4.53") else "trimmed"
CAPS = {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 1.0}
# The model, and the ways that it may take: a model moves to the attention interface in a release of its own.
CAUSAL = {
    "Llama": (partial(tiny, "llama"), {FLAT}),
    "Qwen3": (partial(tiny, "qwen3"), {FLAT}),
    "Gemma 2": (
        partial(tiny, "gemma2", attention="eager", **CAPS),
        {FLAT} if stock.since("4.45") else {FLAT, "padded"},
    ),
    "Cohere": (partial(tiny, "cohere"), {FLAT}),  # It scales its logits.
    "Mixtral": (partial(tiny, "mixtral"), {FLAT}),
    "sliding window": (partial(tiny, "mistral", sliding_window=8), {"trimmed"}),
    "GPT-2": (partial(tiny, "gpt2"), {FLAT} if stock.since("4.57") else {FLAT, "trimmed"}),
    "OPT": (partial(tiny, "opt"), {FLAT} if stock.since("5.27") else {FLAT, "trimmed"}),
    "GPT-NeoX": (partial(tiny, "gpt_neox"), {FLAT}),
    "Bloom": (partial(tiny, "bloom"), {"trimmed"}),
}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_lm(name, side):
    if name == "Bloom" and stock.between("4.47", "4.50"):
        pytest.skip("it refuses the label count that Trainer gives it")
    build, ways = CAUSAL[name]
    distance, said = unpadding_error(build(), rows_for("causal"), side)
    assert distance < ROUNDING
    assert path_of(said) in ways
    assert "logits only where there is a label" in said[0]


@pytest.mark.parametrize("faint", [1, 1e-6])
@pytest.mark.parametrize(("side", "way"), [("right", "trimmed"), ("left", "padded")])
def test_lfm2_s_convolutions_are_found_however_faint(side, way, faint):
    model = tiny("lfm2", full_attn_idxs=[1])
    model.model.layers[0].conv.out_proj.weight.data *= faint
    distance, said = unpadding_error(model, rows_for("causal"), side)
    assert distance < ROUNDING
    assert path_of(said) == way
    assert side == "left" or "mixes neighbouring tokens" in said[0]


@pytest.mark.parametrize("kind", ["rows", "tokens", "masked"])
def test_bert_is_sorted_and_trimmed(kind):
    distance, said = unpadding_error(tiny("bert", kind), rows_for(kind))
    assert distance < ROUNDING
    assert path_of(said) == "trimmed"


def test_bert_keeps_padding_on_the_left_as_it_classifies_the_first_column():
    distance, said = unpadding_error(tiny("bert", "rows"), rows_for("rows"), "left")
    assert (distance, path_of(said)) == (0, "padded")


@pytest.mark.parametrize("labels", [lambda row: 0.3 * len(row), lambda row: [row[0] % 2 + 0.0, 1.0], None])
def test_regression_several_labels_and_ignored_rows(labels):
    rows = rows_for("rows")
    for index, row in enumerate(rows):
        row["labels"] = torch.tensor(labels(row["input_ids"]) if labels else [row["labels"], -100][index % 3 == 0])
    distance, said = unpadding_error(tiny("bert", "rows", num_labels=rows[0]["labels"].numel() + (not labels)), rows)
    assert distance < ROUNDING
    assert path_of(said) == "trimmed"


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_label_on_the_first_token(side, attention):
    """On the left it is predicted from padding, whose output is the attention's own affair."""
    distance, said = unpadding_error(tiny("llama", attention=attention), rows_for("causal", first_label=True), side)
    assert distance < ROUNDING
    if side == "right" or (attention is None and stock.since("4.57")):
        assert path_of(said) == FLAT


@pytest.mark.parametrize("batches", [(1, 6), (2, 4), (8, 1), (4, 3)], ids=str)
def test_against_a_plain_torch_loop(batches):
    case = sgd_case("causal", per_device_train_batch_size=batches[0], gradient_accumulation_steps=batches[1])
    with messages() as said:
        trainer = case.train(looping(unpad=True))
    expected, losses = plain_loop(case)
    assert error(case, trainer.model, expected) < 1e-4
    assert [entry["loss"] for entry in trainer.state.log_history[:-1]] == pytest.approx(losses, abs=1e-4)
    assert path_of(said) == ("as it is" if batches[0] == 1 else FLAT)


def test_a_model_that_gets_no_count_keeps_each_micro_batch_s_weight():
    def uncounted(base):
        class Uncounted(base):
            def __init__(self, **arguments):
                super().__init__(**arguments)
                self.model_accepts_loss_kwargs = False

        return Uncounted

    model, rows = tiny("llama"), rows_for("causal")
    expected = one_update(uncounted(looping()), model, rows)[0]
    with messages() as said:
        got = one_update(uncounted(looping(unpad=True)), model, rows)[0]
    assert (got - expected).norm() < ROUNDING * expected.norm()
    assert path_of(said) == FLAT


def test_rows_with_no_label_and_gaps_between_labels():
    rows = rows_for("causal")
    for index, row in enumerate(rows):
        row["labels"] = [-100 if index % 4 == 1 or at % 5 > 2 else token for at, token in enumerate(row["input_ids"])]
    distance, said = unpadding_error(tiny("llama"), rows)
    assert distance < ROUNDING
    assert path_of(said) == FLAT


def test_rows_of_equal_length_are_left_as_they_are():
    distance, said = unpadding_error(tiny("llama"), rows_for("causal", longest=3))
    assert distance < ROUNDING
    assert path_of(said) == "as it is"


def test_a_head_in_many_chunks(monkeypatch):
    monkeypatch.setattr("looptrainer._unpad.head._LOGITS_AT_ONCE", {"cpu": 64 * 5})
    assert unpadding_error(tiny("llama", tie_word_embeddings=True), rows_for("causal"))[0] < ROUNDING


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("extra", [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["v_proj", "lm_head"]}])
def test_lora(extra, checkpointing):
    peft = pytest.importorskip("peft")
    model = tiny("llama")
    model.enable_input_require_grads()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **extra))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    distance, said = unpadding_error(model, rows_for("causal"), gradient_checkpointing=checkpointing)
    assert distance < ROUNDING
    assert path_of(said) == FLAT


@stock.needs("4.35", "gradient_checkpointing_kwargs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    distance, said = unpadding_error(tiny("llama"), rows_for("causal"), **options)
    assert distance < ROUNDING
    assert path_of(said) == FLAT


@stock.LLAMA_IN_BF16
def test_bf16():
    distance, said = unpadding_error(tiny("llama"), rows_for("causal"), bf16=True)
    assert distance < 2e-2
    assert path_of(said) == FLAT


def own_loss(model):
    model.__class__ = type("Own", (type(model),), {"forward": lambda self, **inputs: forward(self, **inputs)})
    forward = type(model).__base__.forward
    return model


def squared_loss(model):
    def square(module, args, outputs):
        if outputs.loss is not None:
            outputs.loss = outputs.loss.square()

    model.register_forward_hook(square)
    return model


def hooked(model):
    model.lm_head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model


@pytest.mark.parametrize("change", [own_loss, squared_loss])
def test_a_model_with_another_loss_skips_padding_within_each_micro_batch(change):
    distance, said = unpadding_error(change(tiny("llama")), rows_for("causal"))
    assert distance < ROUNDING
    assert (path_of(said), "first call" in said[0]) == (FLAT, True)


REFUSED = {
    "router's loss": lambda: tiny("mixtral", output_router_logits=True),
    "goes by blocks": lambda: tiny("big_bird", is_decoder=True, attention_type="original_full"),
    "changes with a batch's width": lambda: tiny(
        "llama", max_position_embeddings=16, rope_scaling={"type": "dynamic", "factor": 4.0}
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_model_whose_rows_affect_each_other_is_not_regrouped(reason):
    distance, said = unpadding_error(REFUSED[reason](), rows_for("causal"))
    assert distance < ROUNDING
    assert len(said) == 1
    assert reason in said[0]
    assert path_of(said) in ("plain", "padded")


def test_a_router_s_loss_that_is_switched_on_later_is_not_dropped():
    class Later(looping(unpad=True)):
        def run_step(self, run, window):
            self.model.config.output_router_logits = self.state.global_step > 0
            super().run_step(run, window)

    with pytest.raises(RuntimeError, match="has changed since"):
        one_update(Later, tiny("mixtral"), rows_for("causal"), max_steps=2)


def test_a_hook_on_a_gradient_sees_the_micro_batches_that_it_would_have():
    case = sgd_case("causal", wrap=hooked)
    with messages() as said:
        assert error(case, case.train(looping(unpad=True)).model, case.train(looping()).model) == 0
    assert "hook" in said[0]
