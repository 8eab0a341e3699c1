"""The doctor's checks. Each trains tiny models, and returns whether it has passed and what it has found."""

from __future__ import annotations

import os
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from looptrainer import compat
from looptrainer.options import LoopOptions
from looptrainer.trainer import LoopTrainer

_ROWS, _BATCH, _WINDOW, _RATE = 26, 4, 3, 0.1  # This makes seven batches, in windows of 3, 3 and 1.
_TOLERANCE = 1e-4
_SGD: dict[str, Any] = {
    "optim": "sgd",
    "learning_rate": _RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "num_train_epochs": 1,
    "gradient_accumulation_steps": _WINDOW,
}

Rows = list[list[int]]
Check = Callable[[], tuple[bool, str]]


def _language_model() -> torch.nn.Module:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config: Any = transformers.LlamaConfig
    model: torch.nn.Module = transformers.LlamaForCausalLM(config(vocab_size=32, max_position_embeddings=16, **sizes))
    return model


class _PlainModel(torch.nn.Module):
    """A model that takes no label count."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Embedding(32, 16), torch.nn.Dropout(dropout), torch.nn.Linear(16, 32)
        )

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.cross_entropy(self.layers(input_ids).flatten(0, 1), labels.flatten())}


def _rows() -> Rows:
    generator = random.Random(0)
    return [[generator.randrange(1, 32) for _ in range(generator.randrange(3, 12))] for _ in range(_ROWS)]


def _collate(rows: Rows) -> dict[str, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    labels[:, 0] = -100  # Releases disagree on whether the first token counts.
    return {"input_ids": ids, "labels": labels}


def _fresh(make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    torch.manual_seed(0)
    return make()


def _weights(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()])


def _distance(got: torch.Tensor, expected: torch.Tensor, make: Callable[[], torch.nn.Module]) -> float:
    """As a share of what training has changed."""
    return float((got - expected).norm() / (expected - _weights(_fresh(make))).norm())


@contextmanager
def _environment_restored() -> Iterator[None]:
    """Some releases keep the device and the precision there, for every later trainer."""
    before = dict(os.environ)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _train(
    trainer_class: Any, make: Callable[[], torch.nn.Module], checkpoint: str | None = None, **options: Any
) -> tuple[torch.Tensor, list[Rows]]:
    """The trained weights, and the batches in the order that they were drawn."""
    model, batches = _fresh(make), []

    def collate(rows: Rows) -> dict[str, torch.Tensor]:
        batches.append(rows)
        return _collate(rows)

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    data = {"per_device_train_batch_size": _BATCH, "remove_unused_columns": False}
    with _environment_restored(), tempfile.TemporaryDirectory() as folder:
        if options.get("use_cpu", True):
            os.environ.pop("ACCELERATE_TORCH_DEVICE", None)  # It would win over `use_cpu`.
        args = transformers.TrainingArguments(**{"output_dir": folder, "use_cpu": True, **quiet, **data, **options})
        with compat.on_one_device(args):
            trainer_class(model=model, args=args, train_dataset=_rows(), data_collator=collate).train(checkpoint)
    return _weights(model), batches


def _same_as_trainer(make: Callable[[], torch.nn.Module]) -> tuple[bool, str]:
    theirs, ours = (_train(trainer, make, num_train_epochs=2)[0] for trainer in (transformers.Trainer, LoopTrainer))
    same = torch.equal(theirs, ours)
    return same, "identical to Trainer" if same else f"differs from Trainer by {(theirs - ours).abs().max():.1e}"


def _plain_loop(make: Callable[[], torch.nn.Module], batches: list[Rows]) -> torch.Tensor:
    model = _fresh(make)
    optimizer = torch.optim.SGD(model.parameters(), lr=_RATE)
    for start in range(0, len(batches), _WINDOW):
        window = batches[start : start + _WINDOW]
        model(**_collate([row for batch in window for row in batch]))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return _weights(model)


def _accumulates(make: Callable[[], torch.nn.Module]) -> tuple[bool, str]:
    (ours, batches), (theirs, _) = (_train(trainer, make, **_SGD) for trainer in (LoopTrainer, transformers.Trainer))
    our_error, their_error = (_distance(got, _plain_loop(make, batches), make) for got in (ours, theirs))
    if not our_error < _TOLERANCE:
        return False, f"{our_error:.1%} away from a plain torch loop (Trainer: {their_error:.1%})"
    if their_error < _TOLERANCE:
        return True, "equals a plain torch loop, and so does Trainer"
    return True, f"equals a plain torch loop; Trainer is {their_error:.0%} away on this release"


def _near_plain_loop(trainer_class: Any, rounding: float, **options: Any) -> tuple[bool, str]:
    """On the device, where the plain loop has run on the CPU."""
    ours, batches = _train(trainer_class, _language_model, **_SGD, use_cpu=False, **options)
    error = _distance(ours, _plain_loop(_language_model, batches), _language_model)
    return error < rounding, f"{error:.1e} away from a plain torch loop in fp32 on the CPU"


def _resumes_exactly() -> tuple[bool, str]:
    make = partial(_PlainModel, dropout=0.2)
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = _SGD | {
            "output_dir": folder,
            "use_cpu": False,
            "save_strategy": "steps",
            "save_steps": 2,
        }
        whole = _train(LoopTrainer, make, **options)[0]
        resumed = _train(LoopTrainer, make, checkpoint=os.path.join(folder, "checkpoint-2"), **options)[0]
    # A GPU adds up in no fixed order. Other dropout masks would be a thousand times further away.
    error = _distance(resumed, whole, make)
    return error < _TOLERANCE, f"{error:.1e} away from the uninterrupted run"


def default_device() -> tuple[torch.device, str]:
    """The one that Trainer would take, and its name."""
    with _environment_restored(), tempfile.TemporaryDirectory() as folder:
        device = transformers.TrainingArguments(folder, report_to=[]).device
    name = getattr(getattr(torch, device.type, None), "get_device_name", str)
    return device, name(device)


def device_checks(device: torch.device) -> dict[str, Check]:
    if device.type == "cpu":
        return {}
    unpadding = partial(LoopTrainer, loop_options=LoopOptions(unpad=True))
    precisions: dict[str, tuple[float, dict[str, bool]]] = {"fp32": (5e-3, {})}  # A GPU may multiply in TF32.
    if device.type == "cuda":
        has_bf16 = torch.version.hip or torch.cuda.get_device_capability(device)[0] >= 8
        precisions |= {name: (5e-2, {name: True}) for name in (("bf16", "fp16") if has_bf16 else ("fp16",))}
    checks: dict[str, Check] = {f"{device.type}, resume with dropout": _resumes_exactly}
    for name, (rounding, options) in precisions.items():
        checks[f"{device.type}, {name}"] = partial(_near_plain_loop, LoopTrainer, rounding, **options)
        checks[f"{device.type}, {name}, unpad"] = partial(_near_plain_loop, unpadding, rounding, **options)
    return checks


CHECKS: dict[str, Check] = {
    "plain model, AdamW and dropout": lambda: _same_as_trainer(lambda: _PlainModel(dropout=0.2)),
    "language model, AdamW": lambda: _same_as_trainer(_language_model),
    "plain model, accumulation": lambda: _accumulates(_PlainModel),
    "language model, accumulation": lambda: _accumulates(_language_model),
}
