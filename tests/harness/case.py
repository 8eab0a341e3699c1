"""One training set-up, described so that it can be built again for each trainer class."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable
from unittest import mock

import torch
from accelerate.state import AcceleratorState, GradientState

from looptrainer import LoopOptions, LoopTrainer
from tests.harness import stock
from tests.harness.devices import DEVICE
from tests.harness.tasks import TASKS, Stream, collate

DEFAULTS = {
    "output_dir": "out",
    "use_cpu": DEVICE == "cpu",
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "remove_unused_columns": False,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 2,
    "learning_rate": 0.01,
    "logging_steps": 2,
    "save_strategy": "no",
    **({"full_determinism": True} if DEVICE == "cuda" else {}),
}
PLAIN_SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}


@dataclasses.dataclass(frozen=True)
class Case:
    """By default 26 rows make seven batches, the last of two rows, and windows of 3, 3 and 1."""

    task: str = "plain"
    options: dict = dataclasses.field(default_factory=dict)
    rows: int = 26
    stream: bool = False
    dropout: float = 0.2
    seed: int = 0
    wrap: Callable = lambda model: model
    extras: Callable = lambda model: {}  # more arguments for the trainer, made anew for each run
    subclass: Callable = lambda base: base
    drive: Callable = lambda trainer: trainer.train()

    def but(self, **changes):
        own = {field.name: changes.pop(field.name) for field in dataclasses.fields(self) if field.name in changes}
        return dataclasses.replace(self, **{"options": {**self.options, **changes}, **own})

    def option(self, name):
        return {**DEFAULTS, **self.options}.get(name)

    @property
    def batches(self):
        rounded = math.floor if self.option("dataloader_drop_last") else math.ceil
        return rounded(self.rows / self.option("per_device_train_batch_size"))

    def model(self):
        return self.wrap(TASKS[self.task].model(self.dropout, self.seed))

    def data(self):
        return TASKS[self.task].rows(self.rows)

    def build(self, base):
        model = self.model()
        parts = {
            "model": model,
            "args": stock.arguments(**{**DEFAULTS, **self.options}),
            "data_collator": collate,
            "train_dataset": Stream(self.data()) if self.stream else self.data(),
            "eval_dataset": TASKS[self.task].rows(5, seed=2),
        }
        return self.subclass(base)(**{**parts, **self.extras(model)})

    def train(self, base):
        with isolated():
            trainer = self.build(base)
            self.drive(trainer)
        return trainer

    def healthy(self):
        """The nearest case that the installed stock Trainer gets right: fewer rows, or else no accumulation."""
        size = self.option("gradient_accumulation_steps")
        # `compare` tells stock about a model that drops the count, which then behaves like the plain one.
        task = "plain" if self.task == "classifier" else self.task
        smoothing = bool(self.option("label_smoothing_factor"))
        if size == 1 or stock.wrong_gradient(task) or (smoothing and stock.wrong_gradient(self.task, smoothing=True)):
            return self.but(gradient_accumulation_steps=1)
        spare, rows, case = self.batches % size, self.option("per_device_train_batch_size"), self
        if spare and stock.wrong_gradient(task, short_window=True, stream=self.stream):
            change = -spare if self.batches > size else size - spare
            case = self.but(rows=self.rows + change * rows)
        is_alone = case.batches % size == 1
        if case.rows % rows and not (is_alone or self.option("dataloader_drop_last") or stock.weighs_by_token(task)):
            return case.but(rows=case.batches * rows)  # It gives a short micro-batch a full one's weight.
        return case


def looping(base=LoopTrainer, **options):
    """`base` with these loop options."""
    return type(base.__name__, (base,), {"loop_options": LoopOptions(**options)})


@contextlib.contextmanager
def isolated():
    """accelerate keeps its settings in process-wide state and in the environment."""
    with mock.patch.dict(os.environ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            if DEVICE == "cuda":  # `full_determinism` has turned it on.
                torch.use_deterministic_algorithms(False)
