"""The rows that a run draws from: what the trainer has prepared, matched with what the user gave."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from srt.data.encoding import Encoder
from srt.data.files import source_files
from srt.data.forms import Chat
from srt.data.sample import OK, Sample
from srt.data.snapshot import save_rows
from srt.data.survey import spread_positions
from srt.data.tables import Rows, plain, preview, rows_at
from srt.digest import digest
from srt.training.adoption import source_ids
from srt.training.prepare import has_a_place

REFERENCE_ROWS = 64
_CHUNK_ROWS = 1000
_ANY_DAY = date(2024, 6, 15)


class Pool:
    """A position is a row of `prepared`, and `indices` gives its row in `source`. Either may be the other."""

    def __init__(
        self, source: Rows, encoder: Encoder, prepared: Dataset | None = None, indices: np.ndarray | None = None
    ) -> None:
        self.source, self.encoder = plain(source), encoder
        self.prepared = None if prepared is None else plain(prepared)
        self.is_stream = not isinstance(source, Dataset)
        self.indices = (
            np.arange(0 if self.is_stream else len(self._table), dtype=np.int32) if indices is None else indices
        )

    def at(self, positions: Sequence[int] | np.ndarray) -> list[Sample]:
        indices = self.indices[positions].tolist()
        examples = None if self.prepared is None else rows_at(self.prepared, positions)
        return self.encoder.encode(rows_at(self._table, indices), indices, examples)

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

    def with_indices(self, indices: np.ndarray) -> Iterator[Sample]:
        """The rows with these numbers in `source`, which are in ascending order."""
        if self.is_stream:
            wanted = set(indices.tolist())
            yield from (each for each in islice(self.stream(), max(wanted, default=-1) + 1) if each.index in wanted)
            return
        for start in range(0, len(indices), _CHUNK_ROWS):
            chunk = indices[start : start + _CHUNK_ROWS].tolist()
            yield from self.encoder.encode(rows_at(self.source, chunk), chunk)

    def token_counts(self) -> np.ndarray:
        return np.fromiter((len(ids) for ids in source_ids(self._table, self.encoder)), np.int32)

    def dropped(self) -> list[Sample]:
        """The rows that preparation has dropped as unusable, but not those that a script left out on purpose."""
        return self.encoder.encode(rows_at(self._table, self._dropped_indices), self._dropped_indices)

    @cached_property
    def _dropped_indices(self) -> list[int]:
        missing = [] if self.is_stream else np.setdiff1d(np.arange(len(self._table)), self.indices).tolist()
        chunks = (missing[start : start + _CHUNK_ROWS] for start in range(0, len(missing), _CHUNK_ROWS))
        samples = (sample for chunk in chunks for sample in self.encoder.encode(rows_at(self._table, chunk), chunk))
        limit = self.encoder.max_length
        return [sample.index for sample in samples if sample.status != OK and not has_a_place(sample, limit)]

    def rendering_digest(self, day: date = _ANY_DAY) -> str:
        """It changes with whatever turns rows into tokens. A template that prints the date is told that it is `day`."""
        samples, renderer = self.reference(), self.encoder.renderer
        ids = [sample.ids for sample in samples]
        if renderer.prints_date and isinstance(renderer.schema.form, Chat):
            encoder, rows = replace(self.encoder, renderer=renderer.on(day)), [sample.row for sample in samples]
            limit = None if self.prepared is None else encoder.max_length
            ids = [sample.ids[:limit] for sample in encoder.tokenize(rows, range(len(rows)))]
        elif renderer.prints_date and renderer.formatting_func:  # which may apply the template itself
            ids = [sample.response_ids[:1] + sample.instruction_ids for sample in samples]
        return digest([sorted(self.encoder.tokenizer.get_vocab().items()), *ids])

    def record(self, folder: Path) -> dict[str, Any]:
        """Leave in a run's folder what `srt export` needs. Returns entries for the run's description."""
        files = source_files(self.source)
        entries = {"source": next(iter(files), None), "sources": files, "is_stream": self.is_stream}
        if self.is_stream:
            return entries
        indices = np.union1d(self.indices, np.array(self._dropped_indices, dtype=np.int32))
        save_rows(self._table, indices, self.digest(), folder)
        return entries | {"pool": {"rows": len(indices), "digest": self.digest()}}

    def digest(self) -> str:
        return self._digest

    @property
    def _table(self) -> Dataset:
        assert isinstance(self.source, Dataset), "a stream has no positions"
        return self.source

    @cached_property
    def _digest(self) -> str:
        chunks = [preview(self.source)] if self.is_stream else self._table.iter(_CHUNK_ROWS)
        return digest([digest(chunks), zlib.crc32(self.indices.astype(np.int32).tobytes())])
