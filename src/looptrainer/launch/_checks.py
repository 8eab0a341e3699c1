"""Validate a config, and the parts built from it, before the model is loaded."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

import torch
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments
from transformers.trainer_utils import has_length

from looptrainer._utils.errors import UsageError, nearest
from looptrainer.launch import _schedule
from looptrainer.launch._targets import SPECIAL, Signature, locate
from looptrainer.launch._tree import REFERENCE, Tree, children, is_interpolated, leaves, reference
from looptrainer.options import LoopOptions
from looptrainer.trainer import LoopTrainer

# In the order in which they are built. The model is last, as it takes longest to load.
PARTS = (
    "args",
    "tokenizer",
    "train_dataset",
    "eval_dataset",
    "data_collator",
    "train_dataloader",
    "eval_dataloader",
    "loss_fn",
    "compute_metrics",
    "callbacks",
    "model",
)
KEYS = (*PARTS, "adapter", "optimizer", "scheduler", "warmup", "loop_options", "trainer")
_SEVERAL = ("eval_dataset", "callbacks")
_FILLED = {"optimizer": ("params", "lr", "model"), "scheduler": _schedule.FILLED}
_TRAINER_ARGUMENTS = {
    **{name: name for name in ("model", "args", "train_dataset", "eval_dataset", "data_collator")},
    **{name: name for name in ("compute_metrics", "callbacks", "loop_options", "tokenizer")},
    "processing_class": "tokenizer",
}
_WITHOUT_LABEL_PADDING = "transformers.DataCollatorWithPadding", "transformers.DataCollatorForLanguageModeling"
# The arguments that each part takes the place of.
_REPLACED = {
    "optimizer": ("learning_rate", "weight_decay", "optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon"),
    "scheduler": ("lr_scheduler_type", "lr_scheduler_kwargs"),
    "warmup": ("warmup_steps", "warmup_ratio"),
}


def used_keys(written: Tree, resolved: Tree, extra: Collection[str]) -> Tree:
    """Return the known top-level keys with their values. Any other key is refused unless an interpolation uses it."""
    known = (*KEYS, *extra)
    for key in resolved:
        if key not in known and not is_interpolated(key, written):
            hint = nearest(str(key), known) or f" The keys are {', '.join(known)}."
            raise UsageError(f"{key} is not a key of the config, and no interpolation uses it.{hint}")
    return {key: value for key, value in resolved.items() if key in known and value is not None}


def trainer_class(config: Tree) -> Any:
    kind = locate(config.get("trainer", {}).get("_target_", "looptrainer.LoopTrainer"), "trainer")
    if not (inspect.isclass(kind) and issubclass(kind, Trainer)):
        raise UsageError("trainer._target_ must be a subclass of transformers.Trainer, such as trl.SFTTrainer.")
    return kind


def arguments_class(config: Tree) -> Any:
    """The class for `args`: its `_target_`, or else the one that the trainer's signature asks for."""
    if "_target_" in config.get("args", {}):
        return locate(config["args"]["_target_"], "args")
    trainer = trainer_class(config)
    if issubclass(trainer, Seq2SeqTrainer):  # It needs more than its annotation says.
        return Seq2SeqTrainingArguments
    signature = Signature(trainer)
    kinds = signature.kinds("args") if "args" in signature.parameters else []
    return next((k for k in kinds if inspect.isclass(k) and issubclass(k, TrainingArguments)), TrainingArguments)


def check(config: Tree, overridden_stages: Collection[str]) -> None:
    """Raise `UsageError` at the config's first mistake. `overridden_stages` are the parts that a subclass builds."""
    for key, node in config.items():
        fits = isinstance(node, dict) or (key in PARTS[1:] and reference(node))
        if (
            key in KEYS
            and key not in overridden_stages
            and not (fits or (key == "callbacks" and isinstance(node, list)))
        ):
            raise UsageError(f"{key} must be a {'list' if key == 'callbacks' else 'dict'}, not {node!r:.80}.")
    for needed in (["model"], ["train_dataset", "train_dataloader"]):
        if not any(key in config or key in overridden_stages for key in needed):
            raise UsageError(f"The config has no {' or '.join(needed)}. Add one, with a _target_.")
    _check_settings(config)
    _check_padding(config, overridden_stages)
    for key, node in config.items():
        if key in ("args", "trainer", "warmup", "loop_options"):
            _check_nested(children(node, key))
            continue
        if key in KEYS and key not in overridden_stages:
            _require_targets(key, node)
        _check_nested([(key, node)])
    _check_references(config, {*config, *overridden_stages, "args"} - {"adapter", "warmup", "trainer", "loop_options"})


