"""A run's own copy of its rows, from which those that it never drew can be exported."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset

from srt.data.files import replacing
from srt.data.sample import Row
from srt.data.tables import dataset_from

SNAPSHOT = "pool.arrow"

_INDEX = "srt_row"
_CHUNK_ROWS = 10_000


def save_rows(dataset: Dataset, indices: np.ndarray, digest: str, folder: Path) -> None:
    """Copy the rows at `indices`, as Arrow holds them, unless the folder has the data with this digest already."""
    path = folder / SNAPSHOT
    if saved_digest(folder) == digest:
        return
    table = dataset.with_format("arrow")
    schema = table[:1].schema.append(pa.field(_INDEX, pa.int64())).with_metadata({"digest": digest})
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with replacing(path) as partial, pa.ipc.new_file(str(partial), schema, options=options) as file:
        for start in range(0, len(indices), _CHUNK_ROWS):
            wanted = indices[start : start + _CHUNK_ROWS].astype(np.int64)
            first, last = int(wanted[0]), int(wanted[-1])
            rows = table[first : last + 1] if last - first < len(wanted) else table[wanted.tolist()]
            file.write_table(rows.append_column(_INDEX, pa.array(wanted)).combine_chunks())


def saved_digest(folder: Path) -> str | None:
    if not (folder / SNAPSHOT).exists():
        return None
    with pa.ipc.open_file(str(folder / SNAPSHOT)) as file:
        return file.schema.metadata[b"digest"].decode()


def saved_rows(folder: Path) -> Iterator[tuple[int, Row]]:
    with pa.ipc.open_file(str(folder / SNAPSHOT)) as file:
        for number in range(file.num_record_batches):
            for row in dataset_from(pa.Table.from_batches([file.get_batch(number)])):
                yield row.pop(_INDEX), row
