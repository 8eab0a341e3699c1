"""Check what the rows' labels would teach the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from looptrainer import compat
from looptrainer._diagnosis import text
from looptrainer._diagnosis.report import NotChecked, Outcome, listed
from looptrainer._diagnosis.sample import Drawn, Sample
from looptrainer._utils.batches import IGNORED
from looptrainer._utils.models import core_model, end_tokens

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_CLEAR_MAJORITY = 0.3  # A row's last label has no token to match, and a repeated token matches twice.
_SHIFTED_TWICE = (
    "The labels are shifted twice, so each token is trained to predict the one after the next. The model shifts them "
    "itself: give it labels that line up with input_ids, and drop the shift in your data, collator or loss."
)
_NOT_SHIFTED = (
    "Each token is trained to predict itself, so the model learns to copy its input. The labels must line up with "
    "input_ids, and a loss of your own must compare logits[:, :-1] with labels[:, 1:]."
)
_OUT_OF_PLACE = (
    "Most labels are not the token at their place in input_ids. Put the prompt and the answer into input_ids, and give "
    "labels of the same length: -100 for the prompt, and then the answer."
)


class _Row(NamedTuple):
    """`ids` and `real` are there if they have an entry for each label. `name` is the row's index in the dataset."""

    name: object
    labels: torch.Tensor
    ids: torch.Tensor | None
    real: torch.Tensor | None
    batch: Any
    position: int

    @property
    def trained(self) -> torch.Tensor:
        return self.labels.ne(IGNORED)


class Targets:
    """Tells from the logits' gradient which token each position is trained towards, whoever wrote the loss.

    Attributes:
        ahead: For each call of the model, the shares of positions whose target is their own token, the next one, and
            the one after that.
        tokens: All the targets.
    """

    def __init__(self) -> None:
        self.ahead: list[list[float]] = []
        self.tokens: set[int] = set()
        self._ids: Any = None

    def watch(self, trainer: LoopTrainer) -> None:
        """Inside a trial, which removes the hooks."""
        model = core_model(trainer)
        if compat.drops_first_label(trainer) and getattr(model, "get_output_embeddings", lambda: None)() is not None:
            model.get_input_embeddings().register_forward_pre_hook(lambda _, args: setattr(self, "_ids", args[0]))
            model.get_output_embeddings().register_forward_hook(self._watch_logits)

    def _watch_logits(self, head: Any, args: Any, logits: torch.Tensor) -> None:
        ids = self._ids

        def note(gradient: torch.Tensor) -> None:
            lowest, target = gradient[:, :-2].min(-1)
            if (trained := lowest < 0).any():
                matches = (target.eq(ids[:, n : ids.shape[1] - 2 + n].to(target))[trained] for n in range(3))
                self.ahead.append([float(each.float().mean()) for each in matches])
                self.tokens.update(target[trained].tolist())

        if logits.requires_grad and torch.is_tensor(ids) and logits.shape[:-1] == ids.shape:
            logits.register_hook(note)


def _rows(drawn: Drawn, first: int) -> Iterator[_Row]:
    batch = drawn.batch if isinstance(drawn.batch, Mapping) else {}
    ids, labels, mask = (batch.get(key) for key in ("input_ids", "labels", "attention_mask"))
    if labels is None and torch.is_tensor(ids) and "completion_mask" in batch:  # That is how DPO marks its answers.
        labels = ids.masked_fill(batch["completion_mask"] == 0, IGNORED)
    if not torch.is_tensor(labels) or labels.is_floating_point() or labels.ndim not in (1, 2):
        return
    ids, mask = (x.cpu() if torch.is_tensor(x) and x.shape == labels.shape else None for x in (ids, mask))
    for row, own in enumerate(labels.cpu()):
        name = drawn.indices[row % len(drawn.indices)] if drawn.indices else first + row
        real = None if mask is None or ids is None else mask[row].ne(0)
        yield _Row(name, own.reshape(-1), None if ids is None else ids[row], real, batch, row)


