"""Find the data files among the names given, and tell from a file's name which split it belongs to."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from looptrainer._utils.errors import UsageError, nearest
from looptrainer._utils.logging import OnceLogger
from looptrainer.finetune._layout import RECORD, is_written_by_job

JSON, TABLE, DOCUMENT = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv", ".tab"), (".txt", ".md", ".markdown")
PARQUET, EXCEL = (".parquet",), (".xlsx", ".xlsm")
SUFFIXES = (*JSON, *TABLE, *DOCUMENT, *PARQUET, *EXCEL)
# In order of preference.
EVAL_SPLITS = ("eval", "evaluation", "validation", "valid", "val", "dev", "holdout", "heldout", "test", "testing")
_KINDS = "JSONL, JSON, CSV, TSV, Parquet, Excel, text or Markdown"
_UNREADABLE = (
    ".pdf",
    ".doc",
    ".docx",
    ".odt",
    ".rtf",
    ".html",
    ".xml",
    ".xls",
    ".ods",
    ".gz",
    ".zip",
    ".zst",
    ".bz2",
    ".xz",
    ".rst",
    ".arrow",
)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|changelog|requirements|notice|dataset_infos?)\b", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MOST_NAMED = 5


def split_of(*names: str) -> str:
    """`faq_test`, `testSet` and `dev-0001` name an evaluation split, and `latest` doesn't."""
    words = (
        word.lower() for name in names for word in _WORD.findall(re.sub(r"(?i)(hold|held)\W?_?out", " holdout ", name))
    )
    return next(
        (word for each in words if (word := re.sub("^dev(?=test)|(set|data|s)$", "", each)) in EVAL_SPLITS), "train"
    )


def listing(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:_MOST_NAMED])) + (
        f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    )


def data_files(path: Path, excluded: Sequence[Path], log_once: OnceLogger) -> list[Path]:
    """The file itself, or a folder's files but for the `excluded` ones and all that jobs have written."""
    if path.is_dir():
        return _in_folder(path, excluded, log_once)
    if not path.exists():
        beside = (file.name for file in path.parent.glob("*"))
        raise UsageError(f"There is no file {path}.{nearest(path.name, beside)}")
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        raise UsageError(f"{path} is not a {_KINDS} file by its name. Rename it, or export it as one.")
    return [path]


def _in_folder(folder: Path, excluded: Sequence[Path], log_once: OnceLogger) -> list[Path]:
    found, passed_over = [], []
    for file in sorted(_walk(folder, excluded)):
        suffix = file.suffix.lower()
        if file.is_dir() or suffix in _UNREADABLE or (suffix in SUFFIXES and _ABOUT_THE_DATA.match(file.name)):
            passed_over.append(file)
        elif suffix in SUFFIXES and file.is_file() and not _is_this_commands_output(file):
            found.append(file)
    if not found:
        raise UsageError(f"{folder} has no {_KINDS} file to train on. Name one, or a folder that has some.")
    if passed_over:
        log_once.warn(f"These files are not read as data: {listing(passed_over)}.")
    return found


def _walk(top: Path, excluded: Sequence[Path]) -> Iterator[Path]:
    for name, folders, files in os.walk(top):
        folder = Path(name)
        # A model or another run may lie among the data. The data may also lie in a run's own folder.
        is_model = "config.json" in files and any(file.endswith((".safetensors", ".bin")) for file in files)
        is_run = RECORD in files or "launch.json" in files or "pyvenv.cfg" in files
        if folder != top and (is_model or is_run):
            folders.clear()
            continue

        def is_data(entry: str, folder: Path = folder, has_output: bool = is_run or is_model) -> bool:
            is_hidden = entry.startswith((".", "~$"))  # The second is Excel's mark for an open file.
            return (
                not is_hidden
                and not (has_output and is_written_by_job(entry))
                and (folder / entry).resolve() not in excluded
            )

        folders[:] = filter(is_data, folders)
        yield from (folder / each for each in folders if (folder / each).is_symlink())  # These are not entered.
        yield from (folder / file for file in filter(is_data, files))


def _is_this_commands_output(file: Path) -> bool:
    """As in `looptrainer finetune MODEL . > log.txt`."""
    with suppress(OSError):
        return any(os.path.samestat(file.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False
