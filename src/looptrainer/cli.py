"""The `looptrainer` command. Each subcommand imports what it needs, so `--help` never loads torch."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from looptrainer import __version__, launch
from looptrainer._utils.errors import exit_status, require_extra
from looptrainer.finetune._options import add_options, config_from
from looptrainer.launch import _command as launch_command


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="looptrainer", description="A drop-in Trainer with a phased loop.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    doctor = commands.add_parser(
        "doctor",
        help="check LoopTrainer against the installed transformers",
        description="Print the installed versions and features, then train tiny models with Trainer, "
        "LoopTrainer and a plain torch loop. Exits with 0 if they agree and with 1 if not.",
    )
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    doctor.set_defaults(command=_doctor)
    finetune = commands.add_parser(
        "finetune",
        help="fine-tune a language or vision-language model on a data file",
        usage="%(prog)s MODEL DATA [DATA ...] [options]",
        description="Fine-tune MODEL on DATA. Ctrl-C saves, and the same command resumes. "
        "Tokens for the Hub and W&B come from their own logins or environment variables.",
        allow_abbrev=False,  # A new option could change what a script's abbreviation means.
    )
    add_options(finetune)
    finetune.set_defaults(command=_finetune)
    run = commands.add_parser("run", help="train as a YAML config says", allow_abbrev=False)
    launch_command.add_options(run)
    run.set_defaults(command=_run)
    options, unknown = parser.parse_known_args(arguments)
    if unknown:  # Overrides may follow a flag, which argparse's subcommands can't parse.
        given = list(sys.argv[1:] if arguments is None else arguments)
        options = run.parse_intermixed_args(given[1:]) if options.command is _run else parser.parse_args(given)
    return int(options.command(options))


def _finetune(options: argparse.Namespace) -> int:
    def work() -> int:
        config = config_from(options)
        json_file = sys.stdout if options.json else None
        # Libraries print when they are imported and while they train, which would spoil the JSON.
        with redirect_stdout(sys.stderr if options.json else sys.stdout):
            require_extra("finetune")
            from looptrainer.finetune._command import finetune

            return finetune(config, options, json_file)

    return exit_status("looptrainer finetune", work)


def _run(options: argparse.Namespace) -> int:
    return launch_command.execute("looptrainer run", lambda: launch.Launcher, options)


def _doctor(options: argparse.Namespace) -> int:
    from looptrainer import _doctor

    with redirect_stdout(sys.stderr):
        report = _doctor.examine()
    print(json.dumps(report, indent=2) if options.json else _doctor.describe(report))
    return 0 if report["ok"] else 1
