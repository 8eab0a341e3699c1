"""TRL's trainers on our loop, on the newest TRL. SFT and DPO are in the matrix too."""

import signal
from pathlib import Path

import peft
import pytest
import torch
from sam import Sam
from transformers import Trainer

from looptrainer import LoopTrainer
from tests.harness.architectures import messages, path_of
from tests.harness.callbacks import calling
from tests.harness.case import PLAIN_SGD, looping
from tests.harness.differential import TIMINGS, compare, first_difference
from tests.harness.oracle import flat
from tests.harness.peers import TrlCase
from tests.harness.ranks import forked, on_two_ranks
from tests.harness.runs import assert_resumes_exactly, given, history, resumed, same_weights, steps_saved

SAVING = {"save_strategy": "steps", "save_steps": 1}
# GRPO and RLOO generate for a whole window at once, and need whole windows.
GENERATING = {"rows": 12, "gradient_accumulation_steps": 2}
CASES = {
    "SFT": TrlCase(),
    "SFT, packing": TrlCase(rows=90).but(packing=True, max_length=24),
    "SFT, padding-free": TrlCase().but(padding_free=True, max_length=None),
    "DPO": TrlCase(kind="DPO"),
    "KTO": TrlCase(kind="KTO"),
    "Reward": TrlCase(kind="Reward"),
    "GRPO": TrlCase(kind="GRPO").but(**GENERATING),
    "GRPO, two iterations": TrlCase(kind="GRPO").but(**GENERATING, num_iterations=2, num_train_epochs=1),
    "RLOO": TrlCase(kind="RLOO").but(**GENERATING),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_the_plain_class(name, caplog):
    outcome = compare(CASES[name].but(eval_strategy="epoch", save_strategy="epoch"))
    assert not torch.equal(flat(outcome.trainer.model), flat(CASES[name].model()))
    assert not [record for record in caplog.records if record.name == "looptrainer"]


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_equals_the_plain_class_on_two_processes(name):
    def work(rank):
        plain, ours = (CASES[name].train(base) for base in (Trainer, LoopTrainer))
        wrapped = isinstance(ours.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        return same_weights(plain, ours), history(plain) == history(ours), wrapped

    assert on_two_ranks(work) == [(True, True, True)] * 2


@pytest.mark.parametrize("name", ["SFT", "SFT, padding-free", "DPO", "Reward"])
def test_eval_loss_at_any_batch_size_and_on_two_processes(name):
    def score(size):
        found = []
        case = CASES[name].but(per_device_eval_batch_size=size, dataloader_drop_last=True, rows=7)
        case.but(drive=lambda trainer: found.append(trainer.evaluate(trainer.train_dataset))).train(LoopTrainer)
        return found[0]["eval_loss"]

    assert [*on_two_ranks(lambda rank: score(2)), score(3)] == pytest.approx([score(7)] * 3, rel=1e-5)


def test_grpo_evaluates_a_short_last_batch_on_two_processes():
    case = CASES["GRPO"].but(per_device_eval_batch_size=6, eval_strategy="epoch", num_train_epochs=1)
    assert all(on_two_ranks(lambda rank: "eval_loss" in case.train(LoopTrainer).state.log_history[-2]))


def test_data_seed_decides_grpo_s_order():
    def prompts(seed, data_seed):
        class Noting(LoopTrainer):
            def run_step(self, run, window):
                found.append(window.batches[0])
                super().run_step(run, window)

        found = []
        CASES["GRPO"].but(options={"seed": seed, "data_seed": data_seed, "max_steps": 2}).but(**GENERATING).train(
            Noting
        )
        return found

    assert prompts(1, 3) == prompts(2, 3) != prompts(1, 4)


@pytest.mark.parametrize("name", CASES)
def test_resuming_is_exact(name):
    assert_resumes_exactly(CASES[name].but(**SAVING), steps=[1, 2, 3, 5])


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_kill_and_resume(name, background):
    case, base = CASES[name].but(**SAVING, save_total_limit=1), looping(background_save=background)
    kill = calling("on_substep_end", 4, lambda: signal.raise_signal(signal.SIGKILL))
    assert forked(given(case, callbacks=lambda: [kill]).train, base) == -signal.SIGKILL
    assert steps_saved()
    again, whole = resumed(case, base=base), case.but(output_dir="whole").train(Trainer)
    assert same_weights(again, whole)
    assert history(again) == history(whole), first_difference(history(again), history(whole))


class Watched(Sam):
    """Notes the tokens of each pass with gradients."""

    def init_state(self, run):
        super().init_state(run)
        self.passes = []
        self.model.register_forward_pre_hook(self.note, with_kwargs=True)

    def note(self, module, args, kwargs):
        if torch.is_grad_enabled():
            self.passes.append(kwargs["input_ids"].tolist())


@pytest.mark.parametrize("name", ["SFT", "GRPO"])
def test_sam_sees_the_same_tokens_twice_and_counts_them_once(name):
    case = CASES[name].but(**PLAIN_SGD, gradient_accumulation_steps=2, rows=24, max_steps=4, logging_steps=1)
    plain, sam = case.train(Trainer), case.train(Watched)
    assert len(sam.passes) == 4 * 2 * 2
    assert all(sam.passes[at : at + 2] == sam.passes[at + 2 : at + 4] for at in range(0, 16, 4))
    assert history(sam)[0]["num_tokens"] == history(plain)[0]["num_tokens"]
    assert not same_weights(sam, plain)
    # With no step uphill it is the plain trainer, completions and counts included.
    level = case.train(type("Level", (Watched,), {"rho": 0.0}))
    assert same_weights(level, plain)
    assert [{k: v for k, v in entry.items() if k != "sharpness"} for entry in history(level)] == history(plain)


class Quiet(LoopTrainer):
    def extra_losses(self, inputs, outputs):
        return {"loudness": 10 * outputs.logits.square().mean()}


def test_extra_losses_on_sft_have_the_gradient_of_a_plain_loop():
    case = CASES["SFT"].but(**PLAIN_SGD, dropout=0.0, rows=8, gradient_accumulation_steps=2, max_steps=1)
    windows = []

    class Noting(Quiet):
        def run_step(self, run, window):
            windows.append(window.batches)
            super().run_step(run, window)

    trained, model = case.train(Noting), case.model()
    counts = [batch["labels"][:, 1:].ne(-100).sum() for batch in windows[0]]
    for batch, count in zip(windows[0], counts, strict=True):
        outputs = model(**batch)
        (outputs.loss * count / sum(counts) + 10 * outputs.logits.square().mean() / len(counts)).backward()
    expected = torch.cat([(parameter - 0.1 * parameter.grad).flatten() for parameter in model.parameters()])
    torch.testing.assert_close(flat(trained.model), expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO"])
def test_extra_losses_on_two_processes(name):
    def work(rank):
        return [flat(CASES[name].train(base).model).tolist() for base in (Quiet, LoopTrainer)]

    first, second = on_two_ranks(work)
    assert first == second
    assert first[0] != first[1]


def test_grpo_has_no_outputs_for_extra_losses_but_takes_a_whole_loss():
    with pytest.raises(RuntimeError, match=r"needs the model's outputs.*Override loss_and_metrics"):
        CASES["GRPO"].train(Quiet)

    class Decayed(LoopTrainer):
        strength = 0.0

        def loss_and_metrics(self, model, inputs):
            loss, _ = super().loss_and_metrics(model, inputs)
            return loss + self.strength * self.model.lm_head.weight.square().sum(), {}

    case = CASES["GRPO"].but(**PLAIN_SGD, max_steps=1)
    plain = case.train(Trainer).model
    torch.testing.assert_close(flat(case.train(Decayed).model), flat(plain))
    decayed = case.train(type("Strong", (Decayed,), {"strength": 1.0})).model
    torch.testing.assert_close(decayed.lm_head.weight, plain.lm_head.weight - 0.1 * 2 * case.model().lm_head.weight)


def test_a_file_that_grpo_adds_is_part_of_the_checkpoint():
    CASES["GRPO"].but(**SAVING, max_steps=1, use_adaptive_entropy=True).train(LoopTrainer)
    Path("out/checkpoint-1/entropy_ctrl_state.json").unlink()
    with pytest.raises(ValueError, match=r"entropy_ctrl_state\.json is missing"):
        resumed(CASES["GRPO"], "out/checkpoint-1")


def test_grpo_warns_of_another_batch_size(caplog):
    case = CASES["GRPO"].but(**SAVING)
    case.train(LoopTrainer)
    resumed(case.but(per_device_train_batch_size=2), "out/checkpoint-1")
    assert "the order of the rows depends on the batch size" in caplog.text


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward", "GRPO, two iterations", "RLOO"])
def test_unpad_gives_the_same_run_on_fewer_tokens(name, lora, monkeypatch):
    monkeypatch.setattr("looptrainer._unpad.tree._SHORTEST_PREFIX", 2)
    case = CASES[name].but(**PLAIN_SGD, dropout=0.0, max_steps=2, eval_strategy="steps", eval_steps=2, logging_steps=1)
    case = case.but(beta=0.1) if case.kind in ("GRPO", "RLOO") and lora else case
    if lora:  # The reference is then the same model, with its adapter switched off.
        parts = {"peft_config": lambda: peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")}
        case = given(case, **parts, **({"ref_model": lambda: None} if case.kind in ("DPO", "KTO") else {}))
    elif case.kind in ("GRPO", "RLOO"):
        case = case.but(beta=0.0)

    def train(base):
        tokens, moved = [], []

        def drive(trainer):
            trainer.model.get_input_embeddings().register_forward_hook(
                lambda module, args, output: tokens.append(
                    args[0].numel() * (module.training and torch.is_grad_enabled())
                )
            )
            before = flat(trainer.model)
            trainer.train()
            moved.append(flat(trainer.model) - before)

        log = case.but(drive=drive).train(base).state.log_history
        return (
            moved[0],
            sum(tokens),
            {(n, k): v for n, entry in enumerate(log) for k, v in entry.items() if not TIMINGS.search(k)},
        )

    with messages() as said:
        (expected, padded, log), (got, computed, own_log) = train(LoopTrainer), train(looping(unpad=True))
    assert (got - expected).norm() < 1e-4 * expected.norm()
    assert (path_of(said), computed < padded) == ("flat", True)
    assert own_log == pytest.approx(log, rel=1e-3, abs=1e-5)
