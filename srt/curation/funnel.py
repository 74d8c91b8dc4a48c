"""What has come of the teacher's replies so far, and so what to expect of those to come."""

from collections import Counter
from collections.abc import Collection

from srt.curation.jobs import Job, Trial
from srt.reflection.protocol import Phase, Verdict

_INSTRUCTIONS_TO_TRY = 16
_LEAST_CHANCE = 0.1  # so that a run of bad luck doesn't send the whole pool at once


class Funnel:
    """The phases are counted apart, since a teacher may be good at one and decline the other."""

    def __init__(self) -> None:
        self.asked = 0
        self._counts: dict[Phase, Counter[str]] = {phase: Counter() for phase in Phase}

    def add(self, job: Job, verdict: Verdict) -> None:
        self._counts[job.phase].update(
            judged=not verdict.is_transient,
            answered=job.rewrite is not None,
            accepted=verdict == Verdict.ACCEPTED,
            errors=verdict.is_fault,
        )

    def totals(self) -> dict[str, int]:
        total = sum(self._counts.values(), Counter[str]())
        return {"asked": self.asked} | {name: total[name] for name in ("answered", "accepted", "errors")}

    def rewrites_expected(self, trials: Collection[Trial]) -> float:
        """How many rewrites will be accepted of these, and of their follow-ups."""
        ready = Counter(trial.job.phase for trial in trials if trial.new)
        to_come = Counter(trial.job.phase for trial in trials if not trial.new)
        to_come[Phase.RESPONSE] += sum(trial.job.phase == Phase.INSTRUCTION for trial in trials)
        expected = 0.0
        for phase, counts in self._counts.items():
            has_rewrite = (counts["answered"] + ready[phase] + 1) / (counts["judged"] + ready[phase] + 1)
            is_accepted = (counts["accepted"] + 1) / (counts["answered"] + 1)
            expected += ready[phase] * is_accepted + to_come[phase] * max(_LEAST_CHANCE, has_rewrite * is_accepted)
        return expected

    def gives_instructions(self, ready: Collection[Trial]) -> bool:
        """Some teachers only write answers, and would waste every other call."""
        counts = self._counts[Phase.INSTRUCTION]
        has_given = counts["answered"] > 0 or any(trial.job.phase == Phase.INSTRUCTION for trial in ready)
        return has_given or counts["judged"] < _INSTRUCTIONS_TO_TRY
