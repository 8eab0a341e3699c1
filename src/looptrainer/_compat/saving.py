"""The points at which stock's `_save_checkpoint` is steered."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import PreTrainedModel, Trainer

from looptrainer._compat.adapters import has_adapter
from looptrainer._compat.features import FEATURES
from looptrainer._compat.models import uncompiled
from looptrainer._shadow import shadow

Job = Callable[[Path], None]
Take = Callable[[Any], Any]


def _class_overrides(trainer: Any, *names: str) -> bool:
    """LoopTrainer's own methods don't count."""
    methods = {name: getattr(type(trainer), name, None) for name in names}
    others = (method for name, method in methods.items() if method is not getattr(Trainer, name, None))
    return any(getattr(method, "__module__", None) != "looptrainer.trainer" for method in others)


def chooses_saved_tensors(trainer: Any) -> bool:
    """Whether a subclass writes the weights' file in its own way, as many do to leave frozen weights out."""
    return _class_overrides(trainer, "_save", "save_model")


@contextmanager
def save_redirected(trainer: Any, run_dir: str | None, before_state: Callable[[], None]) -> Iterator[None]:
    """Have stock write into `run_dir`, call `before_state` just before it writes its state, and rotate nothing."""
    write_state = trainer.state.save_to_json
    with ExitStack() as stack:

        def write_repaired_state(path: str) -> None:
            before_state()
            write_state(path)
            # No sooner, as the arguments are saved too. From 5.2 this is the only way to stop the rotation.
            stack.enter_context(shadow(trainer.args, "save_total_limit", None))

        stack.enter_context(shadow(trainer.state, "save_to_json", write_repaired_state))
        if run_dir is not None:
            stack.enter_context(shadow(trainer, "_get_output_dir", lambda trial: run_dir))
        yield


def weights_on_each_node(trainer: Any) -> AbstractContextManager[None]:
    """Later 5.x releases write a model on the first node only, whatever `save_on_each_node` says."""
    model, args = uncompiled(trainer.model), trainer.args
    sharded = trainer.is_fsdp_enabled or getattr(trainer, "is_distributed_loading_by_transformers", False)
    if not (args.save_on_each_node and hasattr(model, "should_save_on_this_rank")) or sharded:
        return nullcontext()
    return shadow(model, "should_save_on_this_rank", lambda is_main_process: is_main_process and args.should_save)


def rotation_withheld(trainer: Any) -> AbstractContextManager[None]:
    """For a subclass that calls the method itself. Unneeded from 5.2."""
    if FEATURES.sort_checkpoints_function:
        return nullcontext()
    return shadow(trainer, "_rotate_checkpoints", lambda *args, **kwargs: None)


def has_own_rotation(trainer: Any) -> bool:
    return not FEATURES.sort_checkpoints_function and _class_overrides(
        trainer, "_rotate_checkpoints", "_sorted_checkpoints"
    )


def rotate_own(trainer: Any, run_dir: str) -> None:
    trainer._rotate_checkpoints(use_mtime=True, output_dir=run_dir)


def listed_by_subclass(trainer: Any, run_dir: str) -> list[str] | None:
    """The checkpoints that a subclass lets be deleted, if it has a say."""
    return trainer._sorted_checkpoints(output_dir=run_dir) if has_own_rotation(trainer) else None


def best_metric_name(trainer: Any) -> str | None:
    name: str | None = trainer.args.metric_for_best_model
    return name if name is None or name.startswith("eval_") else f"eval_{name}"


def subclass_best(trainer: Any) -> str | None:
    """The checkpoint that a subclass with its own idea of the best has named."""
    if not _class_overrides(trainer, "_determine_best_metric"):
        return None
    step = getattr(trainer.state, "best_global_step", None)  # from 4.50
    best: str | None = f"checkpoint-{step}" if step else trainer.state.best_model_checkpoint
    return best


