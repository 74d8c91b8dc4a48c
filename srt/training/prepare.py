"""Tokenizing a data set for the trainer: in batches, in every form that we read, and keeping each row's number."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset

from srt.data.encoding import GAPS, SPANS_COLUMN, Encoder, annotation
from srt.data.forms import WEIGHT_NAMES, columns_of, find_columns
from srt.data.sample import IGNORED, Row, Sample
from srt.data.tables import Rows, plain, preview, rows_of
from srt.data.values import is_off

INDEX_COLUMN = "srt_index"

Tokenize = Callable[[list[Row], Sequence[int]], list[Sample]]


def numbered(dataset: Rows) -> Rows:
    """Rows that are tokenized already, but for those that are marked to be left out."""
    dataset = dataset.map(lambda _, indices: {INDEX_COLUMN: indices}, with_indices=True, batched=True)
    marks = list(find_columns(columns_of(preview(dataset)), *WEIGHT_NAMES))
    return dataset.filter(lambda *values: not any(map(is_off, values)), input_columns=marks) if marks else dataset


def tokenized(dataset: Rows, encoder: Encoder, max_length: int | None, processes: int | None) -> Rows:
    return with_tokens(dataset, encoder.tokenize, max_length, processes)


def with_tokens(dataset: Rows, tokenize: Tokenize, max_length: int | None, processes: int | None) -> Rows:
    """The data set with ids and labels. Like TRL, it drops rows that have no label left."""
    settings: dict[str, Any] = {"num_proc": processes, "desc": "Tokenizing"} if isinstance(dataset, Dataset) else {}
    dataset = plain(dataset).map(partial(_columns, tokenize, max_length), batched=True, with_indices=True, **settings)
    if isinstance(dataset, IterableDataset):
        return dataset.filter(lambda row: bool(row["labels"]))
    lengths = dataset.with_format("arrow")["labels"][:].combine_chunks().value_lengths().to_numpy()
    return dataset if lengths.all() else dataset.select(lengths.nonzero()[0])


def _columns(tokenize: Tokenize, max_length: int | None, batch: dict[str, list], indices: list[int]) -> Row:
    return token_columns(tokenize(rows_of(dict(batch)), indices), max_length)


def token_columns(samples: Sequence[Sample], max_length: int | None) -> dict[str, list]:
    return {
        "input_ids": [list(sample.ids[:max_length]) for sample in samples],
        "labels": [list(sample.labels[:max_length]) if has_a_place(sample, max_length) else [] for sample in samples],
        INDEX_COLUMN: [sample.index for sample in samples],
        SPANS_COLUMN: [annotation(sample, max_length) for sample in samples],
    }


def has_a_place(sample: Sample, max_length: int | None) -> bool:
    """Whether preparation keeps a row. One with a gap stays, with no labels, for a teacher to fill."""
    is_unfinished = sample.status in GAPS and not sample.is_trainable
    return is_unfinished or any(label != IGNORED for label in sample.labels[:max_length])
