"""sentence-transformers' trainer on our loop."""

import dataclasses

import datasets
import pytest
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.sentence_transformer import losses, modules

from tests.harness.case import DEFAULTS, Case
from tests.harness.differential import compare
from tests.harness.peers import mixed, words
from tests.harness.runs import assert_resumes_exactly
from tests.harness.tasks import SIZES, word_tokenizer


@dataclasses.dataclass(frozen=True)
class EmbeddingCase(Case):
    task: str = "causal"  # for its rows
    loss: str = "ranking"

    def model(self):
        torch.manual_seed(self.seed)
        transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained("encoder")
        word_tokenizer().save_pretrained("encoder")
        return st.SentenceTransformer(modules=[modules.Transformer("encoder"), modules.Pooling(16)], device="cpu")

    def build(self, base):
        model, ids = self.model(), [row["input_ids"] for row in self.data()]
        pairs = {"anchor": [words(row) for row in ids], "positive": [words(row[::-2]) for row in ids]}
        pairs, labelled = map(datasets.Dataset.from_dict, (pairs, {**pairs, "label": [row[0] % 3 for row in ids]}))
        data, loss = {
            "ranking": lambda: (pairs, losses.MultipleNegativesRankingLoss(model)),
            "cached": lambda: (pairs, losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)),
            "softmax": lambda: (labelled, losses.SoftmaxLoss(model, 16, 3)),
            "two sets": lambda: (
                datasets.DatasetDict(first=pairs, second=labelled),
                {"first": losses.MultipleNegativesRankingLoss(model), "second": losses.CoSENTLoss(model)},
            ),
        }[self.loss]()
        args = st.SentenceTransformerTrainingArguments(**{**DEFAULTS, **self.options})
        return mixed(st.SentenceTransformerTrainer, base)(model, args, data, data, loss=loss, **self.extras(model))


CASES = {
    "ranking": EmbeddingCase(),
    "no duplicates": EmbeddingCase().but(batch_sampler="no_duplicates"),
    "cached": EmbeddingCase(loss="cached"),
    "a loss with parameters": EmbeddingCase(loss="softmax"),
    "two sets": EmbeddingCase(loss="two sets", rows=24),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_the_plain_class(name, caplog):
    assert compare(CASES[name].but(eval_strategy="epoch")).output.global_step > 0
    assert not [record for record in caplog.records if record.name == "looptrainer"]


@pytest.mark.parametrize("name", CASES)
def test_resuming_is_exact(name):
    assert_resumes_exactly(CASES[name].but(save_strategy="steps", save_steps=1), steps=[1, 3, 4])
