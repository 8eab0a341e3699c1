"""`TrainingSession`: a trainer's phases, driven one call at a time."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from looptrainer import compat
from looptrainer._loop import lifecycle
from looptrainer._loss.hooks import LossFunction
from looptrainer._session import weights
from looptrainer._session.accumulation import Accumulator
from looptrainer._session.batching import window_of
from looptrainer._session.export import export
from looptrainer._session.rng import IsolatedRNG
from looptrainer._session.state import StateFile
from looptrainer._utils.logging import logger
from looptrainer._utils.models import uncompiled
from looptrainer.run import Run
from looptrainer.trainer import LoopTrainer

__all__ = ["ForwardResult", "TrainingSession"]

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class ForwardResult:
    """The loss and the metrics of the rows given to one `forward` or `forward_backward` call.

    Attributes:
        loss: The rows' mean loss.
        tokens: The number of terms in that mean: labelled tokens, or rows where each has one label or none.
        metrics: What the loss recorded, by `record_metric`, `loss_and_metrics`, `extra_losses` or `loss_fn`.
    """

    loss: float
    tokens: int
    metrics: Mapping[str, float]


class TrainingSession:
    """Runs a `LoopTrainer`'s phases when you call for them, in place of its `train()`. It needs no dataset.

        with TrainingSession(trainer, max_steps=100) as session:
            for rows in source:
                session.forward_backward(rows)
                session.optim_step()

    `rows` is a list of what the trainer's collator takes, or a collated batch. Misuse raises before anything
    changes. After a failure that may have changed something, the session refuses all further work.

    Args:
        trainer: The trainer whose model, optimizer, collator and phases are used.
        max_steps: The most updates that the session makes. The learning rate schedule is built for this many.
    """

    def __init__(self, trainer: LoopTrainer, *, max_steps: int) -> None:
        _check(trainer, max_steps)
        self._trainer = trainer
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
    def max_steps(self) -> int:
        """The most updates that the session makes."""
        return self._max_steps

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

    def forward(self, rows: Any, loss_fn: LossFunction | None = None) -> ForwardResult:
        """Compute the loss without dropout. This changes no weight, gradient or RNG state.

        Args:
            rows: A list of what the trainer's collator takes, or a collated batch.
            loss_fn: A loss in place of the trainer's, as for `forward_backward`.

        Returns:
            The rows' mean loss, their token count and the recorded metrics.
        """
        with self._call(keep_rng=False):
            window, tokens = self._window(rows, self._trainer.args.per_device_eval_batch_size, loss_fn)
            return _result(*self._accumulator.measure(window, loss_fn), tokens)

    def forward_backward(self, rows: Any, loss_fn: LossFunction | None = None) -> ForwardResult:
        """Add the rows' gradient to the pending gradient.

        Args:
            rows: A list of what the trainer's collator takes, or a collated batch.
            loss_fn: `loss_fn(model, batch)` takes the place of the trainer's loss. It returns a micro-batch's mean
                loss, or that and a dict of metrics.

        Returns:
            The rows' mean loss, their token count and the recorded metrics.
        """
        with self._call():
            accumulator = self._accumulator
            self._require_steps_left()
            if accumulator.defers and self.pending_batches and loss_fn != accumulator.pending.loss_fn:
                raise ValueError(
                    f"{type(self._trainer).__name__} has phases that take a whole window, so every call before an "
                    "update needs the same loss_fn: one function object, or none."
                )
            window, tokens = self._window(rows, self._trainer.args.per_device_train_batch_size, loss_fn)
            with self._fail_on_error("forward_backward"):
                accumulator.announce()
            if accumulator.defers and loss_fn is None and not accumulator.has_loss(window):
                result = ForwardResult(math.nan, tokens, {})
            elif accumulator.defers:
                result = _result(*accumulator.measure(window, loss_fn), tokens)
            else:
                with self._fail_on_error("forward_backward"):
                    result = _result(*accumulator.backpropagate(window, loss_fn), tokens)
            accumulator.pending.add(window, loss_fn)
            return result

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
            self._require_steps_left()
            if not self.pending_batches:
                raise RuntimeError("Nothing is pending. Call forward_backward() before optim_step().")
            with self._fail_on_error("optim_step"):
                self._accumulator.announce()
                self._accumulator.update(rate)
            return self.step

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
            load = self._state.loader(Path(folder), partial(self._trainer.init_state, self._run))
            with self._fail_on_error("load_state"):
                load()

    def load_weights(self, folder: Folder) -> None:
        """Start from saved weights, with a new optimizer and schedule. This session must not have trained.

        Args:
            folder: A local folder with a session state, a checkpoint, a model or an adapter.
        """
        with self._call(keep_rng=False):
            self._require_fresh("load_weights")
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
        compat.start_without_data(trainer, self._max_steps, partial(trainer._loop_start, self._run), again)
        self._run_state = trainer.state  # A later run of the trainer gets another.
        self._accumulator = Accumulator(trainer)
        self._state = StateFile(trainer, self._accumulator, self._rng)

    def _release(self) -> None:
        trainer, state, self._closed = self._trainer, self._trainer._loop_state, True
        if "_accumulator" in vars(self):  # The set-up may have failed before it was made.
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

    def _window(self, rows: Any, size: int, loss_fn: LossFunction | None) -> Any:
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of (model, batch), not {loss_fn!r:.80}.")
        return window_of(self._trainer, rows, size, custom_loss=loss_fn is not None)

    def _require_steps_left(self) -> None:
        if self.step >= self._max_steps:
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
    if type(max_steps) is not int or max_steps < 1:
        raise ValueError(f"max_steps must be a whole number above 0, not {max_steps!r}.")
    if trainer.args.world_size > 1 or trainer.args.n_gpu > 1 or compat.splits_model(trainer):
        raise ValueError(
            "A TrainingSession runs in one process on one device, without FSDP or DeepSpeed. Start it without a "
            "launcher, and with one GPU in CUDA_VISIBLE_DEVICES."
        )
    if trainer._loop_active is not None:
        raise RuntimeError("This trainer is in train() or in another session. Close that first.")
    if (reason := compat.reason_for_trainer_loop(trainer)) is not None:
        raise ValueError(f"{type(trainer).__name__} can't be driven by a session, because {reason}.")


def _result(loss: float, metrics: Mapping[str, float], tokens: int) -> ForwardResult:
    if not math.isfinite(loss):
        raise RuntimeError(f"The loss of these rows is {loss}. Check them, the loss and the learning rate.")
    return ForwardResult(loss, tokens, metrics)
