"""Read and tokenize the tables of one split."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import OnceLogger
from looptrainer.finetune._config import FinetuneConfig
from looptrainer.finetune._data import files, formats, preferences, store
from looptrainer.finetune._data.conversations import Example, ExampleBuilder
from looptrainer.finetune._data.records import BadAnswer, EmptyRow, Record, RowError, check_size
from looptrainer.finetune._data.sources import Table
from looptrainer.finetune._data.summary import Summary, counted
from looptrainer.finetune._data.tokens import Encoded, Encoder
from looptrainer.finetune._data.workers import in_parallel
from looptrainer.finetune._progress import ProgressChannel

_ROWS_PER_TASK, _PICTURES_PER_TASK, _BYTES_PER_TASK = 256, 8, 2**20
Task = tuple[list[formats.Format], list[Record]]  # A pair has two formats, one for each of its answers.


class _Recorder(OnceLogger):
    """Keeps its messages in a summary too."""

    def __init__(self, log_once: OnceLogger, summary: Summary) -> None:
        self._log_once, self._summary = log_once, summary

    def info(self, message: str) -> None:
        self._summary.messages.append((message, False))
        self._log_once.info(message)

    def warn(self, message: str) -> None:
        self._summary.messages.append((message, True))
        self._log_once.warn(message)


class SplitReader:
    def __init__(
        self, encoder: Encoder, config: FinetuneConfig, objective: str, channel: ProgressChannel, log_once: OnceLogger
    ) -> None:
        self._encoder, self._config, self._objective = encoder, config, objective
        self._builder = ExampleBuilder(config, keeps_bad=objective == "kto")
        self._channel, self._log_once = channel, log_once
        self._ignores_split = "split" in formats.ignored_names(config)

    def write(self, tables: Sequence[Table], folder: Path, first_rows: int | None) -> Summary:
        """Write the examples of all rows, or of each table's `first_rows`, to `folder`."""
        summary = Summary()
        log_once = _Recorder(self._log_once, summary)

        def chunks() -> Iterator[store.Chunk]:
            tasks = (task for table in tables for task in self._tasks(table, first_rows, summary, log_once))
            for chunk, own in in_parallel(self._encode, tasks):
                summary.add(own)
                yield chunk

        store.write(folder, chunks())
        return summary

    def _tasks(self, table: Table, first_rows: int | None, summary: Summary, log_once: OnceLogger) -> Iterator[Task]:
        found, records, size, most = None, list[Record](), 0, _ROWS_PER_TASK
        splits: set[bool] = set()
        self._channel.publish(message=f"Reading {table.name}")
        for number, record in enumerate(islice(table.records(log_once), first_rows), 1):
            self._channel.check()
            try:
                size += check_size(record.values)
                self._check_split_column(record, splits)
                if found is None:
                    found = self._detect(table, record, summary, log_once)
                    most = _PICTURES_PER_TASK if "image" in found[0].layout(record.values).roles else most
            except RowError as error:
                raise error.at(record.where) from None
            records.append(record)
            if len(records) == most or size > _BYTES_PER_TASK:
                yield found, records
                records, size = [], 0
                self._channel.publish(message=f"Reading {table.name}: {counted(number)}")
        if found is None:
            raise UsageError(f"{table.name} has no rows. Was it saved whole?")
        yield found, records

    def _check_split_column(self, record: Record, splits: set[bool]) -> None:
        """`splits` has, for the table's earlier rows, whether they are marked for training."""
        if isinstance(name := record.values.get("split"), str) and name.strip() and not self._ignores_split:
            splits.add(files.split_of(name) == "train")
        if len(splits) > 1:
            raise RowError(
                "the column 'split' marks some rows for training and some for evaluation. Put them into files of "
                "their own, or use them all with --ignore split."
            )

    def _detect(self, table: Table, record: Record, summary: Summary, log_once: OnceLogger) -> list[formats.Format]:
        config, objective = self._config, self._objective
        if objective == "auto" and preferences.pair_columns(list(record.values), config):
            raise preferences.HasPairs
        found = (
            preferences.pair_formats(record.values, config)
            if objective == "dpo"
            else [formats.detect(record.values, config)]
        )
        layout, name = found[0].layout(record.values), f"{'pairs of ' * (objective == 'dpo')}{found[0].name}"
        if objective == "kto" and "verdict" not in layout.roles:
            raise RowError("KTO needs a verdict on each answer. Name its column with --columns verdict=NAME.")
        used = [*layout.roles.items(), *(("context", name) for name in layout.contexts)]
        log_once.info(f"{table.name} is read as {name}: {', '.join(f'{role}={name!r:.40}' for role, name in used)}.")
        if name not in summary.formats:
            summary.formats.append(name)
        return found

    def _encoded(self, record: Record, found: list[formats.Format]) -> tuple[Example, Encoded]:
        examples = [self._builder.example(record, each) for each in found]
        first, *second = map(self._encoder.encode, examples)
        if self._objective == "kto":
            return examples[0], preferences.judged(first, examples[0].is_good)
        if not second:
            return examples[0], first
        # Each of a pair's two readings leaves the other's column out.
        used = {f"the column {name!r:.40}" for each in found for name in each.layout(record.values).roles.values()}
        examples[0].left_out = (examples[0].left_out | examples[1].left_out) - used
        return examples[0], preferences.paired(first, *second)

    def _encode(self, task: Task) -> tuple[store.Chunk, Summary]:
        """This may run in another process."""
        found, records = task
        summary, left_out, rows = Summary(read=len(records)), Counter[str](), list[Encoded]()
        for record in records:
            try:
                example, row = self._encoded(record, found)
                rows.append(row)
            except EmptyRow as reason:
                summary.empty += 1
                summary.first_empty.append(f"{record.where}: {reason}")
                continue
            except BadAnswer as column:
                summary.bad += 1
                summary.verdicts.append(str(column))
                continue
            except RowError as error:
                raise error.at(record.where) from error.__cause__
            left_out.update(example.left_out)
            summary.avoided += example.is_good is False and bool(row.examples)
            summary.split_up += len(row.examples) > 1
            summary.longest = max(summary.longest, row.length if example.text is None or len(found) > 1 else 0)
            if not row.examples:
                summary.too_long += 1
                summary.first_too_long.append(record.where)
                summary.dropped_pictures += [image["path"] for image in example.images if image["path"]]
            elif row.lost_answers:
                summary.shortened += 1
                summary.lost_answers += row.lost_answers
        summary.left_out = dict(left_out)
        return store.as_chunk(rows), summary
