"""A job that a real launcher starts, loses a process of, and starts again."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.runs import steps_saved

JOB = Path(__file__).with_name("job.py")
LAUNCHERS = {
    "torchrun": "torch.distributed.run --nnodes 1 --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {}",
    # --multi_gpu is its word for starting the processes through torch, on any device.
    "accelerate launch": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {}",
}


def launch(launcher, **more):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    paths = os.pathsep.join(filter(None, [str(JOB.parents[2]), os.environ.get("PYTHONPATH")]))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback, "ACCELERATE_TORCH_DEVICE": "cpu"}
    command = [sys.executable, "-m", *LAUNCHERS[launcher].format(port).split(), JOB]
    return subprocess.run(command, env=os.environ | settings | more, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_kill_and_resume(launcher):
    first = launch(launcher, KILL_AT="4")
    assert (first.returncode != 0, steps_saved()) == (True, [4]), first.stderr
    second = launch(launcher)
    assert (second.returncode, steps_saved()) == (0, [6]), second.stderr
