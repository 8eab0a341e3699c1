"""Counting tokens, and Trainer's routine that logs, evaluates and saves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._compat.features import FEATURES
from looptrainer._compat.patching import patch_attr
from looptrainer.run import Run

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


Metrics = dict[str, float]


def count_tokens_before(trainer: LoopTrainer, inputs: Any, warn: Callable[[str], None]) -> None:
    """Up to 5.2 a micro-batch's tokens are counted before it runs, and callbacks can see that."""
    if FEATURES.token_count_helper or not FEATURES.token_count:
        return
    mode = trainer.args.include_num_input_tokens_seen  # It is a bool before 4.57, and then a string.
    if not mode or mode == "no":
        return
    name = getattr(trainer.model, "main_input_name", "input_ids")
    if name not in inputs:
        warn(f"Tokens can't be counted: batches have no {name!r}. Set the model's main_input_name.")
        return
    count = inputs[name].numel()
    if mode == "non_padding":
        pad_id = getattr(trainer.processing_class, "pad_token_id", None)
        if "attention_mask" in inputs:
            count = inputs["attention_mask"].sum()
        elif pad_id is not None:
            count = inputs[name].ne(pad_id).sum()
        else:
            warn("Padding is counted as tokens: batches have no attention_mask and there is no pad token.")
    count = torch.as_tensor(count, dtype=torch.int64, device=trainer.args.device)
    trainer.state.num_input_tokens_seen += int(trainer.accelerator.gather(count).sum())


def counted_input(trainer: LoopTrainer) -> str | None:
    """The key of the tokens in a batch, if the arguments ask for any count of them."""
    names = ("include_num_input_tokens_seen", "include_tokens_per_second")  # Not every release has both.
    asked = any(getattr(trainer.args, name, False) not in (False, None, "no") for name in names)
    return getattr(trainer.model, "main_input_name", "input_ids") if asked else None


def tokens_seen(state: Any) -> dict[str, int]:
    return {"num_input_tokens_seen": state.num_input_tokens_seen} if FEATURES.token_count else {}


def count_tokens_after(trainer: LoopTrainer, inputs: Any) -> None:
    if FEATURES.token_count_helper:
        trainer._track_num_input_tokens(inputs)  # type: ignore[no-untyped-call]


def log_evaluate_save(trainer: LoopTrainer, run: Run, grad_norm: Any, rate: float | None, start_time: float) -> None:
    """Do whichever of the three `trainer.control` asks for."""
    arguments = [trainer._tr_loss, run.model, run.trial, run.epoch, run.ignore_keys_for_eval]
    if FEATURES.logs_grad_norm:
        as_float = torch.is_tensor(grad_norm) and not FEATURES.logs_tensor_grad_norm
        arguments.insert(1, grad_norm.item() if as_float else grad_norm)
    if FEATURES.logs_start_time:
        arguments.append(start_time)
    trainer._maybe_log_save_evaluate(*arguments, **({"learning_rate": rate} if FEATURES.logs_given_rate else {}))


def reports_when_idle(trainer: LoopTrainer) -> bool:
    """Whether that routine may do something although nothing is due. Trainer's own does not."""
    return bool(trainer._loop_overrides("_maybe_log_save_evaluate"))


def evaluates_on_start(trainer: LoopTrainer) -> bool:
    return bool(trainer.loop_options.eval_on_start or (FEATURES.eval_on_start and trainer.args.eval_on_start))


def evaluate_on_start(trainer: LoopTrainer, run: Run, evaluation: Callable[..., Metrics]) -> None:
    """By way of `_evaluate`, on the releases whose own `eval_on_start` goes that way."""
    if FEATURES.eval_on_start:
        with evaluation_routed(trainer, evaluation, is_due=lambda: True):
            trainer._evaluate(run.trial, run.ignore_keys_for_eval, skip_scheduler=True)
    else:
        evaluation(ignore_keys=run.ignore_keys_for_eval)


def evaluate(trainer: LoopTrainer, *args: Any, **kwargs: Any) -> Metrics:
    """`trainer.evaluate`. Before 4.37 that takes one set, and Trainer's routine goes through a dict of them."""
    sets = trainer.eval_dataset
    if FEATURES.evaluates_several_sets or not isinstance(sets, dict) or args or "eval_dataset" in kwargs:
        return {**trainer.evaluate(*args, **kwargs)}
    metrics: Metrics = {}
    for name, dataset in sets.items():
        metrics.update(trainer.evaluate(**{**kwargs, "eval_dataset": dataset, "metric_key_prefix": f"eval_{name}"}))
    return metrics


@contextmanager
def evaluation_routed(
    trainer: LoopTrainer, evaluation: Callable[..., Metrics], is_due: Callable[[], bool]
) -> Iterator[None]:
    """While `is_due()`, send calls of `evaluate` to `evaluation`, except for those that it makes itself.

    Trainer's routine evaluates and acts on the metrics in one go, so `run_evaluation` can only get in between here.
    """
    plain_evaluate = trainer.evaluate
    sets: Any = trainer.eval_dataset
    # The routine makes one call for anything that is not a dict, as it does for a dict from 4.37 on.
    hides_sets = not FEATURES.evaluates_several_sets and isinstance(sets, dict)

    def routed(*args: Any, **kwargs: Any) -> Any:
        with (
            patch_attr(trainer, "evaluate", plain_evaluate),
            patch_attr(trainer, "eval_dataset", sets) if hides_sets else nullcontext(),
        ):
            return (evaluation if is_due() else plain_evaluate)(*args, **kwargs)

    with (
        patch_attr(trainer, "evaluate", routed),
        patch_attr(trainer, "eval_dataset", MappingProxyType(sets)) if hides_sets else nullcontext(),
    ):
        yield
