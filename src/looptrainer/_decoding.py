"""Open a text file in the encoding that it was saved in."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from looptrainer._notices import Notices
from looptrainer._refusal import Refusal

_PACKED = {b"PK\x03\x04": "a ZIP or Excel file", b"\x1f\x8b": "a gzip file", b"\xd0\xcf\x11\xe0": "an Excel file"}
# Bytes that are not UTF-8 are read as lone surrogates, so that the row which has them can be named.
_UNDECODED, _BEYOND_ASCII = re.compile("[\udc80-\udcff]"), re.compile("[^\0-\x7f\udc80-\udcff]")
_NOT_WESTERN = re.compile("[\udcc0-\udcff]{4}")  # a word of accented letters only


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4)
        if kind := next((kind for start, kind in _PACKED.items() if head.startswith(start)), None):
            raise Refusal(f"{path} is {kind}, not text. Unpack it, or export it as text.")
        if (marked := json.detect_encoding(head)) != "utf-8":
            return marked
        file.seek(0)
        undecoded = False
        for text in codecs.iterdecode(iter(partial(file.read, 2**20), b""), "utf-8", "surrogateescape"):
            if not text.isascii():
                if _BEYOND_ASCII.search(text) or _NOT_WESTERN.search(text):
                    return "utf-8"
                undecoded |= bool(_UNDECODED.search(text))
    return "cp1252" if undecoded else "utf-8"


@contextmanager
def opened(path: Path, encoding: str | None, notices: Notices) -> Iterator[TextIO]:
    """Every kind of line end is read as a line feed."""
    found = encoding or _encoding(path)
    if found != encoding and found == "cp1252":
        notices.warn(
            f"{path} is not UTF-8, and is read as Windows-1252. If it is not, name its encoding or save it as UTF-8."
        )
    try:
        with path.open(encoding=found, errors="surrogateescape") as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeError as error:
        raise Refusal(f"{path} is not {found} throughout ({error}). Save it as UTF-8.") from None
