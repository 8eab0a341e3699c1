"""Four tiny models, each with rows of unequal length and unequal numbers of labels."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import tokenizers
import torch
import transformers
from torch import nn

VOCABULARY = 32
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
}


class Regressor(nn.Module):
    """A plain module: no config, and no **kwargs through which a label count could arrive."""

    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 1))

    def forward(self, x, labels):
        logits = self.layers(x).squeeze(-1)
        return {"loss": nn.functional.mse_loss(logits, labels), "logits": logits}


def causal_lm(dropout):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, use_cache=False))
    mlp = model.model.layers[0].mlp
    mlp.act_fn = nn.Sequential(nn.SiLU(), nn.Dropout(dropout))  # early releases' Llama has none of its own
    return model


def classifier(dropout):
    config = transformers.BertConfig(
        **SIZES, num_labels=3, hidden_dropout_prob=dropout, attention_probs_dropout_prob=0.0
    )
    return transformers.BertForSequenceClassification(config)


def encoder_decoder(dropout):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, **sizes, dropout_rate=dropout, decoder_start_token_id=0, use_cache=False
    )
    return transformers.T5ForConditionalGeneration(config)


def _tokens(rng):
    return [rng.randrange(1, VOCABULARY) for _ in range(rng.randrange(4, 13))]


def _causal_row(rng):
    # The first token has no label, so that every release counts the same targets.
    ids, prompt = _tokens(rng), rng.randrange(1, 4)
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def _seq2seq_row(rng):
    labels = _tokens(rng)
    return {"input_ids": _tokens(rng), "decoder_input_ids": [0, *labels[:-1]], "labels": labels}


def collate(rows):
    batch = {}
    for key, first in rows[0].items():
        values = [row[key] for row in rows]
        if isinstance(first, list):
            width, fill = max(map(len, values)), -100 if key == "labels" else 0
            values = [value + [fill] * (width - len(value)) for value in values]
        batch[key] = torch.tensor(values)
    if "input_ids" in batch:
        batch["attention_mask"] = batch["input_ids"].ne(0).long()
    return batch


@dataclass(frozen=True)
class Task:
    build: Callable
    row: Callable

    def model(self, dropout=0.2, seed=0):
        torch.manual_seed(seed)
        return self.build(dropout)

    def rows(self, count, seed=1):
        rng = random.Random(seed)
        return [self.row(rng) for _ in range(count)]


TASKS = {
    "causal": Task(causal_lm, _causal_row),
    "classifier": Task(classifier, lambda rng: {"input_ids": _tokens(rng), "labels": rng.randrange(3)}),
    "seq2seq": Task(encoder_decoder, _seq2seq_row),
    "plain": Task(Regressor, lambda rng: {"x": [rng.gauss(0, 1) for _ in range(4)], "labels": rng.gauss(0, 1)}),
}


class Stream(torch.utils.data.IterableDataset):
    """Rows with no length."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=2, lora_dropout=0.0, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def word_tokenizer():
    words = ["<pad>", "<end>", *(f"w{index}" for index in range(2, VOCABULARY))]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<end>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, pad_token="<pad>", eos_token="<end>", model_input_names=["input_ids", "attention_mask"]
    )
