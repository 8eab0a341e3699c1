"""`Launcher`: build a trainer from a config, with a method for each part, and run it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import hydra.utils
import torch
from transformers import TrainingArguments, set_seed

from looptrainer import compat
from looptrainer._checkpoint import files
from looptrainer._checkpoint.lock import locked
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import logger
from looptrainer._with_loop import with_loop
from looptrainer.launch import _attach, _checks, _command, _data_digest, _redaction, _schedule
from looptrainer.launch._run_config import Folder, RunConfig, StoredConfig
from looptrainer.launch._targets import Signature, locate, mistakes_refused
from looptrainer.launch._tree import as_yaml, escaped, leaves, mapped, reference
from looptrainer.trainer import LoopTrainer

if TYPE_CHECKING:
    from looptrainer._diagnosis.report import CheckReport

L = TypeVar("L", bound="Launcher")


def _called(function: Callable[[], Any]) -> Any:
    return function()


def _tokenizer_keyword(trainer_class: type) -> str:
    """The name under which a trainer takes its tokenizer. One that it declares itself wins over a base's."""
    signature = Signature(trainer_class)
    for names in (signature.parameters.keys() - signature.inherited, signature.inherited):
        if "processing_class" in names:
            return "processing_class"
        if "tokenizer" in names:
            return "tokenizer"
    return "tokenizer"


