"""Open a text file in the encoding that it was saved in."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

import chardet

from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import OnceLogger

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]
_PACKED = {b"PK\x03\x04": "a ZIP or Excel file", b"\x1f\x8b": "a gzip file", b"\xd0\xcf\x11\xe0": "an Excel file"}
# Any bytes can be read as Windows-1252. A row in UTF-8, another alphabet, or Polish or Czech letters look so then.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\xc2-\xc5][\x80-\xbf]|[\xe2\xf0][\x80-\xbf]{2}|([\xc2-\xf4][\x80-\xbf]{1,3}){2}"
    rb"|(?<![\w\x80-\xff])[\xc0-\xff]{2,3}(?![\w\x80-\xff])|[a-z][\xf0\xfe\xb9\xb3\xbf][a-z]|\xa3[a-z]{2}|\xe8[aeiou]"
)
# Text in these has mostly plain letters too. Text in other alphabets has runs of high bytes, which the pattern finds.
_LOOK_ALIKES = [
    "cp1252",
    "iso8859-1",
    "cp1250",
    "cp1254",
    "cp1257",
    "iso8859-2",
    "cp437",
    "mac-roman",
    "cp932",
    "big5",
    "gb18030",
]
# A text in those has more letters than these, so a file that has no others needs no guess. The last are single
# quotes, dashes and the no-break space.
_WESTERN = bytes(range(128)) + "äöüßÄÖÜéÉèàçÇï€£²½“”„«»…°§©®".encode("cp1252") + b"\x91\x92\x96\x97\xa0"
_SAMPLE_BYTES = 100_000


def _lines(path: Path) -> Iterator[bytes]:
    """A long line comes in pieces, each with one character's worth of the next so that none is cut off."""
    with path.open("rb") as file:
        for line in iter(partial(file.readline, 2**20), b""):
            yield line if line.endswith(b"\n") else line + file.peek(4)[:4]


def _detect(path: Path) -> str:
    """From a sample, so that memory doesn't grow with the file: the first line that is not plain ASCII."""
    with path.open("rb") as file:
        head = file.read(2**12)
    # UTF-16 and UTF-32 have zero bytes, and can't be cut into lines before they are known.
    sample = head if 0 in head else next((line for line in _lines(path) if not line.isascii()), b"")
    found = chardet.detect(sample, max_bytes=2**21, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def _require_text(path: Path) -> None:
    head = next(_lines(path), b"")
    if kind := next((kind for start, kind in _PACKED.items() if head.startswith(start)), None):
        raise UsageError(f"{path} is {kind}, not text. Unpack it, or export it as text.")


def _require_western(path: Path) -> None:
    """Any bytes can be read as Windows-1252, so text in another encoding would be garbled without an error."""
    number, first, sample = 1, 0, b""
    for line in _lines(path):
        if _NOT_WESTERN.search(line):
            raise _not_western(path, number, line)
        is_doubtful = bool(line.translate(None, _WESTERN))
        first = first or (number if is_doubtful else 0)
        if not line.isascii() and len(sample) < _SAMPLE_BYTES * (1 + is_doubtful):
            sample += line
        number += line.endswith(b"\n")
    found = first and chardet.detect(sample, include_encodings=_LOOK_ALIKES, compat_names=False)["encoding"]
    if found and sample.decode(found, "replace") != sample.decode("cp1252", "backslashreplace"):
        raise _not_western(path, first, sample)


def _not_western(path: Path, line: int, sample: bytes) -> UsageError:
    guess = chardet.detect(sample, compat_names=False)["encoding"]
    return UsageError(
        f"{path}, line {line}: this has a broken character, as the file is neither all UTF-8 nor surely Windows-1252. "
        f"Save it as UTF-8, or name its encoding, which may be {guess}."
    )


@contextmanager
def opened(path: Path, encoding: str | None, log_once: OnceLogger) -> Iterator[TextIO]:
    """Open a text file, detecting its encoding if none is given. Every kind of line end is read as a line feed."""
    _require_text(path)
    found = encoding or _detect(path)
    if encoding is None and found == "cp1252":
        _require_western(path)
        log_once.warn(
            f"{path} is not UTF-8, and is read as Windows-1252. If it is not, name its encoding or save it as UTF-8."
        )
    try:
        # Bytes that don't decode are read as lone surrogates, so that the row which has them can be named.
        with path.open(encoding=found, errors="surrogateescape") as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeError as error:
        raise UsageError(f"{path} is not {found} throughout ({error}). Save it as UTF-8.") from None
