"""Save and load a session's complete state, as one file that is replaced atomically.

Each further process writes a file of its own first, under a new name that the first process's file then refers to.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._checkpoint import weights
from looptrainer._checkpoint.model_state import require_same_frozen
from looptrainer._session import shards
from looptrainer._session.accumulation import Accumulator
from looptrainer._session.identity import identity, require_same
from looptrainer._session.pending import Pending
from looptrainer._session.rng import IsolatedRNG
from looptrainer._session.turns import Turn
from looptrainer._utils import codec, disk, tensors
from looptrainer._utils.adapters import has_adapter
from looptrainer._utils.logging import logger
from looptrainer._utils.models import uncompiled
from looptrainer._utils.optimizers import start_scaler
from looptrainer._utils.tensors import is_quantised_weight

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


FILE = "looptrainer_session.safetensors"
FORMAT = 3
_COUNTERS = ("global_step", "epoch", "log_history", "total_flos", "num_input_tokens_seen")


def _without_tied_names(state: dict[str, Any]) -> dict[str, Any]:
    """The state dict with each tied weight under its first name only."""
    first = {weights.storage_identity(each): name for name, each in reversed(state.items()) if torch.is_tensor(each)}
    return {
        n: each for n, each in state.items() if not torch.is_tensor(each) or first[weights.storage_identity(each)] == n
    }


def left_out(header: dict[str, Any], model: torch.nn.Module) -> set[str]:
    """The names of the model's state that a file with this header needn't have. Format 1 had no extra state."""
    extra = [name for name in model.state_dict() if name.endswith("_extra_state")] if header["format"] == 1 else []
    return {
        *header["frozen"],
        *extra,
        *_of_adapters(model, model.state_dict(), header.get("other_adapters", ())),
        *_derived(model),
    }


def _of_adapters(model: Any, names: Iterable[str], adapters: Sequence[str]) -> set[str]:
    """PEFT keeps an adapter's parts in dicts under its name, which may also be a layer's, such as `0` or `value`."""
    dicts = ((path, set(each.keys())) for path, each in model.named_modules() if adapters and hasattr(each, "keys"))
    known = set(getattr(model, "peft_config", ()))
    steps = {(path.rpartition(".")[2], key) for path, keys in dicts if keys <= known for key in keys & {*adapters}}
    return {name for name in names if not steps.isdisjoint(pairwise(name.split(".")))}


def _derived(model: torch.nn.Module) -> set[str]:
    """What quantised layers put into their state besides their weights, such as scales. Loading ignores it."""
    quantised = {name.rpartition(".")[0] for name, each in model.named_parameters() if is_quantised_weight(each)}
    held = {*dict(model.named_parameters(remove_duplicate=False)), *dict(model.named_buffers(remove_duplicate=False))}
    prefixes = tuple(f"{path}." for path in quantised)
    return {name for name in model.state_dict() if name not in held and name.startswith(prefixes)}


def read(folder: Path, *sections: str, device: torch.device | None = None, name: str = FILE) -> list[Any]:
    """Return the header of the folder's state file, followed by the named sections."""
    path, device = folder / name, device or torch.device("cpu")
    if not path.is_file():
        if name != FILE:
            raise FileNotFoundError(f"{folder} lacks {name}, which holds one process's part. Copy the whole folder.")
        raise FileNotFoundError(f"{folder} has no {FILE}. For a checkpoint, a model or an adapter use load_weights().")
    header = codec.read(path, "session", device)
    if not isinstance(header, dict) or "format" not in header:
        raise ValueError(f"{path} is not a session's state.")
    if header["format"] > FORMAT:
        raise ValueError(
            f"{path} has format {header['format']}, and this looptrainer reads up to {FORMAT}. Upgrade it."
        )
    return [header, *(codec.read(path, section, device) for section in sections)]


