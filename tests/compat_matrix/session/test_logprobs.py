"""Log-probabilities, the losses that are made of them, and sampling, each against plain torch."""

import math

import numpy
import peft
import pytest
import torch
import transformers
from sam import Sam
from torch.nn.functional import logsigmoid

from looptrainer import LoopTrainer, TrainingSession
from tests.harness import stock
from tests.harness.case import isolated, looping
from tests.harness.oracle import descend, error, flat, gradients_of, sgd_case
from tests.harness.runs import given
from tests.harness.sessions import LOSSES, opened, plain_logprobs, stepped, with_columns
from tests.harness.tasks import SIZES, collate, with_lora, word_tokenizer

CASE = sgd_case("causal")
ROWS = CASE.data()[:10]
UNPAD = looping(unpad=True)
BOTH = pytest.mark.parametrize("base", [LoopTrainer, UNPAD], ids=["padded", "unpad"])


@pytest.fixture(autouse=True)
def _isolated():
    with isolated():
        yield


def assert_close(got, expected):
    assert [len(each) for each in got] == [len(each) for each in expected]
    assert torch.allclose(torch.cat(got), torch.cat(expected).detach(), atol=1e-5)


class WithTerm(LoopTrainer):
    def extra_losses(self, inputs, outputs):
        return {"size": outputs.logits[inputs["labels"] != -100].square().mean()}


@pytest.mark.usefixtures("_small_pieces")
@pytest.mark.parametrize("base", [LoopTrainer, UNPAD, Sam, WithTerm, looping(WithTerm, unpad=True)])
def test_each_row_s_logprobs_under_the_trainer_s_loss(base):
    rows = [*ROWS[:4], *[{"input_ids": [4, 5], "labels": [-100, -100]}] * 5, *ROWS[4:]]
    session, expected = opened(CASE, base), plain_logprobs(CASE.model(), rows)
    results = session.forward(rows), session.forward_backward(collate(rows)), session.forward_backward(rows)
    session.optim_step()
    for result in results:
        assert_close(result.logprobs, expected)


def test_a_model_that_predicts_no_tokens_has_none():
    case = sgd_case("classifier")
    session = opened(case)
    assert session.forward(case.data()).logprobs is None
    with pytest.raises(ValueError, match="causal language model"):
        session.forward_backward(case.data(), "cross_entropy")


@BOTH
def test_no_more_logits_exist_than_a_chunk_s(base, monkeypatch):
    monkeypatch.setattr("looptrainer._unpad.head._LOGITS_AT_ONCE", {"cpu": 5 * 32})
    session, sizes = opened(CASE, base), []
    session.forward(ROWS, "cross_entropy"), session.forward(ROWS)  # These make the trials.
    head = session.model.lm_head
    head.forward = lambda states: (sizes.append(states.shape[:-1].numel()), torch.nn.Linear.forward(head, states))[1]
    session.forward(ROWS)
    session.forward_backward(ROWS, "cross_entropy")
    session.optim_step()
    assert 0 < max(sizes) <= 5
    assert error(CASE, session.model, stepped(CASE.model(), ROWS, "cross_entropy")[0]) < 1e-4


@BOTH
@pytest.mark.parametrize("name", LOSSES)
def test_a_named_loss_gives_plain_torch_s_update(name, base):
    rows, settings = with_columns(CASE, ROWS), LOSSES[name][1]
    expected, loss = stepped(CASE.model(), rows, name)
    session = opened(CASE.but(per_device_train_batch_size=3), base)
    whole = session.forward(rows, name, **settings)
    parts = [session.forward_backward(part, name, **settings) for part in (rows[:2], rows[2:])]
    session.optim_step()
    assert error(CASE, session.model, expected) < 1e-4
    assert whole.loss == pytest.approx(loss, rel=1e-4)
    assert_close(parts[0].logprobs + parts[1].logprobs, plain_logprobs(CASE.model(), rows))
    assert name != "ppo" or 0 < whole.metrics["clipped"] < 1


