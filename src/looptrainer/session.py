"""`TrainingSession`: a trainer's phases, driven one call at a time."""

from __future__ import annotations

import math
import os
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from looptrainer import compat
from looptrainer._loop import lifecycle
from looptrainer._loss.hooks import LossFunction
from looptrainer._session import columns, weights
from looptrainer._session.accumulation import Accumulator, require_finite
from looptrainer._session.export import export
from looptrainer._session.losses import Linearised, LogprobLoss
from looptrainer._session.requests import Request, Requests
from looptrainer._session.rng import IsolatedRNG
from looptrainer._session.sampling import Sample, Sampler, Settings
from looptrainer._session.state import StateFile
from looptrainer._session.turns import Turn
from looptrainer._session.whole_call import WholeLoss, linearise
from looptrainer._utils.logging import logger
from looptrainer._utils.models import uncompiled
from looptrainer.run import Run
from looptrainer.trainer import LoopTrainer

__all__ = ["ForwardResult", "Sample", "TrainingSession"]

Folder = str | os.PathLike[str]
_ENDLESS = 10**9  # Trainer's set-up needs a number of steps.


@dataclass(frozen=True)
class ForwardResult:
    """The loss and the metrics of the rows given to one `forward` or `forward_backward` call.

    Attributes:
        loss: The rows' mean loss.
        tokens: The number of terms in that mean: labelled tokens, or rows where each has one label or none.
        metrics: What the loss recorded, by `record_metric`, `loss_and_metrics`, `extra_losses` or `loss_fn`.
        logprobs: For each of this process's rows, the log-probabilities of its labelled tokens, on the CPU. It is
            `None` unless the model is a causal LM that the loss has called on those rows.
    """

    loss: float
    tokens: int
    metrics: Mapping[str, float]
    logprobs: list[torch.Tensor] | None = field(default=None, compare=False, repr=False, kw_only=True)


