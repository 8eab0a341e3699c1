"""Run the GPU tests and benchmarks, and write a short report. No model or data is downloaded."""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
MINUTES = 9
DESCRIBE = """
import importlib.metadata as m, torch
names = [d.name for d in m.distributions() if d.name in ("torch", "transformers", "accelerate", "peft", "trl")]
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU", end="; ")
print(", ".join(f"{name} {m.version(name)}" for name in sorted(set(names))))
"""


def parts(rehearsal):
    """Each part's arguments to Python."""
    tests = ["-m", "pytest", "-q", "--disable-warnings", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    size = ["--rounds", "1", "--model", "tiny" if rehearsal else "1B"]
    unpadding = ["benchmarks/unpadding.py", *size, "--workload"]
    return {
        "tests": [*tests, "tests/gpu", "tests/compat_matrix/step/test_fp16.py"],
        "prefixes": [*unpadding, "system prompt", "turns", "two-shot"],
        "padding": [*unpadding, "instructions", "full fine-tuning", "equal rows"],
        "losses": [*unpadding, "own loss", "GRPO", "DPO", "reward"],
        # A 1B model's checkpoints would take 45 GB of disk at once.
        "saving": ["benchmarks/saving.py", "--rounds", "1", "--model", "tiny" if rehearsal else "135M"],
    }


def run(arguments, environment):
    """Whether it has passed, and what it has printed."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, **options) as process:
        try:
            out, errors = process.communicate(timeout=60 * MINUTES)
        except subprocess.TimeoutExpired:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.send_signal(signal.SIGINT)  # pytest then still reports the failures that it has had.
            last_resort = threading.Timer(20, process.kill)
            last_resort.start()
            out, errors = process.communicate()[0], f"\nStopped after {MINUTES} minutes."
            last_resort.cancel()
    return process.returncode == 0, (out + (errors[-3000:] if process.returncode else "")).strip()


def main():
    names = list(parts(None))
    parser = argparse.ArgumentParser(prog="python dev.py gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--report", type=Path, default=ROOT / "outputs" / "gpu-report.md", help="default: %(default)s")
    parser.add_argument("--rehearse", choices=["cpu", "sim"], help="with tiny models, and the tests on this device")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"{', '.join(sorted(unknown))} is not one of {', '.join(names)}")
    visible = "" if options.rehearse else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": visible,  # With more than one, Trainer would use DataParallel.
        "LOOPTRAINER_TEST_DEVICE": options.rehearse or "cuda",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])),
        "HF_HUB_OFFLINE": "1",
    }
    found, machine = run(["-c", DESCRIBE], environment)
    if not found or (machine.startswith("No GPU") and not options.rehearse):
        sys.exit(f"{machine}\nThis needs a CUDA device. To try it without one, add --rehearse cpu.")
    title = (
        f"# Rehearsal on {options.rehearse}: these figures say nothing of a GPU" if options.rehearse else "# GPU report"
    )
    sections, failed = [title, machine], []
    options.report.parent.mkdir(parents=True, exist_ok=True)
    for name in options.parts or names:
        print(f"Running {name}", flush=True)
        began = time.monotonic()
        passed, printed = run(parts(options.rehearse)[name], environment)
        failed += [name] * (not passed)
        heading = f"## {name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s"
        sections += [heading, printed if passed and name != "tests" else f"```text\n{printed}\n```"]
        print(*sections[-2:], sep="\n\n", end="\n\n", flush=True)
        options.report.write_text("\n\n".join(sections) + "\n", encoding="utf-8")  # A later part may be cut off.
    print(f"The report is in {options.report}.")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
