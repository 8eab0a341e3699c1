"""Configs for the launcher, and the tiny parts that they name."""

import contextlib
import copy
import io
import itertools
import os
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file
from transformers import TrainerCallback

from looptrainer import cli
from looptrainer.launch import Launcher
from tests.harness import stock
from tests.harness.callbacks import Crash
from tests.harness.case import isolated
from tests.harness.tasks import TASKS

HERE = "tests.harness.configs"
LOADED = []
EVAL_STRATEGY = "eval_strategy" if "eval_strategy" in stock.OPTIONS else "evaluation_strategy"


def model(task: str = "plain", dropout: float = 0.2, **unused):
    LOADED.append(unused)
    return TASKS[task].build(dropout)  # from the launcher's seed


def rows(task: str = "plain", count: int = 26, seed: int = 1):
    return TASKS[task].rows(count, seed)


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.cycle(rows())


class Rates(TrainerCallback):
    """The learning rate of each update."""

    def __init__(self):
        self.seen = []

    def on_step_begin(self, args, state, control, optimizer, **kwargs):
        self.seen.append(optimizer.param_groups[0]["lr"])


class Fuse(TrainerCallback):
    """Set off by the environment, which is no part of a config."""

    def on_step_begin(self, args, state, control, **kwargs):
        if os.environ.get("CRASH_AT") == str(state.global_step):
            raise Crash


def absolute_error(model, batch, scale=1.0):
    error = (model(**batch)["logits"] - batch["labels"]).abs()
    return scale * error.mean(), {"worst": error.max()}


def part(name, **keys):
    return {"_target_": name if "." in name else f"{HERE}.{name}", **keys}


BASE = {
    "args": {
        "output_dir": "out",
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 3,
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_steps": 2,
        "report_to": [],
        "disable_tqdm": True,
        "remove_unused_columns": False,
    },
    "model": part("model"),
    "train_dataset": part("rows"),
    "data_collator": part("tests.harness.tasks.collate", _partial_=True),
    "callbacks": {"rates": part("Rates"), "fuse": part("Fuse")},
}


def write(name="config.yaml", /, args=(), **parts):
    """`BASE` with other arguments and parts. 26 rows make seven batches, the last of two rows."""
    tree = copy.deepcopy({**BASE, **parts, "args": {**BASE["args"], **dict(args)}})
    tree["args"] = {key: value for key, value in tree["args"].items() if value is not None}
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(yaml.safe_dump({key: node for key, node in tree.items() if node is not None}))
    return name


def launched(path, *overrides, kind=Launcher):
    with isolated():
        return kind(path, overrides).run()


def crashed(path, step, *overrides, kind=Launcher):
    with isolated():
        os.environ["CRASH_AT"] = str(step)
        try:
            kind(path, overrides).run()
        except Crash:
            return
    raise AssertionError(f"The run ended before step {step}.")


def resumed(folder, *overrides, kind=Launcher, **settings):
    with isolated():
        return kind.resume(folder, overrides, **settings).run()


def rates(trainer):
    (found,) = [each for each in trainer.callback_handler.callbacks if isinstance(each, Rates)]
    return found.seen


def saved_weights(folder):
    safe = Path(folder, "model.safetensors")
    return load_file(safe) if safe.exists() else dict(torch.load(safe.with_name("pytorch_model.bin")))


def command(*arguments):
    """The exit status, and what went to standard output and standard error."""
    out, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors), isolated():
        status = cli.main(["run", *map(str, arguments)])
    return status, out.getvalue(), errors.getvalue()


def dumped(*arguments):
    status, out, errors = command(*arguments, "--dump-config")
    assert status == 0, errors
    return yaml.safe_load(out)


def refusal(*arguments):
    """Which must come before any model is loaded."""
    LOADED.clear()
    status, out, errors = command(*arguments)
    assert (status, out, LOADED) == (2, "", []), errors
    return errors
