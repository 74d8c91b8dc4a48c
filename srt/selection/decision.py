"""A row as it is weighed, and what is decided about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from srt.data.sample import Sample
from srt.options import Reason
from srt.scoring.estimates import Glance
from srt.scoring.scores import Scores
from srt.scoring.turns import Turn
from srt.selection.gate import Inspection


@dataclass(frozen=True, eq=False)
class Candidate:
    """A row in a window, as the student sees it now.

    Attributes:
        sample: The row, with its `index`, `row`, `messages`, `instruction` and `response`.
        scores: Its IFD, r-IFD and losses.
        estimated: Whether those scores are estimates.
        times_trained: How often the run has trained on it.
    """

    sample: Sample
    scores: Scores
    estimated: bool = False
    times_trained: int = 0
    turns: tuple[Turn, ...] = ()
    glance: Glance | None = None
    inspection: Inspection = field(default_factory=Inspection)

    @property
    def junk_probability(self) -> float:
        """How likely the most suspicious check finds it to be faulty."""
        return self.inspection.junk_probability

    @property
    def is_unread(self) -> bool:
        """Whether it has answers, and the student has yet to read any of them in their context."""
        return bool(self.turns) and not len(self.turns[0].losses)

    @property
    def is_whole(self) -> bool:
        return all(turn.is_whole for turn in self.turns)

    @property
    def surprise(self) -> float:
        """How much less likely its answers are than the student expected, in units of their noise."""
        read = [turn.surprise for turn in self.turns if len(turn.losses)]
        return max((float(each.sum() / len(each) ** 0.5) for each in read), default=0.0)

    @property
    def doubt(self) -> float:
        """What orders the teacher's queue: the checks first, and surprise where they have nothing to say."""
        return 20 * self.junk_probability + self.surprise


class Policy(Protocol):
    def __call__(self, candidates: Sequence[Candidate]) -> Sequence[float | None]:
        """A priority for each row that passed the gate. The highest are trained on, and None never is."""


class Rule(Protocol):
    def __call__(self, sample: Sample, /) -> str | None:
        """None for a good row, or else a word for its fault."""


@dataclass(frozen=True, eq=False)
class Decision:
    candidate: Candidate
    reason: Reason
    cause: str | None = None  # what decided a rejection
    evidence: float | None = None  # the number that it decided by
    weight: float = 0.0
    has_place: bool = False  # it is trained on, however the others rank
    group: str | None = None
    duplicate_of: int | None = None

    @property
    def sample(self) -> Sample:
        return self.candidate.sample

    @property
    def is_kept(self) -> bool:
        return self.reason.is_kept

    def rejected(self, reason: Reason, cause: str, evidence: float | None = None) -> Self:
        return replace(self, reason=reason, cause=cause, evidence=evidence, weight=0.0, has_place=False)
