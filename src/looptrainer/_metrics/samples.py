"""Text generated during training, to see what the model has learnt so far."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

from looptrainer import compat
from looptrainer._metrics.aggregation import MetricRecorder
from looptrainer._utils import disk
from looptrainer._utils.models import can_generate
from looptrainer._utils.modules import evaluating
from looptrainer._utils.rng import fork_rng
from looptrainer.run import Run, Window

if TYPE_CHECKING:
    from looptrainer.trainer import LoopTrainer


# Samples quote the training data. Trainer's upload to the Hub leaves out names that begin with an underscore.
_FILE = "_samples.jsonl"


def _hide_released_file(folder: str) -> None:
    """Version 0.1 wrote `samples.jsonl`, which a run that goes on in its folder would upload."""
    old, new = Path(folder, "samples.jsonl"), Path(folder, _FILE)
    if old.is_file() and not new.exists():
        with old.open("rb") as file:
            is_ours = re.match(rb'{"step": \d+, "prompt": ".*", "output": "', file.readline())
        if is_ours:
            disk.replace(old, new)


class Samples:
    """Generates after each `every` updates, or never if that is `None`."""

    def __init__(self, trainer: LoopTrainer, run: Run, metrics: MetricRecorder, every: int | None) -> None:
        self._trainer, self._options, self._metrics, self._every = trainer, trainer.loop_options, metrics, every
        self._run = run
        self._tokenizer: Any = compat.tokenizer(trainer) if every else None
        self._due: tuple[int, Any] | None = None
        if every is None:
            return
        if self._tokenizer is None:
            raise ValueError("sample_steps needs a tokenizer. Pass it to the trainer as processing_class or tokenizer.")
        if not can_generate(trainer.model):
            raise ValueError(f"sample_steps needs a model that generates text, not a {type(trainer.model).__name__}.")
        if trainer.is_world_process_zero():
            _hide_released_file(trainer._get_output_dir(run.trial))

    def keep_batch(self, window: Window) -> None:
        """At the start of each step. Batches that won't do are refused then, rather than when a sample is due."""
        if self._every is None:
            return
        if not self._options.sample_prompts and "input_ids" not in window.batches[0]:
            raise ValueError("Batches have no input_ids to take a sample from. Set LoopOptions.sample_prompts.")
        step = self._trainer.state.global_step + 1
        self._due = (step, window.batches[0]) if step % self._every == 0 else None

    def write_if_due(self) -> None:
        due, self._due = self._due, None
        if due is not None and due[0] == self._trainer.state.global_step:
            with self._metrics.redirected():
                self._write(due[1], self._trainer._get_output_dir(self._run.trial))

    def _write(self, batch: Any, folder: str) -> None:
        """Greedy, and with the generators put back, so that training goes on exactly as without it."""
        trainer, decode = self._trainer, self._tokenizer.decode
        prompts: list[tuple[list[int], list[int] | None]]
        prompts = [(self._tokenizer(text)["input_ids"], None) for text in self._options.sample_prompts]
        with evaluating(trainer.model), fork_rng(trainer.args.device):
            samples = [(ids, self._generate(ids), target) for ids, target in prompts or [self._first_row(batch)]]
        if not trainer.is_world_process_zero():
            return
        Path(folder).mkdir(parents=True, exist_ok=True)
        with Path(folder, _FILE).open("a", encoding="utf-8") as file:
            for prompt, output, target in samples:
                texts = {"prompt": decode(prompt), "output": decode(output)}
                texts |= {} if target is None else {"target": decode(target)}
                file.write(json.dumps({"step": trainer.state.global_step, **texts}) + "\n")
                # By repr, so that control characters in the text can't drive the terminal.
                lines = "".join(f"\n  {name + ':':8}{text!r}" for name, text in texts.items())
                tqdm.write(f"Sample at step {trainer.state.global_step}{lines}")

    def _first_row(self, batch: Any) -> tuple[list[int], list[int] | None]:
        ids = batch["input_ids"][0]
        real = batch["attention_mask"][0].bool() if "attention_mask" in batch else torch.ones_like(ids).bool()
        labels = batch["labels"][0] if "labels" in batch else None
        if self._trainer.model.config.is_encoder_decoder:
            return ids[real].tolist(), None if labels is None else labels[labels != -100].tolist()
        labelled = [] if labels is None else labels[real].ne(-100).tolist()
        start = labelled.index(True) if True in labelled else 0
        ids = ids[real].tolist()
        start = start if start > 1 else max(len(ids) // 2, 1)  # Plain text has no prompt.
        return ids[:start], ids[start:]

    def _generate(self, prompt: list[int]) -> list[int]:
        model, tokenizer = self._trainer.model, self._tokenizer
        ids = torch.tensor([prompt], device=self._trainer.args.device)
        output: list[int] = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=self._options.sample_tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        )[0].tolist()
        return output[1:] if model.config.is_encoder_decoder else output[len(prompt) :]
