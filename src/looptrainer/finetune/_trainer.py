"""Build a job's trainer and its arguments from a `FinetuneConfig`."""

from __future__ import annotations

import copy
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import trl
from transformers import PrinterCallback

from looptrainer import compat
from looptrainer._utils.distributed import Collectives
from looptrainer._utils.errors import UsageError
from looptrainer._utils.models import tokenizer_of
from looptrainer.finetune._best import EarlyStopping, SaveAtBest, set_scores_aside
from looptrainer.finetune._callback import ProgressCallback
from looptrainer.finetune._config import FinetuneConfig, learning_rate
from looptrainer.finetune._data.collators import real_tokens
from looptrainer.options import LoopOptions
from looptrainer.run import Run
from looptrainer.trainer import LoopTrainer

if TYPE_CHECKING:
    _Trainer = LoopTrainer
else:  # It comes before TRL's class among the bases, and LoopTrainer after.
    _Trainer = object

_TRL_NAMES = {"sft": "SFT", "dpo": "DPO", "kto": "KTO"}


def precision(config: FinetuneConfig) -> str:
    if config.precision == "fp16" and not torch.cuda.is_available():
        raise UsageError("fp16 needs a CUDA device. Set precision to auto, bf16 or fp32.")
    if config.precision != "auto":
        return config.precision
    if not torch.cuda.is_available():
        return "fp32"
    # Older cards only emulate bf16.
    return "bf16" if torch.version.hip or torch.cuda.get_device_capability()[0] >= 8 else "fp16"


def arguments(config: FinetuneConfig, folder: Path, good_per_bad: float = 1) -> Any:
    """Build TRL's arguments, which joins the process group. They hold no token, as each checkpoint has a copy."""
    chosen, objective = precision(config), config.objective.replace("auto", "sft")
    own: dict[str, Any] = (
        {"dataset_kwargs": {"skip_prepare_dataset": True}} if objective == "sft" else {"beta": config.beta}
    )
    if objective == "kto":  # Good and bad answers weigh the same in all, however many there are of each.
        own |= {"undesirable_weight": max(good_per_bad, 1), "desirable_weight": max(1 / good_per_bad, 1)}
    return compat.job_arguments(
        getattr(trl, f"{_TRL_NAMES[objective]}Config"),
        output_dir=str(folder),
        bf16=chosen == "bf16",
        fp16=chosen == "fp16",
        activation_checkpointing=config.activation_checkpointing,
        per_device_train_batch_size=config.batch_size,
        per_device_eval_batch_size=config.batch_size,
        gradient_accumulation_steps=config.gradient_accumulation_steps,
        learning_rate=learning_rate(config.learning_rate, config.method, objective),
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
        **own,
        **(compat.sharding_arguments() if config.fsdp else {}),
    )


@cache
def trainer_class(objective: str) -> Any:
    """TRL's trainer for this objective, on `LoopTrainer`'s loop."""
    return type(
        "JobTrainer",
        (JobMethods, getattr(trl, f"{_TRL_NAMES[objective]}Trainer"), LoopTrainer),
        {"__module__": __name__},
    )


class JobMethods(_Trainer):
    """What a job adds to any of TRL's trainers. It reports to the job's `ProgressCallback`."""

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
        processor = parts["processing_class"]
        compat.expose_head_bias(parts["model"])
        if config.objective != "sft":
            parts["processing_class"] = tokenizer_of(processor)
            # TRL would load the reference again by its name, without new tokens or a login.
            if config.method == "full":
                parts["ref_model"] = copy.deepcopy(parts["model"]).requires_grad_(False).eval()
        super().__init__(callbacks=[SaveAtBest(), *stopping, *callbacks, progress_callback], **parts)
        self.processing_class = processor  # It is what each checkpoint gets.
        for parameter, values in adapter:
            if parameter.dtype != values.dtype:
                parameter.data = values.to(parameter.device)
        _check_sharding(self, config)
        self.remove_callback(PrinterCallback)
        self.register_state("job", progress_callback)
        self._progress_callback = progress_callback

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The job has tokenized it. Only `SFTTrainer` has an argument to say so."""
        return dataset

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write one at each save. The job writes its own with the model."""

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


def _check_sharding(trainer: LoopTrainer, config: FinetuneConfig) -> None:
    """FSDP may also have been asked for by `accelerate launch`."""
    if compat.splits_layers(trainer):
        raise UsageError("A job runs on one device, under DDP or under FSDP. Launch it without DeepSpeed.")
    if config.fsdp and not trainer.is_fsdp_enabled:
        raise UsageError("fsdp needs GPUs, and this job has found none. Drop it.")
    if trainer.is_fsdp_enabled:
        if config.load_in_4bit:
            raise UsageError("A 4-bit model can't be sharded. Launch it without FSDP, or drop load_in_4bit.")
        if config.optimizer == "sgd":
            raise UsageError("torch can't resume plain SGD under FSDP. Choose another optimizer, such as adamw_torch.")
        # The model is written from a checkpoint, so that must hold it whole.
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
