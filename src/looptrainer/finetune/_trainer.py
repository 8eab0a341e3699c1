"""Build a job's trainer and its arguments from a `FinetuneConfig`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from looptrainer import compat
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.errors import UsageError
from looptrainer.finetune._best import EarlyStopping, SaveAtBest, set_scores_aside
from looptrainer.finetune._callback import ProgressCallback
from looptrainer.finetune._config import FinetuneConfig, learning_rate
from looptrainer.finetune._data.collators import real_tokens
from looptrainer.options import LoopOptions
from looptrainer.run import Run
from looptrainer.trainer import LoopTrainer


def precision(config: FinetuneConfig) -> str:
    if config.precision == "fp16" and not torch.cuda.is_available():
        raise UsageError("fp16 needs a CUDA device. Set precision to auto, bf16 or fp32.")
    if config.precision != "auto":
        return config.precision
    if not torch.cuda.is_available():
        return "fp32"
    # Older cards only emulate bf16.
    return "bf16" if torch.version.hip or torch.cuda.get_device_capability()[0] >= 8 else "fp16"


def arguments(config: FinetuneConfig, folder: Path) -> Any:
    """Build the `SFTConfig`, which joins the process group. It holds no token, as each checkpoint has a copy."""
    chosen = precision(config)
    return compat.job_arguments(
        SFTConfig,
        output_dir=str(folder),
        bf16=chosen == "bf16",
        fp16=chosen == "fp16",
        activation_checkpointing=config.activation_checkpointing,
        per_device_train_batch_size=config.batch_size,
        per_device_eval_batch_size=config.batch_size,
        gradient_accumulation_steps=config.gradient_accumulation_steps,
        learning_rate=learning_rate(config.learning_rate, config.method),
        warmup_steps=config.warmup_steps or config.warmup_ratio or 0,
        optim=config.optimizer,
        lr_scheduler_type="constant_with_warmup" if config.scheduler == "constant" else config.scheduler,
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm,
        seed=config.seed,
        logging_steps=config.logging_steps,
        save_steps=config.save_steps,
        save_total_limit=3,
        metric_for_best_model="eval_loss",
        greater_is_better=False,
        prediction_loss_only=True,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
        remove_unused_columns=False,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
    )


class JobTrainer(SFTTrainer, LoopTrainer):
    """TRL's `SFTTrainer` on `LoopTrainer`'s loop, reporting to a job's `ProgressCallback`."""

    def __init__(
        self,
        config: FinetuneConfig,
        progress_callback: ProgressCallback,
        resumes: bool,
        callbacks: list[Any],
        **parts: Any,
    ) -> None:
        parts["args"].num_train_epochs, parts["args"].max_steps = config.epochs or 1, config.max_steps or -1
        parts["args"].do_eval = evaluates = parts["eval_dataset"] is not None
        self.loop_options = LoopOptions(
            unpad=config.unpad and not config.packing, eval_on_start=evaluates and not resumes
        )
        # TRL rounds a quantised model's adapter to bf16, which loses LoftQ's fit and which a resume would undo.
        trained = (each for each in parts["model"].parameters() if each.requires_grad and config.method == "lora")
        adapter = [(each, each.data) for each in trained]
        stopping = [EarlyStopping(config.early_stopping)] if config.early_stopping else []
        super().__init__(callbacks=[SaveAtBest(), *stopping, *callbacks, progress_callback], **parts)
        for parameter, values in adapter:
            if parameter.dtype != values.dtype:
                parameter.data = values.to(parameter.device)
        if compat.has_sharding_back_end(self):
            raise UsageError("A job runs on one device or under DDP. Launch it without FSDP and DeepSpeed.")
        self.remove_callback(PrinterCallback)
        self.register_state("job", progress_callback)
        self._progress_callback = progress_callback

    def init_state(self, run: Run) -> None:
        read = self._loop_parts.resumed.read_registered
        registered = read and read(())
        if registered and not self._progress_callback.has_same_evaluation(registered.get("job", {})):
            set_scores_aside(self)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Count the window's tokens too. `Trainer`'s count would include the padding of packed rows."""
        batches, labels = super().get_batch_samples(*args, **kwargs)
        self._progress_callback.tokens += sum(Collectives(self.accelerator).gather(sum(map(real_tokens, batches))))
        return batches, labels
