"""The names of a checkpoint's files, and what each is needed for. A name is a path from the checkpoint's folder."""

from __future__ import annotations

import re

MANIFEST = "looptrainer_manifest.json"
TRAINER_STATE = "trainer_state.json"
INCOMPLETE_MARKER = "checkpoint-is-incomplete.txt"  # Trainer writes it under `enable_jit_checkpoint`.
# Trainer looks for a full model's weights under these names, in this order.
MODEL_FILES = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_SHARD = r"(-\d{5}-of-\d{5})?"
_MODEL = re.compile(rf"(model{_SHARD}\.safetensors|pytorch_model{_SHARD}\.bin)(\.index\.json)?")
# DeepSpeed loads its optimizer together with the weights, so all of its files count here.
_OTHER_WEIGHTS = re.compile(
    r"([^/]+/)?adapter_(model\.(safetensors|bin)|config\.json)"
    r"|pytorch_model_fsdp(_rank\d+)?\.bin|pytorch_model_fsdp_\d+/.+|global_step\d+/.+|latest"
)
_OPTIMIZER = re.compile(r"optimizer\.(pt|bin)|optimizer_\d+/.+|scheduler\.pt")
_PROGRESS = re.compile(r"scaler\.pt|rng_state(_\d+)?\.pth|trainer_state\.json")
_OUR_STATE = re.compile(r"looptrainer_state(_\d+)?\.safetensors")
_NOT_READ_ON_RESUME = re.compile(
    r"training_args\.bin|([^/]+/)?README\.md|(generation_)?config\.json|zero_to_fp32\.py"
    r"|tokenizer(_config)?\.json|(special_tokens_map|added_tokens|normalizer|vocab)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|(source|target)\.spm"
    r"|chat_template\.(jinja|json)|additional_chat_templates/.+|(video_)?(pre)?processor_config\.json"
)


def is_model(name: str) -> bool:
    """Whether it is a full model's weights, one of their shards, or the shards' index."""
    return bool(_MODEL.fullmatch(name))


def is_weights(name: str) -> bool:
    return is_model(name) or bool(_OTHER_WEIGHTS.fullmatch(name))


def is_optimizer(name: str) -> bool:
    return bool(_OPTIMIZER.fullmatch(name))


def is_our_state(name: str) -> bool:
    return bool(_OUR_STATE.fullmatch(name))


def is_training_state(name: str) -> bool:
    """Whether a resume reads it, so that one left over from another save would be mixed in."""
    progress = bool(_PROGRESS.fullmatch(name)) or name in (MANIFEST, f".{MANIFEST}.partial", INCOMPLETE_MARKER)
    return progress or is_weights(name) or is_optimizer(name) or is_our_state(name)


def is_written_only_by_trainer(name: str) -> bool:
    """Whether only a trainer writes such a file. Users save weights and configs themselves too."""
    return name == "training_args.bin" or (is_training_state(name) and not is_weights(name))


def is_optional(name: str) -> bool:
    """Whether a resume does without it. A file that a subclass wrote is not known to be optional."""
    return bool(_NOT_READ_ON_RESUME.fullmatch(name))
