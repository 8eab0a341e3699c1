"""`data_seed` alone decides the order of the training data."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler
from transformers import Trainer

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.case import Case
from tests.harness.evaluation import BY_LENGTH
from tests.harness.ranks import on_ranks

ROWS = 24


class Shuffled:
    """It draws while it is being read, from the generators that dropout and the user's code draw from."""

    def __len__(self):
        return ROWS

    def __iter__(self):
        left = list(range(ROWS))
        while left:
            yield left.pop((random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ()))) % len(left))


class Batches:
    batch_size, drop_last = 2, False

    def __len__(self):
        return ROWS // 2

    def __iter__(self):
        return iter(torch.randperm(ROWS).view(-1, 2).tolist())


def with_sampler(make):
    return lambda base: type("Own", (base,), {"_get_train_sampler": lambda self, *args: make()})


def with_loader(**options):
    def get_train_dataloader(self):
        return self.accelerator.prepare(DataLoader(self.train_dataset, collate_fn=self.data_collator, **options))

    return lambda base: type("Own", (base,), {"get_train_dataloader": get_train_dataloader})


BASE = Case("causal", rows=ROWS).but(per_device_train_batch_size=2, gradient_accumulation_steps=2, data_seed=7)
CASES = {
    "random": BASE,
    "by length": BASE.but(**BY_LENGTH),
    "weighted": BASE.but(subclass=with_sampler(lambda: WeightedRandomSampler(range(1, ROWS + 1), ROWS))),
    "lazy": BASE.but(subclass=with_sampler(Shuffled)),
    "own loader": BASE.but(subclass=with_loader(batch_size=2, shuffle=True)),
    "own batches": BASE.but(subclass=with_loader(batch_sampler=Batches())),
}
if stock.since("5.27"):
    CASES["rebalanced"] = BASE.but(train_sampling_strategy="batch_rebalance")


def order(case, base=LoopTrainer, resume=None):
    seen = []

    class Noting(base):
        def training_step(self, model, inputs, *args):
            seen.append(inputs["input_ids"][:, :4].tolist())
            return super().training_step(model, inputs, *args)

    case.but(drive=lambda trainer: trainer.train(resume)).train(Noting)
    return seen


@pytest.mark.parametrize("name", CASES)
def test_nothing_else_changes_the_order(name):
    case = CASES[name]
    first = order(case)
    assert order(case.but(dropout=0.0, seed=3, eval_strategy="epoch")) == first
    assert order(case.but(options={**case.options, "seed": 5})) == first
    assert order(case.but(data_seed=80)) != first
    assert first[:12] != first[12:]


@pytest.mark.parametrize("name", ["random", "by length", "lazy", "own batches"])
def test_two_processes_share_one_process_s_order(name):
    first, second = on_ranks(2, lambda rank: order(CASES[name]))
    assert [batch for pair in zip(first, second, strict=True) for batch in pair] == order(CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_a_resumed_run(name):
    case = CASES[name].but(save_strategy="steps", save_steps=4)
    whole = order(case)
    assert order(case, resume="out/checkpoint-4") == whole[8:]
    assert order(case, resume="out/checkpoint-8") == whole[16:]


@stock.needs("4.46.3", "data_seed")
def test_the_random_sampler_has_trainer_s_order():
    assert order(BASE) == order(BASE, Trainer)


@pytest.mark.parametrize("name", ["by length", "weighted"])
def test_a_run_that_was_saved_without_this_rule_keeps_its_order(name, monkeypatch):
    case = CASES[name].but(save_strategy="steps", save_steps=2)
    with monkeypatch.context() as earlier:
        earlier.setattr("looptrainer._loop.resume_state.ResumeState.has", lambda self, feature: False)
        whole = order(case)
    assert order(case, resume="out/checkpoint-2") == whole[4:]
    assert order(case, resume="out/checkpoint-8") == whole[16:]
    assert order(case.but(output_dir="new")) != whole


def test_a_sampler_s_attributes_can_be_set_through_the_dataloader():
    sampler = Shuffled()

    def drive(trainer):
        trainer.get_train_dataloader().batch_sampler.sampler.level = 3

    BASE.but(subclass=with_sampler(lambda: sampler), drive=drive).train(LoopTrainer)
    assert sampler.level == 3
