"""A resumed run ends with the weights and the log of the uninterrupted one."""

import itertools
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Sampler, WeightedRandomSampler
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, trainer_callback

from looptrainer import LoopTrainer
from looptrainer._data.sampler_attributes import SamplerAttributes
from tests.harness import stock
from tests.harness.callbacks import at
from tests.harness.case import looping
from tests.harness.differential import compare
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import (
    SAVING,
    Augmented,
    ShuffledStream,
    Steps,
    assert_resumes_exactly,
    crashed,
    given,
    noisy_collate,
    resumed,
    same_weights,
    scored,
    steps_saved,
)
from tests.harness.stock import needs
from tests.harness.tasks import TASKS, Stream, collate

ROWS = TASKS["plain"].rows(26)
# Seven batches, in windows of 2, 2, 2 and 1; log entries span the checkpoints.
CASE = SAVING.but(rows=26, gradient_accumulation_steps=2, save_steps=1, logging_steps=3)
STREAMING = CASE.but(max_steps=10)
AUGMENTED = given(CASE, train_dataset=lambda: Augmented(ROWS), data_collator=lambda: noisy_collate)


@pytest.fixture(autouse=True)
def _no_mismatch_warning(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "won't match" in record.message]


class OwnGenerator:
    """Makes its generator on first use, as transformers' masking collator does."""

    def __init__(self):
        self.generator = None

    def __call__(self, rows):
        self.generator = self.generator or np.random.default_rng(3)
        batch = collate(rows)
        return {**batch, "labels": batch["labels"] + self.generator.random()}


@pytest.mark.parametrize(
    "case", [CASE, AUGMENTED, given(CASE, data_collator=OwnGenerator)], ids=["plain", "all", "own"]
)
def test_random_loading(case):
    assert_resumes_exactly(case.but(eval_strategy="steps", eval_steps=2))


def test_the_evaluation_at_the_start_of_a_resumed_run_leaves_no_trace():
    case, base = given(CASE, data_collator=OwnGenerator), looping(eval_on_start=True)
    uninterrupted = case.but(output_dir="whole").train(base)
    assert same_weights(resumed(case, "whole/checkpoint-2", base), uninterrupted)


@pytest.mark.parametrize("persistent", [False, pytest.param(True, marks=needs("4.36", "persistent workers"))])
@pytest.mark.parametrize("case", [CASE, AUGMENTED], ids=["plain", "random"])
def test_workers(case, persistent):
    options = {"dataloader_persistent_workers": True} if persistent else {}
    assert_resumes_exactly(case.but(dataloader_num_workers=2, num_train_epochs=3, **options), steps=[3, 4, 7])


def test_watching_the_workers_changes_nothing():
    compare(AUGMENTED.but(dataloader_num_workers=2, gradient_accumulation_steps=1, save_strategy="no"))


class Counting(Sampler):
    """Has no set_epoch, and keeps the order that it shuffles."""

    def __init__(self):
        self.order, self.calls = list(range(26)), 0

    def __len__(self):
        return 26

    def __iter__(self):
        self.calls += 1
        random.Random(self.calls).shuffle(self.order)
        yield from self.order


class Lazy(Counting):
    """Draws each index when it is needed, from the generator that dropout uses."""

    def __iter__(self):
        yield from ShuffledStream(range(26))


SAMPLERS = {
    "counting": Counting,
    "lazy": Lazy,
    "weighted": lambda: WeightedRandomSampler(range(1, 27), 26),
    "own generator": lambda: torch.utils.data.RandomSampler(ROWS, generator=torch.Generator().manual_seed(4)),
}


@pytest.mark.parametrize("prepared", [True, False])
@pytest.mark.parametrize("name", SAMPLERS)
def test_any_sampler(name, prepared):
    class Sampling(LoopTrainer):
        def get_train_dataloader(self):
            loader = DataLoader(Augmented(ROWS), 4, sampler=SAMPLERS[name](), collate_fn=collate)
            return self.accelerator.prepare(loader) if prepared else loader

    assert_resumes_exactly(CASE.but(num_train_epochs=3), Sampling, steps=[1, 3, 4, 6, 7, 9])


def test_a_list_as_the_batch_sampler_and_a_collator_that_gives_none():
    class Tolerant(LoopTrainer):
        def get_train_dataloader(self):
            batches = [[start, start + 1] for start in range(0, 12, 2)]
            collate_or_none = lambda rows: None if rows[0] in (ROWS[0], ROWS[6]) else collate(rows)  # noqa: E731
            return self.accelerator.prepare(DataLoader(ROWS, batch_sampler=batches, collate_fn=collate_or_none))

        def get_batch_samples(self, batches, size, *device):
            return list(itertools.islice(batches, size)), None

        def windows(self, run):
            return (window for window in super().windows(run) if window.batches != [None])

    assert assert_resumes_exactly(CASE.but(gradient_accumulation_steps=1), Tolerant).state.global_step == 8


