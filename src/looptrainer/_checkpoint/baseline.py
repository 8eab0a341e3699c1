"""Tracks which of a model's tensors have changed since training began.

An adapter's checkpoint leaves out the base model, and `save_trainable_only` the frozen weights. That is only right
for tensors that are still what a newly built model has, so their checksums are taken before the first update.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import psutil
import torch

from looptrainer import compat
from looptrainer._checkpoint import adapter_files
from looptrainer._utils import tensors
from looptrainer._utils.adapters import has_adapter, names_outside_adapters
from looptrainer._utils.models import never_saved, uncompiled
from looptrainer._utils.tensors import local_shard

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


# By model and not by trainer, since a second trainer may go on with weights that the first has moved.
_BY_MODEL: WeakKeyDictionary[torch.nn.Module, Baseline] = WeakKeyDictionary()
_SHARE_OF_FREE_MEMORY = 0.25
_SMALL_BUFFER = 2**20  # Larger ones hold quantised weights, masks or tables of positions.


def _parameters_and_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_buffers()), **dict(model.named_parameters())}


class Baseline:
    """The checksums of one model's tensors before training. Names are those of its `state_dict`.

    Attributes:
        skips_frozen: Checkpoints leave out frozen weights, although the model has no adapter.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.skips_frozen = False
        self._ignores_frozen = False
        self._checksums: dict[str, tuple[torch.dtype, int | None]] = {}
        self._changed: set[str] = set()
        self._always_trained: set[str] = set()
        self._originals: dict[str, torch.Tensor] = {}
        self._shards: dict[str, torch.Tensor] | None = None
        self._buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        self._not_finite = tensors.not_finite(_parameters_and_buffers(model))

    @staticmethod
    def find(model: torch.nn.Module | None) -> Baseline | None:
        return None if model is None else _BY_MODEL.get(uncompiled(model))

    @staticmethod
    def forget(model: torch.nn.Module) -> None:
        _BY_MODEL.pop(uncompiled(model), None)

    def attach(self, model: torch.nn.Module) -> None:
        _BY_MODEL[uncompiled(model)] = self

    @classmethod
    def take(cls, trainer: LoopTrainer) -> Baseline:
        """Record the model before a checkpoint is loaded or an update is made. Earlier records of it are kept."""
        model = uncompiled(trainer.model)
        baseline = cls.find(model) or cls(model)
        baseline.attach(model)
        baseline.skips_frozen = trainer.loop_options.save_trainable_only and not has_adapter(model)
        baseline._ignores_frozen = compat.rounds_base_weights(trainer)
        if compat.shards_weights(trainer) and baseline._shards is None:
            # These are views, so they stay this process's shards while the full weights are gathered and freed.
            frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}
            baseline._shards = {name: local_shard(each) for name, each in frozen.items()}
        new = {name: each for name, each in baseline._omissible(model).items() if not baseline._is_recorded(name)}
        baseline._always_trained |= {_key(name) for name, each in new.items() if _is_trained(name, each)}
        baseline._changed |= baseline._always_trained | set(map(_key, adapter_files.loaded_base_tensors(model)))
        baseline._record_checksums(new)
        return baseline

    @contextmanager
    def around_set_up(self, model: torch.nn.Module) -> Iterator[None]:
        """Don't count what Trainer's set-up does to the weights as a change, since a new run would do it too.

        DDP gives every process the first one's weights, and DeepSpeed casts them.
        """
        changed = self.changed(model)
        yield
        self._record_checksums({name: each for name, each in self._omissible(model).items() if name not in changed})
        self._originals = {key: each for key, each in self._originals.items() if key in self._changed}

    # Tensors that have changed

    def _omissible(self, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        """The tensors that the weights' file may lack."""
        if self._shards is not None:
            return self._shards if has_adapter(model) else {}
        if has_adapter(model):
            names: Collection[str] = names_outside_adapters(model)
        elif self.skips_frozen:
            names = [*dict(model.named_parameters(remove_duplicate=False)), *never_saved(model)]
        else:
            names = never_saved(model)
        state = model.state_dict(keep_vars=True) if names else {}
        return {name: state[name] for name in names if torch.is_tensor(state.get(name))}

    def _is_recorded(self, name: str) -> bool:
        return _key(name) in self._checksums

    def _record_checksums(self, found: Mapping[str, torch.Tensor]) -> None:
        sums = tensors.checksums(found)
        self._checksums |= {_key(name): (tensor.dtype, sums.get(name)) for name, tensor in found.items()}

    def moved(self, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        """The tensors that the weights' file may lack and that differ from their recorded checksums now."""
        omissible = self._omissible(model)
        # A cast is no training, and the next model is cast again by whatever cast this one.
        self._record_checksums({name: each for name, each in omissible.items() if self._was_cast(name, each)})
        merged = compat.merged_layers(model)
        watched = {
            name: tensor
            for name, tensor in omissible.items()
            if not name.startswith(merged)
            and not (self._ignores_frozen and isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad)
        }
        sums, before = tensors.checksums(watched), self._checksums
        return {name: each for name, each in watched.items() if before.get(_key(name)) != (each.dtype, sums.get(name))}

    def changed(self, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        """The tensors that the weights' file may lack and that are trained or have ever been seen to differ."""
        omissible = self._omissible(model)
        self._changed |= {_key(name) for name, each in omissible.items() if _is_trained(name, each)}
        self._changed |= set(map(_key, self.moved(model)))
        return {name: tensor for name, tensor in omissible.items() if _key(name) in self._changed}

    def was_always_trained(self, name: str) -> bool:
        return _key(name) in self._always_trained

    def shards(self) -> dict[str, torch.Tensor]:
        return self._shards or {}

    def _was_cast(self, name: str, tensor: torch.Tensor) -> bool:
        return self._is_recorded(name) and self._checksums[_key(name)][0] != tensor.dtype

    def unchanged_parameters(self, model: torch.nn.Module, changed: Collection[str]) -> dict[str, torch.Tensor]:
        """The parameters that a file of trained weights leaves out, given the result of `changed`."""
        omissible = self._omissible(model).items()
        return {name: each for name, each in omissible if name not in changed and isinstance(each, torch.nn.Parameter)}

    # Going back to an earlier checkpoint

    def keep_originals(self, model: torch.nn.Module, parameters: bool, processes: int) -> None:
        """Copy unchanged buffers, and `parameters` too, to main memory if they fit, in case they change.

        The best checkpoint may be from before that, and then only this copy has their values.
        """
        wanted = {
            _key(name): each
            for name, each in self._omissible(model).items()
            if _key(name) not in self._changed and _key(name) not in self._originals and not each.is_meta
            if (parameters and each.is_floating_point()) or (name in self._buffers and each.numel() <= _SMALL_BUFFER)
        }
        size = sum(each.numel() * each.element_size() for each in wanted.values())
        if size * processes <= psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY:
            self._originals |= {key: each.detach().to("cpu", copy=True) for key, each in wanted.items()}

    def drop_originals(self) -> None:
        self._originals = {}

    def original(self, name: str) -> torch.Tensor | None:
        return self._originals.get(_key(name))

    def is_late_buffer(self, name: str) -> bool:
        """Whether a buffer was made by training, so that an early checkpoint is right to lack it."""
        return name not in self._buffers

    # Tensors that are not finite

    def first_not_finite(self, model: torch.nn.Module) -> str | None:
        """The name of the first tensor that has become NaN or inf, if any.

        A mask may hold -inf from the start, and a buffer may hold inf as a bound. A buffer that isn't saved is ignored.
        """
        parameters = dict(model.named_parameters())
        for name, kind in tensors.not_finite(_parameters_and_buffers(model)).items():
            is_new = kind != self._not_finite.get(name)
            if is_new and (name in parameters or (kind == "NaN" and name in model.state_dict())):
                return name
        return None


def _key(name: str) -> str:
    """A name for the weight that stays the same when an adapter wraps its layer."""
    return name.replace(".base_layer.", ".")


def _is_trained(name: str, tensor: torch.Tensor) -> bool:
    """Early releases of PEFT leave `requires_grad` on in the module that a trained copy stands in for."""
    return tensor.requires_grad and ".original_module." not in name
