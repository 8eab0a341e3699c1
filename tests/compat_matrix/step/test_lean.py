"""What the plain loop leaves out to be fast, and that it notices when it must not."""

import random
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from looptrainer import LoopTrainer
from looptrainer._utils.rng_tracker import RNGTracker
from tests.harness import stock
from tests.harness.case import Case
from tests.harness.differential import compare
from tests.harness.runs import given

CASE = Case("causal", rows=96).but(max_steps=4, logging_steps=1000, optim="sgd")


def calls_in_a_step(case, owner, *names):
    """How often these methods are called from the end of the second update to the end of the third."""
    calls, counts = [], []

    def counting(method):
        return lambda *args, **kwargs: calls.append(method) or method(*args, **kwargs)

    class Count(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            counts.append(len(calls))

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(owner, name, counting(getattr(owner, name))))
        given(case, callbacks=lambda: [Count()]).train(LoopTrainer)
    return counts[2] - counts[1]


@pytest.mark.skipif(stock.between("4.46", "4.46.2"), reason="stock reads each micro-batch's label count")
def test_reads_from_the_device_don_t_grow_with_the_accumulation():
    cases = (CASE.but(task="plain", gradient_accumulation_steps=size) for size in (1, 6))
    reads = [calls_in_a_step(case, torch.Tensor, "item", "tolist", "__bool__", "__float__") for case in cases]
    assert 0 < reads[0] == reads[1]


def test_the_model_is_walked_at_most_once_in_a_step():
    """Before torch 2.6, to clip."""
    walks = 0 if hasattr(torch.nn.utils, "clip_grads_with_norm_") else 1
    assert calls_in_a_step(CASE, torch.nn.Module, "named_parameters", "train") == walks


def test_a_model_that_callbacks_change_is_treated_as_on_stock():
    class Surgeon(TrainerCallback):
        def on_step_end(self, args, state, control, model=None, optimizer=None, **kwargs):
            layer = model.model.layers[0]
            if state.global_step == 1:
                layer.mlp.act_fn.eval()
            if state.global_step == 2:
                added = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Dropout(0.5)).eval()
                layer.mlp.act_fn = added
                optimizer.param_groups[0]["params"] += list(added.parameters())
            if state.global_step == 3:
                layer.input_layernorm.weight = torch.nn.Parameter(torch.full((16,), 2.0))

    compare(given(CASE.but(max_steps=6, logging_steps=1, max_grad_norm=0.1), callbacks=lambda: [Surgeon()]))


def test_a_module_s_own_train_and_a_wrapped_step_are_called_as_on_stock():
    calls = []

    class Noting(torch.nn.SiLU):
        def train(self, mode=True):
            calls.append("train")
            return super().train(mode)

    class Wrap(TrainerCallback):
        def on_train_begin(self, args, state, control, model=None, optimizer=None, **kwargs):
            step, model.model.layers[0].mlp.act_fn = optimizer.step, Noting()
            optimizer.step = lambda *args: calls.append("step") or step(*args)
            vars(optimizer.step).update(_with_counter=True, _wrapped_by_lr_sched=True)

    compare(given(CASE.but(gradient_accumulation_steps=1), callbacks=lambda: [Wrap()]))
    assert calls == ["train", "step"] * 8


def test_every_draw_shows_in_the_generators_states():
    """The second of a pair of normal numbers leaves the rest of a generator as it was."""
    dice = RNGTracker({})
    for draw in [random.random, np.random.rand, np.random.randn, lambda: random.gauss(0, 1)]:
        for _ in range(3):
            before = dice.states()
            assert dice.states() == before
            value = draw()
            assert dice.states() != before
            dice.set(before)
            assert dice.states() == before
            assert draw() == value
