"""What a job does, from the config to the model in its folder."""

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
from looptrainer.finetune._base import Base
from looptrainer.finetune._checks import check_installation
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data.prepared import Prepared
from looptrainer.finetune._folder import Folder
from looptrainer.finetune._progress import Halt, Line
from looptrainer.finetune._trackers import trackers
from looptrainer.finetune._watch import Watch

T = TypeVar("T")


def run(config: FinetuneConfig, path: Path, line: Line) -> dict[str, Any]:
    """Returns the last state and message. Raises `Halt` if a stop left nothing to write."""
    check_installation(config)
    with compat.mixed_precision(_trainer.precision(config)), ExitStack() as stack:
        return _Work(config, path, line, stack).outcome()


def free_memory() -> None:
    gc.collect()
    clear_device_cache()


class _Work:
    """Construction loads. The folder is shared by all processes, and written by the first."""

    def __init__(self, config: FinetuneConfig, path: Path, line: Line, stack: ExitStack) -> None:
        self._config, self._line = config, line
        args = _trainer.arguments(config, path)
        self._ranks, self._first = Collectives(args.distributed_state), args.process_index == 0
        self._stage(lambda: stack.enter_context(locked(path)) if self._first else None)
        self._folder = folder = self._stage(lambda: Folder(path, config))
        self._base = base = self._stage(lambda: Base(config, line))
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="looptrainer-", ignore_cleanup_errors=True)))
        data = self._stage(lambda: Prepared(config, base, folder.started, scratch, line, OnceLogger(self._first)))
        folder.check_examples(data.train.digest)
        train, held_out = data.datasets()
        line.publish(message=f"Loading {config.model}")
        model = self._stage(lambda: _model.trainable(base, config, args, line, folder.resumes))
        closing = data.template.closing_token if data.has_chats else None
        _export.align_tokens(model, tokenizer_of(base.processor), closing)
        self._stage(lambda: folder.claim(data.train.digest) if self._first else None)
        callbacks = self._stage(lambda: stack.enter_context(trackers(config, folder)) if self._first else [])
        args.ddp_find_unused_parameters = True if base.sees else None  # a batch may have no picture
        self._watch = Watch(config, line, path)
        self._trainer = _trainer.JobTrainer(
            config,
            self._watch,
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
        """All processes go on, or none: a stop or an error on one must not leave the others waiting."""
        results = []

        def attempt() -> None:
            with suppress(Halt):
                self._line.check()
                results.append(action())

        self._ranks.run_and_gather(attempt)
        if self._shared_request():
            raise Halt
        return results[0]

    def _shared_request(self) -> str | None:
        requests = self._ranks.gather(self._line.request)
        for request in filter(None, requests):
            self._line.ask(request)
        return "cancelled" if "cancelled" in requests else next(filter(None, requests), None)

    def outcome(self) -> dict[str, Any]:
        trainer, path = self._trainer, self._folder.path
        try:
            with suppress(Halt):
                trainer.train(resume_from_checkpoint=self._folder.resumes or None)
        finally:
            self._watch.chart(trainer.state)
        step, total, request = trainer.state.global_step, trainer.state.max_steps, self._shared_request()
        if request == "cancelled":
            return {"state": "cancelled", "message": f"Cancelled at step {step} of {total}; no model was written"}
        if not step:
            raise Halt
        kind = "adapter" if self._config.method == "lora" and not self._config.merge else "model"
        self._line.publish(message=f"Writing the {kind}")
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        save = partial(_export.save, model, self._base.processor, self._config.merge)
        self._ranks.run_and_gather(lambda: self._folder.replace_model(save) if self._first else None)
        if step < total:
            return {"state": "stopped", "message": f"Stopped at step {step} of {total}. The {kind} so far is in {path}"}
        return {"state": "completed", "message": f"Trained for {step} steps. The {kind} is in {path}", "eta": 0.0}
