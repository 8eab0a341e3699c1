"""Time a layout against the padded call on the real device, where a pass's fixed costs can outweigh its tokens."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from looptrainer import compat

# The benchmarks have measured the CPU. These devices have a clock that can be waited for.
TIMED_DEVICES = ("cuda", "xpu", "mps")
_ROUNDS, _SLOWER, _NOTICEABLE_SECONDS = 3, 1.05, 1e-3


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of a few runs, since the first one picks its kernels and allocates its memory."""
    module, times = getattr(torch, device.type), []
    for _ in range(_ROUNDS):
        module.synchronize()
        began = time.perf_counter()
        work()
        module.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def slowdown(laid_out: Callable[[], object], padded: Callable[[], object], device: torch.device) -> float | None:
    """How many times as long `laid_out` takes, or `None` if it is not noticeably slower."""
    ours = _seconds(laid_out, device)
    try:
        theirs = _seconds(padded, device)
    except RuntimeError as error:
        if compat.is_out_of_memory(error):
            return None
        raise
    return ours / theirs if ours > max(theirs * _SLOWER, theirs + _NOTICEABLE_SECONDS) else None
