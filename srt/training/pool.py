"""The rows that a run draws from: what the trainer has prepared, matched with what the user gave."""

import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from srt.data.encoding import Encoder
from srt.data.files import plain, preview, rows_at, rows_of, source_file
from srt.data.sample import OK, Sample
from srt.data.survey import spread_positions
from srt.digest import digest
from srt.training.prepare import INDEX_COLUMN

REFERENCE_ROWS = 64
_CHUNK_ROWS = 1000


class Pool:
    """A position is a row of `prepared`, and `indices` gives its row in `source`. Either may be the other."""

    def __init__(self, source: Any, encoder: Encoder, prepared: Any = None, indices: np.ndarray | None = None) -> None:
        self.source, self.encoder = plain(source), encoder
        self.prepared = None if prepared is None else plain(prepared)
        self.is_stream = not isinstance(source, Dataset)
        self.indices = np.arange(0 if self.is_stream else len(source), dtype=np.int32) if indices is None else indices

    def at(self, positions: Sequence[int] | np.ndarray) -> list[Sample]:
        indices = self.indices[positions].tolist()
        examples = None if self.prepared is None else rows_at(self.prepared, positions)
        return self.encoder.encode(rows_at(self.source, indices), indices, examples)

    def stream(self) -> Iterator[Sample]:
        rows, start = iter(self.source), 0
        while chunk := list(islice(rows, REFERENCE_ROWS)):
            yield from self.encoder.encode(chunk, range(start, start + len(chunk)))
            start += len(chunk)

    def reference(self, count: int = REFERENCE_ROWS) -> list[Sample]:
        """A fixed sample of the pool."""
        if self.is_stream:
            return list(islice(self.stream(), count))
        return self.at(spread_positions(len(self.indices), count))

    def token_counts(self) -> np.ndarray:
        return np.fromiter((len(ids) for ids in _source_ids(self.source, self.encoder)), np.int32)

    def dropped(self) -> list[Sample]:
        """The rows that preparation has dropped as unusable, but not those that a script left out on purpose."""
        return self.encoder.encode(rows_at(self.source, self._dropped_indices), self._dropped_indices)

    @cached_property
    def _dropped_indices(self) -> list[int]:
        missing = [] if self.is_stream else np.setdiff1d(np.arange(len(self.source)), self.indices).tolist()
        chunks = (missing[start : start + _CHUNK_ROWS] for start in range(0, len(missing), _CHUNK_ROWS))
        samples = (sample for chunk in chunks for sample in self.encoder.encode(rows_at(self.source, chunk), chunk))
        return [sample.index for sample in samples if sample.status != OK]

    def rendering_digest(self) -> str:
        """It changes with whatever turns rows into tokens."""
        vocabulary = sorted(self.encoder.tokenizer.get_vocab().items())
        return digest([vocabulary, *(sample.ids for sample in self.reference())])

    def record(self, folder: Path) -> dict[str, Any]:
        """Leave in a run's folder what `srt export` needs. Returns entries for the run's description."""
        return {"source": source_file(self.source)}

    def digest(self) -> str:
        chunks = [preview(self.source)] if self.is_stream else self.source.iter(_CHUNK_ROWS)
        return digest([digest(chunks), zlib.crc32(self.indices.astype(np.int32).tobytes())])


def match_rows(raw: Dataset, prepared: Dataset, encoder: Encoder) -> np.ndarray | None:
    """Each prepared row's place in the raw data, or None if some have none. Rows are known by their ids."""
    raw, prepared = plain(raw), plain(prepared)
    if INDEX_COLUMN in prepared.column_names:
        return np.asarray(prepared.with_format("arrow")[INDEX_COLUMN][:], dtype=np.int32)
    length = encoder.max_length
    if len(raw) == len(prepared):  # the usual case needs no second pass over the data
        positions = spread_positions(len(raw), _CHUNK_ROWS)
        ours = [ids[:length] for ids in _source_ids(raw.select(positions), encoder)]
        if ours == [tuple(row["input_ids"][:length]) for row in rows_at(prepared, positions)]:
            return np.arange(len(raw), dtype=np.int32)

    known = np.fromiter((hash(ids[:length]) for ids in _source_ids(raw, encoder)), np.int64)
    chunks = prepared.select_columns("input_ids").iter(_CHUNK_ROWS)
    wanted = np.fromiter((hash(tuple(ids[:length])) for chunk in chunks for ids in chunk["input_ids"]), np.int64)
    known_order, wanted_order = known.argsort(kind="stable"), wanted.argsort(kind="stable")
    known, wanted = known[known_order], wanted[wanted_order]
    first, end = known.searchsorted(wanted), known.searchsorted(wanted, side="right")
    if (first == end).any():
        return None
    copy_number = np.arange(len(wanted)) - wanted.searchsorted(wanted)  # equal rows pair off in order
    indices = np.empty(len(wanted), dtype=np.int32)
    indices[wanted_order] = known_order[np.minimum(first + copy_number, end - 1)]
    return indices


def _source_ids(source: Dataset, encoder: Encoder) -> Iterator[tuple[int, ...]]:
    for chunk in source.iter(_CHUNK_ROWS):
        if "input_ids" in chunk:
            yield from (tuple(ids or ()) for ids in chunk["input_ids"])
        else:
            rows = rows_of(chunk)
            yield from (sample.ids for sample in encoder.tokenize(rows, range(len(rows))))
