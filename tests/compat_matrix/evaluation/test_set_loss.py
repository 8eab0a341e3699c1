"""An evaluation's figures are those of the whole set as one batch."""

import importlib.util
import logging
import math
import random
import re

import pytest
import torch
import transformers

from looptrainer import LoopTrainer, declare_reduction
from tests.harness import losses, stock
from tests.harness.case import looping
from tests.harness.evaluation import as_one_batch, on_all, text_batch, wide_bert, wide_llama
from tests.harness.losses import TERMS, entropy, logits_of
from tests.harness.tasks import TASKS, Stream, collate

ROWS = losses.rows(11)


def whole(loss, rows=ROWS):
    with torch.no_grad():
        batch = losses.collate(rows)
        return float(loss(logits_of(wide_llama(), batch), batch))


def figures(ranks, rows=ROWS, **options):
    results = on_all(ranks, lambda trainer: trainer.evaluate(rows), **options)
    kept = [{key: value for key, value in each.items() if not re.search("time|second|epoch", key)} for each in results]
    assert kept[0] == pytest.approx(kept[-1], nan_ok=True)
    return kept[0]


def by_compute_loss(loss):
    class Own(LoopTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            value = loss(logits_of(model, inputs), inputs) / self.args.gradient_accumulation_steps
            return (value, {}) if return_outputs else value

    return Own


def by_hook(loss):
    def loss_and_metrics(self, model, inputs):
        return loss(logits_of(model, inputs), inputs), {}

    return type("Own", (LoopTrainer,), {"loss_and_metrics": loss_and_metrics})


def by_prediction_step(loss):
    class Own(LoopTrainer):
        @torch.no_grad()
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            return loss(logits_of(model, inputs), inputs), None, None

    return Own


def assert_as_one_batch(loss, way=by_compute_loss, ranks=1, rows=ROWS, **options):
    got = figures(ranks, rows, base=way(loss), data_collator=losses.collate, **options)
    assert got["eval_loss"] == pytest.approx(whole(loss, rows), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", TERMS)
def test_a_loss_of_your_own(name):
    assert_as_one_batch(TERMS[name])


@pytest.mark.parametrize("seed", range(30))
def test_random_losses_rows_batch_sizes_and_processes(seed):
    rng = random.Random(seed)
    terms = [(rng.choice([0.1, 0.25, 0.7]), name) for name in rng.sample(list(TERMS), rng.randint(1, 3))]

    def loss(logits, batch):
        return sum(weight * TERMS[name](logits, batch) for weight, name in terms)

    way, rows = rng.choice([by_compute_loss, by_hook, by_prediction_step]), losses.rows(rng.randint(1, 13), seed)
    assert_as_one_batch(loss, way, 1 + seed % 2, rows, size=rng.randint(1, 5))


@pytest.mark.parametrize(("ranks", "size"), [(1, 1), (1, 3), (2, 2), (2, 4), (2, 16)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_causal_lm_with_first_labels_and_rows_without_any(ranks, size, smoothing):
    rows = losses.rows(11)
    for row in rows[:3]:
        row["labels"] = [-100] * len(row["labels"])
    got = figures(ranks, rows, size=size, label_smoothing_factor=smoothing, base=looping(perplexity=True))
    expected = whole(lambda logits, batch: entropy(logits, batch, label_smoothing=smoothing), rows)
    assert got["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert got["eval_perplexity"] == pytest.approx(math.exp(whole(entropy, rows)), rel=1e-4)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("task", TASKS)
def test_each_kind_of_model(task, ranks):
    rows, model = TASKS[task].rows(7), wide_bert if task == "classifier" else TASKS[task].model
    got = figures(ranks, rows, model=model, data_collator=collate)
    assert got["eval_loss"] == pytest.approx(as_one_batch(model(), collate(rows))["loss"].item(), rel=1e-5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_seq2seq_trainer_with_generation(ranks):
    rows = [{key: row[key] for key in ("input_ids", "labels")} for row in TASKS["seq2seq"].rows(7)]
    got = figures(
        ranks,
        rows,
        model=TASKS["seq2seq"].model,
        base=type("Both", (transformers.Seq2SeqTrainer, LoopTrainer), {}),
        kind=transformers.Seq2SeqTrainingArguments,
        data_collator=collate,
        compute_metrics=lambda result: {"rows": len(result.predictions), "labels": len(result.label_ids)},
        predict_with_generate=True,
        generation_max_length=5,
    )
    expected = as_one_batch(TASKS["seq2seq"].model(), collate(rows)).loss.item()
    assert got == pytest.approx({"eval_loss": expected, "eval_rows": 7, "eval_labels": 7}, rel=1e-5)


@stock.needs("4.43", "a torch whose compiler works with current numpy and setuptools")
def test_a_compiled_model():
    got = figures(1, model=lambda: torch.compile(wide_llama(), backend="eager"), size=4)
    assert got["eval_loss"] == pytest.approx(whole(entropy), rel=1e-5)


def test_without_padding():
    assert figures(2, base=looping(unpad=True), size=3)["eval_loss"] == pytest.approx(whole(entropy), rel=1e-5)


@stock.needs("4.38", "accelerator_config")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream(workers):
    options = {"accelerator_config": {"dispatch_batches": False}, "dataloader_num_workers": workers}
    assert figures(2, Stream(ROWS), size=4, **options)["eval_loss"] == pytest.approx(whole(entropy), rel=1e-5)


@stock.needs("4.46", "compute_loss_func")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loss_that_divides_by_the_label_count(ranks):
    def function(outputs, labels, num_items_in_batch=None):
        count = (labels[:, 1:] != -100).sum() if num_items_in_batch is None else num_items_in_batch
        return entropy(outputs.logits, {"labels": labels}, reduction="sum") / count

    assert figures(ranks, compute_loss_func=function)["eval_loss"] == pytest.approx(whole(entropy), rel=1e-5)


@pytest.mark.skipif(not importlib.util.find_spec("scipy"), reason="matching boxes needs scipy")
@pytest.mark.parametrize(("ranks", "size"), [(1, 1), (2, 1), (2, 3)])
def test_object_detection_with_pictures_that_have_no_object(ranks, size):
    def model():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.YolosConfig(**sizes, image_size=[8, 8], patch_size=4, num_detection_tokens=4)
        return transformers.YolosForObjectDetection(config)

    def batch(rows):
        return {"pixel_values": torch.stack([row[0] for row in rows]), "labels": [row[1] for row in rows]}

    torch.manual_seed(1)
    objects = [{"class_labels": torch.randint(2, (n,)), "boxes": torch.rand(n, 4) / 2} for n in (0, 0, 2, 3, 0, 1, 2)]
    rows = [(torch.rand(3, 8, 8), each) for each in objects]
    got = figures(ranks, rows, model=model, data_collator=batch, size=size)
    assert got["eval_loss"] == pytest.approx(as_one_batch(model(), batch(rows)).loss.item(), rel=1e-4)


def opaque(logits, batch):
    return torch.tensor(entropy(logits, batch).item())


def test_a_loss_that_can_t_be_traced_goes_by_labels_and_says_so(caplog):
    with caplog.at_level(logging.WARNING):
        assert_as_one_batch(opaque)
    assert caplog.text.count("taken for a mean over labels") == 1


@pytest.mark.parametrize("by_option", [False, True])
def test_a_declaration_wins(by_option):
    def loss(logits, batch):
        value = torch.tensor(TERMS["rows"](logits, batch).item())
        return value if by_option else declare_reduction(value, "rows")

    assert_as_one_batch(loss, lambda loss: looping(by_hook(loss), loss_reduction="rows" if by_option else None))


def test_a_row_whose_loss_is_not_finite_shows():
    rows = [{**row, "w": math.nan if index == 3 else 1.0} for index, row in enumerate(ROWS)]
    got = figures(1, rows, base=by_hook(TERMS["rows, weighted"]), data_collator=losses.collate)
    assert math.isnan(got["eval_loss"])


def test_a_set_without_labels_has_no_loss_of_zero():
    rows = [{**row, "labels": [-100] * len(row["labels"])} for row in ROWS]
    assert math.isnan(figures(1, rows, base=by_hook(TERMS["labels, in place"]))["eval_loss"])


def test_a_loss_that_gathers_tensors_of_one_shape():
    def loss(logits, batch):
        own = losses.by_row(logits, batch)
        torch.distributed.all_gather([torch.empty_like(own), torch.empty_like(own)], own)
        return own.mean()

    got = figures(2, base=by_hook(loss), size=4)
    assert got["eval_loss"] == pytest.approx(whole(TERMS["rows"]), rel=1e-5)


def correct(logits, batch):
    return (logits[:, :-1].argmax(-1) % 2 == batch["labels"][:, 1:] % 2) & losses.scored(batch)


METRICS = {
    "accuracy": lambda logits, batch: correct(logits, batch).sum() / losses.scored(batch).sum(),
    "by_row": lambda logits, batch: losses.by_row(logits, batch).mean().item(),
    "by_len": lambda logits, batch: losses.by_row(logits, batch).sum() / len(logits),
    "in_python": lambda logits, batch: correct(logits, batch).sum().item() / losses.scored(batch).sum().item(),
}


class Recording(LoopTrainer):
    def extra_losses(self, inputs, outputs):
        for name, metric in METRICS.items():
            self.record_metric(name, metric(outputs.logits.detach(), inputs))
        self.record_metric("labels", losses.scored(inputs).sum(), reduce="sum")
        return {
            "tokens": 0.1 * TERMS["real tokens"](outputs.logits, inputs),
            "sum": TERMS["a sum"](outputs.logits, inputs),
        }


@pytest.mark.parametrize(("ranks", "size"), [(1, 3), (2, 2), (2, 4)])
def test_recorded_metrics_and_extra_terms(ranks, size):
    expected = {name: whole(metric) for name, metric in METRICS.items()}
    expected |= {"tokens": 0.1 * whole(TERMS["real tokens"]), "sum": whole(TERMS["a sum"])}
    expected |= {"loss": whole(entropy) + expected["tokens"] + expected["sum"]}
    expected |= {"labels": losses.scored(text_batch(ROWS)).sum().item()}
    got = figures(ranks, base=Recording, size=size)
    assert got == pytest.approx({f"eval_{name}": value for name, value in expected.items()}, rel=1e-5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_metrics_and_the_loss_in_a_training_entry(ranks):
    def first_entry(trainer):
        trainer.train()
        return trainer.state.log_history[0]

    rows = ROWS[:8]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4 // ranks, "logging_steps": 1}
    entry = on_all(ranks, first_entry, base=Recording, train_dataset=rows, **options)[0]
    expected = {name: whole(metric, rows) for name, metric in METRICS.items()}
    expected["loss"] = whole(entropy, rows) + 0.1 * whole(TERMS["real tokens"], rows) + whole(TERMS["a sum"], rows)
    assert {name: entry[name] for name in expected} == pytest.approx(expected, rel=1e-4)
