"""A job's stages in order: prepare the data, load the model, train, and write the result."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

from looptrainer import compat
from looptrainer._checkpoint.lock import locked
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune import _best, _export, _model, _origin, _settings, _trainer
from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._callback import ProgressCallback
from looptrainer.finetune._checks import check_installation, check_objective
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data.prepared import PreparedData
from looptrainer.finetune._folder import OutputFolder
from looptrainer.finetune._layout import ADAPTER, MERGED
from looptrainer.finetune._progress import ProgressChannel, StopRequested
from looptrainer.finetune._trackers import trackers
from looptrainer.finetune._trained.model import TrainedModel

if TYPE_CHECKING:
    from looptrainer._diagnosis.report import CheckReport

T = TypeVar("T")


def run(config: FinetuneConfig, path: Path, channel: ProgressChannel) -> dict[str, Any]:
    """Run the job, and return its last state and message. Raises `StopRequested` if a stop left nothing to write."""
    config = _origin.with_model_settings(config, path)
    check_installation(config)
    with compat.mixed_precision(_trainer.precision(config)), ExitStack() as stack:
        return _Pipeline(config, path, channel, stack).outcome()


def check(config: FinetuneConfig, channel: ProgressChannel) -> CheckReport:
    """Build the job's trainer in a temporary folder, and run its `check()`."""
    config = _origin.with_model_settings(config)
    check_installation(config)
    with compat.mixed_precision(_trainer.precision(config)), ExitStack() as stack:
        path = Path(stack.enter_context(TemporaryDirectory(prefix="looptrainer-", ignore_cleanup_errors=True)))
        trainer = _Pipeline(replace(config, report_to=(), wandb_project=None), path, channel, stack).trainer
        channel.publish(message="Trying a few steps")
        report: CheckReport = trainer.check()
        return report


