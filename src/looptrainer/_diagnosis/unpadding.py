"""Check that `unpad` gives the plain gradient, and say what it saves on this data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from looptrainer._diagnosis.gradient import Gradient, rounding
from looptrainer._diagnosis.report import NotChecked, Outcome
from looptrainer._unpad.messages import Messages
from looptrainer._unpad.rows import BY_TOKEN, NotExact, real_rows
from looptrainer._unpad.tree import Sharing, identities, in_tree_order

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def _tokens_left(batches: Sequence[Any], shares_prefixes: bool) -> int:
    rows = [replace(row, batch=number) for number, each in enumerate(batches) for row in real_rows(each, False)]
    order = in_tree_order(identities(batches, rows, "restart"), Sharing()) if shares_prefixes else ()
    return sum(map(len, rows)) - sum(common for _, common in order)


def _saving(trainer: LoopTrainer, batches: Sequence[Any], said: Messages) -> str:
    if not all(isinstance(each, Mapping) and torch.is_tensor(each.get("input_ids")) for each in batches):
        return ""
    batches = [{key: each[key].cpu() for key in BY_TOKEN if key in each} for each in batches]
    size = trainer.args.gradient_accumulation_steps if said.regroups else 1
    with suppress(NotExact):
        groups = (batches[start : start + size] for start in range(0, len(batches), size))
        left = sum(_tokens_left(group, shares_prefixes=not said.why_not_flat) for group in groups)
        share = 1 - left / sum(each["input_ids"].numel() for each in batches)
        verb = "It skips" if trainer.loop_options.unpad else "LoopOptions(unpad=True) would skip"
        return f" {verb} {share:.0%} of the tokens in {len(batches)} batches."
    return ""


def check_unpad(trainer: LoopTrainer, plain: Gradient, unpadded: Gradient, batches: Sequence[Any]) -> Outcome:
    said, error = unpadded.unpad, unpadded.error(plain)
    assert said is not None
    if said.why_padded:
        raise NotChecked(f"It skips no padding here, as {said.why_padded}.")
    summary = f"Its gradient differs from the plain one by {error:.0e}."
    if error <= rounding(trainer):
        return Outcome(summary + _saving(trainer, batches, said))
    if not trainer.loop_options.unpad:
        raise NotChecked(f"{summary} Leave it off: the step is random, or depends on the padded shape.")
    problem = (
        "unpad=True changes the gradient. Either the step draws random numbers for each position, which is harmless, "
        "or it depends on padding in a way that unpad can't see. In that case set unpad=False."
    )
    return Outcome(summary, [problem])
