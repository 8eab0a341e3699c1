"""Stream rows from the sheets of an Excel workbook."""

from __future__ import annotations

import datetime
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.cell import ERROR_CODES
from openpyxl.utils.escape import unescape

from looptrainer._utils.errors import UsageError
from looptrainer.finetune._data.records import Record, RowError
from looptrainer.finetune._data.table_rows import LINES_ABOVE, by_name, column_names

_MOST_BYTES = 2**28  # All of a workbook's texts are held in memory at once.
Known = Callable[[Sequence[str]], int]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with zipfile.ZipFile(path) as packed:
            if sum(each.file_size for each in packed.infolist()) > _MOST_BYTES:
                raise UsageError(f"{path} unpacks to more than the limit of {_MOST_BYTES >> 20} MB. Export it as CSV.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about styles and extensions, which don't matter here.
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook):
            yield workbook
    except UsageError:
        raise
    except (zipfile.BadZipFile, OSError, KeyError, ValueError, SyntaxError) as error:
        raise UsageError(
            f"{path} is not a whole Excel workbook ({error}). Save it again, without a password."
        ) from None


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel shows no more digits.
    return "" if value is None or value in ERROR_CODES else unescape(str(value)).replace("\r\n", "\n")


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with its number."""
    sheet.reset_dimensions()  # Some programs state a wrong size.
    rows = ((number, list(map(_text, row))) for number, row in enumerate(sheet.iter_rows(values_only=True), 1))
    return ((number, cells) for number, cells in rows if any(map(str.strip, cells)))


def sheets(path: Path, known: Known) -> dict[str, bool]:
    """For each sheet that is not blank, whether it is visible and has a header with `known` columns."""
    with _opened(path) as workbook:
        tops = {sheet: [cells for _, cells in islice(_rows(sheet), LINES_ABOVE + 1)] for sheet in workbook.worksheets}
        return {
            sheet.title: sheet.sheet_state == "visible" and any(map(known, top)) for sheet, top in tops.items() if top
        }


def sheet_records(path: Path, title: str, known: Known) -> Iterator[Record]:
    folder, name = path.resolve().parent, f"{path}, sheet {title}"
    with _opened(path) as workbook:
        rows = _rows(workbook[title])
        top = list(islice(rows, LINES_ABOVE + 1))
        header = max(range(len(top)), key=lambda index: (known(top[index][1]), -index))
        number, cells = top[header]
        try:
            names = column_names(cells)
            for number, cells in chain(top[header + 1 :], rows):
                if any(map(str.strip, cells[len(names) :])):
                    raise RowError("this row has a cell in a column without a name. Name the column, or clear it.")
                yield Record(by_name(names, [*cells, *[""] * len(names)]), f"{name}, row {number}", folder)
        except RowError as error:
            raise error.at(f"{name}, row {number}") from None
