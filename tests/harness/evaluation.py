"""Trainers to evaluate with, and the same rows as one batch to compare with."""

import torch
import transformers

from looptrainer import LoopTrainer
from tests.harness import losses, stock
from tests.harness.case import DEFAULTS, isolated
from tests.harness.ranks import on_ranks
from tests.harness.tasks import SIZES

BY_LENGTH = (
    {"train_sampling_strategy": "group_by_length"}
    if "train_sampling_strategy" in stock.OPTIONS
    else {"group_by_length": True}
)


def wide_llama(_=None, kind=transformers.LlamaForCausalLM):
    """With large weights rows differ in their loss, so that a wrong weight shows."""
    torch.manual_seed(0)
    return kind(transformers.LlamaConfig(**SIZES, use_cache=False, initializer_range=0.3))


def wide_bert():
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(
        transformers.BertConfig(**SIZES, num_labels=3, initializer_range=0.3)
    )


def text_batch(rows):
    return {key: value for key, value in losses.collate(rows).items() if key not in ("keep", "w")}


def on_all(ranks, act, model=wide_llama, base=LoopTrainer, size=2, kind=transformers.TrainingArguments, **given):
    """What `act(trainer)` returns on each process. `given` has arguments of the trainer, and training arguments."""
    names = {"data_collator", "compute_metrics", "preprocess_logits_for_metrics", "compute_loss_func"}
    names |= {"train_dataset", "eval_dataset"}
    parts = {"data_collator": text_batch} | {name: given.pop(name) for name in names & given.keys()}

    def work(rank):
        with isolated():
            args = stock.arguments(kind, **{**DEFAULTS, "per_device_eval_batch_size": size, **given})
            return act(base(model=model(), args=args, **parts))

    return on_ranks(ranks, work)


def as_one_batch(model, batch):
    with torch.no_grad():
        return model.eval()(**batch)
