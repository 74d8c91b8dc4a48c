"""Rejected rows on their way to the teacher and back. It runs on the main rank only."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from srt.data.encoding import Encoder
from srt.data.sample import Row, Sample
from srt.reflection.protocol import FAILED, OVER_BUDGET, Phase, Reply, Request, Rewrite
from srt.reflection.teacher import Teacher, request_for
from srt.scoring.scores import Scores
from srt.selection.policies import Candidate

ACCEPTED = "accepted"
_ATTEMPTS_PER_ROW = 2
_PATIENCE_STEPS = 3
_FAULTS = (FAILED, "empty", "refused", "cut_off", "malformed")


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
    verdict: str | None = None
    judged_step: int = 0
    judged_epoch: int = 0
    rewrite: dict[str, Any] | None = None


@dataclass
class Trial:
    """A rewrite that waits for the student's verdict."""

    job: Job
    request: Request
    old: Sample
    new: Sample | None = None
    arrived: int = 0


class Reflector:
    def __init__(self, reflection: Teacher, encoder: Encoder, reasons: Sequence[str], cache: Path, run: str) -> None:
        self.reflection, self.encoder, self.reasons = reflection, encoder, reasons
        self.calls = reflection.open(cache, run)
        self.step = self.epoch = self.jobs_made = 0
        self.attempts: Counter[int] = Counter()
        self.busy: set[int] = set()
        self.stand_ins: dict[int, Job] = {}
        self.ready: deque[Trial] = deque()
        self.funnel: Counter[str] = Counter()
        self.latencies: deque[float] = deque(maxlen=32)
        self.outcomes: list[dict[str, Any]] = []

    def resume(self, step: int) -> None:
        """Go back to how things stood after `step`. Replies that came later are judged again, at no cost."""
        for job in (Job(**stored) for stored in self.calls.store.jobs()):
            self.jobs_made = job.number + 1
            if job.is_follow_up and job.step > step:  # its first phase is judged again, and will ask for it again
                job.verdict, job.judged_step = "withdrawn", 0
            elif job.judged_step > step or job.verdict == OVER_BUDGET:
                job.verdict = None
            self.calls.store.save_job(job.number, vars(job))
            if job.verdict == "withdrawn":
                continue
            self.attempts[job.index] += not job.is_follow_up
            self.funnel["asked"] += 1
            if job.verdict:
                self._count(job)
                continue
            sample = self._sample_of(job)
            if request := request_for(sample, Scores(job.index, ifd=job.ifd, rifd=job.rifd), job.phase, job.reason):
                self._submit(Trial(job, request, sample))

    def begin(self, step: int, epoch: int, samples: Sequence[Sample]) -> dict[int, Sample]:
        """Start a step. Returns the accepted rewrites that stand in for these samples, by index."""
        self.step, self.epoch = step, epoch
        self._collect()
        # One that was accepted in this epoch has been trained on in it.
        jobs = [job for each in samples if (job := self.stand_ins.get(each.index)) and job.judged_epoch < epoch]
        return {job.index: self.encoder.rewritten(self._sample_of(job), **(job.rewrite or {})) for job in jobs}

    def is_overdue(self) -> bool:
        return bool(self.ready) and self.step - self.ready[0].arrived >= _PATIENCE_STEPS

    def take_trials(self, places: int, counts_tokens: bool) -> list[Trial]:
        """No more than would fit if all were accepted, so that each is trained on in the step that accepts it."""
        trials: list[Trial] = []
        while self.ready and places > 0:
            trials.append(self.ready.popleft())
            places -= len((trials[-1].new or trials[-1].old).ids) if counts_tokens else 1
        return trials

    def conclude(
        self,
        trial: Trial,
        verdict: str,
        before: Scores | None = None,
        after: Scores | None = None,
        error: str | None = None,
    ) -> None:
        job = trial.job
        job.verdict, job.judged_step, job.judged_epoch = verdict, self.step, self.epoch
        self.calls.store.save_job(job.number, vars(job))
        self.busy.discard(job.index)
        self._count(job)
        if verdict == OVER_BUDGET:
            return
        self.outcomes.append(self._outcome(trial, verdict, before, after) | {"error": error})
        if job.phase == "instruction":
            winner, scores = (trial.new, after) if verdict == ACCEPTED else (trial.old, before)
            scores = scores or Scores(job.index, ifd=job.ifd, rifd=job.rifd)
            self._ask(winner or trial.old, scores, "response", job.reason, is_follow_up=True)

    def ask_about(self, candidates: Sequence[Candidate]) -> None:
        rejected = [each for each in candidates if each.reason in self.reasons]
        for candidate in sorted(rejected, key=lambda each: _priority(each.reason or "", each.scores.ifd)):
            index, reason = candidate.sample.index, candidate.reason or ""
            is_replaced = index in self.stand_ins and not candidate.sample.is_rewrite
            if not (is_replaced or index in self.busy or self.attempts[index] >= _ATTEMPTS_PER_ROW):
                phase: Phase = "instruction" if reason in ("outranked", "too_easy") else "response"
                self._ask(candidate.sample, candidate.scores, phase, reason)

    def take_outcomes(self) -> list[dict[str, Any]]:
        outcomes, self.outcomes = self.outcomes, []
        return outcomes

    def reading(self) -> dict[str, float]:
        calls, tokens = self.calls.store.spending()
        reading: dict[str, float] = {name: self.funnel[name] for name in ("asked", "answered", "accepted", "errors")}
        reading |= {"calls": calls, "tokens": tokens, "budget_left": max(0, self.calls.budget - calls)}
        return reading | ({"latency": fmean(self.latencies)} if self.latencies else {})

    def close(self, wait: float) -> None:
        """Replies that come too late to be trained on are logged as `unused`. A resumed run still judges them."""
        self.calls.close(wait)
        self._collect()
        self.outcomes += [self._outcome(trial, "unused") for trial in self.ready]
        self.funnel["answered"] += len(self.ready)

    def _ask(self, sample: Sample, scores: Scores, phase: Phase, reason: str, is_follow_up: bool = False) -> None:
        request = request_for(sample, scores, phase, reason)
        if request is None or not self.calls.has_room(self.reflection.question(request), reason == "misaligned"):
            return
        tokens = {"input_ids": sample.ids, "labels": sample.labels} if sample.example else {}
        job = Job(
            self.jobs_made,
            sample.index,
            sample.row,
            tokens,
            phase,
            reason,
            scores.ifd,
            scores.rifd,
            self.step,
            is_follow_up,
        )
        self.calls.store.save_job(job.number, vars(job))
        self.jobs_made += 1
        self.attempts[job.index] += not is_follow_up
        self.funnel["asked"] += 1
        self._submit(Trial(job, request, sample))

    def _submit(self, trial: Trial) -> None:
        job = trial.job
        self.busy.add(job.index)
        priority = (1, 0.0) if job.is_follow_up else _priority(job.reason, job.ifd)
        self.calls.submit(trial, self.reflection.question(trial.request), priority)

    def _collect(self) -> None:
        for trial, reply in sorted(self.calls.collect(), key=lambda arrival: arrival[0].job.number):
            self._receive(trial, reply)

    def _receive(self, trial: Trial, reply: Reply) -> None:
        if reply.seconds:
            self.latencies.append(reply.seconds)
        result: Sample | Rewrite | str = self.reflection.read(reply, trial.request)
        trial.job.rewrite = None
        if isinstance(result, Rewrite):
            trial.job.rewrite = dict(vars(result))
            result = self.reflection.sample(trial.old, trial.request, result, self.encoder)
        if isinstance(result, Sample):
            trial.new, trial.arrived = result, self.step
            self.ready.append(trial)
        else:
            self.conclude(trial, str(result), error=reply.text if reply.status == FAILED else None)

    def _count(self, job: Job) -> None:
        self.funnel["answered"] += job.rewrite is not None
        self.funnel["errors"] += job.verdict in _FAULTS
        self.funnel["asked"] -= job.verdict == OVER_BUDGET
        if job.verdict == ACCEPTED:
            self.funnel["accepted"] += 1
            self.stand_ins[job.index] = job

    def _sample_of(self, job: Job) -> Sample:
        return self.encoder.encode([job.row], [job.index], [job.tokens or job.row])[0]

    def _outcome(
        self, trial: Trial, verdict: str, before: Scores | None = None, after: Scores | None = None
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
            "fault": verdict if verdict in _FAULTS else None,
            "before": {
                "instruction": request.instruction,
                "response": request.response,
                "scores": before and vars(before),
            },
            "after": new and new | {"scores": after and vars(after)},
            "row": trial.new.row if trial.new and verdict == ACCEPTED else None,
        }


def _priority(reason: str, ifd: float | None) -> tuple[int, float]:
    return (0, 0.0) if reason == "misaligned" else (1, ifd or 0.0)
