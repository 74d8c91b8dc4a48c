"""Reading and writing data sets, so that text stays the text it is."""

import csv
import gzip
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict, load_dataset, load_from_disk

from srt.data.forms import CHAT_NAMES, INPUT_NAMES, INSTRUCTION_NAMES, RESPONSE_NAMES, SYSTEM_NAMES, columns_of
from srt.data.parsing import json_rows, table_rows
from srt.data.sample import Row
from srt.data.sources import SUFFIXES, data_files, files_of_split, format_of, has_configs
from srt.data.tables import Rows, dataset_from, dataset_of, padded_columns, plain, preview, rows_at  # noqa: F401
from srt.data.values import as_json, as_text, without_nulls
from srt.options import ColumnOptions

_TEXT_NAMES = (*INSTRUCTION_NAMES, *INPUT_NAMES, *RESPONSE_NAMES, *SYSTEM_NAMES, *CHAT_NAMES, "text")


def load_data(source: object, options: ColumnOptions | None = None, split: str = "train", **hub_options: Any) -> Rows:
    """A `Dataset` or `IterableDataset` from either of those, a list of rows, a file, a folder, a glob or a Hub id."""
    named = vars(ColumnOptions.read_from(options)).values()
    text_columns = {name.casefold() for name in (*_TEXT_NAMES, *named) if name}
    if isinstance(source, list):
        source = dataset_of(source, text_columns)
    elif isinstance(source, str | os.PathLike):
        source = _read_source(os.fspath(source), text_columns, split, hub_options)
    if isinstance(source, DatasetDict | IterableDatasetDict):
        if split not in source and len(source) > 1:
            raise ValueError(f"The data has no {split!r} split. Pass one of these: {', '.join(map(str, source))}.")
        source = source[split] if split in source else next(iter(source.values()))
    if not isinstance(source, Dataset | IterableDataset):
        raise TypeError(f"The data must be a Dataset, a list of rows, a file or a Hub id, not {type(source).__name__}.")
    if isinstance(source, Dataset) and not len(source):
        raise ValueError("The data has no rows.")
    return source


def whole_dataset(source: object, options: ColumnOptions | None = None, split: str = "train") -> Dataset:
    dataset = load_data(source, options, split)
    return plain(dataset) if isinstance(dataset, Dataset) else whole_dataset(list(dataset), options)


def source_files(dataset: Rows) -> list[str]:
    """The local files that a data set is known to be read from."""
    return [name for name in dataset.info.download_checksums or () if Path(name).is_file()]


def check_output(path: Path, *inputs: str | Path | None) -> None:
    """Fail before the work is done, not after."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"Can't write {path}. End its name in one of: {', '.join(SUFFIXES)}.")
    for source in filter(None, inputs):
        if path.resolve() in [file.resolve() for file in (Path(source), *data_files(source))]:
            raise ValueError(f"The output would overwrite the input, {path}. Choose another name.")
        if path.resolve().is_relative_to(Path(source).resolve()) or path.resolve().match(str(Path(source).resolve())):
            raise ValueError(f"{path} would be read as part of the input, {source}. Write it elsewhere.")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_rows(rows: Sequence[Row], path: Path) -> None:
    """Write the format that the suffix names."""
    check_output(path)
    suffix = path.suffix.lower()
    with replacing(path) as partial:
        if suffix == ".parquet":
            pq.write_table(dataset_of(rows).data.table, partial)
            return
        # Half of a surrogate pair has no UTF-8, and is written as the escape that JSON reads it from.
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if suffix == ".json":
                file.write("[\n" + ",\n".join(map(as_json, rows)) + "\n]\n")
            elif suffix in (".csv", ".tsv"):
                columns = columns_of(rows)
                writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
                writer.writerows([columns, *([as_text(row.get(column)) for column in columns] for row in rows)])
            else:
                file.writelines(as_json(row) + "\n" for row in rows)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write, so that the file appears at `path` whole or not at all."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read_source(source: str, text_columns: Collection[str], split: str, hub_options: dict[str, Any]) -> object:
    path = Path(source)
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return load_from_disk(source)
    files = data_files(source)
    if path.is_dir() and (has_configs(path) or hub_options.get("name") or not files):
        return load_dataset(source, **hub_options)
    if not files:
        if format_of(path) in SUFFIXES or "*" in source:
            raise FileNotFoundError(f"There is no file {source}.")
        return load_dataset(source, **hub_options)

    files = files_of_split(path, files, split) if path.is_dir() else files
    if len(files) > 1 and _are_parquet_shards(files):  # they may not fit in memory
        names = [str(file) for file in files]
        dataset = load_dataset("parquet", data_files=names, split="train", **hub_options)
    elif len(files) == 1 and format_of(files[0]) == ".parquet":
        dataset = dataset_from(pq.read_table(files[0]))
    else:
        dataset = dataset_of([row for file in files for row in file_rows(file, text_columns)], text_columns)
    dataset.info.download_checksums = {str(file.resolve()): {} for file in files}  # where `datasets` notes sources
    return dataset


def _are_parquet_shards(files: Sequence[Path]) -> bool:
    is_parquet = all(file.suffix == ".parquet" for file in files)
    return is_parquet and len({pq.read_schema(file).remove_metadata() for file in files}) == 1


def file_rows(path: Path, text_columns: Collection[str]) -> Iterable[object]:
    suffix = format_of(path)
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} is not one of the file types that can be read: {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        dataset = dataset_from(pq.read_table(path))
        padded = padded_columns(dataset)
        return (row | {column: without_nulls(row[column]) for column in padded} for row in dataset)
    try:
        content = path.read_bytes()
        text = (gzip.decompress(content) if path.suffix.lower() == ".gz" else content).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 (at byte {error.start}). Save it again as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}.") from None
    if "\0" in text[:100]:
        raise ValueError(f"{path} is not UTF-8. Save it again as UTF-8.")
    return table_rows(text, path, text_columns) if suffix in (".csv", ".tsv") else json_rows(text, path)
