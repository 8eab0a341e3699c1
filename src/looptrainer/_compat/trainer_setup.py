"""Lets Trainer set a run up, and takes over where it would start to train."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakKeyDictionary

import torch
import transformers
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import has_length
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from looptrainer._compat.features import FEATURES
from looptrainer._compat.parallel import load_lost_optimizer_shards
from looptrainer._compat.patching import patch_attr
from looptrainer._utils.optimizers import bare_optimizer
from looptrainer._utils.plan import count_updates
from looptrainer.run import Plan, Run

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


_RECORDED_METHODS = ("set_initial_training_values", "_init_training_state", "num_tokens")
_DECLARED: WeakKeyDictionary[Any, list[dict[str, Any]]] = WeakKeyDictionary()

Measure = Callable[[Any], Plan | None]


@dataclass(frozen=True)
class TrainerSetup:
    """What Trainer's set-up had worked out when it was stopped.

    Attributes:
        dataloader: The training data that the figures below were taken from.
        epoch_length: Micro-batches in an epoch. A stream counts as one epoch of the whole run's length.
        start: The epoch, and the micro-batch within it, to begin at.
        first_step: `global_step` before the first update.
        samples, tokens: The totals behind the run's speed figures.
        declared: The optimizer's settings for each group, as they were before any state was loaded.
    """

    dataloader: Any
    epoch_length: int
    start: tuple[int, int]
    first_step: int
    samples: float
    tokens: float | None
    declared: list[dict[str, Any]]


class _Prepared(BaseException):
    """Raised to leave Trainer's loop. It is no `Exception`, so that no handler mistakes it for an error."""


class _NoSchedule:
    """Stands in for a scheduler of `None`, which Trainer's logging and saving can't handle."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def step(self) -> None:
        """Leave the rate as it is."""

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The optimizer's own state holds the rate."""


def ensure_scheduler(trainer: LoopTrainer) -> None:
    if trainer.lr_scheduler is None:
        trainer.lr_scheduler = _NoSchedule(trainer.optimizer)
        trainer._created_lr_scheduler = True  # The next run then starts from `None` again.


def has_constant_schedule(trainer: LoopTrainer) -> bool:
    """Whether the scheduler is one that Trainer or the loop has made, and that never changes the rate."""
    is_trainers = trainer._created_lr_scheduler and trainer.args.lr_scheduler_type == "constant"
    return isinstance(trainer.lr_scheduler, _NoSchedule) or bool(is_trainers)


def _is_upstream(function: Any) -> bool:
    """A wrapper can copy a function's name and module, but not its globals."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("transformers.") and (
        not function.__code__.co_filename.startswith("<")  # That would be source that was edited and run again.
    )


def reason_for_trainer_loop(trainer: LoopTrainer) -> str | None:
    """Why our loop would skip something that this trainer needs, if it would."""
    for name in ("_run_epoch", "_finalize_training") if FEATURES.phased_loop else ():
        method = getattr(trainer, name)
        if getattr(method, "__func__", method) is not getattr(Trainer, name):
            return f"it overrides {name}, a part of Trainer's loop that the phases replace"
        if not _is_upstream(getattr(Trainer, name)):
            return f"a library has patched Trainer.{name}, a part of Trainer's loop that the phases replace"
    back_ends = {
        "XLA": trainer.args.device.type == "xla",
        "SageMaker model parallelism": is_sagemaker_mp_enabled(),
        "Apex": getattr(trainer, "use_apex", False),  # Unneeded from 5.0.
        "FairScale": getattr(trainer, "sharded_ddp", None) is not None,  # Unneeded from 4.35.
    }
    return next((f"{name} needs code in Trainer's loop" for name, in_use in back_ends.items() if in_use), None)


def length_known(args: Any, epoch_length: int | None) -> AbstractContextManager[None]:
    """Set `max_steps` around Trainer's constructor, which otherwise refuses data that has no length."""
    if not epoch_length or args is None or args.max_steps > 0:
        return nullcontext()
    # The constructor's check reads only this argument, and knows nothing of `epoch_length`.
    return patch_attr(args, "max_steps", count_updates(args, epoch_length * args.gradient_accumulation_steps).max_steps)


def start_without_data(trainer: LoopTrainer, max_steps: int, start: Callable[[], object], again: bool) -> None:
    """Run Trainer's set-up for a session, which has no dataset.

    `train()` has work to do before its loop, so unless that has been done (`again`), it runs with `start` as the loop.
    """
    placeholder_rows: Any = range(max_steps * trainer.args.gradient_accumulation_steps)
    with (
        # Trainer takes the schedule's length from the arguments only.
        patch_attr(trainer.args, "max_steps", max_steps),
        # With this on, `train()` would wrap `start` in a retry that lowers the batch size, which a session's caller
        # chooses.
        patch_attr(trainer.args, "auto_find_batch_size", False),
        # The set-up insists on a dataloader, and this method raises without a dataset.
        patch_attr(trainer, "get_train_dataloader", lambda: DataLoader(placeholder_rows, collate_fn=lambda _: {})),
        # `train()` always goes on into this method, so replacing it is the only way to run just the part before it.
        patch_attr(trainer, "_inner_training_loop", lambda *args, **kwargs: start()),
    ):
        if again:
            start()
        else:
            Trainer.train(trainer)