class TrainingSession:
    """Runs a `LoopTrainer`'s phases when you call for them, in place of its `train()`. It needs no dataset.

        with TrainingSession(trainer, max_steps=100) as session:
            for rows in source:
                session.forward_backward(rows)
                session.optim_step()

    `rows` is a list of what the trainer's collator takes, or a collated batch. A call that fails on its rows or in its
    loss changes nothing. After a failure that may have changed something, the session refuses all further work.

    On several processes, each makes the same calls in the same order, with rows of its own.

    Args:
        trainer: The trainer whose model, optimizer, collator and phases are used.
        max_steps: The most updates that the session makes. The learning rate schedule is built for this many. It can be
            left out under a constant rate.
        adapter: The adapter to train, if the model has several. Each can have a trainer and a session of its own.
    """

    def __init__(self, trainer: LoopTrainer, *, max_steps: int | None = None, adapter: str | None = None) -> None:
        _check(trainer, max_steps)
        self._trainer, self._turn = trainer, Turn(uncompiled(trainer.model), adapter)
        self._max_steps, self._run, self._lock = max_steps, Run(), threading.Lock()
        self._failure: str | None = None
        self._closed = False
        self._rng = IsolatedRNG(trainer)
        try:
            with self._rng.active(keep_state=True):
                self._set_up()
        except BaseException:
            self._release()
            raise

    @property
    def step(self) -> int:
        """Updates made so far."""
        return int(self._run_state.global_step)

    @property
    def pending_batches(self) -> int:
        """Micro-batches since the last update."""
        return len(self._accumulator.pending.batches)

    @property
    def max_steps(self) -> int | None:
        """The most updates that the session makes, if there is a limit."""
        return self._max_steps

    @property
    def grad_norm(self) -> float | None:
        """The last update's gradient norm before clipping, or `None` before the first."""
        norm = self._accumulator.last_update[0]
        return None if norm is None else float(norm)

    @property
    def learning_rate(self) -> float | None:
        """The last update's learning rate, or `None` before the first."""
        rate = self._accumulator.last_update[1]
        return None if rate is None else float(rate)

    @property
    def model(self) -> torch.nn.Module:
        """The trainer's model."""
        model: torch.nn.Module = self._trainer.model
        return model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The trainer's optimizer."""
        optimizer: torch.optim.Optimizer = self._trainer.optimizer
        return optimizer

    # Training

    def forward(
        self,
        rows: Any,
        loss_fn: LossFunction | str | None = None,
        *,
        reference: bool = False,
        together: bool | int | None = None,
        **settings: float,
    ) -> ForwardResult:
        """Compute the loss and the log-probabilities without dropout. This changes no weight, gradient or RNG state.

        Args:
            rows: A list of what the trainer's collator takes, or a collated batch.
            loss_fn: A loss in place of the trainer's, as for `forward_backward`.
            reference: Switch the adapter off for this call.
            together: As for `forward_backward`.
            **settings: As for `forward_backward`.

        Returns:
            The rows' mean loss, their token count, the recorded metrics and the log-probabilities.
        """
        with self._call(keep_rng=False):
            request = self._requests.of(rows, loss_fn, together, settings, trains=False)
            with self._turn.adapter_off() if reference else nullcontext():
                return self._measured(request)

    def forward_backward(
        self,
        rows: Any,
        loss_fn: LossFunction | str | None = None,
        *,
        together: bool | int | None = None,
        **settings: float,
    ) -> ForwardResult:
        """Add the rows' gradient to the pending gradient.

        Args:
            rows: A list of what the trainer's collator takes, or a collated batch.
            loss_fn: A loss in place of the trainer's: "cross_entropy", "importance_sampling", "ppo" or "dpo"; or a
                function of `(model, batch)` that returns a micro-batch's mean loss, or that and a dict of metrics.
            together: For a loss that compares rows. `True` makes one micro-batch of all, and a number keeps each so
                many in one. By default only a collated batch for a loss of your own stays whole.
            **settings: Those of a loss that is given by name, such as `beta`.

        Returns:
            The rows' mean loss, their token count, the recorded metrics and the log-probabilities.
        """
        with self._call():
            self._require_trainable()
            request, accumulator = self._requests.of(rows, loss_fn, together, settings, trains=True), self._accumulator
            if accumulator.defers and self.pending_batches and request.loss_fn != accumulator.pending.loss_fn:
                raise ValueError(
                    f"{type(self._trainer).__name__} has phases that take a whole window, so every call before an "
                    "update needs the same loss_fn: one function object, or none."
                )
            self._announce("forward_backward")
            accumulator.keep_together(request.together)
            if accumulator.defers and loss_fn is None and not accumulator.has_loss(request.call.window):
                result = ForwardResult(math.nan, int(request.call.sizes["labels"]), {})
            else:
                result = self._measured(request) if accumulator.defers else self._backpropagated(request)
            accumulator.pending.add(request.call.window, request.lasting_loss)
            return result

    def forward_backward_custom(
        self, rows: Any, loss_fn: WholeLoss, *, reduction: Literal["rows", "labels", "sum"] = "rows"
    ) -> ForwardResult:
        """Add the gradient of any loss of the rows' log-probabilities. It takes one more forward pass.

        Args:
            rows: Dicts with `input_ids`, `labels` and any other columns.
            loss_fn: `loss_fn(rows, logprobs)` gets all the rows at once, and one tensor for each. It returns their
                loss, or that and a dict of metrics.
            reduction: What that loss is a mean over, which gives it its weight beside other calls before an update.

        Returns:
            That loss, the rows' token count, those metrics and the log-probabilities.
        """
        with self._call():
            self._require_trainable()
            trainer, accumulator = self._trainer, self._accumulator
            if not callable(loss_fn) or reduction not in ("rows", "labels", "sum"):
                raise ValueError(
                    'loss_fn must be a function of (rows, logprobs), and reduction "rows", "labels" or "sum".'
                )
            if accumulator.defers or trainer._loop_overrides("training_step"):
                raise ValueError(
                    f"{type(trainer).__name__} makes its gradients in its own way, perhaps at other weights than this "
                    "loss has seen. Use forward_backward(rows, loss_fn, together=True)."
                )
            given = accumulator.loop.ranks.run_everywhere(partial(columns.rows_of, rows))
            request = self._requests.of_objective(
                given, Linearised(reduction), trainer.args.per_device_train_batch_size
            )
            assert isinstance(request.loss_fn, LogprobLoss)
            self._announce("forward_backward_custom")
            accumulator.keep_together(request.together)
            accumulator.begin_step(partial(self._fail_on_error, "forward_backward_custom"))
            with self._fail_if_others_wait("forward_backward_custom"), request.recording(trains=False):
                accumulator.score(request.call.window, request.loss_fn)
            seed = zlib.crc32(repr((trainer.args.seed, self.step, accumulator.pending.calls)).encode())
            with trainer._loop_state.metrics.redirected() as recorded:
                metrics = linearise(trainer, request.call, given, request.logprobs(), loss_fn, reduction, seed)
                for name, value in metrics.items():
                    trainer.record_metric(name, value, request.call.sizes.get(reduction, 1))
            result = self._backpropagated(request)
            trainer._loop_state.metrics.training.merge(recorded)
            accumulator.pending.add(request.call.window, request.lasting_loss)
            accumulator.pending.has_one_loss = False  # Its slopes only hold at these weights.
            return replace(result, metrics=metrics)

    def optim_step(self, learning_rate: float | None = None) -> int:
        """Update the weights by the mean gradient over all pending rows.

        Args:
            learning_rate: A rate for this update alone. The schedule moves on as it would have.

        Returns:
            The number of updates made so far.
        """
        with self._call():
            rate = learning_rate
            if rate is not None and (
                type(rate) is bool or not isinstance(rate, (int, float)) or not 0 <= rate < math.inf
            ):
                raise ValueError(f"learning_rate must be a finite number, 0 or more, not {rate!r}.")
            self._require_trainable()
            if not self.pending_batches:
                raise RuntimeError("Nothing is pending. Call forward_backward() before optim_step().")
            self._accumulator.require_something_to_train()
            with self._fail_on_error("optim_step"):
                self._accumulator.announce()
                self._accumulator.update(rate)
            self._turn.note_trained()
            return self.step

    # Sampling

    def sample(
        self,
        prompts: Sequence[Any],
        *,
        num_samples: int = 1,
        max_tokens: int = 128,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        stop: Sequence[int | str] = (),
        batch_size: int = 32,
    ) -> list[list[Sample]]:
        """Generate answers from the current weights. The model's own settings for generation don't apply.

        Args:
            prompts: Each is a text, a list of chat messages, or a list of token ids.
            num_samples: Answers to each prompt.
            max_tokens: The most tokens in an answer.
            temperature: 0 always takes the likeliest token.
            top_p: Draw from the likeliest tokens that have this much probability together.
            top_k: Draw from this many of the likeliest tokens.
            stop: Texts and token ids that end an answer, besides the model's end tokens.
            batch_size: The answers that are generated at once.

        Returns:
            For each prompt, a list of its answers.
        """
        with self._call():
            settings = Settings(
                num_samples=num_samples,
                max_tokens=max_tokens,
                temperature=temperature,
                top_p=top_p,
                top_k=top_k,
                stop=stop,
                batch_size=batch_size,
            )
            return Sampler(self._trainer, settings).sample(prompts)

    # Saving and loading

    def save_state(self, folder: Folder) -> None:
        """Save all that is needed to resume exactly, pending gradients too.

        Args:
            folder: Where to write the state. An earlier state there is replaced.
        """
        with self._call(keep_rng=False):
            self._state.save(Path(folder))

    def load_state(self, folder: Folder) -> None:
        """Resume from `save_state`. This session must not have trained, and must be built as the saved one was.

        Args:
            folder: The folder that was given to `save_state`.
        """
        with self._call():
            self._require_fresh("load_state")
            init_state = partial(self._trainer.init_state, self._run)
            load = self._accumulator.loop.ranks.run_everywhere(partial(self._state.loader, Path(folder), init_state))
            with self._fail_on_error("load_state"):
                load()
            self._turn.note_trained()

    def load_weights(self, folder: Folder) -> None:
        """Start from saved weights, with a new optimizer and schedule. This session must not have trained.

        Args:
            folder: A local folder with a session state, a checkpoint, a model or an adapter.
        """
        with self._call(keep_rng=False):
            self._require_fresh("load_weights")
            if self._trainer.is_fsdp_enabled:
                raise RuntimeError("Under FSDP the weights are sharded by now. Load them before you build the trainer.")
            load = weights.loader(uncompiled(self.model), Path(folder))
            with self._fail_on_error("load_weights"):
                load()
                # These phases may keep a copy of the weights.
                if self._trainer._loop_overrides("prepare", "init_state"):
                    self._set_up(again=True)

    def export_weights(self, folder: Folder, checkpoint: Folder | None = None) -> None:
        """Write a model that `from_pretrained` loads. A LoRA adapter is merged into it.

        Args:
            folder: A new or empty folder to write to.
            checkpoint: A folder, as for `load_weights`, whose weights are written in place of the current ones.
        """
        with self._call(keep_rng=False, needs_open=False):
            if self.pending_batches:
                raise RuntimeError("Gradients are pending. Call optim_step() before export_weights().")
            if checkpoint is None:
                self._accumulator.loop.checkpoints.require_finite_weights()
            export(self._trainer, Path(folder), None if checkpoint is None else Path(checkpoint))

    # Closing

    def close(self) -> None:
        """Run the trainer's `finalize`, and free the trainer for other work. Pending gradients are dropped."""
        self._end(finalize=True)

    def __enter__(self) -> TrainingSession:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self._end(finalize=kind is None)

    def _end(self, finalize: bool) -> None:
        if self._closed:
            return
        with self._call():
            try:
                if self.pending_batches and finalize:
                    logger.warning(f"The session was closed with {self.pending_batches} micro-batches pending.")
                if finalize:
                    self._accumulator.announce()
                    lifecycle.finish_saving(self._accumulator.loop)
                    self._trainer.finalize(self._run)
                    self._trainer.end_training(self._run)  # Nothing happens if finalize has called it.
            finally:
                self._release()

    # Helpers

    def _set_up(self, again: bool = False) -> None:
        """Run `prepare` and `init_state`."""
        trainer = self._trainer
        trainer._loop_state.in_session = True
        compat.start_without_data(trainer, self._max_steps or _ENDLESS, partial(trainer._loop_start, self._run), again)
        self._run_state = trainer.state  # A later run of the trainer gets another.
        self._accumulator = Accumulator(trainer)
        self._state = StateFile(trainer, self._accumulator, self._rng, self._turn)
        self._requests = Requests(trainer)
        self._turn.note_trained()

    def _release(self) -> None:
        trainer, state, self._closed = self._trainer, self._trainer._loop_state, True
        if "_accumulator" in vars(self) and self._turn.is_taken:  # The set-up may have failed before it was made.
            self._accumulator.drop_pending()
        trainer._loop_active, state.in_session = None, False
        state.metrics.reset()
        state.registry.forget_unclaimed()
        lifecycle.release(trainer)

    @contextmanager
    def _call(self, keep_rng: bool = True, needs_open: bool = True) -> Iterator[None]:
        """Guard a public call: one at a time, on a usable session, and with the session's RNG state."""
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("Another call of this session is running. A session takes one call at a time.")
        try:
            if self._failure is not None:
                raise RuntimeError(
                    f"This session failed in {self._failure}, and its state can't be trusted. Build the model and "
                    "the trainer again, and restore a saved state into a fresh session with load_state()."
                )
            if self._closed and needs_open:
                raise RuntimeError("This session is closed. Open another.")
            with self._rng.active(keep_state=keep_rng):
                self._turn.take()
                yield
        finally:
            self._lock.release()

    @contextmanager
    def _fail_on_error(self, name: str) -> Iterator[None]:
        """Mark the session as failed if the block raises, as it may have changed the state halfway."""
        try:
            yield
        except BaseException as error:
            self._failure = f"{name}() ({type(error).__name__}: {error!s:.200})"
            self._release()
            raise

    def _fail_if_others_wait(self, name: str) -> AbstractContextManager[None]:
        """After an error in one process's pass, the others are still waiting in theirs."""
        return self._fail_on_error(name) if self._accumulator.loop.ranks.count > 1 else nullcontext()

    def _announce(self, caller: str) -> None:
        with self._fail_on_error(caller):
            self._accumulator.announce()

    def _measured(self, request: Request) -> ForwardResult:
        with self._fail_if_others_wait("forward"), request.recording(trains=False):
            loss, metrics = self._accumulator.measure(request.call.window, request.loss_fn)
        require_finite(loss)
        return ForwardResult(loss, int(request.call.sizes["labels"]), metrics, logprobs=request.logprobs())

    def _backpropagated(self, request: Request) -> ForwardResult:
        fatal = partial(self._fail_on_error, "forward_backward")
        self._accumulator.begin_step(fatal)
        with request.recording(trains=True):
            loss, metrics = self._accumulator.backpropagate(request.call, request.loss_fn, fatal)
        return ForwardResult(loss, int(request.call.sizes["labels"]), metrics, logprobs=request.logprobs())

    def _require_trainable(self) -> None:
        self._turn.require_own_adapter()
        if self.step >= (self._max_steps or _ENDLESS):
            raise RuntimeError(
                f"The session has made its max_steps={self._max_steps} updates. To train on, save it and give "
                "the folder to load_weights() of a new session."
            )

    def _require_fresh(self, name: str) -> None:
        if self.step or self.pending_batches:
            raise RuntimeError(f"{name}() needs a fresh session, and this one has trained. Open another.")


