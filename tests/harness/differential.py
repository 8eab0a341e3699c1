"""Run stock and ours from the same seed, and compare everything that a user can observe."""

import contextlib
import dataclasses
import json
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, trainer_callback

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.case import isolated

OUR_FILES = re.compile(r"looptrainer_(manifest\.json|state(_\d+)?\.safetensors)|_looptrainer\.lock")
OUR_FIGURES = ("real_tokens_per_second", "padding_share")
TIMINGS = re.compile(r"runtime|per_second|preparation_time|step_time|_mem_")


def comparable(value):
    """Plain data that is equal only if the originals are equal to the bit. Timings keep their keys alone."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, torch.Tensor):
        flat = value.detach().reshape(-1).cpu().contiguous()
        return str(value.dtype), tuple(value.shape), hash(bytes(flat.view(torch.uint8).tolist()))
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if key not in OUR_FIGURES}
        return {key: "timing" if TIMINGS.search(str(key)) else comparable(item) for key, item in kept.items()}
    if isinstance(value, (list, tuple)):
        return [comparable(item) for item in value]
    return "nan" if isinstance(value, float) and value != value else value


class Recorder(TrainerCallback):
    """Notes every event with what a callback could see at that moment."""

    def __init__(self, ignore):
        self.events, self.ignore = [], ignore

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)

        def note(args, state, control, model=None, optimizer=None, logs=None, metrics=None, **others):
            seen = {"state": state, "control": control, "logs": logs, "metrics": metrics, "training": model.training}
            seen["given"] = sorted(key for key, value in others.items() if value is not None)
            seen["rates"] = optimizer and [group["lr"] for group in optimizer.param_groups]
            seen["gradients"] = sum(parameter.grad is not None for parameter in model.parameters())
            seen["weights"] = sum(parameter.detach().cpu().double().sum().item() for parameter in model.parameters())
            self.events.append((name, comparable({key: seen[key] for key in seen if key not in self.ignore})))

        return note


class Wiring(TrainerCallback):
    """4.49 leaves on the state what it should give to callbacks."""

    def __init__(self, trainer):
        self.handler = trainer.callback_handler

    def on_train_begin(self, args, state, control, **kwargs):
        for name in ("model", "optimizer", "lr_scheduler", "train_dataloader"):
            setattr(self.handler, name, getattr(state, name))


@contextlib.contextmanager
def recorded_bars():
    calls = []

    class Bar(trainer_callback.tqdm):
        def __init__(self, **options):
            calls.append(("open", options))
            super().__init__(**{**options, "disable": True})

        def update(self, n=1):
            calls.append(("update", n))

        def write(self, text):
            text = re.sub(rf", '({'|'.join(OUR_FIGURES)})': [^,}}]+", "", text)
            calls.append(("write", re.sub(r"(runtime|per_second|preparation_time)': [^,}]+", r"\1", text)))

        def close(self):
            calls.append(("close",))

        def __del__(self):
            """The base class closes here, at a moment of the collector's choosing."""

    with mock.patch.object(trainer_callback, "tqdm", Bar):
        yield calls


def read_folder(folder):
    def read(path):
        if path.suffix == ".json":
            return comparable(json.loads(path.read_text()))
        if path.suffix == ".safetensors":
            return comparable(load_file(path))
        if path.name == "training_args.bin":
            return {**torch.load(path, weights_only=False).to_dict(), "logging_dir": "has the time in it"}
        if path.suffix in (".pt", ".pth", ".bin"):
            return comparable(torch.load(path, weights_only=False))  # written by this test a moment ago
        return path.read_bytes()

    files = {str(path.relative_to(folder)): path for path in sorted(Path(folder).rglob("*")) if path.is_file()}
    contents = {name: read(path) for name, path in files.items() if not OUR_FILES.fullmatch(path.name)}
    for name, content in contents.items():
        if name.endswith("adapter_config.json"):
            content.get("target_modules", []).sort()  # a set
    return contents


@dataclasses.dataclass
class Outcome:
    trainer: Trainer
    output: object
    observed: dict

    @property
    def events(self):
        return [name for name, _ in self.observed["events"]]

    def logged(self, key):
        return [entry[key] for entry in self.trainer.state.log_history if key in entry]


def keep_generators(trainer):
    """Stock's evaluation draws from the generator that training uses, which is a listed difference."""
    loop = trainer.evaluation_loop

    def forked(*args, **kwargs):
        with torch.random.fork_rng():
            torch.manual_seed(trainer.args.seed + trainer.args.process_index)
            return loop(*args, **kwargs)

    trainer.evaluation_loop = forked


def observe(case, base, ignore=()):
    """Train in a folder of its own, under the same relative paths as every other run."""
    home, recorder = Path.cwd(), Recorder(ignore)
    os.chdir(tempfile.mkdtemp(dir=home))
    try:
        with isolated(), recorded_bars() as bars:
            trainer = case.build(base)
            if base is Trainer and stock.drops_count(case.task) and not _smoother_counts(case):
                trainer.model_accepts_loss_kwargs = False  # upstream's own remedy for such a model
            if base is Trainer and stock.between("4.49", "4.50"):
                trainer.add_callback(Wiring(trainer))
            if not isinstance(trainer, LoopTrainer):
                keep_generators(trainer)
            trainer.add_callback(recorder)
            output = case.drive(trainer)
        observed = {
            "weights": comparable(trainer.model.state_dict()),
            "events": recorder.events,
            "log": comparable(trainer.state.log_history),
            "output": comparable(output),
            "files": read_folder("."),
            "progress bar": bars,
            "generator": comparable(torch.get_rng_state()),
            "afterwards": (trainer.is_in_train, [len(module._forward_hooks) for module in trainer.model.modules()]),
        }
    finally:
        os.chdir(home)
    return Outcome(trainer, output, observed)


def _smoother_counts(case):
    return case.option("label_smoothing_factor") and stock.since("5.15")


def first_difference(ours, theirs, path=""):
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        pairs = [(key, ours[key], theirs[key]) for key in ours]
    elif isinstance(ours, (list, tuple)) and isinstance(theirs, (list, tuple)):
        pairs = list(zip(range(len(ours)), ours, theirs, strict=False))
    else:
        pairs = []
    deeper = (first_difference(a, b, f"{path}[{key!r}]") for key, a, b in pairs if a != b)
    return next(deeper, f"{path}: ours {ours!r:.300} but stock {theirs!r:.300}")


def compare(case, ours=LoopTrainer, ignore=()):
    """Assert that `ours` does what stock does, on the nearest case that stock gets right. Returns our outcome."""
    case = case.healthy()
    theirs, mine = observe(case, Trainer, ignore), observe(case, ours, ignore)
    differences = [
        first_difference(value, theirs.observed[aspect], aspect)
        for aspect, value in mine.observed.items()
        if value != theirs.observed[aspect]
    ]
    assert not differences, "\n".join(differences)
    return mine
