"""One question to the teacher about one row, as it is stored and as it is logged."""

from dataclasses import dataclass
from typing import Any

from srt.data.sample import Row, Sample
from srt.options import Reason
from srt.reflection.protocol import Phase, Request, Verdict
from srt.scoring.scores import Scores
from srt.selection.checks import Cause


@dataclass
class Job:
    """It is stored, so that a resumed run can take it up again."""

    number: int
    index: int
    row: Row
    tokens: Row  # the row's ids and labels, as training sees them
    phase: Phase
    reason: str
    ifd: float | None
    rifd: float | None
    step: int
    is_follow_up: bool = False
    verdict: Verdict | None = None
    judged_step: int = 0
    judged_epoch: int = 0
    rewrite: dict[str, Any] | None = None
    cause: str | None = None
    released_step: int = 0  # for a suspect row, the step at which it stopped waiting

    def __post_init__(self) -> None:  # the store gives plain strings
        self.phase, self.verdict = Phase(self.phase), Verdict(self.verdict) if self.verdict else None

    @property
    def scores(self) -> Scores:
        """The row's, when it was sent."""
        return Scores(self.index, ifd=self.ifd, rifd=self.rifd)

    @property
    def corrects(self) -> bool:
        return bool(self.rewrite and self.rewrite.get("corrects"))

    @property
    def holds_row(self) -> bool:
        return self.reason == Reason.SUSPECT and not self.released_step

    @property
    def is_last_word(self) -> bool:
        """Whether asking again would only fetch the same stored reply, to no more effect. A review isn't a request."""
        has_no_rewrite = self.verdict is not None and not self.verdict.is_transient and self.rewrite is None
        return (
            has_no_rewrite and self.phase == Phase.RESPONSE and not (self.is_follow_up or self.reason == Reason.SUSPECT)
        )

    @property
    def is_contest(self) -> bool:
        """r-IFD can't weigh an answer that is known to be wrong or malformed: an echo has one that nothing can beat."""
        is_broken = self.reason in (Reason.VETOED, Reason.UNSCORABLE) or self.cause in set(Cause) - {Cause.UNRELATED}
        return self.phase == Phase.INSTRUCTION or not (self.corrects or is_broken)


@dataclass(eq=False)
class Trial:
    """A job in progress. Once it has a `new` sample, it waits for the student's verdict."""

    job: Job
    request: Request
    old: Sample
    new: Sample | None = None
    arrived: int = 0

    def outcome(self, verdict: Verdict, before: Scores | None = None, after: Scores | None = None) -> dict[str, Any]:
        """Its line in the log of rewrites."""
        job, request = self.job, self.request
        new = job.rewrite and {
            "instruction": job.rewrite["instruction"] or request.instruction,
            "response": job.rewrite["response"],
        }
        return {
            "index": job.index,
            "phase": job.phase,
            "reason": job.reason,
            "verdict": verdict,
            "corrects": job.corrects,
            "fault": verdict if verdict.is_fault else None,
            "before": {
                "instruction": request.instruction,
                "response": request.response,
                "scores": before and vars(before),
            },
            "after": new and new | {"scores": after and vars(after)},
            "row": self.new.row if self.new and verdict == Verdict.ACCEPTED else None,
        }
