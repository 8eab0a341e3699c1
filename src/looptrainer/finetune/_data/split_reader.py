"""Read a split into an `ExampleStore`, and report the rows that are dropped or truncated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import OnceLogger
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data import formats
from looptrainer.finetune._data.conversations import example
from looptrainer.finetune._data.records import EmptyRow, Record, RowError
from looptrainer.finetune._data.sources import Table
from looptrainer.finetune._data.store import ExampleStore
from looptrainer.finetune._data.tokens import Encoder
from looptrainer.finetune._progress import ProgressChannel

_MAX_DROPPED_SHARE, _MAX_ROWS_NAMED, _ROWS_PER_REPORT = 0.3, 3, 1000


def counted(count: int, thing: str = "row") -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


class SplitReader:
    """Reads and tokenizes one split, and counts what happens to its rows.

    Attributes:
        formats: The formats found, in order.
        read: The number of rows read.
        empty: Those dropped as empty.
        dropped_truncated: Those dropped because `max_length` leaves nothing to learn.
        truncated: Those kept, but cut to `max_length`.
    """

    def __init__(
        self, encoder: Encoder, config: FinetuneConfig, longest: int, channel: ProgressChannel, log_once: OnceLogger
    ) -> None:
        self._encoder, self._config, self._longest = encoder, config, longest
        self._channel, self._log_once = channel, log_once
        self.formats: list[str] = []
        self.read = self.empty = self.dropped_truncated = self.truncated = self._longest_seen = 0
        self._empties: list[str] = []
        self._first_dropped_truncated = ""
        self._needed: Counter[int] = Counter()

    def store(self, tables: Sequence[Table], path: Path) -> ExampleStore:
        return ExampleStore(path, (row for table in tables for row in self._rows(table)))

    def _rows(self, table: Table) -> Iterator[dict[str, Any]]:
        found = None
        self._channel.publish(message=f"Reading {table.name}")
        for record in table.records():
            self._channel.check()
            self.read += 1
            if self.read % _ROWS_PER_REPORT == 0:
                self._channel.publish(message=f"Reading {table.name}: {counted(self.read)}")
            try:
                found = found or self._detect(table, record)
                encoded = self._encoder.encode(example(found.by_role(record.values), record.folder))
            except EmptyRow as reason:
                self.empty += 1
                if self.empty <= _MAX_ROWS_NAMED:
                    self._empties.append(f"{record.where}: {reason}")
                continue
            except RowError as error:
                raise error.at(record.where) from error.__cause__
            self._longest_seen = max(self._longest_seen, encoded.length)
            if encoded.needed > self._longest:
                self.dropped_truncated += 1
                self._first_dropped_truncated = self._first_dropped_truncated or record.where
                self._needed[encoded.needed] += 1
                continue
            if encoded.length > self._longest:
                self.truncated += 1
            yield encoded.row
        if found is None:
            raise UsageError(f"{table.name} has no rows. Was it saved whole?")

    def _detect(self, table: Table, record: Record) -> formats.Format:
        found = formats.detect(record.values, self._config.columns or {})
        used = found.columns(record.values)
        roles = ", ".join(f"{role}={name!r:.40}" for role, name in used.items())
        unused = ", ".join(f"{name!r:.40}" for name in record.values if name not in used.values())
        note = f"; not used: {unused:.200}" if unused else ""
        self._log_once.info(f"{table.name} is read as {found.name}: {roles}{note}.")
        if found.name not in self.formats:
            self.formats.append(found.name)
        return found

    def report_dropped(self, purpose: str) -> None:
        """Warn of dropped and truncated rows. Raise instead if too many were dropped."""
        empties = "; ".join(self._empties)
        if self.empty > _MAX_ROWS_NAMED:
            empties += "; and more"
        dropped, first = self.dropped_truncated, self._first_dropped_truncated
        if self.empty > _MAX_DROPPED_SHARE * self.read and (self.empty > 1 or self.read == 1):
            raise UsageError(
                f"{self.empty:,} of {counted(self.read)} for {purpose} are empty ({empties}). "
                "Are the right columns used? If so, remove those rows."
            )
        if dropped > _MAX_DROPPED_SHARE * (self.read - self.empty):
            raise UsageError(
                f"At max_length={self._longest}, {dropped:,} of {counted(self.read - self.empty)} for {purpose} "
                f"are cut off before their answer (first: {first}). With max_length={self._longest_seen} "
                f"every row fits, and from {max(self._needed)} each has something to learn."
            )
        if self.empty:
            self._log_once.warn(f"Dropped {counted(self.empty)} for {purpose} as empty ({empties}).")
        if dropped:
            self._log_once.warn(
                f"Dropped {counted(dropped)} for {purpose} that max_length={self._longest} cuts off before the "
                f"answer (first: {first})."
            )
        if self.truncated:
            self._log_once.warn(
                f"Shortened {counted(self.truncated)} for {purpose} to {self._longest} tokens, "
                f"from up to {self._longest_seen}."
            )
