"""Rows into a `Dataset` and out again, with every value as it was."""

from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias, TypeVar, cast

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features, IterableDataset, Json
from datasets.table import InMemoryTable

from srt.console import say
from srt.data.sample import Row
from srt.data.values import JSON, MAX_DEPTH, as_json, as_text, is_too_deep

Rows: TypeAlias = Dataset | IterableDataset

SameRows = TypeVar("SameRows", bound=Rows)

_PREVIEW_ROWS = 64


class _ExactJson(Json):
    """The parser that `datasets` uses turns 0.3 into 0.30000000000000004, and refuses long integers."""

    def decode_example(self, example_data: str | None, token_per_repo_id: object = None) -> object:
        return None if example_data is None else JSON.decode(example_data)


def dataset_of(rows: Sequence[object], text_columns: Collection[str] = ()) -> Dataset:
    """A data set that gives back the same values, whatever mix of types the rows hold."""
    columns: dict[str, list] = {}
    spellings: dict[str, str] = {}
    for position, row in enumerate(rows):
        for key, value in row.items() if isinstance(row, dict) else ():
            name = spellings.setdefault(key.casefold(), key)
            name = key if name != key and isinstance(row, dict) and name in row else name
            if name not in columns:
                columns[name] = [None] * len(rows)
            if is_too_deep(value):
                say(f"Row {position} has a `{key}` that is nested more than {MAX_DEPTH} deep, and is read as empty.")
            else:
                columns[name][position] = value
    arrays = {name: _array(values, name.casefold() in text_columns) for name, values in columns.items()}
    return dataset_from(pa.table(arrays))


def dataset_from(table: pa.Table) -> Dataset:
    features = Features.from_arrow_schema(table.schema)
    features.update({name: _ExactJson() for name, each in features.items() if isinstance(each, Json)})
    return Dataset(InMemoryTable(table), DatasetInfo(features=features))


def with_columns(dataset: Dataset, arrays: dict[str, pa.Array]) -> Dataset:
    table = dataset.with_format("arrow")[:]
    for name, array in arrays.items():
        table = table.append_column(name, array)
    return dataset_from(table)


def padded_columns(dataset: Rows) -> list[str]:
    """The columns of structs, where a null can't be told from a key that only other rows have."""
    schema = dataset.features.arrow_schema if dataset.features else ()
    return [each.name for each in schema if "struct<" in str(each.type) and "arrow.json" not in str(each.type)]


def preview(dataset: Rows) -> list[Row]:
    count = min(_PREVIEW_ROWS, len(dataset)) if isinstance(dataset, Dataset) else _PREVIEW_ROWS
    return list(plain(dataset).take(count))


def plain(dataset: SameRows) -> SameRows:
    """The data set as Python values, even if a script has asked it for tensors."""
    is_transformed = isinstance(dataset, Dataset) and dataset.format["type"] == "custom"
    return dataset if is_transformed else cast(SameRows, dataset.with_format(None))


def rows_at(dataset: Dataset, positions: Iterable[int]) -> list[Row]:
    wanted = [int(position) for position in positions]
    return rows_of(dataset[wanted]) if wanted else []


def numbered_rows(dataset: Rows, positions: Collection[int]) -> Iterable[tuple[int, Row]]:
    """The rows at those of the positions that exist. A stream is read as far as the last."""
    if isinstance(dataset, Dataset):
        return ((position, dataset[position]) for position in positions if position < len(dataset))
    rows = zip(range(max(positions, default=-1) + 1), dataset, strict=False)
    return ((position, row) for position, row in rows if position in positions)


def rows_of(columns: dict[str, list]) -> list[Row]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _array(values: list, is_text: bool) -> pa.Array:
    nested = any(isinstance(value, list | dict) for value in values)
    if nested or not is_text:
        try:
            array = pa.array(values)
            if not nested or _survives(values, array):
                return array
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass
    if nested:
        return pa.array([None if value is None else as_json(value, ensure_ascii=True) for value in values], pa.json_())
    texts = [None if value is None else as_text(value).encode(errors="replace") for value in values]
    return pa.array(texts, pa.string())


def _survives(values: list, array: pa.Array) -> bool:
    """Arrow gives every object the keys of all, in one order, and makes 4 into 4.0 beside 2.5."""
    return all(_is_same(value, stored.as_py()) for value, stored in zip(values, array, strict=True))


def _is_same(value: object, stored: object) -> bool:
    if isinstance(value, dict) and isinstance(stored, dict):
        # A null of the row's own would later be taken for padding.
        is_alike = list(value) == list(stored) and None not in value.values()
        return is_alike and all(map(_is_same, value.values(), stored.values()))
    if isinstance(value, list) and isinstance(stored, list):
        return all(map(_is_same, value, stored))
    return type(value) is type(stored) or not isinstance(value, int | float)