def prepare(
    trainer: LoopTrainer,
    trainer_loop: Callable[..., Any],
    run: Run,
    measure: Measure,
    replans: bool,
    loads_optimizer: bool,
) -> TrainerSetup:
    """Run the installed `_inner_training_loop` as far as `on_train_begin`, and fill in `run`.

    Wrapping the model, building the optimizer and loading their state differ in every release and
    back end, so Trainer does them. Its first callback event marks the end of that work: the handler is
    made to raise there, before any callback hears of it. Should a release ever get to an epoch or a
    step without that event, an error stops it before a weight changes.

    `measure` is shown the dataloader. If `replans`, it may return a plan to take the place of Trainer's.
    Unless `loads_optimizer`, a checkpoint's optimizer and schedule are left to `load_optimizer`.
    """
    epoch_length = trainer.loop_options.epoch_length
    trainer_counts = FEATURES.updates_rounded_up and epoch_length is None
    args = trainer.args if trainer_counts and not replans else copy.copy(trainer.args)
    fixed_batches = epoch_length and epoch_length * args.gradient_accumulation_steps
    if fixed_batches:
        args.max_steps = count_updates(args, fixed_batches).max_steps
    # This gets the positional arguments and the result of each recorded method, by the method's name.
    calls: dict[str, tuple[tuple[Any, ...], Any]] = {}
    try:
        with _intercepted(trainer, args, calls, measure, loads_optimizer):
            trainer_loop(
                batch_size=trainer._train_batch_size,
                args=args,
                resume_from_checkpoint=run.checkpoint,
                trial=run.trial,
                ignore_keys_for_eval=run.ignore_keys_for_eval,
            )
    except _Prepared:
        pass
    else:
        _raise_missed_train_begin()
    ensure_scheduler(trainer)
    run.model = trainer.model_wrapped
    holder: Any = trainer.callback_handler if FEATURES.callbacks_wired else trainer.state
    run.dataloader = holder.train_dataloader
    samples: float
    our_plan = count_updates(trainer.args, fixed_batches) if fixed_batches else calls["measure"][1]
    if our_plan is not None:
        run.plan = our_plan
        samples = _samples_in(trainer, run.plan.max_steps)
    else:
        run.plan, samples = _read_plan(trainer, run.dataloader, calls)
    length = run.plan.batches_per_epoch or run.plan.max_steps * args.gradient_accumulation_steps
    start = _start(trainer, run.plan)
    if FEATURES.phased_loop and trainer_counts and our_plan is None:
        length = calls["set_initial_training_values"][1][5]  # This is Trainer's number of micro-batches in an epoch.
        start = calls["_init_training_state"][1]
    step, tokens = trainer.state.global_step, _tokens(trainer, calls)
    return TrainerSetup(run.dataloader, length, start, step, samples, tokens, _declared(trainer.optimizer))


def _declared(optimizer: Any) -> list[dict[str, Any]]:
    """Each group's settings as they were first seen, since a second `train()` finds them changed by the first."""
    inner = bare_optimizer(optimizer)
    if inner not in _DECLARED:
        groups = [{**group, "lr": group.get("initial_lr", group.get("lr"))} for group in inner.param_groups]
        _DECLARED[inner] = [{key: value for key, value in group.items() if _is_setting(value)} for group in groups]
    return _DECLARED[inner]


def _is_setting(value: Any) -> bool:
    return type(value) in (int, float) or (type(value) is tuple and all(map(_is_setting, value)))


def resumed_batch_size(trainer: LoopTrainer, given: int) -> int:
    """The batch size to train with. From 4.36 to 5.1 `train()` takes the checkpoint's, whatever the arguments say."""
    return given if trainer.args.auto_find_batch_size else int(trainer.args.train_batch_size)


def apply_arguments(trainer: LoopTrainer) -> None:
    """Put this run's intervals and batch size into a resumed state, where Trainer leaves those of the saved run."""
    state = trainer.state
    for name in ("logging_steps", "eval_steps", "save_steps"):
        if (interval := getattr(trainer.args, name)) is not None:
            setattr(state, name, math.ceil(interval * state.max_steps) if interval < 1 else interval)
    if hasattr(state, "train_batch_size"):  # It is there from 4.36.
        state.train_batch_size = trainer._train_batch_size


def _leave_trainer_loop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Prepared


def _raise_missed_train_begin(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"transformers {transformers.__version__} went past its set-up without firing on_train_begin, so "
        "LoopTrainer can't take over its loop. Install a release that looptrainer supports."
    )


