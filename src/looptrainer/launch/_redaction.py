"""Keep a config's private values out of the files that the trainer writes."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from looptrainer import compat
from looptrainer._utils.errors import UsageError
from looptrainer._utils.models import configuration_of, core_model
from looptrainer._utils.modules import leaves
from looptrainer.launch._secrets import occurs_in
from looptrainer.launch._targets import Signature
from looptrainer.trainer import LoopTrainer

_PLACEHOLDER = "<withheld>"
# A saved model or tokenizer can't be loaded without these, and its class's signature doesn't always name them.
_DESCRIBES_THE_MODEL = ("name_or_path", "dtype", "_tokens", "_file", "_side", "template", "implementation")
_SPECIAL_TOKENS = tuple(f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


def _redacted(value: Any, private: Collection[str]) -> Any:
    if type(value) is str:
        return _PLACEHOLDER if any(occurs_in(text, value) for text in private) else value
    if type(value) is dict:
        return {key: _redacted(each, private) for key, each in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(_redacted(each, private) for each in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and "__dict__" in dir(value):
        return _rebuilt(type(value), _redacted(vars(value), private))
    return value


def _rebuilt(kind: type, attributes: Mapping[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(attributes)
    return made


def redact_arguments(args: Any, private: Collection[str]) -> None:
    """Trainer pickles its arguments into each checkpoint, and trackers log `to_dict`. Both now withhold `private`.

    The object keeps its values, for the code that uses them. It is unpickled as the class that it had.
    """
    plain = type(args)
    methods = {
        "to_dict": lambda self: _redacted(plain.to_dict(self), private),
        "__reduce_ex__": lambda self, protocol: (copy.copy, (_rebuilt(plain, _redacted(vars(self), private)),)),
        "__copy__": lambda self: _rebuilt(type(self), vars(self)),
        "__deepcopy__": lambda self, memo: _rebuilt(type(self), copy.deepcopy(dict(vars(self)), memo)),
    }
    if _has_private(list(vars(args).values()), private):
        args.__class__ = type(plain.__name__, (plain,), methods)


def _has_private(value: Any, private: Collection[str]) -> bool:
    parts = (
        vars(each) if dataclasses.is_dataclass(each) and not isinstance(each, type) else each for each in leaves(value)
    )
    return any(occurs_in(text, each) for each in leaves(list(parts)) if type(each) is str for text in private)


def _undeclared_private_keys(owner: Any, settings: dict[str, Any], private: Collection[str]) -> list[str]:
    declared = Signature(type(owner)).parameters
    unknown = (
        key for key in settings if key not in declared and not key.endswith(_DESCRIBES_THE_MODEL + _SPECIAL_TOKENS)
    )
    return [key for key in unknown if _has_private(settings[key], private)]


def redact_model_files(trainer: LoopTrainer, private: Collection[str]) -> None:
    """Keep `private` out of the tokenizer's and the model's configs, which save any keyword that they were given."""
    tokenizer, model = compat.tokenizer(trainer), core_model(trainer)
    saved_keywords = vars(tokenizer).get("init_kwargs", {}) if tokenizer is not None else {}
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        usual = {tokenizer.special_tokens_map.get(name) for name in _SPECIAL_TOKENS}
        if _has_private([token for token in tokenizer.all_special_tokens if token not in usual], private):
            raise UsageError(
                "The tokenizer has taken a private value for a special token, and would save it. Give the Hub's "
                "token under the key `token`, or set HF_TOKEN."
            )
    for key in _undeclared_private_keys(tokenizer, saved_keywords, private) if saved_keywords else ():
        del saved_keywords[key]
    if (settings := configuration_of(model)) and (
        undeclared := _undeclared_private_keys(model.config, settings, private)
    ):
        known = type(model.config)().to_dict() if compat.has_default_configuration(model) else {}
        if undeclared := [key for key in undeclared if key not in known]:
            raise UsageError(
                f"The model's {undeclared[0]} is a secret or comes from the environment, and would be saved in its "
                "config.json. Keep it out of the model's configuration or, if it is no secret, give it as an override."
            )
