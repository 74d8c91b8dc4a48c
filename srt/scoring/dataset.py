"""Scoring a whole data set with a model that stays as it is."""

import os
from collections.abc import Callable, Iterator
from typing import TypeAlias

import pyarrow as pa
from datasets import Dataset
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from srt.data.encoding import Encoder
from srt.data.sample import OK, Row, Sample
from srt.data.survey import describe_faults, encoder_for, sample_rows
from srt.data.tables import rows_of, with_columns
from srt.models import Model, context_length, load_model, load_tokenizer
from srt.options import ColumnOptions
from srt.scoring.progress import Progress
from srt.scoring.scores import SCORE_COLUMNS, Scorer
from srt.scoring.student import Student

ModelOrName: TypeAlias = Model | str | os.PathLike[str]

_CHUNK_ROWS = 128
SCORE_TYPES = (
    dict.fromkeys(SCORE_COLUMNS, pa.float64())
    | dict.fromkeys(("index", "response_tokens", "instruction_tokens"), pa.int64())
    | {"status": pa.string(), "truncated": pa.bool_()}
)


class Assessor:
    """Gives each row its scores. A subclass may add columns, and let a row's values depend on the rows before it."""

    types = SCORE_TYPES

    def __init__(self, scorer: Scorer, ifd_only: bool) -> None:
        self.scorer, self.ifd_only = scorer, ifd_only

    def assess(self, start: int, rows: list[Row]) -> list[Row]:
        return [vars(each) for each in self.scorer.score(self.samples(start, rows), reverse=not self.ifd_only)]

    def pass_over(self, start: int, rows: list[Row], found: list[Row]) -> None:
        """Called in place of `assess` for rows whose values were saved before an interruption."""

    def samples(self, start: int, rows: list[Row]) -> list[Sample]:
        return self.scorer.encoder.encode(rows, range(start, start + len(rows)))


def scored(dataset: Dataset, assessor: Assessor, prefix: str, progress: Progress | None = None) -> Dataset:
    """The data with the assessor's columns added."""
    values: list[Row] = []
    for start, rows in _chunks(dataset, "Scoring"):
        if progress and (found := progress.recall(start, rows)):
            assessor.pass_over(start, rows, found)
        else:
            found = assessor.assess(start, rows)
            if progress:
                progress.keep(start, rows, found)
        values += found
    arrays = {prefix + name: pa.array([each[name] for each in values], kind) for name, kind in assessor.types.items()}
    return with_columns(dataset, arrays)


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
    encoder = scoring_encoder(model, dataset, columns, tokenizer, max_length, formatting_func)
    chunks = (rows_of(chunk) for chunk in dataset.iter(_CHUNK_ROWS))
    if not any(sample.status == OK for rows in chunks for sample in encoder.encode(rows, range(len(rows)))):
        raise ValueError(f"No row can be used. {describe_faults(sample_rows(dataset, encoder))}")
    return scorer_of(model, encoder, dtype, token_budget)


def in_chunks(dataset: Dataset, encoder: Encoder, label: str = "Scoring") -> Iterator[list[Sample]]:
    for start, rows in _chunks(dataset, label):
        yield encoder.encode(rows, range(start, start + len(rows)))


def _chunks(dataset: Dataset, label: str) -> Iterator[tuple[int, list[Row]]]:
    with tqdm(total=len(dataset), desc=label, unit=" rows") as bar:
        for start in range(0, len(dataset), _CHUNK_ROWS):
            rows = rows_of(dataset[start : start + _CHUNK_ROWS])
            yield start, rows
            bar.update(len(rows))


def scoring_encoder(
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


def scorer_of(model: ModelOrName, encoder: Encoder, dtype: str, token_budget: int | None) -> Scorer:
    loaded = load_model(os.fspath(model), dtype) if isinstance(model, str | os.PathLike) else model
    encoder.max_length = min(filter(None, (encoder.max_length, context_length(loaded))), default=None)
    return Scorer(Student(loaded, token_budget), encoder)
