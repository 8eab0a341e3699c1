"""Sessions on two real processes, and beside TRL's trainers on the same rows."""

import datasets
import pytest
import torch
import transformers
from dpo import with_reference
from grpo import grpo_rows
from sam import Sam

from looptrainer import LoopTrainer, Sample, TrainingSession
from tests.harness.case import PLAIN_SGD, isolated, looping
from tests.harness.modes import ModeCase, assert_really, whole_weights
from tests.harness.oracle import error, flat, sgd_case
from tests.harness.peers import TrlCase, words
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import given
from tests.harness.sessions import opened, plain_logprobs, with_columns
from tests.harness.tasks import collate, with_lora

CASE = sgd_case("causal", per_device_train_batch_size=2, per_device_eval_batch_size=2)
ROWS = CASE.data()
RICH = with_columns(CASE, ROWS)
MODES = ["DDP", "FSDP 2, sharded", "FSDP 1"]


def by_rows(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return logits[:, 0].square().mean(), {"first": logits[:, 0, 0].mean()}


def spread(rows, logprobs):
    return torch.stack([each.sum() for each in logprobs]).std()


def script(session, share):
    """`share(rows, cut)` gives this process's rows. Returns each call's loss, and the last one's log-probabilities."""
    results = [session.forward(share(ROWS[:7], 6)), session.forward_backward(share(ROWS[:7], 1))]
    results.append(session.forward_backward(share(ROWS[7:10], 3)))  # The second process has none.
    session.optim_step()
    results += [
        session.forward_backward(share(ROWS[:9], 2), by_rows),
        session.forward_backward(share(ROWS[9:11], 0), by_rows),
    ]
    session.optim_step()
    results.append(session.forward_backward(share(RICH[:8], 6), "dpo"))
    session.optim_step()
    if not isinstance(session._trainer, Sam):
        results.append(session.forward_backward_custom(share(RICH[:7], 5), spread))
        session.optim_step()
    results.append(session.forward_backward(share(RICH[:5], 1), "ppo"))
    session.optim_step()
    numbers = [each for result in results for each in (result.loss, result.tokens, *result.metrics.values())]
    groups = session.sample(share([[3, 4], [5], [6, 7, 8]], 2), num_samples=2, max_tokens=5, batch_size=2)
    return numbers, results[-1].logprobs, [each.tokens for group in groups for each in group]


def share_of(rank):
    return lambda rows, cut: rows[cut:] if rank else rows[:cut]


@pytest.mark.parametrize(
    ("mode", "base"),
    [*((mode, LoopTrainer) for mode in MODES), *((mode, looping(unpad=True)) for mode in MODES[:2]), ("DDP", Sam)],
)
def test_unequal_rows_on_two_processes_equal_all_rows_on_one(mode, base):
    def work(rank):
        session = opened(ModeCase(options=CASE.options, dropout=0.0, mode=mode), base)
        assert_really(mode, session._trainer)
        return *script(session, share_of(rank)), whole_weights(session._trainer)

    first, second = on_two_ranks(work)
    with isolated():
        numbers, logprobs, tokens = script(alone := opened(CASE, base), lambda rows, cut: rows)
    assert first[0] == second[0] == pytest.approx(numbers, rel=1e-4, abs=1e-6)
    assert torch.allclose(torch.cat(first[1] + second[1]), torch.cat(logprobs), atol=1e-5)
    assert first[2] + second[2] == tokens
    assert error(CASE, first[3], alone.model) < 1e-4


@pytest.mark.parametrize(("mode", "wrap"), [*((mode, lambda model: model) for mode in MODES), (MODES[1], with_lora)])
def test_two_processes_resume_exactly_and_export(mode, wrap):
    case = ModeCase(mode=mode, wrap=wrap).but(per_device_train_batch_size=2, optim="adamw_torch")

    def begin(session, share):
        session.forward_backward(share(ROWS[:7], 2))
        session.optim_step()
        session.save_state("state")
        session.forward_backward(share(ROWS[7:12], 4))
        session.save_state("state")

    def finish(session, share):
        session.forward_backward(share(ROWS[12:15], 1))
        session.optim_step()
        return session.sample([[3]], max_tokens=6)[0][0].tokens, whole_weights(session._trainer).tolist()

    def whole(rank):
        begin(session := opened(case), share_of(rank))
        with pytest.raises((ValueError, TypeError), match="list of rows"):
            session.forward_backward("text" if rank else ROWS)
        with pytest.raises((ValueError, TypeError), match="list of rows"):
            session.forward_backward_custom("text" if rank else ROWS, spread)
        outcome = finish(session, share_of(rank))
        session.export_weights("model")
        return outcome, session.forward(ROWS[:2]).logprobs

    def resumed(rank):
        (session := opened(case)).load_state("state")
        return finish(session, share_of(rank))

    (first, logprobs), (second, _) = on_two_ranks(whole)
    assert on_two_ranks(resumed) == [first, second]
    exported = transformers.AutoModelForCausalLM.from_pretrained("model")
    assert torch.allclose(torch.cat(plain_logprobs(exported, ROWS[:2])), torch.cat(logprobs), atol=1e-5)
    with isolated(), pytest.raises(ValueError, match="processes: saved 2, here 1"):
        opened(case.but(mode="DDP")).load_state("state")


def test_explaining_a_spike_leaves_a_sharded_run_exact(monkeypatch):
    def weights(rank):
        trainer = ModeCase(options=CASE.options, mode=MODES[1]).but(max_steps=3).build(LoopTrainer)
        trainer.train()
        return whole_weights(trainer).tolist()

    plain = on_two_ranks(weights)
    monkeypatch.setattr("looptrainer._step.bad_steps.BadSteps.spikes", lambda *values: (True, False))
    assert on_two_ranks(weights) == plain


ONE_UPDATE = {**PLAIN_SGD, "max_steps": 1, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}


def test_dpo_equals_trl_s():
    case = TrlCase(kind="DPO", options=ONE_UPDATE, rows=8, dropout=0.0)
    theirs, rows = case.train(transformers.Trainer), []
    for pair in theirs.train_dataset:
        prompt = pair["prompt_ids"]
        rows += [
            {"input_ids": prompt + pair[key], "labels": [-100] * len(prompt) + pair[key]}
            for key in ("chosen_ids", "rejected_ids")
        ]
    reference = plain_logprobs(case.but(seed=3).model(), rows)
    with isolated():
        session = opened(CASE, looping(unpad=True))
        result = session.forward_backward(
            [{**row, "ref_logprobs": own} for row, own in zip(rows, reference, strict=True)], "dpo"
        )
        session.optim_step()
    assert error(CASE, session.model, theirs.model) < 1e-4
    assert result.loss == pytest.approx(theirs.state.log_history[-1]["train_loss"], rel=1e-4)


def test_the_dpo_example_begins_at_no_margin():
    with isolated():
        session = opened(CASE.but(wrap=with_lora))
        assert session.forward(with_reference(session, ROWS[:4]), "dpo").loss == pytest.approx(0.693147)


def test_grpo_equals_trl_s():
    prompts, answers = (
        [[3, 4, 5], [6, 7]],
        [[*row["input_ids"][:5], 1][index % 4 :] for index, row in enumerate(ROWS[:8])],
    )

    def with_given_answers(base):
        class Given(base):
            def _generate_single_turn(self, *args, **kwargs):
                return answers, None, None

        return Given

    case = TrlCase(kind="GRPO", options=ONE_UPDATE, dropout=0.0, subclass=with_given_answers)
    data = datasets.Dataset.from_list([{"prompt": words(prompt)} for prompt in prompts])
    lengths = lambda completion_ids, **_: [float(len(each)) ** 2 for each in completion_ids]  # noqa: E731
    theirs = (
        given(case, train_dataset=lambda: data, reward_funcs=lambda: lengths)
        .but(num_generations=4, shuffle_dataset=False)
        .train(transformers.Trainer)
    )
    with isolated(), TrainingSession(CASE.build(looping(unpad=True))) as session:
        for prompt, group in zip(prompts, (answers[:4], answers[4:]), strict=True):
            old = session.forward(
                [{"input_ids": prompt + each, "labels": [-100] * len(prompt) + each} for each in group]
            ).logprobs
            samples = [
                Sample(prompt_tokens=prompt, tokens=each, text=None, logprobs=own, finished=True)
                for each, own in zip(group, old, strict=True)
            ]
            session.forward_backward(grpo_rows(samples, torch.tensor(lengths(group))), "ppo")
        session.optim_step()
    assert not torch.equal(flat(theirs.model), flat(CASE.model()))
    assert error(CASE, session.model, theirs.model) < 1e-4


def test_trl_s_sft_trainer_gives_logprobs():
    with isolated(), TrainingSession(TrlCase(dropout=0.0).build(LoopTrainer), max_steps=1) as session:
        got = session.forward_backward(collate(ROWS[:6])).logprobs
        assert torch.allclose(torch.cat(got), torch.cat(plain_logprobs(session.model, ROWS[:6])), atol=1e-5)
