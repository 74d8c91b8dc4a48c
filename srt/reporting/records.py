"""What one step of curation leaves behind."""

from dataclasses import dataclass, field
from typing import Any

from srt.data.sample import Sample
from srt.reporting.display import shortened
from srt.reporting.folder import RunFolder
from srt.scoring.scores import Scores
from srt.selection.policies import Candidate


@dataclass
class StepRecord:
    step: int
    epoch: int
    candidates: list[Candidate]
    decoys: list[Scores]
    gate: dict[str, float | None]
    tokens_scored: int
    seconds: float
    first_seen: list[Sample] = field(default_factory=list)
    teacher: dict[str, float] = field(default_factory=dict)
    rewrites: list[dict[str, Any]] = field(default_factory=list)
    alerts: list[tuple[str, str]] = field(default_factory=list)

    def write_to(self, folder: RunFolder) -> None:
        rows = (
            {"index": sample.index, "row": sample.row, "preview": shortened(sample.instruction, sample.response)}
            for sample in self.first_seen
        )
        folder.append("rows", rows, strict=False)  # so the report and the export need no other copy of the data
        folder.append("rewrites", self.rewrites, strict=False)
        folder.append("decisions", map(self.decision, self.candidates))
        folder.append("steps", [self._summary()])

    def decision(self, candidate: Candidate) -> dict[str, Any]:
        return vars(candidate.scores) | {
            "step": self.step,
            "epoch": self.epoch,
            "estimated": candidate.estimated,
            "gate_statistic": candidate.evidence and candidate.evidence.relevance,
            "junk_probability": candidate.evidence and candidate.junk_probability,
            "origin": "rewrite" if candidate.sample.is_rewrite else "original",
            "decision": "kept" if candidate.is_kept else "rejected",
            "weight": candidate.weight,
            "reason": candidate.reason,
        }

    def _summary(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "seconds": self.seconds,
            "tokens_scored": self.tokens_scored,
            "gate": self.gate,
            "teacher": self.teacher,
            "decoys": [[round(each.ifd or 0, 3), round(each.rifd or 0, 3)] for each in self.decoys],
            "alerts": [text for _, text in self.alerts],
        }
