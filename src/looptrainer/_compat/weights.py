"""The names that transformers saves weights under, and the tensors that wrappers keep them in."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers.trainer
from transformers import PreTrainedModel

from looptrainer._compat.deepspeed import engine_updates
from looptrainer._compat.features import FEATURES

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


Tensors = dict[str, Any]


def load_without_code(path: Path) -> Any:
    """Load a pickled file without running code. From 4.52 transformers refuses a torch where that is unsafe."""
    getattr(transformers.trainer, "check_torch_load_is_safe", lambda: None)()
    return torch.load(path, "cpu", weights_only=True)


def converted_weights(model: Any, saved: Tensors, model_names: Collection[str]) -> Iterator[Tensors]:
    """Yield each way to map `saved` to the model's tensors, the likeliest first and the unconverted file last.

    From 4.52 `save_pretrained` gives multimodal models their older names. From 5.0 it also splits, joins and
    transposes tensors, by the conversions that the model was loaded with or else by those of its family.
    """
    if isinstance(model, PreTrainedModel) and FEATURES.weight_converters:
        of_family = import_module("transformers.conversion_mapping").get_model_conversion_mapping
        loaded_with = getattr(model, "_weight_conversions", None)
        for conversions in (loaded_with, of_family(model, add_legacy=False), of_family(model)):
            if conversions is not None:
                try:
                    yield _convert(model, saved, model_names, copy.deepcopy(conversions))
                except (RuntimeError, ValueError, KeyError, IndexError):
                    continue  # The file was not written with these, and the caller will name what doesn't fit.
    elif renamings := getattr(model, "_checkpoint_conversion_mapping", None):
        yield {_renamed(name, renamings): value for name, value in saved.items()}
    yield saved


def _renamed(name: str, renamings: Mapping[str, str]) -> str:
    return next((re.sub(old, new, name) for old, new in renamings.items() if re.search(old, name)), name)


def _convert(model: Any, saved: Tensors, model_names: Collection[str], conversions: list[Any]) -> Tensors:
    loading = import_module("transformers.core_model_loading")
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    result: Tensors = {}
    sources: dict[str, list[tuple[str, str]]] = {}
    known = dict.fromkeys(model_names, True)
    for name in sorted(saved, key=loading.dot_natural_key):  # Experts are stacked in this order.
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if target not in known and name in known:
            result[name] = saved[name]
        elif pattern is None:
            result[target] = saved[name]
        else:
            sources.setdefault(target, []).append((name, pattern))
    for target, parts in sources.items():
        converter = copy.deepcopy(next(each for each in reversed(converters) if parts[0][1] in each.source_patterns))
        for name, pattern in parts:
            converter.add_tensor(target, name, pattern, saved[name])
        made = converter.convert(target, model=model, config=model.config)
        made = made[0] if isinstance(made, tuple) else made  # 5.0 returns its errors beside the tensors.
        result |= {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
    return result


def shards_weights(trainer: LoopTrainer) -> bool:
    """Whether each process holds only a part of each weight."""
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None) if engine_updates(trainer) else None
    by_loading = getattr(trainer, "is_distributed_loading_by_transformers", False)
    return bool(trainer.is_fsdp_enabled or by_loading or (plugin is not None and plugin.zero_stage == 3))


def engine_loads_weights(trainer: LoopTrainer) -> bool:
    """Whether Trainer leaves a checkpoint's weights to FSDP, DeepSpeed, tensor parallelism or SageMaker."""
    sagemaker = transformers.trainer.is_sagemaker_mp_enabled()  # type: ignore[attr-defined]
    by_tensor = (getattr(trainer.model, "tp_size", None) or 1) > 1
    return bool(engine_updates(trainer) or sagemaker or by_tensor or shards_weights(trainer))
