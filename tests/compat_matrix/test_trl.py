"""TRL's SFTTrainer with LoopTrainer as its last base."""

import dataclasses

import pytest
import tokenizers
import transformers

from tests.harness import stock
from tests.harness.case import DEFAULTS, Case
from tests.harness.differential import compare
from tests.harness.tasks import VOCABULARY

trl = pytest.importorskip("trl", reason="trl is installed in the cells, not in the sweep")
datasets = pytest.importorskip("datasets")


def word_tokenizer():
    words = ["<pad>", "<end>", *(f"w{index}" for index in range(2, VOCABULARY))]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<end>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, pad_token="<pad>", eos_token="<end>", model_input_names=["input_ids", "attention_mask"]
    )


@dataclasses.dataclass(frozen=True)
class SftCase(Case):
    def build(self, base):
        trainer = trl.SFTTrainer if base is transformers.Trainer else type("Sft", (trl.SFTTrainer, base), {})
        texts = [" ".join(f"w{token}" for token in row["input_ids"]) for row in self.data()]
        options = {**DEFAULTS, **self.options, "remove_unused_columns": True}
        parts = {"processing_class" if stock.since("4.46") else "tokenizer": word_tokenizer()}
        if hasattr(trl, "SFTConfig"):
            parts["args"] = trl.SFTConfig(**options, dataset_text_field="text", bf16=False)
        else:
            parts |= {"args": stock.arguments(**options), "dataset_text_field": "text", "max_seq_length": 16}
        return trainer(model=self.model(), train_dataset=datasets.Dataset.from_dict({"text": texts}), **parts)


def test_sft(caplog):
    assert compare(SftCase("causal")).output.global_step > 0
    assert not [record for record in caplog.records if record.name == "looptrainer"]
