"""Write the trained model so that plain transformers or PEFT load it."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft

from looptrainer.finetune._config import as_tuple
from looptrainer.finetune._model import dequantised, is_quantised


def align_tokens(model: Any, tokenizer: Any, closing: str | None) -> None:
    """Have `generate` stop at the token that the model learns to end an answer with, and pad as the tokenizer does."""
    model.config.pad_token_id = model.generation_config.pad_token_id = tokenizer.pad_token_id
    known = [each for each in as_tuple(model.generation_config.eos_token_id) if each is not None]
    if (token := tokenizer.convert_tokens_to_ids(closing or tokenizer.eos_token)) not in known:
        model.generation_config.eos_token_id = [*known, token]


def save(model: Any, processor: Any, merge: bool, folder: Path) -> None:
    """Write the model and its processor to `folder`. After a merge the model can't be used again."""
    folder.mkdir()
    if isinstance(model, peft.PeftModel) and merge:
        model = (_dequantised(model, folder) if is_quantised(model) else model).merge_and_unload()
    if isinstance(model, peft.PeftModel):
        model.save_pretrained(str(folder), save_embedding_layers=False)  # Otherwise PEFT would ask the Hub.
    else:
        model.config.get_text_config().use_cache = True  # Training turned it off.
        model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _dequantised(model: Any, scratch: Path) -> Any:
    """The adapter on a dequantised base. A merge into 4-bit weights would round the adapter away."""
    with TemporaryDirectory(dir=scratch) as adapter:
        model.save_pretrained(adapter, save_embedding_layers=False)
        return peft.PeftModel.from_pretrained(dequantised(model.unload()), adapter, torch_device="cpu")
