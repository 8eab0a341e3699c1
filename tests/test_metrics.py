"""The tally, and the way of recorded metrics to TensorBoard and Weights & Biases."""

import os
from types import SimpleNamespace

import pytest
import torch

from looptrainer import LoopTrainer
from looptrainer._metrics.aggregation import MetricAggregator
from looptrainer._utils.distributed import Collectives
from tests.harness.case import Case

ALONE = Collectives(SimpleNamespace(num_processes=1, device="cpu"))


@pytest.mark.parametrize("reduce", ["mean", "sum", "max"])
def test_recording_never_reads_a_value(reduce):
    tally, unreadable = MetricAggregator(), torch.ones((), device="meta")
    for value, weight in [(1.0, 1), (unreadable, 2), (unreadable, unreadable), (2.0, unreadable), (3, 1)]:
        tally.add("a", value, weight, reduce)
    with pytest.raises(RuntimeError, match="meta"):
        tally.flush(ALONE)


def test_half_precision_and_later_changes_do_no_harm():
    tally, value = MetricAggregator(), torch.ones((), dtype=torch.bfloat16)
    for _ in range(1000):
        tally.add("count", value, 1, "sum")
    peak = torch.tensor(3.0)
    tally.add("peak", peak, 1, "max")
    peak.zero_()
    assert tally.flush(ALONE) == {"count": 1000, "peak": 3}
    assert tally.flush(ALONE) == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("loss", 1, 1, "mean"), "can't be called 'loss'"),
        (("eval_x", 1, 1, "mean"), "without 'eval_'"),
        (("b", torch.ones(3), 1, "mean"), r"shape \(3,\)"),
        (("b", "1", 1, "mean"), "must be one number"),
        (("b", 1, 1, "median"), "reduce must be"),
        (("a", 1, 1, "max"), "Use two names"),
    ],
)
def test_misuse(arguments, message):
    tally = MetricAggregator()
    tally.add("a", 1, 1, "mean")
    with pytest.raises((TypeError, ValueError), match=message):
        tally.add(*arguments)


class Recording(LoopTrainer):
    def extra_losses(self, inputs, outputs):
        self.record_metric("mine", 7.0 if self.model.training else 8.0)
        return {}


def test_tensorboard():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    Case(options={"report_to": ["tensorboard"], "eval_strategy": "epoch"}).train(Recording)
    folder = next(folder for folder, _, files in os.walk("out") if files)
    scalars = events.EventAccumulator(folder).Reload().Scalars
    assert [(event.step, event.value) for event in scalars("train/mine")] == [(2, 7), (4, 7), (6, 7)]
    assert [(event.step, event.value) for event in scalars("eval/mine")] == [(3, 8), (6, 8)]


def test_weights_and_biases_offline(monkeypatch, tmp_path):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    try:
        Case(options={"report_to": ["wandb"], "eval_strategy": "epoch"}).train(Recording)
        assert (wandb.run.summary["train/mine"], wandb.run.summary["eval/mine"]) == (7, 8)
    finally:
        wandb.teardown()