def _check(trainer: LoopTrainer, max_steps: Any) -> None:
    if not isinstance(trainer, LoopTrainer):
        raise TypeError(
            f"TrainingSession needs an instance of LoopTrainer or of a class from with_loop(), not {trainer!r:.80}."
        )
    if max_steps is None and not _is_endless(trainer):
        raise ValueError(
            "The learning rate schedule needs to know max_steps. Give that, or set lr_scheduler_type to 'constant' or "
            "to 'constant_with_warmup' with a number of warmup_steps."
        )
    if max_steps is not None and (type(max_steps) is not int or max_steps < 1):
        raise ValueError(f"max_steps must be a whole number above 0, not {max_steps!r}.")
    if trainer.args.n_gpu > 1 or compat.splits_layers(trainer):
        raise ValueError(
            "A TrainingSession runs on one device for each process, alone or under DDP or FSDP. Start it with "
            "torchrun, or with one GPU in CUDA_VISIBLE_DEVICES; and without DeepSpeed or tensor parallelism."
        )
    if trainer._loop_active is not None:
        raise RuntimeError("This trainer is in train() or in another session. Close that first.")
    if (reason := compat.reason_for_trainer_loop(trainer)) is not None:
        raise ValueError(f"{type(trainer).__name__} can't be driven by a session, because {reason}.")


def _is_endless(trainer: LoopTrainer) -> bool:
    """Whether the schedule is the same however many steps there are."""
    args = trainer.args
    if trainer.lr_scheduler is not None and not trainer._created_lr_scheduler:
        return True
    has_fixed_warmup = args.get_warmup_steps(_ENDLESS) == args.get_warmup_steps(2 * _ENDLESS)
    return bool(
        args.lr_scheduler_type == "constant" or (args.lr_scheduler_type == "constant_with_warmup" and has_fixed_warmup)
    )
