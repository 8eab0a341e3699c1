"""What tracing a loss needs of torch, and how a loss is shown a micro-batch as if it were the whole window."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import DistributedType, recursively_apply
from transformers import PreTrainedModel

from looptrainer._compat.parallel import splits_model
from looptrainer._compat.patching import patch_all, patch_attr
from looptrainer._utils.models import saves_adapter, uncompiled

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer

_COMPILER: Any = getattr(torch, "compiler", None)
is_compiling = getattr(_COMPILER, "is_compiling", lambda: False)  # It is there from torch 2.3.


def current_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()


def node_number(node: Any) -> int:
    """Its place in the order in which nodes were made. It is 0 unless torch `numbers_nodes`, as 2.0 does not."""
    return int(node._sequence_nr()) if hasattr(node, "_sequence_nr") else 0


@cache
def numbers_nodes() -> bool:
    with torch.enable_grad():
        return next_node_number() != next_node_number()


def next_node_number() -> int:
    """It is 0 where no nodes are being made."""
    return node_number(torch.ones((), requires_grad=True, device="cpu").clone().grad_fn)


class _Indexable(torch.Tensor):
    """Early releases of torch 2 show a function mode `x[...]` only if `x` is of a subclass."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __deepcopy__(self, memo: Any) -> Any:
        with _as_plain(self):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _as_plain(self):
            return self.__reduce_ex__(protocol)


@contextmanager
def _as_plain(tensor: torch.Tensor) -> Iterator[None]:
    tensor.__class__ = torch.Tensor
    try:
        yield
    finally:
        tensor.__class__ = _Indexable


@cache
def hides_indexing() -> bool:
    seen = []

    class Listening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(func)
            return func(*args, **(kwargs or {}))

    tensor = torch.zeros(1, device="cpu")
    with Listening():
        tensor[0]
    return not seen


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, _Indexable)


def show_indexing(tensor: torch.Tensor | None, shown: bool) -> None:
    """Only where `hides_indexing`. The tensor's class is changed, and must be changed back when the trace ends."""
    if tensor is not None and is_plain_tensor(tensor):
        tensor.__class__ = _Indexable if shown else torch.Tensor


def is_compiled(module: Any) -> bool:
    return uncompiled(module) is not module or getattr(module, "_compiled_call_impl", None) is not None


def _is_untraceable(trainer: LoopTrainer, model: Any) -> bool:
    return trainer.args.n_gpu > 1 or any(map(is_compiled, (model, getattr(model, "module", None), trainer.model)))


def untraceable_module(trainer: LoopTrainer, model: Any) -> list[Any]:
    """The model, if it is compiled or runs in DataParallel's threads, and has a `forward` outside of that."""
    is_wrapper = getattr(model, "_compiled_call_impl", None) is None
    return [model] if _is_untraceable(trainer, model) and is_wrapper else []


def backbone_of(module: Any) -> Any:
    """What is under the head of a model from transformers. A model without a head is its own backbone."""
    if not isinstance(module, PreTrainedModel):
        return None
    backbone = module.base_model
    is_transformers = type(backbone).__module__.startswith("transformers.")
    may_have_loss = "labels" in inspect.signature(type(backbone).forward).parameters
    return backbone if is_transformers and not may_have_loss and not is_compiled(backbone) else None


def outermost_eager_module(trainer: LoopTrainer, model: Any) -> Any:
    """The module that a call of `run.model` and one of `self.model` both go through, if that can be watched."""
    return model if _is_untraceable(trainer, model) else trainer.model


def model_for_probe(trainer: LoopTrainer, model: Any) -> Any:
    """DDP's wrapper would take an extra forward pass for the next step. A sharded model needs its wrapper."""
    return uncompiled(model if splits_model(trainer) else trainer.model)


