"""Describe a session's set-up, so that a saved state is loaded only into a session that matches it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any

from looptrainer._utils.adapters import adapter_settings
from looptrainer._utils.models import configuration_of, core_model, uncompiled
from looptrainer._utils.optimizers import bare_optimizer

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_ARGUMENTS = [
    *("per_device_train_batch_size", "max_grad_norm", "bf16", "fp16", "label_smoothing_factor", "neftune_noise_alpha"),
    *("optim", "optim_args", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio"),
]
# These say where a model came from and how it was last used, and change nothing that it computes.
_IGNORED_KEYS = {
    *("_name_or_path", "name_or_path", "transformers_version", "architectures", "use_cache", "dtype", "torch_dtype"),
    *("base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping", "problem_type"),
}
_MOST_SHOWN = 12

Identity = dict[str, str]


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    return sorted(value) if isinstance(value, (set, frozenset)) else type(value).__name__


def flattened(prefix: str, values: Mapping[Any, Any]) -> Identity:
    """Flatten nested settings into dotted keys with JSON values."""
    result: Identity = {}
    for name, value in values.items():
        if name in _IGNORED_KEYS:
            continue
        if isinstance(value, Mapping) and name != "lr_scheduler_kwargs":
            result |= flattened(f"{prefix}{name}.", value)
        else:
            result[f"{prefix}{name}"] = json.dumps(value, default=_plain)
    return result


def identity(trainer: LoopTrainer, declared: list[dict[str, Any]]) -> Identity:
    """Describe a session that has not trained yet. `declared` has the optimizer's settings for each group."""
    model, core, args = uncompiled(trainer.model), core_model(trainer), vars(trainer.args)
    parameters = {
        name: f"{'trained' if p.requires_grad else 'frozen'} {p.dtype} {list(p.shape)}"
        for name, p in model.named_parameters()
    }
    groups = {str(index): settings for index, settings in enumerate(declared)}
    described = {
        "trainer": type(trainer).__name__,
        "model": type(uncompiled(core)).__name__,
        "device": trainer.args.device.type,
        "max_steps": trainer.state.max_steps,
        "unpad": trainer.loop_options.unpad,
        "args": {name: args[name] or None for name in _ARGUMENTS if name in args},
        "optimizer": {"class": type(bare_optimizer(trainer.optimizer)).__name__, **groups},
        "scheduler": type(trainer.lr_scheduler).__name__,
        "config": configuration_of(core),
        "adapter": adapter_settings(model),
        "parameter": parameters,
    }
    return flattened("", described)


def require_same(saved: Identity, current: Identity, source: str) -> None:
    """Raise `ValueError` with a list of the differences, if there are any.

    A setting that only one side has is ignored, as another release of a library may have added it. A parameter that
    only one side has is a difference.
    """
    keys = (key for key in saved | current if (key in saved and key in current) or key.startswith("parameter."))
    lines = [
        f"  {key}: saved {saved.get(key, 'absent')}, here {current.get(key, 'absent')}"
        for key in keys
        if saved.get(key) != current.get(key)
    ]
    if lines:
        more = [f"  and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
        raise ValueError("\n".join([f"{source} doesn't fit this session. These differ:", *lines[:_MOST_SHOWN], *more]))
