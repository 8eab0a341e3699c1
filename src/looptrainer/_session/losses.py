"""The losses that a session knows by name. Each is a function of the labelled tokens' log-probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch
from torch.nn.functional import logsigmoid

from looptrainer._loss.trace import declare_reduction, untraced
from looptrainer._session.columns import PREFIX
from looptrainer._session.logprobs import Scorer, labelled
from looptrainer._unpad.host import on_device
from looptrainer._utils.errors import nearest

Metrics = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Tokens:
    """A micro-batch's labelled tokens. `row` says which of its `rows` each one is in."""

    logprobs: torch.Tensor
    columns: Mapping[str, torch.Tensor]
    row: torch.Tensor
    rows: int

    def summed_by_row(self, values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(self.rows).index_add(0, self.row, values)


class Objective:
    """A loss with its settings.

    Attributes:
        columns: Those that it reads from the rows, each with its default or `None`.
        reduction: What it is a mean over.
        together: The rows that must be in one micro-batch.
        allows_dropout: False if it compares with log-probabilities that were computed without dropout.
    """

    together: ClassVar[int] = 1
    allows_dropout: ClassVar[bool] = True
    reduction = "labels"

    @property
    def columns(self) -> dict[str, float | None]:
        raise NotImplementedError

    def __call__(self, tokens: Tokens) -> tuple[torch.Tensor, Metrics]:
        raise NotImplementedError


@dataclass(frozen=True)
class CrossEntropy(Objective):
    @property
    def columns(self) -> dict[str, float | None]:
        return {"weights": 1.0}

    def __call__(self, tokens: Tokens) -> tuple[torch.Tensor, Metrics]:
        return -(tokens.columns["weights"] * tokens.logprobs).mean(), {}


@dataclass(frozen=True)
class ImportanceSampling(Objective):
    """`beta` weights the KL divergence from the reference, by the estimator that GRPO uses."""

    beta: float = 0.0
    allows_dropout = False

    @property
    def columns(self) -> dict[str, float | None]:
        return dict.fromkeys(["old_logprobs", "advantages", *["ref_logprobs"] * bool(self.beta)])

    def gain(self, ratio: torch.Tensor, advantages: torch.Tensor) -> tuple[torch.Tensor, Metrics]:
        return ratio * advantages, {}

    def __call__(self, tokens: Tokens) -> tuple[torch.Tensor, Metrics]:
        ratio = (tokens.logprobs - tokens.columns["old_logprobs"]).exp()
        gain, metrics = self.gain(ratio, tokens.columns["advantages"])
        if self.beta:
            gap = tokens.columns["ref_logprobs"] - tokens.logprobs
            divergence = gap.exp() - gap - 1
            gain, metrics["kl"] = gain - self.beta * divergence, divergence.mean()
        return -gain.mean(), {"ratio": ratio.mean(), **metrics}


@dataclass(frozen=True)
class Ppo(ImportanceSampling):
    clip_low: float = 0.2
    clip_high: float = 0.2

    def gain(self, ratio: torch.Tensor, advantages: torch.Tensor) -> tuple[torch.Tensor, Metrics]:
        free, clipped = ratio * advantages, ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * advantages
        return torch.minimum(free, clipped), {"clipped": (clipped < free).float().mean()}


@dataclass(frozen=True)
class Dpo(Objective):
    """Each chosen row is followed by its rejected one."""

    beta: float = 0.1
    together = 2
    allows_dropout = False
    reduction = "rows"

    @property
    def columns(self) -> dict[str, float | None]:
        return {"ref_logprobs": None}

    def __call__(self, tokens: Tokens) -> tuple[torch.Tensor, Metrics]:
        rewards = self.beta * tokens.summed_by_row(tokens.logprobs - tokens.columns["ref_logprobs"])
        margins = rewards[::2] - rewards[1::2]
        return -logsigmoid(margins).mean(), {"accuracy": (margins > 0).float().mean(), "margin": margins.mean()}


@dataclass(frozen=True)
class Linearised(Objective):
    """A part of a loss of the whole call, whose value and slopes a first pass has put into the columns."""

    reduction: str = "rows"

    @property
    def columns(self) -> dict[str, float | None]:
        return {"slope": 0.0, "value": 0.0}  # A filler has neither.

    def __call__(self, tokens: Tokens) -> tuple[torch.Tensor, Metrics]:
        change = tokens.logprobs - tokens.logprobs.detach()
        count = {"rows": tokens.rows, "labels": len(change), "sum": 1}[self.reduction]
        return (tokens.columns["value"] + tokens.columns["slope"] * change).sum() / count, {}


_BY_NAME: dict[str, Any] = {
    "cross_entropy": CrossEntropy,
    "importance_sampling": ImportanceSampling,
    "ppo": Ppo,
    "dpo": Dpo,
}


def by_name(name: str, settings: Mapping[str, Any]) -> Objective:
    if name not in _BY_NAME:
        raise ValueError(
            f"loss_fn must be a function or one of {', '.join(_BY_NAME)}, not {name!r}.{nearest(name, _BY_NAME)}"
        )
    known = [each.name for each in fields(_BY_NAME[name])]
    for key, value in settings.items():
        if key not in known:
            raise TypeError(
                f"The loss {name!r} takes {', '.join(known) or 'no setting'}, not {key!r}.{nearest(key, known)}"
            )
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value < math.inf:
            raise ValueError(f"{key} must be a finite number, 0 or more, not {value!r}.")
    objective: Objective = _BY_NAME[name](**settings)
    return objective


@dataclass(frozen=True)
class LogprobLoss:
    """An objective as a `loss_fn`. Two are equal if their objectives are. `note` is shown each batch's scores."""

    objective: Objective
    scorer: Scorer = field(compare=False)
    note: Callable[[torch.Tensor, torch.Tensor], None] = field(compare=False, default=lambda ids, logprobs: None)
    reads_only_labelled = True  # This spares it the trials that `unpad` gives a loss of the user's.

    def __call__(self, model: Any, batch: Mapping[str, Any]) -> tuple[torch.Tensor, Metrics]:
        with untraced():
            logprobs = self.scorer(model, batch)
            self.note(batch["input_ids"], logprobs)
            rows, before, _ = (on_device(each, logprobs.device) for each in labelled(batch["labels"]))
            columns = {
                name: batch[PREFIX + name].to(logprobs)[rows, before + 1]
                if PREFIX + name in batch
                else logprobs.new_tensor(default)
                for name, default in self.objective.columns.items()
            }
            loss, metrics = self.objective(Tokens(logprobs, columns, rows, len(batch["labels"])))
        for value in (loss, *metrics.values()):
            declare_reduction(value, self.objective.reduction)  # type: ignore[arg-type]
        return loss, metrics