@stock.needs("4.42", "Gemma 2")
def test_a_soft_cap_and_a_soft_prompt_count():
    def capped(model):
        torch.manual_seed(0)
        config = transformers.Gemma2Config(**SIZES, num_key_value_heads=2, head_dim=8, final_logit_softcapping=0.1)
        return transformers.Gemma2ForCausalLM(config)

    def prompted(model):
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    for wrap in (capped, prompted):
        session = opened(CASE.but(wrap=wrap))
        for loss in (None, "cross_entropy"):
            assert_close(session.forward(ROWS, loss).logprobs, plain_logprobs(session.model, ROWS))


def test_sam_takes_a_named_loss():
    def by_hand(model, batch):
        return model(**{key: batch[key] for key in ("input_ids", "attention_mask", "labels")}).loss

    sessions = opened(CASE, Sam), opened(CASE, Sam)
    for session, loss in zip(sessions, ("cross_entropy", by_hand), strict=True):
        session.forward_backward(ROWS[:3], loss)
        session.forward_backward(ROWS[3:], loss)
        session.optim_step()
    assert error(CASE, sessions[0].model, sessions[1].model) < 1e-4


def test_columns_of_every_shape_and_a_collated_batch():
    def update(rows):
        session = opened(CASE)
        session.forward_backward(rows, "cross_entropy")
        session.optim_step()
        return session.model

    by_row = [{**row, "weights": float(index)} for index, row in enumerate(ROWS)]
    by_token = [{**row, "weights": [row["weights"]] * len(row["labels"])} for row in by_row]
    by_label = [
        {**row, "weights": torch.tensor(row["weights"])[torch.tensor(row["labels"]) != -100]} for row in by_token
    ]
    expected = stepped(CASE.model(), by_label, "cross_entropy")[0]
    assert [error(CASE, update(each), expected) < 1e-4 for each in (by_row, by_token, by_label, collate(by_token))] == [
        True
    ] * 4


def test_rows_of_unequal_length_need_no_collator():
    session = opened(given(CASE, data_collator=lambda: None))
    session.forward_backward([{**row, "note": "text"} for row in ROWS], lambda model, batch: model(**batch).loss)
    session.forward_backward(ROWS)
    session.optim_step()
    assert error(CASE, session.model, stepped(CASE.model(), ROWS, "cross_entropy")[0]) < 1e-4


BAD = {
    "Did you mean 'ppo'": lambda session, rows: session.forward_backward(rows, "pop"),
    "takes beta, not 'bta'": lambda session, rows: session.forward_backward(rows, "dpo", bta=1),
    "groups of 2, but there are 3": lambda session, rows: session.forward_backward(rows[:3], "dpo"),
    "row 0 has none. Did you mean 'advantage'": lambda session, rows: session.forward_backward(
        [{**ROWS[0], "old_logprobs": rows[0]["old_logprobs"], "advantage": 1}], "ppo"
    ),
    "one for each of its": lambda session, rows: session.forward_backward(
        [{**rows[0], "weights": [1] * 50}], "cross_entropy"
    ),
    "this loss needs one for each": lambda session, rows: session.forward([{**rows[0], "old_logprobs": -9}], "ppo"),
    "shifted already": lambda session, rows: session.forward(
        [{"input_ids": [3, 4, 5, 6], "labels": [4, 5, 6, -100]}], "cross_entropy"
    ),
    "metric 'all' must be one": lambda session, rows: session.forward_backward_custom(
        rows, lambda rows, logprobs: (logprobs[0].sum(), {"all": torch.cat(logprobs)})
    ),
    "NaN or inf": lambda session, rows: session.forward_backward([{**rows[0], "advantages": math.nan}], "ppo"),
    "has the token 99": lambda session, rows: session.forward_backward([{"input_ids": [1, 99]}], "cross_entropy"),
    "this model has none": lambda session, rows: session.forward(ROWS, reference=True),
    "typo": lambda session, rows: session.forward_backward(ROWS, lambda model, batch: batch["typo"]),
    "index out of range": lambda session, rows: session.forward_backward(
        [*ROWS, {"input_ids": [1, 99], "labels": [1, 1]}]
    ),
    "loss of these rows is nan": lambda session, rows: session.forward_backward(
        ROWS, lambda m, b: m(**b).loss * math.nan
    ),
    "gradient of lm_head": lambda session, rows: session.forward_backward(
        ROWS, lambda model, batch: model(**batch).loss + 0 * (model.lm_head.weight * 0).sqrt().mean()
    ),
    "division by zero": lambda session, rows: session.forward_backward_custom(rows, lambda rows, logprobs: 1 / 0),
    "from no other": lambda session, rows: session.forward_backward_custom(
        rows, lambda rows, logprobs: logprobs[0].sum() * session.model.lm_head.weight.sum()
    ),
    "list of prompts": lambda session, rows: session.sample("text"),
    "Lower max_tokens": lambda session, rows: session.sample([[3]], max_tokens=32),
}


