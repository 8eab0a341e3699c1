"""What other libraries' trainers keep between steps, under the names that they keep it."""

from __future__ import annotations

import copy
import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_SFT = "trl.trainer.sft_trainer"
_COUNTERS = ("_step", "_total_train_tokens", "_current_train_step_time")
_BUFFERS = ("_metrics", "_stored_metrics", "accum_loss_components")  # Each log entry empties these.
_BY_BATCH = ("_step", "_buffered_inputs")  # GRPO's and RLOO's completions, and how far it is through them


def _is_from(trainer: LoopTrainer, *packages: str) -> bool:
    return not _packages_of(type(trainer)).isdisjoint(packages)  # type: ignore[arg-type,unused-ignore]


@lru_cache(maxsize=32)
def _packages_of(cls: type) -> frozenset[str]:
    return frozenset(each.__module__.partition(".")[0] for each in cls.__mro__)


def defined_by(trainer: LoopTrainer, name: str, *packages: str) -> bool:
    """Whether the attribute that the trainer has under this name comes from a class of one of these packages."""
    owner = next((cls for cls in type(trainer).__mro__ if name in vars(cls) and not _is_ours(cls)), None)
    return name not in vars(trainer) and owner is not None and owner.__module__.partition(".")[0] in packages


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("looptrainer.")


def library_attributes(trainer: LoopTrainer) -> set[str]:
    """The names that the code of Trainer, and of another library's trainer, assigns to. They differ in each release."""
    libraries = "transformers.", "trl.", "sentence_transformers.", "looptrainer."
    classes = (cls for cls in type(trainer).__mro__ if cls.__module__.startswith(libraries))
    methods = (inspect.unwrap(each) for cls in classes for each in vars(cls).values() if inspect.isfunction(each))
    return {step.argval for each in methods for step in dis.get_instructions(each) if step.opname == "STORE_ATTR"}


def library_averages_rows(trainer: LoopTrainer) -> bool:
    """TRL's preference and RL losses, and those of sentence-transformers, are means over a batch's rows."""
    libraries = "trl", "sentence_transformers"
    if not _is_from(trainer, *libraries) or is_sft(trainer):
        return False
    return all(defined_by(trainer, name, "transformers", *libraries) for name in ("training_step", "compute_loss"))


def _copied(value: Any) -> Any:
    """Down to the numbers, as the buffers are appended to or added to in place."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return list(value) if isinstance(value, list) else copy.deepcopy(value)


def _refill(buffer: Any, contents: Mapping[Any, Any]) -> None:
    """In place, which keeps each level's `defaultdict`."""
    for key in [key for key in buffer if key not in contents]:
        del buffer[key]
    for key, value in contents.items():
        if isinstance(value, Mapping) and (key in buffer or hasattr(buffer, "default_factory")):
            _refill(buffer[key], value)
        else:
            buffer[key] = _copied(value)


def subclass_state(trainer: LoopTrainer, completions: bool = True) -> dict[str, Any]:
    """`completions` hold prompts from the training data."""
    if not _is_from(trainer, "trl", "sentence_transformers"):
        return {}
    attributes = vars(trainer)
    names = (*_COUNTERS, *(_BY_BATCH if completions else ()))
    buffers = {name: _copied(attributes[name]) for name in _BUFFERS if isinstance(attributes.get(name), dict)}
    return {**{name: attributes[name] for name in names if name in attributes}, **buffers}


def load_subclass_state(trainer: LoopTrainer, state: Mapping[str, Any], same_batches: bool = True) -> None:
    attributes = vars(trainer)
    for name, value in state.items():
        if name in _BUFFERS and isinstance(attributes.get(name), dict):
            _refill(attributes[name], value)
        elif name in attributes and (same_batches or name not in _BY_BATCH):
            attributes[name] = value


def needs_whole_groups(trainer: LoopTrainer) -> bool:
    """GRPO and RLOO compare a prompt's completions over all processes, so they can't be run on a shorter batch."""
    return _is_from(trainer, "trl") and hasattr(trainer, "num_generations")


def rounds_base_weights(trainer: LoopTrainer) -> bool:
    """To hand vLLM its weights, TRL merges the adapter and takes it out again. What is left is rounding, not work."""
    return _is_from(trainer, "trl") and bool(getattr(trainer, "use_vllm", False))


@contextmanager
def counters_restored(trainer: LoopTrainer) -> Iterator[None]:
    """Undo what the trainer counts inside the block: steps, tokens and buffered metrics."""
    before = subclass_state(trainer, completions=False)
    try:
        yield
    finally:
        load_subclass_state(trainer, before)


def may_detach_outputs(trainer: LoopTrainer) -> bool:
    """TRL's later trainers compute their loss without logits, and return those of a pass without gradients."""
    return _is_from(trainer, "trl")


def refuses_outputs(error: Exception) -> bool:
    """Whether this is how GRPO and RLOO answer `return_outputs=True`."""
    return isinstance(error, ValueError) and "does not support returning outputs" in str(error)


def _owner(trainer: LoopTrainer, method: str, known: tuple[str, ...]) -> str | None:
    if method in vars(trainer) and not getattr(vars(trainer)[method], "only_observes", False):
        return f"the trainer's own {method}"
    owners = (cls for cls in type(trainer).__mro__ if method in vars(cls) and not cls.__module__.startswith(known))
    return next((f"{cls.__name__}.{method}" for cls in owners), None)


def foreign_method(trainer: LoopTrainer, *methods: str) -> str | None:
    """The first of `methods` with a definition that is not ours, transformers' or that of TRL's SFTTrainer."""
    known = ("looptrainer.", "transformers.", _SFT, "trl.trainer.base_trainer")
    return next(filter(None, (_owner(trainer, method, known) for method in methods)), None)


def is_sft(trainer: LoopTrainer) -> bool:
    """TRL's SFTTrainer counts tokens and takes metrics from the model's outputs, inside its loss."""
    return any(cls.__module__ == _SFT for cls in type(trainer).__mro__)


def fuses_head(trainer: LoopTrainer) -> bool:
    """Whether it scores hidden states itself, given `fused_lm_head=True`, and divides by the label count."""
    return is_sft(trainer) and hasattr(sys.modules[_SFT], "add_fused_lm_head")


def fused_logprobs(outputs: Mapping[str, Any]) -> Any:
    """Of each next token, if these are the outputs of TRL's fused head."""
    return outputs.get("log_probs")


def is_fused_call(keywords: Mapping[str, Any]) -> bool:
    """Whether a call of the model asks TRL's fused head to score the tokens that `labels` names, and no others."""
    others = ("shift_labels", "support_ids", "score_ids", "inputs_embeds", "output_router_logits")
    is_plain = all(keywords.get(name) is None for name in others) and keywords.get("labels") is not None
    return bool(keywords.get("fused_lm_head")) and is_plain
