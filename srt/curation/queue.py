"""Rows on their way to the teacher and back. It runs on the main rank only."""

from collections import Counter, deque
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from srt.data.encoding import Encoder
from srt.data.sample import Row, Sample
from srt.options import Reason
from srt.reflection.protocol import Phase, Reply, Request, Rewrite, Verdict
from srt.reflection.teacher import Teacher, request_for
from srt.scoring.scores import Scores
from srt.selection.decision import Decision

_ATTEMPTS_PER_ROW = 2


@dataclass
class Job:
    """One question about one row. It is stored, so that a resumed run can take it up again."""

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
    def corrects(self) -> bool:
        return bool(self.rewrite and self.rewrite.get("corrects"))

    @property
    def holds_row(self) -> bool:
        return self.reason == Reason.SUSPECT and not self.released_step


@dataclass
class Trial:
    """A job in progress. Once it has a `new` sample, it waits for the student's verdict."""

    job: Job
    request: Request
    old: Sample
    new: Sample | None = None
    arrived: int = 0


class RewriteQueue:
    def __init__(self, teacher: Teacher, encoder: Encoder, cache: Path, run: str) -> None:
        self.teacher, self.encoder = teacher, encoder
        self.calls = teacher.open(cache, run)
        self.step = self.epoch = 0
        self.open: dict[int, Trial] = {}  # by row: asked about, and not yet judged
        self.ready: deque[Trial] = deque()
        self.accepted: dict[int, Job] = {}  # each row's latest
        self.corrected: set[int] = set()
        self.released: list[Sample] = []  # suspect rows that are back, as they were
        self.funnel: Counter[str] = Counter()
        self._jobs_made = self._jobs_resumed = 0
        self._attempts: Counter[int] = Counter()
        self._last_asked: dict[int, int] = {}
        self._latencies: deque[float] = deque(maxlen=32)
        self._outcomes: list[dict[str, Any]] = []

    @property
    def unanswered(self) -> int:
        return len(self.open) - len(self.ready)

    @property
    def committed(self) -> int:
        """The calls that have been made, or will be."""
        return self.funnel["asked"] - self.funnel["cached"]

    def resume(self, step: int) -> None:
        """Go back to how things stood after `step`. Replies that came later are judged again, at no cost."""
        for stored in self.calls.store.jobs():
            job = Job(**stored)
            self._jobs_made = self._jobs_resumed = job.number + 1
            job.released_step *= job.released_step <= step
            if job.step > step and (job.is_follow_up or job.holds_row):  # a step to come will ask for it again
                job.verdict, job.judged_step = Verdict.WITHDRAWN, 0
            elif job.judged_step > step or (job.verdict and job.verdict.is_unsent):
                job.verdict = None
            self._save(job)
            if job.verdict == Verdict.WITHDRAWN:
                continue
            self._count_asked(job)
            if job.verdict:
                self._count_judged(job)
                continue
            sample = self._original(job)
            if request := request_for(sample, Scores(job.index, ifd=job.ifd, rifd=job.rifd), job.phase, job.reason):
                self._submit(Trial(job, request, sample))

    def may_ask(self, sample: Sample) -> bool:
        is_replaced = sample.index in self.accepted and not sample.is_rewrite
        is_busy = sample.index in self.open or self._last_asked.get(sample.index) == self.step
        return not (is_replaced or is_busy or self._attempts[sample.index] >= _ATTEMPTS_PER_ROW)

    def was_asked(self, sample: Sample) -> bool:
        return self._attempts[sample.index] > 0

    def ask(self, decision: Decision, phase: Phase) -> bool:
        """False if the row has nothing to rewrite, or the queue or the budget is full."""
        return self._ask(decision.sample, decision.candidate.scores, phase, decision.reason, decision.cause)

    def collect(self, timeout: float = 0.0) -> int:
        """Take in the replies that have come, or else that come within `timeout`. Returns how many."""
        arrivals = self.calls.collect(wait=timeout > 0, timeout=timeout)
        for trial, reply in sorted(arrivals, key=lambda arrival: arrival[0].job.number):
            self._receive(trial, reply)
        return len(arrivals)

    def rewrite_of(self, index: int) -> Sample:
        job = self.accepted[index]
        rewrite = Rewrite(**job.rewrite or {})
        return self.encoder.rewritten(self._original(job), rewrite.response, rewrite.instruction)

    def release(self, trial: Trial) -> None:
        if trial.job.holds_row:
            trial.job.released_step = self.step
            self._save(trial.job)
            if trial.job.verdict != Verdict.ACCEPTED:
                self.released.append(trial.old)

    def conclude(
        self,
        trial: Trial,
        verdict: Verdict,
        before: Scores | None = None,
        after: Scores | None = None,
        error: str | None = None,
    ) -> None:
        job = trial.job
        job.verdict, job.judged_step, job.judged_epoch = verdict, self.step, self.epoch
        self._save(job)
        self.release(trial)
        self.open.pop(job.index, None)
        self._count_judged(job)
        if verdict.is_unsent:
            return
        self._outcomes.append(self._outcome(trial, verdict, before, after) | {"error": error})
        if job.phase == Phase.INSTRUCTION:
            winner, scores = (trial.new, after) if verdict == Verdict.ACCEPTED else (trial.old, before)
            scores = scores or Scores(job.index, ifd=job.ifd, rifd=job.rifd)
            self._ask(winner or trial.old, scores, Phase.RESPONSE, job.reason, is_follow_up=True)

    def take_outcomes(self) -> list[dict[str, Any]]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def reading(self) -> dict[str, float]:
        reading: dict[str, float] = {name: self.funnel[name] for name in ("asked", "answered", "accepted", "errors")}
        reading |= self.calls.reading() | {"unanswered": self.unanswered}
        return reading | ({"latency": fmean(self._latencies)} if self._latencies else {})

    def close(self, wait: float) -> None:
        """Replies that come too late to be trained on are logged as `unused`. A resumed run still judges them."""
        self.calls.close(wait)
        self.collect()
        self._outcomes += [self._outcome(trial, Verdict.UNUSED) for trial in self.ready]
        self.funnel["answered"] += len(self.ready)

    def _ask(
        self,
        sample: Sample,
        scores: Scores,
        phase: Phase,
        reason: str,
        cause: str | None = None,
        is_follow_up: bool = False,
    ) -> bool:
        request = request_for(sample, scores, phase, str(reason))
        if request is None or not self.calls.has_room(self.teacher.question(request), _is_urgent(reason)):
            return False
        tokens = {"input_ids": sample.ids, "labels": sample.labels} if sample.example else {}
        job = Job(
            self._jobs_made, sample.index, sample.row, tokens, phase, reason, scores.ifd, scores.rifd, self.step,
            is_follow_up, cause=cause,
        )  # fmt: skip
        self._save(job)
        self._jobs_made += 1
        self._last_asked[job.index] = self.step
        self._count_asked(job)
        self._submit(Trial(job, request, sample))
        return True

    def _submit(self, trial: Trial) -> None:
        job = trial.job
        self.open[job.index] = trial
        priority = (0,) if _is_urgent(job.reason) else (1, 0 if job.is_follow_up else job.number)
        self.calls.submit(trial, self.teacher.question(trial.request), priority)

    def _receive(self, trial: Trial, reply: Reply) -> None:
        if reply.status == Verdict.UNREACHABLE:  # the teacher never saw it
            self._submit(trial)
            return
        self.funnel["cached"] += reply.cached and trial.job.number >= self._jobs_resumed
        if reply.seconds:
            self._latencies.append(reply.seconds)
        result: Sample | Rewrite | Verdict = self.teacher.read(reply, trial.request)
        trial.job.rewrite = asdict(result) if isinstance(result, Rewrite) else None
        if trial.job.corrects:
            self.corrected.add(trial.job.index)
        if isinstance(result, Rewrite):
            result = self.teacher.sample(trial.old, trial.request, result, self.encoder)
        if isinstance(result, Sample):
            trial.new, trial.arrived = result, self.step
            self.ready.append(trial)
        else:
            self.conclude(trial, result, error=reply.text if reply.status == Verdict.FAILED else None)

    def _count_asked(self, job: Job, times: int = 1) -> None:
        self._attempts[job.index] += times * (not job.is_follow_up)
        self.funnel["asked"] += times

    def _count_judged(self, job: Job) -> None:
        assert job.verdict is not None
        if job.verdict.is_unsent:
            self._count_asked(job, -1)
            return
        self.funnel.update(judged=1, answered=job.rewrite is not None, errors=job.verdict.is_fault)
        if job.corrects:
            self.corrected.add(job.index)
            self.accepted.pop(job.index, None)  # an earlier rewrite is the answer that was found wrong
        if job.verdict == Verdict.ACCEPTED:
            self.funnel["accepted"] += 1
            self.accepted[job.index] = job

    def _save(self, job: Job) -> None:
        self.calls.store.save_job(job.number, vars(job))

    def _original(self, job: Job) -> Sample:
        return self.encoder.encode([job.row], [job.index], [job.tokens or job.row])[0]

    def _outcome(
        self, trial: Trial, verdict: Verdict, before: Scores | None = None, after: Scores | None = None
    ) -> dict[str, Any]:
        job, request = trial.job, trial.request
        new = job.rewrite and {
            "instruction": job.rewrite["instruction"] or request.instruction,
            "response": job.rewrite["response"],
        }
        return {
            "index": job.index,
            "step": self.step,
            "epoch": self.epoch,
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
            "row": trial.new.row if trial.new and verdict == Verdict.ACCEPTED else None,
        }


def _is_urgent(reason: str) -> bool:
    """A row that may be wrong goes before one that could only be better."""
    return reason in (Reason.MISALIGNED, Reason.SUSPECT, Reason.VETOED, Reason.UNSCORABLE)
