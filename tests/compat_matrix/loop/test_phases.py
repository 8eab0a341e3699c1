"""Each phase is overridden once, in code that is the same on every release."""

import dataclasses
import itertools

import pytest
import torch
from transformers import TrainerCallback

from looptrainer import LoopTrainer, Plan, Window
from tests.harness.case import Case
from tests.harness.differential import compare, observe
from tests.harness.oracle import RATE, chunks, error, flat, plain_loop, sgd_case, windows_of
from tests.harness.tasks import TASKS, collate

PHASES = ["prepare", "init_state", "run_epoch", "windows", "run_step", "compute_gradients", "clip_gradients"]
PHASES += ["optimizer_step", "zero_gradients", "run_evaluation", "finalize"]


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def tracing(calls):
    def traced(name):
        def phase(self, *args):
            calls.append(name)
            return getattr(LoopTrainer, name)(self, *args)

        return phase

    return type("Tracing", (LoopTrainer,), {name: traced(name) for name in PHASES})


def test_order():
    calls = []
    Case(options={"num_train_epochs": 1, "eval_strategy": "epoch"}).train(tracing(calls))
    assert calls == [*PHASES[:4], *PHASES[4:9] * 3, *PHASES[9:]]


@pytest.mark.parametrize("task", ["plain", "causal"])
def test_overrides_that_only_call_super_change_nothing(task):
    calls = []
    compare(Case(task, {"eval_strategy": "epoch"}), tracing(calls))
    assert set(calls) == set(PHASES)


def test_prepare():
    class Halving(LoopTrainer):
        def prepare(self, run):
            super().prepare(run)
            self.plan, self.wrapped = run.plan, run.model
            self.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer.optimizer, 0.5)

    trainer = sgd_case("plain").train(Halving)
    assert trainer.plan == Plan(max_steps=6, epochs=2, batches_per_epoch=7, updates_per_epoch=3)
    assert trainer.wrapped is trainer.model_wrapped
    assert trainer.optimizer.param_groups[0]["lr"] == RATE / 2**6
    assert trainer.callback_handler.lr_scheduler is trainer.lr_scheduler


def test_init_state():
    class LateStart(LoopTrainer):
        def init_state(self, run):
            super().init_state(run)
            run.epoch, run.position = 1, 3

    case = sgd_case("plain")
    assert error(case, case.train(LateStart).model, plain_loop(case, windows_of(case)[4:])[0]) < 1e-5


def test_run_epoch():
    case = sgd_case("causal", max_steps=100)
    other = TASKS["causal"].rows(34, seed=7)

    class NewData(LoopTrainer):
        def run_epoch(self, run):
            if run.epoch == 1:
                self.train_dataset = other
                run.dataloader = self.get_train_dataloader()
            super().run_epoch(run)
            self.control.should_training_stop = run.epoch == 1

    trainer = case.train(NewData)
    expected, _ = plain_loop(case, windows_of(case)[:3] + chunks(chunks(other, 4), 3))
    assert error(case, trainer.model, expected) < 1e-5
    assert trainer.state.epoch == 2


def drop_in_place(window):
    del window.batches[1:2]
    return window


@pytest.mark.parametrize("task", ["plain", "causal"])
@pytest.mark.parametrize(
    "drop_second",
    [
        drop_in_place,
        lambda window: Window(window.batches[::2]),
        lambda window: Window(window.batches[::2], window.num_items),
        lambda window: dataclasses.replace(window, batches=window.batches[::2]),
    ],
)
def test_windows_may_be_changed_and_are_counted_again(task, drop_second):
    class Thinned(LoopTrainer):
        def windows(self, run):
            yield from map(drop_second, super().windows(run))

    case = sgd_case(task)
    trainer = case.train(Thinned)
    assert error(case, trainer.model, plain_loop(case, [window[::2] for window in windows_of(case)])[0]) < 1e-5
    assert trainer.state.epoch == 2


def test_windows_from_another_source():
    case = sgd_case("causal")

    class OwnWindows(LoopTrainer):
        def windows(self, run):
            for batches in chunks(chunks(case.data(), 4), 4):
                yield Window([collate(batch) for batch in batches])

    trainer = case.train(OwnWindows)
    assert error(case, trainer.model, plain_loop(case.but(gradient_accumulation_steps=4))[0]) < 1e-5
    assert trainer.state.epoch == 2


def test_run_step():
    class Echo(LoopTrainer):
        def run_step(self, run, window):
            super().run_step(run, window)
            super().run_step(run, window)

    case = sgd_case("causal")
    twice = itertools.chain.from_iterable(zip(windows_of(case)[:3], windows_of(case)[:3], strict=True))
    assert error(case, case.train(Echo).model, plain_loop(case, twice)[0]) < 1e-5


@pytest.mark.parametrize("task", ["plain", "causal"])
def test_compute_gradients(task):
    class Ascent(LoopTrainer):
        def compute_gradients(self, run, window):
            loss = super().compute_gradients(run, window)
            for parameter in run.model.parameters():
                parameter.grad.neg_()
            return loss.neg_()

    case = sgd_case(task, max_steps=3)
    expected, losses = plain_loop(case, windows_of(case)[:3], lambda model, batch: -model(**batch)["loss"])
    trainer = case.train(Ascent)
    assert error(case, trainer.model, expected) < 1e-5
    assert logged(trainer, "loss") == pytest.approx(losses, abs=1e-4)