@BOTH
def test_a_failed_call_changes_nothing(base):
    case, rows = CASE.but(dropout=0.2), with_columns(CASE, ROWS)
    session, twin = opened(case, base), opened(case, base)
    for each in (session, twin):
        each.forward_backward(ROWS[:5])
    for words, call in BAD.items():
        with pytest.raises(Exception, match=words):
            call(session, rows)
    session.save_state("state")
    for each in (session, twin):
        each.forward_backward(ROWS[5:])
        each.optim_step()
    assert torch.equal(flat(session.model), flat(twin.model))
    assert session._trainer.state.log_history == twin._trainer.state.log_history


def listwise(rows, logprobs):
    """Every row depends on every other."""
    scores = torch.stack([each.mean() for each in logprobs]) * 10
    return -(scores.log_softmax(0) * torch.tensor([row["advantages"] for row in rows])).mean(), {"top": scores.max()}


@BOTH
@pytest.mark.parametrize("size", [1, 3, 16])
def test_a_loss_of_the_whole_call_is_exact_however_it_is_cut(size, base):
    rows, model = with_columns(CASE, ROWS), CASE.model()
    first, second = (listwise(part, plain_logprobs(model, part))[0] for part in (rows[:3], rows[3:]))
    descend(model.parameters(), gradients_of(0.3 * first + 0.7 * second, list(model.parameters())))
    session = opened(CASE.but(per_device_train_batch_size=size), base)
    results = [session.forward_backward_custom(part, listwise) for part in (rows[:3], rows[3:])]
    session.optim_step()
    assert error(CASE, session.model, model) < 1e-4
    assert [each.loss for each in results] == pytest.approx([first.item(), second.item()], rel=1e-5)
    assert "top" in results[0].metrics.keys() & session._trainer.state.log_history[-1].keys()


@BOTH
def test_both_passes_have_the_same_dropout(base):
    seen, session = [], opened(CASE.but(dropout=0.5), base)
    result = session.forward_backward_custom(
        ROWS, lambda rows, logprobs: seen.extend(logprobs) or torch.cat(logprobs).mean()
    )
    assert_close(result.logprobs, seen)
    assert not torch.allclose(torch.cat(seen), torch.cat(session.forward(ROWS).logprobs), atol=1e-5)
    with pytest.raises(ValueError, match="together=True"):
        opened(CASE, Sam).forward_backward_custom(ROWS, listwise)


def test_rows_that_a_loss_compares_stay_together():
    def loss(split):
        def compare(model, batch):
            logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
            scores = logits[:, :-1].transpose(1, 2)
            totals = -torch.nn.functional.cross_entropy(scores, batch["labels"][:, 1:], reduction="none").sum(1)
            return -logsigmoid(torch.sub(*split(totals))).mean()

        return compare

    halves, neighbours = loss(lambda totals: totals.chunk(2)), loss(lambda totals: (totals[::2], totals[1::2]))
    for rows, function, options in (
        (collate(ROWS), halves, {}),
        (ROWS, halves, {"together": True}),
        (ROWS, neighbours, {"together": 2}),
    ):
        session, model = opened(CASE.but(per_device_train_batch_size=3)), CASE.model()
        descend(model.parameters(), gradients_of(function(model, collate(ROWS)), list(model.parameters())))
        session.forward_backward(rows, function, **options)
        session.optim_step()
        assert error(CASE, session.model, model) < 1e-4


