"""Reading and writing data sets, so that text stays the text it is."""

import csv
import io
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict, load_dataset, load_from_disk
from datasets.table import InMemoryTable

from srt.console import say
from srt.data.forms import INPUT_NAMES, INSTRUCTION_NAMES, RESPONSE_NAMES, as_text, columns_of
from srt.data.sample import Row
from srt.options import ColumnOptions

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_PREVIEW_ROWS = 64


class _Decimal(float):
    """A JSON number that remembers how it was written: an answer of 1.50 is not 1.5."""

    written: str

    def __new__(cls, written: str) -> "_Decimal":
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __str__(self) -> str:
        return self.written


def load_data(source: Any, options: ColumnOptions | None = None, split: str = "train", **hub_options: Any) -> Any:
    """A `Dataset` or `IterableDataset` from either of those, a list of rows, a file, a folder or a Hub id."""
    named = vars(ColumnOptions.read_from(options)).values()
    text_columns = {name.casefold() for name in (*INSTRUCTION_NAMES, *INPUT_NAMES, *RESPONSE_NAMES, *named) if name}
    if isinstance(source, list):
        source = dataset_of(source, text_columns)
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            source = load_from_disk(str(path))
        elif path.is_file() or path.suffix.lower() in SUFFIXES:
            source = _read_file(path, text_columns)
            source.info.download_checksums = {str(path.resolve()): {}}  # where `datasets` notes its own sources
        else:
            source = load_dataset(str(source), **hub_options)
    if isinstance(source, DatasetDict | IterableDatasetDict):
        if split not in source and len(source) > 1:
            raise ValueError(f"The data has no {split!r} split. Pass one of these: {', '.join(source)}.")
        source = source[split] if split in source else next(iter(source.values()))
    if not isinstance(source, Dataset | IterableDataset):
        raise TypeError(f"The data must be a Dataset, a list of rows, a file or a Hub id, not {type(source).__name__}.")
    if isinstance(source, Dataset) and not len(source):
        raise ValueError("The data has no rows.")
    return source


def whole_dataset(source: Any, options: ColumnOptions | None = None, split: str = "train") -> Dataset:
    dataset = load_data(source, options, split)
    return plain(dataset if isinstance(dataset, Dataset) else load_data(list(dataset), options))


def source_file(dataset: Any) -> str | None:
    """The local file that a data set was read from."""
    return next((name for name in dataset.info.download_checksums or () if Path(name).is_file()), None)


def preview(dataset: Any) -> list[Row]:
    return list(
        plain(dataset).take(min(_PREVIEW_ROWS, len(dataset)) if isinstance(dataset, Dataset) else _PREVIEW_ROWS)
    )


def plain(dataset: Any) -> Any:
    """The data set as Python values, even if a script has asked it for tensors."""
    is_transformed = isinstance(dataset, Dataset) and dataset.format["type"] == "custom"
    return dataset if is_transformed else dataset.with_format(None)


def rows_at(dataset: Dataset, positions: Iterable[int]) -> list[Row]:
    wanted = [int(position) for position in positions]
    return rows_of(dataset[wanted]) if wanted else []


def rows_of(columns: dict[str, list]) -> list[Row]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def dataset_of(rows: Sequence[Any], text_columns: Iterable[str] = ()) -> Dataset:
    """A data set that gives back the same values, whatever mix of types the rows hold."""
    columns: dict[str, list] = {}
    spellings: dict[str, str] = {}
    for position, row in enumerate(rows):
        for key, value in row.items() if isinstance(row, dict) else ():
            name = spellings.setdefault(key.casefold(), key)
            name = key if name != key and name in row else name
            if name not in columns:
                columns[name] = [None] * len(rows)
            columns[name][position] = value
    arrays = {name: _array(values, name.casefold() in text_columns) for name, values in columns.items()}
    return Dataset(InMemoryTable(pa.table(arrays)))


