"""`trainer.check()`: it passes right trainers, names each planted mistake, and leaves no trace."""

import copy
import random
import sys
from pathlib import Path

import numpy
import pytest
import torch
import toy
import transformers
from curriculum import Curriculum
from distillation import Distillation
from domain_weights import DomainWeights
from ema import Ema
from gradcache import GradCache, TwoTowers
from gradcache import collate as collate_ids
from mezo import Mezo
from profiler_trace import Profiled
from sam import Sam
from torch.nn.functional import cross_entropy
from two_optimizers import TwoOptimizers
from two_stages import TwoStages

from looptrainer import LoopTrainer, declare_reduction
from tests.harness import stock
from tests.harness.case import Case, isolated, looping
from tests.harness.oracle import flat
from tests.harness.peers import TrlCase
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import Augmented, given, history, noisy_collate, same_weights
from tests.harness.tasks import TASKS, collate, with_lora, word_tokenizer

CAUSAL = Case("causal")


def checked(case, base=LoopTrainer):
    with isolated():
        return case.build(base).check()


def only_problem(report):
    assert not report.ok
    (problem,) = report.problems
    return problem


def with_rows(change, tokenizer=None, collator=collate):
    """The causal case with changed rows. Token 1 ends a row, and 0 pads it."""

    def extras(model):
        vars(model.config).update(eos_token_id=1)
        model.generation_config.eos_token_id = 1
        rows = [change(index, [max(token, 2) for token in row["input_ids"]]) for index, row in enumerate(CAUSAL.data())]
        name = "processing_class" if stock.since("4.46") else "tokenizer"
        return {"train_dataset": rows, "data_collator": collator, name: tokenizer or word_tokenizer()}

    return CAUSAL.but(extras=extras)


def ended(index, ids):
    return {"input_ids": [*ids, 1], "labels": [-100, -100, *ids[2:], 1]}


# Right trainers


@pytest.mark.parametrize("task", TASKS)
def test_a_plain_trainer_passes(task):
    report = checked(Case(task, wrap=with_lora) if task == "causal" else Case(task))
    assert report.problems == []
    assert set(report.not_checked) <= {"unpad", "Labels"}


class Taught(Distillation):
    teacher = toy.language_model().eval()


@pytest.mark.parametrize(
    "recipe", [Sam, Mezo, GradCache, Taught, TwoStages, TwoOptimizers, Ema, Curriculum, DomainWeights, Profiled]
)
def test_no_recipe_gets_a_false_alarm(recipe):
    parts = (TwoTowers, collate_ids) if recipe is GradCache else ()
    if recipe is DomainWeights:
        parts = toy.language_model, sys.modules["domain_weights"].collate
    with isolated():
        report = toy.trainer(recipe, *parts, use_cpu=True).check()
    assert report.problems == []
    assert not report.not_checked.keys() & {"Resuming", "What learns"}
    assert ("compares a batch's rows" in report.not_checked.get("Accumulation", "")) == (recipe is GradCache)
    assert ("Accumulation" in report.not_checked) == (recipe is GradCache)
    assert not list(Path().rglob("trace-*"))


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
@stock.needs("4.57", "Earlier releases of TRL don't end a text with the end token")
def test_trl_gets_no_false_alarm(kind):
    report = checked(TrlCase(kind=kind))
    assert report.problems == []
    assert set(report.not_checked) <= {"unpad"}


def test_the_table_shows_an_example_and_what_unpad_saves():
    case = with_rows(lambda index, ids: ended(index, [*range(2, 14), *ids[: index % 5]]))
    report = checked(case.but(max_steps=1))
    assert report.ok
    assert report.example.startswith("w2 w3[[w4 w5")
    assert report.example.endswith("<end>]]")
    lines = [line.split()[0] for line in str(report).splitlines() if line[:1].strip()]
    assert lines == ["Accumulation", "Resuming", "What", "Labels", "unpad", "Example:"]
    if stock.since("4.53"):
        saved = int(" ".join(str(report).split()).split("would skip ")[1].split("%")[0])
        assert 70 < saved < 90  # Twelve rows of 13 to 17 tokens have their first 12 in common.