class StateFile:
    """Writes and reads the state file. Under an adapter, the base model's unchanged weights are left out."""

    def __init__(self, trainer: LoopTrainer, accumulator: Accumulator, rng: IsolatedRNG, turn: Turn) -> None:
        self._trainer, self._accumulator, self._loop, self._rng = trainer, accumulator, accumulator.loop, rng
        self._model = uncompiled(trainer.model)
        self._turn, self._ranks, self._is_sharded = turn, self._loop.ranks, bool(trainer.is_fsdp_enabled)
        described = identity(trainer, self._loop.setup.declared)
        others = _of_adapters(self._model, described, turn.other_adapters)
        self._identity = {key: value for key, value in described.items() if key not in others}
        self._registry, self._metrics = trainer._loop_state.registry, trainer._loop_state.metrics

    def save(self, folder: Path) -> None:
        trainer, loop, pending = self._trainer, self._loop, self._accumulator.pending
        if pending.loss_fn is not None and (self._accumulator.defers or not pending.bases):
            raise RuntimeError(
                "The pending batches are to be run at the update with a loss_fn, which is code and can't be saved."
                " Call save_state() after optim_step()."
            )
        loop.checkpoints.require_finite_weights()
        is_first, token = trainer.args.process_index == 0, self._ranks.gather(uuid.uuid4().hex[:12])[0]
        names = [FILE, *(f"{Path(FILE).stem}-{token}-{rank}.safetensors" for rank in range(1, self._ranks.count))]
        name = names[trainer.args.process_index]
        staged = folder / f".{name}.new"

        def write() -> None:
            codec.write(staged, self._sections(names, has_shared_parts=is_first or self._is_sharded))
            disk.sync(staged)
            if not is_first:
                disk.replace(staged, folder / name)

        try:
            self._ranks.run_and_gather(write)
            self._ranks.run_and_gather(lambda: disk.replace(staged, folder / FILE) if is_first else None)
        except Exception as error:
            if not is_first:
                (folder / name).unlink(missing_ok=True)
            if disk.is_full(error):
                raise disk.full_disk_error(
                    folder, "The session goes on, and an earlier state there is whole."
                ) from error
            raise
        finally:
            staged.unlink(missing_ok=True)
        disk.sync(folder)
        for path in folder.glob(f"{Path(FILE).stem}-*-*.safetensors") if is_first else ():
            if path.name not in names:
                path.unlink()

    def _weights(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Those to save, and the digests of the frozen ones that are left out."""
        model, baseline = self._model, self._loop.baseline
        if self._is_sharded:
            return shards.model_state(model, skips_frozen=has_adapter(model))
        frozen = baseline.unchanged_parameters(model, baseline.changed(model)) if has_adapter(model) else {}
        whole = model.state_dict()
        left = {*frozen, *_derived(model), *_of_adapters(model, whole, self._turn.other_adapters)}
        state = _without_tied_names({name: each for name, each in whole.items() if name not in left})
        return state, {name: tensors.digest(each) for name, each in frozen.items()}

    def _sections(self, files: list[str], has_shared_parts: bool) -> dict[str, Any]:
        """Under DDP the weights, the optimizer and the gradients are the same in all processes, and are saved once."""
        trainer, loop = self._trainer, self._loop
        saved, frozen = self._weights() if has_shared_parts else ({}, {})
        header = {
            "format": FORMAT,
            "identity": self._identity,
            "frozen": frozen,
            "optimizer": loop.optimizers.layout(),
            "requires_grad": loop.optimizers.switched_parameters(),
            "files": files,
            "sharded": self._is_sharded,
            "other_adapters": self._turn.other_adapters,
        }
        gradients = [_savable(parameter.grad) for parameter in self._own_parameters()] if has_shared_parts else []
        optimizer = shards.optimizer_state(trainer) if self._is_sharded else trainer.optimizer.state_dict()
        return {
            "session": header,
            "weights": saved,
            "optimizer": optimizer if has_shared_parts else None,
            "registered": self._registry.state(),
            "pending": {**self._accumulator.pending.state_dict(), "gradients": gradients},
            "progress": self._progress(),
        }

    def _own_parameters(self) -> list[torch.Tensor]:
        named = dict(self._model.named_parameters())
        others = {id(named[name]) for name in _of_adapters(self._model, named, self._turn.other_adapters)}
        return [parameter for parameter in self._accumulator.parameters if id(parameter) not in others]

    def _progress(self) -> dict[str, Any]:
        trainer, loop, scaler = self._trainer, self._loop, self._trainer.accelerator.scaler
        return {
            "counters": {name: value for name, value in vars(trainer.state).items() if name in _COUNTERS},
            "flos": trainer.current_flos,
            # Some schedulers keep a bound method in their state.
            "schedule": {key: each for key, each in trainer.lr_scheduler.state_dict().items() if not callable(each)},
            "scaler": None if scaler is None else scaler.state_dict(),
            "loss": loop.stats.state_dict(),
            "unpad": loop.micro_batcher.state_dict(),
            "metrics": self._metrics.training.state(),
            "outside": loop.external_parameters.state_dict(),
            "callbacks": compat.callback_states(trainer),
            "subclass": {
                name: value for name, value in compat.subclass_state(trainer).items() if codec.can_encode(value)
            },
            "generators": self._rng.state(),
            "last_update": [None if each is None else float(each) for each in self._accumulator.last_update],
        }

    def loader(self, folder: Path, init_state: Callable[[], None]) -> Callable[[], None]:
        """Read and check the file, and return a function that loads it. Nothing changes until that is called."""
        trainer, loop, model = self._trainer, self._loop, self._model
        (header,), device = read(folder), trainer.args.device
        files = header.get("files", [FILE])
        layout = {"processes": str(self._ranks.count), "sharded": str(self._is_sharded)}
        saved_layout = {"processes": str(len(files)), "sharded": str(header.get("sharded", False))}
        require_same(saved_layout, layout, str(folder))
        own = Path(files[trainer.args.process_index]).name
        shared = own if self._is_sharded else FILE
        require_same(read(folder, name=shared)[0]["identity"], self._identity, str(folder))
        header, saved, optimizer = read(folder, "weights", "optimizer", name=shared)
        optional = (
            set()
            if self._is_sharded
            else left_out(header, model) | _of_adapters(model, model.state_dict(), self._turn.other_adapters)
        )
        if self._is_sharded:
            require_same(header["frozen"], self._weights()[1], f"The base model of {folder}")
        else:
            require_same_frozen(model, header["frozen"], folder)
            weights.require_fit(model, saved, folder, optional)
        _, pending, progress = read(folder, "pending", "progress", device=device, name=own)
        if own != shared:
            pending["gradients"] = read(folder, "pending", device=device)[1]["gradients"]
        registered = codec.read(folder / own, "registered", device, self._registry.self_placing)

        def load() -> None:
            if self._is_sharded:
                shards.load_model(model, saved)
            else:
                weights.load(model, saved, folder, optional)
            vars(trainer.state).update({k: v for k, v in progress["counters"].items() if k in vars(trainer.state)})
            if header["format"] > 1:
                loop.optimizers.switch_parameters(header["requires_grad"])
                if header["optimizer"] is not None:
                    init_state()  # The subclass rebuilds its optimizer there, now that it can see the step.
                    loop.optimizers.follow_changes()
                    loop.optimizers.require_rebuilt(header["optimizer"], str(folder))
            trainer.optimizer.load_state_dict(
                shards.sharded_optimizer_state(trainer, optimizer) if self._is_sharded else optimizer
            )
            self._registry.restore(registered, logger.warning)
            loop.external_parameters.follow_changes()
            self._load_progress(progress)
            self._load_pending(pending)

        return load

    def _load_progress(self, progress: dict[str, Any]) -> None:
        trainer, loop, schedule = self._trainer, self._loop, self._trainer.lr_scheduler
        trainer.current_flos = progress["flos"]
        schedule.load_state_dict({**schedule.state_dict(), **progress["schedule"]})
        if progress["scaler"]:
            trainer.accelerator.scaler.load_state_dict(progress["scaler"])
        loop.stats.load_state_dict(progress["loss"])
        loop.micro_batcher.load_state_dict(progress.get("unpad"))
        self._metrics.training.load(progress["metrics"])
        loop.external_parameters.load_state_dict(progress["outside"])
        compat.restore_callbacks(trainer, progress["callbacks"])
        compat.load_subclass_state(trainer, progress["subclass"])
        self._rng.load(progress["generators"])
        self._accumulator.last_update = progress.get("last_update", progress["loss"]["last_update"])

    def _load_pending(self, saved: dict[str, Any]) -> None:
        for parameter, gradient in zip(self._own_parameters(), saved.pop("gradients"), strict=True):
            if isinstance(gradient, tuple):
                gradient = torch.sparse_coo_tensor(gradient[0], gradient[1], parameter.shape)
            parameter.grad = None if gradient is None else shards.like(parameter, gradient.to(parameter.device))
        self._accumulator.pending = Pending.from_state_dict(saved, self._trainer.args.device)
        if saved["losses"]:
            start_scaler(self._trainer)


def _savable(gradient: torch.Tensor | None) -> Any:
    """The gradient in a form that can be saved: a sparse one becomes its indices and values."""
    return (
        (gradient._indices(), gradient._values())
        if gradient is not None and gradient.is_sparse
        else shards.local(gradient)
    )