def batch_sizes(parts: dict[str, Any]) -> dict[str, int]:
    """The batch size arguments that the config's dataloaders fix. `Trainer` weighs evaluation batches by them."""
    loaders = {f"per_device_{split}_batch_size": parts[f"{split}_dataloader"] for split in ("train", "eval")}
    return {name: each.batch_size for name, each in loaders.items() if each is not None and each.batch_size}


def check_built(config: Tree, parts: dict[str, Any]) -> None:
    """Check what can be told only once the parts are built."""
    loss_fn, loader = parts["loss_fn"], parts["train_dataloader"]
    if isinstance(loss_fn, torch.nn.modules.loss._Loss) and loss_fn.reduction in ("sum", "none"):
        raise UsageError(
            f"loss_fn.reduction is {loss_fn.reduction}, but the loop weighs a batch's mean. Remove that key."
        )
    if isinstance(loss_fn, torch.nn.Module) and any(each.requires_grad for each in loss_fn.parameters()):
        raise UsageError("loss_fn has parameters that no optimizer would train. Put them in the model, or freeze them.")
    for key in ("train_dataloader", "eval_dataloader"):
        if parts[key] is not None and not isinstance(parts[key], torch.utils.data.DataLoader):
            raise UsageError(f"{key} must be a DataLoader, not a {type(parts[key]).__name__}.")
    for name, size in batch_sizes(parts).items():
        if config["args"].get(name, size) != size:
            raise UsageError(f"args.{name} would have no effect, as the dataloader's batch_size is {size}. Remove it.")
    has_epochs = has_length(parts["train_dataset"] if loader is None else loader)
    if not (has_epochs or config.get("loop_options", {}).get("epoch_length")):
        _schedule.Warmup(**config.get("warmup", {})).updates(max_steps=0, per_epoch=None)


def _require_targets(key: str, node: Any) -> None:
    several = key in _SEVERAL and (isinstance(node, list) or all(isinstance(v, dict | None) for v in node.values()))
    for name, each in children(node, key) if several else [(key, node)]:
        if not (reference(each) or each is None or (isinstance(each, dict) and "_target_" in each)):
            close = [n for n in each if nearest(str(n), ["_target_"])] if isinstance(each, dict) else []
            raise UsageError(f"{name} has no _target_." + "".join(f" Is {name}.{n} meant for it?" for n in close[:1]))


def _check_nested(nodes: list[tuple[str, Any]]) -> None:
    for key, node in nodes:
        if isinstance(node, dict) and "_target_" in node:
            Signature(locate(node["_target_"], key)).check(node, key, _FILLED.get(key, ()))
            if node.get("_recursive_") is False:
                continue
        _check_nested(children(node, key))


def restore_no_strategies(config: Tree) -> None:
    """Turn a false strategy back into the word, as YAML reads `save_strategy: no` as a boolean."""
    if isinstance(args := config.get("args"), dict):
        args.update({name: "no" for name, value in args.items() if value is False and str(name).endswith("_strategy")})