def test_compute_gradients_without_super():
    class Direct(LoopTrainer):
        def compute_gradients(self, run, window):
            loss = sum(run.model(**batch)["loss"] for batch in window.batches) / len(window.batches)
            self.accelerator.backward(loss)
            return loss

    case = sgd_case("plain")
    direct, default = observe(case, Direct), observe(case, LoopTrainer)
    assert error(case, direct.trainer.model, plain_loop(case)[0]) < 1e-5
    assert direct.logged("loss") == pytest.approx(default.logged("loss"), abs=1e-4)
    assert direct.events == default.events


def test_compute_gradients_twice_books_the_window_once():
    class Twice(LoopTrainer):
        def compute_gradients(self, run, window):
            super().compute_gradients(run, window)
            self.zero_gradients(run)
            return super().compute_gradients(run, window)

    case = sgd_case("causal", label_smoothing_factor=0.1)  # which pops the labels from its inputs
    twice, once = observe(case, Twice), observe(case, LoopTrainer)
    assert twice.observed["weights"] == once.observed["weights"]
    assert twice.observed["log"] == once.observed["log"]
    assert twice.events == once.events


def test_clip_gradients():
    class Normalised(LoopTrainer):
        def clip_gradients(self, run):
            norm = torch.cat([parameter.grad.flatten() for parameter in run.model.parameters()]).norm()
            for parameter in run.model.parameters():
                parameter.grad /= norm
            return torch.tensor(7.0)

    case = sgd_case("plain", max_steps=1)
    trainer = case.train(Normalised)
    assert (flat(trainer.model) - flat(case.model())).norm().item() == pytest.approx(RATE)
    assert len(logged(trainer, "grad_norm")) == len(logged(case.but(max_grad_norm=1.0).train(LoopTrainer), "grad_norm"))
    assert set(logged(trainer, "grad_norm")) <= {7.0}


def test_optimizer_step():
    class HalfStep(LoopTrainer):
        @torch.no_grad()
        def optimizer_step(self, run, window):
            for parameter in run.model.parameters():
                parameter -= RATE * parameter.grad

    case = sgd_case("plain", learning_rate=123.0)
    trainer = case.train(HalfStep)
    assert error(case, trainer.model, plain_loop(case)[0]) < 1e-5
    assert trainer.lr_scheduler.last_epoch == trainer.state.global_step == 6


def test_zero_gradients():
    class Momentum(LoopTrainer):
        def zero_gradients(self, run):
            for parameter in run.model.parameters():
                parameter.grad *= 0.5

    def with_momentum(model):
        return {"optimizers": (torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.5), None)}

    case = sgd_case("plain")
    assert error(case, case.train(Momentum).model, case.but(extras=with_momentum).train(LoopTrainer).model) < 1e-5


@pytest.mark.parametrize("several_sets", [False, True])
def test_run_evaluation(several_sets):
    class Picky(LoopTrainer):
        evaluations = 0

        def run_evaluation(self, run):
            self.evaluations += 1
            return {**super().run_evaluation(run), "eval_distance": abs(self.state.global_step - 4)}

    class Meddler(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "loss" in logs and state.global_step == 6:
                trainer.evaluate(rows, metric_key_prefix="own")
                control.should_evaluate = True  # which an evaluation clears

    rows = TASKS["plain"].rows(3)
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {"metric_for_best_model": "distance", "greater_is_better": False}
    sets = {"a": rows, "b": rows} if several_sets else rows
    trainer = Case(options=options, extras=lambda model: {"eval_dataset": sets, "callbacks": [Meddler()]}).build(Picky)
    trainer.train()
    assert trainer.state.best_model_checkpoint == "out/checkpoint-4"
    assert trainer.evaluations == len(logged(trainer, "eval_b_loss" if several_sets else "eval_loss")) == 6
    assert len(logged(trainer, "own_loss")) == 1


def test_finalize():
    class Counted(LoopTrainer):
        def finalize(self, run):
            output = super().finalize(run)
            return output._replace(metrics={**output.metrics, "last_epoch": run.epoch})

    assert observe(Case(), Counted).output.metrics["last_epoch"] == 1


@pytest.mark.parametrize(
    ("name", "phase", "message"),
    [
        ("prepare", lambda self, run: None, r"super\(\).prepare"),
        ("windows", lambda self, run: iter(run.dataloader), "must yield Window objects"),
        ("windows", lambda self, run: [Window([])], "at least one batch"),
        ("compute_gradients", lambda self, run, window: None, "must return the window's loss"),
        ("compute_gradients", lambda self, run, window: torch.ones(2), "as one number"),
        ("run_evaluation", lambda self, run: None, "must return the metrics"),
    ],
)
def test_a_phase_that_breaks_its_contract_is_named(name, phase, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        Case(options={"eval_strategy": "epoch"}).train(type("Broken", (LoopTrainer,), {name: phase}))
