"""Passes over a window: with gradients, without them, and by a phase's own calls of `backward`."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from looptrainer import compat
from looptrainer._cut import Cut
from looptrainer._ledger import Ledger
from looptrainer._modules import evaluating
from looptrainer._objective import HOOKS, Objective, Setting, weighted
from looptrainer._origins import marking_outputs, origin
from looptrainer._ranks import Ranks
from looptrainer._replay import Replay
from looptrainer._shadow import shadow
from looptrainer._trained import Trained
from looptrainer._weighing import Weighing
from looptrainer.run import Run, Window


class Passes:
    """Runs micro-batches through the subclass's methods, replayed and weighed."""

    def __init__(
        self, trainer: Any, run: Run, weighing: Weighing, replay: Replay, trained: Trained, own: list[str]
    ) -> None:
        self._trainer, self._run, self._weighing, self._replay, self._own = trainer, run, weighing, replay, own
        self.objective = Objective(trainer, [name for name in HOOKS if name in own])
        self._ranks = Ranks(trainer.accelerator)
        self._window: Window | None = None
        self._setting: Setting | None = None  # of the micro-batch that is running
        self._unaveraged = False
        self._trained = trained
        self._unknown_to_ddp = [parameter for parameter in run.model.parameters() if not parameter.requires_grad]

    @contextmanager
    def step(self, window: Window) -> Iterator[None]:
        """Around the phases of one update."""
        self._window = window
        self._weighing.forget_totals()
        may_run_model = "compute_gradients" in self._own or "optimizer_step" in self._own
        marking = may_run_model and window.num_items is not None and self._trainer.args.n_gpu <= 1
        try:
            # Some releases have accelerate divide every loss; inside the phases none does.
            with (
                compat.backward_divisor(self._trainer, 1),
                self._replay.step(),
                marking_outputs(self._run.model, window) if marking else nullcontext(),
            ):
                yield
        finally:
            self._window = None

    @contextmanager
    def one_pass(self, window: Window) -> Iterator[None]:
        self._replay.start_pass()
        with self._weighing.weighing(window):
            yield

    @contextmanager
    def _micro_batch(self, window: Window, batch: Any, factor: float, trains: bool) -> Iterator[Setting]:
        weights: list[Any] = []

        def weight() -> Any:
            if not weights:
                weights.append(self._weighing.weight(window, batch))
            return weights[0]

        def scale(count: Any) -> Any:
            return weight() if compat.loss_is_share(self._trainer, count) else 1

        setting = Setting(scale, weight, trains, factor)
        calls, own_loss = self.objective.calls, self.objective.hooks or "compute_loss" in self._own
        with (
            self._replay.micro_batch(batch, gradients=trains),
            self.objective.applied(setting) if own_loss else nullcontext(),
            shadow(self, "_setting", setting),
        ):
            yield setting
        if self.objective.hooks and self.objective.calls == calls:
            raise RuntimeError(
                f"training_step never called compute_loss, so {' and '.join(self.objective.hooks)} would be "
                "skipped. Call super().training_step or self.compute_loss in it."
            )

    def accumulate(self, window: Window, ledger: Ledger, cut: Cut) -> list[torch.Tensor]:
        """Backpropagate the window as `cut` has it; return the parts of its loss."""
        losses = []
        with self.one_pass(cut.window):
            for index, span in enumerate(cut.spans):
                if not ledger.begin(index):
                    break
                for piece in span:
                    inputs = copy.copy(cut.window.batches[piece])  # a step may pop keys, and be run again
                    with cut.around(piece), compat.backward_scaled(self._trainer.accelerator, cut.factors[piece]):
                        losses.append(weighted(self._gradients(cut, piece, inputs), cut.factors[piece]))
                ledger.end(index, inputs if cut.window is window else window.batches[index])
        return losses

    def _gradients(self, cut: Cut, index: int, inputs: Any) -> torch.Tensor:
        """Backpropagate one micro-batch; return its part of the window's loss."""
        backwards, model, window = self.objective.backwards, self._run.model, cut.window
        with (
            compat.gradient_sync(self._trainer, model, last=index == len(window.batches) - 1),
            self._micro_batch(window, window.batches[index], cut.factors[index], trains=True) as setting,
        ):
            loss, scaled = self._weighing.run_batch(model, inputs)
        if scaled:
            return loss
        if self.objective.backwards > backwards:  # a training_step that left the scaling to `backward`
            return weighted(loss, setting.weight())
        return self._weighing.own_backward_loss(loss)

    def loss(self, cut: Cut) -> torch.Tensor:
        """The window's loss over all processes, with no gradients and no dropout."""
        window = cut.window
        trainer, model, count = self._trainer, self._run.model, window.num_items
        if compat.shards_sequences(trainer):
            raise RuntimeError("window_loss() can't be used with context or sequence parallelism.")
        parts = []
        if self._window is not None and not model.training:  # as training_step would, after an evaluation
            model.train()
        with self.one_pass(window):
            for piece, batch in enumerate(window.batches):
                with cut.around(piece), self._micro_batch(window, batch, cut.factors[piece], trains=False):
                    inputs = trainer._prepare_inputs(copy.copy(batch))
                    with evaluating(model), trainer.compute_loss_context_manager():
                        loss = trainer.compute_loss(model, inputs, **compat.count_keyword(count)).mean()
                parts.append(weighted(loss, cut.factors[piece]))
        total = torch.stack(parts).sum()
        return self._ranks.mean(total if compat.loss_is_share(trainer, count) else total / len(parts))

    def backward(self, loss: torch.Tensor, batch: Any, retain_graph: bool) -> torch.Tensor:
        setting, window = self._setting, self._window
        if setting is not None and not setting.trains:
            return weighted(loss.detach(), setting.weight())
        if not (torch.is_tensor(loss) and loss.requires_grad and loss.numel() == 1):
            raise RuntimeError(f"backward() needs a mean loss that carries a gradient, not {loss!r:.80}.")
        if setting is not None:
            weight = setting.weight()
        elif window is None:
            raise RuntimeError("backward() only works during an update: in a loss, or in a phase inside run_step.")
        elif self._weighing.weighs_equally(window):
            weight = 1 / len(window.batches)
        else:
            weight = self._weighing.weight(window, origin(loss, window) if batch is None else batch)
        scaled = weighted(loss.reshape(()), weight)
        self.objective.backwards += 1
        self._weighing.trust_loss()
        self._unaveraged = True
        compat.backward(self._trainer, scaled, retain_graph)
        return scaled.detach()

    def average_gradients(self) -> None:
        """Finish what DDP leaves undone: it averages once per forward pass, and only what it was built with."""
        if isinstance(compat.uncompiled(self._run.model), DistributedDataParallel):
            unfrozen = [parameter for parameter in self._unknown_to_ddp if parameter.requires_grad]
            parameters = list(self._run.model.parameters()) if self._unaveraged else unfrozen
            self._ranks.average_gradients([*parameters, *self._trained.outside])
        self._unaveraged = False

    def shared(self, loss: torch.Tensor) -> torch.Tensor:
        """One loss for all processes, if code might act on it: a line search must take the same turns on each."""
        return self._ranks.mean(loss) if self._replay.enabled else loss
