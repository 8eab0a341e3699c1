"""TRL's SFTTrainer with LoopTrainer as its last base."""

import dataclasses

import pytest
import transformers

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.case import DEFAULTS, Case
from tests.harness.differential import compare, observe
from tests.harness.tasks import word_tokenizer

trl = pytest.importorskip("trl", reason="trl is installed in the cells, not in the sweep")
datasets = pytest.importorskip("datasets")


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


def test_a_replay_counts_nothing_twice():
    class Twice(LoopTrainer):
        def compute_gradients(self, run, window):
            self.window_loss(run, window)
            super().compute_gradients(run, window)
            self.zero_gradients(run)
            return super().compute_gradients(run, window)

    twice, once = (observe(SftCase("causal"), trainer).observed for trainer in (Twice, LoopTrainer))
    assert (twice["weights"], twice["log"]) == (once["weights"], once["log"])
