"""Mistakes in a subclass are reported when it is defined."""

import pytest
import torch
from transformers import Seq2SeqTrainer, Trainer

from looptrainer import LoopTrainer
from looptrainer._loop.subclass_checks import PHASES


def generator(self, run):
    yield


async def coroutine(self, run):
    pass


@pytest.mark.parametrize("name", PHASES)
def test_every_phase_is_checked(name):
    with pytest.raises(TypeError, match=rf"Mine.{name} overrides a part.*Define it as {name}\(self, run"):
        type("Mine", (LoopTrainer,), {name: lambda self: None})


@pytest.mark.parametrize(
    ("name", "value", "fault"),
    [
        ("run_step", lambda self, run: None, r"parameters are \(self, run\)"),
        ("run_step", lambda self, run, window, more: None, "parameters are"),
        ("run_step", lambda self, run, *, window: None, "parameters are"),
        ("run_step", lambda self, window, run: None, "wrong order"),
        ("run_step", torch.no_grad()(lambda self, run: None), "parameters are"),
        ("windows", 3, "not a method"),
        ("finalize", property(lambda self: None), "not a method"),
        ("run_epoch", generator, "generator"),
        ("run_epoch", coroutine, "async"),
    ],
)
def test_wrong_overrides(name, value, fault):
    with pytest.raises(TypeError, match=fault):
        type("Mine", (LoopTrainer,), {name: value})


@pytest.mark.parametrize(
    "value",
    [
        lambda self, r, w: None,
        lambda self, *args, **kwargs: None,
        lambda self, run, window, scale=1: None,
        staticmethod(lambda run, window: None),
        classmethod(lambda cls, run, window: None),
    ],
)
def test_other_spellings_are_accepted(value):
    assert type("Mine", (LoopTrainer,), {"run_step": value}).run_step is not LoopTrainer.run_step


def test_a_mixin_is_checked_too():
    mixin = type("Mixin", (), {"prepare": lambda self: None})
    with pytest.raises(TypeError, match=r"Mine\.prepare"):
        type("Mine", (mixin, LoopTrainer), {})


def test_loop_trainer_goes_last():
    with pytest.raises(TypeError, match=r"Write: class Mine\(Seq2SeqTrainer, LoopTrainer\)"):
        type("Mine", (LoopTrainer, Seq2SeqTrainer), {})


def test_no_phase_name_is_taken_upstream():
    assert not set(PHASES) & set(dir(Trainer))
