"""`TrainingSession` against `train()` and a plain torch loop, and how it meets misuse."""

import math
import random
import threading

import numpy as np
import pytest
import torch
from ema import Ema
from sam import Sam
from transformers import Trainer, TrainerCallback

from looptrainer import LoopTrainer, TrainingSession
from tests.harness import stock
from tests.harness.architectures import messages, path_of
from tests.harness.case import Case, isolated, looping
from tests.harness.differential import comparable
from tests.harness.oracle import RATE, descend, error, flat, gradients_of, in_order, sgd_case
from tests.harness.peers import TrlCase
from tests.harness.runs import given
from tests.harness.sessions import calls_of, fed, opened
from tests.harness.tasks import TASKS, collate, with_lora

CASE = sgd_case("causal", rows=24)
ROWS = CASE.data()


@pytest.fixture(autouse=True)
def _isolated():
    with isolated():
        yield


ADAM = {"max_grad_norm": 0.5, "warmup_steps": 2, "logging_steps": 1}
SET_UPS = {
    "causal": ("causal", LoopTrainer, {}),
    "classifier": ("classifier", LoopTrainer, {}),
    "LoRA": ("causal", LoopTrainer, {"wrap": with_lora}),
    "SAM": ("causal", Sam, {}),
    "unpad": ("causal", looping(unpad=True), {}),
    "bf16": ("causal", LoopTrainer, {"bf16": True}),
}


@pytest.mark.parametrize("name", [*list(SET_UPS)[:-1], pytest.param("bf16", marks=stock.LLAMA_IN_BF16)])
def test_one_call_per_window_gives_train_s_weights_and_log(name):
    task, base, changes = SET_UPS[name]
    # The windows have 3, 3 and 1 batches.
    case = Case(task, ADAM, rows=28, dropout=0.0, subclass=in_order).but(**changes)
    trained = case.train(base)
    with opened(case, base) as session:
        fed(session, calls_of(case))
    assert torch.equal(flat(session.model), flat(trained.model))
    for key in ("loss", "grad_norm", "learning_rate", "sharpness"):
        ours, theirs = ([entry.get(key) for entry in each.state.log_history] for each in (session._trainer, trained))
        assert ours == theirs


@pytest.mark.parametrize("call_size", [4, 5])
@pytest.mark.parametrize("name", list(SET_UPS)[:-1])
def test_several_calls_give_them_to_rounding(name, call_size):
    task, base, changes = SET_UPS[name]
    case = Case(task, CASE.options, rows=24, dropout=0.0, subclass=in_order).but(**changes)
    session = fed(opened(case, base, 4), calls_of(case), call_size)
    assert error(case, session.model, case.train(base).model) < 1e-4


@pytest.mark.parametrize("options", [{}, {"unpad": True}], ids=str)
@pytest.mark.parametrize("task", TASKS)
def test_calls_of_any_size_give_the_gradient_of_one_large_batch(task, options):
    case = sgd_case(task)
    rows, model = case.data()[:17], case.model()
    loss = model(**collate(rows))["loss"]
    descend(model.parameters(), gradients_of(loss, list(model.parameters())))
    session = opened(case, looping(**options))
    whole = session.forward(rows)
    results = [session.forward_backward(part) for part in (rows[:1], collate(rows[1:7]), iter(rows[7:]))]
    assert session.pending_batches == 6
    assert (session.optim_step(), session.pending_batches) == (1, 0)
    assert error(case, session.model, model) < 1e-4
    assert sum(result.tokens for result in results) == whole.tokens == collate(rows)["labels"].ne(-100).sum()
    mean = sum(result.loss * result.tokens for result in results) / whole.tokens
    assert [whole.loss, mean] == pytest.approx([loss.item()] * 2, rel=1e-5)


def test_trl_s_sft_trainer_with_the_unpadded_path():
    case = TrlCase(options=CASE.options, dropout=0.0)
    rows, model = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in ROWS[:9]], case.model()
    trainer = given(case, data_collator=lambda: lambda rows: collate(ROWS[: len(rows)])).build(looping(unpad=True))
    together = ROWS[:4] * 2 + ROWS[:1]
    descend(model.parameters(), gradients_of(model(**collate(together)).loss, list(model.parameters())))
    with messages() as said, TrainingSession(trainer, max_steps=1) as session:
        fed(session, [rows], 8)
    assert error(case, session.model, model) < 1e-4
    assert path_of(said) in ("flat", "trimmed")


