"""The recipes in examples/, each against a plain torch version written from the method's definition."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch
from curriculum import Curriculum
from distillation import Distillation
from domain_weights import DomainWeights
from ema import Ema
from gradcache import GradCache, TwoTowers
from mezo import Mezo
from profiler_trace import Profiled
from sam import Sam
from two_optimizers import TwoOptimizers

from looptrainer import LoopTrainer
from tests.harness.oracle import (
    ACROSS,
    chunks,
    descend,
    error,
    flat,
    gradients_of,
    plain_loop,
    sgd_case,
    window_loss,
    windows_of,
)
from tests.harness.ranks import on_ranks
from tests.harness.tasks import TASKS, collate


class Small:
    """The recipes' settings, for a test's few rows."""

    chunk_size, first_rows, rows_added = 1, 12, 8
    teacher = TASKS["causal"].model(dropout=0.0, seed=5).eval()
    teacher.lm_head.weight.data *= 30  # so that it has opinions


def small(recipe):
    return type(recipe.__name__, (Small, recipe), {})


def sam(case, ranks):
    model = case.model()
    for window in windows_of(case, ranks):
        first = gradients_of(window_loss(case, model, window, ranks=ranks), list(model.parameters()))
        norm = math.sqrt(sum(gradient.square().sum().item() for gradient in first))
        uphill = copy.deepcopy(model)
        descend(uphill.parameters(), first, -0.05 / norm)
        second = gradients_of(window_loss(case, uphill, window, ranks=ranks), list(uphill.parameters()))
        descend(model.parameters(), second)
    return model


def mezo(case, ranks):
    model = case.model()
    for step, window in enumerate(windows_of(case, ranks)):
        generator = torch.Generator().manual_seed(42 + step)
        noise = [torch.randn(parameter.shape, generator=generator) for parameter in model.parameters()]
        losses = []
        for sign in (1, -1):
            moved = copy.deepcopy(model)
            descend(moved.parameters(), noise, -sign * 1e-3)
            losses.append(window_loss(case, moved, window, ranks=ranks).item())
        descend(model.parameters(), noise, case.option("learning_rate") * (losses[0] - losses[1]) / 2e-3)
    return model


def gradcache(case, ranks):
    def whole_batch(model, batch):
        queries, passages = model(batch["input_ids"]).unbind(1)
        return -(queries @ passages.T).log_softmax(1).diagonal().mean()

    def by_micro_batch(model, batch):
        """In-batch negatives are those of one micro-batch."""
        parts = batch["input_ids"].split(case.option("per_device_train_batch_size"))
        return sum(whole_batch(model, {"input_ids": ids}) * len(ids) for ids in parts) / len(batch["input_ids"])

    return plain_loop(case, loss=by_micro_batch, ranks=ranks)[0]


def token_losses(model, batch):
    """Log-probabilities, targets and the mask of the labelled positions."""
    targets = batch["labels"][:, 1:]
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
    return logits, -logits.log_softmax(-1).gather(2, targets.clamp(min=0)[..., None])[..., 0], targets != -100


def distillation(case, ranks):
    def both(model, batch):
        logits, hard, mask = token_losses(model, batch)
        teacher = (token_losses(Small.teacher, batch)[0].detach() / 2).softmax(-1)
        soft = 4 * (teacher * (teacher.log() - (logits / 2).log_softmax(-1))).sum(-1)
        return ((hard + soft) / 2)[mask].mean()

    return plain_loop(case, loss=both, ranks=ranks)[0]


def two_optimizers(case, ranks):
    model, windows = case.model(), windows_of(case, ranks)
    adam = torch.optim.AdamW([p for p in model.parameters() if p.ndim == 1], lr=case.option("learning_rate"))
    sgd = torch.optim.SGD([p for p in model.parameters() if p.ndim == 2], lr=0.1, momentum=0.9)
    for step, window in enumerate(windows):
        adam.param_groups[0]["lr"] = case.option("learning_rate") * (1 - step / len(windows))
        sgd.param_groups[0]["lr"] = 0.1 * (1 + math.cos(math.pi * step / len(windows))) / 2
        model.zero_grad()
        window_loss(case, model, window, ranks=ranks).backward()
        adam.step()
        sgd.step()
    return model


def curriculum(case, ranks):
    model, rows, steps = case.model(), case.data(), case.option("max_steps")
    for size in range(12, 1000, 8):
        easiest = sorted(rows, key=lambda row: model(**collate([row])).loss.item())[:size]
        batches = chunks(easiest, case.option("per_device_train_batch_size"))
        for window in chunks(batches, case.option("gradient_accumulation_steps") * ranks)[:steps]:
            loss = window_loss(case, model, window, ranks=ranks)
            descend(model.parameters(), gradients_of(loss, list(model.parameters())))
            steps -= 1
    return model


def domain_weights(case, ranks):
    model, weights = case.model(), torch.ones(2)

    def reweighted(model, batch):
        _, losses, mask = token_losses(model, batch)
        return (losses * weights[domains(batch)][:, None])[mask].mean()

    for window in windows_of(case, ranks):
        everything = collate([row for batch in window for row in batch])
        _, losses, mask = token_losses(model, everything)
        means = [losses[mask & (domains(everything) == domain)[:, None]].mean().nan_to_num() for domain in (0, 1)]
        loss = window_loss(case, model, window, reweighted, ranks)
        descend(model.parameters(), gradients_of(loss, list(model.parameters())))
        weights = weights * (0.05 * torch.stack(means).detach()).exp()
        weights = 2 * weights / weights.sum()
    return model


def domains(batch):
    return batch["input_ids"][:, 0] % 2


def with_domains(model):
    return {"data_collator": lambda rows: {**collate(rows), "domain": domains(collate(rows))}}


def towers(dropout):
    return {
        "task": "classifier",
        "wrap": lambda _: TwoTowers(dropout),
        "extras": lambda _: {"data_collator": lambda rows: {"input_ids": collate(rows)["input_ids"]}},
    }


RECIPES = {
    Sam: (sam, {}),
    Mezo: (mezo, {"learning_rate": 1e-3}),
    GradCache: (gradcache, towers(0.0)),
    Distillation: (distillation, {}),
    TwoOptimizers: (two_optimizers, {"lr_scheduler_type": "linear", "learning_rate": 1e-3}),
    Curriculum: (curriculum, {"max_steps": 9}),
    DomainWeights: (domain_weights, {"extras": with_domains}),
}


def recipe_case(ranks, accumulation, **changes):
    """Seven batches on each process, so accumulating four leaves a short window."""
    sizes = {"rows": 28, "per_device_train_batch_size": 2} if ranks == 2 else {"rows": 26}
    return sgd_case("causal", **sizes, **ACROSS, gradient_accumulation_steps=accumulation).but(**changes)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("recipe", RECIPES)
def test_matches_plain_torch(recipe, accumulation, ranks, caplog, record_property):
    oracle, changes = RECIPES[recipe]
    case = recipe_case(ranks, accumulation, **changes)
    first, *others = on_ranks(ranks, lambda rank: flat(case.train(small(recipe)).model))
    assert all(torch.equal(first, other) for other in others)
    distance = error(case, first, oracle(case, ranks))
    record_property("error", distance)
    # A float32 loss near 3.5 is known to 2e-7, and MeZO divides the difference of two by 2e-3.
    assert distance < (1e-3 if recipe is Mezo else 1e-5)
    assert "does not seem to divide" not in caplog.text


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("recipe", [TwoOptimizers, Ema, Curriculum, DomainWeights, Mezo])
def test_resumes_exactly(recipe, ranks):
    changes = RECIPES[recipe][1] if recipe in RECIPES else {"eval_strategy": "steps", "eval_steps": 1}
    case = recipe_case(ranks, 2, **changes, dropout=0.2, save_strategy="steps", save_steps=1)

    def outcome(trainer):
        evaluations = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        return flat(trainer.model).tolist(), evaluations

    def work(rank):
        whole = outcome(case.train(small(recipe)))
        for step in (3, 4, 5):  # around the end of an epoch
            if ranks > 1:
                torch.distributed.barrier()
            resumed = case.but(seed=9, output_dir="again", drive=lambda t, step=step: t.train(f"out/checkpoint-{step}"))
            assert outcome(resumed.train(small(recipe))) == whole, f"from step {step}"
        return whole

    assert on_ranks(ranks, work)[0][0] != flat(case.model()).tolist()


def test_ema_evaluates_the_average_and_trains_the_raw_weights():
    case = recipe_case(1, 4, eval_strategy="epoch", per_device_eval_batch_size=8)
    trainer, windows = case.train(Ema), windows_of(case)
    average = flat(case.model())
    for count in range(1, len(windows) + 1):
        raw = plain_loop(case, windows[:count])[0]
        average = 0.9 * average + 0.1 * flat(raw)
    assert error(case, trainer.model, raw) < 1e-5
    torch.nn.utils.vector_to_parameters(average, raw.parameters())
    assert error(case, trainer.average, raw) < 1e-4  # it has moved far less than the weights
    last = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry][-1]
    assert last == pytest.approx(raw(**collate(trainer.eval_dataset)).loss.item(), abs=1e-5)


def test_gradcache_keeps_dropout_between_its_passes_and_evaluates():
    class Whole(LoopTrainer):
        def loss_and_metrics(self, model, inputs):
            pairs = torch.cat([model(row[None]) for row in inputs["input_ids"]])
            return -(pairs[:, 0] @ pairs[:, 1].T).log_softmax(1).diagonal().mean(), {}

    case = recipe_case(1, 4, **towers(0.3), eval_strategy="epoch")
    cached, whole = case.train(small(GradCache)), case.train(Whole)
    assert error(case, cached.model, whole.model) < 1e-5
    for key in ("loss", "eval_loss"):
        ours, theirs = ([entry[key] for entry in run.state.log_history if key in entry] for run in (cached, whole))
        assert ours
        assert ours == pytest.approx(theirs, abs=2e-4)


def test_distillation_logs_both_losses():
    history = recipe_case(1, 4, eval_strategy="epoch", logging_steps=2).train(small(Distillation)).state.log_history
    for entry, prefix in zip(history, ["", "eval_"], strict=False):
        mixed = (entry[f"{prefix}hard_loss"] + entry[f"{prefix}soft_loss"]) / 2
        assert entry[f"{prefix}loss"] == pytest.approx(mixed, abs=1e-4)


def test_the_profiler_writes_a_trace_and_changes_nothing():
    case = recipe_case(1, 4)
    assert error(case, case.train(Profiled).model, plain_loop(case)[0]) < 1e-5
    trace = json.loads(Path("out/trace-0.json").read_text())
    events = trace["traceEvents"] if isinstance(trace, dict) else trace  # by how torch was built
    assert [event.get("name") for event in events].count("compute_gradients") == 1
