"""Tell from a model's class and configuration whether its rows can be regrouped without changing the gradient."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch
from transformers import PretrainedConfig

from looptrainer import compat
from looptrainer._utils.models import core_model

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


Task = Literal["next token", "token", "row"]
_TASKS: dict[str, Task] = {
    "ForSequenceClassification": "row",
    "ForTokenClassification": "token",
    "ForMaskedLM": "token",
}
# Each changes a layer token by token, and adds nothing to the loss.
_PLAIN_ADAPTERS = {"LORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "LN_TUNING", "TRAINABLE_TOKENS"}
_LOCAL_ATTENTION = re.compile(r"(sliding|local|attention|attn|keep)_(attention_)?window(_size)?$|^window_size$")
# These settings mean block or sparse attention, which a short probe is too small to reveal.
_SPARSE_ATTENTION = re.compile(r"^(index_|indexer_|compress_|lsh_|num_landmarks|num_random_blocks|block_sizes?$)")


def task_of(trainer: LoopTrainer) -> Task | None:
    """What the model's loss is a mean over, if it is one of transformers' own and that is known."""
    model = core_model(trainer)
    forward_class = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    if (
        not forward_class.__module__.startswith("transformers.")
        or model.config.is_encoder_decoder
        or not embeds_tokens(model)
    ):
        return None
    if compat.predicts_next_token(trainer):
        return "next token"
    named = (task for ending, task in _TASKS.items() if forward_class.__name__.endswith(ending))
    return None if "_loss_function" in vars(model) else next(named, None)


def embeds_tokens(model: Any) -> bool:
    try:
        return torch.is_tensor(getattr(model.get_input_embeddings(), "weight", None))
    except NotImplementedError:
        return False


def configurations(model: Any) -> list[Any]:
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if isinstance(config, PretrainedConfig)}.values())


def _settings(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each setting that is switched on, at any depth of any sub-model's config."""

    def within(values: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in values.items():
            if isinstance(value, Mapping):
                yield from within(value)
            elif isinstance(name, str) and isinstance(value, (int, float, str, list, tuple)) and value:
                yield name, value

    for config in configurations(model):
        yield from within(vars(config))


def rows_depend_on_each_other(model: Any) -> str | None:
    """Why they do, if the model's configuration or its layers show that."""
    if "output_router_logits" in {name for name, _ in _settings(model)}:
        return "the router's loss is taken over a whole micro-batch"
    if any(isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for module in model.modules()):
        return "batch normalisation mixes the rows of a micro-batch"
    return None


def batch_dependence(model: Any) -> str | None:
    """Why a row's gradient depends on the other rows of its batch or on its place there, if it does."""
    if reason := rows_depend_on_each_other(model):
        return reason
    names = {name for name, _ in _settings(model)}
    if sparse := sorted(filter(_SPARSE_ATTENTION.match, names)):
        return f"the model's attention goes by blocks or picks its tokens ({sparse[0]})"
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type not in _PLAIN_ADAPTERS or getattr(config, "alora_invocation_tokens", None):
            return f"the adapter ({type(config).__name__}) may not treat each token alike"
    return None


def attention_span(model: Any) -> int:
    """The length up to which every token attends to all earlier ones, which a sliding window limits."""
    spans = (value for name, value in _settings(model) if _LOCAL_ATTENTION.search(name) and type(value) is int)
    return min((span for span in spans if span > 0), default=sys.maxsize)


def max_regroupable_width(model: Any) -> int:
    """The widest batch for which the model's output depends neither on that width nor on a token's column."""
    settings = list(_settings(model))
    names = {"attention_chunk_size", "floor_scale"}
    if has_dynamic_rope(model) or any(name == "llama_4_scaling_beta" for name, _ in settings):
        names |= {"max_position_embeddings", "original_max_position_embeddings"}
    return min((int(value) - 1 for name, value in settings if name in names), default=sys.maxsize)


def has_dynamic_rope(model: Any) -> bool:
    """Whether the largest position in a batch changes the rotary embedding of all."""
    kinds = (value for name, value in _settings(model) if name in ("rope_type", "type"))
    return any(kind in ("dynamic", "longrope", "su") for kind in kinds)


def has_recurrent_state(model: Any) -> bool:
    """Whether a convolution or a recurrence runs along the row, so that left padding can affect the output."""
    return bool(getattr(model, "_is_stateful", False)) or any(isinstance(m, torch.nn.Conv1d) for m in model.modules())


def has_dropout(model: Any) -> bool:
    rates = (value for name, value in _settings(model) if "drop" in name and type(value) is float)
    return any(rates) or any(isinstance(module, torch.nn.Dropout) and module.p > 0 for module in model.modules())


def padding_token(model: Any) -> int | None:
    return next((c.pad_token_id for c in configurations(model) if type(getattr(c, "pad_token_id", None)) is int), None)


def updates_in_backward(model: Any) -> bool:
    """Whether a parameter has a gradient hook, as under LOMO and the layer-wise optimizers."""
    names = ("_backward_hooks", "_post_accumulate_grad_hooks")  # The second exists from torch 2.1.
    return any(getattr(parameter, name, None) for parameter in model.parameters() for name in names)


def uses_neftune(trainer: LoopTrainer) -> bool:
    return bool(getattr(trainer, "neftune_noise_alpha", None))  # Trainer has it from transformers 4.35.


def counts_rows(model: Any, labels: torch.Tensor) -> bool:
    """Whether a classifier's loss takes every row, rather than those whose label is not -100."""
    config = model.config
    if config.problem_type is not None:
        return bool(config.problem_type != "single_label_classification")
    return bool(config.num_labels == 1 or labels.is_floating_point())