def policy_loss(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none")
    labelled = batch["labels"][:, 1:].ne(-100)
    return (losses * batch["advantage"][:, None])[labelled].mean(), {"plain": losses[labelled].mean()}


@pytest.mark.parametrize("base", [LoopTrainer, Ema, looping(unpad=True)])
def test_a_loss_fn_gets_every_column_and_is_weighed_by_tokens(base):
    rows, model = [{**row, "advantage": index - 4.5} for index, row in enumerate(ROWS[:11])], CASE.model()
    loss, metrics = policy_loss(model, collate(rows))
    descend(model.parameters(), gradients_of(loss, list(model.parameters())))
    session = opened(CASE.but(remove_unused_columns=True), base)
    held_out = session.forward(rows, policy_loss)
    assert (held_out.loss, held_out.metrics["plain"]) == pytest.approx((loss.item(), metrics["plain"].item()), 1e-4)
    assert math.isfinite(session.forward(rows).loss)  # The model isn't given the column.
    session.forward_backward(rows[:6], policy_loss)
    assert session.forward_backward(rows[6:], loss_fn=policy_loss).metrics.keys() == {"plain"}
    session.optim_step()
    assert error(CASE, session.model, model) < 1e-4
    assert session._trainer.state.log_history[-1]["plain"] == pytest.approx(metrics["plain"].item(), 0.02)


def test_labels_that_only_a_loss_fn_understands_don_t_mislead_later_calls():
    case = sgd_case("classifier")
    session, rows = opened(case), case.data()[:8]
    session.forward(
        [{**row, "labels": 7} for row in rows], lambda model, batch: model(batch["input_ids"]).logits.mean()
    )
    assert torch.equal(flat(fed(session, [rows]).model), flat(fed(opened(case), [rows]).model))


def test_a_phase_with_a_loss_of_its_own():
    class Own(LoopTrainer):
        def compute_gradients(self, run, window):
            return sum(self.backward(run.model(**batch).logits.mean(), batch) for batch in window.batches)

    session = opened(CASE, Own)
    assert math.isnan(session.forward_backward([{"input_ids": row["input_ids"]} for row in ROWS[:4]]).loss)
    session.optim_step()
    assert not torch.equal(flat(session.model), flat(CASE.model()))


def test_a_learning_rate_holds_for_one_step():
    def scheduled(model):
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        return {"optimizers": (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))}

    first, second = opened(CASE), opened(CASE.but(extras=scheduled))
    fed(first, [ROWS])
    second.forward_backward(ROWS)
    second.optim_step(learning_rate=3 * RATE)
    start = flat(CASE.model())
    assert torch.allclose(flat(second.model) - start, 3 * (flat(first.model) - start), atol=1e-6)
    assert second.optimizer.param_groups[0]["lr"] == RATE / 2


def global_generators():
    return comparable([torch.get_rng_state(), random.getstate(), np.random.get_state()])


def test_sessions_interleave_and_forward_leaves_no_trace():
    cases = [Case("causal"), Case("classifier").but(seed=1, gradient_accumulation_steps=1)]
    alone = [flat(fed(opened(case), [case.data()[:8]] * 2, 4).model) for case in cases]
    sessions = [opened(case) for case in cases]
    for index in range(4):
        for session, case in zip(sessions, cases, strict=True):
            torch.rand(3)
            outside = global_generators()
            session.forward_backward(case.data()[index % 2 * 4 :][:4])
            assert session.forward(case.data()) == session.forward(case.data())
            if index % 2:
                session.optim_step()
            assert global_generators() == outside
    assert all(torch.equal(flat(session.model), weights) for session, weights in zip(sessions, alone, strict=True))


def test_callbacks_hear_of_steps_and_nothing_is_evaluated_or_saved(tmp_path):
    events = []

    class Noting(TrainerCallback):
        def __getattribute__(self, name):
            return (
                (lambda *args, **kwargs: events.append(name)) if name[:3] == "on_" else super().__getattribute__(name)
            )

    case = given(CASE.but(save_strategy="steps", save_steps=1), callbacks=lambda: [Noting()])
    with opened(case, max_steps=1) as session:
        fed(session, [ROWS[:8]], 4)
    heard = [name[3:] for name in events if "optimizer" not in name]
    assert heard == ["init_end", "train_begin", "step_begin", "substep_end", "step_end", "log", "log", "train_end"]
    assert not list(tmp_path.rglob("checkpoint*"))


def test_the_trainer_is_taken_until_the_session_is_closed():
    trainer = CASE.build(LoopTrainer)
    with TrainingSession(trainer, max_steps=2) as session:
        session.forward_backward(ROWS)
        with pytest.raises(RuntimeError, match="TrainingSession"):
            trainer.train()
        with pytest.raises(RuntimeError, match="another session"):
            TrainingSession(trainer, max_steps=2)
        assert math.isfinite(trainer.evaluate()["eval_loss"])
    with pytest.raises(RuntimeError, match="closed"):
        session.forward(ROWS)
    trainer.train()
    assert torch.equal(flat(trainer.model), flat(CASE.train(LoopTrainer).model))
    assert session.step == 0


