"""Saving, loading and exporting a `TrainingSession`."""

import errno
import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from ema import Ema
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from sam import Sam
from two_optimizers import TwoOptimizers

from looptrainer import LoopTrainer, TrainingSession
from looptrainer._utils import codec
from tests.harness import stock
from tests.harness.case import Case, isolated, looping
from tests.harness.differential import comparable
from tests.harness.oracle import flat
from tests.harness.ranks import forked
from tests.harness.runs import given, noisy_collate
from tests.harness.sessions import fed, opened
from tests.harness.tasks import collate, with_lora, word_tokenizer

CASE = Case("causal").but(logging_steps=2, warmup_steps=2)
LORA = CASE.but(wrap=with_lora)
ROWS = CASE.data()
FILE = "looptrainer_session.safetensors"
FORMATS = Path(__file__).parents[2] / "formats"


@pytest.fixture(autouse=True)
def _isolated():
    with isolated():
        yield


def outcome(session):
    return comparable([session.model.state_dict(), session._trainer.state.log_history])


def script(rows):
    def feed(start, end):
        return lambda session: session.forward_backward(rows[start:end])

    step = TrainingSession.optim_step
    return [feed(0, 5), feed(5, 7), step, feed(7, 15), step, feed(15, 16), feed(16, 20), step]


SET_UPS = {
    "causal": (CASE, LoopTrainer),
    "LoRA": (LORA, looping(unpad=True)),
    "SAM": (CASE, Sam),
    "two optimizers": (CASE.but(task="classifier"), TwoOptimizers),
    "a random collator": (given(CASE.but(task="plain"), data_collator=lambda: noisy_collate), LoopTrainer),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_a_save_between_any_two_calls_goes_on_exactly_in_another_process(name):
    case, base = SET_UPS[name]
    calls, session = script(case.data()), opened(case, base)
    for index, call in enumerate(calls):
        session.save_state(f"state-{index}")
        call(session)

    def go_on():
        for index in range(len(calls)):
            again = opened(case.but(seed=0 if name == "LoRA" else 9), base)
            again.load_state(f"state-{index}")
            for call in calls[index:]:
                call(again)
            assert outcome(again) == outcome(session), index

    assert forked(go_on) == 0


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="a scaler on the CPU: from torch 2.3")
def test_the_scaler_and_its_scaled_gradients_are_restored():
    def scaled():
        trainer = CASE.but(fp16=True).build(LoopTrainer)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        trainer.accelerator.native_amp, trainer.accelerator.scaler = True, scaler
        return TrainingSession(trainer, max_steps=3)

    first, second = fed(scaled(), [ROWS[:4]]), scaled()
    first.forward_backward(ROWS[4:9])
    first.save_state("state")
    second.load_state("state")
    assert first.optim_step() == second.optim_step()
    assert outcome(first) == outcome(second)
    assert second._trainer.accelerator.scaler.get_scale() == 16


@pytest.mark.parametrize("name", sorted(path.name for path in FORMATS.glob("session-*")))
def test_a_stored_state_still_opens(name):
    session = opened(Case("plain", seed=9).but(optim="adamw_torch"))
    session.load_state(FORMATS / name)
    assert (session.step, session.pending_batches) == (1, 2)
    session.optim_step()
    expected = codec.read(FORMATS / name / "after.safetensors", "weights", torch.device("cpu"))
    assert torch.allclose(flat(session.model), expected, atol=1e-6)


def other_rank(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))


DIFFERENT = {
    "adapter.default.r: saved 2, here 4": lambda: opened(CASE.but(wrap=other_rank)),
    "parameter.*absent": lambda: opened(CASE),
    "trainer: saved": lambda: opened(LORA, Sam),
    "args.learning_rate": lambda: opened(LORA.but(learning_rate=0.5)),
    "max_steps: saved 6, here 7": lambda: opened(LORA, max_steps=7),
    "frozen .* is not the one": lambda: opened(LORA.but(seed=3)),
}