def test_the_last_update_can_be_read_and_a_constant_rate_needs_no_last_step():
    session, model = opened(CASE, max_steps=None), CASE.model()
    assert (session.max_steps, session.grad_norm, session.learning_rate) == (None, None, None)
    session.forward_backward(ROWS)
    session.optim_step(learning_rate=0.5)
    norm = torch.cat(
        [each.flatten() for each in gradients_of(model(**collate(ROWS)).loss, list(model.parameters()))]
    ).norm()
    session.save_state("state")
    (again := opened(CASE, max_steps=None)).load_state("state")
    assert [again.grad_norm, again.learning_rate] == pytest.approx([norm.item(), 0.5], rel=1e-4)
    with pytest.raises(ValueError, match="needs to know max_steps"):
        opened(CASE.but(lr_scheduler_type="cosine"), max_steps=None)


# Adapters


def with_two_adapters(model):
    model = with_lora(model)
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    return model


ADAPTERS = CASE.but(wrap=with_two_adapters, optim="adamw_torch")
SWITCHES = stock.needs("4.36", "PEFT 0.6 freezes the adapters that are not active")


def test_the_reference_is_the_model_without_its_adapter():
    session = opened(CASE.but(wrap=with_lora, learning_rate=50.0))
    session.forward_backward(ROWS)
    session.optim_step()
    assert_close(session.forward(ROWS, reference=True).logprobs, plain_logprobs(CASE.model(), ROWS))
    assert session.forward(ROWS).loss != session.forward(ROWS, reference=True).loss


@SWITCHES
def test_a_step_that_would_train_nothing_is_refused():
    session = opened(ADAPTERS)
    session.forward_backward(ROWS)
    session.model.set_adapter("other")
    for call in (session.optim_step, lambda: session.forward_backward(ROWS)):
        with pytest.raises(RuntimeError, match="trains the adapter default, but the model has other active"):
            call()
    session.model.set_adapter("default")
    assert session.optim_step() == 1
    session.model.requires_grad_(False).lm_head.requires_grad_(True)
    session.forward_backward(ROWS)
    with pytest.raises(RuntimeError, match="would train nothing"):
        session.optim_step()


@SWITCHES
def test_each_adapter_has_its_own_optimizer_pending_gradient_and_state():
    def sessions(names):
        model = ADAPTERS.model()
        return {
            name: TrainingSession(ADAPTERS.but(wrap=lambda _: model).build(LoopTrainer), adapter=name) for name in names
        }

    def own(session, name):
        return torch.cat([each.flatten() for path, each in session.model.named_parameters() if name in path])

    def drive(chosen, saves=False):
        for start in range(0, 8, 2):
            for name, session in chosen.items():
                session.forward_backward(ROWS[start : start + 2 + (name == "other")])
                if saves and start == 2:
                    session.save_state(name)
            for session in chosen.values() if start % 4 else ():
                session.optim_step()

    drive(shared := sessions(["default", "other"]), saves=True)
    for name, session in shared.items():
        drive(alone := sessions([name]))
        assert torch.equal(own(session, name), own(alone[name], name))
    again = sessions(["other", "default"])
    for name, session in again.items():
        session.load_state(name)
        session.optim_step()
    for name, session in again.items():
        for start in (4, 6):
            session.forward_backward(ROWS[start : start + 2 + (name == "other")])
        session.optim_step()
    assert torch.equal(flat(again["other"].model), flat(shared["other"].model))


# Sampling


def talking(model):
    model.lm_head.weight.data *= 20
    vars(model.generation_config).update(eos_token_id=1, repetition_penalty=5.0, do_sample=True, top_k=1)
    return model


