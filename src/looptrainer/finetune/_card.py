"""The model card. It is made from a few chosen facts, so that no path, secret or training row can get into it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from looptrainer import __version__
from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._config import FinetuneConfig, as_tuple

_OBJECTIVES = {"sft": "supervised fine-tuning", "dpo": "DPO on preference pairs", "kto": "KTO on judged answers"}
_SETTINGS = (
    "learning_rate",
    "scheduler",
    "warmup_steps",
    "warmup_ratio",
    "optimizer",
    "weight_decay",
    "max_length",
    "seed",
)
_OF_LORA = "lora_rank", "lora_alpha", "lora_dropout", "target_modules", "use_rslora", "load_in_4bit", "tune_embeddings"
_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")


def public_name(name: Any) -> tuple[str, bool]:
    """A name on the Hub as it is, or else the last part of a path; and whether it is the first."""
    is_on_hub = bool(_HUB_NAME.fullmatch(str(name))) and not Path(name).expanduser().exists()
    return str(name) if is_on_hub else Path(name).expanduser().resolve().name, is_on_hub


def facts(
    config: FinetuneConfig, base: PretrainedSource, examples: int, evaluated: int, processes: int
) -> dict[str, Any]:
    """What `finetune.json` keeps for the card, besides the settings."""
    return {
        "base": public_name(base.name),
        "continues": base.adapter and base.adapter.name,
        "takes_pictures": base.is_vision_model,
        "data": list(map(public_name, as_tuple(config.data))),
        "examples": examples,
        "evaluated": evaluated,
        "rows_per_step": config.batch_size * config.gradient_accumulation_steps * processes,
    }


def _code(value: Any) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    return "`" + re.sub(r"[`|\x00-\x1f]", "_", text) + "`"


def text(record: Mapping[str, Any], is_adapter: bool, step: int | None, losses: Mapping[int, float]) -> str:
    """`record` is `finetune.json`, and `losses` are those of the evaluations, by step."""
    known, settings = record.get("card", {}), record.get("settings", {})
    (base, base_is_on_hub), data = known.get("base", (None, False)), known.get("data", ())
    objective, is_lora = settings.get("objective", "sft" if "id" in record else None), settings.get("method") == "lora"
    header = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        base_model=base if base_is_on_hub else None,
        datasets=[name for name, is_on_hub in data if is_on_hub] or None,
        tags=list(filter(None, ["looptrainer", objective, "lora" * is_lora])),
    )
    kind = "LoRA adapter" if is_adapter else "model with a LoRA adapter merged in" if is_lora else "model"
    story = f"This {kind} was trained from {_code(base) if base else 'its base model'}"
    story += f" by {_OBJECTIVES[objective]}" if objective else ""
    story += f", on {known['examples']:,} examples from {_code([name for name, _ in data])}." if data else "."
    story += f" It continues the adapter {_code(known['continues'])}." if known.get("continues") else ""
    if record.get("data", {}).get("system_prompt"):
        story += " It was trained with a system prompt, and should be given the same one."
    lines = ["---", header.to_yaml(), "---", "", f"# Fine-tuned {_code(base) if base else 'model'}", "", story, ""]
    if step is not None and step in losses:
        rows = [
            f"| {'Before training' if each == 0 else f'This model, at step {each:,}'} | {losses[each]:.4f} |"
            for each in dict.fromkeys((0, step))
            if each in losses
        ]
        count = f"{known['evaluated']:,} " if known.get("evaluated") else ""
        lines += ["## Scores", "", f"The training objective's loss on {count}evaluation examples:", ""]
        lines += ["| | Loss |", "| --- | --- |", *rows, ""]
    has_own_adapter = is_lora and not known.get("continues")  # A continued one keeps its earlier settings.
    names = (*_SETTINGS, *_OF_LORA * has_own_adapter, *["beta"] * (objective != "sft"))
    shown = {"steps": step, "rows_per_step": known.get("rows_per_step"), **{name: settings.get(name) for name in names}}
    shown["new_tokens"] = len(settings.get("new_tokens", ()))
    lines += ["## Settings", "", "| Setting | Value |", "| --- | --- |"]
    lines += [f"| {name} | {_code(value)} |" for name, value in shown.items() if value or (name, value) == ("seed", 0)]
    loader = "peft.AutoPeftModelForCausalLM" if is_adapter else "transformers.AutoModelForCausalLM"
    how = (
        "Add it to its base model with `peft.PeftModel`"
        if is_adapter
        else "Load it with `transformers.AutoModelForImageTextToText`"
    )
    how = how if known.get("takes_pictures") else f"Load it with `{loader}`"
    return "\n".join([*lines, "", f"{how}. It was made with looptrainer {__version__}.", ""])


def losses_in(history: Any) -> dict[int, float]:
    return {entry["step"]: entry["eval_loss"] for entry in history if "eval_loss" in entry}
