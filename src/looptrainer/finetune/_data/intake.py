"""Read a split into a store, and account for every row that doesn't get there."""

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
from looptrainer.finetune._data.records import Empty, Fault, Record
from looptrainer.finetune._data.sources import Table
from looptrainer.finetune._data.store import Store
from looptrainer.finetune._data.tokens import Encoder
from looptrainer.finetune._progress import Line

_MOST_LOST, _NAMED, _ROWS_PER_REPORT = 0.3, 3, 1000


def counted(count: int, thing: str = "row") -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


class Intake:
    """Of one split.

    Attributes:
        formats: Those found, in order.
        read, empty, cut_off, cut: Rows in all; dropped as empty; dropped as `max_length` leaves nothing to learn;
            and shortened.
    """

    def __init__(
        self, encoder: Encoder, config: FinetuneConfig, longest: int, line: Line, log_once: OnceLogger
    ) -> None:
        self._encoder, self._config, self._longest, self._line, self._log_once = (
            encoder,
            config,
            longest,
            line,
            log_once,
        )
        self.formats: list[str] = []
        self.read = self.empty = self.cut_off = self.cut = self._fullest = 0
        self._empties: list[str] = []
        self._first_cut_off = ""
        self._needed: Counter[int] = Counter()

    def store(self, tables: Sequence[Table], path: Path) -> Store:
        return Store(path, (row for table in tables for row in self._rows(table)))

    def _rows(self, table: Table) -> Iterator[dict[str, Any]]:
        found = None
        self._line.publish(message=f"Reading {table.name}")
        for record in table.records():
            self._line.check()
            self.read += 1
            if self.read % _ROWS_PER_REPORT == 0:
                self._line.publish(message=f"Reading {table.name}: {counted(self.read)}")
            try:
                found = found or self._detect(table, record)
                encoded = self._encoder.encode(example(found.by_role(record.values), record.folder))
            except Empty as reason:
                self.empty += 1
                self._empties += [f"{record.where}: {reason}"] * (self.empty <= _NAMED)
                continue
            except Fault as fault:
                raise fault.at(record.where) from fault.__cause__
            self._fullest = max(self._fullest, encoded.length)
            if encoded.needed > self._longest:
                self.cut_off, self._first_cut_off = self.cut_off + 1, self._first_cut_off or record.where
                self._needed[encoded.needed] += 1
                continue
            self.cut += encoded.length > self._longest
            yield encoded.row
        if found is None:
            raise UsageError(f"{table.name} has no rows. Was it saved whole?")

    def _detect(self, table: Table, record: Record) -> formats.Format:
        found = formats.detect(record.values, self._config.columns or {})
        used = found.columns(record.values)
        roles = ", ".join(f"{role}={name!r:.40}" for role, name in used.items())
        unused = ", ".join(f"{name!r:.40}" for name in record.values if name not in used.values())
        self._log_once.info(
            f"{table.name} is read as {found.name}: {roles}{'; not used: ' * bool(unused)}{unused:.200}."
        )
        self.formats += [found.name] * (found.name not in self.formats)
        return found

    def account(self, purpose: str) -> None:
        """Raise if too much was lost, and else say what was."""
        empties = "; ".join(self._empties) + "; and more" * (self.empty > _NAMED)
        if self.empty > _MOST_LOST * self.read and (self.empty > 1 or self.read == 1):
            raise UsageError(
                f"{self.empty:,} of {counted(self.read)} for {purpose} are empty ({empties}). "
                "Are the right columns used? If so, remove those rows."
            )
        if self.cut_off > _MOST_LOST * (self.read - self.empty):
            raise UsageError(
                f"At max_length={self._longest}, {self.cut_off:,} of {counted(self.read - self.empty)} for {purpose} "
                f"are cut off before their answer (first: {self._first_cut_off}). With max_length={self._fullest} "
                f"every row fits, and from {max(self._needed)} each has something to learn."
            )
        if self.empty:
            self._log_once.warn(f"Dropped {counted(self.empty)} for {purpose} as empty ({empties}).")
        if self.cut_off:
            self._log_once.warn(
                f"Dropped {counted(self.cut_off)} for {purpose} that max_length={self._longest} cuts off before the "
                f"answer (first: {self._first_cut_off})."
            )
        if self.cut:
            self._log_once.warn(
                f"Shortened {counted(self.cut)} for {purpose} to {self._longest} tokens, from up to {self._fullest}."
            )
