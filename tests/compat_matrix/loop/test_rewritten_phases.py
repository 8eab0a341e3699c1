"""Phases that are written from public names alone, without `super()`."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import TrainerCallback

from looptrainer import LoopTrainer, Window
from tests.harness import stock
from tests.harness.callbacks import at
from tests.harness.case import Case, looping
from tests.harness.differential import observe
from tests.harness.oracle import ACROSS, error, flat, plain_loop, sgd_case, windows_of
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import SAVING, assert_resumes_exactly, given, history, resumed, same_weights, steps_saved
from tests.harness.tasks import TASKS


class Rewritten(LoopTrainer):
    def init_state(self, run):
        pass

    def run_epoch(self, run):
        self.begin_epoch(run)
        for window in self.track_windows(run, self.windows(run)):
            self.run_step(run, window)
            self.log_evaluate_save(run)
        self.end_epoch(run)

    def windows(self, run):
        batches = itertools.islice(run.dataloader, run.position, None)
        while window := list(itertools.islice(batches, self.args.gradient_accumulation_steps)):
            yield Window(window)

    def run_step(self, run, window):
        step = self.begin_step(run, window)
        step.loss = self.compute_gradients(run, window)
        self.apply_gradients(run, step)
        self.end_step(run, step)

    def compute_gradients(self, run, window):
        return sum(self.training_step(run.model, batch) for batch in window.batches)

    def clip_gradients(self, run):
        return self.accelerator.clip_grad_norm_(run.model.parameters(), self.args.max_grad_norm or float("inf"))

    def optimizer_step(self, run, window):
        self.optimizer.step()

    def zero_gradients(self, run):
        run.model.zero_grad()

    def run_evaluation(self, run):
        return self.evaluate(ignore_keys=run.ignore_keys_for_eval)

    def finalize(self, run):
        return self.end_training(run)


class TwoLineEpoch(LoopTrainer):
    def run_epoch(self, run):
        for window in self.windows(run):
            self.run_step(run, window)


def only(*names):
    return type("Own", (LoopTrainer,), {name: vars(Rewritten)[name] for name in names})


PHASES = [name for name in vars(Rewritten) if not name.startswith("_")]
BY_STEPS = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "max_steps": 5}
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}


def rounded(value):
    """A window's loss that is one sum differs from its added terms in the last bit, and so can its log."""
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [rounded(item) for item in value]
    return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value


def assert_same_run(case, own):
    ours, default = observe(case, own).observed, observe(case, LoopTrainer).observed
    assert ours["weights"] == default["weights"]
    assert any("optimizer.pt" in name for name in default["files"])
    for aspect in ("log", "events", "files", "output", "generator"):
        assert rounded(default[aspect]) == _as_lists(ours[aspect]), aspect


def _as_lists(value):
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return [_as_lists(item) for item in value] if isinstance(value, (list, tuple)) else value


@pytest.mark.parametrize("options", [BY_STEPS, BY_EPOCH], ids=["steps", "epoch"])
@pytest.mark.parametrize("task", ["plain", "causal"])
def test_every_phase_rewritten_gives_the_same_run(task, options):
    assert_same_run(Case(task, options), Rewritten)


@pytest.mark.parametrize("name", PHASES)
def test_one_phase_rewritten_gives_the_same_run(name):
    assert_same_run(Case("plain", BY_STEPS), only(name))


@pytest.mark.parametrize("options", [BY_STEPS, BY_EPOCH], ids=["steps", "epoch"])
def test_a_run_epoch_of_two_lines_gives_the_same_run(options):
    assert_same_run(Case("plain", options), TwoLineEpoch)


def test_a_finalize_that_does_nothing_still_ends_the_run():
    assert_same_run(Case("plain", BY_EPOCH), type("Own", (LoopTrainer,), {"finalize": lambda self, run: None}))


@pytest.mark.parametrize("own", [Rewritten, TwoLineEpoch])
def test_it_resumes_exactly(own):
    assert_resumes_exactly(SAVING, own)


