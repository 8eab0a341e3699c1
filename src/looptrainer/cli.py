"""The `looptrainer` command. Each subcommand imports what it needs, so `--help` never loads torch."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial

from looptrainer import __version__, launch
from looptrainer._utils.errors import exit_status, printable, require_extra
from looptrainer.finetune._config import option_meant
from looptrainer.finetune._options import add_options, config_from
from looptrainer.finetune._trained import options as trained_options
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
        usage="%(prog)s (MODEL DATA [DATA ...] | --config FILE) [options]",
        description="Fine-tune MODEL on DATA. Ctrl-C saves, and the same command resumes. "
        "Tokens for the Hub and W&B come from their own logins or environment variables.",
        allow_abbrev=False,  # A new option could change what a script's abbreviation means.
    )
    add_options(finetune)
    finetune.set_defaults(command=_finetune)
    for name, (summary, _) in trained_options.COMMANDS.items():
        trained_options.add_options(name, command := commands.add_parser(name, help=summary, allow_abbrev=False))
        command.set_defaults(command=partial(_after_training, name))
    run = commands.add_parser("run", help="train as a YAML config says", allow_abbrev=False)
    launch_command.add_options(run)
    run.set_defaults(command=_run)
    options, unknown = parser.parse_known_args(arguments)
    if unknown:  # A positional argument may follow a flag, which argparse's subcommands can't parse.
        given = list(sys.argv[1:] if arguments is None else arguments)
        chosen = commands.choices.get(given[0]) or parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        options, unknown = chosen.parse_known_intermixed_args(given[1:])
        if unknown:
            print(printable(f"{chosen.prog}: {_not_known(chosen, unknown)}"), file=sys.stderr)
            return 2
    return int(options.command(options))


def _not_known(parser: argparse.ArgumentParser, words: Sequence[str]) -> str:
    flag = next((word.partition("=")[0] for word in words if word.startswith("-")), None)
    if flag is None:
        return f"{words[0]} is one argument too many. See --help."
    known = [
        each[2:].replace("-", "_") for action in parser._actions for each in action.option_strings if each[1] == "-"
    ]
    meant = option_meant(flag.lstrip("-").replace("-", "_"), known)
    hint = f"Did you mean --{meant.replace('_', '-')}?" if meant and meant in known else "See --help."
    return f"{flag} is not an option. {hint}"


def _after_training(name: str, options: argparse.Namespace) -> int:
    def work() -> int:
        options.json_file = sys.stdout
        with redirect_stdout(sys.stderr):  # Libraries print when they are imported.
            require_extra("finetune")
            from looptrainer.finetune._command import after_training
        with redirect_stdout(sys.stderr if getattr(options, "json", False) else sys.stdout):
            return after_training(name, options)

    return exit_status(f"looptrainer {name}", work)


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
