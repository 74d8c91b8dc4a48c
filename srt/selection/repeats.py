"""Rows that repeat an earlier one, and text that many unrelated rows share."""

import json
import sqlite3
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from datasketch import MinHash

from srt.data.sample import Sample, answer_places
from srt.scoring.neighbours import MIXED
from srt.scoring.reference import Reference

_HASHES = 64  # for each side of a row
_BANDS = 16
_ALIKE = 0.8  # both sides must share this much
_SHINGLE = 5  # characters
_MOST_CHARACTERS = 2000


class Repeat(NamedTuple):
    of: int
    similarity: float


class Repeats:
    """MinHash over both sides of each row. The index is a temporary file, so memory doesn't grow with the pool."""

    def __init__(self, reference: Sequence[Sample]) -> None:
        # Wording that a whole task shares would make all of its rows look alike.
        distinct = {tuple(_sides(sample)) for sample in reference}
        counts = Counter(shingle for sides in distinct for shingle in set().union(*map(_shingles, sides)))
        self._common = {shingle for shingle, count in counts.items() if count >= max(6, len(distinct) // 32)}
        self._empty = MinHash(_HASHES, hashfunc=zlib.crc32)
        self._index = sqlite3.connect("")
        self._index.executescript(
            "CREATE TABLE signatures (row INTEGER PRIMARY KEY, signature BLOB);"
            "CREATE TABLE bands (band INTEGER, row INTEGER, PRIMARY KEY (band, row)) WITHOUT ROWID;"
        )

    def __contains__(self, index: int) -> bool:
        return bool(self._index.execute("SELECT 1 FROM signatures WHERE row = ?", (index,)).fetchone())

    def note(self, sample: Sample) -> Repeat | None:
        """The earlier row that this one repeats. If there is none, later rows are compared with this one too."""
        if sample.index in self:
            return None
        signature, bands = self._keys(sample)
        earlier = self._index.execute(
            "SELECT DISTINCT row, signature FROM bands JOIN signatures USING (row) "
            f"WHERE band IN ({', '.join('?' * _BANDS)}) LIMIT 64",
            bands,
        )
        for row, stored in earlier:
            similarity = (np.frombuffer(stored, signature.dtype).reshape(2, -1) == signature).mean(axis=1).min()
            if similarity >= _ALIKE:
                return Repeat(row, float(similarity))
        self._store(sample.index, signature, bands)
        return None

    def add(self, sample: Sample) -> None:
        self._store(sample.index, *self._keys(sample))

    def forget(self, index: int) -> None:
        """A faulty row must not cost its sound copy a place."""
        self._index.execute("DELETE FROM signatures WHERE row = ?", (index,))

    def _keys(self, sample: Sample) -> tuple[np.ndarray, list[int]]:
        signature = np.array([self._signature(text) for text in _sides(sample)])
        bands = signature.T.reshape(_BANDS, -1).tolist()
        return signature, [hash((number, *band)) for number, band in enumerate(bands)]

    def _store(self, index: int, signature: np.ndarray, bands: list[int]) -> None:
        self._index.execute("INSERT INTO signatures VALUES (?, ?)", (index, signature.tobytes()))
        self._index.executemany("INSERT OR IGNORE INTO bands VALUES (?, ?)", [(band, index) for band in bands])

    def _signature(self, text: str) -> np.ndarray:
        hashes = self._empty.copy()
        hashes.update_batch([each.encode(errors="replace") for each in _shingles(text) - self._common or {text}])
        return hashes.digest().astype(np.uint16)


def _sides(sample: Sample) -> Iterator[str]:
    calls = [call for place in answer_places(sample.messages) for call in sample.messages[place].get("tool_calls", ())]
    for text in (sample.instruction, sample.response + (json.dumps(calls) if calls else "")):
        text = " ".join(text.casefold().split()).strip(".!?")
        yield text[:_MOST_CHARACTERS] + text[_MOST_CHARACTERS:][-_MOST_CHARACTERS:]


def _shingles(text: str) -> set[str]:
    return {text[start : start + _SHINGLE] for start in range(len(text) - _SHINGLE + 1)}


class StockText(NamedTuple):
    text: str
    is_whole_answer: bool
    rows: int
    of_rows: int


def stock_texts(reference: Reference) -> list[StockText]:
    """Answers and preambles of five words or more that many rows of the sample share, but not as the form of a task."""
    users: dict[tuple[str, bool], dict[str, int]] = defaultdict(dict)  # by text, then by instruction: its kind
    for turn in reference.first_turns:
        words = turn.said.split()
        for text, is_whole in ((" ".join(words), True), (" ".join(words[:8]), False)):
            if len(words) >= (5 if is_whole else 9):
                users[text, is_whole][turn.asked] = max(turn.kind, MIXED)
    found: list[StockText] = []
    for (text, is_whole), kinds in sorted(users.items(), key=lambda item: (-len(item[1]), not item[0][1])):
        is_one_task = len(set(kinds.values())) == 1 and MIXED not in kinds.values()
        is_told = any(each.text.startswith(text) and each.rows == len(kinds) for each in found)
        if len(kinds) >= max(4, len(reference.samples) // 100) and not (is_one_task or is_told):
            found.append(StockText(text[:200], is_whole, len(kinds), len(reference.samples)))
    return found[:5]