def test_a_batch_size_of_one_is_checked_with_two_rows():
    assert checked(CAUSAL.but(per_device_train_batch_size=1)).not_checked == {}
    assert "Accumulation" in only_problem(checked(CAUSAL.but(per_device_train_batch_size=1), AddsUp))


# Accumulation


class AddsUp(LoopTrainer):
    def divisor(self, window):
        return 1

    def compute_gradients(self, run, window):
        loss = sum(run.model(**batch).loss for batch in window.batches) / self.divisor(window)
        loss.backward()
        return loss


class EqualWeights(AddsUp):
    def divisor(self, window):
        return len(window.batches)


class DividesTwice(LoopTrainer):
    def compute_gradients(self, run, window):
        return sum(self.backward(run.model(**batch).loss, batch) for batch in window.batches)

    def backward(self, loss, batch=None, **options):
        return super().backward(declare_reduction(loss / self.args.gradient_accumulation_steps, "labels"), batch)


class WrongDeclaration(LoopTrainer):
    def loss_and_metrics(self, model, inputs):
        return declare_reduction(model(**inputs).loss, "rows"), {}


class ClipsEachBatch(LoopTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        return loss


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (AddsUp, ["added up", "In compute_gradients", "self.backward(loss)"]),
        (EqualWeights, ["don't count by their rows or labels"]),
        (DividesTwice, ["0.50 times", "twice"]),
        (WrongDeclaration, ["loss_and_metrics", "declare_reduction"]),
        (ClipsEachBatch, ["In training_step", "clip_gradients"]),
    ],
)
def test_a_wrong_accumulation_is_named(kind, words):
    problem = only_problem(checked(CAUSAL, kind))
    assert problem.startswith("Accumulation")
    assert [each for each in words if each not in problem] == []


def test_noise_and_batch_norm_are_no_mistakes():
    class Noisy(LoopTrainer):
        def loss_and_metrics(self, model, inputs):
            return model(inputs["x"] + torch.randn_like(inputs["x"]), inputs["labels"])["loss"], {}

    def normalised(model):
        model.layers.insert(1, torch.nn.BatchNorm1d(16))
        return model

    assert "random numbers" in checked(Case(), Noisy).not_checked["Accumulation"]
    case = Case(wrap=normalised, rows=24).but(per_device_train_batch_size=8)
    assert "batch normalisation" in checked(case).not_checked["Accumulation"]


# Resuming


class Annealed(LoopTrainer):
    weight = 1.0

    def optimizer_step(self, run, window):
        self.weight *= 0.5
        self.last_norm = run.step.grad_norm  # Each step sets this anew, so it is no state.
        super().optimizer_step(run, window)

    def extra_losses(self, inputs, outputs):
        return {"size": self.weight * outputs["logits"].square().mean()}


class ForgottenAverage(Ema):
    def register_state(self, name, obj):
        pass


class ForgottenOptimizer(TwoOptimizers):
    def register_state(self, name, obj):
        if name != "second":
            super().register_state(name, obj)


class AnchoredAtTheStart(LoopTrainer):
    def init_state(self, run):
        self.anchor = flat(self.model)

    def extra_losses(self, inputs, outputs):
        return {"pull": 100 * (torch.cat([p.flatten() for p in self.model.parameters()]) - self.anchor).square().sum()}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Annealed, "weight"),
        (ForgottenAverage, "average"),
        (ForgottenOptimizer, "second"),
        (AnchoredAtTheStart, "anchor"),
    ],
)
def test_forgotten_state_is_named(kind, name):
    (problem,) = [each for each in checked(Case(), kind).problems if each.startswith("Resuming")]
    assert problem.startswith(f"Resuming: self.{name} ")
    assert "register_state" in problem


