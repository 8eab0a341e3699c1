"""Keep tokenized examples in an Arrow file, so that memory doesn't grow with the data."""

from __future__ import annotations

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from looptrainer.finetune._data.collators import IGNORED
from looptrainer.finetune._data.tokens import Encoded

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
        "rejected": _NUMBERS,  # For DPO, the other answer to the same prompt.
        "good": pa.bool_(),  # For KTO, the verdict.
    }
)
# For each example: a hash of all that training depends on, one that its duplicates share, and three counts.
INDEX = np.dtype([("hash", "<u8"), ("group", "<u8"), ("length", "<i4"), ("trained", "<i4"), ("pictures", "<i4")])
_EXAMPLES, _INDEX_FILE = "examples.arrow", "index.npy"
Chunk = tuple[Any, NDArray[Any]]


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def as_chunk(rows: Iterable[Encoded]) -> Chunk:
    """Their examples as an Arrow batch, with its part of the index."""
    examples, index = [], []
    for row in rows:
        for example in row.examples:
            labels, sums = example["labels"], array("q", [image["sum"] for image in example["images"]]).tobytes()
            preference = example.get("rejected", [example["good"]] if "good" in example else [])
            own = _hash(array("i", example["input_ids"] + labels + preference).tobytes() + sums)
            # Texts that differ only in case and spacing are duplicates.
            group = _hash("".join((row.opening or example["text"]).casefold().split()).encode() + sums)
            index.append((own, group, example["length"], len(labels) - labels.count(IGNORED), len(example["images"])))
            examples.append(example)
    return pa.RecordBatch.from_pylist(examples, _SCHEMA), np.array(index, INDEX)


def write(folder: Path, chunks: Iterable[Chunk]) -> None:
    indices = [np.empty(0, INDEX)]
    with pa.ipc.new_stream(str(folder / _EXAMPLES), _SCHEMA) as writer:
        for batch, index in chunks:
            if len(index):
                writer.write_batch(batch)
                indices.append(index)
    np.save(folder / _INDEX_FILE, np.concatenate(indices))


class ExampleStore:
    """The examples in a folder that `write` has filled, or those of them at the ascending `positions`.

    Attributes:
        index: One entry of `INDEX` for each.
    """

    def __init__(self, folder: Path, positions: NDArray[Any] | None = None) -> None:
        self.folder, self._positions = folder, positions
        index = np.load(folder / _INDEX_FILE, allow_pickle=False)
        self.index: NDArray[Any] = index if positions is None else index[positions]

    def select(self, chosen: NDArray[np.bool_]) -> ExampleStore:
        positions = np.flatnonzero(chosen)
        return ExampleStore(self.folder, positions if self._positions is None else self._positions[positions])

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        start = 0
        with pa.OSFile(str(self.folder / _EXAMPLES)) as file:
            for batch in pa.ipc.open_stream(file):
                wanted, end = batch, start + len(batch)
                if (positions := self._positions) is not None:
                    wanted = batch.take(positions[slice(*np.searchsorted(positions, [start, end]))] - start)
                start = end
                yield from wanted.to_pylist()

    @property
    def digest(self) -> str:
        """A hash of the tokens, labels and pictures."""
        return hashlib.sha256(self.index["hash"].tobytes()).hexdigest()

    def digest_of_format_1(self) -> str:
        """As `digest`, in the way that `finetune.json` of format 1 has it."""
        digest = hashlib.sha256()
        for row in self:
            digest.update(json.dumps([row["input_ids"], row["labels"], [i["sum"] for i in row["images"]]]).encode())
        return digest.hexdigest()

    def copy_to(self, folder: Path, most: int) -> None:
        """Write up to `most` examples, evenly spread, to a new folder."""
        folder.mkdir()
        spread = self.spread(most)
        write(
            folder,
            ((pa.RecordBatch.from_pylist([row], _SCHEMA), spread.index[n : n + 1]) for n, row in enumerate(spread)),
        )

    def spread(self, most: int) -> ExampleStore:
        return self.select(np.isin(np.arange(len(self)), np.linspace(0, len(self) - 1, min(most, len(self))).round()))

    def picture_paths(self) -> Iterator[str]:
        if self.index["pictures"].any():
            yield from (image["path"] for row in self for image in row["images"] if image["path"])

    def dataset(self, pack_to: int | None = None, in_memory: bool = False) -> datasets.Dataset:
        """A memory-mapped dataset of the examples. With `pack_to`, they are packed to that length in a new file."""
        dataset = datasets.Dataset.from_file(str(self.folder / _EXAMPLES), in_memory=in_memory)
        dataset = dataset if self._positions is None else dataset.select(self._positions, keep_in_memory=True)
        if pack_to is None:
            return dataset if self.index["pictures"].any() else dataset.remove_columns("images")
        from trl.data_utils import pack_dataset  # TRL is slow to import, and a dry run needs it only to pack.

        return pack_dataset(dataset.select_columns(["input_ids", "labels"]), pack_to, "bfd")