@contextmanager
def _intercepted(
    trainer: LoopTrainer, args: Any, calls: dict[str, Any], measure: Measure, loads_optimizer: bool
) -> Iterator[None]:
    """Patch the trainer so that its loop stops after the set-up, and record in `calls` what that worked out."""
    get_dataloader, load = trainer.get_train_dataloader, trainer._load_optimizer_and_scheduler

    def recording(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*given: Any, **named: Any) -> Any:
            result = method(*given, **named)
            calls[name] = given, result
            return result

        return call

    def get_dataloader_and_count() -> Any:
        # Setting `max_steps` in Trainer's copy of the arguments gets our count to the scheduler, and to intervals
        # that are given as ratios.
        dataloader = get_dataloader()
        plan = recording("measure", measure)(dataloader)
        rounds_down = not FEATURES.updates_rounded_up and args.max_steps <= 0 and has_length(dataloader)
        if plan is None and rounds_down and len(dataloader) % args.gradient_accumulation_steps:
            plan = count_updates(trainer.args, len(dataloader))
        if plan is not None:
            args.max_steps = plan.max_steps
        return dataloader

    def load_with_scheduler(checkpoint: str | None) -> None:
        ensure_scheduler(trainer)
        _declared(trainer.optimizer)
        if loads_optimizer:
            load_optimizer(trainer, checkpoint, load)

    with ExitStack() as stack:
        # The set-up and the loop are one method, and this event is the only boundary that every release has.
        stack.enter_context(patch_attr(trainer.callback_handler, "on_train_begin", _leave_trainer_loop))
        # If a release ever skipped that event, these two are the last chances to stop before a weight changes.
        stack.enter_context(patch_attr(trainer.callback_handler, "on_epoch_begin", _raise_missed_train_begin))
        stack.enter_context(patch_attr(trainer.callback_handler, "on_step_begin", _raise_missed_train_begin))
        # Trainer builds the optimizer and loads its state with no hook between. We must read the declared settings
        # there, and may have to put the load off until `init_state` has rebuilt the optimizer.
        stack.enter_context(patch_attr(trainer, "_load_optimizer_and_scheduler", load_with_scheduler))
        # The plan depends on the dataloader, which Trainer builds itself just before it sizes the scheduler.
        stack.enter_context(patch_attr(trainer, "get_train_dataloader", get_dataloader_and_count))
        # Trainer keeps these methods' results in local variables, which are lost when its loop is left.
        for name in _RECORDED_METHODS:
            if hasattr(trainer, name):
                stack.enter_context(patch_attr(trainer, name, recording(name, getattr(trainer, name))))
        yield


def load_optimizer(
    trainer: LoopTrainer, checkpoint: str | None, load: Callable[[str | None], None] | None = None
) -> None:
    """Load the optimizer's and the schedule's state, by `load` or else by the trainer's method."""
    with _plain_cpu(trainer.args):
        (load or trainer._load_optimizer_and_scheduler)(checkpoint)
    if checkpoint is not None:
        load_lost_optimizer_shards(trainer, checkpoint)


@contextmanager
def _plain_cpu(args: Any) -> Iterator[None]:
    """Replace the device `cpu:0`, which several CPU processes get and torch can't load to. Unneeded from 5.18."""
    with ExitStack() as stack:
        for cached in ("_setup_devices", "__cached__setup_devices"):
            if vars(args).get(cached) == torch.device("cpu", 0):
                # Trainer passes `args.device` to `torch.load`. That property has no setter, so its cache is patched.
                stack.enter_context(patch_attr(args, cached, torch.device("cpu")))
        yield


def _read_plan(trainer: LoopTrainer, dataloader: Any, calls: dict[str, Any]) -> tuple[Plan, float]:
    """The plan, and the number of samples in it."""
    args = trainer.args
    batches = len(dataloader) if has_length(dataloader) else None
    if FEATURES.updates_rounded_up:  # Trainer counts as we do, and a subclass may have changed the count.
        epochs, updates, _, samples, *_, steps = calls["set_initial_training_values"][1]
        updates = None if batches is None else updates
        return Plan(max_steps=steps, epochs=epochs, batches_per_epoch=batches, updates_per_epoch=updates), samples
    if args.max_steps > 0:
        samples = _samples_in(trainer, args.max_steps)
    else:
        samples = trainer.num_examples(dataloader) * args.num_train_epochs
    return count_updates(args, batches), samples


def _samples_in(trainer: LoopTrainer, steps: int) -> int:
    return int(steps * trainer._train_batch_size * trainer.args.gradient_accumulation_steps * trainer.args.world_size)


def _start(trainer: LoopTrainer, plan: Plan) -> tuple[int, int]:
    """The epoch and the micro-batch to begin at, derived from the step count."""
    epoch, updates = divmod(trainer.state.global_step, plan.updates_per_epoch or plan.max_steps)
    return epoch, 0 if trainer.args.ignore_data_skip else updates * trainer.args.gradient_accumulation_steps


def _tokens(trainer: LoopTrainer, calls: dict[str, Any]) -> float | None:
    """The total behind `include_tokens_per_second`. Unneeded from 5.0."""
    if "num_tokens" not in calls:
        return None
    given, tokens = calls["num_tokens"]
    counted_one_epoch = len(given) < 2 or given[1] is None
    times = trainer.args.num_train_epochs if counted_one_epoch else trainer.args.gradient_accumulation_steps
    return float(tokens * times)