def test_a_callback_s_state_only_counts_if_it_changes_the_update():
    class Counting(transformers.TrainerCallback):
        def __init__(self, acts):
            self.acts, self.steps = acts, 0

        def on_step_begin(self, args, state, control, model, **kwargs):
            self.steps += 1
            model.layers[0].weight.data *= 1 - 0.01 * self.steps * self.acts

    assert checked(given(Case(), callbacks=lambda: [Counting(False)])).ok
    assert "Counting.steps" in only_problem(checked(given(Case(), callbacks=lambda: [Counting(True)])))


def test_state_that_only_a_first_step_builds_is_named():
    class Late(LoopTrainer):
        def run_step(self, run, window):
            if self.state.global_step == 0:
                self.scale = 1.0
            assert self.scale
            super().run_step(run, window)

    problem = only_problem(checked(Case(), Late))
    assert "AttributeError in run_step (test_check.py" in problem
    assert "init_state" in problem


# What learns


class Detached(LoopTrainer):
    def loss_and_metrics(self, model, inputs):
        return (model.layers[3](model.layers[:3](inputs["x"]).detach())[:, 0] - inputs["labels"]).square().mean(), {}


class OwnTemperature(LoopTrainer):
    def init_state(self, run):
        self.temperature = torch.nn.Parameter(torch.ones(()))

    def extra_losses(self, inputs, outputs):
        return {"scaled": (outputs["logits"] / self.temperature).square().mean()}


class HalfAnOptimizer(LoopTrainer):
    def prepare(self, run):
        self.optimizer = torch.optim.SGD(self.model.layers[3].parameters(), lr=0.1)
        super().prepare(run)


class ShrinksEverything(LoopTrainer):
    def prepare(self, run):
        self.model.layers[0].bias.requires_grad_(False)
        super().prepare(run)

    def optimizer_step(self, run, window):
        super().optimizer_step(run, window)
        for parameter in self.model.parameters():
            parameter.data *= 0.99


class NeverSteps(LoopTrainer):
    def optimizer_step(self, run, window):
        pass


class Fails(LoopTrainer):
    def extra_losses(self, inputs, outputs):
        return {"z": inputs["missing"]}


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Detached, "No gradient reached layers.0.weight, layers.0.bias,"),
        (OwnTemperature, "No optimizer has self.temperature,"),
        (HalfAnOptimizer, "No optimizer has layers.0.weight, layers.0.bias,"),
        (ShrinksEverything, "layers.0.bias is frozen, but changed"),
        (NeverSteps, "No weight changed"),
        (Fails, "KeyError in extra_losses (test_check.py"),
    ],
)
def test_what_does_not_learn_is_named(kind, words):
    assert words in only_problem(checked(Case(), kind))


# The labels


def hiding_the_pad_token(rows):
    batch = collate(rows)
    ids = batch["input_ids"].masked_fill(batch["input_ids"] == 0, 1)
    return {**batch, "input_ids": ids, "labels": ids.masked_fill(ids == 1, -100)}


def padding_with_the_end():
    tokenizer = word_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


LABELS = {
    "2 of 26 rows (": with_rows(
        lambda i, ids: ended(i, ids) | ({"labels": [-100] * (len(ids) + 1)} if i in (3, 7) else {})
    ),
    "labels on padding": with_rows(ended, collator=lambda rows: collate(rows) | {"labels": collate(rows)["input_ids"]}),
    "Append eos_token": with_rows(lambda i, ids: {"input_ids": ids, "labels": ids}),
    "its label is -100": with_rows(lambda i, ids: {"input_ids": [*ids, 1], "labels": [*ids, -100]}),
    "pad token is the end token": with_rows(ended, padding_with_the_end(), hiding_the_pad_token),
    "shifted twice": with_rows(lambda i, ids: {"input_ids": ids, "labels": [*ids[1:], 1]}),
}


