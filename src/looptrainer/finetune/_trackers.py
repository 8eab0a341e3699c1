"""Report a job's metrics to TensorBoard and W&B."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from importlib import import_module
from typing import Any

from transformers import TrainerCallback
from transformers.integrations.integration_utils import TensorBoardCallback, rewrite_logs

from looptrainer._utils.errors import UsageError
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._folder import OutputFolder


class _Wandb(TrainerCallback):
    """Logs to the job's own W&B run. `Trainer`'s callback takes no token, and would log to the calling program's."""

    def __init__(self, run: Any) -> None:
        self._run = run
        run.define_metric("*", step_metric="train/global_step")

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.log({**rewrite_logs(kwargs["logs"]), "train/global_step": state.global_step})


def _wandb_run(config: FinetuneConfig, folder: OutputFolder) -> Any:
    wandb = import_module("wandb")
    shown = {item.name: getattr(config, item.name) for item in fields(config) if item.repr}
    # wandb.login() is avoided, as it writes the token to ~/.netrc.
    settings = wandb.Settings(console="off", **({"api_key": config.wandb_token} if config.wandb_token else {}))
    try:
        return wandb.init(
            project=config.wandb_project,
            name=folder.path.name,
            id=folder.run_id,
            resume="allow",
            reinit="create_new",
            dir=folder.path,
            config=shown | {"data_collator": None},
            allow_val_change=True,
            settings=settings,
        )
    except wandb.Error as error:
        raise UsageError(
            f"W&B can't be reported to: {error} Log in, set wandb_token, or drop it from report_to."
        ) from None


@contextmanager
def trackers(config: FinetuneConfig, folder: OutputFolder) -> Iterator[list[TrainerCallback]]:
    callbacks: list[TrainerCallback] = []
    with ExitStack() as stack:
        if "tensorboard" in config.report_to:
            writer = import_module("torch.utils.tensorboard").SummaryWriter(folder.path / "tensorboard")
            callbacks.append(TensorBoardCallback(stack.enter_context(writer)))
        if "wandb" in config.report_to:
            run = _wandb_run(config, folder)
            stack.push(lambda kind, *_: run.finish(exit_code=int(kind is not None and issubclass(kind, Exception))))
            callbacks.append(_Wandb(run))
        yield callbacks
