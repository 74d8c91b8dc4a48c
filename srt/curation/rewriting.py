"""The teacher's part in a step. The main rank holds the queue, and all ranks score what comes back."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar, cast

from srt.curation.examiner import Depth, Examiner
from srt.curation.queue import Trial
from srt.curation.schedule import Next, Schedule
from srt.curation.window import Window
from srt.data.sample import Sample
from srt.distributed import Ranks
from srt.options import Reason
from srt.reflection.protocol import Phase
from srt.reflection.verdict import judge
from srt.scoring.scores import Scores
from srt.selection.checks import Cause
from srt.selection.decision import Candidate, Decision

P = ParamSpec("P")
T = TypeVar("T")


class Rewriting:
    def __init__(self, schedule: Schedule | None, examiner: Examiner, ranks: Ranks) -> None:
        """Only the main rank has a `schedule`."""
        self._schedule, self.examiner, self.ranks = schedule, examiner, ranks

    def stand_ins(self, window: Window) -> list[Sample]:
        return self._on_main(Schedule.begin, window)

    def corrected(self) -> set[int]:
        """The rows whose own answer the teacher has found wrong, as the main rank knows them."""
        return self._schedule.queue.corrected if self._schedule else set()

    def send(self, decisions: Sequence[Decision]) -> None:
        self._on_main(Schedule.send_rejected, decisions)

    def exchange(self, decisions: list[Decision]) -> list[Decision]:
        """Send the faulty and the suspect rows, and add what has come back. Waits for the share of rewrites, if any."""
        self.send(decisions)
        decisions = self._on_main(Schedule.hold_suspects, decisions)
        decisions = self._on_main(Schedule.place_stand_ins, decisions)
        self._on_main(Schedule.send_for_share, decisions, decisions)
        move = Next.WAIT
        while move != Next.TRAIN:
            if move == Next.DRAW_AHEAD:
                offered = self._screen(self._on_main(Schedule.draw_ahead), Depth.HEAD)
                self.send(offered)
                self._on_main(Schedule.send_for_share, offered, decisions)
            decisions += self._judge(self._on_main(Schedule.take_trials, decisions))
            decisions += self._screen(self._on_main(Schedule.take_released), Depth.WHOLE)
            move = self._on_main(Schedule.next_move, decisions)
        in_hand = self._screen(self._on_main(Schedule.take_in_hand, decisions), Depth.HEAD)
        return decisions + [replace(each, has_place=each.is_kept) for each in in_hand]

    def _on_main(self, act: Callable[Concatenate[Schedule, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.ranks.from_main(lambda: act(cast(Schedule, self._schedule), *args, **kwargs))

    def _screen(self, samples: list[Sample], depth: Depth) -> list[Decision]:
        if not samples:
            return []
        candidates = self.examiner.examine(samples, max(depth, self.examiner.depth))
        return self._on_main(lambda schedule: schedule.selector.screen(candidates, schedule.queue.corrected))

    def _judge(self, trials: list[Trial]) -> list[Decision]:
        """Old and new are scored in full, under the same weights."""
        if not trials:
            return []
        rewrites = self.examiner.examine([trial.new for trial in trials if trial.new], Depth.WHOLE, exactly=True)
        contested = iter(self.examiner.scorer.score([trial.old for trial in trials if _is_contest(trial)]))
        olds = [next(contested) if _is_contest(trial) else None for trial in trials]

        def conclude(schedule: Schedule, trial: Trial, rewrite: Candidate, old: Scores | None) -> Decision:
            (decision,) = schedule.selector.screen([rewrite])
            job, is_sound = trial.job, self.examiner.gate.admits_rewrite(rewrite.inspection, trial.job.corrects)
            verdict = judge(
                job.phase,
                old or Scores(job.index),
                rewrite.scores,
                self.examiner.scorer.student.rounding,
                corrects=job.corrects,
                passes_checks=decision.is_kept and is_sound,
            )
            schedule.queue.conclude(trial, verdict, old, rewrite.scores)
            return schedule.selector.judged(decision, verdict)

        return self._on_main(lambda each: [conclude(each, *case) for case in zip(trials, rewrites, olds, strict=True)])


def _is_contest(trial: Trial) -> bool:
    """r-IFD can't weigh an answer that is known to be wrong or malformed: an echo has one that nothing can beat."""
    job = trial.job
    is_broken = job.reason in (Reason.VETOED, Reason.UNSCORABLE) or job.cause in set(Cause) - {Cause.UNRELATED}
    return job.phase == Phase.INSTRUCTION or not (job.corrects or is_broken)
