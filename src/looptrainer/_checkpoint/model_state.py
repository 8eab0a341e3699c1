"""The model's part of a checkpoint: adding what Trainer's save leaves out, and loading all of it back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from looptrainer import compat
from looptrainer._checkpoint import adapter_files, state_file, weights
from looptrainer._checkpoint.baseline import Baseline
from looptrainer._checkpoint.best import BestCheckpointTracker
from looptrainer._checkpoint.weights import Tensors
from looptrainer._utils import disk, tensors
from looptrainer._utils.adapters import has_adapter, is_prompt_encoder, names_outside_adapters
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.models import never_saved, uncompiled

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


class ModelState:
    """What one checkpoint needs of the model besides the file that Trainer writes."""

    def __init__(self, trainer: LoopTrainer, baseline: Baseline) -> None:
        self._trainer, self._model = trainer, uncompiled(trainer.model)
        self._changed = baseline.changed(self._model)
        self._left_out = baseline.unchanged_parameters(self._model, self._changed) if baseline.skips_frozen else None
        adapter_files.require_storable(self._model, self._for_adapter_files())

    @contextmanager
    def frozen_left_out(self) -> Iterator[None]:
        """Have `_save` leave unchanged frozen weights out of the checkpoint, for `save_trainable_only`."""
        trainer, left_out = self._trainer, self._left_out
        if left_out is None:
            yield
            return
        save = trainer._save
        trained = {name: value for name, value in self._model.state_dict().items() if name not in left_out}

        def save_trained(output_dir: str | None = None, state_dict: Any = None) -> None:
            in_checkpoint = output_dir is not None and "checkpoint-" in Path(output_dir).name
            save(output_dir, state_dict=dict(trained) if in_checkpoint else state_dict)

        with compat.save_weights_replaced(trainer, save_trained):
            yield

    def complete_adapters(self, folder: Path) -> None:
        """Add the base model's changed tensors to the adapters' files. Call it on the process that wrote them."""
        if base := self._for_adapter_files():
            adapter_files.add_base_tensors(self._model, folder, base)

    def _for_adapter_files(self) -> dict[str, torch.Tensor]:
        if not has_adapter(self._model) or compat.shards_weights(self._trainer):
            return {}
        return {name: each for name, each in self._changed.items() if not is_prompt_encoder(name)}

    def require_exportable(self) -> None:
        """Raise if `save_model` would lose changed weights. With sharded weights, every process must call it."""
        if compat.shards_weights(self._trainer) and Collectives(self._trainer.accelerator).any(bool(self._changed)):
            raise RuntimeError(
                "Frozen weights have changed in training, so the adapter alone no longer fits its base model, and "
                "under FSDP or ZeRO 3 they can't be added to its file. The checkpoints have them. To export the "
                "model, save trainer.accelerator.get_state_dict(trainer.model_wrapped)."
            )

    def sections(self) -> dict[str, Any]:
        """The model's sections of looptrainer's state file."""
        if compat.shards_weights(self._trainer):
            return {"shards": self._changed and {"processes": self._trainer.args.world_size, "tensors": self._changed}}
        elsewhere = set(self._for_adapter_files())
        if self._left_out is not None:
            elsewhere = self._changed.keys() - set(never_saved(self._model))
        return {
            "weights": {name: each for name, each in self._changed.items() if name not in elsewhere},
            "frozen": {name: tensors.digest(each) for name, each in (self._left_out or {}).items()},
        }


@contextmanager
def exporting(
    trainer: LoopTrainer, folder: Path, baseline: Baseline, best_tracker: BestCheckpointTracker
) -> Iterator[None]:
    """Wrap a `save_model` outside a checkpoint. The checks come first, so a failed one overwrites no earlier model."""
    name = baseline.first_not_finite(uncompiled(trainer.model))
    if compat.shards_weights(trainer):
        name = next(filter(None, Collectives(trainer.accelerator).gather(name)), None)
    if name and trainer.loop_options.nonfinite != "stock":
        raise RuntimeError(
            f"The model's {name} is not finite (NaN or inf), so it is not saved. {best_tracker.last_good()}"
        )
    state = ModelState(trainer, baseline)
    state.require_exportable()
    try:
        yield
        if trainer.args.should_save and folder.is_dir():
            state.complete_adapters(folder)
    except Exception as error:
        if disk.is_full(error):
            raise disk.full_disk_error(folder, f"The model could not be saved. {best_tracker.last_good()}") from error
        raise


def require_same_frozen(model: torch.nn.Module, digests: Mapping[str, str], source: Path) -> None:
    """Refuse to load trained weights onto other frozen ones than they were trained with."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, digest in digests.items():
        if name not in parameters or tensors.digest(parameters[name]) != digest:
            raise ValueError(
                f"{source} holds only trained weights, and this model's frozen {name!r} is not the one that "
                "it was trained with. Build the model from the same weights, seed and dtype as before."
            )


