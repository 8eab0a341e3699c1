"""Count what has happened to a split's rows, and report it before the job starts."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from looptrainer._utils.errors import UsageError
from looptrainer._utils.logging import OnceLogger

_MAX_DROPPED_SHARE, _MAX_ROWS_NAMED, _MAX_THINGS_NAMED = 0.3, 3, 20


def counted(count: int, thing: str = "row") -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


@dataclass
class Summary:
    """It is kept in the cache as JSON, so that a later start says the same.

    Attributes:
        read: The rows that were read. Those that were dropped are `empty`, `bad` or `too_long`.
        shortened, lost_answers: The chats whose last answers don't fit, and how many answers those are.
        avoided: The bad answers that are kept, for KTO.
        split_up: The rows that have become several examples.
        longest: The tokens of the longest chat.
        left_out: For each thing that rows hold and their examples don't, in words, the number of those rows.
        first_empty, first_too_long, verdicts: The first few such rows, and the columns that marked answers as bad.
        dropped_pictures: The files of the pictures in rows that were too long.
        formats: Those that were found, in order.
        messages: What reading had to say, each with whether it is a warning.
    """

    read: int = 0
    empty: int = 0
    bad: int = 0
    too_long: int = 0
    shortened: int = 0
    lost_answers: int = 0
    avoided: int = 0
    split_up: int = 0
    longest: int = 0
    left_out: dict[str, int] = field(default_factory=dict)
    first_empty: list[str] = field(default_factory=list)
    first_too_long: list[str] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)
    dropped_pictures: list[str] = field(default_factory=list)
    formats: list[str] = field(default_factory=list)
    messages: list[tuple[str, bool]] = field(default_factory=list)

    @property
    def good_per_bad(self) -> float:
        """Of the answers that KTO gets. It is 1 if all are of one kind."""
        good = self.read - self.empty - self.too_long - self.avoided
        return good / self.avoided if good and self.avoided else 1

    def add(self, later: Summary) -> None:
        for name in ("read", "empty", "bad", "too_long", "shortened", "lost_answers", "avoided", "split_up"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.longest = max(self.longest, later.longest)
        # Rows may each have keys of their own, so the rarest things are forgotten.
        self.left_out = dict((Counter(self.left_out) + Counter(later.left_out)).most_common(50 * _MAX_THINGS_NAMED))
        self.first_empty = (self.first_empty + later.first_empty)[:_MAX_ROWS_NAMED]
        self.first_too_long = (self.first_too_long + later.first_too_long)[:1]
        self.dropped_pictures += later.dropped_pictures
        self.verdicts = list(dict.fromkeys(self.verdicts + later.verdicts))

    def report(self, purpose: str, max_length: int, log_once: OnceLogger) -> None:
        """Warn of all that is not trained. Raise instead if that is too much of the data."""
        empties = "; ".join(self.first_empty) + ("; and more" if self.empty > _MAX_ROWS_NAMED else "")
        verdicts, usable = " or ".join(map(repr, self.verdicts)), self.read - self.empty - self.bad
        if self.empty > _MAX_DROPPED_SHARE * self.read and (self.empty > 1 or self.read == 1):
            raise UsageError(
                f"{self.empty:,} of {counted(self.read)} for {purpose} are empty ({empties}). "
                "Are the right columns used? If so, remove those rows."
            )
        if not usable:
            raise UsageError(f"{verdicts} marks every answer for {purpose} as bad. To train on them, --ignore it.")
        if self.too_long > _MAX_DROPPED_SHARE * usable:
            raise UsageError(
                f"At max_length={max_length}, {self.too_long:,} of {counted(usable)} for {purpose} are cut off before "
                f"their answer ends (first: {self.first_too_long[0]}). With max_length={self.longest} every row fits."
            )
        if self.empty:
            log_once.warn(f"Dropped {counted(self.empty)} for {purpose} as empty ({empties}).")
        if self.bad:
            log_once.warn(f"Dropped {counted(self.bad)} for {purpose} whose answer {verdicts} marks as bad.")
        if self.too_long:
            log_once.warn(
                f"Dropped {counted(self.too_long)} for {purpose} that max_length={max_length} cuts off before the "
                f"answer ends (first: {self.first_too_long[0]}). With max_length={self.longest} every row fits."
            )
        if self.shortened:
            log_once.warn(
                f"Shortened {counted(self.shortened, 'chat')} for {purpose} to the answers that fit "
                f"max_length={max_length}, which leaves out {counted(self.lost_answers, 'answer')}."
            )
        if self.split_up:
            log_once.info(f"Split {counted(self.split_up)} for {purpose} into several examples each.")
        if things := [f"{thing} ({counted(rows)})" for thing, rows in self.left_out.items()]:
            more = "; and more" if len(things) > _MAX_THINGS_NAMED else ""
            log_once.warn(f"Left out of the text for {purpose}: {'; '.join(things[:_MAX_THINGS_NAMED])}{more}.")
