"""SIGTERM and Ctrl-C finish the step, save, and then do what they would have done."""

import multiprocessing
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

from looptrainer import LoopTrainer
from tests.harness import ranks, stock
from tests.harness.callbacks import calling
from tests.harness.case import looping
from tests.harness.ranks import forked
from tests.harness.runs import SAVING, Augmented, given, history, resumed, same_weights, scored, steps_saved
from tests.harness.tasks import TASKS

CASE = given(SAVING, train_dataset=lambda: Augmented(TASKS["plain"].rows(48))).but(
    gradient_accumulation_steps=2, save_steps=3, logging_steps=4
)


@pytest.fixture(autouse=True)
def _default_handlers():
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL), signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGTERM, before[0])
    signal.signal(signal.SIGINT, before[1])


def signalled(case, *numbers, event="on_substep_end", step=4, send=signal.raise_signal):
    """By default, in the middle of step 5."""
    return given(case, callbacks=lambda: [calling(event, step, lambda: [send(number) for number in numbers])])


def interrupted(case, base=LoopTrainer):
    def drive(trainer):
        with pytest.raises(KeyboardInterrupt):
            trainer.train()

    return case.but(drive=drive).train(base)


def assert_goes_on_exactly(case, base=LoopTrainer):
    again, whole = resumed(case, base=base), case.but(output_dir="whole").train(base)
    assert same_weights(again, whole)
    assert history(again) == history(whole)


@pytest.mark.parametrize("base", [LoopTrainer, looping(background_save=True)])
def test_sigterm(base):
    assert forked(signalled(CASE, signal.SIGTERM, signal.SIGTERM).train, base) == -signal.SIGTERM
    assert steps_saved() == [3, 5]
    assert_goes_on_exactly(CASE)


def test_ctrl_c_leaves_the_trainer_usable():
    def drive(trainer):
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        assert (steps_saved(), trainer.is_in_train) == ([3, 5], False)
        assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers
        trainer.train(resume_from_checkpoint=True)

    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    trainer = signalled(CASE, signal.SIGINT).but(drive=drive).train(LoopTrainer)
    assert same_weights(trainer, CASE.but(output_dir="whole").train(LoopTrainer))


@stock.needs("4.35", "NEFTune")
def test_ctrl_c_takes_the_hooks_off():
    case = SAVING.but(task="causal", neftune_noise_alpha=5.0)
    trainer = interrupted(signalled(case, signal.SIGINT, event="on_step_begin"))
    assert not any(module._forward_hooks for module in trainer.model.modules())


def test_a_second_ctrl_c_stops_at_once():
    assert interrupted(signalled(CASE, signal.SIGINT, signal.SIGINT)).state.global_step == 4
    assert steps_saved() == [3]


def test_nothing_is_saved_if_saving_is_off():
    assert interrupted(signalled(CASE.but(save_strategy="no"), signal.SIGINT)).state.global_step == 5
    assert not steps_saved()


@pytest.mark.parametrize("step", [3, 5, 11], ids=["inside an epoch", "at its end", "at the run's end"])
def test_the_save_comes_before_a_due_evaluation_which_the_resumed_run_makes(step):
    case = scored(CASE, [9, 9, 9, 1, 9, 2, 9, 9, 9, 9, 9, 0]).but(eval_steps=2, save_steps=2, save_total_limit=2)
    trainer = interrupted(signalled(case, signal.SIGINT, step=step))
    assert [entry["step"] for entry in trainer.state.log_history if "eval_score" in entry][-1] == step - 1
    assert_goes_on_exactly(case)


@pytest.mark.parametrize(("event", "step"), [("on_evaluate", 4), ("on_save", 3), ("on_epoch_end", 6)])
def test_a_signal_between_steps_costs_no_further_step(event, step):
    case = CASE.but(eval_strategy="steps", eval_steps=2)
    assert interrupted(signalled(case, signal.SIGINT, event=event, step=step)).state.global_step == step
    assert steps_saved()[-1] == step
    assert_goes_on_exactly(case)


def test_the_user_s_handler_runs_after_the_save_and_decides():
    seen = []
    handler = lambda number, frame: seen.append((number, steps_saved()))  # noqa: E731
    signal.signal(signal.SIGTERM, handler)
    case = CASE.but(eval_strategy="steps", eval_steps=5)
    trainer, whole = signalled(case, signal.SIGTERM).train(LoopTrainer), case.but(output_dir="whole").train(LoopTrainer)
    assert seen == [(signal.SIGTERM, [3, 5])]
    assert history(trainer) == history(whole)
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_handler_set_during_training_stays():
    set_own = calling("on_step_end", 2, lambda: signal.signal(signal.SIGTERM, print))
    given(CASE, callbacks=lambda: [set_own]).train(LoopTrainer)
    assert signal.getsignal(signal.SIGTERM) is print


def test_an_ignored_signal_stays_ignored():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signalled(CASE, signal.SIGINT).train(LoopTrainer)
    assert steps_saved() == [3, 6, 9, 12]


def test_training_off_the_main_thread():
    trainers = []
    thread = threading.Thread(target=lambda: trainers.append(CASE.train(LoopTrainer)))
    thread.start()
    thread.join()
    assert trainers[0].state.global_step == 12


def test_a_forked_child_can_still_be_terminated():
    def start_and_terminate():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        time.sleep(0.2)
        child.terminate()
        child.join(20)
        assert child.exitcode == -signal.SIGTERM

    given(CASE, callbacks=lambda: [calling("on_step_end", 2, start_and_terminate)]).train(LoopTrainer)


@pytest.mark.parametrize("event", ["on_substep_end", "on_epoch_begin", "on_prediction_step"])
def test_a_signal_to_the_workers_too(event):
    def to_all(number):
        for worker in multiprocessing.active_children():
            subprocess.run(["sh", "-c", f"kill -{int(number)} {worker.pid}"])  # from outside, as a cluster does
        time.sleep(0.3)  # long enough for torch to raise, had they died
        signal.raise_signal(number)

    case = CASE.but(dataloader_num_workers=1, eval_strategy="steps", eval_steps=4, per_device_eval_batch_size=1)
    step = 6 if event == "on_epoch_begin" else 4
    assert forked(signalled(case, signal.SIGTERM, send=to_all, event=event, step=step).train, LoopTrainer) == -15
    assert steps_saved()[-1] == step + (event != "on_prediction_step")
    assert_goes_on_exactly(case)


@stock.needs("5.0", "enable_jit_checkpoint")
def test_stock_s_own_option_saves_and_returns():
    trainer = signalled(CASE.but(enable_jit_checkpoint=True, save_strategy="no"), signal.SIGTERM).train(LoopTrainer)
    assert (trainer.state.global_step, steps_saved()) == (5, [5])
    assert_goes_on_exactly(CASE)


def test_a_signal_to_one_process_stops_both():
    case = CASE.but(num_train_epochs=4)

    def work(rank):
        ranks.join(rank, Path.cwd())
        (signalled(case, signal.SIGTERM) if rank else case).train(LoopTrainer)

    assert ranks.exit_codes(ranks.started(work), 90) == [-signal.SIGTERM] * 2
    assert steps_saved() == [3, 5]
    ranks.on_two_ranks(lambda rank: assert_goes_on_exactly(case))
