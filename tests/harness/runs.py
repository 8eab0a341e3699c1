"""Runs that are saved, interrupted and resumed."""

import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from looptrainer import LoopTrainer
from tests.harness.callbacks import Crash, CrashAt
from tests.harness.case import Case
from tests.harness.differential import comparable
from tests.harness.oracle import flat
from tests.harness.tasks import TASKS, Stream, collate

# 24 rows make six batches and six updates in each of two epochs.
SAVING = Case(rows=24).but(gradient_accumulation_steps=1, save_strategy="steps", save_steps=2)


def given(case, **parts):
    """`case` with more arguments for the trainer. Each is a function that makes its value anew."""

    def extras(model):
        made = case.extras(model)
        for name, make in parts.items():
            made[name] = [*made.get(name, []), *make()] if name == "callbacks" else make()
        return made

    return case.but(extras=extras)


def resumed(case, checkpoint=True, base=LoopTrainer):
    """From other initial weights, so that nothing passes by starting again."""
    return case.but(seed=9, drive=lambda trainer: trainer.train(checkpoint)).train(base)


def crashed(case, step, base=LoopTrainer):
    """Train, and fail when `step` updates are done."""

    def drive(trainer):
        with pytest.raises(Crash):
            trainer.train()

    return given(case, callbacks=lambda: [CrashAt(step)]).but(drive=drive).train(base)


def await_writer():
    for thread in threading.enumerate():
        if thread.name.startswith("looptrainer-save"):
            thread.join()


def steps_saved(folder="out"):
    names = (path.name.removeprefix("checkpoint-") for path in Path(folder).glob("checkpoint-*"))
    return sorted(int(name) for name in names if name.isdigit())


def weights_file(folder):
    (path,) = [path for path in Path(folder).iterdir() if path.name.endswith(("model.safetensors", "model.bin"))]
    return path


def same_weights(first, second):
    return torch.equal(flat(first.model), flat(second.model))


def history(trainer):
    return comparable(trainer.state.log_history)


def assert_resumes_exactly(case, base=LoopTrainer, steps=None):
    """From every checkpoint: the uninterrupted run's weights and log. Returns that run."""
    whole = case.but(output_dir="whole").train(base)
    assert len(steps_saved("whole")) > 1
    for step in steps or steps_saved("whole"):
        again = resumed(case.but(output_dir=f"from-{step}"), f"whole/checkpoint-{step}", base)
        assert same_weights(again, whole), f"from step {step}"
        assert history(again) == history(whole), f"from step {step}"
    return whole


def scored(case, scores):
    """`scores[n - 1]` is the metric after step n; lower is better."""

    def subclass(base):
        class Scored(case.subclass(base)):
            def __init__(self, **arguments):
                super().__init__(**arguments, compute_metrics=lambda _: {"score": scores[self.state.global_step - 1]})

        return Scored

    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    return case.but(subclass=subclass, metric_for_best_model="score", greater_is_better=False, **options)


class Steps(TrainerCallback):
    """The weights after each step."""

    def __init__(self):
        self.weights = {}

    def on_step_end(self, args, state, control, model=None, **kwargs):
        self.weights[state.global_step] = flat(model)

    def held_by(self, trainer):
        return next(step for step, weights in self.weights.items() if torch.equal(weights, flat(trainer.model)))


def numbered(count):
    """Rows whose first input is their own index."""
    return [{**row, "x": [index / 64, *row["x"][1:]]} for index, row in enumerate(TASKS["plain"].rows(count))]


def noting_rows(seen):
    """For `Case.wrap`: each training batch of `numbered` rows adds its indices to `seen`."""

    def wrap(model):
        def note(module, args, kwargs, output):
            if module.training:
                seen.append([round(value * 64) for value in kwargs["x"][:, 0].tolist()])

        model.register_forward_hook(note, with_kwargs=True)
        return model

    return wrap


def noise():
    return 0.1 * (torch.rand(()).item() + random.random() + np.random.rand())


class Augmented(torch.utils.data.Dataset):
    """Reading a row draws from all three global generators."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {**self.rows[index], "labels": self.rows[index]["labels"] + noise()}


def noisy_collate(rows):
    batch = collate(rows)
    return {**batch, "labels": batch["labels"] + noise()}


class ShuffledStream(Stream):
    """Reshuffles each time that it is read, with torch's global generator, and while it is being read."""

    def __iter__(self):
        rows = list(self.rows)
        while rows:
            yield rows.pop(torch.randint(len(rows), ()).item())
