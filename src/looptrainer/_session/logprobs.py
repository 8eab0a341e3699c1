"""Compute the log-probabilities of a batch's labelled tokens, without the logits of any other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import checkpoint

from looptrainer import compat
from looptrainer._session.columns import PREFIX, predicted
from looptrainer._unpad.head import Head, chunk_count
from looptrainer._unpad.host import on_device, on_host
from looptrainer._unpad.loss_probes import LossProbe
from looptrainer._unpad.rows import NotExact
from looptrainer._utils.models import core_model

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


def of_targets(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    logits = logits if logits.dtype == torch.float64 else logits.float()
    return logits.gather(1, targets.to(logits.device)[:, None])[:, 0] - logits.logsumexp(1)


def labelled(labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The row and the column of each position that predicts a label, and that label. All are in main memory."""
    (labels,) = on_host([labels])
    rows, columns = predicted(labels).nonzero().unbind(1)
    return rows, columns - 1, labels[rows, columns]


def _in_chunks(head: Head, project: Callable[..., Any], hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """A chunk's logits are computed again in the backward pass, so that only one chunk's ever exist."""

    def score(states: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return of_targets(head.finish(project(states[None])[0]), wanted)

    if (count := chunk_count(hidden, head.width)) == 1:
        return score(hidden, targets)
    chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
    return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])


class Scorer:
    """Construct it outside of any forward pass, as it tries the model.

    Attributes:
        head: What the model does between its output layer and its loss. If that is not known, or under FSDP, the model
            is left to do it, on all of a micro-batch's labelled positions at once.
    """

    def __init__(self, trainer: LoopTrainer) -> None:
        self._core = core_model(trainer)
        self._layer: Any = getattr(self._core, "get_output_embeddings", lambda: None)()
        if self._layer is None or not compat.predicts_next_token(trainer):
            raise ValueError(
                f"Log-probabilities need a causal language model, and a {type(self._core).__name__} is none. "
                "Give a function of (model, batch) as loss_fn."
            )
        self._options = compat.without_cache(self._core)
        self.head: Head | None = None
        if not trainer.is_fsdp_enabled:
            with suppress(NotExact):
                self.head = LossProbe(trainer).head()

    def __call__(self, model: Any, batch: Mapping[str, Any]) -> torch.Tensor:
        """Return the labelled tokens' log-probabilities as one tensor, in the order of their rows."""
        rows, columns, targets = labelled(batch["labels"])
        project, head, found = self._layer.forward, self.head, []

        def on_labelled_positions(hidden: torch.Tensor) -> Any:
            soft_prompt = hidden.shape[1] - batch["labels"].shape[1]
            picked = hidden[on_device(rows, hidden.device), on_device(columns + soft_prompt, hidden.device)]
            if head is None:
                return project(picked[None])
            found.append(_in_chunks(head, project, picked, on_device(targets, hidden.device)))
            # DDP finds the parameters that are used by way of the model's outputs.
            return found[-1][:1].to(hidden.dtype).expand(len(hidden), 1, head.width)

        inputs = {key: value for key, value in batch.items() if key != "labels" and not key.startswith(PREFIX)}
        with compat.forward_replaced(self._layer, on_labelled_positions):
            logits = model(**inputs, **self._options, return_dict=True)["logits"]
        if head is not None:
            return found[0]
        if logits.shape[:2] != (1, len(targets)):
            raise ValueError("This model's logits don't come from its output layer. Give a function as loss_fn.")
        return of_targets(logits[0], on_device(targets, logits.device))
