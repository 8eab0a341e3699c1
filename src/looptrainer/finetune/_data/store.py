"""Keep tokenized examples in an Arrow file, so that memory doesn't grow with the data."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from looptrainer.finetune._data.collators import IGNORED

_NUMBERS = pa.list_(pa.int32())
_PICTURE = pa.struct({"bytes": pa.binary(), "path": pa.string(), "size": _NUMBERS, "sum": pa.int64()})
_SCHEMA = pa.schema(
    {
        "input_ids": _NUMBERS,
        "labels": _NUMBERS,
        "length": pa.int32(),
        "text": pa.string(),
        "chat": pa.string(),
        "images": pa.list_(_PICTURE),
    }
)
_BYTES_AT_ONCE = 2**20


def _size(row: dict[str, Any]) -> int:
    pictures = sum(len(image["bytes"] or b"") for image in row["images"])
    return 500 + 16 * len(row["input_ids"]) + len(row["text"]) + len(row["chat"]) + pictures


class ExampleStore:
    """An Arrow file of examples. Construction writes `rows` to `path`.

    Attributes:
        lengths: How many rows have each length.
        labelled: The number of tokens with a label.
        digest: A hash of the tokens, labels and pictures, which is all that training depends on.
    """

    def __init__(self, path: Path, rows: Iterable[dict[str, Any]]) -> None:
        self._path = path
        self.lengths: Counter[int] = Counter()
        self.labelled, self.has_pictures = 0, False
        digest, waiting, size = hashlib.sha256(), [], 0
        with pa.ipc.new_stream(str(path), _SCHEMA) as writer:
            for row in rows:
                self.lengths[row["length"]] += 1
                self.labelled += len(row["labels"]) - row["labels"].count(IGNORED)
                self.has_pictures |= bool(row["images"])
                digest.update(json.dumps([row["input_ids"], row["labels"], [i["sum"] for i in row["images"]]]).encode())
                waiting.append(row)
                if (size := size + _size(row)) > _BYTES_AT_ONCE:
                    writer.write_batch(pa.RecordBatch.from_pylist(waiting, _SCHEMA))
                    waiting, size = [], 0
            if waiting:
                writer.write_batch(pa.RecordBatch.from_pylist(waiting, _SCHEMA))
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return self.lengths.total()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with pa.OSFile(str(self._path)) as file:
            for batch in pa.ipc.open_stream(file):
                yield from batch.to_pylist()

    def dataset(self, pack_to: int | None = None) -> datasets.Dataset:
        """A memory-mapped dataset of the rows. With `pack_to`, they are packed to that length in a new file."""
        dataset = datasets.Dataset.from_file(str(self._path))
        if pack_to is None:
            return dataset if self.has_pictures else dataset.remove_columns("images")
        from trl.data_utils import pack_dataset  # TRL is slow to import, and a dry run needs it only to pack.

        return pack_dataset(dataset.select_columns(["input_ids", "labels"]), pack_to, "bfd")

    def delete(self) -> None:
        self._path.unlink()