def _check_settings(config: Tree) -> None:
    args, trainer = config.setdefault("args", {}), config.get("trainer", {})
    Signature(arguments_class(config)).check(args, "args", partial=True)
    if not isinstance(args.get("output_dir"), str) or reference(args["output_dir"]) or not args["output_dir"]:
        raise UsageError("The config has no args.output_dir. Name a folder for the run.")
    for name in ("hub_token", "push_to_hub_token"):
        if args.get(name):
            raise UsageError(f"args.{name} would be stored in every checkpoint. Log in, or set HF_TOKEN instead.")
    if args.get("resume_from_checkpoint"):
        raise UsageError("args.resume_from_checkpoint is not used. Go on with --resume DIR.")
    for name in trainer.keys() & _TRAINER_ARGUMENTS.keys():
        raise UsageError(f"trainer.{name} belongs at the top of the config, as {_TRAINER_ARGUMENTS[name]}.")
    Signature(trainer_class(config)).check(trainer, "trainer", _TRAINER_ARGUMENTS)
    for key, kind in (("loop_options", LoopOptions), ("warmup", _schedule.Warmup)):
        if special := config.get(key, {}).keys() & set(SPECIAL):
            raise UsageError(f"{key} takes plain keys. Remove its {min(special)}.")
        Signature(kind).check(config.get(key, {}), key)
        try:
            kind(**config.get(key, {}))
        except ValueError as error:
            raise UsageError(str(error).replace("LoopOptions.", "loop_options.")) from None
    _check_clashes(config, args)


def _check_clashes(config: Tree, args: Tree) -> None:
    for part, names in _REPLACED.items():
        values = [value for _, value in leaves(config.get(part, {}))]
        for name in (name for name in names if part in config and name in args):
            handed_on = name == "learning_rate" and "lr" not in config[part]
            if not handed_on and (part == "warmup" or args[name] not in values):
                raise UsageError(f"args.{name} would have no effect, as the config has its own {part}. Set it there.")
    if "warmup" in config and (explicit := _schedule.explicit_warmup_key(config.get("scheduler", {}))):
        raise UsageError(f"warmup would have no effect, as scheduler.{explicit} is given. Remove one of them.")
    warms = any([*config.get("warmup", {}).values(), *map(args.get, _REPLACED["warmup"])])
    if warms and str(config.get("scheduler", {}).get("_target_")).endswith(".ReduceLROnPlateau"):
        raise UsageError("ReduceLROnPlateau steps after evaluations, so it can't follow a warm-up. Remove one of them.")
    for kind in ("train", "eval"):
        taken = any(f"${{built:{kind}_dataset" in str(value) for _, value in leaves(config.get(f"{kind}_dataloader")))
        if f"{kind}_dataloader" in config and f"{kind}_dataset" in config and not taken:
            raise UsageError(
                f"{kind}_dataset would have no effect, as there is a {kind}_dataloader. Remove it, or give the "
                f"dataloader ${{built:{kind}_dataset}}."
            )


def _check_padding(config: Tree, overridden_stages: Collection[str]) -> None:
    """The usual collators can't pad the labels of `load_examples`. Another trainer or a subclass may."""
    targets = {key: node.get("_target_") if isinstance(node, dict) else node for key, node in config.items()}
    if targets.get("train_dataset") != "looptrainer.finetune.load_examples" or "train_dataloader" in config:
        return
    if {"trainer", "train_dataset", "train_dataloader", "data_collator"} & set(overridden_stages):
        return
    collator = targets.get("data_collator")
    cannot_pad = collator in _WITHOUT_LABEL_PADDING if collator else trainer_class(config) in (Trainer, LoopTrainer)
    if cannot_pad and config["args"].get("per_device_train_batch_size") != 1:
        raise UsageError(
            "The labels of load_examples have to be padded. Give a data_collator with the _target_ "
            "transformers.DataCollatorForSeq2Seq and a tokenizer, or none and the trainer trl.SFTTrainer."
        )


def _check_references(config: Tree, built: set[str]) -> None:
    for key, value in leaves(config):
        if not (isinstance(value, str) and (found := REFERENCE.search(value))):
            continue
        if not reference(value):
            raise UsageError(f"{key}: {found[0]} must be the whole value, as it is not text.")
        in_scheduler, name = key.startswith("scheduler."), found[2].partition(".")[0]
        known = built - {"scheduler", "optimizer"} | ({"optimizer"} if in_scheduler else set())
        if found[1] == "plan" and not in_scheduler:
            raise UsageError(f"{key}: the plan is known only to the scheduler. Read run.plan in a phase instead.")
        if name not in (choices := sorted(known) if found[1] == "built" else list(_schedule.PLAN)):
            raise UsageError(f"{key}: {found[0]} is not one of {', '.join(choices)}.{nearest(name, choices)}")
