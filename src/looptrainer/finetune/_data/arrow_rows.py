"""Stream rows from a Parquet file or a dataset of `datasets`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from looptrainer._utils.errors import UsageError
from looptrainer.finetune._data.records import MOST_CHARACTERS, MOST_COLUMNS, TOO_LONG, TOO_WIDE, Record

_ROWS_AT_ONCE, _BYTES_AT_ONCE, _MOST_PICTURE_BYTES = 64, 2**25, 2**26
# No real text shrinks this much. A column that has done so may hold one huge cell, or a large one in every row.
_SUSPECT_RATIO, _MOST_SUSPECT_BYTES = 200, 2**27


def parquet_records(path: Path) -> Iterator[Record]:
    number, folder = 0, path.resolve().parent
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            has_features = b"huggingface" in (file.schema_arrow.metadata or {})
            features = datasets.Features.from_arrow_schema(file.schema_arrow) if has_features else {}
            for batch in file.iter_batches(_rows_at_once(file, path), use_threads=False):
                for values in batch.to_pylist():
                    number += 1
                    yield Record(_cleaned(values, features), f"{path}, row {number}", folder)
    except (pa.ArrowException, UnicodeError) as error:
        raise UsageError(f"{path}, row {number + 1}: this is not whole Parquet ({error}). Export it again.") from None


def _rows_at_once(file: Any, path: Path) -> int:
    """From the file's metadata, which also shows rows that are past the limit before they are unpacked."""
    if len(file.schema_arrow) > MOST_COLUMNS:
        raise UsageError(f"{path}: {TOO_WIDE}")
    largest, first = 1, 1
    for group in map(file.metadata.row_group, range(file.metadata.num_row_groups)):
        for index in range(group.num_columns):
            column, rows = group.column(index), max(group.num_rows, 1)
            size, is_text = column.total_uncompressed_size, file.schema.column(index).logical_type.type != "NONE"
            is_suspect = size > _SUSPECT_RATIO * column.total_compressed_size
            most = 4 * MOST_CHARACTERS if is_text else _MOST_PICTURE_BYTES
            is_past_limit = size > most * rows or column.num_values > MOST_CHARACTERS * rows
            if is_past_limit or (is_suspect and size > _MOST_SUSPECT_BYTES):
                raise UsageError(f"{path}, in {column.path_in_schema!r:.60} from row {first}: {TOO_LONG}")
            # A value that is in a dictionary takes its space once, however many rows have it.
            is_repeated = is_suspect or column.dictionary_page_offset is not None
            dictionary = column.data_page_offset - (column.dictionary_page_offset or 0)
            share = 1 if is_suspect else dictionary / max(column.total_compressed_size, 1)
            largest = max(largest, size * min(share, 1) if is_repeated else size / rows)
        first += group.num_rows
    return int(min(max(_BYTES_AT_ONCE // largest, 1), _ROWS_AT_ONCE))


def dataset_records(dataset: Any, name: str) -> Iterator[Record]:
    features, undecoded = dataset.features, datasets.Image(decode=False)
    for column, feature in features.items():  # Pictures stay undecoded, so that their bytes are kept.
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(column, undecoded)
        elif feature == datasets.List(datasets.Image()):
            dataset = dataset.cast_column(column, datasets.List(undecoded))
    for number, values in enumerate(dataset.with_format(None), 1):
        yield Record(_cleaned(values, features), f"{name}, row {number}", Path.cwd())


def _cleaned(values: dict[str, Any], features: Any) -> dict[str, Any]:
    """With each class by its name."""
    for column, feature in features.items():
        if isinstance(feature, datasets.ClassLabel) and values[column] is not None:
            values[column] = feature.int2str(values[column]) if values[column] >= 0 else None
    return {column: _without_nulls(value) for column, value in values.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others, and fills them with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
