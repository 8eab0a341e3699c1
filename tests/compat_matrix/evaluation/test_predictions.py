"""Each row is predicted once, in order, and `compute_metrics` gets all of them."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.case import looping
from tests.harness.evaluation import BY_LENGTH, as_one_batch, on_all, wide_bert
from tests.harness.tasks import TASKS, Stream, collate

ROWS = TASKS["classifier"].rows(9)


def expected(rows=ROWS):
    return as_one_batch(wide_bert(), collate(rows))


def assert_in_order(ranks, rows=ROWS, data=None, collator=collate, **options):
    def act(trainer):
        return trainer.predict(data or rows), trainer.evaluate(data or rows)

    def metrics(result):
        return {"moment": float((result.predictions[:, 0] * np.arange(len(result.label_ids))).sum())}

    right = expected(rows)
    results = on_all(ranks, act, wide_bert, data_collator=collator, compute_metrics=metrics, **options)
    for output, figures in results:
        np.testing.assert_allclose(output.predictions, right.logits, atol=1e-4)
        assert output.label_ids.tolist() == [row["labels"] for row in rows]
        assert output.metrics["test_loss"] == pytest.approx(right.loss.item(), rel=1e-4)
        assert figures["eval_moment"] == pytest.approx(output.metrics["test_moment"])


@pytest.mark.parametrize("seed", range(16))
def test_random_rows_batch_sizes_options_and_processes(seed):
    rng = random.Random(seed)
    options = {"dataloader_drop_last": rng.random() < 0.5, "eval_accumulation_steps": rng.choice([None, 1, 2])}
    options |= BY_LENGTH if rng.random() < 0.5 else {}
    assert_in_order(1 + seed % 2, TASKS["classifier"].rows(rng.randint(1, 12), seed), size=rng.randint(1, 5), **options)


@stock.needs("4.38", "accelerator_config")
@pytest.mark.parametrize("config", [{"split_batches": True}, {"even_batches": False}, {"dispatch_batches": False}])
def test_accelerate_s_options(config):
    assert_in_order(2, size=4, accelerator_config=config, data=Stream(ROWS) if "dispatch_batches" in config else None)


def one_width(rows):
    batch = collate([*rows, {"input_ids": [1] * 12, "labels": 0}])
    return {key: value[:-1] for key, value in batch.items()}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("count", [3, 7, 9])
def test_a_stream_with_workers(ranks, count):
    assert_in_order(ranks, ROWS[:count], Stream(ROWS[:count]), one_width, dataloader_num_workers=2)


@stock.needs("4.57", "streams of datasets with several files")
def test_a_stream_of_datasets_with_a_file_for_each_process():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=2)
    assert_in_order(2, data=stream, accelerator_config={"dispatch_batches": False})


def test_a_getter_that_doesn_t_call_super():
    class Own(LoopTrainer):
        def get_test_dataloader(self, rows):
            loader = DataLoader(rows, 2, collate_fn=collate, drop_last=self.args.dataloader_drop_last)
            return self.accelerator.prepare(loader)

        get_eval_dataloader = get_test_dataloader

    assert_in_order(2, base=Own, dataloader_drop_last=True)


@pytest.mark.skipif("use_legacy_prediction_loop" not in stock.OPTIONS, reason="this release has one loop")
def test_the_legacy_loop_is_not_used():
    assert_in_order(1, use_legacy_prediction_loop=True)


@stock.needs("4.36", "persistent workers")
def test_persistent_workers_score_the_set_that_is_given():
    first, second = ROWS[:4], ROWS[4:]

    def act(trainer):
        found = [trainer.evaluate(each)["eval_loss"] for each in (second, None, second, None)]
        found += [value for key, value in trainer.evaluate({"a": first, "b": second}).items() if key.endswith("loss")]
        trainer.eval_dataset = second
        return [*found, trainer.evaluate()["eval_loss"]]

    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    (found,) = on_all(1, act, wide_bert, data_collator=collate, eval_dataset=first, **options)
    one, two = expected(first).loss.item(), expected(second).loss.item()
    assert found == pytest.approx([two, one, two, one, one, two, two], rel=1e-5)


class Detector(torch.nn.Linear):
    def __init__(self, lists=False):
        super().__init__(1, 1)
        self.lists = lists

    def forward(self, x, labels):
        found = [{"boxes": torch.ones(int(size), 4)} for size in x]
        return {"loss": super().forward(x).mean(), "logits": found if self.lists else x}


def pictures(count):
    return [
        {"labels": {"boxes": torch.full((size % 5, 4), size)}, "x": torch.tensor([float(size)])}
        for size in range(count)
    ]


def by_row(rows):
    return {"labels": [row["labels"] for row in rows], "x": torch.stack([row["x"] for row in rows])}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("lists", [False, True])
def test_labels_and_predictions_with_one_entry_per_row(ranks, lists):
    def shapes(result):
        predictions, labels = result[0], result[1]
        sizes = [len(each["boxes"]) for each in predictions] if lists else predictions[:, 0].tolist()
        return {"sizes": sizes, "labels": [(len(each["boxes"]), int(each["boxes"].sum())) for each in labels]}

    def preprocess(logits, labels):
        assert len(labels) == len(logits)
        return logits

    def act(trainer):
        return trainer.predict(pictures(9))

    options = {"data_collator": by_row, "compute_metrics": shapes, "preprocess_logits_for_metrics": preprocess}
    right = {"sizes": list(range(9)), "labels": [(size % 5, size % 5 * 4 * size) for size in range(9)]}
    for output in on_all(ranks, act, lambda: Detector(lists), size=4 - ranks, **options):
        assert shapes(output) == right
        assert {name: output.metrics[f"test_{name}"] for name in right} == right


@stock.needs("4.41", "eval_do_concat_batches and batch_eval_metrics")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("option", [{"eval_do_concat_batches": False}, {"batch_eval_metrics": True}])
def test_such_labels_batch_by_batch(ranks, option):
    seen = []

    def count(result, compute_result=True):
        batches = [result.label_ids] if "batch_eval_metrics" in option else result.label_ids
        seen.extend(len(row["boxes"]) for batch in batches for row in batch)
        return {"objects": seen} if compute_result else None

    options = {"data_collator": by_row, "compute_metrics": count, **option}
    for metrics in on_all(ranks, lambda trainer: trainer.evaluate(pictures(9)), Detector, size=4, **options):
        assert metrics["eval_objects"] == [size % 5 for size in range(9)]


@stock.needs("4.46", "include_for_metrics")
@pytest.mark.parametrize("ranks", [1, 2])
def test_inputs_and_losses_for_metrics_have_one_entry_per_row(ranks):
    def lengths(result):
        return {"lengths": [len(each) for each in result], "first": result.inputs[:, 0].tolist()}

    options = {"data_collator": collate, "compute_metrics": lengths, "include_for_metrics": ["inputs", "loss"]}
    for metrics in on_all(ranks, lambda trainer: trainer.evaluate(ROWS), wide_bert, **options):
        assert metrics["eval_lengths"] == [9] * 4
        assert metrics["eval_first"] == [row["input_ids"][0] for row in ROWS]


def test_an_evaluation_inside_compute_metrics():
    def act(trainer):
        def metrics(result):
            trainer.compute_metrics = None
            return {"inner": trainer.evaluate(ROWS[5:])["eval_loss"]}

        trainer.compute_metrics = metrics
        return trainer.evaluate(ROWS[:5])

    (found,) = on_all(1, act, wide_bert, data_collator=collate)
    right = [expected(rows).loss.item() for rows in (ROWS[:5], ROWS[5:])]
    assert [found["eval_loss"], found["eval_inner"]] == pytest.approx(right, rel=1e-5)


@pytest.mark.parametrize(("ranks", "size"), [(1, 2), (1, 3), (2, 2)])
def test_a_list_with_one_entry_for_each_task(ranks, size):
    def by_task(rows):
        x = torch.stack([row["x"] for row in rows])
        return {"x": x, "labels": [x[:, 0], -x[:, 0]]}

    for output in on_all(
        ranks, lambda trainer: trainer.predict(pictures(6)), Detector, size=size, data_collator=by_task
    ):
        assert [each.tolist() for each in output.label_ids] == [list(range(6)), list(range(0, -6, -1))]


@stock.needs("4.38", "an accelerate that takes any batch sampler")
def test_batches_of_different_sizes():
    class Own(LoopTrainer):
        def get_test_dataloader(self, rows):
            self.accelerator.even_batches = False
            batches = [[0, 1, 2], [3], [4, 5], [6], [7, 8]]
            return self.accelerator.prepare(DataLoader(rows, batch_sampler=batches, collate_fn=collate))

        get_eval_dataloader = get_test_dataloader

    assert_in_order(2, base=Own)


@stock.needs("4.38", "accelerator_config")
def test_the_first_batches_without_even_batches():
    options = {"accelerator_config": {"even_batches": False}, "data_collator": collate}
    found = on_all(2, lambda trainer: trainer.evaluate(ROWS), wide_bert, looping(max_eval_batches=2), **options)
    assert [each["eval_loss"] for each in found] == pytest.approx([expected(ROWS[:8]).loss.item()] * 2, rel=1e-5)


@stock.needs("4.38", "accelerator_config")
@pytest.mark.parametrize("stream", [False, True])
def test_a_short_batch_is_loaded_and_collated_as_the_others(stream):
    class AtOnce(list):
        __getitem__ = None

        def __getitems__(self, indices):
            return [ROWS[index] for index in indices]

    def with_patches(rows):
        return {**collate(rows), "patches": torch.ones(3 * len(rows))}

    def checking():
        def check(module, args, inputs):
            assert len(inputs.pop("patches")) == 3 * len(inputs["labels"])
            return args, inputs

        model = wide_bert()
        model.register_forward_pre_hook(check, with_kwargs=True)
        return model

    options = {"accelerator_config": {"dispatch_batches": False}, "data_collator": with_patches}
    for output in on_all(
        2, lambda trainer: trainer.predict(Stream(ROWS) if stream else AtOnce(ROWS)), checking, **options
    ):
        np.testing.assert_allclose(output.predictions, expected().logits, atol=1e-4)
