"""Counting tokens, and stock's routine that logs, evaluates and saves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import Trainer

from looptrainer._compat.features import FEATURES
from looptrainer._shadow import shadow
from looptrainer.run import Run

Metrics = dict[str, float]


def count_tokens_before(trainer: Any, inputs: Any, warn: Callable[[str], None]) -> None:
    """Up to 5.2 a micro-batch's tokens are counted before it runs, and callbacks can see that."""
    if FEATURES.token_count_helper or not FEATURES.token_count:
        return
    mode = trainer.args.include_num_input_tokens_seen  # a bool before 4.57, then a string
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


def counted_input(trainer: Any) -> str | None:
    """The key of the tokens in a batch, if the arguments ask for any count of them."""
    names = ("include_num_input_tokens_seen", "include_tokens_per_second")  # from 4.36, and from 4.34 to 4.57
    asked = any(getattr(trainer.args, name, False) not in (False, None, "no") for name in names)
    return getattr(trainer.model, "main_input_name", "input_ids") if asked else None


def tokens_seen(state: Any) -> dict[str, int]:
    return {"num_input_tokens_seen": state.num_input_tokens_seen} if FEATURES.token_count else {}


def count_tokens_after(trainer: Any, inputs: Any) -> None:
    if FEATURES.token_count_helper:
        trainer._track_num_input_tokens(inputs)


def log_evaluate_save(trainer: Any, run: Run, grad_norm: Any, rate: float | None, start_time: float) -> None:
    """Do whichever of the three `trainer.control` asks for."""
    arguments = [trainer._tr_loss, run.model, run.trial, run.epoch, run.ignore_keys_for_eval]
    if FEATURES.logs_grad_norm:
        as_float = torch.is_tensor(grad_norm) and not FEATURES.logs_tensor_grad_norm
        arguments.insert(1, grad_norm.item() if as_float else grad_norm)
    if FEATURES.logs_start_time:
        arguments.append(start_time)
    trainer._maybe_log_save_evaluate(*arguments, **({"learning_rate": rate} if FEATURES.logs_given_rate else {}))


def reports_when_idle(trainer: Any) -> bool:
    """Whether that routine may do something although nothing is due. Stock's own does not."""
    return getattr(trainer._maybe_log_save_evaluate, "__func__", None) is not Trainer._maybe_log_save_evaluate


def evaluates_on_start(trainer: Any) -> bool:
    return bool(trainer.loop_options.eval_on_start or (FEATURES.eval_on_start and trainer.args.eval_on_start))


def evaluate_on_start(trainer: Any, run: Run, phase: Callable[[], Metrics]) -> None:
    if FEATURES.eval_on_start and evaluates_on_start(trainer):
        with evaluation_routed(trainer, run, phase):
            trainer._evaluate(run.trial, run.ignore_keys_for_eval, skip_scheduler=True)
    elif evaluates_on_start(trainer):
        phase()


def evaluate(trainer: Any, run: Run) -> Metrics:
    """Evaluate on every evaluation set."""
    metrics: Metrics = {}
    for arguments in _evaluation_calls(trainer, run):
        metrics.update(trainer.evaluate(**arguments))
    return metrics


def _evaluation_calls(trainer: Any, run: Run) -> list[dict[str, Any]]:
    """The keywords of each call that stock makes of `evaluate` when an evaluation is due."""
    common = {"ignore_keys": run.ignore_keys_for_eval}
    if FEATURES.evaluates_several_sets or not isinstance(trainer.eval_dataset, dict):
        return [common]
    return [
        {**common, "eval_dataset": dataset, "metric_key_prefix": f"eval_{name}"}
        for name, dataset in trainer.eval_dataset.items()
    ]


@contextmanager
def evaluation_routed(trainer: Any, run: Run, phase: Callable[[], Metrics]) -> Iterator[None]:
    """Send stock's own call of `evaluate` to `phase`, so that stock acts on what the phase returns.

    Any other call, such as a callback's on other data or the phase's own, goes where it always did.
    """
    plain_evaluate = trainer.evaluate
    in_phase = False

    def router(*args: Any, **kwargs: Any) -> Any:
        nonlocal in_phase
        calls = [] if args or in_phase else _evaluation_calls(trainer, run)
        wanted = (kwargs.keys(), kwargs.get("metric_key_prefix"))
        index = next((i for i, call in enumerate(calls) if (call.keys(), call.get("metric_key_prefix")) == wanted), -1)
        if index < 0 or kwargs["ignore_keys"] is not run.ignore_keys_for_eval:
            return plain_evaluate(*args, **kwargs)
        if index > 0:  # the phase has already covered this set
            return {}
        in_phase = True
        try:
            return phase()
        finally:
            in_phase = False

    with shadow(trainer, "evaluate", router):
        yield
