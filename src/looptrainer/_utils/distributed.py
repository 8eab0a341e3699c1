"""Communication between the training processes."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

T = TypeVar("T")


def _current(device: torch.device) -> AbstractContextManager[Any]:
    """Objects travel through the current device. That is a setting of each thread, and a new one's is the first."""
    select = getattr(getattr(torch, device.type, None), "device", None)
    return select(device) if select and device.type != "cpu" else nullcontext()


class Collectives:
    """Collective operations, which every process must call. On one process they exchange nothing."""

    def __init__(self, accelerator: Any) -> None:
        # XLA's processes, which run Trainer's loop, have no group that these exchanges could use.
        joined = dist.is_available() and dist.is_initialized() and accelerator.device.type != "xla"
        self.count: int = accelerator.num_processes if joined else 1
        self._device = accelerator.device

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        if self.count == 1:
            return value
        total = value.to(self._device, torch.promote_types(value.dtype, torch.float32), copy=True)
        dist.all_reduce(total)
        return total / self.count

    def any(self, flag: bool) -> bool:
        return flag if self.count == 1 else bool(self.mean(torch.tensor(float(flag))) > 0)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`."""
        values = [value] * self.count
        if self.count > 1:
            with _current(self._device):
                dist.all_gather_object(values, value)
        return values

    def sum_flags(self, flags: Sequence[bool]) -> list[int]:
        """For each flag, on how many processes it is true."""
        if self.count == 1:
            return [int(flag) for flag in flags]
        counts = torch.tensor([int(flag) for flag in flags], dtype=torch.int32, device=self._device)
        dist.all_reduce(counts)
        return counts.tolist()

    def run_and_gather(self, action: Callable[[], T]) -> list[T]:
        """Run `action`, and return every process's result. If it fails on one, all raise instead of hanging."""
        if self.count == 1:
            return [action()]
        try:
            result = action()
        except Exception as error:
            kind = next((each for each in (ValueError, TypeError) if isinstance(error, each)), RuntimeError)
            self.gather((None, (kind, str(error))))
            raise
        outcomes: list[tuple[Any, Any]] = self.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise failure[0](f"Process {rank}: {failure[1]}")
        return [result for result, _ in outcomes]

    def run_everywhere(self, action: Callable[[], T]) -> T:
        """Run `action`, and return this process's result. If it fails on one, all raise."""
        results: list[T] = []
        self.run_and_gather(lambda: results.append(action()))
        return results[0]

    def average_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        """Average the gradients over processes. Repeating it is harmless. One that no process has stays `None`."""
        if self.count == 1 or not parameters:
            return
        present = self.mean(torch.tensor([float(parameter.grad is not None) for parameter in parameters])).tolist()
        for parameter, anywhere in zip(parameters, present, strict=True):
            if anywhere:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradient = parameter.grad.div_(self.count)
                # NCCL takes only this process's device, and a parameter outside the model may have stayed on the CPU.
                dist.all_reduce(exchanged := gradient.to(self._device))
                if exchanged is not gradient:
                    gradient.copy_(exchanged)


def is_first_process() -> bool:
    """By the launcher's environment, so it can be asked before there is a process group."""
    return os.environ.get("RANK", "0") == "0"


def leave_group() -> None:
    """Destroy the process group, at the end of a command."""
    if dist.is_available() and dist.is_initialized():
        device = PartialState().device  # A barrier would guess it, and this thread may never have set it.
        with _current(device):
            dist.all_reduce(arrived := torch.zeros(1, device=device))
            arrived.item()
        dist.destroy_process_group()
        # Gloo's threads need the GIL to free their last tensors, and abort the process if Python is shutting down.
        time.sleep(0.2)


def spans_nodes(args: Any) -> bool:
    return bool(int(os.environ.get("LOCAL_WORLD_SIZE", args.world_size)) < args.world_size)
