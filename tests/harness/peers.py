"""Cases for other libraries' trainers. `build` takes `Trainer` for the plain class, or the base to mix in."""

import dataclasses
import inspect

import pytest
import transformers

from looptrainer import LoopTrainer, with_loop
from tests.harness import stock
from tests.harness.case import DEFAULTS, Case
from tests.harness.tasks import word_tokenizer


def _counting_predicted_labels(plain):
    """These releases count each row's first label too, which is never predicted."""

    def get_batch_samples(self, *args):
        batches, count = plain.get_batch_samples(self, *args)
        if count is None:
            return batches, None
        return batches, sum(batch["labels"][:, 1:].ne(-100).sum() for batch in batches)

    def in_evaluation(self, batches, device):
        count = plain._get_num_items_in_batch(self, batches, device)
        return None if count is None else sum(batch["labels"][:, 1:].ne(-100).sum() for batch in batches)

    methods = {"get_batch_samples": get_batch_samples, "_get_num_items_in_batch": in_evaluation}
    return type(plain.__name__, (plain,), methods)


def mixed(plain, base):
    if base is transformers.Trainer and plain.__name__ == "SFTTrainer" and stock.between("4.46", "5.10"):
        return _counting_predicted_labels(plain)
    if base is transformers.Trainer:
        return plain
    return with_loop(plain) if base is LoopTrainer else type(plain.__name__, (plain, base), {})


def words(tokens):
    return " ".join(f"w{max(token, 2)}" for token in tokens)


def _text(row):
    return {"text": words(row["input_ids"])}


def _prompt(row):
    return {"prompt": words(row["input_ids"][:3])}


def _preference(row):
    ids = row["input_ids"]
    return {"prompt": words(ids[:2]), "chosen": " " + words(ids[2:]), "rejected": " " + words(ids[:0:-2])}


def _judgement(row):
    ids = row["input_ids"]
    return {"prompt": words(ids[:2]), "completion": " " + words(ids[2:]), "label": ids[0] % 2 == 0}


def _ranking(row):
    return {"chosen": words(row["input_ids"]), "rejected": words(row["input_ids"][:0:-2])}


def variety(completions, **columns):
    """A reward."""
    return [len(set(completion.split())) + 0.1 * len(completion) for completion in completions]


ROWS = {"SFT": _text, "DPO": _preference, "KTO": _judgement, "Reward": _ranking, "GRPO": _prompt, "RLOO": _prompt}


@dataclasses.dataclass(frozen=True)
class TrlCase(Case):
    task: str = "causal"
    kind: str = "SFT"

    def model(self):
        model = super().model()
        if self.kind == "Reward":
            model.config.num_labels = 1
            return transformers.LlamaForSequenceClassification(model.config)
        model.config.eos_token_id = model.generation_config.eos_token_id = 1
        return model

    def healthy(self):
        """Only SFT's loss is weighed by tokens."""
        if self.kind == "SFT":
            return super().healthy()
        return dataclasses.replace(Case.healthy(dataclasses.replace(self, task="plain")), task=self.task)

    def build(self, base):
        trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
        plain, config = getattr(trl, f"{self.kind}Trainer"), getattr(trl, f"{self.kind}Config", None)
        accepted = inspect.signature(plain.__init__).parameters
        data = datasets.Dataset.from_list([ROWS[self.kind](row) for row in self.data()])
        options = {**DEFAULTS, "remove_unused_columns": self.kind == "SFT", "bf16": False, **self.options}
        parts = {"model": self.model(), "train_dataset": data, "eval_dataset": data.select(range(4))}
        tokenizer = parts["processing_class" if "processing_class" in accepted else "tokenizer"] = word_tokenizer()
        if self.kind == "DPO":
            tokenizer.bos_token = tokenizer.eos_token  # early releases put it in front, whether there is one or not
        settings = {
            "SFT": {"dataset_text_field": "text"} | ({} if config else {"max_seq_length": 16}),
            "DPO": {"max_length": 24},
            "GRPO": {"num_generations": 2, "max_completion_length": 6},
            "RLOO": {"num_generations": 2, "max_completion_length": 6, "beta": 0.0},
        }.get(self.kind, {})
        if self.kind in ("DPO", "KTO"):
            parts["ref_model"] = self.but(seed=3).model()
        if self.kind in ("GRPO", "RLOO"):
            parts["reward_funcs"] = variety
        if config is None:  # early releases take their settings as arguments
            parts |= {"args": stock.arguments(**options), **settings}
        else:
            parts["args"] = stock.arguments(config, **{**settings, **options})
        return self.subclass(mixed(plain, base))(**{**parts, **self.extras(parts["model"])})
