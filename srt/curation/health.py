"""Noticing that a run has gone wrong."""

from collections import Counter, deque
from typing import Any

from srt.options import CurationOptions, Mode, Reason, SelectionPolicy
from srt.reporting.records import StepRecord

_SPELL_ROWS = 256
_SPELL_STEPS = 8
_REMEDIES = {
    Reason.TOO_EASY: "Lower `min_ifd`.",
    Reason.TOO_HARD: "Raise `max_ifd`.",
    Reason.INFEASIBLE: "Raise `max_rifd`, or use selection_policy='calibrated'.",
    Reason.MISALIGNED: "Check that the instruction and response columns belong together.",
    Reason.UNSCORABLE: "See `status` in curation/decisions.jsonl.",
    Reason.VETOED: "Check what `rules` and `policy` return.",
    Reason.DUPLICATE: "Turn off `drop_duplicates` if they are repeated on purpose.",
}


class NothingToLearnError(RuntimeError):
    """Curation rejects so much that going on would only look like training."""


class Health:
    def __init__(self, options: CurationOptions) -> None:
        self.options = options
        self.announced: list[str] = []
        self.spell: Counter[str] = Counter()  # since the keep rate was last looked at
        self.teacher_faults: deque[str | None] = deque(maxlen=10)

    def check(self, record: StepRecord, filled: int) -> list[tuple[str, str]]:
        """New alerts, each with a title. Each is raised once in a run."""
        alerts = {}
        if self.options.selection_policy == SelectionPolicy.CALIBRATED and record.gate.get("active") == 0:
            alerts["The gate stands down"] = (
                "The student can't tell this data's rows from mismatched pairs, so the gate stands down: rows are "
                "drawn at random, and only echoes and loops are dropped. It comes back if the student learns to."
            )
        if (junk := record.gate.get("junk_share") or 0) > 0.5:
            alerts["The data is mostly junk"] = (
                f"About {junk:.0%} of recent answers don't fit their instructions. Those that plainly don't are "
                "dropped, but look at the data: its columns may have slipped."
            )
        self.teacher_faults += [each["fault"] for each in record.rewrites]
        if len(self.teacher_faults) >= 5 and all(self.teacher_faults):
            cause = Counter(self.teacher_faults).most_common(1)[0][0]
            alerts["The teacher keeps failing"] = (
                f"The teacher's last {len(self.teacher_faults)} replies were unusable, mostly as `{cause}`. "
                "Training goes on. See curation/rewrites.jsonl."
            )
        if collapse := self._collapse(record, filled):
            alerts["The keep rate has collapsed"] = collapse
        new = [(title, text) for title, text in alerts.items() if title not in self.announced]
        self.announced += [title for title, _ in new]
        return new

    def stop_if_starved(self) -> None:
        if self.spell["starved"]:
            raise NothingToLearnError(f"Nearly every row is being rejected. {explain(self.spell)}")

    def state_dict(self) -> dict[str, Any]:
        return {"announced": list(self.announced), "spell": dict(self.spell)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.announced, self.spell = list(state["announced"]), Counter(state["spell"])

    def _collapse(self, record: StepRecord, filled: int) -> str | None:
        spell = self.spell
        spell.update(each.reason for each in record.decisions)
        spell.update(steps=1, rows=len(record.decisions), places=record.places, filled=filled)
        if spell["rows"] < _SPELL_ROWS or spell["steps"] < _SPELL_STEPS:
            return None
        share = spell["filled"] / max(1, spell["places"])
        # Sorted data has long spells of junk or of repeats, and good rows after them.
        will_pass = _commonest(spell) in (Reason.MISALIGNED, Reason.DUPLICATE)
        if share < 0.03 and not will_pass and self.options.curation_mode != Mode.OBSERVE:
            spell["starved"] = 1
        else:
            self.spell = Counter()
        return f"Recent batches were only {share:.0%} full. {explain(spell)}" if share < 0.3 else None


def explain(counts: Counter[str]) -> str:
    reason = _commonest(counts)
    return f"{counts[reason]:,} rows were `{reason}`. {_REMEDIES[reason]}"


def _commonest(counts: Counter[str]) -> Reason:
    return max(_REMEDIES, key=counts.__getitem__)
