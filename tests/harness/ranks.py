"""Two real processes, joined by gloo over loopback."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from tests.harness import case


def on_ranks(count, function):
    """`function(rank)` on one process, or on two."""
    return [function(0)] if count == 1 else on_two_ranks(function)


def join(rank, folder, nodes=1):
    """Make this process one of two, which meet in `folder`."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(LOCAL_RANK=str(rank if nodes == 1 else 0), LOCAL_WORLD_SIZE=str(2 // nodes))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", ACCELERATE_TORCH_DEVICE="cpu")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    case.DEFAULTS.update(ddp_backend="gloo", ddp_find_unused_parameters=False)
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=datetime.timedelta(seconds=60)
    )


def started(function, count=2):
    """Forked processes, each calling `function(rank)`."""
    processes = [multiprocessing.get_context("fork").Process(target=function, args=(rank,)) for rank in range(count)]
    for process in processes:
        process.start()
    return processes


def exit_codes(processes, seconds=120):
    """Minus the signal's number if one ended a process; `None` if it had to be killed."""
    codes = []
    for process in processes:
        process.join(seconds)
        codes.append(process.exitcode)
        process.kill()
        process.join()
    return codes


def forked(function, *args):
    """The exit code of a process that calls `function`."""
    return exit_codes(started(lambda rank: function(*args), 1))[0]


def on_two_ranks(function, nodes=1):
    """Call `function(rank)` in two forked processes and return both results."""
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))

    def work(rank):
        try:
            join(rank, folder, nodes)
            result = True, function(rank)
            torch.distributed.barrier()
        except BaseException:
            result = False, traceback.format_exc()
        torch.save(result, folder / str(rank))

    assert exit_codes(started(work)) == [0, 0]
    results = [torch.load(folder / str(rank), weights_only=False) for rank in (0, 1)]
    failures = [value for passed, value in results if not passed]
    assert not failures, "\n".join(failures)
    return [value for _, value in results]
