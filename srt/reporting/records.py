"""What one step of curation leaves behind."""

from dataclasses import dataclass, field
from typing import Any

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
    teacher: dict[str, float] = field(default_factory=dict)
    rewrites: list[dict[str, Any]] = field(default_factory=list)
    alerts: list[tuple[str, str]] = field(default_factory=list)

    def write_to(self, folder: RunFolder) -> None:
        if self.epoch == 0:  # the report and the export need no other copy of the data
            originals = (each.sample for each in self.candidates if not each.sample.is_rewrite)
            rows = (
                {"index": sample.index, "row": sample.row, "preview": preview(sample.instruction, sample.response)}
                for sample in originals
            )
            folder.append("rows", rows, strict=False)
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


def preview(*texts: str) -> list[str]:
    return [text if len(text) <= 400 else text[:400] + "…" for text in texts]