@pytest.mark.parametrize("own", [Rewritten, TwoLineEpoch])
@pytest.mark.parametrize("flag", ["should_epoch_stop", "should_training_stop"])
@pytest.mark.parametrize("event", ["on_step_end", "on_substep_end"])
def test_callbacks_can_stop_it(own, flag, event):
    case = given(Case(dropout=0.0), callbacks=lambda: [at(event, 1, **{flag: True})])
    ours, default = case.train(own), case.train(LoopTrainer)
    assert ours.state.global_step == default.state.global_step < 6
    assert same_weights(ours, default)


@pytest.mark.parametrize("task", ["plain", "causal"])
def test_it_gives_the_whole_window_s_gradient_on_two_processes(task):
    case = sgd_case(task, rows=28, per_device_train_batch_size=2, max_grad_norm=1e9, **ACROSS)
    first, second = on_two_ranks(lambda rank: flat(case.train(Rewritten).model))
    assert torch.equal(first, second)
    assert error(case, first, plain_loop(case, ranks=2)[0]) < 1e-5


def by_hand(self, run, window):
    self.compute_gradients(run, window)
    self.optimizer_step(run, window)
    self.zero_gradients(run)


def by_hand_and_counted(self, run, window):
    by_hand(self, run, window)
    self.state.global_step += 1


def begun_and_by_hand(self, run, window):
    self.begin_step(run, window)
    by_hand(self, run, window)


def never_ended(self, run, window):
    step = self.begin_step(run, window)
    step.loss = self.compute_gradients(run, window)
    self.apply_gradients(run, step)


def never_applied(self, run, window):
    step = self.begin_step(run, window)
    by_hand(self, run, window)
    self.end_step(run, step)


def only_begun(self, run, window):
    self.begin_step(run, window).loss = self.compute_gradients(run, window)


def loss_not_set(self, run, window):
    step = self.begin_step(run, window)
    self.compute_gradients(run, window)
    self.apply_gradients(run, step)


@pytest.mark.parametrize("base", [LoopTrainer, TwoLineEpoch])
@pytest.mark.parametrize(
    ("run_step", "message"),
    [
        (by_hand, r"Own\.run_step changed the weights without calling begin_step"),
        (by_hand_and_counted, "changed global_step without calling begin_step"),
        (begun_and_by_hand, "without calling apply_gradients and end_step"),
        (never_ended, "never called end_step"),
        (never_applied, "end_step without apply_gradients"),
        (loss_not_set, r"without setting step\.loss"),
        (only_begun, "computed gradients without calling apply_gradients"),
    ],
)
def test_a_call_that_is_left_out_is_named_at_the_first_step(base, run_step, message):
    windows = []

    def counted(self, run, window):
        windows.append(window)
        run_step(self, run, window)

    with pytest.raises((RuntimeError, TypeError), match=message):
        Case().train(type("Own", (base,), {"run_step": counted}))
    assert len(windows) == 1


@pytest.mark.parametrize(
    "windows",
    [lambda self, run: (Window([batch]) for batch in run.dataloader), lambda self, run: list(self.windows(run))],
    ids=["own", "drawn ahead"],
)
def test_windows_that_the_loop_can_t_follow_are_refused_before_the_first_step(windows):
    class Own(LoopTrainer):
        def run_epoch(self, run):
            for window in windows(self, run):
                self.run_step(run, window)

    trainer = Case().build(Own)
    with pytest.raises(RuntimeError, match="track_windows"):
        trainer.train()
    assert torch.equal(flat(trainer.model), flat(Case().model()))


def test_a_run_step_may_skip_windows_and_change_weights_before_super():
    class Own(LoopTrainer):
        def run_step(self, run, window):
            if run.position > 3:
                next(self.model.parameters()).data.mul_(0.5)
                super().run_step(run, window)

    assert Case().train(Own).state.global_step == 4


@pytest.mark.parametrize(("phase", "strategy"), [("run_step", "steps"), ("run_epoch", "epoch")])
def test_work_after_super_is_in_the_checkpoint(phase, strategy):
    def shrinking(self, *args):
        getattr(LoopTrainer, phase)(self, *args)
        for parameter in self.model.parameters():
            parameter.data.mul_(0.9)

    case = SAVING.but(save_strategy=strategy, num_train_epochs=3, save_steps=4)
    assert_resumes_exactly(case, type("Shrinks", (LoopTrainer,), {phase: shrinking}))


