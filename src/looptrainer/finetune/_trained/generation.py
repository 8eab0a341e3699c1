"""Generate with a trained model, going by none of its settings but its end tokens."""

from __future__ import annotations

from typing import Any

import torch
from transformers import GenerationConfig

from looptrainer._utils.models import saves_adapter
from looptrainer.finetune._base import longest_input


def room_after(model: Any, prompt_tokens: int, most: int) -> int:
    """How many tokens an answer can have."""
    limit = longest_input(model.config)
    return most if limit is None else min(most, limit - prompt_tokens)


def generate(model: Any, inputs: dict[str, Any], most_tokens: int, temperature: float = 0, **options: Any) -> Any:
    """The new tokens. A repetition penalty of the base model's, for one, would spoil an exact answer."""
    core = model.get_base_model() if saves_adapter(model) else model
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    ends = {name: getattr(core.generation_config, name) for name in ("eos_token_id", "pad_token_id")}
    model.generation_config = core.generation_config = GenerationConfig(  # type: ignore[no-untyped-call,unused-ignore]
        max_new_tokens=most_tokens, use_cache=True, **ends, **sampling
    )
    on_device = {key: value.to(model.device) if torch.is_tensor(value) else value for key, value in inputs.items()}
    return model.generate(**on_device, **options)[:, inputs["input_ids"].shape[1] :]
