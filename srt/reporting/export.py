"""A run's curated data set, or the rows that it left out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from srt.data.files import check_output
from srt.data.outputs import Output
from srt.data.sample import Row
from srt.data.snapshot import SNAPSHOT, saved_digest, saved_rows
from srt.data.sources import SUFFIXES, format_of
from srt.options import Reason
from srt.reporting.census import Standing
from srt.reporting.folder import LOGS, RunFolder
from srt.selection.overrides import OVERRIDE, Choice, Overrides, fingerprint

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_REJECTION_NOTES = ("reason", "cause", "evidence", "status", "ifd", "rifd")
_NOTES = ("index", "origin", "rewritten", "decision", "fingerprint", *_REJECTION_NOTES)


class Selection(StrEnum):
    """Which rows to write. The value names the file."""

    CURATED = "curated"
    SOUND = "sound"
    REJECTED = "rejected"


class Fate(StrEnum):
    KEPT = "kept"
    OUTRANKED = "outranked"
    FAULTY = "faulty"
    NEVER_DRAWN = "never drawn"


@dataclass
class Ledger:
    """What became of each row that a run drew."""

    rows: dict[int, Row] = field(default_factory=dict)
    outcomes: dict[int, Row] = field(default_factory=dict)  # the decision that stands on each row as it was given
    rewrites: dict[int, Row] = field(default_factory=dict)  # the latest that was accepted

    @classmethod
    def read(cls, folder: RunFolder) -> "Ledger":
        steps = {each["step"] for each in folder.read("steps")}
        last = max(steps, default=0)
        ledger, last_decided = cls(), 0
        for decision in folder.read("decisions"):
            last_decided = max(last_decided, decision["step"])
            if decision["origin"] == "original" and decision["step"] <= last:  # a crash may have cut a later one short
                ledger._note(decision)
        decided = ledger.outcomes.keys()
        ledger.rows = {each["index"]: each["row"] for each in folder.read("rows") if each["index"] in decided}
        ledger.rewrites = {each["index"]: each["row"] for each in folder.read("rewrites") if each["row"]}
        for index in [index for index, outcome in ledger.outcomes.items() if outcome["cause"] == OVERRIDE]:
            ledger.rewrites.pop(index, None)  # from before the run was resumed with this mark
        if missing := set(range(1, max(last, last_decided - 1) + 1)) - steps:
            raise _incomplete(folder, f"steps.jsonl lacks {len(missing):,} steps, from step {min(missing)}")
        if last_decided < last:
            raise _incomplete(folder, f"decisions.jsonl ends at step {last_decided} of {last}")
        if unlogged := decided - ledger.rows.keys():
            raise _incomplete(folder, f"rows.jsonl lacks {len(unlogged):,} rows")
        return ledger

    def is_kept_as_given(self, index: int) -> bool:
        return index in self.outcomes and Reason(self.outcomes[index]["reason"]).is_kept

    def fate(self, index: int) -> Fate:
        if self.is_kept_as_given(index) or index in self.rewrites:
            return Fate.KEPT
        if index not in self.outcomes:
            return Fate.NEVER_DRAWN
        return Fate.FAULTY if Reason(self.outcomes[index]["reason"]).is_fault else Fate.OUTRANKED

    def overrule(self, index: int, choice: Choice) -> None:
        verdict = {"reason": choice.reason.value, "cause": OVERRIDE, "evidence": None}
        self._note(self.outcomes.get(index, {}) | verdict | {"index": index})
        self.rewrites.pop(index, None)

    def _note(self, decision: Row) -> None:
        earlier = self.outcomes.get(decision["index"])
        if earlier is None or _standing(decision) >= _standing(earlier):
            self.outcomes[decision["index"]] = {name: decision.get(name) for name in _REJECTION_NOTES}


def _standing(decision: Row) -> Standing:
    return Standing.of(Reason(decision["reason"]), decision.get("cause"))


def export(
    run: Path, path: Path | None, selection: Selection, prefix: str, overwrite: bool, overrides_file: Path | None = None
) -> tuple[Path, str]:
    """Write the selected rows. Returns the file, and an account of every row of the run."""
    folder = RunFolder.find(run)
    description, ledger = folder.description(), Ledger.read(folder)
    suffix = format_of(Path(description.get("source") or ""))
    path = path or folder.path / f"{selection}{suffix if suffix in SUFFIXES else '.jsonl'}"
    check_output(
        path, overrides_file, description.get("source"), *description.get("sources", ()), *map(folder.log, LOGS)
    )
    # An earlier run's export may be the very data of this one, and only that run may then replace it.
    is_from_export = any(column.endswith("_index") for row in ledger.rows.values() for column in row)
    output = Output(path, ("export", description["run"] if is_from_export else str(folder.path.resolve())), overwrite)

    originals, overrides = ledger.rows, Overrides.read(overrides_file)
    if "pool" in description and (selection == Selection.SOUND or overrides.marks.keys() - originals.keys()):
        originals = _all_rows(folder, description["pool"]["digest"]) | originals
    for index, mark in overrides.matched(originals.items()).marks.items():
        ledger.overrule(index, mark.choice)
    rows = list(_selected(ledger, originals, selection, prefix))
    account = _account(ledger, description)
    if not rows and selection != Selection.REJECTED:
        raise ValueError(f"There is no row to write. {account}")
    if selection == Selection.REJECTED and path.suffix.lower() in (".csv", ".tsv"):  # it is read in a spreadsheet
        rows = [{_inert(column): _inert(value) for column, value in row.items()} for row in rows]
    output.write(rows)
    return path, f"Wrote {len(rows):,} rows. {account}"


def _selected(ledger: Ledger, originals: dict[int, Row], selection: Selection, prefix: str) -> Iterator[Row]:
    for index, row in sorted(originals.items()):
        fate, is_rewritten = ledger.fate(index), index in ledger.rewrites
        if selection == Selection.REJECTED:
            if fate != Fate.NEVER_DRAWN and not ledger.is_kept_as_given(index):
                notes = ledger.outcomes[index] | {"rewritten": is_rewritten, "fingerprint": fingerprint(row)}
                yield _noted(row, prefix, index=index, decision="", **notes)
        elif fate == Fate.KEPT or (selection == Selection.SOUND and fate != Fate.FAULTY):
            notes = {"origin": "rewrite" if is_rewritten else "original", "fingerprint": fingerprint(row)}
            yield _noted(ledger.rewrites.get(index, row), prefix, index=index, **notes)


def _account(ledger: Ledger, description: Row) -> str:
    fates = Counter(map(ledger.fate, ledger.outcomes))
    rewritten = f" ({len(ledger.rewrites):,} as rewrites)" if ledger.rewrites else ""
    drawn = f"{fates[Fate.KEPT]:,} kept{rewritten}, {fates[Fate.OUTRANKED]:,} outranked, {fates[Fate.FAULTY]:,} faulty"
    if "pool" in description:
        total = description["pool"]["rows"]
        return f"Of the run's {total:,} rows: {drawn}, {total - fates.total():,} never drawn."
    cause = "Its data was a stream" if description.get("is_stream") else "It kept no copy of its data"
    return (
        f"Of the {fates.total():,} rows that the run drew: {drawn}. {cause}, so any rows that were never drawn can't "
        "be counted or exported."
    )


def _all_rows(folder: RunFolder, digest: str) -> dict[int, Row]:
    if saved_digest(folder.path) != digest:
        raise _incomplete(folder, f"the run's {SNAPSHOT}, which holds the rows that it never drew, is missing")
    return dict(saved_rows(folder.path))


def _incomplete(folder: RunFolder, gap: str) -> ValueError:
    return ValueError(
        f"The logs in {folder.path} are incomplete: {gap}. An export would leave rows out. If the run was resumed "
        "from a copied checkpoint, resume it with its `curation` folder beside the checkpoint."
    )


def _noted(row: Row, prefix: str, **notes: object) -> Row:
    if prefix and prefix + "index" in row and (prefix + "origin" in row or prefix + "reason" in row):
        earlier = {prefix + name for name in _NOTES}  # an earlier export's notes are about another run
        row = {column: value for column, value in row.items() if column not in earlier}
    if clashes := [prefix + name for name in notes if prefix + name in row]:
        raise ValueError(f"The data already has the columns {clashes}. Choose another --column_prefix.")
    return row | {prefix + name: value for name, value in notes.items()}


def _inert(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
