"""The command line of `looptrainer run` and of `Launcher.main`."""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from looptrainer._utils.errors import UsageError, exit_status


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.description = "Build a trainer from a YAML config, and train. A config runs code, as a script does."
    parser.usage = "%(prog)s (CONFIG | --resume DIR) [KEY=VALUE ...] [options]"
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a YAML file; its folder has its config groups")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="Hydra's: key=value changes, +key=value adds, ~key removes"
    )
    parser.add_argument("-m", "--multirun", action="store_true", help="run each combination, as of key=1,2 other=a,b")
    parser.add_argument("--resume", metavar="DIR", help="go on with the run or the sweep in this folder")
    parser.add_argument(
        "--auto-resume", action="store_true", help="go on with the config's own run if it has begun, as after a requeue"
    )
    parser.add_argument("--allow-changes", action="store_true", help="resume with overrides that change the result")
    parser.add_argument("--dump-config", action="store_true", help="check and print the resolved config; don't train")
    parser.add_argument("--check", action="store_true", help="try a few steps and look for mistakes; don't train")


def execute(program: str, kind: Callable[[], Any], options: argparse.Namespace) -> int:
    """Run the command and return its exit status. `kind()` returns the launcher's class, which is imported late."""

    def work() -> int:
        resumed, overrides = options.resume and Path(options.resume).expanduser().absolute(), options.overrides
        if resumed and options.config is not None:  # A resume takes no config file, so this is the first override.
            overrides = [options.config, *overrides]
        if not resumed and (options.config is None or options.allow_changes):
            raise UsageError("Give a config file, or --resume DIR. --allow-changes is for a resume.")
        if (resumed / "sweep.json").exists() if resumed else options.multirun:
            return _sweep(program, kind(), resumed, overrides, options)
        if resumed:
            launcher = kind().resume(options.resume, overrides, allow_changes=options.allow_changes)
        else:
            launcher = kind()(options.config, overrides)
        if options.dump_config or options.check:
            return _look_at([launcher], options)
        _train(program, launcher, options.auto_resume)
        return 0

    return exit_status(program, work)


def _look_at(launchers: list[Any], options: argparse.Namespace) -> int:
    """For `--dump-config` and `--check`."""
    from looptrainer._utils.distributed import is_first_process, leave_group

    if options.dump_config:
        sys.stdout.write("---\n".join(each.dump_config() for each in launchers))
        return 0
    reports = [launchers.pop(0).check() for _ in range(len(launchers))]  # Each model is freed before the next.
    if is_first_process():
        print(*reports, sep="\n\n")
    leave_group()
    return 0 if all(report.ok for report in reports) else 1


def _sweep(program: str, kind: Any, resumed: Path | None, overrides: list[str], options: argparse.Namespace) -> int:
    from looptrainer._utils.distributed import leave_group
    from looptrainer.launch._sweep import Sweep

    if resumed:
        sweep = Sweep.of_folder(kind, resumed, overrides, options.allow_changes)
    else:
        sweep = Sweep.of_config(kind, options.config, overrides)
    if options.dump_config or options.check:
        return _look_at([sweep.runs.pop(0).launcher for _ in range(len(sweep.runs))], options)
    try:
        sweep.run()
    finally:
        if sweep.is_recorded:
            print(f"\n{sweep.table()}\n\nThe runs are in {sweep.folder}")
            if not sweep.is_finished:
                print(f"Go on with: {program} --resume {shlex.quote(str(sweep.folder))}")
    leave_group()
    return 1 if any(run.failed for run in sweep.runs) else 0


def _train(program: str, launcher: Any, auto_resume: bool) -> None:
    from looptrainer._utils.distributed import leave_group

    def how_to_go_on() -> str:
        return f"Go on with: {program} --resume {shlex.quote(str(launcher.output_dir))}"

    try:
        trainer = launcher.run(auto_resume=True) if auto_resume else launcher.run()  # A subclass's may take nothing.
    except KeyboardInterrupt:
        if (launcher.output_dir / "launch.json").exists():
            print(f"\n{how_to_go_on()}", file=sys.stderr)
        raise
    if trainer.is_world_process_zero():
        state = trainer.state
        print(f"Trained for {state.global_step} of {state.max_steps} steps. The run is in {launcher.output_dir}")
        if state.global_step < state.max_steps and trainer.loop_options.max_seconds is not None:
            print(how_to_go_on())
    leave_group()
