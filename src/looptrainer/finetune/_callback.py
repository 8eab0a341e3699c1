"""The trainer callback of a job: it reports progress, passes stop requests on and writes the charts."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from looptrainer._utils.logging import logger
from looptrainer._utils.rng import fork_rng
from looptrainer.finetune import _charts
from looptrainer.finetune._config import FinetuneConfig, as_tuple
from looptrainer.finetune._data.prepared import HELD_OUT, PreparedData
from looptrainer.finetune._progress import ProgressChannel

_FIGURES = "loss", "learning_rate", "grad_norm", "eval_loss"
_CSV_INTERVAL_FACTOR = 50  # metrics.csv is rewritten in full, so that gets a fiftieth of the time at most.


class ProgressCallback(TrainerCallback):
    """Connects the training loop to the job's `ProgressChannel`.

    It must not define `on_evaluate`, or a stop during an evaluation would count as early stopping, which is final.

    Attributes:
        tokens: The tokens trained on so far, on all processes. The job's trainer counts them.
    """

    def __init__(self, config: FinetuneConfig, channel: ProgressChannel, folder: Path, data: PreparedData) -> None:
        self._eval_examples, self._holds_out = data.eval and data.eval.digest, data.eval_origin == HELD_OUT
        self._config, self._channel, self._folder = config, channel, folder
        self.tokens = 0
        self._seconds_per_step: float | None = None
        self._origin = 0.0, 0, 0  # These are the time, step and tokens when this run's first step began.
        self._begun, self._next_table = False, 0.0
        self._speed: dict[str, Any] = {"message": "Training"}

    def state_dict(self) -> dict[str, Any]:
        times = {"pace": self._seconds_per_step, "elapsed": self._channel.elapsed}
        return {"tokens": self.tokens, **times, "eval_examples": self._eval_examples}

    def has_same_evaluation(self, state: Mapping[str, Any]) -> bool:
        """Format 1 doesn't say what it evaluated on, but held-out rows can't change unless the training rows do."""
        return bool(state["eval_examples"] == self._eval_examples if "eval_examples" in state else self._holds_out)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.tokens, self._seconds_per_step, self._channel.previous_seconds = (
            state["tokens"],
            state["pace"],
            state["elapsed"],
        )

    def _publish(self, args: Any, progress: Any, **changes: Any) -> None:
        step, total = progress.global_step, progress.max_steps
        eta = None if self._seconds_per_step is None else self._seconds_per_step * max(total - step, 0)
        place = {"step": step, "total_steps": total, "epoch": progress.epoch or 0.0, "tokens": self.tokens, "eta": eta}
        with fork_rng(args.device):  # The user's callbacks may draw random numbers.
            self._channel.publish(**place, **changes)

    def _pass_on_request(self, control: Any, between_steps: bool) -> None:
        if (request := self._channel.request) == "cancelled":
            control.should_training_stop, control.should_save, control.should_evaluate = True, False, False
        elif request and between_steps:
            control.should_training_stop = control.should_save = True

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        last = {key: entry[key] for entry in state.log_history for key in _FIGURES if key in entry}
        self._origin = 0.0, state.global_step, self.tokens
        message = f"Resuming from step {state.global_step}" if state.global_step else "Training"
        self._publish(args, state, state="training", message=message, **last)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._begun:
            self._begun, self._origin = True, (time.monotonic(), *self._origin[1:])

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._pass_on_request(control, between_steps=False)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step, last = state.global_step, state.global_step >= state.max_steps
        every = self._config.eval_steps or max(10, math.ceil(state.max_steps / 10))
        control.should_evaluate = args.do_eval and (last or step % every == 0)
        control.should_log |= last
        control.should_save |= last
        began, first, tokens = self._origin
        seconds = max(time.monotonic() - began, 1e-9)
        self._seconds_per_step = seconds / (step - first)
        self._speed = {"tokens_per_second": (self.tokens - tokens) / seconds, "message": "Training"}
        if not control.should_log:
            self._publish(args, state, **self._speed)
        self._pass_on_request(control, between_steps=True)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._channel.progress.message != "Evaluating":
            self._publish(args, state, message="Evaluating")
        # Several processes can't leave an evaluation. Before the first step there is nothing to save.
        if args.world_size == 1 and (self._channel.request == "cancelled" or not state.global_step):
            self._channel.check()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if figures := {key: value for key, value in kwargs["logs"].items() if key in _FIGURES}:
            state.log_history[-1]["tokens"] = self.tokens
            self._publish(args, state, **figures, **self._speed)
            if self._begun:
                self._pass_on_request(control, between_steps=True)
            if state.is_world_process_zero and (began := time.monotonic()) >= self._next_table:
                self._keep(_charts.write_table, state.log_history)
                self._next_table = began + (time.monotonic() - began) * _CSV_INTERVAL_FACTOR

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not control.should_training_stop:
            self.chart(state)

    def chart(self, state: Any) -> None:
        if state.is_world_process_zero and state.log_history:
            names = ", ".join(Path(name).name for name in as_tuple(self._config.data))
            self._keep(_charts.write_table, state.log_history)
            self._keep(_charts.draw_curve, state.log_history, f"{Path(self._config.model).name:.40} on {names:.40}")

    def _keep(self, write: Callable[..., None], *arguments: Any) -> None:
        try:
            write(*arguments, self._folder)
        except OSError as error:  # The file may be open in a spreadsheet, which is no reason to lose the run.
            logger.warning(f"The metrics in {self._folder} were not brought up to date: {error}")