class Launcher:
    """Builds a trainer from a YAML config and trains it. A config names code to run, so treat it as a script.

        Launcher("config.yaml", ["args.learning_rate=1e-4"]).run()

    Construction composes and checks the config, and builds nothing. Each `build_` method may be overridden.

    Args:
        config: The YAML file. Its folder holds its config groups.
        overrides: Hydra's overrides: `key=value` changes a key, `+key=value` adds one and `~key` removes one.

    Attributes:
        resolvers: A subclass's own interpolations, by name.
        extra_keys: Keys at the top of the config that a subclass reads.
    """

    resolvers: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    extra_keys: ClassVar[Sequence[str]] = ()

    def __init__(self, config: Folder, overrides: Sequence[str] = ()) -> None:
        overridden = [name[6:] for name in dir(self) if name.startswith("build_") and self._overrides(name)]
        name = f"{type(self).__module__}.{type(self).__qualname__}" if type(self) is not Launcher else "Launcher"
        self._run_config = RunConfig(config, overrides, name, self.resolvers, (*self.extra_keys,), overridden)
        self._built: dict[str, Any] = {}
        self._building: list[str] = []
        self._plan: dict[str, int] = {}

    @classmethod
    def resume(cls: type[L], folder: Folder, overrides: Sequence[str] = (), *, allow_changes: bool = False) -> L:
        """Make the launcher of an earlier run from its folder.

        Args:
            folder: The run's `args.output_dir`.
            overrides: Overrides of the stored config.
            allow_changes: Accept overrides that would change the result, which are otherwise refused.

        Returns:
            A launcher whose `run()` resumes the run.
        """
        return cls(StoredConfig(Path(folder).expanduser().absolute(), allow_changes), overrides)

    @classmethod
    def main(cls, arguments: Sequence[str] | None = None) -> int:
        """Run the command line of `looptrainer run` with this class, for a subclass's own script.

        Args:
            arguments: The command's arguments. By default they are read from `sys.argv`.

        Returns:
            The exit status.
        """
        _command.add_options(parser := argparse.ArgumentParser(allow_abbrev=False))
        return _command.execute(f"python {sys.argv[0]}", lambda: cls, parser.parse_intermixed_args(arguments))

    @property
    def config(self) -> Mapping[str, Any]:
        """The resolved config, as plain dicts and lists."""
        return self._run_config.config

    @property
    def output_dir(self) -> Path:
        """The run's folder."""
        return self._run_config.folder

    def dump_config(self) -> str:
        """Show the config as it would be stored.

        Returns:
            The resolved config as YAML, without secrets and with values from the environment left as references.
        """
        return as_yaml(self._run_config.storable.config)

    def run(self, *, auto_resume: bool = False) -> LoopTrainer:
        """Train or resume; then save the model, evaluate it if there is data for that, and return the trainer.

        A run that has finished is not trained again: the trainer then has its saved model.

        Args:
            auto_resume: If `args.output_dir` has a run with this config, resume that, as a requeued job needs.

        Returns:
            The trainer.
        """
        run_config = self._run_config
        with run_config.entered(), ExitStack() as stack:
            ranks = Collectives((args := self.built("args")).distributed_state)
            run_config.agree_on_folder(ranks, args)
            first = args.process_index == 0

            def claim() -> list[int] | None:
                stack.enter_context(locked(run_config.folder))
                if auto_resume:
                    run_config.resume_if_begun()
                if (steps := run_config.finished_steps()) is None:
                    run_config.store(ranks.count)
                return steps

            finished = ranks.run_and_gather(lambda: claim() if first else None)[0]
            self._build_parts()
            ranks.run_and_gather(
                lambda: run_config.check_data(self._data_digest(), finished is not None) if first else None
            )
            trainer = self._whole_trainer()
            if finished is None:
                loss = getattr(trainer.train(resume_from_checkpoint="auto"), "training_loss", None)
                trainer.save_model()
                steps = trainer.state.global_step, trainer.state.max_steps
                ranks.run_and_gather(lambda: run_config.mark_finished(*steps, loss) if first else None)
            else:
                self._load_finished(trainer, finished)
            scored = finished is not None and ranks.gather((run_config.folder / "eval_results.json").exists())[0]
            if trainer.eval_dataset is not None and not scored:
                trainer.save_metrics("eval", compat.evaluate(trainer), combined=False)
        return trainer

    def check(self) -> CheckReport:
        """Build the trainer and run its `check()`. Nothing is written to the run's folder.

        Returns:
            The trainer's report.
        """
        with self._run_config.entered(), TemporaryDirectory(prefix="looptrainer-") as scratch:
            args = self.built("args")
            args.output_dir, args.push_to_hub = scratch, False  # Building a trainer makes its folder and repository.
            args.report_to = []
            self._build_parts()
            return self._whole_trainer().check()

    # For the stages to call

    def built(self, name: str) -> Any:
        """Get a part, building it on first use. This is what `${built:NAME}` stands for.

        Args:
            name: The part's name, such as `tokenizer` for `build_tokenizer`.

        Returns:
            The part, which is the same object on every call.
        """
        if name in self._building:
            raise UsageError(f"{' needs '.join([*self._building, name])}. Remove one of these ${{built:...}}.")
        if name not in self._built:
            self._building.append(name)
            try:
                if "args" in self._built:  # No part may depend on what another drew, or found in a cache.
                    set_seed(self._built["args"].seed)
                build = (
                    getattr(self, f"build_{name}") if f"build_{name}" in dir(self) else partial(self.instantiate, name)
                )
                self._built[name] = build()
            finally:
                self._building.pop()
        return self._built[name]

    def instantiate(self, key: str, **arguments: Any) -> Any:
        """Build a new object from a top-level key of the config.

        Args:
            key: The key.
            **arguments: Keywords for its `_target_`. They win over those in the config.

        Returns:
            The object, or `None` if the config doesn't have the key.
        """
        return self._instantiate(self.config.get(key), arguments or None, key=key)

    # The stages

    def build_args(self) -> TrainingArguments:
        """Build `args`.

        Returns:
            The training arguments, by default of the class that the trainer asks for.
        """
        node = {**compat.device_arguments(), **self.config["args"], "output_dir": str(self.output_dir)}
        try:
            args: TrainingArguments = self._instantiate(node, target=_checks.arguments_class(self._run_config.config))
        except ValueError as error:
            raise UsageError(f"args: {error}") from error
        return args

    def build_tokenizer(self) -> Any:
        """Build `tokenizer`.

        Returns:
            A tokenizer or any other processor, or `None`.
        """
        return self.instantiate("tokenizer")

    def build_train_dataset(self) -> Any:
        """Build `train_dataset`.

        Returns:
            The dataset, or `None` if there is only a `train_dataloader`.
        """
        return self.instantiate("train_dataset")

    def build_eval_dataset(self) -> Any:
        """Build `eval_dataset`.

        Returns:
            One dataset, a dict of several by name, or `None`.
        """
        return self.instantiate("eval_dataset")

    def build_data_collator(self) -> Any:
        """Build `data_collator`.

        Returns:
            The collator, or `None` for the trainer's default.
        """
        return self.instantiate("data_collator")

    def build_train_dataloader(self) -> Any:
        """Build `train_dataloader`.

        Returns:
            A `DataLoader`, which is then divided among the processes, or `None` to leave it to the trainer.
        """
        return self.instantiate("train_dataloader")

    def build_eval_dataloader(self) -> Any:
        """Build `eval_dataloader`.

        Returns:
            A `DataLoader`, which is then divided among the processes, or `None` to leave it to the trainer.
        """
        return self.instantiate("eval_dataloader")

    def build_loss_fn(self) -> Any:
        """Build `loss_fn`.

        Returns:
            A function of `(model, batch)`, one of torch's loss modules, or `None` for the trainer's loss.
        """
        return self.instantiate("loss_fn")

    def build_compute_metrics(self) -> Any:
        """Build `compute_metrics`.

        Returns:
            The function that `Trainer` takes under this name, or `None`.
        """
        return self.instantiate("compute_metrics")

    def build_callbacks(self) -> list[Any]:
        """Build `callbacks`, which the config gives as a list, or as a dict whose names an override can reach.

        Returns:
            A list of the callbacks.
        """
        found = self.instantiate("callbacks") or []
        if isinstance(found, dict):
            found = list(found.values())
        elif not isinstance(found, list):
            found = [found]
        return [callback for callback in found if callback is not None]

    def build_model(self) -> torch.nn.Module:
        """Build `model`.

        Returns:
            The model, wrapped by PEFT if the config has an `adapter`.
        """
        model, adapter = self.instantiate("model"), self.instantiate("adapter")
        return model if adapter is None else import_module("peft").get_peft_model(model, adapter)  # type: ignore[no-any-return]

    def build_optimizer(self, model: torch.nn.Module) -> Any:
        """Build `optimizer` for the parameters that require a gradient.

        Args:
            model: The model to optimize. Under FSDP it is wrapped already.

        Returns:
            The optimizer, or `None` to leave it to the trainer.
        """
        if (node := self.config.get("optimizer")) is None:
            return None
        signature = Signature(locate(node["_target_"], "optimizer"))
        takes = set(signature.parameters)
        if "model" in takes and "params" in signature.inherited:  # It finds the parameters in the model itself.
            takes.remove("params")
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        filled = {"params": trained, "model": model, "lr": self.built("args").learning_rate}
        return self._instantiate(node, {key: filled[key] for key in filled if key in takes and key not in node})

    def build_scheduler(self, optimizer: Any, max_steps: int, warmup_steps: int) -> Any:
        """Build `scheduler`.

        Args:
            optimizer: The optimizer whose learning rate it sets.
            max_steps: The number of updates that the loop has planned.
            warmup_steps: How many of those are warm-up.

        Returns:
            The scheduler, or `None` to leave it to the trainer.
        """
        if (node := self.config.get("scheduler")) is None:
            return None
        self._built["optimizer"] = optimizer
        self._plan = dict(zip(_schedule.PLAN, (max_steps, warmup_steps, max_steps - warmup_steps), strict=True))
        placed = any(value in ("${plan:warmup_steps}", "${plan:decay_steps}") for _, value in leaves(node))
        takes = Signature(locate(node["_target_"], "scheduler")).parameters
        make = self._instantiate({**node, "_partial_": True})
        return _schedule.scheduler(make, takes, node, placed, optimizer, (max_steps, warmup_steps))

    def build_trainer(self) -> LoopTrainer:
        """Build `trainer` from the other parts.

        Returns:
            An instance of the config's trainer class, combined with `LoopTrainer`.
        """
        kind = _checks.trainer_class(self._run_config.config)
        parts = {name: self.built(name) for name in ("model", "args", "data_collator", "compute_metrics", "callbacks")}
        for split in ("train", "eval"):
            loader = self.built(f"{split}_dataloader")
            parts[f"{split}_dataset"] = self.built(f"{split}_dataset") if loader is None else loader.dataset
        parts[_tokenizer_keyword(kind)] = self.built("tokenizer")
        if "loop_options" in self.config:
            parts["loop_options"] = replace(with_loop(kind).loop_options, **self.config["loop_options"])
        parts["callbacks"] = parts["callbacks"] or None
        given = {name: part for name, part in parts.items() if part is not None}
        trainer: LoopTrainer = self._instantiate(self.config.get("trainer", {}), given, with_loop(kind))
        return trainer

    # Helpers

    def _build_parts(self) -> None:
        """All but the model, which takes longest."""
        parts = {name: self.built(name) for name in _checks.PARTS if name != "model"}
        _checks.check_built(self._run_config.config, parts)
        for name, size in _checks.batch_sizes(parts).items():
            setattr(parts["args"], name, size)

    def _data_digest(self) -> str:
        key = "train_dataset" if self.built("train_dataloader") is None else "train_dataloader"
        dataset = self.built(key) if key == "train_dataset" else self.built(key).dataset
        return _data_digest.digest(dataset, [self.config.get(name) for name in ("train_dataset", "train_dataloader")])

    def _whole_trainer(self) -> LoopTrainer:
        trainer, private = self.build_trainer(), self._run_config.storable.private
        self._attach_parts(trainer)
        _redaction.redact_arguments(trainer.args, private)
        _redaction.redact_model_files(trainer, private)
        return trainer

    def _overrides(self, name: str) -> bool:
        return name not in vars(Launcher) or getattr(type(self), name) is not getattr(Launcher, name)

    def _load_finished(self, trainer: LoopTrainer, steps: list[int]) -> None:
        if compat.engine_loads_weights(trainer):
            raise UsageError(
                f"The run in {self.output_dir} has finished, and its model is there. Nothing is left to do."
            )
        if not any(files.is_weights(path.name) for path in self.output_dir.iterdir()):
            raise UsageError(
                f"The run in {self.output_dir} has finished, but its model is gone. Give another output_dir."
            )
        logger.warning(f"The run in {self.output_dir} has finished, and is not trained again.")
        trainer._load_from_checkpoint(str(self.output_dir))
        trainer.state.global_step, trainer.state.max_steps = steps

    def _attach_parts(self, trainer: LoopTrainer) -> None:
        _attach.use_dataloaders(trainer, self.built("train_dataloader"), self.built("eval_dataloader"))
        if (loss_fn := self.built("loss_fn")) is not None:
            _attach.use_loss(trainer, loss_fn)
        _attach.use_optimizer(trainer, self.build_optimizer)
        _attach.use_schedule(trainer, self.build_scheduler, _schedule.Warmup(**self.config.get("warmup", {})))

    def _referred(self, kind: str, path: str) -> Any:
        name, *steps = path.split(".")
        found = self._plan[name] if kind == "plan" else self.built(name)
        for step in steps:
            found = found[step] if isinstance(found, Mapping) else getattr(found, step)
        return found

    def _instantiate(
        self, node: Any, arguments: Mapping[str, Any] | None = None, target: Any = None, key: str = ""
    ) -> Any:
        """Build a node of the config. Built objects bypass OmegaConf, which would copy lists and unpack dataclasses."""

        def prepared(_: str, value: Any) -> Any:
            if found := reference(value):
                referred = self._referred(found[1], found[2])
                return {"_target_": f"{__name__}._called", "function": lambda: referred}
            return escaped(value)

        if not isinstance(node, (dict, list)):
            return self._referred(found[1], found[2]) if (found := reference(node)) else node
        ready = mapped(node, prepared)
        if isinstance(node, list) or (target is None and "_target_" not in ready):
            with mistakes_refused(None, node, key):
                return hydra.utils.instantiate(ready, _convert_="all")
        # The target is called here, so that its errors are not wrapped in Hydra's.
        placeholder = {} if target is None else {"_target_": "builtins.dict"}  # Hydra takes a target only by its name.
        with mistakes_refused(None, node, key):
            make = hydra.utils.instantiate({"_convert_": "all", **ready, "_partial_": True, **placeholder})
        if target is not None:
            make = partial(target, *make.args, **make.keywords)
        if ready.get("_partial_") and arguments is None:
            return make
        with mistakes_refused(make.func, node, key):
            return make(**arguments or {})
