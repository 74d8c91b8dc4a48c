"""Tokenizing a data set for the trainer: in batches, in every form that we read, and keeping each row's number."""

from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset

from srt.data.encoding import Encoder
from srt.data.files import plain, rows_of
from srt.data.sample import IGNORED, Row

INDEX_COLUMN = "srt_index"


def numbered(dataset: Any) -> Any:
    return dataset.map(lambda _, indices: {INDEX_COLUMN: indices}, with_indices=True, batched=True)


def tokenized(dataset: Any, encoder: Encoder, max_length: int | None, processes: int | None) -> Any:
    """The ids and labels that TRL would make. Like TRL, it drops rows that have no label left."""
    settings = {"num_proc": processes, "desc": "Tokenizing"} if isinstance(dataset, Dataset) else {}
    dataset = plain(dataset).map(partial(_encode, encoder, max_length), batched=True, with_indices=True, **settings)
    if isinstance(dataset, IterableDataset):
        return dataset.filter(lambda row: bool(row["labels"]))
    lengths = dataset.with_format("arrow")["labels"][:].combine_chunks().value_lengths().to_numpy()
    return dataset if lengths.all() else dataset.select(lengths.nonzero()[0])


def _encode(encoder: Encoder, max_length: int | None, batch: dict[str, list], indices: list[int]) -> Row:
    samples = encoder.tokenize(rows_of(dict(batch)), indices)
    labels = [list(sample.labels[:max_length]) for sample in samples]
    return {
        "input_ids": [list(sample.ids[:max_length]) for sample in samples],
        "labels": [each if any(label != IGNORED for label in each) else [] for each in labels],
        INDEX_COLUMN: indices,
    }
