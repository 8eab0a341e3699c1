"""Resolve the names given as data (files, folders or Hub datasets) into splits, each a list of tables."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import datasets

from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.text import opened
from looptrainer.finetune._config import FinetuneConfig, as_tuple
from looptrainer.finetune._data import excel_rows, files, formats
from looptrainer.finetune._data.arrow_rows import dataset_records, parquet_records
from looptrainer.finetune._data.json_rows import JsonRows
from looptrainer.finetune._data.records import MOST_COLUMNS, Record, RowError
from looptrainer.finetune._data.table_rows import TableRows
from looptrainer.finetune._progress import ProgressChannel

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_CHARACTERS_AT_ONCE = 200_000
_BEGINS_JSON = re.compile(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:')


@dataclass(frozen=True)
class Table:
    """A file, a sheet or a split, all of whose rows have one format.

    Attributes:
        records: Reads it, and tells the logger that it is given what it has to say.
        identity: Gives something that changes whenever its rows do.
    """

    name: str
    records: Callable[[OnceLogger], Iterator[Record]]
    identity: Callable[[], Any]


class Source:
    """One data source: files, a folder of them, or a dataset that `datasets` loads.

    A folder is searched without the `excluded` files and folders.

    Attributes:
        splits: The names of its splits.
    """

    def __init__(
        self,
        names: Any,
        subset: str | None,
        excluded: Sequence[Path],
        config: FinetuneConfig,
        channel: ProgressChannel,
        log_once: OnceLogger,
    ) -> None:
        self._config, self._channel, self._log_once = config, channel, log_once
        given = as_tuple(names)
        paths = [Path(name).expanduser() for name in given]
        self.name = ", ".join(map(str, given))
        self._files: dict[str, list[Table]] = defaultdict(list)
        self._load: Callable[..., Any] | None = None
        if len(given) == 1 and (load := self._loader(given[0], paths[0], subset)):
            self._load = lambda **split: channel.download(partial(self._loaded, load, **split))
            loaded = self._load()
            self._loaded_splits = loaded if isinstance(loaded, dict) else {"train": loaded}
        elif subset is not None:
            raise UsageError(f"subset is for a Hub dataset or its folder, but {self.name} names files. Drop it.")
        else:
            found = {
                file.resolve(): (path, file) for path in paths for file in files.data_files(path, excluded, log_once)
            }
            for path, file in found.values():
                self._add(file, (*file.relative_to(path).parts[:-1], file.stem))
        self.splits = list(map(str, self._files or self._loaded_splits))
        self.is_one_file = len(paths) == 1 and paths[0].is_file()

    @property
    def is_files(self) -> bool:
        return bool(self._files)

    def tables(self, split: str) -> list[Table]:
        if self._files and all(name in self._files for name in split.split("+")):
            return [table for name in split.split("+") for table in self._files[name]]
        # A split may be an expression, such as train[:100].
        if self._load is None or not (split in self.splits or re.search(r"[\[+]", split)):
            raise UsageError(f"{self.name} has no split {split!r}. Name one of {', '.join(self.splits)}.")
        dataset = self._loaded_splits[split] if split in self.splits else self._load(split=split)
        name = f"{self.name} ({split})"

        def identity() -> Any:
            saved = [Path(each["filename"]).stat() for each in dataset.cache_files]
            return dataset._fingerprint, Path.cwd(), [(each.st_size, each.st_mtime_ns) for each in saved]

        return [Table(name, lambda _: dataset_records(dataset, name), identity)]

    def _loader(self, name: Any, path: Path, subset: str | None) -> Callable[..., Any] | None:
        if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
            return partial(datasets.load_from_disk, str(path))
        on_hub = not path.exists() and isinstance(name, str) and _HUB_NAME.fullmatch(name)
        if (on_hub and path.suffix.lower() not in files.SUFFIXES) or (subset is not None and path.is_dir()):
            return partial(datasets.load_dataset, name if on_hub else str(path), subset, token=self._config.hub_token)
        return None

    def _loaded(self, load: Callable[..., Any], **split: str) -> Any:
        try:
            return load(**split)
        except Exception as error:  # The Hub's client and each reader raise their own types.
            local = "" if Path(self.name).exists() else "is no file or folder here, and "
            raise UsageError(f"{self.name} {local}can't be loaded as a dataset: {error}") from error

    # Files

    def _add(self, file: Path, names: Sequence[str]) -> None:
        """`names` are the file's and those of its subfolders, any of which may name its split."""
        identity = partial(self._identity, file)
        if file.suffix.lower() not in files.EXCEL:
            self._files[files.split_of(*names)].append(Table(str(file), partial(self._read, file), identity))
            return
        sheets = excel_rows.sheets(file, self._known)
        if not sheets:
            raise UsageError(f"{file} has no rows. Was it saved whole?")
        # If no sheet fits, reading the first says what its columns are.
        used = [title for title, fits in sheets.items() if fits] or list(sheets)[:1]
        if others := [title for title in sheets if title not in used]:
            self._log_once.warn(f"{file}: these sheets are hidden or of no known format: {files.listing(others)}.")
        for title in used:
            split = files.split_of(*names, *([title] if len(used) > 1 else []))
            read = partial(excel_rows.sheet_records, file, title, self._known)
            self._files[split].append(Table(f"{file}, sheet {title}", partial(_unlogged, read), identity))

    def _known(self, names: Sequence[str]) -> int:
        return formats.known_columns(names[:MOST_COLUMNS], self._config)

    def _identity(self, path: Path) -> Any:
        digest = hashlib.blake2b()
        try:
            with path.open("rb") as file:
                while block := file.read(2**20):
                    self._channel.check()
                    digest.update(block)
        except OSError as error:
            raise _unreadable(path, error) from error
        return digest.hexdigest(), path.resolve().parent  # Pictures are looked for in that folder.

    def _read(self, path: Path, log_once: OnceLogger) -> Iterator[Record]:
        try:
            if path.suffix.lower() in files.PARQUET:
                yield from parquet_records(path)
                return
            with opened(path, self._config.encoding, log_once) as file:
                yield from self._text_records(path, file, log_once)
        except OSError as error:
            raise _unreadable(path, error) from error

    def _text_records(self, path: Path, file: TextIO, log_once: OnceLogger) -> Iterator[Record]:
        suffix, folder = path.suffix.lower(), path.resolve().parent
        if suffix == ".txt":  # Excel saves a table as "Unicode text" under this suffix.
            start, first = file.tell(), file.readline(_CHARACTERS_AT_ONCE)
            file.seek(start)
            is_table = "\t" in first and self._known(first.split("\t")) > 0
            suffix = ".tsv" if is_table else ".jsonl" if _BEGINS_JSON.match(first) else suffix
        if suffix in files.DOCUMENT:
            yield from _document_records(path, file, (self._config.columns or {}).get("text") or "text")
            return
        rows = JsonRows(file) if suffix in files.JSON else TableRows(file, self._known)
        try:
            for number, values in enumerate(rows, 1):
                # A JSON array may be all on one line.
                row = f", row {number}" if rows.line < number else ""
                yield Record(values, f"{path}, line {rows.line}{row}", folder)
        except RowError as error:
            raise error.at(f"{path}, line {rows.line}") from None
        if isinstance(rows, TableRows) and rows.skipped:
            log_once.info(f"{path}: the lines above the header are not used.")


def _unlogged(read: Callable[[], Iterator[Record]], log_once: OnceLogger) -> Iterator[Record]:
    return read()


def _unreadable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"{path} can't be read: {error.strerror or error}.")


def _document_records(path: Path, file: TextIO, column: str) -> Iterator[Record]:
    """A document is one row. A long one is read in parts that end with a line."""

    def part() -> str:
        return file.read(_CHARACTERS_AT_ONCE) + file.readline(_CHARACTERS_AT_ONCE)

    text, line = part(), 1
    while True:
        following = part()
        is_last = not following.strip() and len(following) < _CHARACTERS_AT_ONCE
        yield Record(
            {column: text.rstrip() if is_last else text}, f"{path}, line {line}", path.parent, continues=not is_last
        )
        if is_last:
            return
        text, line = following, line + text.count("\n")
