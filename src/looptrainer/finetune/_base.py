"""Load the pretrained model that a job starts from: first its config and processor, and later its weights."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from looptrainer._utils.errors import UsageError
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._progress import ProgressChannel

_DEFAULT_MAX_LENGTH = 2048


class PretrainedSource:
    """The pretrained model's name, class, processor and length limit. Construction loads no weights.

    Attributes:
        is_vision_model: Whether it takes images as well as text.
        processor: A vision model's processor, or any other model's tokenizer.
        stored_dtype: That of the weights in its files.
    """

    def __init__(self, config: FinetuneConfig, channel: ProgressChannel) -> None:
        self._config, self._channel = config, channel
        folder = Path(config.model).expanduser()
        self.name = str(folder.resolve()) if folder.exists() else str(config.model)
        self._hub: dict[str, Any] = {"token": config.hub_token, "revision": config.revision}
        if (folder / "adapter_config.json").exists():
            raise UsageError(f"{folder} holds an adapter. Start from a whole model: the job that made it can merge it.")
        channel.publish(message=f"Loading the tokenizer of {config.model}")
        settings = self._fetch(transformers.AutoConfig.from_pretrained)
        self._class, self.is_vision_model = generative_class(settings)
        if self._class is None:
            raise UsageError(
                f"{config.model} ({settings.model_type}) is not a causal language or vision-language model. "
                "Train it with LoopTrainer itself."
            )
        if not self.is_vision_model and not (config.tune_vision and config.tune_language):
            raise UsageError(f"tune_vision and tune_language are for vision models, which {config.model} is not.")
        loader = transformers.AutoProcessor if self.is_vision_model else transformers.AutoTokenizer
        self.processor = self._fetch(partial(loader.from_pretrained, **(config.processor_options or {})))
        tokenizer = tokenizer_of(self.processor)
        if tokenizer.eos_token is None:
            raise UsageError(f"{config.model} has no end-of-text token. Name one as eos_token in processor_options.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        limit = longest_input(settings)
        self.default_max_length = min(_DEFAULT_MAX_LENGTH, limit or _DEFAULT_MAX_LENGTH)
        self.max_length = config.max_length or self.default_max_length
        self.stored_dtype = settings.dtype if isinstance(settings.dtype, torch.dtype) else torch.float32
        if limit and self.max_length > limit:
            raise UsageError(f"max_length is {self.max_length}, but {config.model} takes {limit} tokens at most.")

    def _fetch(self, load: Callable[..., Any]) -> Any:
        try:
            return self._channel.download(
                partial(load, self.name, trust_remote_code=self._config.trust_remote_code, **self._hub)
            )
        except (OSError, ValueError) as error:
            hint = " To run the model's own code, set trust_remote_code." if "trust_remote_code" in str(error) else ""
            raise UsageError(f"The model {self._config.model} can't be loaded: {str(error).strip()}{hint}") from error

    def _download(self) -> None:
        def find(file: str) -> str | None:
            return cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self._hub)

        if find(SAFE_WEIGHTS_NAME) is None and (index := find(SAFE_WEIGHTS_INDEX_NAME)):
            get_checkpoint_shard_files(self.name, index, **self._hub)

    def stored_weights(self) -> Any:
        """Load the model again, as it is stored. This is for writing the result, so a stop request is not noticed."""
        options = {"dtype": self.stored_dtype, "trust_remote_code": self._config.trust_remote_code}
        return self._class.from_pretrained(self.name, **options, **self._hub)

    def weights(self, **options: Any) -> Any:
        """Load and return the model. A stop request is noticed during the download, and then at each parameter."""
        job_thread = threading.current_thread()

        def check(*_: Any) -> None:
            if threading.current_thread() is job_thread:
                self._channel.check()

        try:
            self._channel.download(self._download)
            with torch.nn.modules.module.register_module_parameter_registration_hook(check):
                model, report = self._class.from_pretrained(
                    self.name,
                    trust_remote_code=self._config.trust_remote_code,
                    output_loading_info=True,
                    **self._hub,
                    **options,
                )
        except OSError as error:
            raise UsageError(f"The weights of {self._config.model} can't be loaded: {error}") from error
        if report["missing_keys"] and self._config.method == "lora":
            raise UsageError(
                f"{self._config.model} has no weights for {min(report['missing_keys'])}, which LoRA would leave "
                "random. Use a checkpoint of a whole language model, or method 'full'."
            )
        return model


def generative_class(config: Any) -> tuple[Any, bool]:
    """The auto class that loads a model which predicts the next token, if any; and whether it takes pictures."""
    remote, is_vision_model = (
        getattr(config, "auto_map", None) or {},
        getattr(config, "vision_config", None) is not None,
    )
    encoder = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    if getattr(config, "is_encoder_decoder", False) or encoder:
        return None, False
    for kind in (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM):
        if kind.__name__ in remote or type(config) in kind._model_mapping:
            return kind, is_vision_model or kind is transformers.AutoModelForImageTextToText
    return None, False


def longest_input(config: Any) -> int | None:
    """The most tokens that the model takes, if its config says."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if type(limit) is int and limit > 1 else None
