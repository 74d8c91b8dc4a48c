"""The gate: every check, calibrated on recent rows and decoys, and applied to each turn of a row."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress
from typing import NamedTuple

from srt.scoring.neighbours import MIXED
from srt.scoring.reference import Reference
from srt.scoring.student import Losses, Student
from srt.scoring.turns import Turn
from srt.selection.checks import CHECKS, Cause, Finding, Unrelated
from srt.selection.mixture import Mixture

FAULTY_ABOVE = 0.4  # training on a faulty row costs a little more than losing a sound one
_LUCK_IN_A_LONG_LOOK = 4.0  # nats: about one decoy in thirty gains that much after its first words
_SOME_JUNK, _MUCH_JUNK = 0.1, 0.35
_VARIANCE_OF_PROSE, _PLAIN_GAP = 1.0, 2.7  # on the scale of a `Split`, and in standard deviations
_TURNS_REMEMBERED = 768
_DECOYS_REMEMBERED = 256

Series = Sequence[tuple[int, float]]  # the kind of each turn and the evidence on it, oldest first


class Observation(NamedTuple):
    kind: int
    finding: Finding


@dataclass(frozen=True)
class Inspection:
    """What the checks found on one row."""

    observations: tuple[Observation, ...] = ()

    @property
    def fault(self) -> Finding | None:
        return next((finding for _, finding in self.observations if finding.probability > FAULTY_ABOVE), None)

    @property
    def junk_probability(self) -> float:
        return max((finding.probability for _, finding in self.observations), default=0.0)

    @property
    def relevance(self) -> list[Observation]:
        """For each turn that has been read."""
        return [each for each in self.observations if each.finding.cause == Cause.UNRELATED]


@dataclass(frozen=True)
class GateHistory:
    recent: Mapping[str, Series] = field(default_factory=dict)  # by cause
    decoys: Series = ()
    was_active: bool = False

    def with_rows(self, inspections: Iterable[Inspection], is_active: bool) -> "GateHistory":
        recent = {cause: list(series) for cause, series in self.recent.items()}
        for inspection in inspections:
            # Echoes and loops are easy to predict for the wrong reason, and would pass for the best of rows.
            if not (inspection.fault and inspection.fault.cause in (Cause.ECHO, Cause.LOOP)):
                for kind, finding in inspection.observations:
                    recent.setdefault(finding.cause, []).append((kind, finding.evidence))
        return GateHistory({cause: each[-_TURNS_REMEMBERED:] for cause, each in recent.items()}, self.decoys, is_active)

    def with_decoys(self, decoys: Series) -> "GateHistory":
        return GateHistory(self.recent, [*self.decoys, *decoys][-_DECOYS_REMEMBERED:], self.was_active)

    def mixture(self, is_prose: bool) -> Mixture | None:
        """Real junk lies a little above the decoys. Where there is much of it, it stretches the sound group down.

        So a dirty pool of prose is fitted again, with the spread that sound prose has. That must show a plain gap,
        or the pool may only be small talk, whose sound answers would suit almost anything.
        """
        rows = self.recent.get(Cause.UNRELATED, ())
        fit = partial(
            Mixture.fit,
            [value for _, value in rows],
            [value for _, value in self.decoys],
            [kind for kind, _ in rows],
            [kind for kind, _ in self.decoys],
        )
        free = fit()
        narrow = fit(most_variance=_VARIANCE_OF_PROSE) if free and is_prose and free.junk_share > _SOME_JUNK else None
        return narrow if narrow and narrow.junk_share > _MUCH_JUNK and narrow.separation >= _PLAIN_GAP else free


class Gate:
    """It stays as it is for a whole step, so a row's verdict doesn't depend on its rank or micro-batch."""

    def __init__(self, reference: Reference, history: GateHistory, losses: Losses) -> None:
        """`losses` holds what the student has already read in this step."""
        self.mixture = history.mixture(reference.is_prose)
        self.is_active = self._can_see(reference, history.was_active)
        self.checks = [check(reference, history.recent.get(check.cause, ()), self.mixture) for check in CHECKS]
        self.unrelated = Unrelated(reference, (), self.mixture)
        self.losses = losses

    def inspect(self, rows: Sequence[Sequence[Turn]], student: Student) -> list[Inspection]:
        """Apply each check to as much of each row as has been read."""
        asking = [(check, turn) for turns in rows for turn in turns for check in self.checks]
        while asking:
            wanted = (check.questions(turn, self.losses) for check, turn in asking)
            questions = [[query for query in queries if query not in self.losses] for queries in wanted]
            self.losses |= student.losses(list(chain(*questions)))
            asking = list(compress(asking, questions))
        return [Inspection(tuple(self._observations(turns))) for turns in rows]

    def admits_rewrite(self, turns: Sequence[Turn], inspection: Inspection, corrects: bool) -> bool:
        """A rewrite must clearly beat the decoys. That the pool is clean says nothing about the teacher.

        It may do so by its first words or in the `long_look` at its last turn, which must have been read.
        """
        if inspection.fault or not inspection.relevance:
            return False
        if self.mixture is None:  # too few rows to calibrate on
            return corrects
        kind, finding = inspection.relevance[-1]
        split = self.mixture.telling_split(kind, MIXED)
        saved = max(finding.evidence, self.unrelated.saved_in_long_look(turns[-1], self.losses) - _LUCK_IN_A_LONG_LOOK)
        if corrects:  # the teacher may know what the student can't see, so only clear evidence counts against it
            return split is None or split.junk_probability(saved, prior=0.5) < 0.9
        return split is not None and split.is_clearly_clean(saved)

    def reading(self) -> dict[str, float | None]:
        mixture = self.mixture
        if mixture is None or not self.is_active:
            return {
                "active": 0.0,
                "power": mixture.separation if mixture else None,
                "junk_share": None,
                "threshold": None,
            }
        typical = mixture.splits.get(MIXED) or next(iter(mixture.splits.values()))
        return {
            "active": 1.0,
            "power": mixture.separation,
            "junk_share": mixture.junk_share,
            "threshold": typical.threshold(FAULTY_ABOVE),
        }

    def _can_see(self, reference: Reference, could_before: bool) -> bool:
        """In a script that it doesn't know, a student sees only copied words, and takes all other rows for junk."""
        if self.mixture is None or (self.mixture.is_mostly_junk and reference.is_in_unknown_script):
            return False
        return self.mixture.can_tell(could_before)

    def _observations(self, turns: Sequence[Turn]) -> Iterable[Observation]:
        for check in self.checks:
            for turn in turns:
                finding = check.examine(turn, self.losses)
                if finding and math.isfinite(finding.evidence):
                    is_blind = check.needs_sight and not self.is_active
                    yield Observation(turn.kind, finding._replace(probability=0.0) if is_blind else finding)


def relevance_of(decoys: Sequence[Turn], reference: Reference, losses: Losses) -> Series:
    check = Unrelated(reference, (), None)
    findings = ((turn.kind, check.examine(turn, losses)) for turn in decoys)
    return [(kind, finding.evidence) for kind, finding in findings if finding and math.isfinite(finding.evidence)]
