"""Noticing that a run has gone wrong."""

from collections import Counter, deque
from typing import Any

from srt.options import CurationOptions
from srt.reporting.records import StepRecord

_SPELL_ROWS = 256
_SPELL_STEPS = 8
_REMEDIES = {
    "too_easy": "Lower `min_ifd`.",
    "too_hard": "Raise `max_ifd`.",
    "infeasible": "Raise `max_rifd`, or use selection_policy='calibrated'.",
    "misaligned": "Check that the instruction and response columns belong together.",
    "unscorable": "See `status` in curation/decisions.jsonl.",
    "outranked": "Check what `policy` returns.",
}


class NothingToLearnError(RuntimeError):
    """Curation rejects so much that going on would only look like training."""


class Health:
    def __init__(self, options: CurationOptions) -> None:
        self.options = options
        self.announced: list[str] = []
        self.spell: Counter[str] = Counter()  # since the keep rate was last looked at
        self.teacher_faults: deque[str | None] = deque(maxlen=10)

    def check(self, record: StepRecord, places: int) -> list[tuple[str, str]]:
        """New alerts, each with a title. Each is raised once in a run."""
        alerts = {}
        if self.options.selection_policy == "calibrated" and not record.gate["active"]:
            alerts["The gate stands down"] = (
                "The student can't tell this data's rows from mismatched pairs, so the gate stands down: rows are "
                "drawn at random, and only echoes and loops are dropped. It comes back if the student learns to."
            )
        self.teacher_faults += [each["fault"] for each in record.rewrites]
        if len(self.teacher_faults) >= 5 and all(self.teacher_faults):
            cause = Counter(self.teacher_faults).most_common(1)[0][0]
            alerts["The teacher keeps failing"] = (
                f"The teacher's last {len(self.teacher_faults)} replies were unusable, mostly as `{cause}`. "
                "Training goes on. See curation/rewrites.jsonl."
            )
        if collapse := self._collapse(record, places):
            alerts["The keep rate has collapsed"] = collapse
        new = [(title, text) for title, text in alerts.items() if title not in self.announced]
        self.announced += [title for title, _ in new]
        return new

    def stop_if_starved(self) -> None:
        if self.spell["starved"] and self.options.curation_mode != "observe":
            raise NothingToLearnError(f"Nearly every row is being rejected. {explain(self.spell)}")

    def state_dict(self) -> dict[str, Any]:
        return {"announced": list(self.announced), "spell": dict(self.spell)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.announced, self.spell = list(state["announced"]), Counter(state["spell"])

    def _collapse(self, record: StepRecord, places: int) -> str | None:
        spell = self.spell
        spell.update(each.reason or "" for each in record.candidates)
        filled = sum(each.cost for each in record.candidates if each.is_kept)
        spell.update(steps=1, rows=len(record.candidates), places=places, filled=filled)
        if spell["rows"] < _SPELL_ROWS or spell["steps"] < _SPELL_STEPS:
            return None
        share = spell["filled"] / max(1, spell["places"])
        if share < 0.03:
            spell["starved"] = 1
        if share >= 0.03 or self.options.curation_mode == "observe":
            self.spell = Counter()
        return (
            f"Only {share:.0%} of the places in recent batches were filled. {explain(spell)}" if share < 0.3 else None
        )


def explain(counts: Counter[str]) -> str:
    reason = max(_REMEDIES, key=counts.__getitem__)
    return f"{counts[reason]:,} rows were `{reason}`. {_REMEDIES[reason]}"
