"""A row as it was read from a file, the limits on its size, and the errors that it can cause."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from looptrainer._utils.errors import UsageError

MOST_CHARACTERS, MOST_LEVELS, MOST_TURNS, MOST_COLUMNS = 2_000_000, 32, 1000, 1000


@dataclass(frozen=True)
class Record:
    """One row's raw `values`. `where` names its file and line, and pictures' paths are relative to `folder`.

    It `continues` if it is a part of a long document, and not the last.
    """

    values: Mapping[str, Any]
    where: str
    folder: Path
    continues: bool = False


class Number(str):
    """A number from JSON, spelt as it was there."""


class RowError(Exception):
    """Something is wrong with a row. The caller that knows its location turns this into a `UsageError`."""

    def at(self, where: str) -> UsageError:
        return UsageError(f"{where}: {self}")


class EmptyRow(RowError):
    """The row has nothing to learn, and is left out."""


class BadAnswer(RowError):
    """The column that is this error's message marks the row's answer as bad, so the row is left out."""


TOO_LONG = f"the row is longer than the limit of {MOST_CHARACTERS:,} characters. Split it into several."
TOO_DEEP = f"the row is nested deeper than the limit of {MOST_LEVELS} levels. Flatten it."
TOO_WIDE = f"there are more than the limit of {MOST_COLUMNS:,} columns. Keep only those that are needed."


@lru_cache(1024)
def plain_name(name: str) -> str:
    """Normalise a column's name, so that `Image Path ` and `image_path` are the same."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip("\ufeff").strip().casefold())


def check_size(value: Any) -> int:
    """Raise if the value is past a limit. Otherwise return about how many bytes it takes, with its pictures."""
    level, characters, pictures = [value], 0, 0
    for _ in range(MOST_LEVELS + 1):
        inner: list[Any] = []
        for each in level:
            characters += len(each) if isinstance(each, str) else 1
            if isinstance(each, (dict, list)):
                inner.extend(each.values() if isinstance(each, dict) else each)
            elif isinstance(each, bytes):
                pictures += len(each)
        if characters > MOST_CHARACTERS:
            raise RowError(TOO_LONG)
        if not (level := inner):
            return characters + pictures
    raise RowError(TOO_DEEP)