def _array(values: list, is_text: bool) -> pa.Array:
    nested = any(isinstance(value, list | dict) for value in values)
    if nested or not is_text:
        try:
            array = pa.array(values)
            if not nested or array.to_pylist() == values:  # Arrow gives every object the keys of all
                return array
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass
    if nested:
        return pa.array([json.dumps(value) for value in values], pa.json_())
    return pa.array(
        [None if value is None else as_text(value).encode(errors="replace") for value in values], pa.string()
    )


def _read_file(path: Path, text_columns: set[str]) -> Dataset:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} is not one of the file types that can be read: {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return Dataset(InMemoryTable(pq.read_table(path)))
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 (at byte {error.start}). Save it again as UTF-8.") from None
    if "\0" in text[:100]:
        raise ValueError(f"{path} is not UTF-8. Save it again as UTF-8.")
    return dataset_of(_table_rows(text, path) if suffix in (".csv", ".tsv") else _json_rows(text, path), text_columns)


def _json_rows(text: str, path: Path) -> list:
    try:
        document = json.loads(text, parse_float=_Decimal)
    except json.JSONDecodeError as error:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        by_line = {number: _json_line(line) for number, line in lines if line.strip()}
        broken = [number for number, row in by_line.items() if not isinstance(row, dict)]
        if text.lstrip().startswith("[") or len(broken) * 2 > len(by_line):
            raise ValueError(f"{path} is not valid JSON or JSON Lines: {error}.") from None
        if broken:
            say(f"{path}: {len(broken):,} lines aren't JSON objects (line {broken[0]}, for one), and are unscorable.")
        return list(by_line.values())
    if isinstance(document, dict) and len(document) == 1 and document.keys() & {"data", "train"}:
        (document,) = document.values()
    return document if isinstance(document, list) else [document]


def _json_line(line: str) -> Any:
    """A broken line stays as an empty row, so that it is reported and later rows keep their numbers."""
    try:
        return json.loads(line, parse_float=_Decimal)
    except json.JSONDecodeError:
        return None


def _table_rows(text: str, path: Path) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    first_line = text.lstrip().partition("\n")[0]
    separator = max(",;\t|", key=first_line.count)
    is_spaced = f"{separator} " in first_line
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    lines = (line for line in reader if any(map(str.strip, line)))
    try:
        header = [name.strip() for name in next(lines, [])]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise ValueError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
        rows = []
        for line in lines:
            if any(line[len(header) :]):
                raise ValueError(
                    f"{path}, line {reader.line_num}, has {len(line)} values, but the first line names {len(header)} "
                    "columns. Remove any title above the column names, and quote values that hold the separator."
                )
            # Line ends inside a value follow the system that saved the file.
            rows.append({name: value.replace("\r\n", "\n") for name, value in zip(header, line, strict=False) if name})
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}. Check its quotation marks.") from None
    return rows


def check_output(path: Path, *inputs: Any) -> None:
    """Fail before the work is done, not after."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"Can't write {path}. End its name in one of: {', '.join(SUFFIXES)}.")
    if path.resolve() in [Path(each).resolve() for each in inputs if each]:
        raise ValueError(f"The output would overwrite the input, {path}. Choose another name.")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_rows(rows: Sequence[Row], path: Path) -> None:
    """Write the format that the suffix names. The file appears whole or not at all."""
    check_output(path)
    suffix, partial = path.suffix.lower(), path.with_name(f"{path.name}.partial")
    if suffix == ".parquet":
        pq.write_table(dataset_of(rows).data.table, partial)
    else:
        with partial.open("w", encoding="utf-8", newline="") as file:
            if suffix == ".json":
                json.dump(list(rows), file, ensure_ascii=False, indent=1, default=str)
            elif suffix in (".csv", ".tsv"):
                columns = columns_of(rows)
                writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
                writer.writerows([columns, *([as_text(row.get(column)) for column in columns] for row in rows)])
            else:
                file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    partial.replace(path)