def test_another_set_up_is_refused_with_the_keys_that_differ():
    fed(opened(LORA), [ROWS]).save_state("state")
    for words, build in DIFFERENT.items():
        session = build()
        before = flat(session.model)
        with pytest.raises(ValueError, match=words):
            session.load_state("state")
        assert torch.equal(flat(session.model), before)
        assert fed(session, [ROWS[:4]]).step == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda header: header["identity"].update(device='"cuda"'), 'device: saved "cuda", here "cpu"'),
        (lambda header: header.update(format=99), "format 99"),
        (None, "damaged"),
    ],
)
def test_a_state_from_elsewhere_or_a_cut_one_is_refused(change, words):
    opened(CASE).save_state("state")
    path = Path("state", FILE)
    if change is None:
        os.truncate(path, path.stat().st_size - 1)
    else:
        change(header := codec.read(path, "session", torch.device("cpu")))
        codec.write(path, {"session": header})
    with pytest.raises(ValueError, match=words):
        opened(CASE).load_state("state")


def test_a_failed_save_keeps_the_earlier_state_and_the_session():
    session = fed(opened(CASE), [ROWS])
    session.save_state("state")
    fed(session, [ROWS])
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "")), pytest.raises(OSError, match="No space"):
        session.save_state("state")
    assert os.listdir("state") == [FILE]
    again = opened(CASE)
    again.load_state("state")
    assert outcome(fed(again, [ROWS])) == outcome(session)


def test_a_failure_in_the_middle_of_a_load_ends_the_session():
    fed(opened(CASE, Ema), [ROWS]).save_state("state")
    session = opened(CASE, Ema)
    session._trainer.register_state("average", torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="doesn't fit"):
        session.load_state("state")
    with pytest.raises(RuntimeError, match="fresh session"):
        session.forward(ROWS)


def logits(model):
    with torch.no_grad():
        return model.eval()(**collate(ROWS[:4])).logits


def sources(case):
    """Folders of every kind, each with the model that it holds."""
    session = fed(opened(case), [ROWS])
    session.save_state("state")
    trainer = case.but(save_strategy="steps", save_steps=2, max_steps=2).train(LoopTrainer)
    trainer.model.save_pretrained("pretrained", max_shard_size=4000)
    return {"state": session.model, "out/checkpoint-2": trainer.model, "pretrained": trainer.model}


@pytest.mark.parametrize(("saved", "fresh"), [(CASE, CASE.but(seed=4)), (LORA, LORA), (CASE, LORA.but(seed=4))])
def test_load_weights(saved, fresh):
    for folder, model in sources(saved).items():
        session = opened(fresh.but(learning_rate=0.3), max_steps=2)
        session.load_weights(folder)
        assert torch.equal(logits(session.model), logits(model)), folder
        assert (session.step, len(session.optimizer.state)) == (0, 0)
    fed(session, [ROWS]).save_state("seeded")
    again = opened(fresh.but(learning_rate=0.3), max_steps=2)
    again.load_state("seeded")
    assert outcome(fed(again, [ROWS])) == outcome(fed(session, [ROWS]))


def test_what_a_trainer_or_a_callback_copies_at_the_start_is_the_loaded_weights():
    class Copying(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model=None, **kwargs):
            copies.append(flat(model))

    copies = []
    CASE.model().save_pretrained("pretrained")
    session = opened(given(CASE.but(seed=4), callbacks=lambda: [Copying()]), Ema)
    session.load_weights("pretrained")
    fed(session, [ROWS])
    assert comparable(copies) == comparable([flat(CASE.model())])
    assert torch.equal(flat(session._trainer.average), flat(fed(opened(CASE, Ema), [ROWS])._trainer.average))


