"""A tiny language model and data for the recipes to run on, in seconds and with no download."""

import dataclasses
import random

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments, set_seed


def language_model(width=32):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=128, max_position_embeddings=32, use_cache=False, **sizes))


def rows(count):
    """Make rows of sums (domain 0) and of words spelt backwards (domain 1), as ASCII codes."""
    made = []
    for index in range(count):
        a, b, word = (
            random.randrange(100),
            random.randrange(100),
            "".join(random.sample("abcdef", random.randint(2, 6))),
        )
        text = f"{word}>{word[::-1]}" if index % 2 else f"{a}+{b}={a + b}"
        made.append({"input_ids": list(text.encode()), "domain": index % 2})
    return made


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def trainer(trainer_class, make_model=language_model, collator=collate, **arguments):
    set_seed(0)
    names = {field.name for field in dataclasses.fields(TrainingArguments)}
    defaults = {
        "output_dir": f"outputs/{trainer_class.__name__}",
        "max_steps": 60,
        "gradient_accumulation_steps": 2,
        "learning_rate": 5e-3,
        "logging_steps": 20,
        "eval_strategy" if "eval_strategy" in names else "evaluation_strategy": "steps",
        "save_strategy": "no",
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "report_to": [],
    }
    args = TrainingArguments(**{**defaults, **arguments})
    return trainer_class(make_model(), args, data_collator=collator, train_dataset=rows(250), eval_dataset=rows(32))
