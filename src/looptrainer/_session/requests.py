"""Work out what a call's arguments ask for: its micro-batches, and the loss to run on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from looptrainer import compat
from looptrainer._loss.hooks import LossFunction
from looptrainer._session import batching, columns, losses
from looptrainer._session.calls import Call, make_call
from looptrainer._session.logprobs import Scorer
from looptrainer._session.recorder import Recorder
from looptrainer._unpad.regrouping import has_models_loss
from looptrainer._unpad.rows import BY_TOKEN
from looptrainer._utils.distributed import Collectives

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_OWN_LOSS = "compute_loss", "loss_and_metrics", "extra_losses", "training_step", "compute_gradients"
_ADVANTAGES_IGNORED = (
    'The rows have advantages, which the trainer\'s own loss ignores. To use them, give "ppo" or "importance_sampling".'
)


@dataclass
class Request:
    """One call, ready to be run.

    Attributes:
        loss_fn: `None` for the trainer's own loss.
        rows: The number that were given, if they were a list.
        together: The rows that must stay in one micro-batch, or `True` for all that are in one.
    """

    call: Call
    loss_fn: LossFunction | None
    recorder: Recorder
    rows: int | None
    together: bool | int

    @contextmanager
    def recording(self, trains: bool) -> Iterator[None]:
        """Around the pass. The session's own losses report by themselves."""
        is_ours = isinstance(self.loss_fn, losses.LogprobLoss)
        with self.recorder.following_copies(), nullcontext() if is_ours else self.recorder.watching(trains):
            yield

    def logprobs(self) -> list[Any] | None:
        """A collator may have packed the rows, or made several of each."""
        found = self.recorder.by_row()
        return found if found is None or self.rows in (None, len(found)) else None

    @property
    def lasting_loss(self) -> LossFunction | None:
        """For a pass at the update, which has no result to record."""
        is_ours = isinstance(self.loss_fn, losses.LogprobLoss)
        return losses.LogprobLoss(self.loss_fn.objective, self.loss_fn.scorer) if is_ours else self.loss_fn  # type: ignore[union-attr]


class Requests:
    """Every process must make the same calls. Bad arguments or rows raise, and nothing has changed then."""

    def __init__(self, trainer: LoopTrainer) -> None:
        self._trainer = trainer

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._trainer)

    def of(
        self, rows: Any, loss_fn: Any, together: bool | int | None, settings: Mapping[str, Any], trains: bool
    ) -> Request:
        args = self._trainer.args
        size = args.per_device_train_batch_size if trains else args.per_device_eval_batch_size
        if together is not None and not (isinstance(together, int) and together >= 0):
            raise ValueError(f"together must be True, False or a number of rows, not {together!r}.")
        if isinstance(loss_fn, str):
            return self.of_objective(rows, losses.by_name(loss_fn, settings), size)
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a loss's name or a function of (model, batch), not {loss_fn!r:.80}.")
        if settings:
            raise TypeError(
                f"{', '.join(settings)} is no argument here. Only a loss that is given by name has settings."
            )
        request = self._of_function(rows, loss_fn, together, size, trains)
        if not trains and loss_fn is None and self._is_cross_entropy(request):
            return replace(
                request, loss_fn=losses.LogprobLoss(losses.CrossEntropy(), self._scorer, request.recorder.note)
            )
        return request

    def _is_cross_entropy(self, request: Request) -> bool:
        """Then the loss needs no logits but those of the labels. `unpad` sees to that by itself."""
        trainer = self._trainer
        is_plain = has_models_loss(trainer) and not (compat.is_sft(trainer) or trainer.loop_options.unpad)
        has_head = is_plain and compat.drops_first_label(trainer) and hasattr(trainer.model, "get_output_embeddings")
        is_text = all(
            isinstance(each, Mapping) and each.keys() <= {*BY_TOKEN, "labels"} for each in request.call.window.batches
        )
        is_known = has_head and trainer.model.get_output_embeddings() is not None and self._scorer.head is not None
        return not Collectives(trainer.accelerator).any(not (is_known and is_text and request.recorder.applies))

    def _of_function(self, rows: Any, loss_fn: Any, together: bool | int | None, size: int, trains: bool) -> Request:
        trainer, given = self._trainer, list[Any]()
        has_own_loss = bool(
            loss_fn is not None or compat.foreign_method(trainer, *_OWN_LOSS) or compat.has_loss_function(trainer)
        )
        if together is None:  # Whoever has collated a batch for their own loss may have arranged its rows.
            together = has_own_loss and batching.is_batch(rows)

        def batches() -> list[Any]:
            if batching.is_batch(rows):
                found = batching.split(rows, size, together)
            else:
                given.extend(batching.listed(rows))
                rows_in_batch = batching.batch_size(size, together, len(given))
                found = batching.collated(trainer, given, rows_in_batch, all_columns=loss_fn is not None)
            if has_own_loss or not compat.predicts_next_token(trainer):
                return found
            if trains and any(isinstance(each, Mapping) and "advantages" in each for each in (rows, *given[:1])):
                trainer._loop_parts.log_once.warn(_ADVANTAGES_IGNORED)
            found = list(map(batching.with_labels, found))
            return found if trains else [batching.with_positions(trainer, each) for each in found]

        call = make_call(trainer, batches, counts_labels=loss_fn is None)
        recorder = Recorder(trainer, call.batches, call.window.batches)
        return Request(call, loss_fn, recorder, len(given) or None, together)

    def of_objective(self, rows: Any, objective: losses.Objective, size: int) -> Request:
        trainer, scorer = self._trainer, self._scorer
        if trainer._loop_overrides("extra_losses") or trainer.loop_options.loss_reduction is not None:
            raise ValueError(
                "A loss of log-probabilities has no logits for extra_losses, and no use for loss_reduction. Use a "
                "trainer without those, or give a function of (model, batch) as loss_fn."
            )
        is_linearised = isinstance(objective, losses.Linearised)

        def batches() -> list[Any]:
            wanted, sums_rows = {} if is_linearised else objective.columns, objective.together > 1
            given = columns.rows_of(rows, wanted)
            rows_in_batch = batching.batch_size(size, objective.together, len(given))
            return columns.micro_batches(trainer, given, rows_in_batch, wanted, is_linearised or sums_rows, sums_rows)

        call = make_call(trainer, batches, counts_labels=False)
        recorder = Recorder(trainer, call.batches, call.window.batches)
        return Request(call, losses.LogprobLoss(objective, scorer, recorder.note), recorder, None, objective.together)