def test_a_checkpoint_of_trained_weights_only():
    case = CASE.but(wrap=lambda model: model.lm_head.requires_grad_(False) and model)
    trainer = case.but(save_strategy="steps", save_steps=1, max_steps=1).train(looping(save_trainable_only=True))
    session = opened(case)
    session.load_weights("out/checkpoint-1")
    assert torch.equal(flat(session.model), flat(trainer.model))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_weights_that_don_t_fit_are_refused():
    sources(LORA)
    CASE.but(task="classifier").model().save_pretrained("classifier")
    for folder in ("empty", "trap"):
        os.mkdir(folder)
    Path("trap/pytorch_model.bin").write_bytes(pickle.dumps(Trap(), protocol=2))
    session, other = opened(CASE), opened(CASE.but(wrap=other_rank))
    refusals = {"nowhere": "not a folder", "empty": "no weights", "classifier": "lacks", "trap": "can't be read"}
    for folder, words in {**refusals, "state": "holds an adapter", "pretrained": "holds an adapter"}.items():
        with pytest.raises((ValueError, FileNotFoundError), match=words):
            session.load_weights(folder)
    for folder in ("state", "pretrained"):
        with pytest.raises(ValueError, match=r"default\.r: saved 2, here 4"):
            other.load_weights(folder)
    assert torch.equal(flat(session.model), flat(CASE.model()))
    assert not os.path.exists("sprung")


@pytest.mark.parametrize("case", [CASE, LORA, pytest.param(LORA.but(bf16=True), marks=stock.LLAMA_IN_BF16)])
def test_export(case):
    def collator(rows):
        return collate(rows)

    collator.tokenizer = word_tokenizer()
    case = given(case.but(dropout=0.0), data_collator=lambda: collator)
    session = fed(opened(case), [ROWS] * 2)
    session.save_state("state")
    then = logits(session.model)
    session.export_weights("first")
    fed(session, [ROWS]).export_weights("second", checkpoint="state")
    for folder in ("first", "second"):
        exported = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert torch.allclose(logits(exported), then, atol=5e-3 if case.option("bf16") else 1e-5)
        assert Path(folder, "tokenizer.json").exists()
    with pytest.raises(FileExistsError):
        session.export_weights("first")
    assert outcome(session) == outcome(fed(opened(case), [ROWS] * 3))


class Sessions(RuleBasedStateMachine):
    """One session gets every call. Its twin gets only the valid ones that train, and the two must stay the same."""

    @initialize(name=st.sampled_from(["causal", "LoRA", "SAM"]))
    def begin(self, name):
        self.set_up, self.folder = SET_UPS[name], Path(tempfile.mkdtemp(dir="."))
        self.session, self.twin = opened(*self.set_up, 3), opened(*self.set_up, 3)

    @rule(start=st.integers(0, 20), size=st.integers(0, 6), ready=st.booleans())
    def forward_backward(self, start, size, ready):
        rows = ROWS[start : start + size]
        rows = collate(rows) if ready and rows else rows
        if size and self.twin.step < 3:
            assert self.session.forward_backward(rows) == self.twin.forward_backward(rows)
        else:
            with pytest.raises((ValueError, RuntimeError)):
                self.session.forward_backward(rows)

    @rule(rate=st.sampled_from([None, 0.0, 0.05]))
    def optim_step(self, rate):
        if self.twin.pending_batches:
            assert self.session.optim_step(rate) == self.twin.optim_step(rate)
        else:
            with pytest.raises(RuntimeError):
                self.session.optim_step(rate)

    @rule()
    def forward(self):
        assert self.session.forward(ROWS[:3]).tokens > 0

    @rule()
    def go_on_in_another(self):
        self.session.save_state(self.folder)
        self.session = opened(*self.set_up, 3)
        self.session.load_state(self.folder)

    @rule()
    def seed_another(self):
        self.session.save_state(self.folder)
        other = opened(*self.set_up)
        other.load_weights(self.folder)
        assert torch.equal(flat(other.model), flat(self.twin.model))

    @rule()
    def export(self):
        folder = tempfile.mkdtemp(dir=".")
        if self.twin.pending_batches:
            with pytest.raises(RuntimeError):
                self.session.export_weights(folder)
        else:
            self.session.export_weights(folder)
        assert bool(os.listdir(folder)) != bool(self.twin.pending_batches)

    @invariant()
    def same(self):
        assert (self.session.step, self.session.pending_batches) == (self.twin.step, self.twin.pending_batches)
        assert outcome(self.session) == outcome(self.twin)


def test_any_order_of_calls():
    options = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    examples = int(os.environ.get("LOOPTRAINER_TEST_EXAMPLES", 12))
    run_state_machine_as_test(Sessions, settings=settings(max_examples=examples, stateful_step_count=15, **options))
