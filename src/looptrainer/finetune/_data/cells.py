"""Read one cell of a row: as text, as a list, or as the JSON or Python literal that a CSV file has in its place."""

from __future__ import annotations

import ast
import datetime
import decimal
import json
import math
import re
from typing import Any

from looptrainer.finetune._data.json_rows import parsed
from looptrainer.finetune._data.records import Number, RowError, check_size

_BEGINS_A_LIST = re.compile(r"""\s*\[\s*[\[\]{"']""")
# NumPy prints an array's items with no comma between them. The first alternative steps over strings.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?|(?<=\})\s+(?=\{)""")
_TRUTH = {
    **dict.fromkeys(("true", "1", "1.0", "yes"), True),
    **dict.fromkeys(("false", "0", "0.0", "no"), False),
}


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def truth(value: Any) -> bool | None:
    """What a flag says, however it is spelt, or `None` if it is no flag."""
    return _TRUTH.get(str(value).strip().lower())


def text(value: Any, role: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, (str, int, float, decimal.Decimal, datetime.date, datetime.time)):
        raise RowError(f"the {role} is not text but {value!r:.60}. Make it text, or map another column.")
    try:
        return str(value).encode().decode()
    except UnicodeError as error:
        near = str(value)[max(error.start - 20, 0) : error.start + 20]  # type: ignore[attr-defined]
        raise RowError(
            f"the {role} has a broken character, in {near!a}. Save the file as UTF-8, or set encoding."
        ) from None


def text_or_json(value: Any, role: str) -> str:
    """An object, or a list of them, is written as JSON."""
    is_object = isinstance(value, dict) or (isinstance(value, list) and all(isinstance(x, dict) for x in value))
    return text(_as_json(value) if is_object else value, role)


def _as_json(value: Any) -> str:
    """As `json.dumps`, but a number stays as it was spelt."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(str(key))}: {_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return value if isinstance(value, Number) else json.dumps(value, ensure_ascii=False, default=str)


def _with_comma(found: re.Match[str]) -> str:
    string, gap = found.groups("")
    return string if string and not gap else f"{string},"


def literal(cell: str) -> Any:
    """Parse a cell that holds JSON, or a list or a dict as pandas writes it."""
    try:
        value = parsed(cell)
    except RowError as not_json:
        try:
            value = ast.literal_eval(_STRING_OR_GAP.sub(_with_comma, cell.strip()))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise not_json from None
    check_size(value)
    return value


def listed(value: Any) -> list[Any]:
    """The value as a list. A string may spell one."""
    if isinstance(value, str) and _BEGINS_A_LIST.match(value):
        value = literal(value)
    if is_empty(value):
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def for_template(value: Any) -> Any:
    """Nested values with their numbers parsed, and their texts checked."""
    if isinstance(value, dict):
        return {key: for_template(item) for key, item in value.items()}
    if isinstance(value, list):
        return [for_template(item) for item in value]
    if isinstance(value, Number):
        return int(value) if value.lstrip("-").isdigit() and len(value) < 100 else float(value)
    return text(value, "text") if isinstance(value, str) else value
