"""Rows on their way to the teacher and back. It runs on the main rank only."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from srt.curation.funnel import Funnel
from srt.curation.jobs import Job, Trial
from srt.data.encoding import Encoder
from srt.data.sample import Sample
from srt.options import Reason
from srt.reflection.protocol import Phase, Reply, Rewrite, Verdict
from srt.reflection.teacher import Teacher, request_for
from srt.scoring.scores import Scores
from srt.selection.decision import Decision

_ATTEMPTS_PER_ROW = 2
_STEPS_BEFORE_A_RETRIAL = 16  # any sooner, much the same student would turn the same reply down again


class RewriteQueue:
    def __init__(self, teacher: Teacher, encoder: Encoder, cache: Path, run: str) -> None:
        self.teacher, self.encoder = teacher, encoder
        self.calls = teacher.open(cache, run)
        self.step = self.epoch = 0
        self.open: dict[int, Trial] = {}  # by row: asked about, and not yet judged
        self.ready: deque[Trial] = deque()  # those of them that have a rewrite
        self.accepted: dict[int, Job] = {}  # each row's latest
        self.drafts: set[int] = set()  # rows whose latest is a new instruction, until the schedule takes it as final
        self.corrected: set[int] = set()
        self.released: list[Sample] = []  # suspect rows that are back, as they were
        self.is_silent = False  # set by whoever tires of waiting, until the next reply
        self.funnel = Funnel()
        self._jobs_made = 0
        self._attempts: Counter[int] = Counter()
        self._last_asked: dict[int, int] = {}
        self._retrial_step: dict[int, int] = {}
        self._latencies: deque[float] = deque(maxlen=32)
        self._outcomes: list[dict[str, Any]] = []
        self._final_spending: dict[str, int] | None = None

    @property
    def unanswered(self) -> int:
        return len(self.open) - len(self.ready)

    @property
    def is_teacher_away(self) -> bool:
        """Whether there is no point in waiting for it."""
        return self.is_silent or self.calls.is_down

    @property
    def calls_committed(self) -> int:
        """Those that have been made or will be, with the follow-up that each new instruction gets."""
        return self.calls.committed() + sum(trial.job.phase == Phase.INSTRUCTION for trial in self.open.values())

    @property
    def rewrites_expected(self) -> float:
        return self.funnel.rewrites_expected(self.open.values())

    def resume(self, step: int) -> None:
        """Go back to how things stood after `step`. Replies that came later are judged again, at no cost."""
        jobs = [Job(**stored) for stored in self.calls.store.jobs()]
        latest = {job.index: job for job in jobs}
        for job in jobs:
            self._jobs_made = job.number + 1
            if job.released_step > step:
                job.released_step = 0
            if job.index in self.open or (job.step > step and (job.is_follow_up or job.holds_row)):
                job.verdict, job.judged_step = Verdict.WITHDRAWN, 0  # a step to come will ask for it again
            elif job.judged_step > step or (job.verdict and job.verdict.is_unsent and job is latest[job.index]):
                job.verdict, job.judged_step, job.rewrite = None, 0, None
            self._save(job)
            if job.verdict == Verdict.WITHDRAWN:
                continue
            self._count_asked(job)
            if job.verdict:
                self._count_judged(job)
            elif request := request_for(sample := self._original(job), job.scores, job.phase, job.reason):
                self._submit(Trial(job, request, sample))

    def may_ask(self, sample: Sample) -> bool:
        is_replaced = sample.index in self.accepted and not sample.is_rewrite
        is_busy = sample.index in self.open or self._last_asked.get(sample.index) == self.step
        is_too_soon = self.step < self._retrial_step.get(sample.index, 0)
        return not (is_replaced or is_busy or is_too_soon or self._attempts[sample.index] >= _ATTEMPTS_PER_ROW)

    def holds(self, sample: Sample) -> bool:
        return sample.index in self.open and self.open[sample.index].job.holds_row

    def was_asked(self, sample: Sample) -> bool:
        return self._attempts[sample.index] > 0

    def ask(self, decision: Decision, phase: Phase, may_pay: bool) -> bool:
        """False if the row has nothing to rewrite, the queue is full, or the reply would take a call that it can't."""
        trial = self._trial(decision.sample, decision.candidate.scores, phase, decision.reason)
        if trial is None or not (may_pay or self.calls.has_reply(self.teacher.question(trial.request))):
            return False
        trial.job.cause = decision.cause
        return self._start(trial)

    def collect(self, timeout: float = 0.0) -> bool:
        """Take in the replies that have come, or else that come within `timeout`. Returns whether any did."""
        has_replied = False
        arrivals = self.calls.collect(wait=timeout > 0, timeout=timeout)
        for trial, reply in sorted(arrivals, key=lambda arrival: arrival[0].job.number):
            if reply.status == Verdict.UNREACHABLE:  # the teacher never saw it
                self._submit(trial)
            else:
                self._receive(trial, reply)
                has_replied = True
        return has_replied

    def leave_alone(self, indices: Iterable[int]) -> None:
        """A person has decided on these rows: none is asked about, or replaced by a rewrite from before a resume."""
        for index in indices:
            self._attempts[index] += _ATTEMPTS_PER_ROW
            self.accepted.pop(index, None)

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
        self._log(trial.outcome(verdict, before, after) | {"error": error})
        if job.phase == Phase.INSTRUCTION:
            winner, scores = (trial.new, after) if verdict == Verdict.ACCEPTED else (trial.old, before)
            if follow_up := self._trial(winner or trial.old, scores or job.scores, Phase.RESPONSE, job.reason):
                follow_up.job.is_follow_up = True
                self._start(follow_up)

    def take_outcomes(self) -> list[dict[str, Any]]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def reading(self) -> dict[str, float]:
        spending = self._final_spending or self.calls.reading()
        reading: dict[str, float] = {**self.funnel.totals(), **spending, "unanswered": self.unanswered}
        return reading | ({"latency": fmean(self._latencies)} if self._latencies else {})

    def close(self, wait: float) -> None:
        """Replies that come too late to be trained on are logged as `unused`. A resumed run still judges them."""
        self.calls.close(wait)
        self.step += 1  # the last step's checkpoint knows nothing of what follows
        self.collect()
        for trial in self.ready:
            self._log(trial.outcome(Verdict.UNUSED))
            self.funnel.add(trial.job, Verdict.UNUSED)
        self._final_spending = self.calls.reading()  # or a straggler would set the console against the report

    def _trial(self, sample: Sample, scores: Scores, phase: Phase, reason: str) -> Trial | None:
        request = request_for(sample, scores, phase, str(reason))
        tokens = {"input_ids": sample.ids, "labels": sample.labels} if sample.example else {}
        job = Job(self._jobs_made, sample.index, sample.row, tokens, phase, reason, scores.ifd, scores.rifd, self.step)
        return Trial(job, request, sample) if request else None

    def _start(self, trial: Trial) -> bool:
        job = trial.job
        if not self.calls.has_room(self.teacher.question(trial.request), _is_urgent(job)):
            return False
        self._save(job)
        self._jobs_made += 1
        self._last_asked[job.index] = self.step
        self._count_asked(job)
        self._submit(trial)
        return True

    def _submit(self, trial: Trial) -> None:
        job = trial.job
        self.open[job.index] = trial
        priority = (0,) if _is_urgent(job) else (1, 0 if job.is_follow_up else job.number)
        self.calls.submit(trial, self.teacher.question(trial.request), priority)

    def _receive(self, trial: Trial, reply: Reply) -> None:
        if reply.seconds:  # it came from the teacher, and not from the store
            self._latencies.append(reply.seconds)
            self.is_silent = False
        result: Sample | Rewrite | Verdict = self.teacher.read(reply, trial.request)
        trial.job.rewrite = asdict(result) if isinstance(result, Rewrite) else None
        self._heed_correction(trial.job)
        if isinstance(result, Rewrite):
            result = self.teacher.sample(trial.old, trial.request, result, self.encoder)
        if isinstance(result, Sample):
            trial.new, trial.arrived = result, self.step
            self.ready.append(trial)
        else:
            self.conclude(trial, result, error=reply.text if reply.status == Verdict.FAILED else None)

    def _heed_correction(self, job: Job) -> None:
        if job.corrects:
            self.corrected.add(job.index)
            self.accepted.pop(job.index, None)  # an earlier rewrite is the answer that was found wrong

    def _count_asked(self, job: Job, times: int = 1) -> None:
        self._attempts[job.index] += times * (not job.is_follow_up)
        self.funnel.asked += times

    def _count_judged(self, job: Job) -> None:
        assert job.verdict is not None
        if job.verdict.is_unsent:
            self._count_asked(job, -1)
            return
        self.funnel.add(job, job.verdict)
        self._heed_correction(job)
        if job.verdict in (Verdict.NOT_IMPROVED, Verdict.MISALIGNED):
            self._retrial_step[job.index] = job.judged_step + _STEPS_BEFORE_A_RETRIAL
        if job.is_last_word:
            self._attempts[job.index] = _ATTEMPTS_PER_ROW
        if job.verdict == Verdict.ACCEPTED:
            self.accepted[job.index] = job
            if job.phase == Phase.INSTRUCTION:
                self.drafts.add(job.index)
            else:
                self.drafts.discard(job.index)

    def _log(self, outcome: dict[str, Any]) -> None:
        self._outcomes.append(outcome | {"step": self.step, "epoch": self.epoch})

    def _save(self, job: Job) -> None:
        self.calls.store.save_job(job.number, vars(job))

    def _original(self, job: Job) -> Sample:
        return self.encoder.encode([job.row], [job.index], [job.tokens or job.row])[0]


def _is_urgent(job: Job) -> bool:
    """A row that may be wrong goes before one that could only be better."""
    return job.reason in (Reason.MISALIGNED, Reason.SUSPECT, Reason.VETOED, Reason.UNSCORABLE)