class Labels:
    """The labels of a sample's rows."""

    def __init__(self, trainer: LoopTrainer, sample: Sample) -> None:
        self._trainer, self._tokenizer, self._rows = trainer, compat.tokenizer(trainer), list[_Row]()
        model, self._is_causal = core_model(trainer), compat.predicts_next_token(trainer)
        self._config = getattr(model, "config", None)
        self._ends = end_tokens(self._tokenizer, self._config, getattr(model, "generation_config", None))
        self._is_seq2seq = bool(getattr(self._config, "is_encoder_decoder", False))
        for drawn in sample.drawn:
            self._rows += _rows(drawn, len(self._rows))
        if self._is_seq2seq:
            self._rows = [row._replace(ids=None, real=None) for row in self._rows]
        self._generates = (self._is_causal or self._is_seq2seq) and any(len(row.labels) > 1 for row in self._rows)
        self._pad = getattr(self._tokenizer or self._config, "pad_token_id", None)
        own_methods = compat.foreign_method(trainer, "compute_loss", "loss_and_metrics", "compute_gradients")
        self._has_own_loss = bool(own_methods or compat.has_loss_function(trainer))

    def example(self) -> str | None:
        row = next((each for each in self._rows if each.trained.any() and text.has_tokens(each.batch)), None)
        if row is None:
            return None
        if row.ids is not None:
            shown = torch.ones_like(row.trained) if row.real is None else row.real | row.trained
            return text.marked(self._tokenizer, row.ids[shown].tolist(), row.labels[shown].tolist())
        ids, labels = text.real_tokens(row.batch, row.position), row.labels[row.trained].tolist()
        answer = text.marked(self._tokenizer if self._generates else None, labels, labels)
        return f"{text.marked(self._tokenizer, ids, [IGNORED] * len(ids))} -> {answer}"

    def check(self, targets: Targets) -> Outcome:
        if not self._rows:
            raise NotChecked("The batches have no classes or tokens under the name labels.")
        problems = [self._without_label(), self._on_padding(targets), self._no_end_token(), self._misaligned(targets)]
        trained = sum(int(row.trained.sum()) for row in self._rows)
        summary = f"{len(self._rows)} rows have {trained:,} labels."
        if self._generates and self._tokenizer is None:
            summary += " The trainer has no tokenizer, so a missing end token may go unnoticed."
        return Outcome(summary, list(filter(None, problems)))

    def _share(self, rows: list[_Row]) -> str:
        return f"{len(rows)} of {len(self._rows)} rows ({listed(list(dict.fromkeys(row.name for row in rows)))})"

    def _without_label(self) -> str | None:
        empty = [row for row in self._rows if not row.trained[int(self._is_causal and row.ids is not None) :].any()]
        is_masked_at_random = getattr(self._trainer.data_collator, "mlm", False) and len(empty) < len(self._rows)
        if not empty or is_masked_at_random:
            return None
        return (
            f"{self._share(empty)} have no label, and teach nothing. Are they cut off before their answers? Raise the "
            "maximum length, check how the answers are found, or drop those rows."
        )

    def _on_padding(self, targets: Targets) -> str | None:
        # A loss may have the pad token as its ignore_index.
        ignored = self._pad if self._has_own_loss and targets.tokens and self._pad not in targets.tokens else None

        def has_some(row: _Row) -> bool:
            if row.real is not None:
                return bool({*row.labels[row.trained & ~row.real].tolist()} - {ignored})
            run = 2 if self._pad in self._ends else 1  # One such token is the row's end.
            return self._generates and self._pad is not None and row.labels[-run:].tolist() == [self._pad] * run

        if not (rows := list(filter(has_some, self._rows))):
            return None
        return (
            f"{self._share(rows)} have labels on padding, so the model learns to write padding and the loss looks too "
            "good. Set the labels to -100 wherever attention_mask is 0."
        )

    def _no_end_token(self) -> str | None:
        answers = [row.labels[row.trained].tolist() for row in self._rows if row.trained.any()]
        ends = self._ends
        # A chat template may end each turn with a special token of its own, and then a line break.
        added = getattr(self._tokenizer, "added_tokens_decoder", {})
        closing = {token for token, each in added.items() if each.special}
        closing -= {self._pad, *(getattr(self._tokenizer, f"{name}_token_id", None) for name in ("bos", "unk"))}
        if not (self._generates and answers and ends) or any(
            ends & {*each} or closing & {*each[-2:]} for each in answers
        ):
            return None
        inputs = [text.real_tokens(row.batch, row.position) for row in self._rows if row.ids is not None]
        is_in_rows = any(ends & {*each[-2:]} for each in inputs)
        problem = "No row trains the end token, so the model will never stop writing."
        if self._pad in ends and (is_in_rows or self._tokenizer is not None):
            return (
                f"{problem} The pad token is the end token, and a collator that hides padding by its id hides both. "
                "Use another pad token, or hide labels by attention_mask; and end each row with the end token."
            )
        if is_in_rows:
            return f"{problem} The rows end with it, but its label is -100. Give it a label."
        return None if self._tokenizer is None else f"{problem} Append eos_token to each text, and don't cut it off."

    def _misaligned(self, targets: Targets) -> str | None:
        if targets.ahead and all(two > one + _CLEAR_MAJORITY for _, one, two in targets.ahead):
            return _SHIFTED_TWICE
        if targets.ahead and all(own > one + _CLEAR_MAJORITY for own, one, _ in targets.ahead):
            return _NOT_SHIFTED
        # The batches can tell too, unless a loss of the user's expects them to be shifted.
        rows = [(row.labels[:-1], row.ids) for row in self._rows if row.ids is not None]
        if self._has_own_loss or not self._is_causal or not rows:
            return None
        same, following = (
            torch.cat([labels.eq(ids[n : len(ids) - 1 + n])[labels != IGNORED] for labels, ids in rows]).float().mean()
            for n in (0, 1)
        )
        if following > same + _CLEAR_MAJORITY and not targets.ahead:
            return _SHIFTED_TWICE
        return _OUT_OF_PLACE if max(same, following) < _CLEAR_MAJORITY else None
