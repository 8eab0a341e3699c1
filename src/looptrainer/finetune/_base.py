"""Load the pretrained model that a job starts from: first its config and processor, and later its weights."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from looptrainer._checkpoint import catalog, manifest
from looptrainer._utils.errors import UsageError
from looptrainer._utils.models import tokenizer_of
from looptrainer._utils.rng import fork_rng
from looptrainer.finetune._config import FinetuneConfig, PathLike
from looptrainer.finetune._layout import RECORD
from looptrainer.finetune._progress import ProgressChannel

_DEFAULT_MAX_LENGTH = 2048
NAME_THE_BASE = (
    "Name the adapter's base as base_model_name_or_path in its adapter_config.json. The commands chat, evaluate and "
    "export also take --base-model."
)


class PretrainedSource:
    """The pretrained model's name, class, processor and length limit. Construction loads no weights.

    Attributes:
        name: The whole model's name or folder. For an adapter, that is its base.
        adapter: The folder of the adapter that the config names as its model, if it does.
        is_vision_model: Whether it takes images as well as text.
        processor: A vision model's processor, or any other model's tokenizer.
        may_grow: Tokens have been added, so the model may need more embeddings than it is stored with.
        stored_dtype: That of the weights in its files.
    """

    def __init__(self, config: FinetuneConfig, channel: ProgressChannel, moved_base: str | None = None) -> None:
        self._config, self._channel = config, channel
        folder = Path(config.model).expanduser()
        if (folder / RECORD).exists() and not any(folder.glob("*config.json")):
            last = catalog.last_step(folder)
            raise UsageError(
                f"{folder} has no model yet. Resume its job{f', or give {folder}/checkpoint-{last}' if last else ''}."
            )
        self.adapter = adapter_in(folder)
        name, revision = base_of(self.adapter, moved_base) if self.adapter else (str(config.model), config.revision)
        self.name = str(Path(name).expanduser().resolve()) if Path(name).expanduser().exists() else name
        self._hub: dict[str, Any] = {"token": config.hub_token, "revision": revision}
        channel.publish(message=f"Loading the tokenizer of {config.model}")
        settings = self._fetch(transformers.AutoConfig.from_pretrained, self.name)
        self._class, self.is_vision_model = generative_class(settings)
        if self._class is None:
            raise UsageError(
                f"{config.model} ({settings.model_type}) is not a causal language or vision-language model. "
                "Train it with LoopTrainer itself."
            )
        if not self.is_vision_model and not (config.tune_vision and config.tune_language):
            raise UsageError(f"tune_vision and tune_language are for vision models, which {config.model} is not.")
        loader = transformers.AutoProcessor if self.is_vision_model else transformers.AutoTokenizer
        has_own = self.adapter is not None and (self.adapter / "tokenizer_config.json").exists()
        load = partial(loader.from_pretrained, **(config.processor_options or {}))
        self.processor = self._fetch(load, str(self.adapter) if has_own else self.name)
        tokenizer = tokenizer_of(self.processor)
        vocabulary = tokenizer.get_vocab() if config.new_tokens else {}
        if known := [each for each in config.new_tokens if each in vocabulary]:
            raise UsageError(f"new_tokens has {known[0]!r}, which is a token already. Leave it out.")
        tokenizer.add_tokens(list(config.new_tokens))
        self.may_grow = bool(config.new_tokens) or _has_new_tokens(self.adapter, len(tokenizer))
        if tokenizer.eos_token is None:
            raise UsageError(f"{config.model} has no end-of-text token. Name one as eos_token in processor_options.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        limit = longest_input(settings)
        self.default_max_length = min(_DEFAULT_MAX_LENGTH, limit or _DEFAULT_MAX_LENGTH)
        self.max_length = config.max_length or self.default_max_length
        self.stored_dtype = settings.dtype if isinstance(settings.dtype, torch.dtype) else torch.float32
        if limit and self.max_length > limit:
            raise UsageError(f"max_length is {self.max_length}, but {config.model} takes {limit} tokens at most.")

    def _fetch(self, load: Callable[..., Any], name: str) -> Any:
        try:
            return self._channel.download(
                partial(load, name, trust_remote_code=self._config.trust_remote_code, **self._hub)
            )
        except (OSError, ValueError) as error:
            hint = " To run the model's own code, set trust_remote_code." if "trust_remote_code" in str(error) else ""
            shown = self._config.model if self.adapter is None else name
            raise UsageError(f"The model {shown} can't be loaded: {str(error).strip()}{hint}") from error

    def _download(self) -> None:
        def find(file: str) -> str | None:
            return cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self._hub)

        if find(SAFE_WEIGHTS_NAME) is None and (index := find(SAFE_WEIGHTS_INDEX_NAME)):
            get_checkpoint_shard_files(self.name, index, **self._hub)

    def stored_weights(self) -> Any:
        """Load the model again, as it is stored. This is for writing the result, so a stop request is not noticed."""
        options = {"dtype": self.stored_dtype, "trust_remote_code": self._config.trust_remote_code}
        return self._with_new_tokens(self._class.from_pretrained(self.name, **options, **self._hub))

    def _with_new_tokens(self, model: Any) -> Any:
        """Some tokenizers come with more tokens than their model has rows for, and those are left so."""
        tokenizer, rows = tokenizer_of(self.processor), len(model.get_input_embeddings().weight)
        if len(tokenizer) > rows and self.may_grow:
            with fork_rng(model.device):  # Each load must give the same rows.
                torch.manual_seed(0)
                model.resize_token_embeddings(len(tokenizer))
        return model

    def with_adapter(self, model: Any, is_trainable: bool) -> Any:
        """`model` is what `weights` has returned."""
        if self.adapter is None:
            return model
        if not (self.adapter / "adapter_model.safetensors").is_file():
            raise UsageError(f"{self.adapter} has no adapter_model.safetensors. Save the adapter in that format.")
        try:
            adapted = peft.PeftModel.from_pretrained(model, str(self.adapter), is_trainable=is_trainable)
        except (RuntimeError, ValueError, SafetensorError) as error:
            raise UsageError(
                f"The adapter in {self.adapter} doesn't fit {self.name}, or is damaged: {error!s:.300}"
            ) from error
        adapted.peft_config["default"].base_model_name_or_path = self.name
        return adapted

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
        return self._with_new_tokens(model)


def _has_new_tokens(adapter: Path | None, vocabulary: int) -> bool:
    """Whether the adapter trains single tokens, or has whole embeddings with a row for each of the tokenizer's."""
    settings = adapter and manifest.read_json(adapter / "adapter_config.json")
    if adapter and isinstance(settings, dict) and not settings.get("trainable_token_indices"):
        # `with_adapter` says what is wrong with the file.
        with suppress(OSError, SafetensorError), safe_open(adapter / "adapter_model.safetensors", "pt") as file:
            names = (name for name in file.keys() if "lora_" not in name)  # noqa: SIM118
            return any(file.get_slice(name).get_shape()[:1] == [vocabulary] for name in names)
    return isinstance(settings, dict) and bool(settings.get("trainable_token_indices"))


def adapter_in(model: PathLike) -> Path | None:
    folder = Path(model).expanduser()
    return folder.resolve() if (folder / "adapter_config.json").exists() else None


def base_of(adapter: Path, moved: str | None = None) -> tuple[str, str | None]:
    """The name and the revision of the adapter's base model."""
    settings = manifest.read_json(adapter / "adapter_config.json")
    name = moved or (settings.get("base_model_name_or_path") if isinstance(settings, dict) else None)
    if not isinstance(name, str) or (Path(name).is_absolute() and not Path(name).is_dir()):
        raise UsageError(f"The base model of {adapter}, {name}, is not there. {NAME_THE_BASE}")
    return name, None if moved or not isinstance(settings, dict) else settings.get("revision")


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
