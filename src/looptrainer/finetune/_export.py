"""Write the trained model so that plain transformers or PEFT load it."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch

from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._config import as_tuple
from looptrainer.finetune._model import dequantised, is_quantised


def align_tokens(model: Any, tokenizer: Any, closing: str | None) -> None:
    """Have `generate` stop at the token that the model learns to end an answer with, and pad as the tokenizer does."""
    model.config.pad_token_id = model.generation_config.pad_token_id = tokenizer.pad_token_id
    known = [each for each in as_tuple(model.generation_config.eos_token_id) if each is not None]
    if (token := tokenizer.convert_tokens_to_ids(closing or tokenizer.eos_token)) not in known:
        model.generation_config.eos_token_id = [*known, token]


def _save_own_adapter(model: Any, folder: str) -> None:
    """Leave out the reference that DPO and KTO keep. Left to decide on embeddings, PEFT would ask the Hub."""
    model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)


def save_adapter(model: Any, base: PretrainedSource, folder: Path) -> None:
    _save_own_adapter(model, str(folder))
    base.processor.save_pretrained(folder)


def save_whole(model: Any, base: PretrainedSource, folder: Path) -> None:
    """Write the model with its adapter merged, if it has one. After that the model can't be used again."""
    folder.mkdir()
    if isinstance(model, peft.PeftModel):
        model = _on_exact_base(model, base, folder).merge_and_unload().to(base.stored_dtype)
    model.config.get_text_config().use_cache = True  # Training turned it off.
    model.save_pretrained(folder)
    base.processor.save_pretrained(folder)


def _on_exact_base(model: Any, base: PretrainedSource, scratch: Path) -> Any:
    """A merge into 4-bit weights would round the adapter away, and one into a 16-bit copy would round the base."""
    if not is_quantised(model) and model.dtype in (torch.float32, base.stored_dtype):
        return model
    with TemporaryDirectory(dir=scratch) as adapter:
        _save_own_adapter(model, adapter)
        exact = dequantised(model.unload()) if is_quantised(model) else base.stored_weights()
        exact.generation_config, exact.config.pad_token_id = model.generation_config, model.config.pad_token_id
        return peft.PeftModel.from_pretrained(exact, adapter, torch_device="cpu")
