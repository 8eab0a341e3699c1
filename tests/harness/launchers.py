"""Two processes on the CPU, started by a real launcher."""

import os
import socket
import subprocess
import sys
from pathlib import Path

LAUNCHERS = {
    "torchrun": "torch.distributed.run --nnodes 1 --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {}",
    # --multi_gpu is its word for starting the processes through torch, on any device.
    "accelerate launch": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {}",
}


def launch(launcher, *program, **more):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback, "ACCELERATE_TORCH_DEVICE": "cpu"}
    command = [sys.executable, "-m", *LAUNCHERS[launcher].format(port).split(), *program]
    return subprocess.run(command, env=os.environ | settings | more, capture_output=True, text=True, timeout=600)
