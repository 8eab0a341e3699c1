"""Stream rows from a JSON file, whether they are one per line, indented or in an array."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from looptrainer.finetune._data.records import MOST_CHARACTERS, TOO_DEEP, TOO_LONG, Number, RowError

_SPACE = re.compile(r"[\s\ufeff]*")  # Concatenated files have a byte-order mark at each join.


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((twice, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise RowError(f"the key {twice!r:.60} is there twice. Remove one.")
    return found


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda word: None if word == "NaN" else Number(word),  # pandas writes NaN for an empty cell.
)


def parsed(text: str) -> Any:
    """Parse the JSON that a cell holds."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise RowError(f"{text!r:.60} is not JSON ({error.msg}). Mend it, or map the right column.") from None


class JsonRows:
    """Iterates over a file's rows. `line` is where the last one began, or where the syntax error is."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._all_read = file, "", 0, False
        self.line = 1

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while character := self._peek():
            if character != "[":
                yield from self._row()
                continue
            self._at += 1
            while self._peek() not in ("]", ""):
                yield from self._row()
                if (character := self._peek()) not in (",", "]", ""):
                    raise RowError("this is not valid JSON (a comma is missing between two rows). Add it.")
                if character == ",":
                    self._at += 1
            if not self._peek():
                raise RowError("the file ends inside an array. Was it cut off?")
            self._at += 1

    def _row(self) -> Iterator[dict[str, Any]]:
        text, start = self._text, self._at
        try:
            value, end = _DECODER.raw_decode(text, start)
        except RecursionError:
            raise RowError(TOO_DEEP) from None
        except json.JSONDecodeError as error:
            reached = len(text) if error.msg.startswith("Unterminated") else error.pos
            if reached - start > MOST_CHARACTERS:
                raise RowError(TOO_LONG + " Rows must not be wrapped in an outer object.") from None
            began = self.line
            self._move(min(error.pos, len(text.rstrip())))
            row = f", in the row that begins on line {began}" if began != self.line else ""
            raise RowError(
                f"this is not valid JSON ({error.msg.removesuffix(' at')}{row}). Mend or remove it."
            ) from None
        if end - start > MOST_CHARACTERS:
            raise RowError(TOO_LONG)
        if not isinstance(value, dict):
            raise RowError(f'a row must be an object such as {{"text": "..."}}, not {text[start:end]!r:.60}.')
        yield value
        self._move(end)

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _peek(self) -> str:
        """Skip white space and return the next character, or "" at the end. A whole row is then in the buffer."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._all_read or len(self._text) - self._at > MOST_CHARACTERS + 16:
                return self._text[self._at : self._at + 1]
            more = self._file.read(MOST_CHARACTERS // 4)
            self._text, self._at, self._all_read = self._text[self._at :] + more, 0, not more