def test_a_stream_s_data_is_not_taken_for_its_state():
    stream = Stream(ROWS)
    stream.tokens, stream.order = np.memmap("tokens", np.int32, "w+", shape=8), np.arange(8)
    assert list(SamplerAttributes({"dataset": stream}).values()) == ["dataset:order"]


def counted(row):
    """Count a read in a file, so that the workers' reads are seen too."""
    with open("reads", "a") as file:
        file.write(".")
    return row


class Reading(Stream):
    def __iter__(self):
        return map(counted, self.rows)


class Stateful(Stream):
    """Each pass has another order. A loaded position holds for the next pass only."""

    def __init__(self, rows):
        self.rows, self.passes, self.position, self.loaded = rows, 0, 0, False

    def state_dict(self):
        return {"passes": self.passes, "position": self.position}

    def load_state_dict(self, state):
        self.passes, self.position, self.loaded = state["passes"], state["position"], True

    def __iter__(self):
        self.position, self.loaded = self.position * self.loaded, False
        for row in random.Random(self.passes).sample(self.rows, len(self.rows))[self.position :]:
            self.position += 1
            yield counted(row)
        self.passes += 1


@pytest.mark.parametrize("collator", [collate, noisy_collate])
@pytest.mark.parametrize("stream", [Stream, ShuffledStream, Stateful])
def test_streams_on_any_pass(stream, collator):
    assert_resumes_exactly(given(STREAMING, train_dataset=lambda: stream(ROWS), data_collator=lambda: collator))


@pytest.mark.parametrize("data", [Augmented, ShuffledStream, Stateful])
def test_fixed_epoch_length(data):
    assert_resumes_exactly(
        given(CASE.but(num_train_epochs=3), train_dataset=lambda: data(ROWS)), looping(epoch_length=3)
    )


LONG = TASKS["plain"].rows(160)


def rereads(case, base=LoopTrainer):
    """Rows that a resume from step 30 of 40 loads beyond those it trains on. A second resume is exact too."""
    case = case.but(gradient_accumulation_steps=1, max_steps=40, save_steps=5)
    with mock.patch(
        "looptrainer._data.resumable_loader._COPY_INTERVAL_FACTOR", 0
    ):  # Otherwise a busy machine would copy a stream's state less often.
        uninterrupted = case.but(output_dir="whole").train(base)
    Path("reads").unlink()
    assert same_weights(resumed(case, "whole/checkpoint-30", base), uninterrupted)
    reads = len(Path("reads").read_text()) - 40
    assert same_weights(resumed(case.but(output_dir="third"), "out/checkpoint-35", base), uninterrupted)
    return reads


def test_rows_with_an_index_are_not_read_again():
    class Rows(list):
        def __getitem__(self, index):
            return counted(super().__getitem__(index))

    assert rereads(given(CASE, train_dataset=lambda: Rows(LONG))) == 4  # The last batch is read again, to check it.


def test_rows_are_not_read_again_by_workers_that_draw_nothing():
    class Rows(list):
        def __getitem__(self, index):
            return counted(super().__getitem__(index))

    assert rereads(given(CASE, train_dataset=lambda: Rows(LONG)).but(dataloader_num_workers=2)) == 8


class Sharded(Stateful):
    """Worker n reads the nth of `shards`."""

    def __init__(self, shards):
        super().__init__([])
        self.shards = shards

    def __iter__(self):
        self.rows = self.shards[torch.utils.data.get_worker_info().id]
        return super().__iter__()


@pytest.mark.parametrize("cut", [80, 24, 0], ids=["even", "one ends early", "one is empty"])
def test_a_stream_with_state_is_not_read_again_by_workers(cut):
    case = given(CASE, train_dataset=lambda: Sharded([LONG[:cut], LONG[cut:]])).but(dataloader_num_workers=2)
    assert rereads(case) <= 16


@needs("4.38", "a choice of who reads a stream")
@pytest.mark.parametrize("dispatch", [True, False])
def test_workers_of_two_processes_and_a_last_batch_that_is_filled_up(dispatch):
    case = given(SAVING, train_dataset=lambda: Sharded([LONG[:80], LONG[80:159]]))
    case = case.but(dataloader_num_workers=2, max_steps=22, accelerator_config={"dispatch_batches": dispatch})

    def work(rank):
        uninterrupted = case.but(output_dir="whole").train(LoopTrainer)
        torch.distributed.barrier()
        before = len(Path("reads").read_text())
        assert same_weights(resumed(case, "whole/checkpoint-18"), uninterrupted)
        return (len(Path("reads").read_text()) - before) / before

    assert max(on_two_ranks(work)) < 0.7


