"""Collect each row's log-probabilities from the pass that computes its loss, whichever loss that is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from looptrainer import compat
from looptrainer._loss.trace import untraced
from looptrainer._session.columns import predicted
from looptrainer._session.logprobs import labelled, of_targets
from looptrainer._unpad.head import LabelledOutput, chunk_count
from looptrainer._unpad.host import on_device, on_host
from looptrainer._utils.models import uncompiled

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

Place = tuple[int, int]  # It is a micro-batch's position in the call, and a row's in that micro-batch.


def _is_text(batch: Any) -> bool:
    ids, labels = (batch.get(key) if isinstance(batch, Mapping) else None for key in ("input_ids", "labels"))
    return torch.is_tensor(ids) and torch.is_tensor(labels) and ids.ndim == 2 and ids.shape == labels.shape


def _of_logits(logits: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    parts = (each.tensor_split(chunk_count(rows, logits.shape[2])) for each in (rows, columns, targets))
    return torch.cat([of_targets(logits[row, column], target) for row, column, target in zip(*parts, strict=True)])


class Recorder:
    """For one call. A model's inputs are recognised by the identity of their `input_ids`.

    Attributes:
        applies: The model is a causal LM, and the batches have a label for each token.
    """

    def __init__(self, trainer: LoopTrainer, batches: Sequence[Any], window: Sequence[Any]) -> None:
        self._trainer, self._window, self._found = trainer, window, dict[Place, torch.Tensor]()
        self.applies = compat.predicts_next_token(trainer) and all(map(_is_text, batches))
        self._batches = batches if self.applies else ()
        labels = on_host([batch["labels"] for batch in self._batches])
        self._counts = [predicted(each).sum(1).tolist() for each in labels]
        self._originals = WeakIdKeyDictionary()  # type: ignore[no-untyped-call,unused-ignore]

    def following_copies(self) -> AbstractContextManager[None]:
        """Inside the block, a copy that Trainer makes of an input stands for that input."""

        def note(copy: Any, original: Any) -> None:
            if torch.is_tensor(copy) and torch.is_tensor(original):
                self._originals[copy] = self._originals.get(original, original)

        return compat.input_copies_noted(self._trainer, note)

    def _places(self, ids: Any) -> list[Place] | None:
        ids = self._originals.get(ids, ids)
        for number, batch in enumerate(self._batches):
            own = batch["input_ids"]
            if ids is own:
                return [(number, row) for row in range(len(own))]
            if ids._base is own and ids.shape[1:] == own.shape[1:]:  # A lack of memory has had it cut.
                return [(number, ids.storage_offset() // own.stride(0) + row) for row in range(len(ids))]
        unpadder = self._trainer._loop_parts.micro_batcher.unpadder
        numbers = {id(batch): number for number, batch in enumerate(self._batches)}
        rows = unpadder.rows_of(ids) if unpadder else ()
        is_known = rows and all(id(self._window[row.batch]) in numbers for row in rows)
        return [(numbers[id(self._window[row.batch])], row.index) for row in rows] if is_known else None

    def note(self, ids: torch.Tensor, logprobs: torch.Tensor) -> None:
        """Keep `logprobs`, which are those of all the rows of `ids`, one row after the other."""
        if places := self._places(ids):
            counts = [self._counts[number][row] for number, row in places]
            if sum(counts) == len(logprobs):
                self._found.update(zip(places, logprobs.detach().split(counts), strict=True))

    @contextmanager
    def watching(self, trains: bool) -> Iterator[None]:
        """For a loss that is not ours. A call without gradients, or of another adapter, is a reference's."""
        model = self._trainer.model
        if not self.applies or uncompiled(model) is not model or self._trainer.args.torch_compile:
            yield
            return
        adapters = compat.adapters_in_use(model)

        def observe(module: Any, args: Any, kwargs: Any, outputs: Any) -> None:
            ids = kwargs.get("input_ids", next(iter(args), None))
            is_policy = torch.is_grad_enabled() == trains and compat.adapters_in_use(model) == adapters
            if is_policy and torch.is_tensor(ids) and isinstance(outputs, Mapping):
                with untraced(), torch.no_grad():
                    self._note_outputs(self._originals.get(ids, ids), kwargs.get("labels"), outputs)

        with model.register_forward_hook(observe, with_kwargs=True):
            yield

    def _note_outputs(self, ids: torch.Tensor, labels: Any, outputs: Any) -> None:
        if isinstance(outputs, LabelledOutput) and outputs.logprobs is not None:
            self.note(ids, outputs.logprobs)
        elif places := self._places(ids):
            number, first = places[0]
            is_drawn = self._batches[number]["input_ids"] is ids or self._batches[number]["input_ids"] is ids._base
            labels = self._batches[number]["labels"][first : first + len(ids)] if is_drawn else labels
            scores, logits = compat.fused_logprobs(outputs), outputs.get("logits")
            if labels is None or labels.shape != ids.shape or (scores is None and getattr(logits, "ndim", 0) != 3):
                return
            # PEFT's soft prompts put positions before the row's. Fused scores have none for the last token.
            positions = logits.shape[1] if scores is None else scores.shape[1] + 1
            if positions >= ids.shape[1] and (picked := labelled(labels))[0].numel():
                rows, columns, targets = (on_device(x, (logits if scores is None else scores).device) for x in picked)
                columns = columns + positions - ids.shape[1]
                self.note(ids, _of_logits(logits, rows, columns, targets) if scores is None else scores[rows, columns])

    def by_row(self) -> list[torch.Tensor] | None:
        """In main memory, or `None` if the loss has not called the model on some of the rows."""
        counts = {(number, row): count for number, own in enumerate(self._counts) for row, count in enumerate(own)}
        if not self.applies or any(count and place not in self._found for place, count in counts.items()):
            return None
        found = [self._found[place] for place, count in counts.items() if count]
        return (
            list((torch.cat(found).cpu() if found else torch.zeros(0)).split(list(counts.values()))) if counts else []
        )
