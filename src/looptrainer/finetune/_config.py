"""`FinetuneConfig`. The command's options are made from its fields, so this module doesn't import torch."""

from __future__ import annotations

import codecs
import math
import os
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from looptrainer._utils.errors import UsageError, nearest

ROLES: tuple[str, ...] = ("text", "prompt", "completion", "context", "system", "messages", "tools", "image")
ROLES += ("history", "reasoning", "verdict", "chosen", "rejected")
PathLike = str | os.PathLike[str]


class FieldType(NamedTuple):
    """The values that a config field accepts.

    Attributes:
        wanted: Their description, for the error message.
        holds: Tells whether a value is one of them.
        parsing: `argparse`'s keywords for the field's option.
    """

    wanted: str
    holds: Callable[[Any], bool]
    parsing: Mapping[str, Any] = {}


def _is_name(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike)) and bool(os.fspath(value).strip())


def _is_token(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_encoding(value: Any) -> bool:
    try:
        return isinstance(value, str) and codecs.lookup(value)._is_text_encoding
    except LookupError:
        return False


def _is_template(value: Any) -> bool:
    try:
        fields = [each[1:] for each in string.Formatter().parse(value) if each[1] is not None]
    except (TypeError, ValueError):
        return False
    return bool(fields) and all(name and not spec and not conversion for name, spec, conversion in fields)


def _number(wanted: str, holds: Callable[[float], bool]) -> FieldType:
    def check(value: Any) -> bool:
        return type(value) in (int, float) and math.isfinite(value) and holds(value)

    return FieldType(wanted, check, {"type": float, "metavar": "X"})


def _whole(least: int) -> FieldType:
    wanted = f"a whole number, {least} or more"
    return FieldType(wanted, lambda value: type(value) is int and least <= value < 2**32, {"type": int, "metavar": "N"})


def _choice(*choices: str) -> FieldType:
    return FieldType(f"one of {', '.join(choices)}", lambda value: value in choices, {"choices": choices})


def _several(wanted: str, holds: Callable[[Any], bool], least: int = 1, **parsing: Any) -> FieldType:
    return FieldType(wanted, lambda values: len(values) >= least and all(map(holds, values)), {"nargs": "+", **parsing})


SWITCH = FieldType("True or False", lambda value: isinstance(value, bool))
MAPPING = FieldType("a dict", lambda value: isinstance(value, Mapping) and all(isinstance(key, str) for key in value))
_NAME = FieldType("a name or a path", _is_name, {"metavar": "NAME"})
_TEXT = FieldType("a text that is not empty", lambda value: isinstance(value, str) and bool(value), {"metavar": "NAME"})
_ANY_TEXT = FieldType("a text", lambda value: isinstance(value, str), {"metavar": "TEXT"})
_NAMES = _several("a name or a path, or a list of them", _is_name, metavar="NAME")
_POSITIVE = _number("a number above 0", lambda value: value > 0)
_NOT_NEGATIVE = _number("a number, 0 or more", lambda value: value >= 0)
_SHARE = _number("a number from 0 to below 1", lambda value: 0 <= value < 1)
# A shell makes it hard to type a line break.
_FREE_TEXT = {"metavar": "TEXT", "type": lambda text: text.replace("\\n", "\n")}
_SCHEDULES = "linear", "cosine", "cosine_with_restarts", "polynomial", "inverse_sqrt", "constant"
_TRACKERS = "tensorboard", "wandb"
_OTHER_NAMES = {
    "lr": "learning_rate",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "lr_scheduler_type": "scheduler",
    "gradient_checkpointing": "activation_checkpointing",
    "model_name_or_path": "model",
    "rank": "lora_rank",
}


def _about(group: str, kind: FieldType, text: str, fixed: bool = True) -> dict[str, Any]:
    """A field's metadata. A `fixed` field can't be changed once the run has a checkpoint."""
    return {"group": group, "kind": kind, "help": text, "fixed": fixed}


def _option(default: Any, group: str, kind: FieldType, text: str, fixed: bool = True) -> Any:
    return field(default=default, metadata=_about(group, kind, text, fixed))


def _secret(text: str) -> Any:
    return field(default=None, repr=False, metadata=_about("secret", _TEXT, text, fixed=False))


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig:
    """What a `FinetuneJob` trains, on what, and how.

    A wrong type or value raises `ValueError` here. Paths are relative to the working folder at `start()`.

    Args:
        model: A model's name on the Hub, its folder, or the folder of an adapter to go on from.
        data: JSONL, JSON, CSV, TSV, Parquet, Excel or text files, a folder, or a Hub dataset.
        output_dir: The folder for the model, checkpoints and metrics (default: runs/MODEL-DATA).
        restart: Begin a new run, and move the folder's earlier one into a subfolder.
        extend: Let a resumed run be more than twice as long as it was planned.
        merge: Write the merged model too.
        keep_best: Write the model that had the lowest evaluation loss, and not the last one.
        early_stopping: Stop after this many evaluations in a row without a new lowest loss.
        logging_steps: Steps between two entries in the metrics.
        eval_steps: Steps between evaluations (default: a tenth of the run, at least 10).
        save_steps: Steps between checkpoints; the best and the last two are kept.
        report_to: Where else to log: tensorboard, wandb or both.
        wandb_project: The project on W&B.
        objective: `sft` imitates the answers, `dpo` learns from pairs and `kto` from verdicts; `auto` goes by the rows.
        subset: A Hub dataset's subset.
        split: The split to train on (default: train).
        eval_data: The data to evaluate on.
        eval_split: The split to evaluate on.
        evaluate: Evaluate, on rows held out if there are no others.
        columns: The column for any of text, prompt, completion, context, system, messages, tools, image, history,
            reasoning, verdict, chosen, rejected, in place of detection.
        ignore: Columns, or keys of turns, to leave out although they change what a row means.
        prompt_template: Builds the prompt from columns, as in "{context}\\n\\nQuestion: {question}".
        system_prompt: The system prompt for each row that has none of its own.
        chat_template_kwargs: Keywords for the chat template, such as enable_thinking.
        cache: Keep the tokenized rows for the next start.
        encoding: The files' encoding (default: UTF-8, UTF-16 or Windows-1252, as found).
        chat_template: A Jinja file in place of the model's template, or 'none' to join the texts.
        completions_only: Learn the assistant's turns only.
        max_length: The most tokens in an example (default: 2048, or the model's limit if that is lower).
        packing: Fill each row up to max_length with several examples.
        data_collator: A function that makes a batch of a list of examples.
        revision: The model's branch, tag or commit on the Hub.
        trust_remote_code: Run the code that comes with the model.
        processor_options: Keywords for loading the tokenizer or processor.
        method: `lora` trains an adapter, and `full` all weights.
        load_in_4bit: Quantise the frozen weights with bitsandbytes.
        precision: Auto, bf16, fp16 or fp32; auto is bf16 or fp16 on a GPU, else fp32.
        activation_checkpointing: Recompute activations, to use less memory and more time.
        unpad: Skip padding wherever that gives the same gradient.
        tune_vision: Train a vision model's image encoder and connector.
        tune_language: Train the language model.
        new_tokens: Texts to add to the tokenizer as one token each, whose embeddings are trained.
        fsdp: Shard the model over the processes.
        tune_embeddings: Train the embeddings and the output layer in full, beside the adapter.
        lora_rank: The adapter's rank.
        lora_alpha: The adapter's scale times its rank (default: twice the rank).
        lora_dropout: Dropout on the adapter's input.
        target_modules: Layers to adapt.
        tune_attention: Adapt the target layers that are in attention modules.
        tune_mlp: Adapt the other target layers.
        use_rslora: Divide alpha by the square root of the rank.
        use_loftq: Begin with an adapter that makes up for 4-bit rounding.
        epochs: Passes over the data (default: 1).
        max_steps: Updates, in place of epochs.
        batch_size: Rows in a micro-batch, on each process.
        gradient_accumulation_steps: Micro-batches in an update.
        learning_rate: The peak rate (default: 2e-4 for LoRA, else 2e-5; for DPO and KTO, 5e-5 and 1e-6).
        beta: How close DPO and KTO stay to the model that they begin with.
        warmup_ratio: The warm-up's share of the run (default: none).
        warmup_steps: Updates of warm-up, in place of a ratio.
        optimizer: Any name that TrainingArguments takes as optim.
        scheduler: The learning rate schedule.
        weight_decay: Weight decay, which is not applied to biases or norms.
        max_grad_norm: The norm to clip to; 0 for no clipping.
        seed: The seed for the held-out rows, the adapter, the order and dropout.
        hub_token: The token for the Hub (default: HF_TOKEN, or the stored login).
        wandb_token: The token for W&B (default: WANDB_API_KEY, or the stored login).
    """

    model: PathLike = field(metadata=_about("main", _NAME, "a model's name on the Hub, or its or an adapter's folder"))
    # A resume compares a digest of the examples and not this path, so a file may be moved or saved in another way.
    data: PathLike | Sequence[PathLike] = field(
        metadata=_about(
            "main", _NAMES, "JSONL, JSON, CSV, TSV, Parquet, Excel or text files, a folder, or a Hub dataset", False
        )
    )
    output_dir: PathLike | None = _option(
        None, "output", _NAME, "the folder for the model, checkpoints and metrics (default: runs/MODEL-DATA)", False
    )
    restart: bool = _option(
        False, "output", SWITCH, "begin a new run, and move the earlier one into a subfolder", False
    )
    extend: bool = _option(False, "output", SWITCH, "let a resumed run be more than twice as long as planned", False)
    merge: bool = _option(False, "output", SWITCH, "write the merged model too", False)
    keep_best: bool = _option(True, "output", SWITCH, "write the model with the lowest evaluation loss", False)
    early_stopping: int | None = _option(
        None, "output", _whole(1), "stop after N evaluations in a row without a new lowest loss", False
    )
    logging_steps: int = _option(1, "output", _whole(1), "steps between two entries in the metrics", False)
    eval_steps: int | None = _option(
        None, "output", _whole(1), "steps between evaluations (default: a tenth of the run, at least 10)", False
    )
    save_steps: int = _option(
        100, "output", _whole(1), "steps between checkpoints; the best and the last two are kept", False
    )
    report_to: str | Sequence[str] = _option(
        (),
        "output",
        _several("tensorboard, wandb or a list of them", lambda value: value in _TRACKERS, 0, choices=_TRACKERS),
        "where else to log",
        False,
    )
    wandb_project: str | None = _option(None, "output", _TEXT, "the project on W&B", False)

    objective: str = _option(
        "auto", "data", _choice("auto", "sft", "dpo", "kto"), "auto is dpo for pairs, kto for verdicts, else sft"
    )
    subset: str | None = _option(None, "data", _TEXT, "a Hub dataset's subset", False)
    split: str | None = _option(None, "data", _TEXT, "the split to train on (default: train)", False)
    eval_data: PathLike | Sequence[PathLike] | None = _option(None, "data", _NAMES, "the data to evaluate on", False)
    eval_split: str | None = _option(None, "data", _TEXT, "the split to evaluate on", False)
    evaluate: bool = _option(True, "data", SWITCH, "evaluate, on rows held out if there are no others", False)
    columns: Mapping[str, str] | None = _option(
        None, "data", MAPPING, f"the column for any of {', '.join(ROLES)}, in place of detection", False
    )
    ignore: str | Sequence[str] = _option(
        (),
        "data",
        _several("a name or a list of names", _TEXT.holds, 0, metavar="NAME"),
        "columns, or keys of turns, to leave out although they change what a row means",
        False,
    )
    prompt_template: str | None = _option(
        None,
        "data",
        FieldType("a text with columns' names in braces, as in '{context} {question}'", _is_template, _FREE_TEXT),
        "builds the prompt from columns, as in '{context}\\n\\nQuestion: {question}'",
        False,
    )
    system_prompt: str | None = _option(None, "data", _ANY_TEXT, "for each row that has none of its own", False)
    chat_template_kwargs: Mapping[str, Any] | None = _option(
        None, "data", MAPPING, "keywords for the chat template, such as enable_thinking=false", False
    )
    cache: bool = _option(True, "data", SWITCH, "keep the tokenized rows for the next start", False)
    encoding: str | None = _option(
        None,
        "data",
        FieldType("an encoding such as cp1251", _is_encoding, {"metavar": "NAME"}),
        "of the files (default: UTF-8, UTF-16 or Windows-1252, as found)",
        False,
    )
    chat_template: PathLike | None = _option(
        None, "data", _NAME, "a Jinja file in place of the model's template, or 'none' to join the texts", False
    )
    completions_only: bool = _option(True, "data", SWITCH, "learn the assistant's turns only")
    max_length: int | None = _option(
        None, "data", _whole(2), "the most tokens in an example (default: 2048, or the model's limit if that is lower)"
    )
    packing: bool = _option(False, "data", SWITCH, "fill each row up to max_length with several examples")
    data_collator: Callable[[list[dict[str, Any]]], Any] | str | None = _option(
        None,
        "data",
        FieldType("a function, or 'module:name'", lambda v: callable(v) or _TEXT.holds(v), {"metavar": "MODULE:NAME"}),
        "a function that makes a batch of a list of examples",
        False,
    )

    revision: str | None = _option(None, "model", _TEXT, "the model's branch, tag or commit on the Hub")
    trust_remote_code: bool = _option(False, "model", SWITCH, "run the code that comes with the model", False)
    processor_options: Mapping[str, Any] | None = _option(
        None, "model", MAPPING, "keywords for loading the tokenizer or processor"
    )
    method: str = _option("lora", "model", _choice("lora", "full"), "train an adapter, or all weights")
    load_in_4bit: bool = _option(False, "model", SWITCH, "quantise the frozen weights with bitsandbytes")
    precision: str = _option(
        "auto", "model", _choice("auto", "bf16", "fp16", "fp32"), "auto is bf16 or fp16 on a GPU, else fp32", False
    )
    activation_checkpointing: bool = _option(False, "model", SWITCH, "use less memory and more time", False)
    unpad: bool = _option(True, "model", SWITCH, "skip padding wherever that gives the same gradient", False)
    tune_vision: bool = _option(True, "model", SWITCH, "train a vision model's image encoder and connector")
    tune_language: bool = _option(True, "model", SWITCH, "train the language model")
    new_tokens: str | Sequence[str] = _option(
        (), "model", _several("a text or a list of texts", _is_token, 0, metavar="TEXT"), "to add and to train"
    )
    fsdp: bool = _option(False, "model", SWITCH, "shard the model over the processes")

    lora_rank: int = _option(16, "LoRA", _whole(1), "the adapter's rank")
    lora_alpha: float | None = _option(None, "LoRA", _POSITIVE, "its scale times its rank (default: twice the rank)")
    lora_dropout: float = _option(0.0, "LoRA", _SHARE, "dropout on its input")
    target_modules: str | Sequence[str] = _option(
        ("all-linear",), "LoRA", _several("a name or a list of names", _TEXT.holds, metavar="NAME"), "layers to adapt"
    )
    tune_attention: bool = _option(True, "LoRA", SWITCH, "adapt those that are in attention modules")
    tune_mlp: bool = _option(True, "LoRA", SWITCH, "adapt the others")
    tune_embeddings: bool = _option(False, "LoRA", SWITCH, "train the embeddings and the output layer in full too")
    use_rslora: bool = _option(False, "LoRA", SWITCH, "divide alpha by the square root of the rank")
    use_loftq: bool = _option(False, "LoRA", SWITCH, "begin with an adapter that makes up for 4-bit rounding")

    epochs: float | None = _option(None, "training", _POSITIVE, "passes over the data (default: 1)", False)
    max_steps: int | None = _option(None, "training", _whole(1), "updates, in place of epochs", False)
    batch_size: int = _option(4, "training", _whole(1), "rows in a micro-batch, on each process")
    gradient_accumulation_steps: int = _option(4, "training", _whole(1), "micro-batches in an update")
    learning_rate: float | None = _option(None, "training", _POSITIVE, "(default for sft: 2e-4 with LoRA, else 2e-5)")
    beta: float = _option(0.1, "training", _POSITIVE, "how close DPO and KTO stay to the first model")
    warmup_ratio: float | None = _option(None, "training", _SHARE, "the warm-up's share of the run (default: none)")
    warmup_steps: int | None = _option(None, "training", _whole(0), "updates of warm-up, in place of a ratio")
    optimizer: str = _option("adamw_torch", "training", _TEXT, "any name that TrainingArguments takes as optim")
    scheduler: str = _option("linear", "training", _choice(*_SCHEDULES), "of the learning rate")
    weight_decay: float = _option(0.0, "training", _NOT_NEGATIVE, "not on biases or norms")
    max_grad_norm: float = _option(1.0, "training", _NOT_NEGATIVE, "the norm to clip to; 0 for no clipping")
    seed: int = _option(42, "training", _whole(0), "for the held-out rows, the adapter, the order and dropout")

    hub_token: str | None = _secret("for the Hub (default: HF_TOKEN, or the stored login)")
    wandb_token: str | None = _secret("for W&B (default: WANDB_API_KEY, or the stored login)")

    def __post_init__(self) -> None:
        for item in fields(self):
            given, kind = getattr(self, item.name), item.metadata["kind"]
            if given is None and item.default is None:
                continue
            value = as_tuple(given) if "nargs" in kind.parsing else given
            if not kind.holds(value):
                shown = f", not {given!r:.80}" if item.repr else ""  # A secret is never shown.
                raise UsageError(f"{item.name} must be {kind.wanted}{shown}.")
            object.__setattr__(self, item.name, dict(value) if kind is MAPPING else value)
        for role, column in (self.columns or {}).items():
            if role not in ROLES:
                raise UsageError(f"columns has {role!r}, but its keys are {', '.join(ROLES)}.{nearest(role, ROLES)}")
            if not isinstance(column, str):
                raise UsageError(f"columns[{role!r}] must be a column's name, not {column!r:.80}.")
        for conflict, message in self._conflicts():
            if conflict:
                raise UsageError(message)

    def _conflicts(self) -> list[tuple[Any, str]]:
        changed = [*changed_lora_options(self), *["load_in_4bit"] * self.load_in_4bit]
        targets = as_tuple(self.target_modules)
        return [
            (self.epochs and self.max_steps, "Give epochs or max_steps, not both."),
            (None not in (self.warmup_ratio, self.warmup_steps), "Give warmup_ratio or warmup_steps, not both."),
            (self.method == "full" and changed, f"Only method 'lora' can have {' and '.join(changed)} changed."),
            (self.use_loftq and not self.load_in_4bit, "use_loftq makes up for 4-bit rounding: set load_in_4bit too."),
            ("all-linear" in targets and len(targets) > 1, "target_modules is all-linear, or names; not both."),
            (not (self.tune_vision or self.tune_language), "Leave tune_vision or tune_language on."),
            (not (self.tune_attention or self.tune_mlp), "Leave tune_attention or tune_mlp on."),
            (
                not self.evaluate and (self.eval_data or self.eval_split),
                "Evaluation data is named, but evaluate is off.",
            ),
            (self.early_stopping and not self.evaluate, "early_stopping goes by evaluations, but evaluate is off."),
            (self.fsdp and self.load_in_4bit, "A 4-bit model can't be sharded. Drop fsdp or load_in_4bit."),
            (self.restart and self.extend, "Give restart or extend, not both."),
            (
                self.prompt_template and {"prompt", "context", "text", "messages"} & set(self.columns or ()),
                "prompt_template makes the whole prompt. Name its columns there, and not in columns.",
            ),
            (self.packing and self.data_collator, "packing has a collator of its own. Drop it, or data_collator."),
            (self.wandb_project and "wandb" not in self.report_to, "wandb_project needs wandb in report_to."),
        ]


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (list, tuple)) else (value,)


def changed_lora_options(config: FinetuneConfig) -> list[str]:
    for_lora = (item for item in fields(config) if item.metadata["group"] == "LoRA")
    return [item.name for item in for_lora if getattr(config, item.name) != item.default]


def learning_rate(given: float | None, method: str, objective: str) -> float:
    with_lora, in_full = (5e-5, 1e-6) if objective in ("dpo", "kto") else (2e-4, 2e-5)
    return given or (with_lora if method == "lora" else in_full)


def option_meant(name: str, known: Iterable[str]) -> str | None:
    """For a name that is none: the nearest, or the one that other tools call so."""
    return _OTHER_NAMES.get(name) or next(iter(get_close_matches(name, list(known), n=1)), None)


def output_folder(config: FinetuneConfig) -> Path:
    model, data = Path(config.model).resolve().name, Path(as_tuple(config.data)[0]).resolve().stem
    return Path(config.output_dir or Path("runs", f"{model}-{data}")).expanduser().resolve()


def without_secrets(config: FinetuneConfig, text: str) -> str:
    for secret in filter(None, (config.hub_token, config.wandb_token)):
        text = text.replace(secret, "***")
    return text
