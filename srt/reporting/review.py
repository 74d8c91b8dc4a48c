"""The rows that the report puts before a reviewer."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

import pandas as pd

from srt.data.forms import detect_form
from srt.data.sample import OK, Row, UnusableRow, is_trained
from srt.data.values import as_text
from srt.options import ColumnOptions, Reason
from srt.reporting import explanations
from srt.reporting.excerpts import Piece, excerpt
from srt.reporting.grounds import SURPRISING, is_suspected
from srt.selection.overrides import fingerprint

# These keep a page to a few megabytes.
_MOST_REJECTED, _MOST_KEPT = 1500, 500
_MOST_CHARACTERS = 2_000_000


class Group(StrEnum):
    REJECTED = auto()
    DOUBTFUL = auto()  # it was kept
    SCORED = auto()  # nothing was decided


class Shown(NamedTuple):
    row: Row
    instructions: list[str]  # one for each turn
    answers: list[str]


@dataclass(frozen=True)
class Entry:
    index: int
    fingerprint: str
    group: Group
    reason: str
    label: str
    meaning: str
    notes: list[str]
    numbers: dict[str, float | None]  # by heading
    instruction: list[Piece]
    answer: list[Piece]


@dataclass(frozen=True)
class Review:
    title: str
    entries: list[Entry]
    totals: dict[Group, int]  # of the rows that could have been listed
    marks: Sequence[Sequence[object]] = ()  # those that the run was given

    @property
    def labels(self) -> list[tuple[str, int]]:
        return Counter(each.label for each in self.entries).most_common()

    @property
    def headings(self) -> list[str]:
        """Of the numbers that any row has."""
        names = self.entries[0].numbers
        return [name for name in names if any(each.numbers[name] is not None for each in self.entries)]


Fetch = Callable[[list[int]], Mapping[int, Shown]]


def review_verdicts(
    rejected: pd.DataFrame, kept: pd.DataFrame, fetch: Fetch, marks: Sequence[Sequence[object]] = ()
) -> Review:
    """`rejected` has a decision on each rejected row, and `kept` one on each kept row that is worth a look."""
    is_sound = rejected["reason"].isin([reason for reason in Reason if not reason.is_fault])
    # Where there are too many, each cause gets an equal share, and rows that were only outranked get what is left.
    turn = rejected.groupby(["reason", "cause"], dropna=False).cumcount(ascending=False)
    shown = rejected.assign(is_sound=is_sound, turn=turn).sort_values(["is_sound", "turn"]).head(_MOST_REJECTED)
    shown = shown.sort_values(["is_sound", "doubt"], ascending=[True, False])
    doubtful = kept.sort_values(["doubt", "junk_probability"], ascending=False).head(_MOST_KEPT)
    parts = [
        (Group.REJECTED, shown[~shown["is_sound"]]),
        (Group.DOUBTFUL, doubtful),
        (Group.REJECTED, shown[shown["is_sound"]]),
    ]
    totals = {Group.REJECTED: len(rejected), Group.DOUBTFUL: len(kept)}
    return Review("Rejected rows, and doubtful ones", _entries(parts, fetch), totals, marks)


def review_scores(scores: pd.DataFrame, fetch: Fetch) -> Review:
    worst = scores.sort_values(["rifd", "ifd"], ascending=False, na_position="first").head(_MOST_REJECTED)
    entries = _entries([(Group.SCORED, worst)], fetch)
    return Review("Rows, the most doubtful first", entries, {Group.SCORED: len(scores)})


def texts_of(rows: Sequence[Row], columns: ColumnOptions) -> list[Shown]:
    """Each row with its instruction and answer, or with all of its columns where those can't be told."""
    form = detect_form(rows, columns) if rows else None

    def shown(row: Row) -> Shown:
        try:
            messages = form.messages(row) if form else None
        except UnusableRow:
            messages = None
        if not messages:
            return Shown(row, [as_text(row)], [])
        spoken = [each for each in messages if each["content"]]
        asked = [each["content"] for each in spoken if each["role"] == "user"]
        return Shown(
            row, asked, [each["content"] for each in spoken if each["role"] == "assistant" and is_trained(each)]
        )

    return list(map(shown, rows))


def _entries(parts: Iterable[tuple[Group, pd.DataFrame]], fetch: Fetch) -> list[Entry]:
    decisions = [
        (group, decision)
        for group, rows in parts
        for decision in rows.astype(object).where(rows.notna(), None).to_dict("records")
    ]
    texts = fetch([decision["index"] for _, decision in decisions])
    room = _MOST_CHARACTERS // max(1, 2 * len(decisions))
    return [_entry(group, each, texts.get(each["index"]), room) for group, each in decisions]


def _entry(group: Group, decision: Row, shown: Shown | None, room: int) -> Entry:
    reason, cause = _grounds(decision)
    is_explained = group != Group.SCORED or reason == Reason.UNSCORABLE
    highlights = () if decision.get("surprising") is None else decision["surprising"]
    return Entry(
        index=decision["index"],
        fingerprint=fingerprint(shown.row) if shown else "",
        group=group,
        reason=reason,
        label=explanations.label(reason, cause) if is_explained else OK,
        meaning=explanations.meaning(reason, cause) if is_explained else "",
        notes=list(_notes(group, decision, reason)),
        numbers={"Doubt": decision.get("doubt"), "IFD": decision["ifd"], "r-IFD": decision["rifd"]},
        instruction=excerpt(shown.instructions, (), room) if shown else [],
        answer=excerpt(shown.answers, highlights, room) if shown else [],
    )


def _grounds(decision: Row) -> tuple[Reason, str | None]:
    """Version 1 of the log has no causes, and a file of plain scores has no reasons either."""
    status = None if decision["status"] == OK else decision["status"]
    repeat = None if decision.get("duplicate_of") is None else Reason.DUPLICATE
    reason = Reason(decision.get("reason") or (Reason.UNSCORABLE if status else Reason.SELECTED))
    cause = decision.get("cause") or decision.get("doubted_for") or status or repeat
    if cause or reason != Reason.SELECTED:
        return reason, cause
    return reason, Group.DOUBTFUL if is_suspected(decision.get("junk_probability") or 0) else SURPRISING


def _notes(group: Group, decision: Row, reason: Reason) -> Iterable[str]:
    if group == Group.DOUBTFUL and not reason.is_kept:
        yield f"Rejected at step {decision['step']:,}, and kept at another"
    if decision.get("is_rewritten"):
        yield "The teacher's rewrite was trained on. Either mark discards it"
    if decision.get("duplicate_of") is not None:
        yield f"Repeats row {int(decision['duplicate_of'])}"
    if decision.get("evidence") is not None:
        yield f"{explanations.unit(decision['cause'])}: {decision['evidence']:.2f}"
    elif group == Group.DOUBTFUL and (decision.get("junk_probability") or 0) >= 0.01:
        yield f"Chance of a fault: {decision['junk_probability']:.0%}"
