"""What one step of curation leaves behind."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from srt.data.encoding import Encoder
from srt.data.sample import Sample
from srt.reporting.display import shortened
from srt.reporting.folder import RunFolder
from srt.reporting.grounds import grounds_of
from srt.scoring.scores import Scores
from srt.selection.decision import Decision


@dataclass(frozen=True)
class StepRecord:
    step: int
    epoch: int
    places: int
    decisions: Sequence[Decision]
    seconds: float  # on curation
    step_seconds: float  # with the training pass
    tokens_scored: int = 0
    decoys: Sequence[Scores] = ()
    gate: dict[str, float | None] = field(default_factory=dict)
    estimates: dict[str, float] = field(default_factory=dict)
    teacher: dict[str, float] = field(default_factory=dict)
    rewrites: Sequence[dict[str, Any]] = ()
    alerts: Sequence[tuple[str, str]] = ()

    def lines(self, encoder: Encoder) -> list[dict[str, Any]]:
        """The decisions as they are logged. They hold no sample text."""
        return [self._line(each) | grounds_of(each, encoder) for each in self.decisions]

    def write_to(self, folder: RunFolder, lines: Sequence[dict[str, Any]], first_seen: Sequence[Sample]) -> None:
        rows = (
            {"index": sample.index, "row": sample.row, "preview": shortened(sample.instruction, sample.response)}
            for sample in first_seen
        )
        folder.append("rows", rows, strict=False)  # so the report and the export need no other copy of the data
        folder.append("rewrites", self.rewrites, strict=False)
        folder.append("decisions", lines)
        folder.append("steps", [self._summary()])

    def _line(self, decision: Decision) -> dict[str, Any]:
        candidate = decision.candidate
        relevance = [finding.evidence for _, finding in candidate.inspection.relevance]
        return vars(candidate.scores) | {
            "step": self.step,
            "epoch": self.epoch,
            "estimated": candidate.estimated,
            "gate_statistic": min(relevance, default=None),
            "origin": "rewrite" if decision.sample.is_rewrite else "original",
            "decision": "kept" if decision.is_kept else "rejected",
            "weight": decision.weight,
            **verdict_of(decision),
        }

    def _summary(self) -> dict[str, Any]:
        kept = [each.sample for each in self.decisions if each.is_kept]
        return {
            "step": self.step,
            "seconds": self.seconds,
            "step_seconds": self.step_seconds,
            "tokens_scored": self.tokens_scored,
            "rows_trained": len(kept),
            "tokens_trained": sum(len(sample.ids) for sample in kept),
            "gate": self.gate,
            "estimates": self.estimates,
            "teacher": self.teacher,
            "decoys": [[round(each.ifd or 0, 3), round(each.rifd or 0, 3)] for each in self.decoys],
            "alerts": [text for _, text in self.alerts],
        }


def verdict_of(decision: Decision) -> dict[str, Any]:
    """What was decided and why, as the log and `srt score` both write it."""
    candidate = decision.candidate
    was_checked = bool(candidate.inspection.relevance)
    return {
        "reason": decision.reason,
        "cause": decision.cause,
        "evidence": _finite(decision.evidence),
        "junk_probability": candidate.junk_probability if was_checked else None,
        "doubt": _finite(candidate.doubt) if was_checked else None,
        "duplicate_of": decision.duplicate_of,
    }


def _finite(number: float | None) -> float | None:
    """JSON has no infinity, which a user's `policy` may give."""
    return number if number is not None and abs(number) < float("inf") else None
