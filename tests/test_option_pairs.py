"""Every two of `LoopOptions` work together: the run saves, and resumes to the weights that it would have had."""

import dataclasses
import itertools

import pytest
import torch

from looptrainer import LoopOptions, LoopTrainer
from tests.harness.case import looping
from tests.harness.oracle import flat
from tests.harness.runs import SAVING, given, same_weights, steps_saved
from tests.harness.tasks import collate, word_tokenizer

OPTIONS = {
    "max_seconds": {"max_seconds": 3600},
    "epoch_length": {"epoch_length": 3},
    "eval_on_start": {"eval_on_start": True},
    "max_eval_batches": {"max_eval_batches": 1},
    "perplexity": {"perplexity": True},
    "eval_csv": {"eval_csv": "scores.csv"},
    "save_trainable_only": {"save_trainable_only": True},
    "sample_steps": {"sample_steps": 2, "sample_tokens": 2},
    "sample_prompts": {"sample_steps": 2, "sample_tokens": 2, "sample_prompts": ["w3 w4"]},
    "nonfinite": {"nonfinite": "raise"},
    "split_on_oom": {"split_on_oom": True},
    "background_save": {"background_save": True},
    "unpad": {"unpad": True},
    "loss_reduction": {"loss_reduction": "labels"},
}


class Collator:
    tokenizer = word_tokenizer()

    def __call__(self, rows):
        return collate(rows)


def with_frozen_embeddings(model):
    model.get_input_embeddings().requires_grad_(False)
    return model


CASE = given(SAVING, data_collator=Collator).but(task="causal", wrap=with_frozen_embeddings, dropout=0.0, optim="sgd")
CASE = CASE.but(max_steps=5, gradient_accumulation_steps=2, rows=48, eval_strategy="steps", eval_steps=2)


def test_no_option_is_left_out():
    assert {key for each in OPTIONS.values() for key in each} == {each.name for each in dataclasses.fields(LoopOptions)}


@pytest.fixture(scope="module")
def plain_weights(tmp_path_factory):
    return flat(CASE.but(output_dir=str(tmp_path_factory.mktemp("plain"))).train(LoopTrainer).model)


@pytest.mark.usefixtures("_small_pieces")
@pytest.mark.parametrize("pair", itertools.combinations(OPTIONS, 2), ids="+".join)
def test_a_pair(pair, plain_weights):
    base = looping(**OPTIONS[pair[0]] | OPTIONS[pair[1]])
    whole = CASE.train(base)
    assert steps_saved()[:2] == [2, 4]
    torch.testing.assert_close(flat(whole.model), plain_weights, atol=1e-6, rtol=0)
    assert same_weights(CASE.but(drive=lambda trainer: trainer.train("out/checkpoint-2")).train(base), whole)