SAMPLING = given(
    CASE.but(wrap=talking, dropout=0.2), **{"processing_class" if stock.since("4.46") else "tokenizer": word_tokenizer}
)
PROMPTS = ["w3 w4", [5, 6, 7, 8, 9], torch.tensor([9])]


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "stop": ["w7", 8]}], ids=["plain", "filtered"]
)
def test_samples_agree_with_forward_and_don_t_depend_on_the_batch_size(options):
    session = opened(SAMPLING)
    groups = session.sample(PROMPTS, num_samples=6, max_tokens=12, **options)
    assert groups == opened(SAMPLING).sample(PROMPTS, num_samples=6, max_tokens=12, batch_size=4, **options)
    assert [[each.prompt_tokens for each in group] for group in groups] == [
        [x] * 6 for x in ([3, 4], [5, 6, 7, 8, 9], [9])
    ]
    samples, ends = [each for group in groups for each in group], {1, 7, 8} if options else {1}
    assert_close(
        [each.logprobs for each in samples], session.forward([each.row() for each in samples], "cross_entropy").logprobs
    )
    assert {each.finished for each in samples} == {True, False}
    for each in samples:
        assert [token in ends for token in each.tokens] == [False] * (len(each.tokens) - 1) + [each.finished]
        assert each.finished or len(each.tokens) == 12
        assert each.text == word_tokenizer().decode(each.tokens, skip_special_tokens=True)


def test_tokens_are_drawn_by_their_probabilities():
    session = opened(SAMPLING)
    expected = (session.model.eval()(input_ids=torch.tensor([[5, 6]])).logits[0, -1] / 0.7).softmax(0)
    (group,) = session.sample([[5, 6]], num_samples=4000, max_tokens=1, temperature=0.7, batch_size=4000)
    found = torch.tensor([each.tokens[0] for each in group]).bincount(minlength=32) / 4000
    assert (found - expected).abs().sum() < 0.1
    assert session.sample([[5, 6]], max_tokens=1, temperature=0)[0][0].tokens == [expected.argmax()]


def test_sampling_is_part_of_an_exact_resume():
    def step(session):
        samples = session.sample([[5, 6]], num_samples=4, max_tokens=6)[0]
        session.forward_backward([each.row(advantages=len(set(each.tokens)) - 3) for each in samples], "ppo")
        session.optim_step()
        return samples

    session, again = opened(SAMPLING), opened(SAMPLING)
    first = step(session)
    session.save_state("state")
    again.load_state("state")
    assert step(again) == step(session) != first
    assert torch.equal(flat(again.model), flat(session.model))


@BOTH
def test_logprobs_are_found_where_trainer_copies_its_inputs(base, monkeypatch):
    """It does so on `cpu:0`, which is the device of several processes without a GPU."""
    session, expected = opened(CASE, base), plain_logprobs(CASE.model(), ROWS)
    monkeypatch.setattr(type(session._trainer.args), "device", torch.device("cpu", 0))
    assert_close(session.forward_backward(ROWS).logprobs, expected)
    assert_close(session.forward_backward_custom(ROWS, lambda rows, found: torch.cat(found).mean()).logprobs, expected)


@BOTH
def test_forward_does_not_count_padding_on_the_left(base):
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=40, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5
    )
    model, rows = transformers.GPT2LMHeadModel(config), [[3, 4, 5, 6], [7, 8]]
    ids = torch.tensor([rows[0], [0, 0, *rows[1]]])
    session = opened(given(CASE, model=lambda: model), base)
    expected = plain_logprobs(model, [{"input_ids": each, "labels": each} for each in rows])
    assert_close(session.forward({"input_ids": ids, "attention_mask": ids.ne(0).long()}).logprobs, expected)


def test_a_policy_that_is_its_own_reference_has_no_margin_under_dropout():
    session = opened(CASE.but(dropout=0.5))
    found = zip(ROWS, session.forward(ROWS).logprobs, strict=True)
    rows = [{**row, "ref_logprobs": own.sum(), "old_logprobs": own, "advantages": [1]} for row, own in found]
    assert session.forward_backward(rows, "dpo").metrics["margin"] == pytest.approx(0, abs=1e-6)
    assert session.forward_backward(rows, "ppo").metrics["ratio"] == pytest.approx(1, abs=1e-6)
    assert session.forward_backward(ROWS, "cross_entropy").loss != pytest.approx(session.forward(ROWS).loss, abs=1e-6)