def test_a_stream_with_state_is_not_read_again():
    assert rereads(given(CASE, train_dataset=lambda: Stateful(LONG))) == 4


def test_a_replay_shows_a_progress_bar(capsys):
    assert rereads(given(CASE, train_dataset=lambda: Reading(LONG)).but(disable_tqdm=False)) == 120
    assert "Reading the data up to the checkpoint" in capsys.readouterr().err


def state_is_right(make):
    """Whether the stream's state is complete. It omits a shuffle buffer, and on some releases rows after `map`."""
    first, second = make(), make()
    rows = iter(first)
    list(itertools.islice(rows, 50))
    second.load_state_dict(first.state_dict())
    return list(second) == list(rows)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_stream_of_datasets(shuffled):
    datasets = pytest.importorskip("datasets", minversion="3.0")

    def stream():
        rows = datasets.Dataset.from_list(LONG).to_iterable_dataset(num_shards=4).map(counted)
        return rows.shuffle(seed=1, buffer_size=16) if shuffled else rows

    assert rereads(given(CASE, train_dataset=stream)) <= (8 if state_is_right(stream) else 200)
    assert_resumes_exactly(given(CASE, train_dataset=stream).but(max_steps=44, save_steps=10), steps=[10, 20, 30])


def test_a_stream_of_datasets_read_by_workers():
    datasets = pytest.importorskip("datasets", minversion="3.0")

    def stream():
        return datasets.Dataset.from_list(LONG).to_iterable_dataset(4).map(counted)

    reads = rereads(given(CASE, train_dataset=stream).but(dataloader_num_workers=2))
    assert reads <= (16 if state_is_right(stream) else 200)


def test_persistent_workers_hear_of_each_epoch_of_a_stream_of_datasets():
    datasets = pytest.importorskip("datasets", minversion="3.0")

    def stream():
        return datasets.Dataset.from_list(LONG[:24]).to_iterable_dataset(6).shuffle(seed=1, buffer_size=4)

    case = given(CASE, train_dataset=stream).but(dataloader_num_workers=1, dataloader_persistent_workers=True)
    assert_resumes_exactly(case.but(max_steps=12), steps=[4, 6])


def test_torchdata_s_dataloader():
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    class Loading(LoopTrainer):
        def get_train_dataloader(self):
            return stateful.StatefulDataLoader(Sharded([LONG[:80], LONG[80:]]), 4, num_workers=2, collate_fn=collate)

    assert rereads(CASE, Loading) == 4


def test_other_data_gets_a_warning(caplog):
    crashed(CASE, 2)
    resumed(given(CASE, train_dataset=lambda: TASKS["plain"].rows(26, seed=5)))
    assert "won't match an uninterrupted one" in caplog.text
    caplog.clear()


def test_an_epoch_cut_short():
    assert_resumes_exactly(given(AUGMENTED, callbacks=lambda: [at("on_step_end", 2, should_epoch_stop=True)]))


def test_a_pending_epoch_end_is_fired_after_the_resume():
    options = {"eval_strategy": "epoch", "logging_strategy": "epoch", "metric_for_best_model": "loss"}

    class Plateau(LoopTrainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=0, threshold=0.9)

    uninterrupted = assert_resumes_exactly(AUGMENTED.but(num_train_epochs=3, **options), Plateau)
    assert uninterrupted.optimizer.param_groups[0]["lr"] < 0.01


def test_recorded_metrics_span_a_checkpoint():
    class Recording(LoopTrainer):
        def optimizer_step(self, run, window):
            self.record_metric("first_label", window.batches[0]["labels"][0])
            super().optimizer_step(run, window)

    assert "first_label" in assert_resumes_exactly(CASE, Recording).state.log_history[0]


@pytest.mark.parametrize("data", [Augmented, ShuffledStream, Stateful])
@pytest.mark.parametrize("rows", [27, 51])  # The last batch is filled up with a row from the first.
def test_two_processes(data, rows):
    case = given(STREAMING, train_dataset=lambda: data(LONG[:rows]))
    on_two_ranks(lambda rank: assert_resumes_exactly(case, steps=[1, 2, 3, 5, 9]).state.global_step)


@needs("4.46", "two processes on the CPU with no device named")
def test_two_processes_with_accelerate_s_own_name_for_the_cpu():
    def work(rank):
        del os.environ["ACCELERATE_TORCH_DEVICE"]
        assert_resumes_exactly(CASE, steps=[1])

    on_two_ranks(work)


