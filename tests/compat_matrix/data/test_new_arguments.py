"""The arguments of the resumed run win."""

import itertools
import math

import pytest
from transformers import Trainer

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.case import looping
from tests.harness.ranks import on_ranks
from tests.harness.runs import SAVING, crashed, given, noting_rows, numbered, resumed, same_weights, steps_saved
from tests.harness.tasks import Stream


def rates(trainer):
    return [group["lr"] for group in trainer.optimizer.param_groups]


class Rates(LoopTrainer):
    def optimizer_step(self, run, window):
        vars(self).setdefault("used", []).append(rates(self)[0])
        super().optimizer_step(run, window)


@pytest.mark.parametrize("writer", [LoopTrainer, Trainer])
def test_intervals(writer):
    crashed(SAVING, 2, writer)
    trainer = resumed(SAVING.but(save_steps=5, logging_steps=0.5, eval_strategy="steps", eval_steps=4))
    assert steps_saved()[:3] == [2, 5, 10]
    assert [entry["step"] for entry in trainer.state.log_history if "loss" in entry] == [2, 6, 12]
    assert [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry] == [4, 8, 12]


def test_optimizer_settings():
    crashed(SAVING, 4)
    trainer = resumed(SAVING.but(learning_rate=0.5, weight_decay=0.25, adam_beta2=0.5), base=Rates)
    assert trainer.used == pytest.approx([0.5 * (1 - step / 12) for step in range(4, 12)])
    settings = [(group["weight_decay"], group["betas"][1]) for group in trainer.optimizer.param_groups]
    assert settings == [(0.25, 0.5), (0.0, 0.5)]


def test_a_longer_run_follows_its_own_schedule_from_the_first_step():
    SAVING.but(max_steps=4).train(LoopTrainer)
    assert resumed(SAVING.but(max_steps=8), base=Rates).used == pytest.approx([0.005, 0.00375, 0.0025, 0.00125])


def watched(seen, rows=50, stream=False):
    data = numbered(rows)
    return given(SAVING, train_dataset=lambda: Stream(data) if stream else data).but(wrap=noting_rows(seen))


@pytest.mark.parametrize("writer", [LoopTrainer, pytest.param(Trainer, marks=stock.needs("4.38", "a seeded order"))])
@pytest.mark.parametrize(("old", "new", "accumulation"), [(2, 4, 1), (4, 3, 2), (1, 16, 1), (5, 2, 3)])
def test_another_batch_size_goes_on_from_the_right_row(writer, old, new, accumulation):
    seen = []
    crashed(watched(seen).but(per_device_train_batch_size=old), 2, writer)
    trainer = resumed(
        watched(seen).but(per_device_train_batch_size=new, gradient_accumulation_steps=accumulation), base=Rates
    )
    rows = list(itertools.chain(*seen))
    assert sorted(rows[:50]) == sorted(rows[50:]) == list(range(50))
    assert max(map(len, seen[2:])) == new
    total = 2 + sum(math.ceil(math.ceil(left / new) / accumulation) for left in (50 - 2 * old, 50))
    assert (trainer.state.global_step, trainer.state.epoch) == (total, 2)
    if writer is LoopTrainer:
        assert trainer.used == pytest.approx([0.01 * (1 - step / total) for step in range(2, total)])


def test_the_run_with_another_batch_size_resumes_exactly_in_its_turn():
    seen = []
    crashed(watched(seen).but(per_device_train_batch_size=3), 2)
    uninterrupted = resumed(watched(seen).but(output_dir="whole"), "out/checkpoint-2")
    for step in (4, 10, 16):
        assert same_weights(resumed(watched(seen).but(output_dir="again"), f"whole/checkpoint-{step}"), uninterrupted)
    seen.clear()
    resumed(watched(seen).but(output_dir="again", per_device_train_batch_size=7), "whole/checkpoint-4")
    assert sum(map(len, seen)) == 100 - 2 * 3 - 2 * 4


def test_an_order_that_depends_on_the_batch_size():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    class Grouped(LoopTrainer):
        def _get_train_sampler(self, *args, **kwargs):
            return LengthGroupedSampler(self.args.train_batch_size, lengths=[index * 7 % 50 for index in range(50)])

    seen = []
    crashed(watched(seen).but(per_device_train_batch_size=2, num_train_epochs=1), 4, Grouped)
    resumed(watched(seen).but(per_device_train_batch_size=5, num_train_epochs=1), base=Grouped)
    assert sorted(itertools.chain(*seen)) == list(range(50))


@pytest.mark.parametrize("base", [LoopTrainer, looping(epoch_length=3)])
def test_a_stream_goes_on_from_the_right_row(base):
    seen = []
    crashed(watched(seen, stream=True).but(max_steps=12, per_device_train_batch_size=3), 4, base)
    trainer = resumed(watched(seen, stream=True).but(max_steps=12, per_device_train_batch_size=7), base=base)
    assert list(itertools.chain(*seen)) == [*range(50), *range(14)]
    assert trainer.state.global_step == 12


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_another_number_of_processes_goes_on_from_the_right_row(before, after, stream):
    def part(drive):
        def work(rank):
            seen = []
            steps = {"max_steps": 2 + (48 - 8 * before) // (4 * after)} if stream else {"num_train_epochs": 1}
            drive(watched(seen, rows=48, stream=stream).but(**steps))
            return list(itertools.chain(*seen))

        return work

    first = on_ranks(before, part(lambda case: crashed(case, 2)))
    assert sorted(itertools.chain(*first, *on_ranks(after, part(resumed)))) == list(range(48))


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_more_steps_go_on_in_the_stream(strategy):
    seen = []
    watched(seen, stream=True).but(max_steps=4, save_strategy=strategy).train(LoopTrainer)
    resumed(watched(seen, stream=True).but(max_steps=8))
    assert list(itertools.chain(*seen)) == list(range(32))


@pytest.mark.parametrize("length", [2, 5])
def test_another_epoch_length(length):
    seen = []
    case = watched(seen, stream=True).but(max_steps=12, eval_strategy="epoch")
    crashed(case, 4, looping(epoch_length=3))
    log = resumed(case, base=looping(epoch_length=length)).state.log_history
    assert list(itertools.chain(*seen)) == list(range(48))
    assert [entry["step"] for entry in log if "eval_loss" in entry] == {2: [3, 6, 8, 10, 12], 5: [3, 5, 10, 12]}[length]
