"""A schedule ends on the last update, whatever it calls its arguments."""

import math

import pytest
import torch

from tests.harness.configs import EVAL_STRATEGY, launched, part, rates, refusal, write
from tests.harness.ranks import on_ranks

TORCH = "torch.optim.lr_scheduler"


def cosine(step, total):
    return (1 + math.cos(math.pi * step / total)) / 2


def linear(step, total):
    return 1 - step / total


def own_names(optimizer, length, ramp):
    factor = lambda step: step / ramp if step < ramp else linear(step - ramp, length - ramp)  # noqa: E731
    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


SCHEDULERS = {
    "Trainer's": (None, linear),
    "num_training_steps": (part("transformers.get_cosine_schedule_with_warmup"), cosine),
    "T_max": (part(f"{TORCH}.CosineAnnealingLR"), cosine),
    "total_iters": (part(f"{TORCH}.LinearLR", start_factor=1.0, end_factor=0.0), linear),
    "own names": (part(f"{__name__}.own_names", length="${plan:max_steps}", ramp="${plan:warmup_steps}"), linear),
}
ENDLESS = {"train_dataset": part("Endless"), "loop_options": {"epoch_length": 4}}
# The updates in an epoch on one process and on two.
DATA = {
    "uneven": ({}, (3, 2)),
    "epoch_length": ({"loop_options": {"epoch_length": 5}}, (5, 5)),
    "endless": (ENDLESS, (4, 4)),
}


def schedule(path, *overrides):
    """The rate of each update, and the one after the last."""
    trainer = launched(path, *overrides)
    return [*rates(trainer), trainer.optimizer.param_groups[0]["lr"]]


def expected(shape, total, warmup):
    factors = [step / warmup if step < warmup else shape(step - warmup, total - warmup) for step in range(total + 1)]
    return pytest.approx([0.1 * factor for factor in factors], abs=1e-9)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("data", DATA)
def test_every_kind_ends_on_the_last_update(data, ranks):
    parts, per_epoch = DATA[data][0], DATA[data][1][ranks - 1]
    paths = [
        write(f"{index}.yaml", {"output_dir": f"out{index}"}, scheduler=node, warmup={"epochs": 1}, **parts)
        for index, (node, _) in enumerate(SCHEDULERS.values())
    ]
    for found in on_ranks(ranks, lambda rank: dict(zip(SCHEDULERS, map(schedule, paths), strict=True))):
        assert found == {name: expected(shape, 3 * per_epoch, per_epoch) for name, (_, shape) in SCHEDULERS.items()}


@pytest.mark.parametrize(
    ("warmup", "updates"), [(None, 0), ({"ratio": 0.25}, 3), ({"steps": 2}, 2), ({"epochs": 0.5}, 2), ({"steps": 0}, 0)]
)
def test_warm_up(warmup, updates):
    assert schedule(write(scheduler=SCHEDULERS["T_max"][0], warmup=warmup)) == expected(cosine, 9, updates)


def test_the_arguments_warm_up_reaches_the_scheduler():
    path = write(args={"warmup_steps": 2, "max_steps": 7}, scheduler=SCHEDULERS["num_training_steps"][0])
    assert schedule(path) == expected(cosine, 7, 2)


@pytest.mark.parametrize(("ranks", "total"), [(1, 9), (2, 6)])
def test_one_cycle_peaks_after_the_warm_up_and_bottoms_on_the_last_update(ranks, total):
    path = write(scheduler=part(f"{TORCH}.OneCycleLR", max_lr=0.5), warmup={"steps": 2})
    for found in on_ranks(ranks, lambda rank: rates(launched(path))):
        assert (len(found), found[2], found[-1]) == (total, pytest.approx(0.5), pytest.approx(0.5 / 25 / 1e4))


def test_a_length_in_the_config_wins():
    assert schedule(write(scheduler=part(f"{TORCH}.CosineAnnealingLR", T_max=18)))[-1] == pytest.approx(0.05)


def test_a_plateau_scheduler_follows_the_evaluations():
    plateau = part(f"{TORCH}.ReduceLROnPlateau", patience=0, threshold=1e9, threshold_mode="abs", factor=0.5)
    path = write(
        args={EVAL_STRATEGY: "epoch", "metric_for_best_model": "loss"}, scheduler=plateau, eval_dataset=part("rows")
    )
    assert rates(launched(path)) == pytest.approx([0.1] * 6 + [0.05] * 3)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"warmup": {"ratio": 0.1, "steps": 2}}, "one of ratio"),
        ({"warmup": {"step": 2}}, "Did you mean 'steps'"),
        ({"warmup": {"steps": 2}, "args": {"warmup_steps": 2}}, "args.warmup_steps would have no effect"),
        ({"warmup": {"steps": 2}, "scheduler": part(f"{TORCH}.ReduceLROnPlateau")}, "can't follow a warm-up"),
        ({"scheduler": part(f"{TORCH}.StepLR", step_size="${plan:max_step}")}, "Did you mean 'max_steps'"),
        ({"warmup": {"epochs": 1}, "train_dataset": part("Endless"), "args": {"max_steps": 4}}, "epoch_length"),
    ],
)
def test_refusals(parts, message):
    assert message in refusal(write(**parts))
