"""Stream rows from a CSV or TSV file. Every cell is text, and stays as it was typed."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple, TextIO

from looptrainer.finetune._data.records import MOST_CHARACTERS, MOST_COLUMNS, TOO_LONG, TOO_WIDE, RowError, plain_name

_SEPARATORS, _NO_SEPARATOR, LINES_ABOVE = ",;\t|", "\x1f", 20
_QUOTING = "Put a cell that has a separator, a line break or a quote in double quotes, and double the quotes in it."


class _Header(NamedTuple):
    above: int
    separator: str
    cells: list[str]


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return []


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _candidates(lines: Sequence[str]) -> Iterator[_Header]:
    """Yield the lines that could be the header: those below nothing but comments and narrower title lines."""
    for separator in _SEPARATORS:
        widest = 0
        for index, line in enumerate(lines):
            cells = _cells(line, separator)
            if _filled(cells) > widest or _filled(cells) == widest == 1:
                yield _Header(index, separator, cells)
            if not line.startswith("#"):
                widest = max(widest, _filled(cells))


def column_names(header: Sequence[str]) -> list[str]:
    """The header's cells up to its last name."""
    names = list(header[: max(index for index, name in enumerate(header) if name.strip()) + 1])
    if len(names) > MOST_COLUMNS:
        raise RowError(TOO_WIDE)
    ((commonest, times),) = Counter(filter(None, map(plain_name, names))).most_common(1) or [("", 1)]
    if times > 1:
        raise RowError(f"two columns are called {commonest!r:.60}. Rename one.")
    return names


def by_name(names: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    """A first column without a name is the index that pandas writes. Any other gets its number, so it is reported."""
    pairs = enumerate(zip(names, cells, strict=False), 1)
    return {name if name.strip() else f"no. {n}": cell for n, (name, cell) in pairs if name.strip() or n > 1}


class TableRows:
    """Iterates over the rows. `line` is where the last one began.

    The header, and with it the separator, is the line in which `known` counts the most columns.
    """

    def __init__(self, file: TextIO, known: Callable[[Sequence[str]], int]) -> None:
        self._file, self._known = file, known
        self._size = 0
        self.line, self.skipped = 1, 0
        csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))

    def __iter__(self) -> Iterator[dict[str, str]]:
        top = list(islice(iter(lambda: self._file.readline(MOST_CHARACTERS + 1), ""), LINES_ABOVE + 1))
        if (header := self._header(top)) is None:
            return
        first = top[header.above]
        self.line, self.skipped = header.above + 1, _filled(top[: header.above])
        names = column_names(header.cells)
        # With one column a comma is just a comma. Spaces after a separator are dropped only if the header has them.
        separator = header.separator if len(header.cells) > 1 else _NO_SEPARATOR
        spaced = first.count(f"{separator} ") == first.count(separator) > 0
        reader = csv.reader(self._lines(top[self.line :]), delimiter=separator, skipinitialspace=spaced, strict=True)
        while True:
            self.line, self._size = header.above + 2 + reader.line_num, 0
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise RowError(f"a quote is not closed where its cell ends ({error}). {_QUOTING}") from None
            if cells is None:
                return
            # Concatenated files repeat their header.
            if not _filled(cells) or [cell.strip("\ufeff") for cell in cells] == header.cells:
                continue
            if len(cells) < len(names) or _filled(cells[len(names) :]):
                raise RowError(f"the header has {len(names)} columns, but this row has {len(cells)}. {_QUOTING}")
            yield by_name(names, cells)

    def _header(self, top: Sequence[str]) -> _Header | None:
        def rank(header: _Header) -> tuple[int, int, int]:
            known = self._known(header.cells[:MOST_COLUMNS])
            return known, len(header.cells) if known else _filled(header.cells), -header.above

        if long := [index for index, line in enumerate(top) if len(line) > MOST_CHARACTERS]:
            self.line = long[0] + 1
            raise RowError(TOO_LONG)
        candidates = list(_candidates(top))
        # If none is known, the error should list the first line's names, not a row of data.
        first = min((header.above for header in candidates), default=0)
        return max(
            (h for h in candidates if h.above == first or self._known(h.cells[:MOST_COLUMNS])), key=rank, default=None
        )

    def _lines(self, first: Iterable[str]) -> Iterator[str]:
        for line in chain(first, iter(lambda: self._file.readline(MOST_CHARACTERS + 1), "")):
            self._size += len(line)
            if self._size > MOST_CHARACTERS:
                raise RowError(f"{TOO_LONG} Or is a quote not closed?")
            yield line