@contextmanager
def as_probe(trainer: LoopTrainer, rows: int) -> Iterator[None]:
    """Run compiled code eagerly (from torch 2.6). A loss may divide by the configured batch size, so that is `rows`."""
    with ExitStack() as stack:
        stack.enter_context(patch_attr(trainer.args, "per_device_train_batch_size", rows))
        if (processes := trainer.accelerator.num_processes) > 1:
            # The others may not be probing, so what the loss gathers for a metric must not wait for them.
            repeated = partial(recursively_apply, lambda tensor: torch.cat([torch.atleast_1d(tensor)] * processes))
            stack.enter_context(patch_attr(trainer.accelerator, "gather", repeated))
            stack.enter_context(patch_attr(trainer.accelerator, "reduce", lambda tensor, *args, **kwargs: tensor))
        if hasattr(_COMPILER, "set_stance"):
            stack.enter_context(_COMPILER.set_stance("force_eager"))
        yield


def prepare_inputs_anew(trainer: LoopTrainer, inputs: Any) -> Any:
    """By the class's method, as a replay may have replaced the instance's with one that counts its calls."""
    return type(trainer)._prepare_inputs(trainer, inputs)


def _with_real_value(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    return lambda self, other: function(other, self.real_value) if reflected else function(self.real_value, other)


class _AccumulationSteps(int):
    """It is 1 to divide by. To count micro-batches with, by `%`, `//` or a comparison, it is the real number."""

    real_value = 1
    __eq__, __ne__, __sub__ = map(_with_real_value, (operator.eq, operator.ne, operator.sub))
    __lt__, __le__, __gt__, __ge__ = map(_with_real_value, (operator.lt, operator.le, operator.gt, operator.ge))
    __rmod__, __rfloordiv__ = _with_real_value(operator.mod, True), _with_real_value(operator.floordiv, True)

    def __hash__(self) -> int:
        return hash(self.real_value)


class _ProcessCount(int):
    """The real number, which a trace can tell from a constant of the same value."""


def is_accumulation_count(value: Any) -> bool:
    return isinstance(value, _AccumulationSteps)


def is_process_count(value: Any) -> bool:
    return isinstance(value, _ProcessCount)


def real_accumulation_steps(trainer: LoopTrainer) -> int:
    steps = trainer.args.gradient_accumulation_steps
    return int(getattr(steps, "real_value", steps))


@cache
def _one_in_place_of(steps: int) -> int:
    shown = _AccumulationSteps(1)
    shown.real_value = steps
    return shown


def _detector(model: Any) -> Any:
    """The detection and segmentation models of transformers divide their loss by a count over all processes."""
    model = uncompiled(model).get_base_model() if saves_adapter(model) else uncompiled(model)
    own = (cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("transformers."))
    return model if any(name.endswith(("ForObjectDetection", "Segmentation")) for name in own) else None


def _on_one_process(forward: Callable[..., Any], state: Any) -> Callable[..., Any]:
    @wraps(forward)
    def alone(*args: Any, **kwargs: Any) -> Any:
        with patch_attr(state, "distributed_type", DistributedType.NO), patch_attr(state, "num_processes", 1):
            return forward(*args, **kwargs)

    return alone


def shown_as_whole_window(trainer: LoopTrainer, length: int, marks_processes: bool) -> AbstractContextManager[None]:
    """Trainer's code and the user's scale a loss by these attributes, and neither has a hook to keep it from that."""
    args, swaps = trainer.args, []
    if (steps := real_accumulation_steps(trainer)) != 1 or length != 1:
        swaps.append(patch_attr(args, "gradient_accumulation_steps", _one_in_place_of(steps)))
        swaps.append(patch_attr(trainer, "current_gradient_accumulation_steps", _one_in_place_of(length)))
    if getattr(args, "average_tokens_across_devices", False):
        swaps.append(patch_attr(args, "average_tokens_across_devices", False))
    if trainer.accelerator.num_processes > 1 and (model := _detector(trainer.model)) is not None:
        swaps.append(patch_attr(model, "forward", _on_one_process(model.forward, args.distributed_state)))
    if marks_processes and trainer.accelerator.num_processes > 1:
        for state in (trainer.accelerator.state, args.distributed_state):
            swaps.append(patch_attr(state, "num_processes", _ProcessCount(state.num_processes)))
    return patch_all(swaps)