def test_a_lack_of_memory_cuts_no_pair():
    def at_most_three(module, args):
        if len(args[0]) > 3:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    rows = with_columns(CASE, ROWS[:6])
    session = opened(CASE.but(per_device_train_batch_size=6), looping(split_on_oom=True))
    session.model.model.embed_tokens.register_forward_pre_hook(at_most_three)
    with pytest.raises(RuntimeError, match="needs its rows together"):
        session.forward_backward(ROWS, lambda model, batch: model(batch["input_ids"]).logits.std(), together=True)
    session.forward_backward(rows, "dpo", beta=0.5)
    session.optim_step()
    assert error(CASE, session.model, stepped(CASE.model(), rows, "dpo")[0]) < 1e-4


def test_custom_calls_count_by_their_rows_and_draw_anew():
    def mean_of_sums(rows, logprobs):
        draws.append(torch.rand(()).item())
        return -torch.stack([each.sum() for each in logprobs]).mean()

    short, draws = [{"input_ids": [5, token], "labels": [-100, token]} for token in (6, 7)], []
    session, model = opened(CASE), CASE.model()
    for rows in (short, ROWS):
        session.forward_backward_custom(rows, mean_of_sums)
    session.optim_step()
    assert draws[0] != draws[1]
    trained = list(model.parameters())
    descend(trained, gradients_of(mean_of_sums(None, plain_logprobs(model, [*short, *ROWS])), trained))
    assert error(CASE, session.model, model) < 1e-4


def test_an_adapter_may_have_the_name_of_a_layer():
    def session():
        model = CASE.model()
        config = peft.LoraConfig(r=2, target_modules=["q_proj"])
        (model := peft.get_peft_model(model, config, adapter_name="mine")).add_adapter("0", config)
        model.heads = torch.nn.ModuleDict({name: torch.nn.Linear(1, 1) for name in ("0", "value")})
        return TrainingSession(given(CASE, model=lambda: model).build(LoopTrainer), adapter="mine")

    (first := session()).forward_backward(ROWS)
    first.optim_step()
    first.model.heads["0"].weight.data.fill_(7)
    first.save_state("state")
    (second := session()).load_state("state")
    assert second.model.heads["0"].weight.item() == 7
    assert torch.equal(torch.cat(first.forward(ROWS).logprobs), torch.cat(second.forward(ROWS).logprobs))


def test_samples_after_a_soft_prompt_agree_with_forward():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    session = opened(CASE.but(wrap=lambda model: peft.get_peft_model(model, config)))
    samples = [group[0] for group in session.sample([[3, 4, 5, 6], [6]], max_tokens=3)]
    assert_close(
        [each.logprobs for each in samples], session.forward([each.row() for each in samples], "cross_entropy").logprobs
    )


def test_each_row_of_a_collated_batch_gets_its_own_entry_of_a_numpy_column():
    session, weights = opened(CASE), [0.0, 1.0, 2.0, 3.0]
    expected = session.forward(
        [{**row, "weights": each} for row, each in zip(ROWS, weights, strict=False)], "cross_entropy"
    )
    got = session.forward({**collate(ROWS[:4]), "weights": numpy.array(weights)}, "cross_entropy")
    assert got.loss == pytest.approx(expected.loss)


def test_a_collated_batch_of_numpy_arrays_gives_what_tensors_do():
    session, batch = opened(CASE), collate(ROWS[:4])
    batch["weights"] = torch.rand(batch["labels"].shape)
    arrays = {key: value if key == "input_ids" else value.numpy() for key, value in batch.items()}
    assert session.forward(arrays, "cross_entropy").loss == session.forward(batch, "cross_entropy").loss


def test_one_number_in_a_collated_batch_is_every_row_s():
    session, batch = opened(CASE), collate(ROWS[:4])
    one, each = (session.forward({**batch, "weights": x}, "cross_entropy").loss for x in (3.0, [3.0] * 4))
    assert one == each != session.forward(batch, "cross_entropy").loss


def test_a_loss_function_gets_a_numpy_column_cut_with_its_rows():
    seen = []

    def loss(model, batch):
        seen.append(batch.pop("numbers").tolist())
        return model(**batch).loss

    session = opened(CASE.but(per_device_train_batch_size=2))
    session.forward_backward({**collate(ROWS[:4]), "numbers": numpy.arange(4)}, loss_fn=loss, together=False)
    assert ([2, 3] in seen, [0, 1, 2, 3] in seen) == (True, False)
