"""A job's stages in order: prepare the data, load the model, train, and write the result."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from accelerate.utils.memory import clear_device_cache

from looptrainer import compat
from looptrainer._checkpoint.lock import locked
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune import _export, _model, _trainer
from looptrainer.finetune._base import PretrainedSource
from looptrainer.finetune._callback import ProgressCallback
from looptrainer.finetune._checks import check_installation
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data.prepared import PreparedData
from looptrainer.finetune._folder import OutputFolder
from looptrainer.finetune._progress import ProgressChannel, StopRequested
from looptrainer.finetune._trackers import trackers

T = TypeVar("T")


def run(config: FinetuneConfig, path: Path, channel: ProgressChannel) -> dict[str, Any]:
    """Run the job, and return its last state and message. Raises `StopRequested` if a stop left nothing to write."""
    check_installation(config)
    with compat.mixed_precision(_trainer.precision(config)), ExitStack() as stack:
        return _Pipeline(config, path, channel, stack).outcome()


def free_memory() -> None:
    gc.collect()
    clear_device_cache()


class _Pipeline:
    """Construction loads the data and the model, and `outcome` trains. Only the first process writes files."""

    def __init__(self, config: FinetuneConfig, path: Path, channel: ProgressChannel, stack: ExitStack) -> None:
        self._config, self._channel = config, channel
        args = _trainer.arguments(config, path)
        self._ranks, self._first = Collectives(args.distributed_state), args.process_index == 0
        self._stage(lambda: stack.enter_context(locked(path)) if self._first else None)
        self._folder = folder = self._stage(lambda: OutputFolder(path, config))
        self._base = base = self._stage(lambda: PretrainedSource(config, channel))
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="looptrainer-", ignore_cleanup_errors=True)))
        data = self._stage(
            lambda: PreparedData(config, base, folder.started, scratch, channel, OnceLogger(self._first))
        )
        folder.check_examples(data.train.digest)
        train, held_out = data.datasets()
        channel.publish(message=f"Loading {config.model}")
        model = self._stage(lambda: _model.trainable(base, config, args, channel, folder.resumes))
        closing = data.template.closing_token if data.has_chats else None
        _export.align_tokens(model, tokenizer_of(base.processor), closing)
        self._stage(lambda: folder.claim(data.train.digest) if self._first else None)
        callbacks = self._stage(lambda: stack.enter_context(trackers(config, folder)) if self._first else [])
        args.ddp_find_unused_parameters = True if base.is_vision_model else None  # A batch may have no picture.
        self._progress_callback = ProgressCallback(config, channel, path)
        self._trainer = _trainer.JobTrainer(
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
        trainer, path = self._trainer, self._folder.path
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
        kind = "adapter" if self._config.method == "lora" and not self._config.merge else "model"
        self._channel.publish(message=f"Writing the {kind}")
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        save = partial(_export.save, model, self._base.processor, self._config.merge)
        self._ranks.run_and_gather(lambda: self._folder.replace_model(save) if self._first else None)
        if step < total:
            return {"state": "stopped", "message": f"Stopped at step {step} of {total}. The {kind} so far is in {path}"}
        return {"state": "completed", "message": f"Trained for {step} steps. The {kind} is in {path}", "eta": 0.0}
