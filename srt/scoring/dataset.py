"""Scoring a whole data set with a model that stays as it is."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from datasets import Dataset, concatenate_datasets
from datasets.table import InMemoryTable
from tqdm import tqdm

from srt.data.encoding import Encoder
from srt.data.files import rows_of, whole_dataset
from srt.data.sample import Row, Sample
from srt.data.survey import encoder_for
from srt.models import context_length, load_model, load_tokenizer
from srt.options import ColumnOptions
from srt.scoring.scores import SCORE_COLUMNS, Scorer
from srt.scoring.student import Student

_CHUNK_ROWS = 128
_TYPES = {"status": pa.string(), "truncated": pa.bool_()} | dict.fromkeys(
    ("index", "response_tokens", "instruction_tokens"), pa.int64()
)


def score(
    model: Any,
    data: Any,
    processing_class: Any = None,
    *,
    dtype: str = "auto",
    max_length: int | None = None,
    ifd_only: bool = False,
    column_prefix: str = "",
    scoring_token_budget: int | None = None,
    formatting_func: Callable[[Row], str] | None = None,
    **column_options: str | None,
) -> Dataset:
    """The data with exact score columns added.

    `model` is a model, or the name or folder of a model or adapter, which is loaded in `dtype`. `data` is a Dataset,
    a list of rows, a file or a Hub id. `max_length` defaults to the model's context.
    """
    columns = ColumnOptions.read_from(None, **column_options)
    dataset = whole_dataset(data, columns)
    names = [column_prefix + name for name in SCORE_COLUMNS]
    if clashes := [name for name in names if name in dataset.column_names]:
        raise ValueError(f"The data already has the columns {clashes}. Set `column_prefix`, for example to 'srt_'.")
    scorer = load_scorer(
        model, dataset, columns, processing_class, dtype, max_length, scoring_token_budget, formatting_func
    )
    scores = [each for chunk in in_chunks(dataset, scorer.encoder) for each in scorer.score(chunk, not ifd_only)]
    arrays = [
        pa.array([getattr(each, name) for each in scores], _TYPES.get(name, pa.float64())) for name in SCORE_COLUMNS
    ]
    return concatenate_datasets([dataset, Dataset(InMemoryTable(pa.table(arrays, names)))], axis=1)


def load_scorer(
    model: Any,
    dataset: Dataset,
    columns: ColumnOptions,
    tokenizer: Any = None,
    dtype: str = "auto",
    max_length: int | None = None,
    token_budget: int | None = None,
    formatting_func: Callable[[Row], str] | None = None,
) -> Scorer:
    """Checks the data before it loads the model."""
    if max_length is not None and max_length < 2:
        raise ValueError(f"`max_length` must be 2 or more, not {max_length}.")
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    tokenizer = tokenizer or load_tokenizer(name or model.config.name_or_path)
    encoder = encoder_for(dataset, tokenizer, columns, formatting_func=formatting_func, completion_only_loss=False)
    model = load_model(name, dtype) if name else model
    encoder.max_length = min(filter(None, (max_length, context_length(model))), default=None)
    return Scorer(Student(model, token_budget), encoder)


def in_chunks(dataset: Dataset, encoder: Encoder, label: str = "Scoring") -> Iterator[list[Sample]]:
    with tqdm(total=len(dataset), desc=label, unit=" rows") as progress:
        for start in range(0, len(dataset), _CHUNK_ROWS):
            rows = rows_of(dataset[start : start + _CHUNK_ROWS])
            yield encoder.encode(rows, range(start, start + len(rows)))
            progress.update(len(rows))