def _defers_weights(trainer: Any) -> bool:
    """Not if any code might read the live weights: a subclass's, a quantizer's or a wrapper's. Nor if they're few."""
    model = uncompiled(trainer.model)
    special = getattr(model, "is_quantized", False) or hasattr(model, "_hf_hook") or hasattr(model, "module")
    few = has_adapter(model) or trainer.loop_options.save_trainable_only
    return trainer.args.should_save and not (special or few or chooses_saved_tensors(trainer))


def _defers_optimizer(trainer: Any) -> bool:
    saves = trainer.args.should_save and not getattr(trainer.args, "save_only_model", False)  # from 4.36
    return saves and not _class_overrides(trainer, "_save_optimizer_and_scheduler")


def deferred_states(trainer: Any) -> list[Any]:
    """What `large_files_deferred` takes copies of."""
    owners = [trainer.model] * _defers_weights(trainer) + [trainer.optimizer] * _defers_optimizer(trainer)
    return [owner.state_dict() for owner in owners]


@contextmanager
def large_files_deferred(trainer: Any, folder: Path, take: Take, jobs: list[Job]) -> Iterator[None]:
    """Have stock write all but the weights and the optimizer's state, and add jobs that write copies of those."""
    with ExitStack() as stack:
        if _defers_weights(trainer):
            pretrained = isinstance(uncompiled(trainer.model), PreTrainedModel)
            stack.enter_context((_pretrained_deferred if pretrained else _module_deferred)(trainer, take, jobs))
        optimizer = take(trainer.optimizer.state_dict()) if _defers_optimizer(trainer) else None
        if optimizer is not None:
            stack.enter_context(shadow(trainer.optimizer, "state_dict", dict))
        yield
    if optimizer is not None:
        (folder / "optimizer.pt").unlink()
        jobs.append(lambda final: torch.save(optimizer, final / "optimizer.pt"))


def _pretrained_deferred(trainer: Any, take: Take, jobs: list[Job]) -> AbstractContextManager[None]:
    model = uncompiled(trainer.model)
    save, is_patched = model.save_pretrained, "save_pretrained" in vars(model)

    def save_later(directory: str, state_dict: Any = None, **options: Any) -> None:
        copied = take(model.state_dict() if state_dict is None else state_dict)
        if copied is None:
            save(directory, state_dict=state_dict, **options)
        else:
            save_copy = save if is_patched else _with_own_configuration(model).save_pretrained
            jobs.append(lambda folder: save_copy(str(folder), state_dict=copied, **options))

    return shadow(model, "save_pretrained", save_later)


def _with_own_configuration(model: Any) -> Any:
    """A shallow copy for the writer's thread, which would otherwise read settings while training changes them."""
    twin = object.__new__(type(model))
    vars(twin).update({name: value for name, value in vars(model).items() if name != "save_pretrained"})
    vars(twin).update(copy.deepcopy({name: vars(model).get(name) for name in ("config", "generation_config")}))
    return twin


def _module_deferred(trainer: Any, take: Take, jobs: list[Job]) -> AbstractContextManager[None]:
    """Stock writes a plain module's file itself. Given nothing to put in it, it shows the file's name and form."""
    save = trainer._save

    def save_later(output_dir: str, state_dict: Any = None) -> None:
        copied = take(trainer.model.state_dict() if state_dict is None else state_dict)
        save(output_dir, state_dict=state_dict if copied is None else {})
        if copied is None:
            return
        empty = Path(output_dir, "model.safetensors")
        if empty.exists():
            with safetensors.safe_open(str(empty), framework="pt") as file:
                metadata = file.metadata()
            jobs.append(lambda folder: safetensors.torch.save_file(copied, str(folder / empty.name), metadata))
        else:
            empty = empty.with_name("pytorch_model.bin")
            jobs.append(lambda folder: torch.save(copied, folder / empty.name))
        empty.unlink()

    return shadow(trainer, "_save", save_later)