MISUSE = {
    "no rows": lambda session: session.forward_backward([]),
    "has no rows": lambda session: session.forward_backward({"input_ids": torch.zeros(0, 3)}),
    "one row": lambda session: session.forward_backward({"input_ids": torch.ones(3)}),
    "a list of rows": lambda session: session.forward_backward("text"),
    "no label": lambda session: session.forward_backward([{"input_ids": [1, 2], "labels": [-100, -100]}]),
    "loss_fn must": lambda session: session.forward_backward(ROWS, "nll"),
    "learning_rate": lambda session: session.optim_step(math.nan),
    "fresh session": lambda session: session.load_state("state"),
    "needs a fresh": lambda session: session.load_weights("state"),
    "are pending": lambda session: session.export_weights("model"),
    "loss of these rows": lambda session: session.forward(ROWS, lambda model, batch: torch.tensor(math.inf)),
}


def test_misuse_raises_before_anything_changes():
    case = Case("causal")
    session = opened(case, max_steps=1)
    with pytest.raises(RuntimeError, match="Nothing is pending"):
        session.optim_step()
    session.forward_backward(ROWS[:4])
    for words, misuse in MISUSE.items():
        with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
            misuse(session)
    with pytest.raises(AttributeError):
        session.step = 3
    fed(session, [ROWS[4:8]])
    for call in (session.optim_step, lambda: session.forward_backward(ROWS)):
        with pytest.raises(RuntimeError, match="max_steps=1"):
            call()
    assert torch.equal(flat(session.model), flat(fed(opened(case, max_steps=1), [ROWS[:8]], 4).model))


def test_what_can_t_be_a_session():
    with pytest.raises(TypeError, match="with_loop"):
        opened(CASE, Trainer)
    with pytest.raises(ValueError, match="max_steps"):
        opened(CASE, max_steps=0)


def test_a_call_from_a_second_thread_is_refused():
    session, errors = opened(CASE), []

    def intrude():
        try:
            session.optim_step()
        except RuntimeError as error:
            errors.append(str(error))

    def loss_fn(model, batch):
        thread = threading.Thread(target=intrude)
        thread.start()
        thread.join()
        return model(**batch).loss

    session.forward_backward(ROWS[:4], loss_fn)
    assert "one call at a time" in errors[0]
    intrude()  # When none is running, any thread may call.
    assert session.step == len(errors) == 1


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_after_a_failure_in_the_update_all_work_is_refused(error):
    class Failing(LoopTrainer):
        def optimizer_step(self, run, window):
            raise error

    session = opened(CASE, Failing)
    session.forward_backward(ROWS)
    with pytest.raises(error):
        session.optim_step()
    assert torch.equal(flat(session.model), flat(CASE.model()))
    for call, argument in (("forward", ROWS), ("forward_backward", ROWS), ("save_state", "a"), ("export_weights", "b")):
        with pytest.raises(RuntimeError, match="into a fresh session"):
            getattr(session, call)(argument)
    session.close()


class Wrapped(LoopTrainer):
    def optimizer_step(self, run, window):
        return super().optimizer_step(run, window)


class SecondPass(LoopTrainer):
    def optimizer_step(self, run, window):
        self.zero_gradients(run)
        self.compute_gradients(run, window)
        return super().optimizer_step(run, window)


def doubled(model, batch):
    return 2 * model(**batch).loss


@pytest.mark.parametrize("second_loss", [None, doubled])
def test_an_optimizer_step_that_only_calls_super_changes_nothing(second_loss):
    def outcome(base):
        passes = []
        with opened(CASE.but(dropout=0.2), base, 1) as session:
            session.model.register_forward_hook(lambda *_: passes.append(1))
            losses = session.forward_backward(ROWS[:5]).loss, session.forward_backward(ROWS[5:12], second_loss).loss
            gradient = comparable([parameter.grad for parameter in session.model.parameters()])
            session.optim_step()
        return len(passes), losses, gradient, comparable(flat(session.model))

    assert outcome(Wrapped) == outcome(LoopTrainer)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_an_optimizer_step_can_replay_what_several_calls_gave(through_a_file):
    case, models = CASE.but(dropout=0.2), []
    for base in (LoopTrainer, SecondPass):
        session = opened(case, base, 1)
        session.forward_backward(ROWS[:5])
        session.forward_backward(ROWS[5:12])
        if through_a_file:
            session.save_state("state")
            session = opened(case, base, 1)
            session.load_state("state")
        session.optim_step()
        models.append(session.model)
    assert error(case, *models) < 1e-5


def test_calls_with_different_losses_can_t_be_replayed():
    session = opened(CASE, SecondPass, 1)
    session.forward_backward(ROWS[:4])
    session.forward_backward(ROWS[4:8], doubled)
    with pytest.raises(RuntimeError, match="same loss_fn"):
        session.optim_step()
