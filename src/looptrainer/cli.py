"""The `looptrainer` command. Each subcommand imports what it needs, so `--help` never loads torch."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence

from looptrainer import __version__
from looptrainer.finetune._options import add_options, config_from
from looptrainer.finetune._refusal import Refusal, require_extra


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
    finetune = commands.add_parser(
        "finetune",
        help="fine-tune a language or vision-language model on a data file",
        usage="%(prog)s MODEL DATA [DATA ...] [options]",
        description="Fine-tune MODEL on DATA. Ctrl-C saves, and the same command resumes. "
        "Tokens for the Hub and W&B come from their own logins or environment variables.",
        allow_abbrev=False,  # or a new option could change what a script's old one means
    )
    add_options(finetune)
    finetune.set_defaults(command=_finetune)
    options = parser.parse_args(arguments)
    return int(options.command(options))


def _finetune(options: argparse.Namespace) -> int:
    try:
        config = config_from(options)
        require_extra()
        from looptrainer.finetune._command import finetune

        return finetune(config, options)
    except (Refusal, ModuleNotFoundError) as error:
        print(f"looptrainer finetune: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _doctor(options: argparse.Namespace) -> int:
    from looptrainer import _doctor

    report = _doctor.examine()
    print(json.dumps(report, indent=2) if options.json else _doctor.describe(report))
    return 0 if report["ok"] else 1