def test_data_that_is_replaced_after_super_resumes_exactly():
    class Switches(LoopTrainer):
        def switch(self, run):
            self.train_dataset = TASKS["plain"].rows(24, seed=5)
            run.dataloader = self.get_train_dataloader()

        def init_state(self, run):
            if self.state.global_step >= 2:
                self.switch(run)

        def run_step(self, run, window):
            super().run_step(run, window)
            if self.state.global_step == 2:
                self.switch(run)

    assert_resumes_exactly(SAVING, Switches)


def test_windows_that_are_drawn_ahead_are_not_lost_in_a_resume():
    class Ahead(LoopTrainer):
        def windows(self, run):
            return list(super().windows(run))

    whole = assert_resumes_exactly(SAVING.but(dropout=0.0), Ahead)
    assert history(whole) == history(SAVING.but(dropout=0.0).train(LoopTrainer))


def test_the_step_s_record():
    records = []

    class Own(LoopTrainer):
        def run_step(self, run, window):
            super().run_step(run, window)
            records.append(run.step)

        def optimizer_step(self, run, window):
            return False if self.state.global_step == 1 else super().optimizer_step(run, window)

    case = sgd_case("plain", max_steps=3, max_grad_norm=1e9, lr_scheduler_type="linear")
    entries = [entry for entry in case.train(Own).state.log_history if "loss" in entry]
    assert [step.updated for step in records] == [True, False, True]
    assert [step.learning_rate for step in records] == pytest.approx([0.1, 0.1 * 2 / 3, 0.1 * 2 / 3])
    assert [step.loss.item() for step in records] == pytest.approx([entry["loss"] for entry in entries], abs=1e-4)
    if stock.since("4.38"):
        assert [step.grad_norm.item() for step in records] == [entry["grad_norm"] for entry in entries]


def test_a_rate_that_is_set_on_the_step_holds_for_that_update():
    class Own(LoopTrainer):
        def compute_gradients(self, run, window):
            run.step.learning_rate = 0.1
            return super().compute_gradients(run, window)

    case = sgd_case("plain", learning_rate=123.0)
    trainer = case.train(Own)
    assert error(case, trainer.model, plain_loop(case)[0]) < 1e-5
    assert trainer.optimizer.param_groups[0]["lr"] == 123


