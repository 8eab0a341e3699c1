"""`Launcher`: a config, a method for each thing that it builds, and the run."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, TypeVar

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
from looptrainer.launch import _checks, _command, _redaction, _schedule, _wiring
from looptrainer.launch._setting import Folder, Setting, Stored
from looptrainer.launch._targets import Signature, locate
from looptrainer.launch._tree import as_yaml, escaped, leaves, mapped, reference
from looptrainer.trainer import LoopTrainer

L = TypeVar("L", bound="Launcher")


def _called(function: Callable[[], Any]) -> Any:
    return function()


class Launcher:
    """Builds a trainer from a YAML config and trains it. A config names code to run, so treat it as a script.

        Launcher("config.yaml", ["args.learning_rate=1e-4"]).run()

    Construction composes and checks the config, and builds nothing. Each `build_` method may be overridden.

    Attributes:
        resolvers: A subclass's own interpolations, by name.
        extra_keys: Keys at the top of the config that a subclass reads.
    """

    resolvers: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    extra_keys: ClassVar[Sequence[str]] = ()

    def __init__(self, config: Folder, overrides: Sequence[str] = ()) -> None:
        own = [name[6:] for name in dir(self) if name.startswith("build_") and self._overrides(name)]
        name = f"{type(self).__module__}.{type(self).__qualname__}" if type(self) is not Launcher else "Launcher"
        self._setting = Setting(config, overrides, name, self.resolvers, (*self.extra_keys,), own)
        self._built: dict[str, Any] = {}
        self._building: list[str] = []
        self._plan: dict[str, int] = {}

    @classmethod
    def resume(cls: type[L], folder: Folder, overrides: Sequence[str] = (), *, allow_changes: bool = False) -> L:
        """The launcher of the run in `folder`. Overrides that would change the result are refused, unless allowed."""
        return cls(Stored(Path(folder).expanduser().absolute(), allow_changes), overrides)

    @classmethod
    def main(cls, arguments: Sequence[str] | None = None) -> int:
        """`looptrainer run` with this class, for a subclass's own script. Returns the exit status."""
        _command.add_options(parser := argparse.ArgumentParser(allow_abbrev=False))
        return _command.execute(f"python {sys.argv[0]}", lambda: cls, parser.parse_intermixed_args(arguments))

    @property
    def config(self) -> Mapping[str, Any]:
        """Resolved, as plain dicts and lists."""
        return self._setting.config

    @property
    def output_dir(self) -> Path:
        """The run's folder."""
        return self._setting.folder

    def dump_config(self) -> str:
        """The resolved config as YAML, without secrets and with values from the environment left as references."""
        return as_yaml(self._setting.storable.config)

    def run(self, *, auto_resume: bool = False) -> LoopTrainer:
        """Train or resume; then save the model, evaluate it if there is data for that, and return the trainer.

        A run that has finished is not trained again: the trainer then has its saved model.

        Args:
            auto_resume: If `args.output_dir` has a run with this config, resume that, as a requeued job needs.
        """
        setting = self._setting
        with setting.entered(), ExitStack() as stack:
            ranks = Collectives((args := self.built("args")).distributed_state)
            setting.agree_on_folder(ranks, args)
            first = args.process_index == 0

            def claim() -> list[int] | None:
                stack.enter_context(locked(setting.folder))
                if auto_resume:
                    setting.resume_if_begun()
                if (steps := setting.finished_steps()) is None:
                    setting.store(ranks.count)
                return steps

            finished = ranks.run_and_gather(lambda: claim() if first else None)[0]
            parts = {name: self.built(name) for name in _checks.PARTS if name != "model"}
            _checks.check_built(setting.config, parts)
            for name, size in _checks.batch_sizes(parts).items():
                setattr(args, name, size)
            trainer = self.build_trainer()
            self._wire(trainer)
            _redaction.redact_arguments(trainer.args, setting.storable.private)
            _redaction.redact_model_files(trainer, setting.storable.private)
            if finished is None:
                trainer.train(resume_from_checkpoint="auto")
                trainer.save_model()
                steps = trainer.state.global_step, trainer.state.max_steps
                ranks.run_and_gather(lambda: setting.mark_finished(*steps) if first else None)
            else:
                self._load_finished(trainer, finished)
            scored = finished is not None and ranks.gather((setting.folder / "eval_results.json").exists())[0]
            if trainer.eval_dataset is not None and not scored:
                trainer.save_metrics("eval", compat.evaluate(trainer), combined=False)
        return trainer

    # For the stages to call

    def built(self, name: str) -> Any:
        """What `build_NAME` gives, which is called once. It is what `${built:NAME}` stands for."""
        if name in self._building:
            raise UsageError(f"{' needs '.join([*self._building, name])}. Remove one of these ${{built:...}}.")
        if name not in self._built:
            self._building.append(name)
            try:
                if "args" in self._built:  # so that no part depends on what another drew, or found in a cache
                    set_seed(self._built["args"].seed)
                build = (
                    getattr(self, f"build_{name}") if f"build_{name}" in dir(self) else partial(self.instantiate, name)
                )
                self._built[name] = build()
            finally:
                self._building.pop()
        return self._built[name]

    def instantiate(self, key: str, **arguments: Any) -> Any:
        """What the config has at `key`, or `None`. `arguments` are passed to its `_target_`, and win over its own."""
        return self._instantiate(self.config.get(key), arguments or None)

    # The stages

    def build_args(self) -> TrainingArguments:
        """`args`, by default of the class that the trainer asks for."""
        node = {**compat.device_arguments(), **self.config["args"], "output_dir": str(self.output_dir)}
        try:
            args: TrainingArguments = self._instantiate(node, target=_checks.arguments_class(self._setting.config))
        except ValueError as error:
            raise UsageError(f"args: {error}") from error
        return args

    def build_tokenizer(self) -> Any:
        """`tokenizer`, or any other processor."""
        return self.instantiate("tokenizer")

    def build_train_dataset(self) -> Any:
        """`train_dataset`."""
        return self.instantiate("train_dataset")

    def build_eval_dataset(self) -> Any:
        """`eval_dataset`: one, or several by name."""
        return self.instantiate("eval_dataset")

    def build_data_collator(self) -> Any:
        """`data_collator`."""
        return self.instantiate("data_collator")

    def build_train_dataloader(self) -> Any:
        """`train_dataloader`, which is then divided among the processes."""
        return self.instantiate("train_dataloader")

    def build_eval_dataloader(self) -> Any:
        """`eval_dataloader`, likewise."""
        return self.instantiate("eval_dataloader")

    def build_loss_fn(self) -> Any:
        """`loss_fn(model, batch)`, or one of torch's loss modules."""
        return self.instantiate("loss_fn")

    def build_compute_metrics(self) -> Any:
        """`compute_metrics`."""
        return self.instantiate("compute_metrics")

    def build_callbacks(self) -> list[Any]:
        """`callbacks`: a list, or a dict whose names let an override reach them."""
        found = self.instantiate("callbacks") or []
        several = found.values() if isinstance(found, dict) else found if isinstance(found, list) else [found]
        return [callback for callback in several if callback is not None]

    def build_model(self) -> torch.nn.Module:
        """`model`, under PEFT if there is an `adapter`."""
        model, adapter = self.instantiate("model"), self.instantiate("adapter")
        return model if adapter is None else import_module("peft").get_peft_model(model, adapter)  # type: ignore[no-any-return]

    def build_optimizer(self, model: torch.nn.Module) -> Any:
        """`optimizer`, for the parameters that are trained. `None` leaves it to the trainer."""
        if (node := self.config.get("optimizer")) is None:
            return None
        takes = Signature(locate(node["_target_"], "optimizer")).parameters
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        filled = {"params": trained, "model": model, "lr": self.built("args").learning_rate}
        return self._instantiate(node, {key: filled[key] for key in filled if key in takes and key not in node})

    def build_scheduler(self, optimizer: Any, max_steps: int, warmup_steps: int) -> Any:
        """`scheduler`, for the updates that the loop has planned. `None` leaves it to the trainer."""
        if (node := self.config.get("scheduler")) is None:
            return None
        self._built["optimizer"] = optimizer
        self._plan = dict(zip(_schedule.PLAN, (max_steps, warmup_steps, max_steps - warmup_steps), strict=True))
        placed = any(value in ("${plan:warmup_steps}", "${plan:decay_steps}") for _, value in leaves(node))
        takes = Signature(locate(node["_target_"], "scheduler")).parameters
        make = self._instantiate({**node, "_partial_": True})
        return _schedule.scheduler(make, takes, node, placed, optimizer, (max_steps, warmup_steps))

    def build_trainer(self) -> LoopTrainer:
        """`trainer`, on our loop, with all the other parts."""
        kind = _checks.trainer_class(self._setting.config)
        parts = {name: self.built(name) for name in ("model", "args", "data_collator", "compute_metrics", "callbacks")}
        for split in ("train", "eval"):
            loader = self.built(f"{split}_dataloader")
            parts[f"{split}_dataset"] = self.built(f"{split}_dataset") if loader is None else loader.dataset
        takes = Signature(kind).parameters
        parts["processing_class" if "processing_class" in takes else "tokenizer"] = self.built("tokenizer")
        if "loop_options" in self.config:
            parts["loop_options"] = replace(with_loop(kind).loop_options, **self.config["loop_options"])
        parts["callbacks"] = parts["callbacks"] or None
        given = {name: part for name, part in parts.items() if part is not None}
        trainer: LoopTrainer = self._instantiate(self.config.get("trainer", {}), given, with_loop(kind))
        return trainer

    # Between the stages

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

    def _wire(self, trainer: LoopTrainer) -> None:
        _wiring.use_dataloaders(trainer, self.built("train_dataloader"), self.built("eval_dataloader"))
        if (loss_fn := self.built("loss_fn")) is not None:
            _wiring.use_loss(trainer, loss_fn)
        _wiring.use_optimizer(trainer, self.build_optimizer)
        _wiring.use_schedule(trainer, self.build_scheduler, _schedule.Warmup(**self.config.get("warmup", {})))

    def _referred(self, kind: str, path: str) -> Any:
        name, *steps = path.split(".")
        found = self._plan[name] if kind == "plan" else self.built(name)
        for step in steps:
            found = found[step] if isinstance(found, Mapping) else getattr(found, step)
        return found

    def _instantiate(self, node: Any, arguments: Mapping[str, Any] | None = None, target: Any = None) -> Any:
        """Objects never pass through OmegaConf, which would copy a list and take a dataclass apart."""

        def prepared(key: str, value: Any) -> Any:
            if found := reference(value):
                referred = self._referred(found[1], found[2])
                return {"_target_": f"{__name__}._called", "function": lambda: referred}
            return escaped(value)

        if not isinstance(node, (dict, list)):
            return self._referred(found[1], found[2]) if (found := reference(node)) else node
        ready = mapped(node, prepared)
        if isinstance(ready, list) or (target is None and "_target_" not in ready):
            return hydra.utils.instantiate(ready, _convert_="all")
        # Called here, so that its error is its own and not Hydra's.
        stand_in = {} if target is None else {"_target_": "builtins.dict"}  # Hydra takes a target only by its name
        make = hydra.utils.instantiate({"_convert_": "all", **ready, "_partial_": True, **stand_in})
        if target is not None:
            make = partial(target, *make.args, **make.keywords)
        return make if ready.get("_partial_") and arguments is None else make(**arguments or {})
