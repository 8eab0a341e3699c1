"""The shape of the installed transformers, probed once."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from importlib.util import find_spec
from typing import Any

import transformers.trainer
from transformers import Trainer, TrainerState, TrainingArguments, optimization, trainer_utils
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_pt_utils import LabelSmoother

from looptrainer._compat.releases import check_installed_release, number

check_installed_release()
RELEASE = number(transformers.__version__)


@cache
def since(version: str) -> bool:
    """For behaviour that changed with no trace in a signature."""
    return number(version) <= RELEASE


def _takes(owner: type, method: str, parameter: str) -> bool:
    function = getattr(owner, method, None)
    return function is not None and parameter in inspect.signature(function).parameters


def _has_field(owner: Any, name: str) -> bool:
    return any(item.name == name for item in fields(owner))


def _guard(unneeded_from: str, probe: Callable[[], bool] | None = None) -> Any:
    """A flag that is true on every release from `unneeded_from` on. With no probe, it is false before."""
    return field(default_factory=probe or (lambda: since(unneeded_from)), metadata={"unneeded_from": unneeded_from})


@dataclass(frozen=True)
class Features:
    """One flag per guard, true for the newer behaviour.

    A guard can be deleted once the oldest supported release is the one it names.
    """

    # Counting and weighing
    item_count: bool = _guard("4.46", lambda: _takes(Trainer, "training_step", "num_items_in_batch"))
    item_count_reaches_loss: bool = _guard("4.48.1", lambda: RELEASE not in {(4, 47, 0), (4, 48, 0)})
    item_count_reaches_smoother: bool = _guard("5.15", lambda: _takes(LabelSmoother, "__call__", "num_items_in_batch"))
    fetch_takes_device: bool = _guard("4.50", lambda: _takes(Trainer, "get_batch_samples", "device"))
    updates_rounded_up: bool = _guard("4.52")
    divides_by_window_length: bool = _guard("4.55")
    stream_tail_applied: bool = _guard("5.27.1")

    # The step
    phased_loop: bool = _guard("5.3", lambda: hasattr(Trainer, "_run_epoch"))
    clipping_helpers: bool = _guard("5.3", lambda: hasattr(Trainer, "_clip_grad_norm"))
    optimizer_step_event: bool = _guard("4.42", lambda: hasattr(CallbackHandler, "on_optimizer_step"))
    pre_optimizer_step_event: bool = _guard("4.45", lambda: hasattr(CallbackHandler, "on_pre_optimizer_step"))
    greedy_scheduler: bool = _guard("5.4", lambda: hasattr(optimization, "GreedyLR"))
    sync_each_batch: bool = _guard("5.2", lambda: not since("4.46.2") or since("5.2"))
    deferred_fsdp_reduction: bool = _guard("5.23", lambda: hasattr(Trainer, "_defer_fsdp_gradient_reduction"))

    # Logging and evaluation
    token_count: bool = _guard("4.36", lambda: _has_field(TrainerState, "num_input_tokens_seen"))
    token_count_helper: bool = _guard("5.3", lambda: hasattr(Trainer, "_track_num_input_tokens"))
    logs_grad_norm: bool = _guard("4.38", lambda: _takes(Trainer, "_maybe_log_save_evaluate", "grad_norm"))
    logs_tensor_grad_norm: bool = _guard("4.39")
    logs_start_time: bool = _guard("4.47", lambda: _takes(Trainer, "_maybe_log_save_evaluate", "start_time"))
    logs_given_rate: bool = _guard("4.51", lambda: _takes(Trainer, "_maybe_log_save_evaluate", "learning_rate"))
    loss_summed_in_place: bool = _guard("5.3", lambda: not since("4.46") or since("5.3"))
    evaluates_several_sets: bool = _guard("4.37")
    eval_on_start: bool = _guard("4.42", lambda: _has_field(TrainingArguments, "eval_on_start"))

    # Data
    callbacks_wired: bool = _guard(
        "4.50", lambda: not _takes(TrainerState, "init_training_references", "train_dataloader")
    )
    sampler_follows_epoch: bool = _guard("4.41")
    sharded_sampler_follows_epoch: bool = _guard("5.17")
    resumed_dataloader: bool = _guard("5.25", lambda: hasattr(Trainer, "get_resumed_dataloader"))
    no_past_index: bool = _guard("5.0", lambda: not _has_field(TrainingArguments, "past_index"))

    # Models
    masks_by_interface: bool = _guard("4.53")
    weight_converters: bool = _guard("5.0", lambda: find_spec("transformers.core_model_loading") is not None)

    # The end of a run
    neftune: bool = _guard("4.35", lambda: _has_field(TrainingArguments, "neftune_noise_alpha"))
    neftune_functions: bool = _guard("5.2", lambda: hasattr(transformers.trainer, "deactivate_neftune"))
    best_model_needs_no_barrier: bool = _guard("4.57")
    sort_checkpoints_function: bool = _guard("5.2", lambda: hasattr(trainer_utils, "sort_checkpoints"))
    totals_exclude_resumed_steps: bool = _guard("5.19")


FEATURES = Features()
