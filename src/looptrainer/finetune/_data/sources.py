"""Resolve the names given as data (files, folders or Hub datasets) into splits, each a list of tables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from looptrainer._utils.errors import UsageError, nearest
from looptrainer._utils.logging import OnceLogger
from looptrainer._utils.text import opened
from looptrainer.finetune._config import FinetuneConfig, as_tuple
from looptrainer.finetune._data import formats
from looptrainer.finetune._data.json_rows import JsonRows
from looptrainer.finetune._data.records import Record, RowError
from looptrainer.finetune._data.table_rows import TableRows
from looptrainer.finetune._progress import ProgressChannel

EVAL_SPLITS = ("eval", "validation", "valid", "val", "test")
_JSON, _TABLE, _PARQUET = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv", ".tab"), (".parquet",)
_SUFFIXES = (*_JSON, *_TABLE, *_PARQUET)
_SPLIT = re.compile(rf"({'|'.join(EVAL_SPLITS)})([-_.]?\d.*)?", re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Table:
    """A file or a split, all of whose rows have one format."""

    name: str
    records: Callable[[], Iterator[Record]]


class Source:
    """One data source: files, a folder of them, or a dataset that `datasets` loads.

    Attributes:
        splits: The names of its splits.
    """

    def __init__(
        self, names: Any, subset: str | None, config: FinetuneConfig, channel: ProgressChannel, log_once: OnceLogger
    ) -> None:
        self._config, self._log_once = config, log_once
        given = as_tuple(names)
        paths = [Path(name).expanduser() for name in given]
        self.name = ", ".join(map(str, given))
        self._files: dict[str, list[Path]] = {}
        self._load: Callable[..., Any] | None = None
        if len(given) == 1 and (load := self._loader(given[0], paths[0], subset)):
            self._load = lambda **split: channel.download(partial(self._loaded, load, **split))
            loaded = self._load()
            self._loaded_splits = loaded if isinstance(loaded, dict) else {"train": loaded}
        elif subset is not None:
            raise UsageError(f"subset is for a Hub dataset or its folder, but {self.name} names files. Drop it.")
        else:
            self._files = _by_split(paths)
        self.splits = list(map(str, self._files or self._loaded_splits))

    @property
    def is_files(self) -> bool:
        return bool(self._files)

    def tables(self, split: str) -> list[Table]:
        if self._files and split in self._files:
            return [Table(str(path), partial(self._read, path)) for path in self._files[split]]
        # A split may be an expression, such as train[:100].
        if self._load is None or not (split in self.splits or re.search(r"[\[+]", split)):
            raise UsageError(f"{self.name} has no split {split!r}. Name one of {', '.join(self.splits)}.")
        dataset = self._loaded_splits[split] if split in self.splits else self._load(split=split)
        name = f"{self.name} ({split})"
        return [Table(name, partial(_dataset_records, dataset, name))]

    def _loader(self, name: Any, path: Path, subset: str | None) -> Callable[..., Any] | None:
        if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
            return partial(datasets.load_from_disk, str(path))
        on_hub = not path.exists() and isinstance(name, str) and _HUB_NAME.fullmatch(name)
        if (on_hub and path.suffix.lower() not in _SUFFIXES) or (subset is not None and path.is_dir()):
            return partial(datasets.load_dataset, name if on_hub else str(path), subset, token=self._config.hub_token)
        return None

    def _loaded(self, load: Callable[..., Any], **split: str) -> Any:
        try:
            return load(**split)
        except Exception as error:  # The Hub's client and each reader raise their own types.
            local = "" if Path(self.name).exists() else "is no file or folder here, and "
            raise UsageError(f"{self.name} {local}can't be loaded as a dataset: {error}") from error

    def _read(self, path: Path) -> Iterator[Record]:
        try:
            yield from _parquet_records(path) if path.suffix.lower() in _PARQUET else self._text_records(path)
        except OSError as error:
            raise UsageError(f"{path} can't be read: {error.strerror or error}.") from error

    def _text_records(self, path: Path) -> Iterator[Record]:
        with opened(path, self._config.encoding, self._log_once) as file:
            known, folder = partial(formats.known_columns, mapping=self._config.columns or {}), path.resolve().parent
            rows = JsonRows(file) if path.suffix.lower() in _JSON else TableRows(file, known)
            try:
                for number, values in enumerate(rows, 1):
                    # A JSON array may be all on one line.
                    row = f", row {number}" if rows.line < number else ""
                    yield Record(values, f"{path}, line {rows.line}{row}", folder)
            except RowError as error:
                raise error.at(f"{path}, line {rows.line}") from None
        if isinstance(rows, TableRows) and rows.skipped:
            self._log_once.info(f"{path}: the lines above the header are not used.")


def _by_split(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Files are for training, unless they or their subfolder are named for an evaluation split."""
    splits = defaultdict(list)
    for path in paths:
        for file in _files_in(path):
            names = (*file.relative_to(path).parts[:-1], file.stem)
            named = next(filter(None, map(_SPLIT.fullmatch, names)), None)
            splits[named[1].lower() if named else "train"].append(file)
    return dict(splits)


def _files_in(path: Path) -> list[Path]:
    kinds = "JSONL, JSON, CSV, TSV or Parquet"
    if path.is_dir():
        files = (file for file in sorted(path.rglob("*")) if file.suffix.lower() in _SUFFIXES and file.is_file())
        if not (shown := [f for f in files if not any(part.startswith(".") for part in f.relative_to(path).parts)]):
            raise UsageError(f"{path} has no {kinds} file. Name one, or a folder that has some.")
        return shown
    if not path.exists():
        beside = (file.name for file in path.parent.glob("*"))
        raise UsageError(f"There is no file {path}.{nearest(path.name, beside)}")
    if path.suffix.lower() not in _SUFFIXES or not path.is_file():
        raise UsageError(f"{path} is not a {kinds} file by its name. Rename it, or export it as one.")
    return [path]


def _parquet_records(path: Path) -> Iterator[Record]:
    number, folder = 0, path.resolve().parent
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            features = datasets.Features.from_arrow_schema(file.schema_arrow) if _has_features(file) else {}
            for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                for values in batch.to_pylist():
                    number += 1
                    yield Record(_with_class_names(values, features), f"{path}, row {number}", folder)
    except (pa.ArrowException, UnicodeError) as error:
        raise UsageError(f"{path}, row {number + 1}: this is not whole Parquet ({error}). Export it again.") from None


def _has_features(file: Any) -> bool:
    return b"huggingface" in (file.schema_arrow.metadata or {})


def _dataset_records(dataset: Any, name: str) -> Iterator[Record]:
    features, undecoded = dataset.features, datasets.Image(decode=False)
    for column, feature in features.items():  # Pictures stay undecoded, so that their bytes are kept.
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(column, undecoded)
        elif feature == datasets.List(datasets.Image()):
            dataset = dataset.cast_column(column, datasets.List(undecoded))
    for number, values in enumerate(dataset.with_format(None), 1):
        yield Record(_with_class_names(values, features), f"{name}, row {number}", Path.cwd())


def _with_class_names(values: dict[str, Any], features: Any) -> dict[str, Any]:
    for column, feature in features.items():
        if isinstance(feature, datasets.ClassLabel) and values[column] is not None:
            values[column] = feature.int2str(values[column]) if values[column] >= 0 else None
    return values
