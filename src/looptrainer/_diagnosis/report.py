"""`CheckReport`: what `LoopTrainer.check()` has found."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from looptrainer._utils.errors import printable

_WIDTH, _MOST_NAMES = 110, 4


class NotChecked(Exception):
    """Something can't be judged for this trainer. The message says why."""


@dataclass(frozen=True)
class Outcome:
    """The result of one check.

    Attributes:
        summary: What was measured, or why nothing was.
        problems: For each mistake, its cause and its fix.
        was_checked: False if this can't be judged for the trainer.
    """

    summary: str
    problems: Sequence[str] = ()
    was_checked: bool = True

    @property
    def status(self) -> Literal["ok", "PROBLEM", "not checked"]:
        return "PROBLEM" if self.problems else "ok" if self.was_checked else "not checked"


class CheckReport:
    """What `LoopTrainer.check()` has found. Print it for a table.

    Attributes:
        example: One row of the training data as text, with its trained tokens in `[[ ]]`; or `None`.
    """

    def __init__(self, outcomes: Mapping[str, Outcome], example: str | None) -> None:
        self._outcomes, self.example = dict(outcomes), example

    @property
    def ok(self) -> bool:
        """Whether no check has found a problem. See `not_checked` for those that could not be made."""
        return not self.problems

    @property
    def problems(self) -> list[str]:
        """Each mistake that was found: the check's name, the cause and the fix."""
        return [f"{name}: {problem}" for name, outcome in self._outcomes.items() for problem in outcome.problems]

    @property
    def not_checked(self) -> dict[str, str]:
        """The checks that can't be made for this trainer, each with the reason."""
        return {name: each.summary for name, each in self._outcomes.items() if each.status == "not checked"}

    def __repr__(self) -> str:
        def paragraph(start: str, text: str) -> str:
            indents = {"initial_indent": start, "subsequent_indent": " " * len(start)}
            return textwrap.TextWrapper(_WIDTH, break_on_hyphens=False, **indents).fill(text)  # type: ignore[arg-type]

        table = [paragraph(f"{name:14}{each.status:13}", each.summary) for name, each in self._outcomes.items()]
        example = [paragraph("Example: ", self.example)] if self.example else []
        problems = [paragraph(f"{number}. ", problem) for number, problem in enumerate(self.problems, 1)]
        return printable("\n\n".join(["\n".join(table), *example, *problems]))


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(str, names[:_MOST_NAMES])) + more
