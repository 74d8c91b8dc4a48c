"""The teacher's part in a step. The main rank keeps the schedule, and all ranks read what it hands them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar, cast

from srt.curation.examiner import Depth, Examiner
from srt.curation.jobs import Trial
from srt.curation.schedule import Errand, Schedule
from srt.curation.window import Window
from srt.data.sample import Sample
from srt.distributed import Ranks
from srt.reflection.verdict import judge
from srt.scoring.scores import Scores
from srt.selection.decision import Candidate, Decision

P = ParamSpec("P")
T = TypeVar("T")


class Rewriting:
    def __init__(self, schedule: Schedule | None, examiner: Examiner, ranks: Ranks) -> None:
        """Only the main rank has a `schedule`."""
        self._schedule, self.examiner, self.ranks = schedule, examiner, ranks

    def stand_ins(self, window: Window) -> list[Sample]:
        return self._on_main(Schedule.draw, window)

    def corrected(self) -> set[int]:
        """The rows whose own answer the teacher has found wrong, as the main rank knows them."""
        return self._schedule.queue.corrected if self._schedule else set()

    def send(self, decisions: Sequence[Decision]) -> None:
        self._on_main(Schedule.send_rejected, decisions)

    def exchange(self, decisions: list[Decision]) -> list[Decision]:
        """Send the faulty and the suspect rows, and add what has come back. Waits for the share of rewrites, if any."""
        self._on_main(Schedule.open_batch, decisions)
        while errand := self._on_main(Schedule.next_errand):
            self._run(errand)
        return self._on_main(Schedule.close_batch)

    def _run(self, errand: Errand) -> None:
        """Old and new are scored in full, under the same weights."""
        ahead, reused = self._examine(errand.ahead, Depth.HEAD), self._examine(errand.reused, Depth.HEAD)
        released = self._examine(errand.released, Depth.WHOLE)
        contests = [trial for trial in errand.trials if trial.job.is_contest]
        new = [trial.new for trial in errand.trials if trial.new]
        rewrites, old_scores = self.examiner.compare(new, [trial.old for trial in contests]) if new else ([], [])
        olds = dict(zip(contests, old_scores, strict=True))

        def decide(schedule: Schedule) -> None:
            screen, corrected, batch = schedule.selector.screen, schedule.queue.corrected, schedule.batch
            schedule.asker.send_ahead(screen(ahead, corrected), batch)
            batch.decisions += screen(released, corrected)
            batch.decisions += [replace(each, has_place=each.is_kept) for each in screen(reused)]
            for trial, rewrite in zip(errand.trials, rewrites, strict=True):
                batch.decisions.append(self._judge(schedule, trial, rewrite, olds.get(trial)))

        self._on_main(decide)

    def _judge(self, schedule: Schedule, trial: Trial, rewrite: Candidate, old: Scores | None) -> Decision:
        job, (decision,) = trial.job, schedule.selector.screen([rewrite])
        verdict = judge(
            job.phase,
            old or Scores(job.index),
            rewrite.scores,
            self.examiner.scorer.student.rounding,
            corrects=job.corrects,
            passes_checks=decision.is_kept
            and self.examiner.gate.admits_rewrite(rewrite.turns, rewrite.inspection, job.corrects),
        )
        schedule.queue.conclude(trial, verdict, old, rewrite.scores)
        return schedule.placed(schedule.selector.judged(decision, verdict))

    def _examine(self, samples: Sequence[Sample], depth: Depth) -> list[Candidate]:
        return self.examiner.examine(samples, max(depth, self.examiner.depth)) if samples else []

    def _on_main(self, act: Callable[Concatenate[Schedule, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.ranks.from_main(lambda: act(cast(Schedule, self._schedule), *args, **kwargs))
