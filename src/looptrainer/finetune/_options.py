"""The options of `looptrainer finetune`: one for each field of the config, but for the tokens."""

from __future__ import annotations

import argparse
import json
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from looptrainer._utils.errors import UsageError
from looptrainer.finetune._config import MAPPING, SWITCH, FinetuneConfig, as_tuple

# A token on a command line would show in the shell's history and in the list of processes.
_FIELDS = [item for item in fields(FinetuneConfig) if item.metadata["group"] != "secret"]
_EITHER_OR = {"epochs", "max_steps"}, {"warmup_ratio", "warmup_steps"}


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} must be KEY=VALUE")
    return key, value


def _typed(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    return text


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="take options from YAML; those given here win")
    parser.add_argument("--dry-run", action="store_true", help="load no weights; show the examples and the plan")
    parser.add_argument("--check", action="store_true", help="try a few steps and look for mistakes; write nothing")
    parser.add_argument("--first-rows", type=int, metavar="N", help="with --dry-run, read only N rows of each file")
    parser.add_argument("--json", action="store_true", help="print the dry run, check or last progress as JSON")
    groups: dict[str, Any] = {}
    for item in _FIELDS:
        group, kind, text = (item.metadata[key] for key in ("group", "kind", "help"))
        if group == "main":
            parser.add_argument(
                item.name, help=text, metavar=item.name.upper(), nargs="*" if "nargs" in kind.parsing else "?"
            )
            continue
        parsing = {"action": "extend", **kind.parsing} if "nargs" in kind.parsing else kind.parsing
        if kind is SWITCH:
            parsing = {"action": argparse.BooleanOptionalAction}
        elif kind is MAPPING:
            parsing = {"action": "extend", "nargs": "+", "type": pair, "metavar": "KEY=VALUE"}
        if item.default is not False and item.default not in (None, ()):
            text += f" (default: {'on' if kind is SWITCH else as_tuple(item.default)[0]})"
        groups[group] = groups.get(group) or parser.add_argument_group(group)
        groups[group].add_argument(f"--{item.name.replace('_', '-')}", default=None, help=text, **parsing)


def config_from(options: argparse.Namespace) -> FinetuneConfig:
    given = {item.name: value for item in _FIELDS if (value := getattr(options, item.name)) not in (None, [])}
    if "columns" in given:
        given["columns"] = dict(given["columns"])
    for name in given.keys() & {"processor_options", "chat_template_kwargs"}:
        given[name] = {key: _typed(value) for key, value in given[name]}
    if options.first_rows is not None and (not options.dry_run or options.first_rows < 1):
        raise UsageError("--first-rows takes a number above 0, and is for --dry-run only.")
    if options.check and options.dry_run:
        raise UsageError("Give --check or --dry-run, not both.")
    if options.config is not None:
        from looptrainer.finetune import _config_file  # It needs packages that --help doesn't.

        replaced = {name for names in _EITHER_OR if given.keys() & names for name in names}
        saved = _config_file.read(options.config.expanduser())
        given = {name: value for name, value in saved.items() if name not in replaced} | given
    if not given.keys() >= {"model", "data"}:
        raise UsageError("Give a MODEL and its DATA, here or in a --config file.")
    return FinetuneConfig(**given)