class _Pipeline:
    """Construction loads the data and the model, and `outcome` trains. Only the first process writes files."""

    def __init__(self, config: FinetuneConfig, path: Path, channel: ProgressChannel, stack: ExitStack) -> None:
        self._channel = channel
        args = _trainer.arguments(replace(config, objective="sft"), path)
        self._ranks, self._first = Collectives(args.distributed_state), args.process_index == 0
        self._stage(lambda: stack.enter_context(locked(path)) if self._first else None)
        self._folder = folder = self._stage(lambda: OutputFolder(path, config))
        config = folder.config
        self._log_once = log_once = OnceLogger(self._first)
        self._base = base = self._stage(lambda: PretrainedSource(config, channel))
        folder.check_settings(base)
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="looptrainer-", ignore_cleanup_errors=True)))
        data = self._stage(lambda: PreparedData(config, base, folder.circumstances(), scratch, channel, log_once))
        check_objective(data.objective)
        folder.follow_data(base, data)
        self._config = config = folder.config
        if config.objective != "sft":
            args = _trainer.arguments(config, path, data.summary.good_per_bad)
        folder.check_examples(data)
        if config.early_stopping and data.eval is None:
            raise UsageError("early_stopping goes by evaluations, and this job has none. Give eval_data.")
        train, held_out = data.datasets()
        folder.check_length(_settings.plan(config, len(train), args.world_size).max_steps, log_once)
        channel.publish(message=f"Loading {config.model}")
        model = self._stage(lambda: _model.trainable(base, config, args, channel, folder.resumes))
        closing = data.template.closing_token if data.has_chats else None
        _export.align_tokens(model, tokenizer_of(base.processor), closing)
        self._stage(lambda: folder.claim(data.eval, log_once) if self._first else None)
        callbacks = self._stage(lambda: stack.enter_context(trackers(config, folder)) if self._first else [])
        args.ddp_find_unused_parameters = True if base.is_vision_model else None  # A batch may have no picture.
        self._progress_callback = ProgressCallback(config, channel, path, data)
        self.trainer = _trainer.trainer_class(config.objective)(
            config,
            self._progress_callback,
            folder.resumes,
            callbacks,
            model=model,
            args=args,
            processing_class=base.processor,
            train_dataset=train,
            eval_dataset=held_out,
            data_collator=data.collate,
        )

    def _stage(self, action: Callable[[], T]) -> T:
        """Run `action` on every process. A stop or an error on one ends all, so that none is left waiting."""
        results = []

        def attempt() -> None:
            with suppress(StopRequested):
                self._channel.check()
                results.append(action())

        self._ranks.run_and_gather(attempt)
        if self._shared_request():
            raise StopRequested
        return results[0]

    def _shared_request(self) -> str | None:
        requests = self._ranks.gather(self._channel.request)
        for request in filter(None, requests):
            self._channel.request_stop(request)
        return "cancelled" if "cancelled" in requests else next(filter(None, requests), None)

    def outcome(self) -> dict[str, Any]:
        """Train, write the model, and return the last state and message."""
        trainer = self.trainer
        try:
            with suppress(StopRequested):
                trainer.train(resume_from_checkpoint=self._folder.resumes or None)
        finally:
            self._progress_callback.chart(trainer.state)
        step, total, request = trainer.state.global_step, trainer.state.max_steps, self._shared_request()
        if request == "cancelled":
            return {"state": "cancelled", "message": f"Cancelled at step {step} of {total}; no model was written"}
        if not step:
            raise StopRequested
        chosen = _best.load_best(trainer, self._config.keep_best)
        self._warn_if_no_better(chosen)
        ended = f"Trained for {step} steps"
        if step < total:
            ended = f"Stopped {'at' if request else 'early at'} step {step} of {total}"
        outcome: dict[str, Any] = {"message": f"{ended}. {self._write_models(chosen)}"}
        if chosen.is_best:
            outcome |= {"best_step": chosen.step, "best_eval_loss": chosen.loss}
        if self._channel.progress.eval_loss is None:
            outcome["eval_loss"] = chosen.loss
        return outcome | ({"state": "stopped"} if request and step < total else {"state": "completed", "eta": 0.0})

    def _warn_if_no_better(self, chosen: _best.Choice) -> None:
        at_start = (entry for entry in self.trainer.state.log_history if entry["step"] == 0)
        untrained = next((entry["eval_loss"] for entry in at_start if "eval_loss" in entry), None)
        if untrained is not None and chosen.loss is not None and not chosen.loss < untrained:
            self._log_once.warn(
                f"Training has not lowered the evaluation loss: it was {untrained:.4f} before, and is "
                f"{chosen.loss:.4f} at step {chosen.step}. Try a lower learning_rate, or check the rows with --dry-run."
            )

    def _save(self, kind: str, save: Callable[[Any, PretrainedSource, Path], None], step: int, place: Path) -> None:
        """On the first process. Under FSDP it has only shards, so the model is loaded from its checkpoint."""
        trainer = self.trainer
        if trainer.is_fsdp_enabled:
            saved = TrainedModel(
                self._folder.path / f"checkpoint-{step}", None, self._config.trust_remote_code, self._config.hub_token
            )
            model = saved.load(for_export=True)
        else:
            model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        save(model, self._base, place)
        (place / "README.md").write_text(self._folder.card(kind, step, trainer.state.log_history), encoding="utf-8")

    def _write_models(self, chosen: _best.Choice) -> str:
        """Returns where they are, in words. A merged model that is there already is kept in step with the adapter."""
        folder, trainer, is_lora = self._folder, self.trainer, self._config.method == "lora"
        writers = {ADAPTER: ("adapter", _export.save_adapter)} if is_lora else {}
        if not is_lora or self._config.merge or folder.has_merged_model:
            writers[MERGED] = "merged model" if is_lora else "model", _export.save_whole
        places = []
        for kind, (name, save) in writers.items():
            self._channel.publish(message=f"Writing the {name}")
            places.append((name, folder.place_of(kind)))
            write = partial(folder.write_model, kind, chosen.step, partial(self._save, kind, save, chosen.step))
            self._ranks.run_and_gather(write if self._first else lambda: None)
        where = " and the ".join(f"{name} is in {place}" for name, place in places)
        if not chosen.is_best:
            return f"The {where}"
        score = "" if chosen.loss is None else f" ({chosen.loss:.4f})"
        if trainer._loop_state.best_tracker.is_outdated:
            now = "" if chosen.loss is None else f", and has a loss of {chosen.loss:.4f} on the new"
            return f"Step {chosen.step} was the best on the earlier evaluation data{now}. Its {where}"
        return f"Step {chosen.step} had the lowest evaluation loss{score}. Its {where}"
