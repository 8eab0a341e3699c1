"""Show Trainer the model inside a wrapper. It reads `forward`'s signature, and a wrapper's is `*args, **kwargs`."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel
from transformers.utils.generic import can_return_loss, find_labels

from looptrainer._utils.models import saves_adapter, uncompiled

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def _named_parameters(model: Any) -> list[str]:
    if isinstance(model, torch.jit.ScriptModule):  # Its `forward` has no signature.
        return []
    parameters = inspect.signature(model.forward).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _takes_any_keyword(model: Any) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(model.forward).parameters.values())


def _wrapped_by(model: Any) -> Any:
    """The module that `model` hands its batch on to, if it is a wrapper."""
    if uncompiled(model) is not model:
        return uncompiled(model)
    if saves_adapter(model):
        return model.get_base_model()
    if not isinstance(model, torch.nn.Module) or isinstance(model, (PreTrainedModel, torch.jit.ScriptModule)):
        return None
    if not _takes_any_keyword(model) or any(
        "label" in name or name == "return_loss" for name in _named_parameters(model)
    ):
        return None
    children = [each for each in model.children() if not isinstance(each, torch.jit.ScriptModule)]
    with_labels = [each for each in children if find_labels(type(innermost(each)))]
    candidates = with_labels or ([] if _named_parameters(model) else children)
    # Beside a teacher, the student is the one that is trained.
    trained = [each for each in candidates if any(parameter.requires_grad for parameter in each.parameters())]
    return next(iter(trained or candidates), None)


def _layers(model: Any) -> list[Any]:
    inner = _wrapped_by(model)
    return [model] if inner is None else [model, *_layers(inner)]


def innermost(model: Any) -> Any:
    return _layers(model)[-1]


def look_inside_wrappers(trainer: LoopTrainer) -> None:
    """After Trainer's constructor: correct what it has concluded from the outermost `forward`."""
    model = innermost(trainer.model)
    if model is trainer.model:
        return
    if trainer.args.label_names is None and not trainer.label_names:
        trainer.label_names = find_labels(type(model))
    trainer.can_return_loss = trainer.can_return_loss or can_return_loss(type(model))
    if getattr(trainer, "model_accepts_loss_kwargs", False):  # It is there from 4.46.
        trainer.model_accepts_loss_kwargs = bool(getattr(model, "accepts_loss_kwargs", _takes_any_keyword(model)))


def add_inner_columns(trainer: LoopTrainer) -> None:
    """Have `remove_unused_columns` keep the columns that the model inside a wrapper takes."""
    columns: Any = trainer._signature_columns
    inner = [
        name for layer in _layers(trainer.model)[1:] if not saves_adapter(layer) for name in _named_parameters(layer)
    ]
    columns += [name for name in dict.fromkeys(inner) if name not in columns]


def keys_to_ignore(trainer: LoopTrainer, given: list[str] | None) -> list[str] | None:
    """Trainer takes them from the model's `config`, which a wrapper may not have. They name the cache, for one."""
    if given is not None or hasattr(trainer.model, "config"):
        return given
    return getattr(getattr(innermost(trainer.model), "config", None), "keys_to_ignore_at_inference", None)
