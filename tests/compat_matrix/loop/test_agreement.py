"""What differs on one process must not leave the other waiting."""

import itertools

import pytest
from torch.utils.data import DataLoader

from looptrainer import LoopTrainer
from tests.harness.callbacks import at
from tests.harness.oracle import ACROSS, flat
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import SAVING, assert_resumes_exactly, given, scored, steps_saved
from tests.harness.tasks import TASKS, Stream, collate

# Three updates in each of two epochs.
CASE = SAVING.but(task="causal", rows=48, gradient_accumulation_steps=2, save_steps=100, logging_steps=1, **ACROSS)


def outcome(trainer):
    evaluations = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
    return trainer.state.global_step, evaluations, flat(trainer.model).tolist()


def agreed(work):
    first, second = on_two_ranks(work)
    assert first == second
    return first


REQUESTS = [  # event, step, flag; then the last step and the evaluations
    ("on_step_end", 2, "should_training_stop", 2, []),
    ("on_substep_end", 2, "should_training_stop", 2, []),
    ("on_step_begin", 2, "should_training_stop", 2, []),
    ("on_log", 2, "should_training_stop", 2, []),
    ("on_epoch_end", 3, "should_training_stop", 3, []),
    ("on_step_end", 1, "should_epoch_stop", 4, []),
    ("on_substep_end", 1, "should_epoch_stop", 4, []),
    ("on_step_end", 2, "should_evaluate", 6, [2]),
    ("on_log", 2, "should_evaluate", 6, [2]),
    ("on_step_end", 2, "should_save", 6, []),
]


@pytest.mark.parametrize("asker", [0, 1])
def test_a_callback_on_one_process(asker):
    def work(rank):
        results = []
        for event, step, flag, *_ in REQUESTS:
            callbacks = [at(event, step, **{flag: True})] * (rank == asker)
            results.append(outcome(given(CASE, callbacks=callbacks.copy).train(LoopTrainer)))
        return results

    assert [result[:2] for result in agreed(work)] == [request[3:] for request in REQUESTS]
    assert 2 in steps_saved()


@pytest.mark.parametrize("flag", ["should_training_stop", "should_save"])
def test_a_request_in_an_evaluation(flag):
    def work(rank):
        callbacks = [at("on_evaluate", 2, **{flag: True})] * rank
        return outcome(
            given(CASE.but(eval_strategy="steps", eval_steps=2), callbacks=callbacks.copy).train(LoopTrainer)
        )

    assert (agreed(work)[0], 2 in steps_saved()) == ((6, True) if flag == "should_save" else (2, False))


def test_scores_that_differ():
    def work(rank):
        trainer = scored(CASE, [[5, 1, 5, 5, 5, 5], [5, 5, 5, 1, 5, 5]][rank]).train(LoopTrainer)
        return trainer.state.best_model_checkpoint, outcome(trainer)

    assert agreed(work)[0] == "out/checkpoint-2"


class Unshared(LoopTrainer):
    """Each process has data of its own: three batches on the first, six on the second."""

    kind = list

    def get_train_dataloader(self):
        rows = TASKS["causal"].rows(12 * (1 + self.args.process_index), seed=self.args.process_index)
        return DataLoader(self.kind(rows), 4, collate_fn=collate)


def test_streams_of_unequal_length():
    base = type("Streaming", (Unshared,), {"kind": Stream})
    case = CASE.but(max_steps=5, save_steps=1, eval_strategy="epoch")
    assert agreed(lambda rank: outcome(assert_resumes_exactly(case, base)))[:2] == (5, [2, 4, 5])


@pytest.mark.parametrize(("options", "steps"), [({}, 4), ({"max_steps": 7}, 7)])
def test_datasets_of_unequal_length(options, steps):
    def work(rank):
        trainer = assert_resumes_exactly(CASE.but(save_steps=1, **options), Unshared)
        return trainer.state.max_steps, outcome(trainer)[0], outcome(trainer)

    assert agreed(work)[:2] == (steps, steps)


def test_windows_that_end_sooner_on_one_process():
    class Fewer(LoopTrainer):
        def windows(self, run):
            return itertools.islice(super().windows(run), 2 + self.args.process_index)

    assert agreed(lambda rank: outcome(CASE.but(task="plain").train(Fewer)))[0] == 4


def test_an_update_declined_on_one_process_is_an_error_on_both():
    class Declining(LoopTrainer):
        def optimizer_step(self, run, window):
            return False if self.args.process_index else super().optimizer_step(run, window)

    def work(rank):
        with pytest.raises(RuntimeError, match="declined update 1 on 1 of 2 processes"):
            CASE.train(Declining)

    on_two_ranks(work)


def test_a_dispatched_stream_that_runs_dry():
    case = given(CASE.but(task="plain", max_steps=9), train_dataset=lambda: Stream(iter(TASKS["plain"].rows(32))))
    assert agreed(lambda rank: outcome(case.train(LoopTrainer)))[0] == 2
    assert steps_saved() == [2]
