"""The `looptrainer` command. Each subcommand imports what it needs, so `--help` never loads torch."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence

from looptrainer import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="looptrainer", description="A drop-in Trainer with a phased loop.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    doctor = commands.add_parser(
        "doctor",
        help="check LoopTrainer against the installed transformers",
        description="Print the installed versions and features, then train tiny models with stock Trainer, "
        "LoopTrainer and a plain torch loop. Exits with 0 if they agree and with 1 if not.",
    )
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    doctor.set_defaults(command=_doctor)
    options = parser.parse_args(arguments)
    return int(options.command(options))


def _doctor(options: argparse.Namespace) -> int:
    from looptrainer import _doctor

    report = _doctor.examine()
    print(json.dumps(report, indent=2) if options.json else _doctor.describe(report))
    return 0 if report["ok"] else 1