def load(trainer: LoopTrainer, folder: Path, baseline: Baseline) -> None:
    """Load a checkpoint's weights, for a resume or as the best model, unless FSDP or DeepSpeed does that."""
    model, rank = uncompiled(trainer.model), trainer.args.process_index
    digests = state_file.read(folder, "frozen", rank) or {}
    saved, adapters = _read(model, folder)
    saved |= state_file.read(folder, "weights", rank) or {}
    state = model.state_dict(keep_vars=True)
    omitted, optional = _may_be_missing(trainer, model, baseline, bool(adapters), digests)
    # A buffer that training made after this checkpoint was saved goes back to not existing.
    buffers = (name for name, _ in model.named_buffers() if name in state)
    late = [name for name in buffers if baseline.is_late_buffer(name) and name not in saved]
    originals = _originals(model, baseline, omitted - set(late), saved, folder)
    require_same_frozen(model, {name: digests[name] for name in digests if name not in originals}, folder)
    weights.unmake_buffers(model, late)
    for name, adapter in adapters.items():
        if isinstance(adapter, Path):
            compat.add_saved_adapter(model, name, adapter.parent)
        else:
            compat.set_adapter_state(model, name, adapter, saved)
    of_added_adapters = model.state_dict().keys() - state.keys()
    weights.load(model, saved | originals, folder, optional | of_added_adapters)


def _may_be_missing(
    trainer: LoopTrainer, model: Any, baseline: Baseline, has_adapters: bool, digests: Mapping[str, str]
) -> tuple[set[str], set[str]]:
    """The tensors that a checkpoint leaves out while they are unchanged, and all that its file may lack."""
    if has_adapters:
        base = {name for name in names_outside_adapters(model) if not is_prompt_encoder(name)}
        omitted = {name for name in base if not baseline.was_always_trained(name)}
        # An adapter's tensors have been checked against its file already.
        return omitted, omitted | (model.state_dict().keys() - base)
    omitted = {*digests, *never_saved(model)}
    if not compat.chooses_saved_tensors(trainer):
        return omitted, omitted
    frozen = {name for name, each in model.named_parameters(remove_duplicate=False) if not each.requires_grad}
    return omitted, omitted | frozen


def _read(model: Any, folder: Path) -> tuple[Tensors, dict[str, Tensors | Path]]:
    """Return the saved tensors under the model's names, and each adapter's tensors.

    For an adapter that the model doesn't have, the path of its file is returned instead.
    """
    path = weights.model_file(folder)
    found = adapter_files.find(model, folder) if has_adapter(model) else {}
    full_model = weights.in_model_names(model, weights.read_file(path)) if path else {}
    if not found or (full_model and full_model.keys() <= model.state_dict().keys()):
        if path is None:
            raise ValueError(f"Can't find a valid checkpoint at {folder}: it has no weights for this kind of model.")
        return full_model, {}
    if (active := compat.active_adapter(model)) not in found:
        raise ValueError(f"{folder} has no adapter named {active!r}. Give the adapter the name that it was saved with.")
    adapters: dict[str, Tensors | Path] = dict(found)
    base: Tensors = {}
    for name in found.keys() & model.peft_config.keys():
        adapters[name], others = adapter_files.read(model, name, found[name])
        base |= others
    return base, adapters


def _originals(model: Any, baseline: Baseline, omitted: set[str], saved: Tensors, folder: Path) -> Tensors:
    """The original values of tensors that the checkpoint leaves out and that have changed since it was saved."""
    moved = baseline.moved(model) if omitted else {}
    covered = {weights.storage_identity(each) for name, each in moved.items() if name in saved}
    stale = [name for name in moved if name in omitted and weights.storage_identity(moved[name]) not in covered]
    if lost := next((name for name in stale if baseline.original(name) is None), None):
        raise RuntimeError(
            f"{folder} can't be loaded into this model: {lost} has changed since, and the checkpoint leaves it out. "
            "The model has not been touched. Build it again, and load the checkpoint into that."
        )
    return {name: baseline.original(name) for name in stale}


def load_after_engine(trainer: LoopTrainer, folder: Path, baseline: Baseline) -> None:
    """Load the base model's changed tensors, which FSDP and DeepSpeed leave out when they load an adapter."""
    model = uncompiled(trainer.model)
    if not has_adapter(model):
        return
    if not compat.shards_weights(trainer):
        if adapter_files.find(model, folder):
            load(trainer, folder, baseline)
        return
    saved = state_file.read(folder, "shards", trainer.args.process_index) or {"tensors": {}}
    local_shards = baseline.shards()

    def copy() -> None:
        if (
            saved.get("processes") not in (None, trainer.args.world_size)
            or not saved["tensors"].keys() <= local_shards.keys()
        ):
            raise ValueError(
                f"{folder} has shards of frozen weights that training changed. Resume it on {saved['processes']} "
                "processes, with the model sharded as it was."
            )
        for name, value in (
            saved["tensors"] | _originals(model, baseline, set(local_shards), saved["tensors"], folder)
        ).items():
            local_shards[name].copy_(value)

    Collectives(trainer.accelerator).run_and_gather(copy)
