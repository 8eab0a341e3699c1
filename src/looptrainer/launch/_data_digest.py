"""A digest of the training data, by which a resume notices that it has changed."""

from __future__ import annotations

import glob
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import set_seed
from transformers.trainer_utils import has_length

from looptrainer._checkpoint import manifest
from looptrainer._loss.side_effects import Snapshot
from looptrainer._utils.rng import fork_rng
from looptrainer.launch._tree import leaves

_MOST_BYTES, _ROWS_AT_ONCE, _MOST_LISTED_ROWS, _MOST_COMPUTED_ROWS = 2**31, 1000, 100_000, 512


def _spread(count: int, most: int) -> list[int]:
    return list(map(int, np.linspace(0, count - 1, min(count, most)).round()))


def _contents(value: Any) -> Iterator[bytes]:
    """An object of an unknown kind only counts by its class, as its repr may hold its address."""
    if isinstance(value, Mapping):
        for item in value.items():
            yield from _contents(item)
    elif isinstance(value, (list, tuple)) and not all(type(each) in (int, float, str) for each in value):
        for item in value:
            yield from _contents(item)
    elif is_dataclass(value):
        yield from _contents([getattr(value, each.name) for each in fields(value)])
    elif torch.is_tensor(value) and value.layout is torch.strided:
        yield (
            value.detach()
            .cpu()
            .clone(memory_format=torch.contiguous_format)
            .view(-1)
            .view(torch.uint8)
            .numpy()
            .tobytes()
        )
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != np.dtype(object):
        yield value.tobytes()
    else:
        yield repr(value if isinstance(value, (list, tuple, str, bytes, int, float)) else type(value).__name__).encode()


def _of_table(dataset: Any) -> Iterator[bytes]:
    """The stored rows of a `datasets.Dataset`, without any transform that is applied on reading."""
    table, starts = dataset.with_format("arrow"), range(0, len(dataset), _ROWS_AT_ONCE)
    for number in _spread(len(starts), max(len(starts) * _MOST_BYTES // max(dataset.data.nbytes, 1), 1)):
        for column in table[starts[number] : starts[number] + _ROWS_AT_ONCE].columns:
            yield from _contents(column.to_pylist())


def _of_rows(dataset: Any) -> Iterator[bytes]:
    """Reading a row may draw random numbers, so the generators are seeded first and put back afterwards."""
    (before := Snapshot()).add(None if isinstance(dataset, (list, tuple)) else dataset)
    try:
        with fork_rng(torch.device("cpu")):
            set_seed(0)
            most = _MOST_LISTED_ROWS if isinstance(dataset, (list, tuple)) else _MOST_COMPUTED_ROWS
            rows = (dataset[index] for index in _spread(len(dataset), most))
            parts = [hashlib.sha256(b"".join(_contents(row))).digest() for row in rows]
    finally:
        before.restore()
    return iter(parts)


def _of_files(node: Any) -> Iterator[bytes]:
    for _, value in leaves(node):
        names = [value, *sorted(set(glob.glob(value)) - {value})] if isinstance(value, str) else []
        for name in filter(os.path.isfile, names):
            yield f"{os.path.getsize(name)} {manifest.sampled_checksum(Path(name))}".encode()


def digest(dataset: Any, node: Any) -> str:
    """Data that can't be read twice alike, such as a stream, goes by the files that its `node` of the config names."""
    is_indexed = has_length(dataset) and not isinstance(dataset, torch.utils.data.IterableDataset)
    parts = _of_files(node)
    if "datasets" in sys.modules and isinstance(dataset, sys.modules["datasets"].Dataset):
        parts = _of_table(dataset)
    elif is_indexed and hasattr(dataset, "__getitem__"):
        rows = list(_of_rows(dataset))
        parts = iter(rows) if isinstance(dataset, (list, tuple)) or rows == list(_of_rows(dataset)) else parts
    found = hashlib.sha256(str(len(dataset) if is_indexed else None).encode())
    for part in parts:
        found.update(part)
    return found.hexdigest()[:32]
