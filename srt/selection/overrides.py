"""A person's marks on rows, which overrule whatever curation would decide."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple, Self

from srt.data.files import file_rows
from srt.data.sample import Row
from srt.data.values import as_text
from srt.digest import digest
from srt.options import Reason

OVERRIDE = "override"  # the cause of a decision that a mark has made
EXPORT_PREFIX = "curation_"

_COLUMNS = ("index", "decision", "fingerprint")
_WHOLE_NUMBER = re.compile(r"([0-9]+)(?:[.,]00?)?")  # 1.000 may be one or a thousand


class Choice(StrEnum):
    KEEP = auto()
    DROP = auto()

    @property
    def reason(self) -> Reason:
        return Reason.PROTECTED if self == Choice.KEEP else Reason.VETOED


class Mark(NamedTuple):
    choice: Choice
    fingerprint: str  # of the row that was marked. Empty where the table doesn't say


def fingerprint(row: Row) -> str:
    """A short name for a row's content, which stays the same in a log or in another file format."""
    logged = json.loads(json.dumps(row, default=str))
    texts = {column: " ".join(as_text(value).split()) for column, value in logged.items()}
    # It starts with a letter, so that no spreadsheet takes it for a number.
    return "r" + digest(sorted(item for item in texts.items() if item[1]))[:11]


@dataclass(frozen=True)
class Overrides:
    marks: Mapping[int, Mark] = field(default_factory=dict)
    path: Path = Path()

    @classmethod
    def read(cls, name: str | Path | None) -> Self:
        """From a table with `index` and `decision`, under an export's prefix or none. A blank decision is no mark."""
        if name is None:
            return cls()
        path = Path(name)
        if not path.is_file():
            raise FileNotFoundError(f"There is no overrides file {path}.")
        if not path.stat().st_size:
            raise ValueError(f"{path} is empty. It needs the columns `index` and `decision`.")
        rows = _table(path)
        marks: dict[int, Mark] = {}
        for index, mark in _marks(rows, path) if rows else ():
            if marks.setdefault(index, mark).choice != mark.choice:
                raise ValueError(f"{path} marks row {index} both `keep` and `drop`. Remove one of the two.")
        return cls(marks, path)

    def choice(self, index: int) -> Choice | None:
        return self.marks[index].choice if index in self.marks else None

    def matched(self, rows: Iterable[tuple[int, Row]]) -> Self:
        """The marks, each with the fingerprint of its row among `rows`. Marks made on other data are refused."""
        actual = {index: fingerprint(row) for index, row in rows if index in self.marks}
        if missing := self.marks.keys() - actual.keys():
            raise ValueError(
                f"{self.path} marks row {max(missing)}, which is out of range: the data has no such row. `index` "
                "counts from 0. Were the marks made on other data?"
            )
        if changed := [index for index, mark in self.marks.items() if mark.fingerprint not in ("", actual[index])]:
            raise ValueError(
                f"The marks in {self.path} were made on other data: {len(changed):,} of the {len(actual):,} marked "
                f"rows have changed or moved (row {changed[0]}, for one). Use the data that was reviewed, split as it "
                "was then. To apply the marks by `index` alone, delete their fingerprint column."
            )
        return type(self)({index: Mark(mark.choice, actual[index]) for index, mark in self.marks.items()}, self.path)

    def describe(self) -> str:
        kept = sum(mark.choice == Choice.KEEP for mark in self.marks.values())
        return f"{self.path} marks rows: {kept:,} to keep and {len(self.marks) - kept:,} to drop."


def _table(path: Path) -> list[dict[str, str]]:
    """Every cell as text, without the case and the spaces that a spreadsheet may have added."""
    rows = []
    for number, row in enumerate(file_rows(path, [*_COLUMNS, *(EXPORT_PREFIX + name for name in _COLUMNS)]), 1):
        if not (isinstance(row, dict) and row):
            raise ValueError(f"Entry {number} of {path} is broken, and may hold a mark. Mend it or remove it.")
        rows.append({name.strip().casefold(): as_text(value).strip().casefold() for name, value in row.items()})
    return rows


def _marks(rows: list[dict[str, str]], path: Path) -> Iterable[tuple[int, Mark]]:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    prefix = _prefix(columns)
    # A reviewer may fill in an export's own column, or add a plain one.
    decisions = [name for name in (prefix + "decision", "decision") if name in columns]
    if prefix + "index" not in columns or not decisions:
        raise ValueError(f"{path} needs the columns `index` and `decision`. It has: {', '.join(columns)}.")
    decision = next((name for name in decisions if any(row.get(name) for row in rows)), decisions[0])
    for row in filter(lambda row: row.get(decision), rows):
        index, word = row.get(prefix + "index", ""), row[decision]
        if not (number := _WHOLE_NUMBER.fullmatch(index)):
            raise ValueError(f"{path} has the index {index!r}. Write a row's number in plain digits, from 0.")
        if word not in list(Choice):
            raise ValueError(f"{path} has {word!r} as `{decision}` of row {index}. Write `keep`, `drop` or nothing.")
        yield int(number[1]), Mark(Choice(word), row.get(prefix + "fingerprint", ""))


def _prefix(columns: list[str]) -> str:
    """The data may have an `index` of its own. Ours is the last that has our other columns beside it."""
    prefixes = [name.removesuffix("index") for name in reversed(columns) if name.endswith("index")]
    signs = ("fingerprint", "origin", "rewritten", "rifd", "decision")
    return max(prefixes, key=lambda prefix: [prefix + name in columns for name in signs], default="")
