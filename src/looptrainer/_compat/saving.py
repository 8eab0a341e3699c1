"""Patches that steer Trainer's `_save_checkpoint`, which has no parameters or hooks for these purposes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from transformers import PreTrainedModel, Trainer

from looptrainer._compat.features import FEATURES
from looptrainer._compat.patching import patch_attr
from looptrainer._utils.adapters import has_adapter
from looptrainer._utils.models import uncompiled

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


Job = Callable[[Path], None]
Take = Callable[[Any], Any]


def _class_overrides(trainer: LoopTrainer, *names: str) -> bool:
    """Whether a subclass overrides any of these methods. LoopTrainer's overrides don't count."""
    methods = {name: getattr(type(trainer), name, None) for name in names}
    others = (method for name, method in methods.items() if method is not getattr(Trainer, name, None))
    return any(getattr(method, "__module__", None) != "looptrainer.trainer" for method in others)


def chooses_saved_tensors(trainer: LoopTrainer) -> bool:
    """Whether a subclass writes the weights' file in its own way, as many do to leave frozen weights out."""
    return _class_overrides(trainer, "_save", "save_model")


def save_checkpoint_replaced(trainer: LoopTrainer, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap `_save_checkpoint` outside every override.

    Subclasses write files before and after `super()._save_checkpoint`, and those belong to the transaction. LoopTrainer
    comes last among the bases, so only an attribute of the instance can run around them.
    """
    return patch_attr(trainer, "_save_checkpoint", function)


def on_save_replaced(trainer: LoopTrainer, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Intercept `on_save`. Trainer fires it right after its call to save, when a background save is incomplete."""
    return patch_attr(trainer.callback_handler, "on_save", function)


def push_replaced(trainer: LoopTrainer, function: Callable[[str], None]) -> AbstractContextManager[None]:
    """Intercept the push. Trainer starts it inside `_save_checkpoint`, from a folder that is still to be renamed."""
    return patch_attr(trainer, "_push_from_checkpoint", function)


def save_weights_replaced(trainer: LoopTrainer, function: Callable[..., None]) -> AbstractContextManager[None]:
    """Intercept `_save`. Only it lets a caller choose the tensors, and `_save_checkpoint` hands it none."""
    return patch_attr(trainer, "_save", function)


@contextmanager
def save_redirected(trainer: LoopTrainer, run_dir: str | None, before_state: Callable[[], None]) -> Iterator[None]:
    """Have Trainer write into `run_dir`, call `before_state` just before it writes its state, and rotate nothing."""
    write_state = trainer.state.save_to_json
    with ExitStack() as stack:

        def write_repaired_state(path: str) -> None:
            before_state()
            write_state(path)
            # From 5.2 rotation is a plain function, and only this argument can stop it. The patch comes no sooner,
            # because the arguments are saved too.
            stack.enter_context(patch_attr(trainer.args, "save_total_limit", None))

        # Trainer sets `best_model_checkpoint` from the staging path and writes the state, with no hook between.
        stack.enter_context(patch_attr(trainer.state, "save_to_json", write_repaired_state))
        if run_dir is not None:
            # `_save_checkpoint` takes no folder as an argument, but asks this method for it.
            stack.enter_context(patch_attr(trainer, "_get_output_dir", lambda trial: run_dir))
        yield


def weights_on_each_node(trainer: LoopTrainer) -> AbstractContextManager[None]:
    """Honour `save_on_each_node`. Later 5.x releases write a model on the first node only, whatever it says."""
    model, args = uncompiled(trainer.model), trainer.args
    sharded = trainer.is_fsdp_enabled or getattr(trainer, "is_distributed_loading_by_transformers", False)
    if not (args.save_on_each_node and hasattr(model, "should_save_on_this_rank")) or sharded:
        return nullcontext()
    # `save_pretrained` asks this method, and Trainer passes it nothing that would change the answer.
    return patch_attr(model, "should_save_on_this_rank", lambda is_main_process: is_main_process and args.should_save)


def rotation_withheld(trainer: LoopTrainer) -> AbstractContextManager[None]:
    """Keep old checkpoints until the new one is committed. Unneeded from 5.2."""
    if FEATURES.sort_checkpoints_function:
        return nullcontext()
    # A subclass may call or override this method, so clearing `save_total_limit` would not stop it.
    return patch_attr(trainer, "_rotate_checkpoints", lambda *args, **kwargs: None)


def overrides_rotation(trainer: LoopTrainer) -> bool:
    """Whether a subclass overrides how old checkpoints are deleted, which is possible before 5.2."""
    return not FEATURES.sort_checkpoints_function and _class_overrides(
        trainer, "_rotate_checkpoints", "_sorted_checkpoints"
    )


def run_overridden_rotation(trainer: LoopTrainer, run_dir: str) -> None:
    """Run the subclass's rotation."""
    trainer._rotate_checkpoints(use_mtime=True, output_dir=run_dir)  # type: ignore[attr-defined]


def listed_by_subclass(trainer: LoopTrainer, run_dir: str) -> list[str] | None:
    """The checkpoints that a subclass allows to be deleted, or `None` if it doesn't override rotation."""
    if not overrides_rotation(trainer):
        return None
    return list(trainer._sorted_checkpoints(output_dir=run_dir))  # type: ignore[attr-defined]


def subclass_best(trainer: LoopTrainer) -> str | None:
    """The checkpoint that a subclass has named as the best, if it overrides `_determine_best_metric`."""
    if not _class_overrides(trainer, "_determine_best_metric"):
        return None
    step = getattr(trainer.state, "best_global_step", None)  # It is there from 4.50.
    best: str | None = f"checkpoint-{step}" if step else trainer.state.best_model_checkpoint
    return best


def _defers_weights(trainer: LoopTrainer) -> bool:
    """Whether a background save writes the weights from a copy.

    It doesn't if a subclass, a quantizer or a wrapper might read the live weights, or if there are few to save.
    """
    model = uncompiled(trainer.model)
    special = getattr(model, "is_quantized", False) or hasattr(model, "_hf_hook") or hasattr(model, "module")
    few = has_adapter(model) or trainer.loop_options.save_trainable_only
    return trainer.args.should_save and not (special or few or chooses_saved_tensors(trainer))


def _defers_optimizer(trainer: LoopTrainer) -> bool:
    # The argument is there from 4.36.
    saves = trainer.args.should_save and not getattr(trainer.args, "save_only_model", False)
    return saves and not _class_overrides(trainer, "_save_optimizer_and_scheduler")


def deferred_states(trainer: LoopTrainer) -> list[Any]:
    """The state dicts that `large_files_deferred` will copy."""
    owners = (trainer.model, _defers_weights(trainer)), (trainer.optimizer, _defers_optimizer(trainer))
    return [owner.state_dict() for owner, deferred in owners if deferred]


@contextmanager
def large_files_deferred(trainer: LoopTrainer, folder: Path, take: Take, jobs: list[Job]) -> Iterator[None]:
    """Have Trainer write all but the weights and the optimizer's state, and add jobs that write copies of those."""
    with ExitStack() as stack:
        if _defers_weights(trainer):
            if isinstance(uncompiled(trainer.model), PreTrainedModel):
                stack.enter_context(_pretrained_deferred(trainer, take, jobs))
            else:
                stack.enter_context(_module_deferred(trainer, take, jobs))
        optimizer = take(trainer.optimizer.state_dict()) if _defers_optimizer(trainer) else None
        if optimizer is not None:
            # One method writes the optimizer's and the scheduler's files, and can't be told to skip the first. It is
            # given an empty state to write, and that file is deleted below.
            stack.enter_context(patch_attr(trainer.optimizer, "state_dict", dict))
        yield
    if optimizer is not None:
        (folder / "optimizer.pt").unlink()
        jobs.append(lambda final: torch.save(optimizer, final / "optimizer.pt"))


def _pretrained_deferred(trainer: LoopTrainer, take: Take, jobs: list[Job]) -> AbstractContextManager[None]:
    """Turn the model's `save_pretrained` into a job for the writer's thread."""
    model = uncompiled(trainer.model)
    save, is_patched = model.save_pretrained, "save_pretrained" in vars(model)

    def save_later(directory: str, state_dict: Any = None, **options: Any) -> None:
        copied = take(model.state_dict() if state_dict is None else state_dict)
        if copied is None:
            save(directory, state_dict=state_dict, **options)
        else:
            save_copy = save if is_patched else _with_copied_configuration(model).save_pretrained
            jobs.append(lambda folder: save_copy(str(folder), state_dict=copied, **options))

    # `_save` also writes the tokenizer and the arguments, and has no way to leave out only the weights.
    return patch_attr(model, "save_pretrained", save_later)


def _with_copied_configuration(model: Any) -> Any:
    """A shallow copy for the writer's thread, which would otherwise read settings while training changes them."""
    clone = object.__new__(type(model))
    vars(clone).update({name: value for name, value in vars(model).items() if name != "save_pretrained"})
    vars(clone).update(copy.deepcopy({name: vars(model).get(name) for name in ("config", "generation_config")}))
    return clone


def _module_deferred(trainer: LoopTrainer, take: Take, jobs: list[Job]) -> AbstractContextManager[None]:
    """Turn the writing of a plain module's weights into a job for the writer's thread."""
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

    # Trainer writes this file inside `_save`, in a format that differs by release. Saving an empty state shows which
    # file name and metadata the job must use.
    return patch_attr(trainer, "_save", save_later)
