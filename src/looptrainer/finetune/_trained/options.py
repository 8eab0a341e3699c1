"""The command lines of `chat`, `evaluate` and `export`. Each command imports torch only once it runs."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from typing import Any

from looptrainer.finetune._options import pair


def _at_least(least: float, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return kind(text)

    return number


def _common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="a job's folder, one of its checkpoints, or an exported model")
    parser.add_argument("--base-model", metavar="NAME", help="the model that was trained from, if it has moved")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def _chat(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Talk to the model, with the template and system prompt of its training. Piped lines are each a new chat."
    )
    parser.add_argument("--system-prompt", metavar="TEXT", help="in place of the job's; '' for none")
    parser.add_argument("--max-tokens", type=_at_least(1), default=512, metavar="N", help="in an answer (default: 512)")
    parser.add_argument(
        "--temperature", type=_at_least(0, float), default=0.0, metavar="X", help="(default: 0, the likeliest token)"
    )


def _evaluate(parser: argparse.ArgumentParser) -> None:
    parser.description = "Score the model before and after training, and show the answers of both."
    parser.add_argument("--data", nargs="+", metavar="NAME", help="rows to score (default: the job's evaluation rows)")
    parser.add_argument(
        "--columns", nargs="+", type=pair, metavar="KEY=VALUE", help="those of --data, if they are not the job's"
    )
    parser.add_argument("--ignore", nargs="+", default=[], metavar="NAME", help="more columns of --data to leave out")
    parser.add_argument(
        "--max-rows", type=_at_least(1), default=200, metavar="N", help="to score, evenly spread (default: 200)"
    )
    parser.add_argument(
        "--show", type=_at_least(0), default=5, metavar="N", help="rows to show the answers to (default: 5)"
    )
    parser.add_argument("--json", action="store_true", help="print the scores and every answer as JSON")


def _export(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Write the model, its tokenizer and its card to a new folder. Nothing is uploaded without --push."
    )
    parser.add_argument(
        "--output-dir", metavar="NAME", help="a new or empty folder (default: FOLDER-merged or FOLDER-adapter)"
    )
    parser.add_argument("--adapter", action="store_true", help="write the adapter, and not the merged model")
    parser.add_argument("--push", metavar="USER/NAME", help="upload it to this private repository on the Hub")
    parser.add_argument("--public", action="store_true", help="with --push, let anyone see it")


COMMANDS = {
    "chat": ("talk to a fine-tuned model", _chat),
    "evaluate": ("score a fine-tuned model beside the one that it began as", _evaluate),
    "export": ("write a fine-tuned model to a new folder, or upload it", _export),
}


def add_options(name: str, parser: argparse.ArgumentParser) -> None:
    _common(parser)
    COMMANDS[name][1](parser)
