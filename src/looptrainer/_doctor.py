"""`looptrainer doctor`: does LoopTrainer work with what is installed here?"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import logging
import platform
import random
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from looptrainer import __version__, compat
from looptrainer._utils.logging import logger
from looptrainer.trainer import LoopTrainer

_PACKAGES = ("transformers", "accelerate", "torch", "peft", "trl")
_COVERAGE = {
    "combination": "yes, this combination of transformers, accelerate and torch",
    "release": "this transformers, but with another accelerate or torch",
    "no": "no; the checks below are the evidence",
}
_ROWS, _BATCH, _WINDOW, _RATE = 26, 4, 3, 0.1  # This makes seven batches, in windows of 3, 3 and 1.
_TOLERANCE = 1e-4

Rows = list[list[int]]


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
        return {"loss": torch.nn.functional.cross_entropy(self.layers(input_ids).transpose(1, 2), labels)}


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
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def _train(trainer_class: Any, make: Callable[[], torch.nn.Module], **options: Any) -> tuple[torch.Tensor, list[Rows]]:
    """The trained weights, and the batches in the order that they were drawn."""
    model, batches = _fresh(make), []

    def collate(rows: Rows) -> dict[str, torch.Tensor]:
        batches.append(rows)
        return _collate(rows)

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    data = {"per_device_train_batch_size": _BATCH, "remove_unused_columns": False}
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, use_cpu=True, **{**quiet, **data, **options})
        trainer_class(model=model, args=args, train_dataset=_rows(), data_collator=collate).train()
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
    sgd = {"optim": "sgd", "learning_rate": _RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    options = {**sgd, "num_train_epochs": 1, "gradient_accumulation_steps": _WINDOW}
    (ours, batches), (theirs, _) = (_train(trainer, make, **options) for trainer in (LoopTrainer, transformers.Trainer))
    expected = _plain_loop(make, batches)
    our_error, their_error = (
        (got - expected).norm() / (expected - _weights(_fresh(make))).norm() for got in (ours, theirs)
    )
    if not our_error < _TOLERANCE:
        return False, f"{our_error:.1%} away from a plain torch loop (Trainer: {their_error:.1%})"
    if their_error < _TOLERANCE:
        return True, "equals a plain torch loop, and so does Trainer"
    return True, f"equals a plain torch loop; Trainer is {their_error:.0%} away on this release"


_CHECKS: dict[str, Callable[[], tuple[bool, str]]] = {
    "plain model, AdamW and dropout": lambda: _same_as_trainer(lambda: _PlainModel(dropout=0.2)),
    "language model, AdamW": lambda: _same_as_trainer(_language_model),
    "plain model, accumulation": lambda: _accumulates(_PlainModel),
    "language model, accumulation": lambda: _accumulates(_language_model),
}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def examine() -> dict[str, Any]:
    """Run the checks, and return the report that `--json` prints."""
    checks = []
    for name, check in _CHECKS.items():
        try:
            with _quiet():
                ok, detail = check()
        except Exception as error:  # On an unknown release anything may break, and that is the finding.
            ok, detail = False, f"{type(error).__name__}: {error}"
        checks.append({"name": name, "ok": ok, "detail": detail})
    versions = {"looptrainer": __version__, "python": platform.python_version()}
    return {
        "versions": versions | {package: compat.installed(package) for package in _PACKAGES},
        "tested": compat.coverage(),
        "features": dataclasses.asdict(compat.FEATURES),
        "checks": checks,
        "ok": all(check["ok"] for check in checks),
    }


def describe(report: dict[str, Any]) -> str:
    """Format the report of `examine` for the terminal."""
    lines = [f"{name:<14}{version or 'not installed'}" for name, version in report["versions"].items()]
    lines += [f"{'tested':<14}{_COVERAGE[report['tested']]}", ""]
    for title, wanted in (("Features present", True), ("Features absent, and guarded", False)):
        names = ", ".join(name for name, present in report["features"].items() if present == wanted)
        lines += [f"{title}:", textwrap.fill(names or "none", 100, initial_indent="  ", subsequent_indent="  "), ""]
    lines += [f"{'ok' if check['ok'] else 'FAIL':<6}{check['name']}: {check['detail']}" for check in report["checks"]]
    verdict = "LoopTrainer works here." if report["ok"] else "Do not train with LoopTrainer in this environment."
    return "\n".join([*lines, "", verdict])
