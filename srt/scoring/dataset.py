"""Scoring a whole data set with a model that stays as it is."""

import os
from collections.abc import Callable, Iterator
from typing import TypeAlias

import pyarrow as pa
from datasets import Dataset
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from srt.console import say
from srt.data.encoding import Encoder
from srt.data.files import whole_dataset
from srt.data.sample import OK, Row, Sample
from srt.data.survey import describe_faults, describe_reading, encoder_for, sample_rows
from srt.data.tables import rows_of, with_columns
from srt.models import Model, context_length, load_model, load_tokenizer
from srt.options import ColumnOptions
from srt.scoring.progress import Progress
from srt.scoring.scores import SCORE_COLUMNS, Scorer
from srt.scoring.student import Student

ModelOrName: TypeAlias = Model | str | os.PathLike[str]

_CHUNK_ROWS = 128
_TYPES = {"status": pa.string(), "truncated": pa.bool_()} | dict.fromkeys(
    ("index", "response_tokens", "instruction_tokens"), pa.int64()
)


def score(
    model: ModelOrName,
    data: object,
    processing_class: PreTrainedTokenizerBase | None = None,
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
    a list of rows, a file, a folder or a Hub id. `max_length` defaults to the model's context.
    """
    columns = ColumnOptions.read_from(None, **column_options)
    dataset = whole_dataset(data, columns)
    check_prefix(dataset, column_prefix)
    encoder = _encoder(model, dataset, columns, processing_class, max_length, formatting_func)
    say(describe_reading(dataset, encoder))
    return scored(dataset, _scorer(model, encoder, dtype, scoring_token_budget), ifd_only, column_prefix)


def scored(dataset: Dataset, scorer: Scorer, ifd_only: bool, prefix: str, progress: Progress | None = None) -> Dataset:
    """The data with a column for each of the values that `_score_chunk` gives."""
    scores: list[Row] = []
    for start, rows in _chunks(dataset, "Scoring"):
        found = progress.recall(start, rows) if progress else None
        if found is None:
            found = _score_chunk(scorer.encoder.encode(rows, range(start, start + len(rows))), scorer, ifd_only)
            if progress:
                progress.keep(start, rows, found)
        scores += found
    types = dict.fromkeys(SCORE_COLUMNS, pa.float64()) | _TYPES
    arrays = {prefix + name: pa.array([each[name] for each in scores], types.get(name)) for name in scores[0]}
    return with_columns(dataset, arrays)


def _score_chunk(samples: list[Sample], scorer: Scorer, ifd_only: bool) -> list[Row]:
    scores = scorer.score(samples, reverse=not ifd_only)
    return [{name: getattr(each, name) for name in SCORE_COLUMNS} for each in scores]


def check_prefix(dataset: Dataset, prefix: str) -> None:
    if clashes := [prefix + name for name in SCORE_COLUMNS if prefix + name in dataset.column_names]:
        raise ValueError(f"The data already has the columns {clashes}. Set `column_prefix`, for example to 'srt_'.")


def load_scorer(
    model: ModelOrName,
    dataset: Dataset,
    columns: ColumnOptions,
    tokenizer: PreTrainedTokenizerBase | None = None,
    dtype: str = "auto",
    max_length: int | None = None,
    token_budget: int | None = None,
    formatting_func: Callable[[Row], str] | None = None,
) -> Scorer:
    """Checks that the data has a row to use before it loads the model."""
    encoder = _encoder(model, dataset, columns, tokenizer, max_length, formatting_func)
    chunks = (rows_of(chunk) for chunk in dataset.iter(_CHUNK_ROWS))
    if not any(sample.status == OK for rows in chunks for sample in encoder.encode(rows, range(len(rows)))):
        raise ValueError(f"No row can be used. {describe_faults(sample_rows(dataset, encoder))}")
    return _scorer(model, encoder, dtype, token_budget)


def in_chunks(dataset: Dataset, encoder: Encoder, label: str = "Scoring") -> Iterator[list[Sample]]:
    for start, rows in _chunks(dataset, label):
        yield encoder.encode(rows, range(start, start + len(rows)))


def _chunks(dataset: Dataset, label: str) -> Iterator[tuple[int, list[Row]]]:
    with tqdm(total=len(dataset), desc=label, unit=" rows") as bar:
        for start in range(0, len(dataset), _CHUNK_ROWS):
            rows = rows_of(dataset[start : start + _CHUNK_ROWS])
            yield start, rows
            bar.update(len(rows))


def _encoder(
    model: ModelOrName,
    dataset: Dataset,
    columns: ColumnOptions,
    tokenizer: PreTrainedTokenizerBase | None,
    max_length: int | None,
    formatting_func: Callable[[Row], str] | None,
) -> Encoder:
    if max_length is not None and max_length < 2:
        raise ValueError(f"`max_length` must be 2 or more, not {max_length}.")
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else str(model.config.name_or_path)
    return encoder_for(
        dataset,
        tokenizer or load_tokenizer(name),
        columns,
        formatting_func=formatting_func,
        max_length=max_length,
        completion_only_loss=False,
        only_scores=True,
    )


def _scorer(model: ModelOrName, encoder: Encoder, dtype: str, token_budget: int | None) -> Scorer:
    loaded = load_model(os.fspath(model), dtype) if isinstance(model, str | os.PathLike) else model
    encoder.max_length = min(filter(None, (encoder.max_length, context_length(loaded))), default=None)
    return Scorer(Student(loaded, token_budget), encoder)
