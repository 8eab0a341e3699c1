"""The command line of `looptrainer run` and of `Launcher.main`."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

from looptrainer._utils.errors import UsageError, exit_status


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.description = "Build a trainer from a YAML config, and train. A config runs code, as a script does."
    parser.usage = "%(prog)s (CONFIG | --resume DIR) [KEY=VALUE ...] [options]"
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a YAML file; its folder has its config groups")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="Hydra's: key=value changes, +key=value adds, ~key removes"
    )
    parser.add_argument("--resume", metavar="DIR", help="go on with the run in this folder")
    parser.add_argument(
        "--auto-resume", action="store_true", help="go on with the config's own run if it has begun, as after a requeue"
    )
    parser.add_argument("--allow-changes", action="store_true", help="resume with overrides that change the result")
    parser.add_argument("--dump-config", action="store_true", help="check and print the resolved config; don't train")
    parser.add_argument("--check", action="store_true", help="try a few steps and look for mistakes; don't train")


def execute(program: str, kind: Callable[[], Any], options: argparse.Namespace) -> int:
    """Run the command and return its exit status. `kind()` returns the launcher's class, which is imported late."""

    def work() -> int:
        if options.resume is not None:
            overrides = options.overrides
            if options.config is not None:  # A resume takes no config file, so this is the first override.
                overrides = [options.config, *overrides]
            launcher = kind().resume(options.resume, overrides, allow_changes=options.allow_changes)
        elif options.config is None or options.allow_changes:
            raise UsageError("Give a config file, or --resume DIR. --allow-changes is for a resume.")
        else:
            launcher = kind()(options.config, options.overrides)
        if options.check and not options.dump_config:
            return _shown(launcher.check())
        if options.dump_config:
            sys.stdout.write(launcher.dump_config())
        else:
            _train(program, launcher, options.auto_resume)
        return 0

    return exit_status(program, work)


def _shown(report: Any) -> int:
    """Print a check's report, and return the command's exit status."""
    from looptrainer._utils.distributed import leave_group

    if os.environ.get("RANK", "0") == "0":
        print(report)
    leave_group()
    return 0 if report.ok else 1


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
