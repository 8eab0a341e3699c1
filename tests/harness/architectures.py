"""Any architecture at a tiny size, and its gradient with and without unpadding."""

import contextlib
import copy
import logging
import random

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.case import DEFAULTS, PLAIN_SGD, isolated, looping
from tests.harness.oracle import flat, in_order

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "tokens": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "rows": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
_SMALL = {
    64: "vocab_size vocab_size_per_layer_input n_positions max_position_embeddings",
    32: "hidden_size n_embd d_model dim embedding_size word_embed_proj_dim intermediate_size ffn_dim n_inner "
    "hidden_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size lru_width "
    "pooler_hidden_size",
    16: "kv_lora_rank q_lora_rank",
    8: "head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers num_key_value_heads num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace",
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}


def _shrunk(config):
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = {**value.to_dict(), **_shrunk(value)}
            settings[name].pop("layer_types", None)
        elif name in _SIZES and isinstance(value, int):
            settings[name] = _SIZES[name]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            settings[name] = 0.0
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            settings[name] = 1 - (name == "pad_token_id")
    if "qk_rope_head_dim" in settings:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    return settings


def tiny(model_type, kind="causal", attention=None, **settings):
    if model_type not in KINDS[kind]:
        pytest.skip(f"{model_type}: not in this release")
    name = KINDS[kind][model_type]
    build = getattr(transformers, name if isinstance(name, str) else name[0])
    make = getattr(build, "config_class", None) or transformers.CONFIG_MAPPING[model_type]
    config = make(**{**_shrunk(make()), "pad_token_id": 0, **settings})
    if attention:
        config._attn_implementation = attention
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in build(copy.deepcopy(config)).parameters()) > 3e7:
            raise ValueError(f"{model_type} has sizes that are not known here")
    torch.manual_seed(0)
    model = build(config)
    for parameter in model.parameters():  # so that a bias or a gate that starts at zero hides nothing
        parameter.data += 0.05 * torch.randn_like(parameter)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def rows_for(kind, count=14, longest=24, first_label=False):
    rng, rows = random.Random(0), []
    for _ in range(count):
        ids = [rng.randrange(2, 60) for _ in range(rng.randrange(3, longest + 1))]
        prompt = 0 if first_label else rng.randrange(1, len(ids))
        labels = [token % 2 if kind == "tokens" else token for token in ids]
        rows.append({"input_ids": ids, "labels": ids[0] % 2 if kind == "rows" else [-100] * prompt + labels[prompt:]})
    return rows


def tree_rows(seed, kind="causal", count=12):
    """Each row goes on from some point of an earlier one, repeats one, is the start of one, or begins afresh."""
    rng, texts = random.Random(seed), []
    while len(texts) < count:
        before = rng.choice([[], *texts[-4:]])
        start = before[: rng.choice([len(before), rng.randint(0, len(before))])][:30]
        if len(ids := start + [rng.randrange(2, 60) for _ in range(rng.choice([0, 1, 3, 9, 14]))]) > 2:
            texts.append(ids)
    rng.shuffle(texts)

    def labels(ids):
        if kind == "rows":
            return ids[-1] % 2
        prompt = rng.randrange(1, len(ids))
        return [-100] * prompt + [token % 2 if kind == "tokens" else token for token in ids[prompt:]]

    return [{"input_ids": ids, "labels": labels(ids)} for ids in texts]


def with_system_prompt(rows, length=20):
    prompt = list(range(30, 30 + length))
    return [{"input_ids": prompt + row["input_ids"], "labels": [-100] * length + row["labels"]} for row in rows]


def counting(model):
    """The model's `computed` then has the number of tokens in each of its calls in training mode."""

    class Counts(list):
        def __deepcopy__(self, memo):
            return self

    counts = model.computed = Counts()
    model.get_input_embeddings().register_forward_hook(
        lambda module, args, output: counts.append(args[0].numel()) if module.training else None
    )
    return model


def variable_length_kernel(calls, aligns_right=True):
    """Stands in for CUDA's. The last query of each sequence sees all of its keys, unless it is made wrong."""

    def kernel(query, key, value, bounds, key_bounds, longest, longest_key, scale):
        sizes, key_sizes, outputs = bounds.diff().tolist(), key_bounds.diff().tolist(), []
        assert (longest, longest_key, bounds.dtype) == (max(sizes), max(key_sizes), torch.int32)
        assert query.dtype == key.dtype == value.dtype != torch.float32
        calls.append(len(query))
        parts = zip((query, key, value), (sizes, key_sizes, key_sizes), strict=True)
        for q, k, v in zip(*(each.transpose(0, 1).split(by, 1) for each, by in parts), strict=True):
            mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril((k.shape[1] - q.shape[1]) * aligns_right)
            outputs.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale))
        return torch.cat(outputs, 1).transpose(0, 1)

    return kernel


def padded(side):
    def collate(rows):
        width = max(len(row["input_ids"]) for row in rows)

        def pad(values, fill):
            padding = [fill] * (width - len(values))
            return padding + values if side == "left" else values + padding

        labels = [row["labels"] for row in rows]
        labels = [torch.as_tensor(pad(each, -100) if isinstance(each, list) else each) for each in labels]
        ids = torch.tensor([pad(row["input_ids"], 0) for row in rows])
        return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": torch.stack(labels)}

    return collate


@contextlib.contextmanager
def messages():
    """What looptrainer says about unpadding, at any level."""
    said, logger, handler = [], logging.getLogger("looptrainer"), logging.Handler()
    handler.emit = lambda record: said.extend([record.getMessage()] * ("unpad" in record.getMessage()))
    # That line may recommend unpad, which depends on the clock.
    handler.addFilter(lambda record: not record.getMessage().startswith("Where the time went"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield said
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def path_of(said):
    """The slowest way that was taken."""
    ways = {"plain path": "plain", "leaves the padding": "padded", "sorts and trims": "trimmed", "lays rows": "flat"}
    ways["no padding"] = "as it is"
    return next(way for words, way in ways.items() if any(words in message for message in said))


def one_update(base, model, rows, side="right", **options):
    """With a rate of 1, the change in the weights is the gradient. Returns that, and the loss."""
    model, settings = copy.deepcopy(model), {**DEFAULTS, **PLAIN_SGD, "learning_rate": 1.0, "max_steps": 1}
    with isolated():
        args = stock.arguments(**{**settings, "gradient_accumulation_steps": 4, **options})
        trainer = in_order(base)(model=model, args=args, train_dataset=rows, data_collator=padded(side))
        before = flat(model)
        loss = trainer.train().training_loss
    return before - flat(model), loss


def unpadding_error(model, rows, side="right", base=LoopTrainer, **options):
    """The gradient's and the loss's distance from the plain loop's, and what was said."""
    expected, loss = one_update(base, model, rows, side, **options)
    getattr(model, "computed", []).clear()
    with messages() as said:
        got, own_loss = one_update(looping(base, unpad=True), model, rows, side, **options)
    return max(((got - expected).norm() / expected.norm()).item(), abs(own_loss / loss - 1)), said