def test_the_same_trainer_can_resume():
    uninterrupted = AUGMENTED.but(output_dir="whole").train(LoopTrainer)

    def twice(trainer):
        stop = at("on_step_end", 5, should_training_stop=True)
        trainer.add_callback(stop)
        trainer.train()
        trainer.train("out/checkpoint-3")

    trainer = AUGMENTED.but(drive=twice).train(LoopTrainer)
    assert same_weights(trainer, uninterrupted)


# Runs that have ended


def stepping(case):
    steps = Steps()
    return given(case, callbacks=lambda: [steps]), steps.weights


@pytest.mark.parametrize("writer", [LoopTrainer, Trainer])
def test_a_finished_run_trains_no_further(writer, caplog):
    uninterrupted = SAVING.but(max_steps=4).train(writer)
    case, trained = stepping(SAVING.but(max_steps=4))
    assert same_weights(resumed(case), uninterrupted)
    assert not trained
    assert "trains no further" in caplog.text


def patient(patience, **options):
    return given(scored(SAVING, range(1, 13)), callbacks=lambda: [EarlyStoppingCallback(patience)]).but(**options)


@pytest.mark.parametrize("trainer_restores", [False, pytest.param(True, marks=needs("4.41", "stateful callbacks"))])
def test_patience_spans_a_resume(trainer_restores):
    options = {"restore_callback_states_from_checkpoint": True} if trainer_restores else {}
    assert assert_resumes_exactly(patient(3, **options)).state.global_step == 4


@pytest.mark.parametrize("options", [{}, {"save_total_limit": 1}, {"save_steps": 3}], ids=str)
def test_an_early_stopped_run_trains_no_further(options):
    uninterrupted = patient(3, **options).train(LoopTrainer)
    for _ in range(2):
        case, trained = stepping(patient(3, **options))
        assert same_weights(resumed(case), uninterrupted)
        assert not trained


@pytest.mark.parametrize("limit", [None, 1])
def test_more_patience_goes_on(limit):
    patient(3, save_total_limit=limit).train(LoopTrainer)
    assert resumed(patient(5)).state.global_step == 6


def test_a_run_stopped_for_another_reason_goes_on():
    uninterrupted = AUGMENTED.but(output_dir="whole").train(LoopTrainer)
    given(AUGMENTED, callbacks=lambda: [at("on_step_end", 3, should_training_stop=True)]).train(LoopTrainer)
    assert same_weights(resumed(AUGMENTED), uninterrupted)


def test_a_window_abandoned_at_a_stop_is_trained_on_after_the_resume():
    case = CASE.but(dropout=0.0, save_strategy="epoch")
    uninterrupted = case.but(output_dir="whole").train(LoopTrainer)
    given(case, callbacks=lambda: [at("on_substep_end", 2, should_training_stop=True)]).train(LoopTrainer)
    assert steps_saved() == [2]
    assert same_weights(resumed(case), uninterrupted)


@needs("4.41", "stateful callbacks")
def test_each_stateful_callback_gets_its_own_state_and_a_new_one_may_join():
    class Tallying(TrainerCallback, trainer_callback.ExportableState):
        def __init__(self, by):
            self.by, self.total = by, 0

        def on_step_end(self, args, state, control, **kwargs):
            self.total += self.by

        def state(self):
            return {"args": {"by": self.by}, "attributes": {"total": self.total}}

    crashed(given(SAVING, callbacks=lambda: [Tallying(1), Tallying(10)]), 4)
    callbacks = [Tallying(1), Tallying(100), type("Newcomer", (Tallying,), {})(1)]
    resumed(given(SAVING, callbacks=lambda: callbacks))
    assert [callback.total for callback in callbacks] == [12, 840, 8]


# Checkpoints of earlier releases

FORMATS = Path(__file__).parents[2] / "formats"


@pytest.mark.skipif(not stock.since("5.0"), reason="Trainer can't read the state that a later release of it wrote")
@pytest.mark.parametrize("name", sorted(path.name for path in FORMATS.glob("checkpoints-*")))
def test_stored_checkpoints_still_resume(name):
    """Each was saved after step 4 of this run, which is inside an epoch and on the second pass over the data."""
    case, base = SAVING.but(rows=12, save_steps=4, optim="sgd", num_train_epochs=2), looping(epoch_length=5)
    uninterrupted = case.but(output_dir="whole").train(base)
    shutil.copytree(FORMATS / name, "out")
    case, trained = stepping(case)
    again = resumed(case, True, base)
    assert list(trained) == [5, 6, 7, 8, 9, 10]
    for mine, theirs in zip(again.model.parameters(), uninterrupted.model.parameters(), strict=True):
        torch.testing.assert_close(mine, theirs)  # They were written with another build of torch.
