"""Read a config's YAML text, and refuse one that would take long to load."""

from __future__ import annotations

from functools import cache
from pathlib import Path

import yaml

from looptrainer._utils.errors import UsageError, nearest
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.text import opened

MOST_BYTES, MOST_VALUES, _MOST_LEVELS = 2**18, 20_000, 32


def require_file(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.{nearest(path.name, (each.name for each in path.parent.glob('*')))}")


def read_config(path: Path) -> str:
    """The text of a file that is valid YAML and within the limits."""
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(
            f"{path} is larger than a config's limit of {MOST_BYTES // 1024} KB. Put data into its own file."
        )
    with opened(path, None, OnceLogger(enabled=False)) as file:
        text = file.read()

    @cache
    def count(node: yaml.Node, level: int) -> int:
        """An alias is the same node again, so this takes no longer for one that is used many times."""
        if level > _MOST_LEVELS:
            raise RecursionError
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_key(path, node)
            return 1 + sum(count(part, level + 1) for pair in node.value for part in pair)
        return 1 + (sum(count(each, level + 1) for each in node.value) if isinstance(node, yaml.SequenceNode) else 0)

    try:
        values = count(yaml.compose(text, yaml.SafeLoader), 0)
    except yaml.YAMLError as error:
        raise invalid(path, error) from None
    except RecursionError:
        raise UsageError(
            f"{path} is nested deeper than {_MOST_LEVELS} levels, or has an alias inside itself."
        ) from None
    if values > MOST_VALUES:
        raise UsageError(
            f"With its aliases written out, {path} has {values:,} keys and values. A config's limit is {MOST_VALUES:,}."
        )
    return text


def invalid(path: Path, error: Exception) -> UsageError:
    said = str(error).replace('in "<file>", ', "at ").replace('in "<unicode string>", ', "at ")
    return UsageError(f"{path} is not valid YAML: {said}")


def _refuse_repeated_key(path: Path, node: yaml.MappingNode) -> None:
    seen = set()
    for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
        if key.value in seen:
            raise UsageError(f"{path}, line {key.start_mark.line + 1}: duplicate key {key.value}. Keep one of them.")
        seen.add(key.value)