@pytest.mark.parametrize("when", ["init_state", "on_train_begin"])
@pytest.mark.parametrize("base", [LoopTrainer, looping(unpad=True)], ids=["plain", "unpad"])
def test_a_hook_can_be_assigned_during_the_run(when, base):
    def term(inputs, outputs):
        return {"squares": outputs.logits.square().mean()}

    class Assigns(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            late.extra_losses = term

    case = sgd_case("causal")
    late = case.build(base)
    if when == "init_state":
        late.init_state = lambda run: setattr(late, "extra_losses", term)
    else:
        late.add_callback(Assigns())
    late.train()
    assert same_weights(late, case.train(type("Early", (base,), {"extra_losses": staticmethod(term)})))
    assert not same_weights(late, case.train(base))


@stock.needs("4.42", "_evaluate")
def test_run_evaluation_runs_whatever_evaluate_is_called_with():
    steps, other = [], TASKS["plain"].rows(3)

    class Own(LoopTrainer):
        def _evaluate(self, trial, ignore_keys_for_eval, *args, **kwargs):
            return self.evaluate(other, metric_key_prefix="other")

        def run_evaluation(self, run):
            steps.append(self.state.global_step)
            return super().run_evaluation(run)

    class AfterSaving(TrainerCallback):
        def on_save(self, *args, **kwargs):
            trainer.evaluate(metric_key_prefix="saved")

    trainer = given(Case("plain", BY_STEPS).but(max_steps=4), callbacks=lambda: [AfterSaving()]).build(Own)
    trainer.train()
    assert steps == steps_saved() == [2, 4]
    for key in ("other_loss", "saved_loss"):
        assert [entry["step"] for entry in trainer.state.log_history if key in entry] == [2, 4]


def subclass(**methods):
    return type("Own", (LoopTrainer,), methods)


def test_a_phase_that_calls_the_model_finds_it_in_training_mode():
    def compute_gradients(self, run, window):
        return sum(self.backward(run.model(**batch)["loss"]) for batch in window.batches)

    case = Case("plain", BY_STEPS, wrap=lambda model: model.eval())
    torch.testing.assert_close(
        flat(case.train(subclass(compute_gradients=compute_gradients)).model), flat(case.train(LoopTrainer).model)
    )


def test_a_list_of_own_windows_resumes_exactly():
    assert_resumes_exactly(SAVING, subclass(windows=lambda self, run: list(Rewritten.windows(self, run))))


def test_own_windows_that_are_looked_at_ahead_resume_in_the_right_place():
    def run_epoch(self, run):
        waiting = None
        for window in itertools.chain(self.track_windows(run, Rewritten.windows(self, run)), [None]):
            if waiting:
                self.run_step(run, waiting)
                self.log_evaluate_save(run)
            waiting = window

    assert_resumes_exactly(SAVING.but(dropout=0.0, num_train_epochs=1), subclass(run_epoch=run_epoch))


def test_a_resume_that_starts_its_epoch_again_is_refused():
    own = subclass(windows=lambda self, run: (Window([batch]) for batch in run.dataloader))
    SAVING.train(own)
    with pytest.raises(RuntimeError, match=r"islice\(run.dataloader, run.position"):
        resumed(SAVING, "out/checkpoint-4", own)


def test_windows_that_are_drawn_ahead_and_changed_are_counted_again():
    def windows(self, run):
        for window in list(LoopTrainer.windows(self, run)):
            del window.batches[1:2]
            yield window

    case = sgd_case("causal")
    expected, _ = plain_loop(case, [window[::2] for window in windows_of(case)])
    assert error(case, case.train(subclass(windows=windows)).model, expected) < 1e-5


def test_windows_may_be_drawn_in_a_thread():
    def windows(self, run):
        source = LoopTrainer.windows(self, run)
        with ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(next, source, None)
            while window := ahead.result():
                ahead = pool.submit(next, source, None)
                yield window

    case = sgd_case("plain")
    assert same_weights(case.train(subclass(windows=windows)), case.train(LoopTrainer))


def test_an_override_of_windows_needs_tracking_on_several_processes():
    def work(rank):
        with pytest.raises(RuntimeError, match="track_windows"):
            Case().train(type("Own", (TwoLineEpoch,), {"windows": lambda self, run: LoopTrainer.windows(self, run)}))
        return True

    assert on_two_ranks(work) == [True, True]


def test_a_scheduler_that_an_override_steps_is_not_stepped_again():
    def optimizer_step(self, run, window):
        assert run.step.learning_rate == self.optimizer.param_groups[0]["lr"]
        self.optimizer.step()
        self.lr_scheduler.step()

    assert same_weights(Case().train(subclass(optimizer_step=optimizer_step)), Case().train(LoopTrainer))


def replace_optimizer(self, run):
    self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)


def test_a_new_optimizer_under_a_constant_schedule_logs_its_own_rate():
    trainer = sgd_case("plain").train(subclass(init_state=replace_optimizer))
    assert {entry["learning_rate"] for entry in trainer.state.log_history[:-1]} == {0.05}


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"init_state": replace_optimizer}, "lr_scheduler still belongs to the old one"),
        ({"compute_gradients": lambda self, run, window: run.model(**window.batches[0])["loss"]}, "never backprop"),
        ({"run_step": lambda self, run, window: self.compute_gradients(run, window)}, "never made a step"),
        ({"windows": lambda self, run: map(Window, run.dataloader)}, "a list of at least one batch"),
        ({"init_state": lambda self, run: next(self.windows(run))}, r"next\(iter\(run.dataloader"),
        ({"init_state": lambda self, run: setattr(self, "begin_step", 100)}, "attribute begin_step.*Rename it"),
    ],
)
def test_a_mistake_that_would_go_unnoticed_is_named(methods, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        Case().train(subclass(**methods))


def test_a_callback_may_move_the_step_count():
    class Skips(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            state.global_step += state.global_step == 1

    case = given(Case(), callbacks=lambda: [Skips()])
    wrapped = subclass(run_step=lambda self, run, window: LoopTrainer.run_step(self, run, window))
    assert same_weights(case.train(wrapped), case.train(LoopTrainer))
