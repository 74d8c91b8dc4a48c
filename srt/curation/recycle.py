"""The paper's offline pipeline: both phases over every row, judged by a frozen student."""

from collections import Counter
from dataclasses import dataclass

from datasets import Dataset

from srt.data.sample import OK, Row, Sample
from srt.reflection.calls import Dispatcher
from srt.reflection.checks import is_improvement
from srt.reflection.protocol import FAILED, OVER_BUDGET, Phase, Rewrite
from srt.reflection.teacher import Teacher, request_for
from srt.scoring.dataset import in_chunks
from srt.scoring.scores import Scorer, Scores

UNANSWERED = "unanswered"


@dataclass
class _Best:
    """The best version of a row so far."""

    sample: Sample
    scores: Scores
    has_new_response: bool = False
    is_unanswered: bool = False

    @property
    def outcome(self) -> str:
        faults = {
            "unscorable": self.scores.status != OK,
            UNANSWERED: self.is_unanswered,
            "not_improved": not self.has_new_response,
            "misaligned": (self.scores.ifd or 0) >= 1,
            "infeasible": (self.scores.rifd or 0) >= 1,
        }
        return next((fault for fault, applies in faults.items() if applies), "kept")


def recycle(data: Dataset, scorer: Scorer, reflection: Teacher, calls: Dispatcher) -> tuple[list[Row], Counter[str]]:
    """The rows to keep, and how many had each outcome."""
    kept: list[Row] = []
    outcomes: Counter[str] = Counter()
    for samples in in_chunks(data, scorer.encoder, "Recycling"):
        rows = [_Best(*each) for each in zip(samples, scorer.score(samples), strict=True)]
        _reflect(rows, Phase.INSTRUCTION, scorer, reflection, calls)
        _reflect(rows, Phase.RESPONSE, scorer, reflection, calls)
        outcomes.update(row.outcome for row in rows)
        kept += [row.sample.row for row in rows if row.outcome == "kept"]
    return kept, outcomes


def _reflect(rows: list[_Best], phase: Phase, scorer: Scorer, reflection: Teacher, calls: Dispatcher) -> None:
    asked = [
        (row, request)
        for row in rows
        if row.scores.status == OK
        and not row.is_unanswered
        and (request := request_for(row.sample, row.scores, phase, "recycled"))
    ]
    replies = dict(calls.answer_all([reflection.question(request) for _, request in asked]))
    trials = []
    for place, (row, request) in enumerate(asked):
        row.is_unanswered = replies[place].status in (FAILED, OVER_BUDGET)
        rewrite = reflection.read(replies[place], request)
        new = reflection.sample(row.sample, request, rewrite, scorer.encoder) if isinstance(rewrite, Rewrite) else None
        if isinstance(new, Sample):
            trials.append((row, new))
    for (row, new), scores in zip(trials, scorer.score([new for _, new in trials]), strict=True):
        if is_improvement(phase, row.scores, scores, scorer.student.rounding):
            row.sample, row.scores, row.has_new_response = new, scores, phase == "response"
