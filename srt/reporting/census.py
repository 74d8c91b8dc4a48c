"""What has become of each distinct row, however often a run has drawn it."""

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from srt.options import Reason
from srt.selection.overrides import OVERRIDE
from srt.selection.tally import Tally


class Standing(IntEnum):
    """Of all the decisions on a row, the last of the highest standing is its outcome."""

    PASSED_OVER = 0
    FAULTY = 1
    SETTLED = 2  # it was trained on, or a person or the teacher has ruled against it

    @classmethod
    def of(cls, reason: Reason, cause: str | None) -> "Standing":
        if reason.is_kept or reason == Reason.CORRECTED or cause == OVERRIDE:
            return cls.SETTLED
        return cls.FAULTY if reason.is_fault else cls.PASSED_OVER


class Outcome(NamedTuple):
    reason: Reason
    cause: str | None

    @classmethod
    def of(cls, reason: str, cause: str | None) -> "Outcome":
        """Only causes in our own words are counted: a rule's could be anything, even a sample's text."""
        return cls(Reason(reason), cause if reason == Reason.MISALIGNED or cause == OVERRIDE else None)


@dataclass
class Counts:
    outcomes: Counter[Outcome] = field(default_factory=Counter)  # of distinct rows, as they were given
    repeats: int = 0
    rewritten: int = 0  # distinct rows whose rewrite was trained on
    candidates: int = 0  # a row counts again in each epoch, and so does its rewrite
    candidates_kept: int = 0

    def rows(self, *reasons: Reason) -> int:
        return sum(count for outcome, count in self.outcomes.items() if outcome.reason in reasons)


class Census:
    """The counts, kept up from the log's lines in three bytes a row."""

    def __init__(self) -> None:
        self.counts = Counts()
        self._known: list[Outcome] = []
        self._outcomes = Tally()  # each row's position in `_known`, from 1
        self._repeats, self._rewritten = Tally(), Tally()

    def __contains__(self, index: int) -> bool:
        return bool(self._outcomes[index])

    def add(self, decision: dict[str, Any]) -> None:
        counts, index = self.counts, decision["index"]
        outcome = Outcome.of(decision["reason"], decision.get("cause"))
        counts.candidates += 1
        counts.candidates_kept += outcome.reason.is_kept
        if decision["origin"] == "original":
            self._note(index, outcome)
        elif outcome.reason.is_kept:
            counts.rewritten += _is_new(self._rewritten, index)
        if decision.get("duplicate_of") is not None:
            counts.repeats += _is_new(self._repeats, index)

    def _note(self, index: int, outcome: Outcome) -> None:
        if index in self:
            earlier = self._known[self._outcomes[index] - 1]
            if Standing.of(*outcome) < Standing.of(*earlier):
                return
            self.counts.outcomes[earlier] -= 1
        if outcome not in self._known:
            self._known.append(outcome)
        self._outcomes[index] = self._known.index(outcome) + 1
        self.counts.outcomes[outcome] += 1


def _is_new(seen: Tally, index: int) -> bool:
    seen.add(index)
    return seen[index] == 1
