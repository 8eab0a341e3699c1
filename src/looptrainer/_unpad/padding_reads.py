"""Notice a loss that reads the model's outputs at padding, which are not computed, and give it the plain path.

A skipped position holds a copy of a real token's output. Two checks show whether that matters:

1. Before a loss first gets such outputs, it is run with two different stand-ins, and on the padded batch.
2. In every backward pass, the gradient at those positions must be zero, and the loss must use no tensor from inside
   the backbone. Otherwise the window is run again.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import torch

from looptrainer import compat
from looptrainer._loss.hooks import LossHooks
from looptrainer._loss.side_effects import side_effects_undone, snapshot
from looptrainer._loss.trace import untraced
from looptrainer._unpad.host import on_device, on_host
from looptrainer._unpad.inner_reads import InnerReads
from looptrainer._unpad.messages import Messages
from looptrainer._unpad.trials import tolerance
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.modules import evaluating

if TYPE_CHECKING:
    from looptrainer.run import Run, Window
    from looptrainer.trainer import LoopTrainer

Phase = TypeVar("Phase", bound=Callable[..., torch.Tensor])
DryRun = Callable[[], AbstractContextManager[list[Any]]]
_READS = "the loss or one of its metrics reads the model's outputs at padding; mask them to gain speed"
_HOOK = "the loss reads the output of an inner layer through a hook, or its gradient"


def again_if_padding_is_read(compute_gradients: Phase) -> Phase:
    """With `unpad`, run this phase again on the padded batches if its loss has taken a gradient from padding."""

    @functools.wraps(compute_gradients)
    def checked(self: LoopTrainer, run: Run, window: Window) -> torch.Tensor:
        loop, one_pass = self._loop_parts, functools.partial(compute_gradients, self, run, window)
        if (unpadder := loop.micro_batcher.unpadder) is None or not unpadder.needs_checks(window):
            return one_pass()
        return unpadder.reads.checked_pass(one_pass, [*loop.parameters.current(), *loop.external_parameters.trained])

    return cast("Phase", checked)


class LossTraits(NamedTuple):
    """Of the trainer's loss.

    Attributes:
        is_models: No code of the user's or of TRL's computes it.
        has_own_step: An override of `training_step` gets what `compute_loss` returns.
        trl_prepares: `_prepare_inputs` is TRL's.
    """

    is_models: bool = False
    has_own_step: bool = False
    trl_prepares: bool = False


class _Mode(Enum):
    OFF = auto()  # Every call runs as it is.
    CHECKED = auto()  # A call is laid out if the loss has passed a trial on one like it.
    TRUSTED = auto()  # The loss is the model's, and no label is at padding.
    TRIAL = auto()
    TRIAL_WITH_OTHER_VALUES = auto()


class PaddingReads:
    """Decides whether a backbone may skip padding in the call that is being made.

    Attributes:
        refused: Why each loss has got the plain path, by its name.
    """

    def __init__(self, trainer: LoopTrainer, hooks: LossHooks, dry_run: DryRun | None, messages: Messages) -> None:
        self._trainer, self._hooks, self._messages = trainer, hooks, messages
        self._dry_run: DryRun = dry_run or (lambda: nullcontext([]))
        self._ranks, self._mode, self._mode_in_backward = Collectives(trainer.accelerator), _Mode.OFF, _Mode.OFF
        self._wants_trial: dict[str, bool] = {}
        self._passed: dict[str, set[str]] = defaultdict(set)  # What was skipped in each loss's trials.
        self._gradients_at_padding: list[torch.Tensor] = []
        self._tried_on_padding: set[str] = set()
        self._skipped: set[str] = set()
        self.inner, self._reads_inside = InnerReads(), False
        self.refused: dict[str, str] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"refused": self.refused, "passed": {loss: sorted(skipped) for loss, skipped in self._passed.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Each loss is still tried once more, as its code may have changed."""
        self.refused = dict(state["refused"])
        self._passed.update({loss: set(skipped) for loss, skipped in state["passed"].items()})

    @property
    def _loss(self) -> str:
        """A session's calls may each have another loss, and any loss may have terms for training only."""
        function: Any = getattr(self._hooks.loss_fn, "func", self._hooks.loss_fn)
        code = getattr(inspect.unwrap(function), "__code__", None)
        name = f"{code.co_name}:{code.co_firstlineno}" if code else type(self._hooks.loss_fn).__name__
        return f"{'evaluation' if self._trainer._loop_state.evaluating else 'training'} {name}"

    @property
    def refusal(self) -> str | None:
        return self.refused.get(self._loss)

    # What a backbone asks

    @property
    def _current(self) -> _Mode:
        """A model that is checkpointed as a whole is called again in the backward pass."""
        return self._mode_in_backward if compat.in_backward_pass() else self._mode

    @property
    def may_skip(self) -> bool:
        return self._current is not _Mode.OFF

    @property
    def is_trying(self) -> bool:
        return self._mode in (_Mode.TRIAL, _Mode.TRIAL_WITH_OTHER_VALUES)

    def allows_this_call(self, has_padding: bool) -> bool:
        """For a call that has something to skip."""
        skipped = "padding" if has_padding else "prefixes"
        self._skipped.add(skipped)
        # A trial with padding has covered shared prefixes too.
        if self._current is _Mode.CHECKED and self._passed[self._loss].isdisjoint({skipped, "padding"}):
            self._wants_trial[self._loss] = True
            return False
        return True

    def watched(self, padded: torch.Tensor, is_padding: torch.Tensor) -> torch.Tensor:
        """From a row for each padded position to the batch's shape. The values at padding are stand-ins."""
        if self._mode is _Mode.TRIAL_WITH_OTHER_VALUES:
            where = on_device(is_padding.flatten().nonzero()[:, 0], padded.device)
            others, largest = 1.5 * padded[where].flip(-1), torch.maximum(padded.amax(), -padded.amin())
            others[:, 0], others[:, -1] = 1.25 * largest, -1.25 * largest  # For a loss that takes a max or a min.
            padded[where] = others
        elif self._mode is _Mode.CHECKED and padded.requires_grad and is_padding.any():
            padded.register_hook(functools.partial(self._note, on_device(is_padding.flatten(), padded.device)))
        return padded.view(*is_padding.shape, -1)

    def _note(self, is_padding: torch.Tensor, gradient: torch.Tensor | None) -> None:
        """A NaN doesn't count, since an overflow gives one at masked positions too."""
        if gradient is not None:
            gradient = gradient.detach()
            self._gradients_at_padding.append(((gradient.amax(1).gt(0) | gradient.amin(1).lt(0)) & is_padding).any())

    # Where a backbone may skip it

    @contextmanager
    def _in_mode(self, mode: _Mode) -> Iterator[None]:
        before, self._mode = self._mode, mode
        try:
            yield
        finally:
            self._mode = before

    @contextmanager
    def trusted(self) -> Iterator[None]:
        self._mode_in_backward = _Mode.TRUSTED
        self.inner.forget()
        with self._in_mode(_Mode.TRUSTED):
            yield
        self.inner.forget()

    @contextmanager
    def inside_loss(self, models: Sequence[Any], traits: LossTraits, may_try: bool) -> Iterator[None]:
        """Around a micro-batch. What runs outside `compute_loss` can't be tried, and so gets the padded outputs."""
        trainer, self._mode_in_backward = self._trainer, _Mode.OFF
        compute_loss, prepare_inputs = trainer.compute_loss, trainer._prepare_inputs
        self.inner.forget()

        def checked_loss(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal may_try
            hands_outputs_on = traits.has_own_step and (kwargs.get("return_outputs") or any(args[:1]))
            if self._mode is not _Mode.OFF or hands_outputs_on:  # The first holds when a hook calls compute_loss.
                return compute_loss(model, inputs, *args, **kwargs)
            original = copy.copy(inputs)  # The loss may pop the labels.

            def again(model: Any) -> Any:
                return compute_loss(model, copy.copy(original), *args, **kwargs)

            if may_try:  # A later call may be one that the other processes don't make.
                may_try = False
                with untraced():
                    self._try_if_due(again, models, inputs, traits)
            self._mode_in_backward, self._skipped = _Mode.OFF if self.refusal else _Mode.CHECKED, set()
            try:
                with self._in_mode(self._mode_in_backward):
                    result = compute_loss(model, inputs, *args, **kwargs)
            except (IndexError, RuntimeError) as error:  # A hook's tensor has a shape that the loss doesn't expect.
                if not self._skipped or compat.is_out_of_memory(error) or self._ranks.count > 1:
                    raise
                self._mode_in_backward, self._reads_inside = _Mode.OFF, True
                return again(model)
            with untraced():
                self._reads_inside |= self.inner.are_in(result[0] if isinstance(result, tuple) else result)
            return result

        def trusted_preparation(inputs: Any) -> Any:
            """GRPO and RLOO score completions there, with the old policy and the reference, and mask those scores."""
            with self._in_mode(_Mode.TRUSTED if self._mode is _Mode.OFF else self._mode):
                return prepare_inputs(inputs)

        with (
            compat.compute_loss_replaced(trainer, functools.wraps(compute_loss)(checked_loss)),
            compat.prepare_inputs_replaced(trainer, trusted_preparation) if traits.trl_prepares else nullcontext(),
        ):
            yield

    # The first check

    def _try_if_due(
        self, loss_of: Callable[[Any], Any], models: Sequence[Any], inputs: Any, traits: LossTraits
    ) -> None:
        """It is due on a loss's first batch, and then on its first with padding."""
        loss, trainer = self._loss, self._trainer
        is_new, lacks_padding = loss not in self._wants_trial, "padding" not in self._passed[loss]
        if loss in self.refused or not (is_new or lacks_padding):
            return
        has_padding = loss not in self._tried_on_padding and _has_padding(inputs)
        # FSDP's layers exchange their weights, and a loss of the user's may exchange anything.
        together = self._ranks.count > 1 and (trainer.is_fsdp_enabled or not traits.is_models)
        is_due = is_new or has_padding or self._wants_trial[loss]
        if not (self._ranks.any(is_due) if together else is_due):
            return
        self._wants_trial[loss], self._skipped = False, set()
        self._tried_on_padding.update([loss] * has_padding)
        outcome = self._trial(loss_of, models, together), self._skipped
        reasons, skipped = zip(*self._ranks.gather(outcome) if together else [outcome], strict=True)
        if reason := next(filter(None, reasons), None):
            self.refuse(reason)
        else:
            self._passed[loss].update(*skipped)

    def _trial(self, loss_of: Callable[[Any], Any], models: Sequence[Any], together: bool) -> str | None:
        """Why the loss must get the plain path, if it must."""
        trainer, found, failure = self._trainer, [], None
        for mode in (_Mode.TRIAL, _Mode.TRIAL_WITH_OTHER_VALUES, _Mode.OFF):
            try:
                found.append(self._values(loss_of, models, mode))
            except Exception as error:  # A loss may raise anything, and one that needs gradients does.
                if not compat.is_out_of_memory(error):
                    failure = f"a trial of the loss failed ({type(error).__name__}: {str(error).strip():.120})"
                elif mode is not _Mode.OFF:  # That the padded batch doesn't fit is no reason to use it.
                    raise
            if not (self._skipped or together):
                return None
        if failure:
            return failure
        ours, with_others, *plain = found
        if ours.shape != with_others.shape or not torch.allclose(ours, with_others, 1e-6, 1e-9, equal_nan=True):
            return _READS
        rounding = tolerance(trainer, trainer.model)
        if plain and not torch.allclose(ours[0], plain[0][0], rounding, rounding, equal_nan=True):
            return "the loss changes without padding, perhaps because it reads a layer's output through a hook"
        return None

    def _values(self, loss_of: Callable[[Any], Any], models: Sequence[Any], mode: _Mode) -> torch.Tensor:
        """The loss and then its metrics, without gradients, dropout or side effects."""
        trainer = self._trainer
        with ExitStack() as stack:
            stack.enter_context(side_effects_undone(trainer, self._hooks.loss_fn))
            recorded = stack.enter_context(trainer._loop_state.metrics.redirected())
            others = stack.enter_context(self._dry_run())
            was_training = trainer.model.training
            for model in models:
                stack.enter_context(evaluating(model))
            trainer.model.training = was_training  # A loss may have a term for training only.
            stack.enter_context(compat.as_probe(trainer, trainer.args.per_device_train_batch_size))
            stack.enter_context(self._in_mode(mode))
            logged: list[Any] = []
            stack.enter_context(
                compat.log_replaced(trainer, lambda logs, *args, **kwargs: logged.extend(logs.values()))
            )
            # A second run shows what the first has left in the loss's own state, such as a running mean.
            model = compat.model_for_probe(trainer, trainer.model_wrapped)
            results = [loss_of(model)]
            if mode is not _Mode.OFF and (self._skipped or self._ranks.count > 1):
                results.append(loss_of(model))
        values = [*(each[0] if isinstance(each, tuple) else each for each in results), *others]
        values += [each for each in logged if isinstance(each, (int, float, torch.Tensor))]
        values += [value for _, value, _ in recorded.state().values()]
        return torch.stack([torch.as_tensor(each).detach().float().mean().cpu() for each in values])

    def refuse(self, reason: str) -> None:
        self.refused[self._loss] = reason
        self._messages.is_plain(reason)

    # The second check

    def checked_pass(self, one_pass: Callable[[], torch.Tensor], parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        """Every process must call it. It waits for the device once."""
        trainer, metrics = self._trainer, self._trainer._loop_state.metrics
        gradients = [None if parameter.grad is None else parameter.grad.clone() for parameter in parameters]
        rewind = snapshot(trainer, self._hooks.loss_fn)
        self._gradients_at_padding, self._reads_inside = [], False
        with metrics.redirected() as recorded:
            loss = one_pass()
        flags = [each.to(trainer.args.device) for each in self._gradients_at_padding]
        if self._ranks.any(self._reads_inside or bool(flags and torch.stack(flags).any())):
            self.refuse(_HOOK if self._reads_inside else _READS)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            rewind()
            with metrics.redirected() as again:
                loss = one_pass()
            recorded = again if again.state() else recorded  # A replayed pass records nothing.
        metrics.target.merge(recorded)
        return loss


def masks_of(batch: Any) -> list[torch.Tensor]:
    items = batch.items() if isinstance(batch, Mapping) else ()
    return [value for key, value in items if str(key).endswith("mask") and torch.is_tensor(value) and value.numel()]


def _has_padding(batch: Any) -> bool:
    return not all(mask.all() for mask in on_host(masks_of(batch)))