@pytest.mark.parametrize("words", LABELS)
def test_a_mistake_in_the_labels_is_named(words):
    problem = only_problem(checked(LABELS[words]))
    assert problem.startswith("Labels")
    assert words in problem
    assert "2 of" not in words or "(3, 7)" in problem or "(7, 3)" in problem


def test_a_shift_is_judged_by_what_the_loss_does():
    class ShiftsToo(LoopTrainer):
        def loss_and_metrics(self, model, inputs):
            return model(input_ids=inputs["input_ids"][:, :-1], labels=inputs["labels"][:, 1:].contiguous()).loss, {}

    class ExpectsShifted(LoopTrainer):
        def loss_and_metrics(self, model, inputs):
            labels = inputs.pop("labels")
            return cross_entropy(model(**inputs).logits.transpose(1, 2), labels), {}

    assert "shifted twice" in only_problem(checked(with_rows(ended), ShiftsToo))
    assert checked(LABELS["shifted twice"], ExpectsShifted).ok


# unpad


def test_a_gradient_that_unpad_changes_is_named(monkeypatch):
    from looptrainer._unpad import regrouping

    piece = regrouping.Regrouper.piece

    def without_last_labels(self, *args):
        found = piece(self, *args)
        found["labels"][:, -2:] = found["input_ids"][:, :1]
        return found

    monkeypatch.setattr(regrouping.Regrouper, "piece", without_last_labels)
    monkeypatch.setattr("looptrainer._unpad.grouping._PASS_COST", {"cpu": 64, "other": 64})
    problems = checked(CAUSAL, looping(unpad=True)).problems
    assert any(each.startswith("unpad") and "unpad=False" in each for each in problems)
    assert "Leave it off" in checked(CAUSAL).not_checked["unpad"]


# No trace


class Tracker(transformers.integrations.TensorBoardCallback):
    def __init__(self):
        pass

    def on_train_begin(self, *args, **kwargs):
        Path("tracked").touch()

    on_log = on_train_end = on_train_begin


class Restless(ForgottenAverage, Annealed, ShrinksEverything):
    history = []  # noqa: RUF012

    def run_step(self, run, window):
        self.history.append(self.generator.random())
        self.weight += self.history[-1] / len(self.history)
        super().run_step(run, window)


def restless(base):
    return type("Restless", (Restless,), {"history": [], "generator": random.Random(0)})


def own_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9))}


def with_buffers(model):
    model.layers.insert(1, torch.nn.BatchNorm1d(16))
    return model


TRACES = {
    "overrides with state": Case(subclass=restless),
    "a given optimizer, and buffers": Case(extras=own_optimizer, wrap=with_buffers),
    "random data": given(Case(), train_dataset=lambda: Augmented(Case().data()), data_collator=lambda: noisy_collate),
    "a stream": Case(stream=True).but(max_steps=4),
    "LoRA, bf16 and unpad": CAUSAL.but(wrap=with_lora, bf16=True, subclass=lambda base: looping(base, unpad=True)),
    "TRL": TrlCase(),
}


@pytest.mark.parametrize("name", TRACES)
def test_training_afterwards_is_the_same(name):
    def drive(trainer):
        weights, attributes, arguments = flat(trainer.model), dict(vars(trainer)), copy.copy(vars(trainer.args))
        files = sorted(Path().rglob("*"))
        assert "What learns" not in trainer.check().not_checked
        assert torch.equal(flat(trainer.model), weights)
        assert [key for key, value in vars(trainer).items() if attributes.get(key, value) is not value] == []
        assert vars(trainer).keys() - attributes.keys() <= {"_loop_state"}
        assert vars(trainer.args) == arguments
        assert sorted(Path().rglob("*")) == files
        trainer.train()

    case = given(TRACES[name], callbacks=lambda: [Tracker()]).but(
        save_strategy="steps", save_steps=1, save_total_limit=1
    )
    after, alone = case.but(drive=drive).train(LoopTrainer), case.but(output_dir="alone").train(LoopTrainer)
    assert same_weights(after, alone)
    assert history(after) == history(alone)


