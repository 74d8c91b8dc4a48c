"""The paper's offline pipeline: both phases over every row, judged by a frozen student."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from datasets import Dataset

from srt.data.sample import OK, Row, Sample, Status
from srt.reflection.calls import Dispatcher
from srt.reflection.protocol import Phase, Request, Verdict
from srt.reflection.teacher import Teacher, request_for
from srt.reflection.verdict import judge
from srt.scoring.dataset import in_chunks
from srt.scoring.scores import Scorer, Scores

KEPT = "kept"


@dataclass
class _Best:
    """The best version of a row so far, and what came of the last question about it."""

    sample: Sample
    scores: Scores
    verdict: Verdict | None = None

    def request(self, phase: Phase) -> Request | None:
        if self.verdict and self.verdict.is_transient:  # a rerun may yet change its instruction
            return None
        needs_an_answer = self.scores.status == Status.EMPTY_RESPONSE and phase == Phase.RESPONSE
        if self.scores.status != OK and not needs_an_answer:
            return None
        return request_for(self.sample, self.scores, phase, "recycled")

    @property
    def outcome(self) -> str:
        if self.verdict is None:
            return "not_rewritable" if self.scores.status == OK else "unscorable"
        if self.verdict != Verdict.ACCEPTED:
            return self.verdict
        return self.scores.published_fault or KEPT


@dataclass
class Recycled:
    """The rows to keep, and an account of all of them."""

    rows: list[Row] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)  # one for each row
    verdicts: dict[Phase, Counter[str]] = field(default_factory=lambda: {phase: Counter() for phase in Phase})

    @property
    def unanswered(self) -> int:
        """The rows that running again could mend."""
        return sum(self.outcomes[verdict] for verdict in Verdict if verdict.is_transient)

    @property
    def unreadable(self) -> int:
        """The rows whose stored reply holds no rewrite."""
        return sum(self.outcomes[verdict] for verdict in Verdict if verdict.is_fault and not verdict.is_transient)


def recycle(data: Dataset, scorer: Scorer, teacher: Teacher, calls: Dispatcher[int]) -> Recycled:
    result = Recycled()
    for samples in in_chunks(data, scorer.encoder, "Recycling"):
        rows = [_Best(*each) for each in zip(samples, scorer.score(samples), strict=True)]
        if not result.outcomes:
            requests = filter(None, (row.request(phase) for row in rows for phase in Phase))
            calls.announce([teacher.question(request) for request in requests], len(Phase) * len(data))
        for phase in Phase:
            result.verdicts[phase].update(_reflect(rows, phase, scorer, teacher, calls))
        result.outcomes.update(row.outcome for row in rows)
        result.rows += [row.sample.row for row in rows if row.outcome == KEPT]
    return result


def _reflect(
    rows: Sequence[_Best], phase: Phase, scorer: Scorer, teacher: Teacher, calls: Dispatcher[int]
) -> list[Verdict]:
    """Put each rewrite that wins in its row's place. Returns the verdicts on the rows that were asked about."""
    asked = [(row, request) for row in rows if (request := row.request(phase))]
    replies = dict(calls.answer_all([teacher.question(request) for _, request in asked]))
    trials: list[tuple[_Best, Sample, bool]] = []
    for place, (row, request) in enumerate(asked):
        rewrite = teacher.read(replies[place], request)
        if isinstance(rewrite, Verdict):
            row.verdict = rewrite
        elif isinstance(new := teacher.sample(row.sample, request, rewrite, scorer.encoder), Verdict):
            row.verdict = new
        else:
            trials.append((row, new, rewrite.corrects))
    for (row, new, corrects), scores in zip(trials, scorer.score([new for _, new, _ in trials]), strict=True):
        row.verdict = judge(phase, row.scores, scores, scorer.student.rounding, corrects=corrects)
        if row.verdict == Verdict.ACCEPTED:
            row.sample, row.scores = new, scores
    return [row.verdict for row, _ in asked if row.verdict]