def test_a_backup_that_does_not_fit_in_memory_goes_to_files(monkeypatch):
    monkeypatch.setattr("looptrainer._diagnosis.backup._SPARE_MEMORY", 2**60)
    with isolated():
        (trainer := Case().build(LoopTrainer)).check()
    assert torch.equal(flat(trainer.model), flat(Case().model()))


def test_a_stream_that_can_be_read_once_is_left_alone():
    def extras(model):
        from tests.harness.tasks import Stream

        return {"train_dataset": Stream(iter(Case().data()))}

    with isolated():
        trainer = Case(extras=extras).but(max_steps=2).build(LoopTrainer)
        assert "train_dataset.rows is an iterator" in trainer.check().not_checked["Accumulation"]
    assert len(list(trainer.train_dataset)) == 26


def test_several_processes_check_the_labels_only():
    def work(rank):
        reports = []
        case = LABELS["shifted twice"].but(num_train_epochs=1)
        after = case.but(drive=lambda trainer: (reports.append(trainer.check()), trainer.train())).train(LoopTrainer)
        return same_weights(after, case.train(LoopTrainer)), len(reports[0].problems), len(reports[0].not_checked)

    assert on_two_ranks(work) == [(True, 1, 4)] * 2


def test_hooks_flags_and_numpy_generators_are_put_back():
    class Hooks(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            Path(args.output_dir, "notes.txt").write_text("")
            model.lm_head.weight.register_hook(lambda gradient: gradient / 10)

        def on_step_begin(self, args, state, control, **_):
            assert not state.global_step or "loss" in state.log_history[-1]

    class Flagged(LoopTrainer):
        has_begun = False

        def optimizer_step(self, run, window):
            type(self).has_begun = bool(self.noise.rand())
            super().optimizer_step(run, window)

    trainer = given(CAUSAL, callbacks=lambda: [Hooks()]).but(logging_steps=1).build(Flagged)
    trainer.noise = numpy.random.RandomState(0)
    assert "Accumulation" not in (report := trainer.check()).not_checked, report
    assert not trainer.model.lm_head.weight._backward_hooks
    assert (Flagged.has_begun, trainer.noise.rand()) == (False, numpy.random.RandomState(0).rand())


def test_an_iterator_of_the_trainer_s_is_not_read():
    trainer = CAUSAL.build(LoopTrainer)
    trainer.second_stream = iter(range(9))
    assert "self.second_stream is an iterator" in trainer.check().not_checked["Resuming"]


def test_an_optimizer_that_is_never_stepped_is_named():
    class Forgets(LoopTrainer):
        def init_state(self, run):
            super().init_state(run)
            self.scale = torch.nn.Parameter(torch.ones(()))
            self.second = torch.optim.SGD([self.scale], lr=0.1)

        def loss_and_metrics(self, model, inputs):
            return model(**inputs).loss * self.scale, {}

    assert any("optimizer of self.scale changed nothing" in each for each in checked(CAUSAL, Forgets).problems)


def test_a_loss_that_never_shifts_and_labels_out_of_place_are_named():
    class Copies(LoopTrainer):
        def loss_and_metrics(self, model, inputs):
            labels = inputs.pop("labels")
            return cross_entropy(model(**inputs).logits.transpose(1, 2), labels), {}

    assert "predict itself" in only_problem(checked(with_rows(ended), Copies))
    moved = with_rows(lambda index, ids: {"input_ids": [7, 8, 9, *ids, 1], "labels": [*ids, 1, -100, -100, -100]})
    assert "not the token at their place" in only_problem(checked(moved))
